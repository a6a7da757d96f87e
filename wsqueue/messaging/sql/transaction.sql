-- A handler's transaction, and broker.transaction().

-- Each such transaction holds an advisory lock, its tag, by which it can be found also behind a pooler. pg_locks covers
-- the whole cluster, where a copy of this database has consumers with the same ids.
CREATE OR REPLACE FUNCTION wsqueue.end_transactions(first_tag bigint, last_tag bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND (classid::bigint << 32 | objid::bigint) BETWEEN first_tag AND last_tag;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'cannot end the transaction of a handler that runs as another role; grant pg_signal_backend';
END
$$;

-- Opens a handler's transaction on an application's connection: see transactions/forecast.py.
CREATE OR REPLACE FUNCTION wsqueue.open_as_forecast(
    tag bigint, isolation text, read_only text, login text, acting_as text, path text
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> isolation OR current_setting('transaction_read_only') <> read_only
        OR current_setting('session_authorization') <> login OR current_setting('role') <> acting_as
        OR current_setting('search_path') <> path
    THEN
        RAISE 'the session has changed, so wsqueue begins this transaction again' USING ERRCODE = 'WQ004';
    END IF;
    RETURN set_config('wsqueue_transaction.tag', tag::text, true) || pg_advisory_xact_lock_shared(tag)::text;
END
$$;

-- Whether a message is still to be handled. `entry` is the one that it was claimed in, if any.
CREATE OR REPLACE FUNCTION wsqueue.is_unfinished(of_queue text, message_id bigint, entry_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN EXISTS (SELECT FROM wsqueue.message WHERE id = message_id AND queue = of_queue) OR (
        EXISTS (SELECT FROM wsqueue.message WHERE id = entry_id AND queue = of_queue)
        AND NOT EXISTS (SELECT FROM wsqueue.receipt WHERE entry = entry_id AND queue = of_queue AND first_id = message_id)
    );
END
$$;

-- Fails the transaction unless the caller's own checks have passed (`so_far`) and the consumer still has this row. Whoever
-- takes a row from a running handler updates or deletes it, so a caller that has the row locked sees what they did.
CREATE OR REPLACE FUNCTION wsqueue.require_claim(me bigint, of_queue text, row_id bigint, so_far boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF so_far AND row_id IS NOT NULL THEN
        -- The live row is in the latest generation, so reading backward spares looking that up.
        SELECT row_id = ANY (ids) INTO so_far FROM wsqueue.consumer WHERE queue = of_queue AND id = me
        ORDER BY generation DESC LIMIT 1;
    END IF;
    IF so_far IS NOT TRUE THEN
        RAISE 'the lease on the message was lost' USING ERRCODE = 'WQ001';
    END IF;
    RETURN true;
END
$$;

-- `packed` lists entries in the order of their ids, each with the ids of finished messages. Writes a receipt for each
-- entry that is not settled yet. Returns those of the `handled` messages that have none, and therefore are rows.
CREATE OR REPLACE FUNCTION wsqueue.write_receipts(me bigint, of_queue text, handled bigint[], packed json, kept jsonb)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    e wsqueue.message;
    finished record;
    received bigint[] := '{}';
    each_id bigint;
BEGIN
    FOR finished IN SELECT * FROM json_to_recordset(packed) listed (entry bigint, ids bigint[]) LOOP
        SELECT * INTO e FROM wsqueue.message WHERE id = finished.entry AND queue = of_queue FOR KEY SHARE;
        IF FOUND THEN
            PERFORM wsqueue.require_claim(me, of_queue, finished.entry, true);
            INSERT INTO wsqueue.receipt VALUES (of_queue, finished.entry, finished.ids[1], finished.ids) ON CONFLICT DO NOTHING;
            IF FOUND AND kept IS NOT NULL THEN
                PERFORM wsqueue.record_packed(e, wsqueue.positions_of(e, finished.ids), kept);
            END IF;
            FOREACH each_id IN ARRAY finished.ids LOOP
                received := array_append(received, each_id);  -- in place, where || would copy them all
            END LOOP;
        END IF;
    END LOOP;
    RETURN ARRAY(SELECT unnest(handled) EXCEPT SELECT unnest(received));
END
$$;

-- The last statement of a handler's transaction. `earlier` are the messages that the same worker has handled without a
-- transaction since its last one. They are removed too, or after a crash they would come again, out of order.
-- `previous` is the first message of that last transaction. If it is back, a failover has lost that commit.
CREATE OR REPLACE FUNCTION wsqueue.ack_in_transaction(
    me bigint, of_queue text, handled bigint[], earlier bigint[], previous bigint, previous_entry bigint, packed json,
    kept jsonb
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    deleted integer;
    held boolean;
BEGIN
    IF packed IS NOT NULL THEN
        handled := wsqueue.write_receipts(me, of_queue, handled, packed, kept);
    END IF;
    IF earlier <> '{}' THEN
        PERFORM wsqueue.finish_rows(of_queue, earlier, kept);
    END IF;
    deleted := wsqueue.finish_rows(of_queue, handled, kept);
    held := wsqueue.require_claim(  -- an assignment is cheaper than PERFORM
        me, of_queue, handled[1],
        deleted = cardinality(handled) AND (previous IS NULL OR NOT wsqueue.is_unfinished(of_queue, previous, previous_entry))
    );
END
$$;

-- The same for the usual case of one row and nothing else, written out because it takes a third less time.
CREATE OR REPLACE FUNCTION wsqueue.ack_in_transaction(me bigint, of_queue text, handled bigint) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    held boolean;
BEGIN
    DELETE FROM wsqueue.message WHERE id = handled AND queue = of_queue;
    held := wsqueue.require_claim(me, of_queue, handled, FOUND);
END
$$;

-- Under repeatable read and serializable, the next two functions take the place of ack_in_transaction, which would
-- cause serialization failures: the consumer's claim loop deletes the `earlier` rows at the same time, and a search of
-- the index conflicts with every serializable transaction that publishes.

-- Runs outside the handler's transaction. It deletes the `earlier` messages that the consumer still has, and returns
-- where the rows of the `handled` ones are. It returns null if the `previous` commit is lost.
CREATE OR REPLACE FUNCTION wsqueue.locate_for_ack(
    me bigint, of_queue text, handled bigint[], earlier bigint[], previous bigint, previous_entry bigint, kept jsonb
) RETURNS text LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF wsqueue.is_unfinished(of_queue, previous, previous_entry) THEN
        RETURN NULL;
    END IF;
    PERFORM wsqueue.finish_rows(of_queue, ARRAY(
        SELECT unnest(earlier) INTERSECT SELECT unnest(ids) FROM wsqueue.consumers(of_queue) WHERE id = me
    ), kept);
    RETURN ARRAY(SELECT ctid FROM wsqueue.message WHERE id = ANY (handled) AND queue = of_queue);
END
$$;

-- The last statement of the handler's transaction. It reads no row but those that it deletes. Whoever takes a message
-- from a running handler updates its row, which moves it.
CREATE OR REPLACE FUNCTION wsqueue.ack_located(
    me bigint, of_queue text, handled bigint[], places tid[], packed json, kept jsonb
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    place tid;
    m wsqueue.message;
    deleted wsqueue.message[] := '{}';
BEGIN
    IF packed IS NOT NULL THEN
        handled := wsqueue.write_receipts(me, of_queue, handled, packed, kept);
    END IF;
    FOREACH place IN ARRAY coalesce(places, '{}') LOOP
        DELETE FROM wsqueue.message WHERE ctid = place AND (queue = of_queue) IS TRUE RETURNING * INTO m;  -- not by the index
        IF FOUND THEN
            deleted := array_append(deleted, m);
        END IF;
    END LOOP;
    IF kept IS NOT NULL THEN
        PERFORM wsqueue.record_rows(of_queue, deleted, kept);
    END IF;
    PERFORM wsqueue.require_claim(
        me, of_queue, handled[1], places IS NOT NULL AND cardinality(deleted) = cardinality(handled)
            AND NOT EXISTS (SELECT unnest(handled) EXCEPT SELECT id FROM unnest(deleted))
    );
END
$$;
