-- A handler's transaction holds an advisory lock, its tag, by which it can be found also behind a pooler.
CREATE OR REPLACE FUNCTION wsqueue.end_transactions(first_tag bigint, last_tag bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1
      AND (classid::bigint << 32 | objid::bigint) BETWEEN first_tag AND last_tag;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'cannot end the transaction of a handler that runs as another role; grant pg_signal_backend';
END
$$;

-- Selected by a cursor WITH HOLD, which PostgreSQL runs at COMMIT. Only closing that cursor lets a commit through.
CREATE OR REPLACE FUNCTION wsqueue.refuse_commit() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'this transaction is committed by wsqueue, when the handler returns' USING ERRCODE = 'WQ002';
END
$$;

-- The end of a handler's transaction. The `earlier` messages of its lines were handled without one, and would come
-- back after a crash, out of order, if they were left to the next exchange.
CREATE OR REPLACE FUNCTION wsqueue.finish(me bigint, earlier bigint[], handled bigint[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    deleted integer;
BEGIN
    IF earlier <> '{}' THEN
        DELETE FROM wsqueue.message WHERE id = ANY (earlier);
    END IF;
    DELETE FROM wsqueue.message WHERE id = ANY (handled);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    -- Whoever takes a message from a running handler updates its row, so after the DELETE this sees what they did.
    IF deleted < cardinality(handled) OR NOT EXISTS (SELECT FROM wsqueue.consumer WHERE id = me AND handled[1] = ANY (ids)) THEN
        RAISE 'the lease on the message was lost' USING ERRCODE = 'WQ001';
    END IF;
END
$$;

-- What follows when a consumer lets go of messages that are not done, and of lines.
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
    IF keys <> '{}' AND wsqueue.any_aside(of_queue, '{parked}') THEN
        PERFORM wsqueue.wake(of_queue, ARRAY(SELECT DISTINCT unnest(keys)));
    END IF;
END
$$;

-- Takes back what dead consumers had. Any of those messages may be the cause, but only one that ran alone is blamed.
CREATE OR REPLACE FUNCTION wsqueue.evict_lapsed(of_queue text, sparing bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    c wsqueue.consumer;
BEGIN
    FOR c IN
        DELETE FROM wsqueue.consumer
        WHERE queue = of_queue AND id <> sparing AND wsqueue.lapsed(beat, lease, presence) RETURNING *
    LOOP
        PERFORM wsqueue.end_transactions(c.id, c.id + 1048575);
        UPDATE wsqueue.message SET crashes = crashes + 1 WHERE id = ANY (c.ids);
        UPDATE wsqueue.message SET state = 'dead', due = clock_timestamp(), error = format(
            'Crashed: its consumer died or lost its lease %s times while it had this message, the last time alone',
            crashes
        ) WHERE id = ANY (c.ids) AND c.alone AND crashes >= greatest(2, c.max_crashes);
        PERFORM wsqueue.release(of_queue, c.ids, array_remove(c.keys, NULL));
    END LOOP;
END
$$;

-- Returns false if a living consumer disagrees about `ordered`.
CREATE OR REPLACE FUNCTION wsqueue.enrol(
    me bigint, of_queue text, name text, concurrency integer, ordered boolean, skip_dead boolean,
    max_crashes integer, lease float8, presence bigint
) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    PERFORM wsqueue.forget_expired();
    PERFORM wsqueue.lock_queue(of_queue);
    INSERT INTO wsqueue.queue VALUES (of_queue) ON CONFLICT DO NOTHING;
    IF EXISTS (SELECT FROM wsqueue.queue q WHERE q.name = of_queue AND q.ordered <> ordered) THEN
        PERFORM wsqueue.evict_lapsed(of_queue, me);
        IF EXISTS (SELECT FROM wsqueue.consumer c WHERE c.queue = of_queue AND c.ordered <> ordered) THEN
            RETURN false;
        END IF;
        UPDATE wsqueue.queue q SET ordered = ordered WHERE q.name = of_queue;
        PERFORM wsqueue.restore(of_queue, ARRAY(  -- an ordered queue has nothing parked
            SELECT id FROM wsqueue.message WHERE queue = of_queue AND state = 'parked' AND due IS NOT NULL
        ));
    END IF;
    IF skip_dead AND wsqueue.any_aside(of_queue, '{parked}') THEN
        PERFORM wsqueue.wake(of_queue, ARRAY(
            SELECT DISTINCT key FROM wsqueue.message WHERE queue = of_queue AND state = 'dead' AND due IS NOT NULL
        ));
    END IF;
    INSERT INTO wsqueue.consumer (id, queue, name, concurrency, ordered, skip_dead, max_crashes, lease, presence)
    VALUES (me, of_queue, name, concurrency, ordered, skip_dead, max_crashes, lease, presence) ON CONFLICT DO NOTHING;
    RETURN true;
END
$$;

-- Ends the consumer's hold on all but the messages in `keep`, and returns its row as it should be now.
CREATE OR REPLACE FUNCTION wsqueue.settle(c wsqueue.consumer, keep bigint[], done bigint[], failures json)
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
        SELECT * FROM json_to_recordset(failures) failure (id bigint, attempts integer, delay float8, error text)
        WHERE id = ANY (unfinished)
    LOOP
        UPDATE wsqueue.message
        SET state = CASE WHEN f.delay IS NULL THEN 'dead'::wsqueue.state ELSE 'retry' END,
            due = clock_timestamp() + make_interval(secs => coalesce(f.delay, 0)),
            attempts = f.attempts, crashes = 0, error = f.error
        WHERE id = f.id;
    END LOOP;
    IF freed IS NOT NULL AND c.ids <> '{}' THEN
        freed := ARRAY(SELECT unnest(freed) EXCEPT SELECT unnest(c.keys));
    END IF;
    PERFORM wsqueue.release(c.queue, unfinished, freed);
    RETURN c;
END
$$;

-- How many from the start of a choice to take: what fits in `room` bytes, or one if a worker is idle. Messages that a
-- consumer has died with are not fetched ahead, so that the next death has few suspects, and one on its `last_chance`
-- is not taken with others.
CREATE OR REPLACE FUNCTION wsqueue.affordable(ids bigint[], room bigint, idle integer, last_chance integer) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    RETURN count(*) FROM (
        SELECT c.n, sum(octet_length(m.payload) + coalesce(octet_length(m.metadata), 0)) OVER so_far AS size,
               count(*) FILTER (WHERE m.crashes > 0) OVER so_far AS suspects, max(m.crashes) OVER so_far AS crashes
        FROM unnest(ids) WITH ORDINALITY c (id, n), LATERAL (SELECT * FROM wsqueue.message WHERE id = c.id OFFSET 0) m
        WINDOW so_far AS (ORDER BY c.n)
    ) running
    WHERE (size <= room OR (n = 1 AND idle > 0)) AND suspects <= idle AND crashes < last_chance;
END
$$;

-- A consumer's one call. It says what it still has and what became of the rest, so repeating a call whose answer was
-- lost is safe, and gives back what that answer held. Then it claims up to `want` messages, `idle` of which could start
-- at once. Only ids are returned: a client that froze while reading payloads would keep the queue locked.
CREATE OR REPLACE FUNCTION wsqueue.exchange(
    me bigint, of_queue text, this_turn bigint, keep bigint[], done bigint[], failures json,
    want integer, idle integer, room bigint, is_alone boolean, may_evict boolean, leaving boolean,
    OUT outcome text,  -- 'lost', 'paused', 'alone' (the message taken must run so), 'again' (ask at once), or null
    OUT taken bigint[], OUT next_due float8
) LANGUAGE plpgsql SET lock_timeout = '5s' AS $$
DECLARE
    c wsqueue.consumer;
    q wsqueue.queue;
    had integer;
    claimed bigint[];
    busy text[];
    holding wsqueue.state[];
    chosen wsqueue.choice;
    last_chance integer;
    n integer := 0;
BEGIN
    PERFORM wsqueue.lock_queue(of_queue);
    SELECT * INTO c FROM wsqueue.consumer WHERE id = me;
    IF NOT FOUND OR c.turn >= this_turn THEN
        outcome := 'lost';
        RETURN;
    END IF;
    had := cardinality(c.ids);
    IF had > cardinality(keep) THEN
        c := wsqueue.settle(c, keep, done, failures);
    END IF;
    IF leaving THEN
        DELETE FROM wsqueue.consumer WHERE id = me;
        PERFORM wsqueue.notify('queue:' || of_queue);
        RETURN;
    END IF;
    IF may_evict THEN
        PERFORM wsqueue.evict_lapsed(of_queue, me);
    END IF;
    next_due := wsqueue.admit_due(of_queue);
    SELECT * INTO q FROM wsqueue.queue WHERE name = of_queue;

    IF q.paused THEN
        outcome := 'paused';
    ELSIF want > 0 THEN
        SELECT c.ids || array_agg(held.id), array_remove(c.keys || array_agg(held.key), NULL) INTO claimed, busy
        FROM wsqueue.consumer other, unnest(other.ids, other.keys) held (id, key)
        WHERE other.queue = of_queue AND other.id <> me;
        holding := CASE WHEN c.skip_dead THEN '{retry}' ELSE '{retry,dead}' END;
        IF NOT wsqueue.any_aside(of_queue, holding) THEN
            holding := NULL;
        END IF;

        IF NOT q.ordered THEN
            chosen := wsqueue.choose_by_key(q, want, claimed, busy, holding);
        ELSIF claimed = '{}' THEN
            chosen := wsqueue.choose_in_order(q, want, holding);
        END IF;

        n := coalesce(cardinality(chosen.ids), 0);
        IF chosen.size > room OR chosen.crashes > 0 THEN
            last_chance := greatest(1, c.max_crashes - 1);
            n := wsqueue.affordable(chosen.ids, room, idle, last_chance);
            outcome := CASE WHEN n > 0 THEN 'again' END;
            IF (SELECT crashes >= last_chance FROM wsqueue.message WHERE id = chosen.ids[1]) THEN
                outcome := 'alone';
                n := 1;
            END IF;
        ELSIF n = 0 AND NOT q.ordered AND (holding IS NOT NULL OR (idle > 0 AND busy <> '{}')) THEN
            -- Nothing is parked behind a dead letter that another consumer would skip.
            IF EXISTS (SELECT FROM wsqueue.consumer WHERE queue = of_queue AND skip_dead) THEN
                holding := '{retry}';
            END IF;
            outcome := CASE WHEN wsqueue.park(q, claimed, busy, holding, idle > 0) THEN 'again' END;
        END IF;
        taken := chosen.ids[:n];
        IF q.handled >= q.raised + 2048 THEN
            PERFORM wsqueue.raise_floor(q, claimed || taken);
        END IF;
    END IF;

    IF n > 0 OR had > cardinality(c.ids) OR c.alone <> is_alone THEN  -- an idle poll writes nothing
        UPDATE wsqueue.consumer SET turn = this_turn, alone = is_alone, ids = c.ids || taken, keys = c.keys || chosen.keys[:n]
        WHERE id = me;
    END IF;
END
$$;

-- Renews a lease. Returns null if it is lost, and else whether another consumer of the queue has lapsed.
CREATE OR REPLACE FUNCTION wsqueue.beat(me bigint, new_presence bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    of_queue text;
BEGIN
    SET LOCAL synchronous_commit = off;
    PERFORM wsqueue.forget_expired();
    UPDATE wsqueue.consumer SET beat = clock_timestamp(), presence = new_presence WHERE id = me RETURNING queue INTO of_queue;
    RETURN CASE WHEN FOUND THEN EXISTS (
        SELECT FROM wsqueue.consumer WHERE queue = of_queue AND wsqueue.lapsed(beat, lease, presence)
    ) END;
END
$$;
