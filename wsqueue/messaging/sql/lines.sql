-- Moving messages into the scan and out of it. Everything here needs the queue's lock.
--
-- A line is held while a consumer has one of its messages, or while one of them waits for a retry or is dead. The other
-- messages of a held line may be *parked*, so that claims do not pass over them again and again. A line with parked
-- messages is always either held or has a ready message, so whatever ends a hold calls wsqueue.unpark.

-- For the rest of the transaction. A queue's size changes faster than its statistics can. For the same reason no query
-- joins the messages: each asks for rows by value, if need be in a LATERAL with OFFSET 0.
-- `(x IN (SELECT ...)) IS TRUE` is a lookup in a hash table, where the plain form would be a quadratic join.
CREATE OR REPLACE FUNCTION wsqueue.pin_plans() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
            set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true),
            set_config('enable_sort', 'off', true), set_config('max_parallel_workers_per_gather', '0', true),
            set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true);
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.queue_lock(name text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended('wsqueue.queue ' || name, 0)
$$;

CREATE OR REPLACE FUNCTION wsqueue.lock_queue(name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.pin_plans(), pg_advisory_xact_lock(wsqueue.queue_lock(name));
END
$$;

-- For an action that joins a user's transaction. It returns the planner's settings, for wsqueue.leave_transaction.
CREATE OR REPLACE FUNCTION wsqueue.join_transaction(action text) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        RAISE '% can join only a transaction at read committed, which sees what consumers have just done', action
        USING ERRCODE = 'WQ003';
    END IF;
    RETURN jsonb_object_agg(name, current_setting(name)) FROM unnest(ARRAY[
        'enable_seqscan', 'enable_bitmapscan', 'enable_hashjoin', 'enable_mergejoin', 'enable_sort',
        'max_parallel_workers_per_gather', 'jit', 'plan_cache_mode'
    ]) name;
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.leave_transaction(settings jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config(key, value, true) FROM jsonb_each_text(settings);
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.any_parked(of_queue text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM wsqueue.queue q WHERE q.name = of_queue AND wsqueue.first_due(q, 'parked') IS NOT NULL);
END
$$;

-- Puts messages back in the scan, in the places that they had.
CREATE OR REPLACE FUNCTION wsqueue.make_ready(of_queue text, ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF ids <> '{}' THEN
        UPDATE wsqueue.message SET state = 'ready', due = NULL, woken = true WHERE id = ANY (ids) AND queue = of_queue;
        PERFORM wsqueue.come_back(of_queue, ids);
    END IF;
END
$$;

-- Puts the most urgent parked message of each of these lines back in the scan, or the first of them if several are as
-- urgent. When the scan meets it, the claim takes its line from the start, parked messages included. If the line
-- has a dead letter, which may hold that message, the first one before the letter is put back too.
CREATE OR REPLACE FUNCTION wsqueue.unpark(of_queue text, keys text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.make_ready(of_queue, ARRAY(
        SELECT urgent.id FROM (SELECT DISTINCT unnest(keys)) line (key), LATERAL (
            (SELECT m.id FROM wsqueue.message m
            WHERE m.queue = of_queue AND m.key = line.key COLLATE "C" AND m.state = 'parked'
            ORDER BY m.priority, m.seq LIMIT 1)
            UNION
            SELECT first.id FROM wsqueue.holder_of(of_queue, line.key, '{dead}', NULL), LATERAL (
                SELECT m.id, m.state, m.seq FROM wsqueue.message m
                WHERE m.queue = of_queue AND m.key = line.key COLLATE "C" AND m.state IN ('ready', 'parked') ORDER BY m.seq LIMIT 1
            ) first
            WHERE first.state = 'parked' AND NOT EXISTS (SELECT FROM wsqueue.holder_of(of_queue, line.key, '{dead}', first.seq) OFFSET 0)
        ) urgent
    ));
END
$$;

-- The same for the lines of these messages, which held them and no longer do.
CREATE OR REPLACE FUNCTION wsqueue.unpark_behind(of_queue text, ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF wsqueue.any_parked(of_queue) THEN
        PERFORM wsqueue.unpark(of_queue, ARRAY(SELECT key FROM wsqueue.message WHERE id = ANY (ids) AND queue = of_queue));
    END IF;
END
$$;

-- Puts failed messages back in the scan, which frees their lines.
CREATE OR REPLACE FUNCTION wsqueue.restore(of_queue text, ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.make_ready(of_queue, ids);
    PERFORM wsqueue.unpark_behind(of_queue, ids);
END
$$;

-- Makes ready up to 1,000 retries and 1,000 delayed messages that are due. Returns the seconds until the next one is, or
-- null if that is more than `lookahead` seconds away.
CREATE OR REPLACE FUNCTION wsqueue.admit_due(q wsqueue.queue, lookahead float8) RETURNS float8
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    until timestamptz := moment + make_interval(secs => lookahead);
    next_retry timestamptz := wsqueue.first_due(q, 'retry', until);
    next_delayed timestamptz := wsqueue.first_due(q, 'delayed', until);
    joining bigint;
BEGIN
    IF next_retry <= moment THEN
        PERFORM wsqueue.restore(q.name, ARRAY(
            SELECT id FROM wsqueue.message
            WHERE queue = q.name AND state = 'retry' AND due BETWEEN next_retry AND moment ORDER BY due LIMIT 1000
        ));
        next_retry := wsqueue.first_due(q, 'retry', until);
    END IF;
    IF next_delayed <= moment THEN
        FOREACH joining IN ARRAY ARRAY(
            SELECT id FROM wsqueue.message
            WHERE queue = q.name AND state = 'delayed' AND due BETWEEN next_delayed AND moment ORDER BY due, seq LIMIT 1000
            FOR UPDATE SKIP LOCKED
        ) LOOP
            UPDATE wsqueue.message
            SET state = 'ready', published_at = queued_at, queued_at = due, due = NULL, seq = nextval('wsqueue.message_seq')
            WHERE id = joining AND queue = q.name;
        END LOOP;
        next_delayed := wsqueue.first_due(q, 'delayed', until);
        IF joining IS NULL THEN  -- an open transaction is replacing or cancelling all that are due
            next_delayed := moment + '0.05 s';
        END IF;
    END IF;
    RETURN extract(epoch FROM least(next_retry, next_delayed) - moment);
END
$$;
