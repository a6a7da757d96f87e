-- Also pins the plans for the rest of the transaction. A queue's size changes faster than its statistics can, and for
-- the same reason no query joins the messages: each asks for rows by value, if need be in a LATERAL with OFFSET 0.
CREATE OR REPLACE FUNCTION wsqueue.lock_queue(name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
            set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true),
            set_config('enable_sort', 'off', true), set_config('max_parallel_workers_per_gather', '0', true),
            set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true),
            pg_advisory_xact_lock(hashtextextended('wsqueue.queue ' || name, 0));
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.any_in_state(of_queue text, states wsqueue.state[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM wsqueue.message WHERE queue = of_queue AND state = ANY (states) AND due IS NOT NULL);
END
$$;

-- Puts messages back in the scan, in the places that they had.
CREATE OR REPLACE FUNCTION wsqueue.make_ready(of_queue text, ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    lowest bigint;
BEGIN
    WITH readied AS (
        UPDATE wsqueue.message SET state = 'ready', due = NULL, woken = true WHERE id = ANY (ids) RETURNING seq
    )
    SELECT min(seq) INTO lowest FROM readied;
    UPDATE wsqueue.queue SET floor = lowest WHERE name = of_queue AND floor > lowest;
END
$$;

-- Puts the most urgent message of each of these lines back in the scan, and the first of them if several are as urgent.
-- When the scan meets it, the claim takes its line from the start, parked messages included.
CREATE OR REPLACE FUNCTION wsqueue.unpark(of_queue text, keys text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.make_ready(of_queue, ARRAY(
        SELECT urgent.id FROM unnest(keys) line (key), LATERAL (
            SELECT m.id FROM wsqueue.message m
            WHERE m.queue = of_queue AND m.key = line.key COLLATE "C" AND m.state = 'parked'
            ORDER BY m.priority, m.seq LIMIT 1
        ) urgent
    ));
END
$$;

-- Puts failed messages back in the scan, which frees their lines.
CREATE OR REPLACE FUNCTION wsqueue.restore(of_queue text, ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.make_ready(of_queue, ids);
    PERFORM wsqueue.unpark(of_queue, ARRAY(SELECT DISTINCT key FROM wsqueue.message WHERE id = ANY (ids) AND key IS NOT NULL));
END
$$;

-- Lets in up to 1,000 delayed messages and retries each. Returns the seconds until the next one is due.
CREATE OR REPLACE FUNCTION wsqueue.admit_due(of_queue text) RETURNS float8
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    next_due timestamptz;
    joining bigint;
BEGIN
    FOR pass IN 1..2 LOOP
        next_due := least(
            (SELECT due FROM wsqueue.message
             WHERE queue = of_queue AND state = 'delayed' AND due IS NOT NULL ORDER BY due LIMIT 1),
            (SELECT due FROM wsqueue.message
             WHERE queue = of_queue AND state = 'retry' AND due IS NOT NULL ORDER BY due LIMIT 1)
        );
        EXIT WHEN pass = 2 OR next_due IS NULL OR next_due > moment;

        PERFORM wsqueue.restore(of_queue, ARRAY(
            SELECT id FROM wsqueue.message
            WHERE queue = of_queue AND state = 'retry' AND due <= moment ORDER BY due LIMIT 1000
        ));
        FOREACH joining IN ARRAY ARRAY(
            SELECT id FROM wsqueue.message
            WHERE queue = of_queue AND state = 'delayed' AND due <= moment ORDER BY due, seq LIMIT 1000
        ) LOOP
            UPDATE wsqueue.message SET state = 'ready', queued_at = due, due = NULL, seq = nextval('wsqueue.message_seq')
            WHERE id = joining;
        END LOOP;
    END LOOP;
    RETURN extract(epoch FROM next_due - moment);
END
$$;

-- Moves the floor up to the first unclaimed message, but not past a place that a publisher may yet commit. Whoever has
-- drawn a number from the sequence holds a lock on it until their transaction ends, which shows who they are.
CREATE OR REPLACE FUNCTION wsqueue.raise_floor(q wsqueue.queue, claimed bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    drawn bigint := (SELECT last_value FROM wsqueue.message_seq WHERE is_called);
    drawers text[];
    prepared boolean;
BEGIN
    SELECT coalesce(array_agg(virtualtransaction), '{}'), bool_or(pid IS NULL) INTO drawers, prepared FROM pg_locks
    WHERE relation = 'wsqueue.message_seq'::regclass AND mode = 'RowExclusiveLock'
      AND pid IS DISTINCT FROM pg_backend_pid();
    -- A transaction changes its name when it is prepared, so while there is one, nobody can be said to have ended.
    IF prepared IS NOT TRUE AND NOT q.publishers && drawers THEN
        q.settled := CASE WHEN drawers = '{}' THEN drawn ELSE q.settling END;
        q.settling := drawn;
        q.publishers := drawers;
    END IF;
    UPDATE wsqueue.queue
    SET raised = handled, settled = q.settled, settling = q.settling, publishers = q.publishers, floor = least(
        q.settled + 1,
        (SELECT seq FROM wsqueue.message
         WHERE queue = q.name AND state = 'ready' AND priority = 0 AND seq >= q.floor
           AND id NOT IN (SELECT unnest(claimed))
         ORDER BY seq LIMIT 1)
    ) WHERE name = q.name;
END
$$;

-- The ready messages that nobody has, most urgent first, and for each whether its line is held. `busy` are the keys
-- that consumers have, and `holding` the states in which a message holds its line, or null if there is none such.
-- It is inlined into its callers, and reads only as far as they do.
CREATE OR REPLACE FUNCTION wsqueue.scan(of_queue text, floor bigint, claimed bigint[], busy text[], holding wsqueue.state[])
RETURNS TABLE (id bigint, key text, woken boolean, crashes integer, size integer, is_busy boolean, is_stuck boolean)
LANGUAGE sql STABLE AS $$
    SELECT m.id, m.key, m.woken, m.crashes, octet_length(m.payload) + coalesce(octet_length(m.metadata), 0),
           m.key IS NOT NULL AND m.key IN (SELECT unnest(busy)),
           m.key IS NOT NULL AND holding IS NOT NULL AND EXISTS (
               SELECT FROM wsqueue.message h
               WHERE h.queue = of_queue AND h.key = m.key AND h.state IN ('retry', 'dead') AND h.state = ANY (holding)
               OFFSET 0
           )
    FROM (
        (SELECT id, key, woken, crashes, payload, metadata FROM wsqueue.message
         WHERE queue = of_queue AND state = 'ready' AND priority < 0 ORDER BY priority, seq)
        UNION ALL
        (SELECT id, key, woken, crashes, payload, metadata FROM wsqueue.message
         WHERE queue = of_queue AND state = 'ready' AND (priority, seq) >= (0, floor) ORDER BY priority, seq)
    ) m
    WHERE m.id NOT IN (SELECT unnest(claimed))
$$;

-- Messages to be claimed, in the order in which to handle them. Any prefix of it is a valid choice too.
CREATE TYPE wsqueue.choice AS (ids bigint[], keys text[], size bigint, crashes integer);

CREATE OR REPLACE FUNCTION wsqueue.choose_by_key(
    q wsqueue.queue, want integer, claimed bigint[], busy text[], holding wsqueue.state[]
) RETURNS wsqueue.choice LANGUAGE plpgsql AS $$
DECLARE
    chosen wsqueue.choice;
    keyed boolean;
    woken_keys text[];
BEGIN
    SELECT array_agg(id), array_agg(key), sum(size), max(crashes), count(key) > 0,
           array_agg(key) FILTER (WHERE woken AND key IS NOT NULL)
    INTO chosen.ids, chosen.keys, chosen.size, chosen.crashes, keyed, woken_keys
    FROM (
        SELECT * FROM (SELECT * FROM wsqueue.scan(q.name, q.floor, claimed, busy, holding) LIMIT want + 4000) ahead
        WHERE NOT is_busy AND NOT is_stuck LIMIT want
    ) free;

    -- With one priority and nothing parked, the scan met each line from its start and in order.
    IF NOT keyed OR NOT (
        wsqueue.any_in_state(q.name, '{parked}')
        OR EXISTS (SELECT FROM wsqueue.message WHERE queue = q.name AND state = 'ready' AND priority < 0)
        OR EXISTS (SELECT FROM wsqueue.message WHERE queue = q.name AND state = 'ready' AND priority > 0)
    ) THEN
        RETURN chosen;
    END IF;

    -- Otherwise it has only shown whose turn it is, and each line gives as many from its start.
    WITH met AS (
        SELECT * FROM unnest(chosen.ids, chosen.keys) WITH ORDINALITY met (id, key, turn)
    ), lines AS (
        SELECT key, min(turn) AS turn,
               count(*) + CASE WHEN key IN (SELECT unnest(woken_keys)) THEN want / cardinality(woken_keys) ELSE 0 END AS n
        FROM met WHERE key IS NOT NULL GROUP BY key
    )
    SELECT array_agg(id), array_agg(key), sum(size), max(crashes) INTO chosen FROM (
        SELECT m.id, m.key, m.crashes, octet_length(m.payload) + coalesce(octet_length(m.metadata), 0) AS size
        FROM (
            SELECT met.turn, m.id, m.key, m.seq, m.crashes, m.payload, m.metadata
            FROM met, LATERAL (SELECT * FROM wsqueue.message WHERE id = met.id OFFSET 0) m WHERE met.key IS NULL
            UNION ALL
            SELECT lines.turn, m.* FROM lines, LATERAL (
                SELECT id, key, seq, crashes, payload, metadata FROM wsqueue.message
                WHERE queue = q.name AND key = lines.key COLLATE "C" AND state IN ('ready', 'parked')
                ORDER BY seq LIMIT lines.n
            ) m
        ) m
        ORDER BY m.turn, m.seq LIMIT want
    ) turns;
    RETURN chosen;
END
$$;

-- The start of an ordered queue that nobody has a message of, up to the first message that holds it.
CREATE OR REPLACE FUNCTION wsqueue.choose_in_order(q wsqueue.queue, want integer, holding wsqueue.state[])
RETURNS wsqueue.choice LANGUAGE plpgsql AS $$
DECLARE
    chosen wsqueue.choice;
    held_at bigint := (SELECT min(seq) FROM wsqueue.message WHERE queue = q.name AND state = ANY (holding) AND due IS NOT NULL);
BEGIN
    -- The index sorts by priority first, so merge the start of each priority in use. Those below and above 0 are
    -- found separately, so as not to pass over what lies under the floor.
    WITH RECURSIVE used (priority, below) AS (
        VALUES (-4294967296, 0::bigint), (0, 4294967296)
        UNION ALL
        SELECT next.priority, used.below FROM used, LATERAL (
            SELECT priority::bigint FROM wsqueue.message m
            WHERE queue = q.name AND state = 'ready' AND m.priority > used.priority AND m.priority < used.below
            ORDER BY m.priority LIMIT 1
        ) next
    )
    SELECT array_agg(id), array_agg(key), sum(size), max(crashes) INTO chosen FROM (
        SELECT m.* FROM used, LATERAL (
            SELECT id, key, seq, crashes, octet_length(payload) + coalesce(octet_length(metadata), 0) AS size
            FROM wsqueue.message m
            WHERE queue = q.name AND state = 'ready' AND m.priority = used.priority
              AND seq >= CASE used.priority WHEN 0 THEN q.floor ELSE 0 END
              AND seq < coalesce(held_at, 9223372036854775807)
            ORDER BY seq LIMIT want
        ) m
        ORDER BY m.seq LIMIT want
    ) start;
    RETURN chosen;
END
$$;

-- Clears the front of the scan after it gave nothing. A line that is merely busy will be free in a moment, so its
-- messages are parked only if they hide the rest from a consumer that is `starving`. Returns whether to scan again.
CREATE OR REPLACE FUNCTION wsqueue.park(
    q wsqueue.queue, claimed bigint[], busy text[], holding wsqueue.state[], starving boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    hidden boolean;
    in_the_way bigint[];
BEGIN
    SELECT count(*) = 4000,
           CASE WHEN starving AND count(*) = 4000 THEN array_agg(id) FILTER (WHERE is_stuck OR is_busy)
                ELSE array_agg(id) FILTER (WHERE is_stuck) END
    INTO hidden, in_the_way
    FROM (SELECT id, is_busy, is_stuck FROM wsqueue.scan(q.name, q.floor, claimed, busy, holding) LIMIT 4000) front;
    UPDATE wsqueue.message SET state = 'parked', due = clock_timestamp() WHERE id = ANY (in_the_way);
    RETURN hidden AND FOUND;
END
$$;
