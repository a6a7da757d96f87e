-- Of the given ids, or with null of all, those that are in the queue and that no consumer has. Locks the queue.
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
        WHERE queue = of_queue AND state = ANY (states) AND id NOT IN (SELECT id FROM wsqueue.claimed WHERE queue = of_queue)
    );
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.redrive(of_queue text, ids bigint[]) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    ids := wsqueue.select_idle(of_queue, ids, '{dead}');
    UPDATE wsqueue.message SET attempts = 0, crashes = 0, error = NULL WHERE id = ANY (ids);
    PERFORM wsqueue.restore(of_queue, ids);
    RETURN cardinality(ids);
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.retry_now(of_queue text, ids bigint[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz;
BEGIN
    ids := wsqueue.select_idle(of_queue, ids, '{retry,delayed}');
    moment := clock_timestamp();
    UPDATE wsqueue.message SET due = least(due, moment) WHERE id = ANY (ids);
    RETURN cardinality(ids);
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.discard(of_queue text, ids bigint[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    lines text[];
BEGIN
    ids := wsqueue.select_idle(of_queue, ids, enum_range(NULL::wsqueue.state));
    WITH discarded AS (DELETE FROM wsqueue.message WHERE id = ANY (ids) RETURNING key)
    SELECT array_agg(key) INTO lines FROM (
        SELECT key FROM discarded WHERE key IS NOT NULL
        EXCEPT SELECT unnest(keys) FROM wsqueue.consumer WHERE queue = of_queue
    ) unheld;
    PERFORM wsqueue.release(of_queue, NULL, lines);
    RETURN cardinality(ids);
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.set_paused(of_queue text, pause boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.lock_queue(of_queue), wsqueue.notify('queue:' || of_queue);
    INSERT INTO wsqueue.queue (name, paused) VALUES (of_queue, pause) ON CONFLICT (name) DO UPDATE SET paused = pause;
END
$$;
