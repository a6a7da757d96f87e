-- What operators do to a queue. Each action returns how many messages it changed, and leaves running ones alone.

-- Locks the queue, and returns the ids of its unclaimed rows in these states: those among `ids`, or all if null.
CREATE OR REPLACE FUNCTION wsqueue.select_idle(of_queue text, ids bigint[], states wsqueue.state[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.lock_queue(of_queue), wsqueue.notify('queue:' || of_queue);
    RETURN ARRAY(
        SELECT id FROM (
            (SELECT id, queue, state FROM wsqueue.message WHERE id = ANY (ids) OFFSET 0)
            UNION ALL
            SELECT id, queue, state FROM wsqueue.message
            WHERE ids IS NULL AND queue = of_queue AND state = ANY (states) AND due IS NOT NULL
            UNION ALL
            SELECT id, queue, state FROM wsqueue.message
            WHERE ids IS NULL AND queue = of_queue AND state = 'ready' AND 'ready' = ANY (states)
        ) m
        WHERE queue = of_queue AND state = ANY (states) AND id NOT IN (SELECT unnest(c.ids) FROM wsqueue.consumers(of_queue) c)
    );
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.redrive(of_queue text, ids bigint[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    dead bigint[] := wsqueue.select_idle(of_queue, ids, '{dead}');
BEGIN
    ids := wsqueue.redrive_to_ingests(dead);
    UPDATE wsqueue.message SET state = 'ready', due = NULL, woken = true, attempts = 0, deferrals = 0, crashes = 0, error = NULL
    WHERE id = ANY (ids) AND queue = of_queue;
    PERFORM wsqueue.come_back(of_queue, ids), wsqueue.unpark_behind(of_queue, ids);
    RETURN cardinality(dead);
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.retry_now(of_queue text, ids bigint[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz;
BEGIN
    ids := wsqueue.select_idle(of_queue, ids, '{retry,delayed}');
    moment := clock_timestamp();
    UPDATE wsqueue.message SET due = least(due, moment) WHERE id = ANY (ids) AND queue = of_queue;
    DELETE FROM wsqueue.tenant_rest
    WHERE queue = of_queue AND tenant = ANY (ARRAY(SELECT tenant FROM wsqueue.message WHERE id = ANY (ids) AND queue = of_queue));
    IF FOUND THEN
        PERFORM wsqueue.drop_shortlists(of_queue);
    END IF;
    RETURN cardinality(ids);
END
$$;

-- Turns those of these messages that are in unclaimed entries into rows. Needs the queue's lock.
CREATE OR REPLACE FUNCTION wsqueue.unpack_ids(of_queue text, wanted bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    sorted bigint[] := ARRAY(SELECT unnest(wanted) ORDER BY 1);
    e wsqueue.message;
    within bigint[];
BEGIN
    FOR e IN
        SELECT m.* FROM wsqueue.blocks_around(sorted[1], sorted[cardinality(sorted)]) k,
            LATERAL (SELECT * FROM wsqueue.message WHERE id = -k.id AND queue = of_queue OFFSET 0) m
        WHERE width_bucket(k.id - 1, sorted) < width_bucket(k.last_id, sorted)
          AND m.id NOT IN (SELECT unnest(c.ids) FROM wsqueue.consumers(of_queue) c)
    LOOP
        SELECT sorted[width_bucket(id - 1, sorted) + 1:width_bucket(last_id, sorted)] INTO within
        FROM wsqueue.block WHERE id = -e.id;
        PERFORM wsqueue.unpack(e, range_agg(int4range(pos, pos + 1))) FROM wsqueue.entry_ids(e) WHERE id = ANY (within);
    END LOOP;
END
$$;

-- Deletes rows that no consumer has, and returns how many messages they stood for. Needs the queue's lock.
CREATE OR REPLACE FUNCTION wsqueue.delete_rows(of_queue text, row_ids bigint[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    lines text[];
    count integer;
BEGIN
    WITH deleted AS (DELETE FROM wsqueue.message WHERE id = ANY (row_ids) AND queue = of_queue RETURNING key, packed)
    SELECT (SELECT coalesce(sum(coalesce(packed, 1)), 0) FROM deleted), ARRAY(
        SELECT key FROM deleted WHERE key IS NOT NULL EXCEPT SELECT unnest(keys) FROM wsqueue.consumers(of_queue)
    ) INTO count, lines;
    PERFORM wsqueue.release_blocks(ARRAY(SELECT -entry FROM unnest(row_ids) entry WHERE entry < 0));
    PERFORM wsqueue.release(of_queue, NULL, lines);
    RETURN count;
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.discard(of_queue text, ids bigint[]) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.lock_queue(of_queue);
    PERFORM wsqueue.catch_up(of_queue);
    IF ids <> '{}' THEN
        PERFORM wsqueue.unpack_ids(of_queue, ids);
    END IF;
    RETURN wsqueue.delete_rows(of_queue, wsqueue.select_idle(of_queue, ids, enum_range(NULL::wsqueue.state)));
END
$$;

-- Runs an action in a user's transaction, which then holds the queue's lock until it ends. If it returns a `refusal`, it
-- has done nothing.
CREATE OR REPLACE FUNCTION wsqueue.act(action text, of_queue text, ids bigint[], OUT changed integer, OUT refusal text)
LANGUAGE plpgsql AS $$
DECLARE
    settings jsonb;
BEGIN
    settings := wsqueue.join_transaction(action);
    changed := CASE action
        WHEN 'redrive' THEN wsqueue.redrive(of_queue, ids)
        WHEN 'retry_now' THEN wsqueue.retry_now(of_queue, ids)
        WHEN 'discard' THEN wsqueue.discard(of_queue, ids)
    END;
    PERFORM wsqueue.leave_transaction(settings);
EXCEPTION WHEN SQLSTATE 'WQ003' THEN
    refusal := SQLERRM;
END
$$;

-- How many messages these rows stand for, less those that a handler's transaction has finished.
CREATE OR REPLACE FUNCTION wsqueue.count_unfinished(of_queue text, row_ids bigint[]) RETURNS bigint
LANGUAGE sql STABLE SET enable_seqscan = off SET jit = off AS $$
    SELECT (SELECT coalesce(sum(coalesce(packed, 1)), 0) FROM wsqueue.message WHERE id = ANY (row_ids) AND queue = of_queue)
         - (SELECT count(DISTINCT id) FROM wsqueue.receipt r, unnest(r.ids) id WHERE r.entry = ANY (row_ids) AND r.queue = of_queue)
$$;

CREATE OR REPLACE FUNCTION wsqueue.set_paused(of_queue text, pause boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.lock_queue(of_queue), wsqueue.notify('queue:' || of_queue);
    INSERT INTO wsqueue.queue (name, paused) VALUES (of_queue, pause) ON CONFLICT (name) DO UPDATE SET paused = pause;
END
$$;
