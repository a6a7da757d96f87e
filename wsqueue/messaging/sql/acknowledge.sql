-- Ending a claim: deleting the messages that were handled, recording failures, and releasing the rest. Everything here
-- needs the queue's lock.

-- Makes the rows `ids` claimable again, and the lines `keys`. Returns how many of the rows are gone, which means that a
-- handler's transaction has finished them after all.
CREATE OR REPLACE FUNCTION wsqueue.release(of_queue text, ids bigint[], keys text[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    lowest bigint;
    remaining integer := 0;
BEGIN
    IF ids <> '{}' THEN
        SELECT min(seq) FILTER (WHERE due IS NULL), count(*) INTO lowest, remaining
        FROM wsqueue.message WHERE id = ANY (ids) AND queue = of_queue;
        PERFORM wsqueue.lower_floors(of_queue, lowest), wsqueue.notify('queue:' || of_queue);
    END IF;
    IF (keys <> '{}') IS TRUE AND wsqueue.any_parked(of_queue) THEN
        PERFORM wsqueue.unpark(of_queue, keys);
    END IF;
    RETURN coalesce(cardinality(ids), 0) - remaining;
END
$$;

-- The entries that a consumer settles, with the messages of each that are unfinished, and those that it saw committed.
-- They are in the order of their ids, in which handlers lock them too. A consumer that was interrupted may list one twice.
CREATE OR REPLACE FUNCTION wsqueue.settlements(c wsqueue.consumer, settled json)
RETURNS TABLE (entry bigint, unfinished bigint[], committed bigint[]) LANGUAGE sql STABLE AS $$
    SELECT DISTINCT ON (entry) * FROM json_to_recordset(settled) s (entry bigint, unfinished bigint[], committed bigint[])
    WHERE entry = ANY (c.ids) ORDER BY entry
$$;

-- Whether a handler's transaction that the consumer saw commit has left no trace, as after a failover.
CREATE OR REPLACE FUNCTION wsqueue.commit_is_lost(c wsqueue.consumer, committed bigint[], settled json) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF committed <> '{}' AND EXISTS (SELECT FROM wsqueue.message WHERE id = ANY (committed) AND queue = c.queue) THEN
        RETURN true;
    END IF;
    RETURN settled IS NOT NULL AND EXISTS (
        SELECT FROM wsqueue.settlements(c, settled) s WHERE s.committed || commit_is_lost.committed <> '{}' AND EXISTS (
            SELECT unnest(s.committed) UNION (SELECT unnest(commit_is_lost.committed) INTERSECT SELECT unnest(s.unfinished))
            EXCEPT SELECT unnest(r.ids) FROM wsqueue.receipt r WHERE r.entry = s.entry AND r.queue = c.queue
        )
    );
END
$$;

-- Settles entries of the consumer, given as for wsqueue.settlements, and returns its row with the unfinished messages in
-- their place. Of an entry that has no list of those, all are unfinished that have no receipt.
CREATE OR REPLACE FUNCTION wsqueue.settle(c wsqueue.consumer, settled json, kept jsonb)
RETURNS wsqueue.consumer LANGUAGE plpgsql AS $$
BEGIN
    IF settled IS NULL THEN
        RETURN c;
    END IF;
    WITH rest AS MATERIALIZED (
        SELECT s.entry, r.* FROM wsqueue.settlements(c, settled) s, wsqueue.settle_entry(c.queue, s.entry, s.unfinished, kept) r
    )
    SELECT coalesce(array_agg(id), '{}'), coalesce(array_agg(key), '{}'),
           c.handled + (SELECT coalesce(sum(size - cardinality(ids)), 0) FROM rest)
    INTO c.ids, c.keys, c.handled FROM (
        SELECT * FROM unnest(c.ids, c.keys) held (id, key) WHERE id NOT IN (SELECT entry FROM rest)
        UNION ALL SELECT unnest(ids), unnest(keys) FROM rest
    ) held;
    RETURN c;
END
$$;

-- Ends the consumer's claim on all but the rows in `keep`, and returns its row as it should be now. The rows
-- in `done` are yet to be deleted, and handlers have deleted those in `committed`.
CREATE OR REPLACE FUNCTION wsqueue.acknowledge(
    c wsqueue.consumer, keep bigint[], done bigint[], committed bigint[], failures json, settled json, keeping jsonb
) RETURNS wsqueue.consumer LANGUAGE plpgsql AS $$
DECLARE
    had integer;
    unfinished bigint[];
    freed text[];
    freed_in_entries text[];
    report record;
    retry_at timestamptz;
BEGIN
    IF 0 > ANY (c.ids) AND wsqueue.any_parked(c.queue) THEN
        freed_in_entries := wsqueue.keys_in_entries(c.queue, ARRAY(SELECT unnest(c.ids) EXCEPT SELECT unnest(keep)));
    END IF;
    c := wsqueue.settle(c, settled, keeping);
    -- Ctrl-C can cost a consumer the report of an entry. If that were released whole, its receipts would be ignored.
    IF 0 > ANY (c.ids) THEN
        c := wsqueue.settle(c, (
            SELECT json_agg(json_build_object('entry', id)) FROM unnest(c.ids) id
            WHERE id < 0 AND id NOT IN (SELECT unnest(keep))
              AND EXISTS (SELECT FROM wsqueue.receipt r WHERE r.entry = id AND r.queue = c.queue OFFSET 0)
        ), NULL);
    END IF;

    had := cardinality(c.ids);
    IF had = 1 AND c.ids = done || committed AND c.keys[1] IS NULL AND freed_in_entries IS NULL THEN  -- a quiet queue
        c.handled := c.handled + 1;
        c.ids := '{}';
        c.keys := '{}';
        had := wsqueue.finish_rows(c.queue, done, keeping);
        RETURN c;
    END IF;
    SELECT coalesce(array_agg(id) FILTER (WHERE kept), '{}'), coalesce(array_agg(key) FILTER (WHERE kept), '{}'),
           array_agg(id) FILTER (WHERE NOT kept AND id NOT IN (SELECT unnest(done || committed))),
           array_agg(key) FILTER (WHERE NOT kept AND key IS NOT NULL) || freed_in_entries
    INTO c.ids, c.keys, unfinished, freed
    FROM (SELECT id, key, id IN (SELECT unnest(keep)) AS kept FROM unnest(c.ids, c.keys) held (id, key) OFFSET 0) held;

    IF had > cardinality(c.ids) + coalesce(cardinality(unfinished), 0) THEN
        PERFORM wsqueue.finish_rows(c.queue, done, keeping) WHERE done <> '{}';
        c.handled := c.handled + had - cardinality(c.ids) - coalesce(cardinality(unfinished), 0);
    END IF;
    IF failures IS NOT NULL THEN
        FOR report IN
            SELECT * FROM json_to_recordset(failures)
                failure (id bigint, attempts integer, deferrals integer, delay float8, error text, rests text)
            WHERE (id IN (SELECT unnest(unfinished))) IS TRUE
        LOOP
            UPDATE wsqueue.message
            SET state = CASE WHEN report.delay IS NULL THEN 'dead'::wsqueue.state ELSE 'retry' END,
                due = clock_timestamp() + make_interval(secs => coalesce(report.delay, 0)),
                attempts = report.attempts, deferrals = report.deferrals, crashes = 0, error = report.error,
                error_group = CASE WHEN report.delay IS NULL THEN wsqueue.error_group(report.error) END,
                error_line = CASE WHEN report.delay IS NULL THEN wsqueue.error_line(report.error) END,
                errors = CASE WHEN report.attempts > attempts
                              THEN errors[cardinality(errors) - 98:] || split_part(report.error, chr(10), 1) ELSE errors END
            WHERE id = report.id AND queue = c.queue RETURNING due INTO retry_at;
            IF report.rests IS NOT NULL AND FOUND THEN
                PERFORM wsqueue.rest_tenant(c.queue, report.rests, retry_at);
            END IF;
        END LOOP;
    END IF;
    IF freed IS NOT NULL AND c.ids <> '{}' THEN
        freed := ARRAY(SELECT unnest(freed) EXCEPT SELECT unnest(c.keys));
    END IF;
    c.handled := c.handled + wsqueue.release(c.queue, unfinished, freed);
    RETURN c;
END
$$;
