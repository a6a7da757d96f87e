-- Ending a claim: deleting the messages that were handled, recording failures, and releasing the rest.

-- Makes claimable again the messages `ids`, which are not done, and the lines `keys`.
CREATE OR REPLACE FUNCTION wsqueue.release(of_queue text, ids bigint[], keys text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    lowest bigint;
BEGIN
    IF ids <> '{}' THEN
        lowest := (SELECT min(seq) FROM wsqueue.message WHERE id = ANY (ids) AND due IS NULL);
        UPDATE wsqueue.queue SET floor = lowest WHERE name = of_queue AND floor > lowest;
        PERFORM wsqueue.notify('queue:' || of_queue);
    END IF;
    IF keys <> '{}' AND wsqueue.any_in_state(of_queue, '{parked}') THEN
        PERFORM wsqueue.unpark(of_queue, ARRAY(SELECT DISTINCT unnest(keys)));
    END IF;
END
$$;

-- The last statement of a handler's transaction. `earlier` are the messages that the same worker has handled without a
-- transaction since its last one. They are deleted too, or after a crash they would come again, out of order.
-- `previous` is a message that this last transaction deleted. If it is back, a failover has lost that commit.
CREATE OR REPLACE FUNCTION wsqueue.ack_in_transaction(me bigint, handled bigint[], earlier bigint[], previous bigint[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    deleted integer;
BEGIN
    IF earlier <> '{}' THEN
        DELETE FROM wsqueue.message WHERE id = ANY (earlier);
    END IF;
    DELETE FROM wsqueue.message WHERE id = ANY (handled || previous);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    -- Whoever takes a message from a running handler updates its row, so after the DELETE this sees what they did.
    IF deleted <> cardinality(handled)
       OR NOT EXISTS (SELECT FROM wsqueue.consumer WHERE id = me AND handled[1] = ANY (ids)) THEN
        RAISE 'the lease on the message was lost' USING ERRCODE = 'WQ001';
    END IF;
END
$$;

-- Ends the consumer's claim on all but the messages in `keep`, and returns its row as it should be now.
CREATE OR REPLACE FUNCTION wsqueue.acknowledge(c wsqueue.consumer, keep bigint[], done bigint[], failures json)
RETURNS wsqueue.consumer LANGUAGE plpgsql AS $$
DECLARE
    had bigint[] := c.ids;
    unfinished bigint[];
    freed text[];
    finished integer;
    f record;
BEGIN
    SELECT coalesce(array_agg(id) FILTER (WHERE kept), '{}'), coalesce(array_agg(key) FILTER (WHERE kept), '{}'),
           array_agg(id) FILTER (WHERE NOT kept AND id NOT IN (SELECT unnest(done))),
           array_agg(key) FILTER (WHERE NOT kept AND key IS NOT NULL)
    INTO c.ids, c.keys, unfinished, freed
    FROM (SELECT id, key, id IN (SELECT unnest(keep)) AS kept FROM unnest(c.ids, c.keys) held (id, key) OFFSET 0) held;

    finished := cardinality(had) - cardinality(c.ids) - coalesce(cardinality(unfinished), 0);
    IF finished > 0 THEN
        DELETE FROM wsqueue.message WHERE id = ANY (done);
        UPDATE wsqueue.queue SET handled = handled + finished WHERE name = c.queue;
    END IF;
    FOR f IN
        SELECT * FROM json_to_recordset(failures)
            failure (id bigint, attempts integer, deferrals integer, delay float8, error text)
        WHERE id = ANY (unfinished)
    LOOP
        UPDATE wsqueue.message
        SET state = CASE WHEN f.delay IS NULL THEN 'dead'::wsqueue.state ELSE 'retry' END,
            due = clock_timestamp() + make_interval(secs => coalesce(f.delay, 0)),
            attempts = f.attempts, deferrals = f.deferrals, crashes = 0, error = f.error
        WHERE id = f.id;
    END LOOP;
    IF freed IS NOT NULL AND c.ids <> '{}' THEN
        freed := ARRAY(SELECT unnest(freed) EXCEPT SELECT unnest(c.keys));
    END IF;
    PERFORM wsqueue.release(c.queue, unfinished, freed);
    RETURN c;
END
$$;
