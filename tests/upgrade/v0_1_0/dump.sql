--
-- PostgreSQL database dump
--


-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: wsqueue; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA wsqueue;


--
-- Name: choice; Type: TYPE; Schema: wsqueue; Owner: -
--

CREATE TYPE wsqueue.choice AS (
	ids bigint[],
	keys text[],
	size bigint,
	crashes integer
);


--
-- Name: state; Type: TYPE; Schema: wsqueue; Owner: -
--

CREATE TYPE wsqueue.state AS ENUM (
    'ready',
    'parked',
    'delayed',
    'retry',
    'dead'
);


--
-- Name: admit_due(text); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.admit_due(of_queue text) RETURNS double precision
    LANGUAGE plpgsql
    AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    next_due timestamptz;
    joining bigint;
BEGIN
    FOR pass IN 1..2 LOOP
        next_due := least(
            (SELECT due FROM "wsqueue".message
             WHERE queue = of_queue AND state = 'delayed' AND due IS NOT NULL ORDER BY due LIMIT 1),
            (SELECT due FROM "wsqueue".message
             WHERE queue = of_queue AND state = 'retry' AND due IS NOT NULL ORDER BY due LIMIT 1)
        );
        EXIT WHEN pass = 2 OR next_due IS NULL OR next_due > moment;

        PERFORM "wsqueue".restore(of_queue, ARRAY(
            SELECT id FROM "wsqueue".message
            WHERE queue = of_queue AND state = 'retry' AND due <= moment ORDER BY due LIMIT 1000
        ));
        FOREACH joining IN ARRAY ARRAY(
            SELECT id FROM "wsqueue".message
            WHERE queue = of_queue AND state = 'delayed' AND due <= moment ORDER BY due, seq LIMIT 1000
        ) LOOP
            UPDATE "wsqueue".message SET state = 'ready', queued_at = due, due = NULL, seq = nextval('"wsqueue".message_seq')
            WHERE id = joining;
        END LOOP;
    END LOOP;
    RETURN extract(epoch FROM next_due - moment);
END
$$;


--
-- Name: affordable(bigint[], bigint, integer, integer); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.affordable(ids bigint[], room bigint, idle integer, last_chance integer) RETURNS integer
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN count(*) FROM (
        SELECT c.n, sum(octet_length(m.payload) + coalesce(octet_length(m.metadata), 0)) OVER so_far AS size,
               count(*) FILTER (WHERE m.crashes > 0) OVER so_far AS suspects, max(m.crashes) OVER so_far AS crashes
        FROM unnest(ids) WITH ORDINALITY c (id, n), LATERAL (SELECT * FROM "wsqueue".message WHERE id = c.id OFFSET 0) m
        WINDOW so_far AS (ORDER BY c.n)
    ) running
    WHERE (size <= room OR (n = 1 AND idle > 0)) AND suspects <= idle AND crashes < last_chance;
END
$$;


--
-- Name: announce(text, boolean); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.announce(queue text, brief boolean) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    topic text := 'queue:' || queue;
    slot integer := 0;
BEGIN
    IF NOT brief THEN
        -- A transaction that has taken a lock before just notifies, or a long one would pile locks up.
        IF current_setting('wsqueue_transaction.announced', true) = 'on' THEN
            PERFORM "wsqueue".notify(topic);
            RETURN;
        END IF;
        slot := 1 + (extract(epoch FROM clock_timestamp()) * 100)::bigint % 1000000;
    END IF;
    IF pg_try_advisory_xact_lock(hashtext('"wsqueue".' || topic), slot) THEN
        PERFORM set_config('wsqueue_transaction.announced', 'on', true), "wsqueue".notify(topic);
    END IF;
END
$$;


--
-- Name: any_aside(text, wsqueue.state[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.any_aside(of_queue text, states wsqueue.state[]) RETURNS boolean
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM "wsqueue".message WHERE queue = of_queue AND state = ANY (states) AND due IS NOT NULL);
END
$$;


--
-- Name: beat(bigint, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.beat(me bigint, new_presence bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    of_queue text;
BEGIN
    SET LOCAL synchronous_commit = off;
    PERFORM "wsqueue".forget_expired();
    UPDATE "wsqueue".consumer SET beat = clock_timestamp(), presence = new_presence WHERE id = me RETURNING queue INTO of_queue;
    RETURN CASE WHEN FOUND THEN EXISTS (
        SELECT FROM "wsqueue".consumer WHERE queue = of_queue AND "wsqueue".lapsed(beat, lease, presence)
    ) END;
END
$$;


SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: queue; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.queue (
    name text NOT NULL COLLATE pg_catalog."C",
    paused boolean DEFAULT false NOT NULL,
    ordered boolean DEFAULT false NOT NULL,
    handled bigint DEFAULT 0 NOT NULL,
    floor bigint DEFAULT 0 NOT NULL,
    raised bigint DEFAULT 0 NOT NULL,
    settled bigint DEFAULT 0 NOT NULL,
    settling bigint DEFAULT 0 NOT NULL,
    publishers text[] DEFAULT '{}'::text[] NOT NULL
);


--
-- Name: choose_by_key(wsqueue.queue, integer, bigint[], text[], wsqueue.state[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.choose_by_key(q wsqueue.queue, want integer, claimed bigint[], busy text[], holding wsqueue.state[]) RETURNS wsqueue.choice
    LANGUAGE plpgsql
    AS $$
DECLARE
    chosen "wsqueue".choice;
    keyed boolean;
    woken_keys text[];
BEGIN
    SELECT array_agg(id), array_agg(key), sum(size), max(crashes), count(key) > 0,
           array_agg(key) FILTER (WHERE woken AND key IS NOT NULL)
    INTO chosen.ids, chosen.keys, chosen.size, chosen.crashes, keyed, woken_keys
    FROM (
        SELECT * FROM (SELECT * FROM "wsqueue".scan(q.name, q.floor, claimed, busy, holding) LIMIT want + 4000) ahead
        WHERE NOT is_busy AND NOT is_stuck LIMIT want
    ) free;

    -- With one priority and nothing parked, the scan met each line from its start and in order.
    IF NOT keyed OR NOT (
        "wsqueue".any_aside(q.name, '{parked}')
        OR EXISTS (SELECT FROM "wsqueue".message WHERE queue = q.name AND state = 'ready' AND priority < 0)
        OR EXISTS (SELECT FROM "wsqueue".message WHERE queue = q.name AND state = 'ready' AND priority > 0)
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
            FROM met, LATERAL (SELECT * FROM "wsqueue".message WHERE id = met.id OFFSET 0) m WHERE met.key IS NULL
            UNION ALL
            SELECT lines.turn, m.* FROM lines, LATERAL (
                SELECT id, key, seq, crashes, payload, metadata FROM "wsqueue".message
                WHERE queue = q.name AND key = lines.key COLLATE "C" AND state IN ('ready', 'parked')
                ORDER BY seq LIMIT lines.n
            ) m
        ) m
        ORDER BY m.turn, m.seq LIMIT want
    ) turns;
    RETURN chosen;
END
$$;


--
-- Name: choose_in_order(wsqueue.queue, integer, wsqueue.state[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.choose_in_order(q wsqueue.queue, want integer, holding wsqueue.state[]) RETURNS wsqueue.choice
    LANGUAGE plpgsql
    AS $$
DECLARE
    chosen "wsqueue".choice;
    held_at bigint := (SELECT min(seq) FROM "wsqueue".message WHERE queue = q.name AND state = ANY (holding) AND due IS NOT NULL);
BEGIN
    -- The index sorts by priority first, so merge the start of each priority in use. Those below and above 0 are
    -- found separately, so as not to pass over what lies under the floor.
    WITH RECURSIVE used (priority, below) AS (
        VALUES (-4294967296, 0::bigint), (0, 4294967296)
        UNION ALL
        SELECT next.priority, used.below FROM used, LATERAL (
            SELECT priority::bigint FROM "wsqueue".message m
            WHERE queue = q.name AND state = 'ready' AND m.priority > used.priority AND m.priority < used.below
            ORDER BY m.priority LIMIT 1
        ) next
    )
    SELECT array_agg(id), array_agg(key), sum(size), max(crashes) INTO chosen FROM (
        SELECT m.* FROM used, LATERAL (
            SELECT id, key, seq, crashes, octet_length(payload) + coalesce(octet_length(metadata), 0) AS size
            FROM "wsqueue".message m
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


--
-- Name: discard(text, bigint[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.discard(of_queue text, ids bigint[]) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    lines text[];
BEGIN
    ids := "wsqueue".select_idle(of_queue, ids, enum_range(NULL::"wsqueue".state));
    WITH discarded AS (DELETE FROM "wsqueue".message WHERE id = ANY (ids) RETURNING key)
    SELECT array_agg(key) INTO lines FROM (
        SELECT key FROM discarded WHERE key IS NOT NULL
        EXCEPT SELECT unnest(keys) FROM "wsqueue".consumer WHERE queue = of_queue
    ) unheld;
    PERFORM "wsqueue".release(of_queue, NULL, lines);
    RETURN cardinality(ids);
END
$$;


--
-- Name: end_transactions(bigint, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.end_transactions(first_tag bigint, last_tag bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1
      AND (classid::bigint << 32 | objid::bigint) BETWEEN first_tag AND last_tag;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'cannot end the transaction of a handler that runs as another role; grant pg_signal_backend';
END
$$;


--
-- Name: enrol(bigint, text, text, integer, boolean, boolean, integer, double precision, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.enrol(me bigint, of_queue text, name text, concurrency integer, ordered boolean, skip_dead boolean, max_crashes integer, lease double precision, presence bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
#variable_conflict use_variable
BEGIN
    PERFORM "wsqueue".forget_expired();
    PERFORM "wsqueue".lock_queue(of_queue);
    INSERT INTO "wsqueue".queue VALUES (of_queue) ON CONFLICT DO NOTHING;
    IF EXISTS (SELECT FROM "wsqueue".queue q WHERE q.name = of_queue AND q.ordered <> ordered) THEN
        PERFORM "wsqueue".evict_lapsed(of_queue, me);
        IF EXISTS (SELECT FROM "wsqueue".consumer c WHERE c.queue = of_queue AND c.ordered <> ordered) THEN
            RETURN false;
        END IF;
        UPDATE "wsqueue".queue q SET ordered = ordered WHERE q.name = of_queue;
        PERFORM "wsqueue".restore(of_queue, ARRAY(  -- an ordered queue has nothing parked
            SELECT id FROM "wsqueue".message WHERE queue = of_queue AND state = 'parked' AND due IS NOT NULL
        ));
    END IF;
    IF skip_dead AND "wsqueue".any_aside(of_queue, '{parked}') THEN
        PERFORM "wsqueue".wake(of_queue, ARRAY(
            SELECT DISTINCT key FROM "wsqueue".message WHERE queue = of_queue AND state = 'dead' AND due IS NOT NULL
        ));
    END IF;
    INSERT INTO "wsqueue".consumer (id, queue, name, concurrency, ordered, skip_dead, max_crashes, lease, presence)
    VALUES (me, of_queue, name, concurrency, ordered, skip_dead, max_crashes, lease, presence) ON CONFLICT DO NOTHING;
    RETURN true;
END
$$;


--
-- Name: evict_lapsed(text, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.evict_lapsed(of_queue text, sparing bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    c "wsqueue".consumer;
BEGIN
    FOR c IN
        DELETE FROM "wsqueue".consumer
        WHERE queue = of_queue AND id <> sparing AND "wsqueue".lapsed(beat, lease, presence) RETURNING *
    LOOP
        PERFORM "wsqueue".end_transactions(c.id, c.id + 1048575);
        UPDATE "wsqueue".message SET crashes = crashes + 1 WHERE id = ANY (c.ids);
        UPDATE "wsqueue".message SET state = 'dead', due = clock_timestamp(), error = format(
            'Crashed: its consumer died or lost its lease %s times while it had this message, the last time alone',
            crashes
        ) WHERE id = ANY (c.ids) AND c.alone AND crashes >= greatest(2, c.max_crashes);
        PERFORM "wsqueue".release(of_queue, c.ids, array_remove(c.keys, NULL));
    END LOOP;
END
$$;


--
-- Name: exchange(bigint, text, bigint, bigint[], bigint[], json, integer, integer, bigint, boolean, boolean, boolean); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.exchange(me bigint, of_queue text, this_turn bigint, keep bigint[], done bigint[], failures json, want integer, idle integer, room bigint, is_alone boolean, may_evict boolean, leaving boolean, OUT outcome text, OUT taken bigint[], OUT next_due double precision) RETURNS record
    LANGUAGE plpgsql
    SET lock_timeout TO '5s'
    AS $$
DECLARE
    c "wsqueue".consumer;
    q "wsqueue".queue;
    had integer;
    claimed bigint[];
    busy text[];
    holding "wsqueue".state[];
    chosen "wsqueue".choice;
    last_chance integer;
    n integer := 0;
BEGIN
    PERFORM "wsqueue".lock_queue(of_queue);
    SELECT * INTO c FROM "wsqueue".consumer WHERE id = me;
    IF NOT FOUND OR c.turn >= this_turn THEN
        outcome := 'lost';
        RETURN;
    END IF;
    had := cardinality(c.ids);
    IF had > cardinality(keep) THEN
        c := "wsqueue".settle(c, keep, done, failures);
    END IF;
    IF leaving THEN
        DELETE FROM "wsqueue".consumer WHERE id = me;
        PERFORM "wsqueue".notify('queue:' || of_queue);
        RETURN;
    END IF;
    IF may_evict THEN
        PERFORM "wsqueue".evict_lapsed(of_queue, me);
    END IF;
    next_due := "wsqueue".admit_due(of_queue);
    SELECT * INTO q FROM "wsqueue".queue WHERE name = of_queue;

    IF q.paused THEN
        outcome := 'paused';
    ELSIF want > 0 THEN
        SELECT c.ids || array_agg(held.id), array_remove(c.keys || array_agg(held.key), NULL) INTO claimed, busy
        FROM "wsqueue".consumer other, unnest(other.ids, other.keys) held (id, key)
        WHERE other.queue = of_queue AND other.id <> me;
        holding := CASE WHEN c.skip_dead THEN '{retry}' ELSE '{retry,dead}' END;
        IF NOT "wsqueue".any_aside(of_queue, holding) THEN
            holding := NULL;
        END IF;

        IF NOT q.ordered THEN
            chosen := "wsqueue".choose_by_key(q, want, claimed, busy, holding);
        ELSIF claimed = '{}' THEN
            chosen := "wsqueue".choose_in_order(q, want, holding);
        END IF;

        n := coalesce(cardinality(chosen.ids), 0);
        IF chosen.size > room OR chosen.crashes > 0 THEN
            last_chance := greatest(1, c.max_crashes - 1);
            n := "wsqueue".affordable(chosen.ids, room, idle, last_chance);
            outcome := CASE WHEN n > 0 THEN 'again' END;
            IF (SELECT crashes >= last_chance FROM "wsqueue".message WHERE id = chosen.ids[1]) THEN
                outcome := 'alone';
                n := 1;
            END IF;
        ELSIF n = 0 AND NOT q.ordered AND (holding IS NOT NULL OR (idle > 0 AND busy <> '{}')) THEN
            -- Nothing is parked behind a dead letter that another consumer would skip.
            IF EXISTS (SELECT FROM "wsqueue".consumer WHERE queue = of_queue AND skip_dead) THEN
                holding := '{retry}';
            END IF;
            outcome := CASE WHEN "wsqueue".park(q, claimed, busy, holding, idle > 0) THEN 'again' END;
        END IF;
        taken := chosen.ids[:n];
        IF q.handled >= q.raised + 2048 THEN
            PERFORM "wsqueue".raise_floor(q, claimed || taken);
        END IF;
    END IF;

    IF n > 0 OR had > cardinality(c.ids) OR c.alone <> is_alone THEN  -- an idle poll writes nothing
        UPDATE "wsqueue".consumer SET turn = this_turn, alone = is_alone, ids = c.ids || taken, keys = c.keys || chosen.keys[:n]
        WHERE id = me;
    END IF;
END
$$;


--
-- Name: finish(bigint, bigint[], bigint[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.finish(me bigint, earlier bigint[], handled bigint[]) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    deleted integer;
BEGIN
    IF earlier <> '{}' THEN
        DELETE FROM "wsqueue".message WHERE id = ANY (earlier);
    END IF;
    DELETE FROM "wsqueue".message WHERE id = ANY (handled);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    -- Whoever takes a message from a running handler updates its row, so after the DELETE this sees what they did.
    IF deleted < cardinality(handled) OR NOT EXISTS (SELECT FROM "wsqueue".consumer WHERE id = me AND handled[1] = ANY (ids)) THEN
        RAISE 'the lease on the message was lost' USING ERRCODE = 'WQ001';
    END IF;
END
$$;


--
-- Name: forget_expired(); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.forget_expired() RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '20ms'
    AS $$
BEGIN
    DELETE FROM "wsqueue".dedupe WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM "wsqueue".dedupe WHERE expires < now() ORDER BY expires LIMIT 50000 FOR UPDATE SKIP LOCKED
    ));
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END
$$;


--
-- Name: ingest_batch(text, bigint, bigint, text, text, text, json, double precision, boolean, boolean, json, json, json, json, json, text, json, json); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.ingest_batch(feed text, me bigint, number bigint, new_checkpoint text, into_queue text, payloads text, common json, dedupe_window double precision, notify boolean, brief boolean, type json DEFAULT NULL::json, key json DEFAULT NULL::json, dedupe_id json DEFAULT NULL::json, priority json DEFAULT NULL::json, schema_version json DEFAULT NULL::json, metadata text DEFAULT NULL::text, is_bytes json DEFAULT NULL::json, error json DEFAULT NULL::json) RETURNS bigint
    LANGUAGE plpgsql
    SET lock_timeout TO '2s'
    AS $$
DECLARE
    before "wsqueue".ingest;
    added bigint := 0;
BEGIN
    SELECT * INTO before FROM "wsqueue".ingest WHERE name = feed AND leader = me FOR NO KEY UPDATE;
    IF NOT FOUND OR before.batch >= number THEN
        RETURN before.batch_stored;
    END IF;
    IF payloads IS NOT NULL THEN
        SELECT s.stored INTO added FROM "wsqueue".store(
            into_queue, payloads, common, dedupe_window, notify, brief, NULL,
            type, key, dedupe_id, priority, schema_version, metadata, is_bytes, error
        ) s;
    END IF;
    UPDATE "wsqueue".ingest
    SET batch = number, batch_stored = added, stored = stored + added, checkpoint = coalesce(new_checkpoint, checkpoint),
        beat = clock_timestamp(), last_item_at = clock_timestamp()
    WHERE name = feed;
    RETURN added;
END
$$;


--
-- Name: lapsed(timestamp with time zone, double precision, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.lapsed(beat timestamp with time zone, lease double precision, presence bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    silence float8 := extract(epoch FROM clock_timestamp() - greatest(beat, pg_postmaster_start_time()));
BEGIN
    RETURN CASE
        WHEN silence > lease THEN true
        WHEN silence <= 2 THEN false
        WHEN presence IS NULL THEN silence > lease / 3
        ELSE pg_try_advisory_xact_lock(presence)
    END;
END
$$;


--
-- Name: lead(text, bigint, text, text, double precision, bigint, boolean); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.lead(feed text, me bigint, my_name text, into_queue text, my_lease double precision, my_presence bigint, may_depose boolean) RETURNS boolean
    LANGUAGE plpgsql
    SET lock_timeout TO '1s'
    AS $$
BEGIN
    INSERT INTO "wsqueue".ingest (name) VALUES (feed) ON CONFLICT DO NOTHING;
    UPDATE "wsqueue".ingest
    SET leader = me, leader_name = my_name, queue = into_queue, lease = my_lease, presence = my_presence,
        beat = clock_timestamp(), batch = CASE WHEN leader = me THEN batch ELSE 0 END
    WHERE name = feed AND (leader IS NULL OR leader = me OR (may_depose AND "wsqueue".lapsed(beat, lease, presence)));
    RETURN FOUND;
END
$$;


--
-- Name: limiter_book(text, text, text); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_book(pool text, key text, queue text DEFAULT ''::text) RETURNS text
    LANGUAGE sql IMMUTABLE
    AS $$ SELECT pool || chr(10) || key || chr(10) || queue $$;


--
-- Name: limiter_charge(text, text, bigint, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_charge(_pool text, _book text, _cost bigint, _at bigint) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
DECLARE
    _last record;
BEGIN
    SELECT at, total INTO _last FROM "wsqueue".limiter_grant WHERE book = _book ORDER BY at DESC LIMIT 1;
    _at := greatest(_at, _last.at + 1);
    INSERT INTO "wsqueue".limiter_grant VALUES (_at, _cost, coalesce(_last.total, 0) + _cost, _pool, _book);
    RETURN _at;
END
$$;


--
-- Name: limiter_decide(text, jsonb, jsonb, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_decide(_pool text, _request jsonb, _gate jsonb, _received bigint) RETURNS jsonb
    LANGUAGE plpgsql
    AS $$
DECLARE
    _key text := _gate->>'key';
    _client bigint := (_request->'client')::bigint;
    _windows jsonb := _request->'windows';
    _book text := "wsqueue".limiter_book(_pool, _key);
    _now bigint := "wsqueue".limiter_now();
    _running bigint := (_gate->'running')::bigint;
    _slots bigint := (_request->>'max_concurrency')::bigint;  -- null if there is no such limit
    _floor bigint := "wsqueue".limiter_floor_of(_pool, 'seats');
    _seats record;
    _ask record;
    _paused_until bigint;
    _room bigint;
    _ahead bigint := 0;            -- the cost that stands in line so far
    _cost bigint;
    _share_room jsonb := '{}';     -- by queue: what its share had left at first
    _share_ahead jsonb := '{}';    -- by queue: the cost that stands in line so far
    _in_share bigint;
    _before record;                -- the line without the ask at hand
    _charges jsonb := '{}';        -- by queue: the cost granted
    _charge bigint := 0;
    _granted bigint[] := '{}';
    _waiting jsonb[] := '{}';
    _openings jsonb := '{}';       -- by queue: when its first refused call may fit
    _contended boolean := false;
    _queue text;
    _at bigint;
BEGIN
    SELECT max(exchange) FILTER (WHERE client = _client) AS exchange,
           max(running) FILTER (WHERE client = _client) AS was_running,
           max(ctid) FILTER (WHERE client = _client) AS own,
           coalesce(sum(running) FILTER (WHERE client <> _client), 0) AS running_elsewhere,
           -- A process that waits asks again at least twice a second. One that has stopped loses its turn.
           array_agg(ctid) FILTER (
               WHERE client <> _client AND asks <> '[]' AND beat > clock_timestamp() - interval '1.25 s') AS rivals
    INTO _seats
    FROM (SELECT ctid, * FROM "wsqueue".limiter_seat WHERE book = _book AND stamp >= _floor ORDER BY stamp) AS seat;
    IF _seats.exchange > (_request->'number')::bigint THEN
        RETURN NULL;
    END IF;

    IF _gate->'asks' <> '[]' THEN
        -- Not max(until), for which the planner may walk through the pauses of all keys.
        _paused_until := greatest(
            (SELECT until FROM "wsqueue".limiter_pause WHERE pool = _pool AND key = ''),
            (SELECT until FROM "wsqueue".limiter_pause WHERE pool = _pool AND key = _key));
        _room := CASE WHEN _paused_until > _now THEN 0 ELSE "wsqueue".limiter_room(_book, _windows, _now) END;
        _slots := _slots - _seats.running_elsewhere - _running;
        FOR _ask IN
            SELECT client = _client AS own, n - 1 AS place, ask, ask->>0 AS queue, since,
                   (ask->3)::bigint AS cost, (ask->4)::bigint AS calls, (ask->6)::bigint AS stay, share
            FROM (
                SELECT _client AS client, n, ask, _request->'shares'->(ask->>0) AS share,
                       -- Never before the calls ahead in this process, whose exchange may have taken longer to arrive.
                       max(coalesce((ask->>2)::bigint, _received - (ask->5)::bigint))
                           OVER (PARTITION BY (ask->1)::integer ORDER BY n) AS since
                FROM jsonb_array_elements(_gate->'asks') WITH ORDINALITY AS own(ask, n)
                UNION ALL
                SELECT client, n, ask, coalesce(_request->'shares'->(ask->>0), shares->(ask->>0)), (ask->2)::bigint
                FROM "wsqueue".limiter_seat AS seat, jsonb_array_elements(asks) WITH ORDINALITY AS other(ask, n)
                WHERE seat.ctid = ANY(_seats.rivals) AND (ask->6)::bigint > _now
            ) AS line
            ORDER BY (ask->1)::integer, since, client, n
        LOOP
            _before := (_ahead, _slots, _share_ahead);
            _queue := _ask.queue;
            _cost := _ask.cost;
            IF _ask.share <> '[]' THEN
                IF NOT _share_room ? _queue THEN
                    _share_room := _share_room || jsonb_build_object(
                        _queue, "wsqueue".limiter_room("wsqueue".limiter_book(_pool, _key, _queue), _ask.share, _now));
                END IF;
                _in_share := coalesce((_share_ahead->_queue)::bigint, 0);
                _share_ahead := _share_ahead || jsonb_build_object(_queue, _in_share + _cost);
                _in_share := (_share_room->_queue)::bigint - _in_share;
                IF _cost > _in_share THEN  -- it holds up its own queue, and no other
                    _cost := CASE WHEN _ask.calls > 0 THEN greatest(_in_share, 0) ELSE 0 END;
                END IF;
            END IF;
            IF _cost > 0 THEN
                _ahead := _ahead + _cost;
                _slots := _slots - least(greatest(_ask.calls, 1), _cost);
            END IF;

            IF NOT _ask.own THEN
                CONTINUE;
            ELSIF _ask.calls = 0 AND _cost > 0 AND _ahead <= _room AND coalesce(_slots, 0) >= 0 THEN
                _granted := _granted || _ask.place;
                _charge := _charge + _cost;
                _charges := _charges || jsonb_build_object(_queue, coalesce((_charges->_queue)::bigint, 0) + _cost);
                CONTINUE;
            END IF;
            IF _ask.calls = 0 AND NOT _openings ? _queue THEN
                _contended := _contended OR _seats.rivals IS NOT NULL OR coalesce(_slots, 0) < 0;
                _openings := _openings || jsonb_build_object(_queue, greatest(
                    _paused_until,
                    "wsqueue".limiter_opening(_book, _windows, _ahead - _cost + _ask.cost, _now),
                    "wsqueue".limiter_opening(
                        "wsqueue".limiter_book(_pool, _key, _queue), _ask.share, (_share_ahead->_queue)::bigint, _now)));
            END IF;
            IF _ask.stay > 0 THEN
                _waiting := _waiting || jsonb_build_array(
                    _queue, _ask.ask->1, _ask.since, _ask.cost, _ask.calls, 0, _received + _ask.stay);
            ELSE
                SELECT _before.f1, _before.f2, _before.f3 INTO _ahead, _slots, _share_ahead;
            END IF;
        END LOOP;
    END IF;

    IF _charge > 0 AND _windows <> '[]' THEN
        -- Dated ahead by the time that the calls may need to hear of it and start.
        _at := "wsqueue".limiter_now() + coalesce((_request->>'lead')::bigint, 0);
        _at := "wsqueue".limiter_charge(_pool, _book, _charge, _at);
        PERFORM "wsqueue".limiter_charge(_pool, "wsqueue".limiter_book(_pool, _key, key), value::bigint, _at)
        FROM jsonb_each(_charges);
    END IF;
    IF _slots IS NOT NULL THEN
        _running := _running + cardinality(_granted);
    END IF;
    IF _seats.own IS NOT NULL THEN
        DELETE FROM "wsqueue".limiter_seat WHERE ctid = _seats.own;
    END IF;
    IF _running > 0 OR cardinality(_waiting) > 0 THEN
        INSERT INTO "wsqueue".limiter_seat
        VALUES (_pool, _book, nextval('"wsqueue".limiter_stamp'), _client, (_request->'number')::bigint, _running,
                to_jsonb(_waiting), _request->'shares', clock_timestamp(), (_request->>'presence')::bigint);
    END IF;
    IF _running < _seats.was_running AND _seats.rivals IS NOT NULL THEN
        PERFORM "wsqueue".notify('limiter:' || _pool);
    END IF;
    RETURN jsonb_build_object(
        'decided', _now, 'granted', _granted, 'at', _at, 'openings', _openings, 'contended', _contended);
END
$$;


--
-- Name: limiter_exchange(text, jsonb); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_exchange(_pool text, _request jsonb) RETURNS jsonb
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    SET lock_timeout TO '5s'
    AS $$
DECLARE
    _received bigint := "wsqueue".limiter_now();
    _item jsonb;
    _at bigint;
    _answers jsonb[] := '{}';
    _durable boolean := false;
    _untidy boolean := false;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('"wsqueue".limiter ' || _pool, 0));
    IF (_request->'tidy')::boolean THEN
        _untidy := "wsqueue".limiter_tidy(_pool, _request->'windows', _received);
    END IF;

    FOR i IN 0 .. jsonb_array_length(_request->'pauses') - 1 LOOP
        _item := _request->'pauses'->i;
        _durable := true;
        IF _item->>'duration' IS NULL THEN
            DELETE FROM "wsqueue".limiter_pause WHERE pool = _pool AND key = _item->>'key';
        ELSE
            INSERT INTO "wsqueue".limiter_pause AS old
            VALUES (_pool, _item->>'key', _received + (_item->'duration')::bigint)
            ON CONFLICT (pool, key) DO UPDATE SET until = greatest(old.until, excluded.until);
        END IF;
    END LOOP;

    -- For calls that had given up by the time that their grant arrived, and for those that started late: these are
    -- charged again, at the time of their start.
    FOR i IN 0 .. jsonb_array_length(_request->'refunds') - 1 LOOP
        _item := _request->'refunds'->i;
        UPDATE "wsqueue".limiter_grant
        SET total = total - (_item->'cost')::bigint,
            cost = cost - CASE WHEN at = (_item->'at')::bigint THEN (_item->'cost')::bigint ELSE 0 END
        WHERE ctid = ANY(ARRAY(
            SELECT later.ctid FROM unnest(ARRAY['', _item->>'queue']) AS queue, LATERAL (
                SELECT ctid FROM "wsqueue".limiter_grant
                WHERE book = "wsqueue".limiter_book(_pool, _item->>'key', queue) AND at >= (_item->'at')::bigint
                ORDER BY at) AS later));
        IF _item ? 'late' THEN
            _at := least((_item->'at')::bigint + (_item->'late')::bigint, _received);
            _at := "wsqueue".limiter_charge(
                _pool, "wsqueue".limiter_book(_pool, _item->>'key'), (_item->'cost')::bigint, _at);
            PERFORM "wsqueue".limiter_charge(
                _pool, "wsqueue".limiter_book(_pool, _item->>'key', _item->>'queue'), (_item->'cost')::bigint, _at);
        END IF;
    END LOOP;

    FOR i IN 0 .. jsonb_array_length(_request->'gates') - 1 LOOP
        _item := "wsqueue".limiter_decide(_pool, _request, _request->'gates'->i, _received);
        _durable := _durable OR coalesce(_item->'granted' <> '[]', false);
        _answers := _answers || _item;
    END LOOP;

    -- A grant that a crash forgot would be given twice. All else is sent again anyway, and need not wait for the disk.
    IF NOT _durable THEN
        PERFORM set_config('synchronous_commit', 'off', true);
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN jsonb_build_object(
        'received', _received, 'now', "wsqueue".limiter_now(), 'gates', _answers, 'untidy', _untidy);
END
$$;


--
-- Name: limiter_floor_of(text, text); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_floor_of(_pool text, _kind text) RETURNS bigint
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN coalesce(
        (SELECT level FROM "wsqueue".limiter_floor WHERE pool = _pool AND kind = _kind ORDER BY stamp DESC LIMIT 1), 0);
END
$$;


--
-- Name: limiter_move_floor(text, text, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_move_floor(_pool text, _kind text, _level bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    DELETE FROM "wsqueue".limiter_floor WHERE ctid = (
        SELECT ctid FROM "wsqueue".limiter_floor WHERE pool = _pool AND kind = _kind ORDER BY stamp DESC LIMIT 1);
    INSERT INTO "wsqueue".limiter_floor VALUES (_pool, _kind, nextval('"wsqueue".limiter_stamp'), _level);
END
$$;


--
-- Name: limiter_now(); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_now() RETURNS bigint
    LANGUAGE sql
    AS $$ SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint $$;


--
-- Name: limiter_opening(text, jsonb, bigint, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_opening(_book text, _windows jsonb, _cost bigint, _now bigint) RETURNS bigint
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _opening bigint := _now;
    _total bigint := (SELECT total FROM "wsqueue".limiter_grant WHERE book = _book ORDER BY at DESC LIMIT 1);
    _size bigint;
    _span bigint;
    _rest bigint;
    _first bigint;
BEGIN
    FOR i IN 0 .. jsonb_array_length(_windows) - 1 LOOP
        _size := (_windows->i->0)::bigint;
        _span := (_windows->i->1)::bigint;
        _rest := (_cost - 1) % _size + 1;
        _first := _now;
        IF "wsqueue".limiter_used(_book, _now - _span) + _rest > _size THEN
            SELECT at + _span INTO _first FROM "wsqueue".limiter_grant
            WHERE book = _book AND total >= _total + _rest - _size ORDER BY total, at LIMIT 1;
        END IF;
        _opening := greatest(_opening, _first + least((_cost - 1) / _size, 1000) * _span);
    END LOOP;
    RETURN _opening;
END
$$;


--
-- Name: limiter_quotas(); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_quotas() RETURNS TABLE(pool text, size bigint, span bigint, used bigint, paused bigint, idle bigint)
    LANGUAGE sql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET jit TO 'off'
    AS $$
    SELECT pool, size, span, "wsqueue".limiter_used("wsqueue".limiter_book(pool, ''), now - span),
           greatest((SELECT until - now FROM "wsqueue".limiter_pause AS p WHERE p.pool = l.pool AND key = ''), 0),
           greatest(now - seen, 0)
    FROM (SELECT *, max(seen) OVER (PARTITION BY pool) AS latest FROM "wsqueue".limiter_limit) AS l,
         "wsqueue".limiter_now() AS now
    WHERE seen > latest - 60000000
    ORDER BY pool, span, size
$$;


--
-- Name: limiter_room(text, jsonb, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_room(_book text, _windows jsonb, _now bigint) RETURNS bigint
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    _room bigint := 1e18;
BEGIN
    FOR i IN 0 .. jsonb_array_length(_windows) - 1 LOOP
        _room := least(_room, (_windows->i->0)::bigint - "wsqueue".limiter_used(_book, _now - (_windows->i->1)::bigint));
    END LOOP;
    RETURN _room;
END
$$;


--
-- Name: limiter_tidy(text, jsonb, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_tidy(_pool text, _windows jsonb, _now bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    _batch CONSTANT integer := 2000;
    _minute CONSTANT bigint := 60000000;
    _each record;
    _floor bigint;
    _deleted bigint;
    _latest bigint;
    _seats tid[];
    _more boolean := false;
BEGIN
    INSERT INTO "wsqueue".limiter_limit
    SELECT DISTINCT _pool, (w->0)::bigint, (w->1)::bigint, _now FROM jsonb_array_elements(_windows) AS w
    ON CONFLICT (pool, size, span) DO UPDATE SET seen = excluded.seen
    WHERE abs(excluded.seen - limiter_limit.seen) >= 1000000;  -- one new row version a second, however many processes

    FOR _each IN
        SELECT pool, max(span) AS span FROM "wsqueue".limiter_limit
        GROUP BY pool HAVING pool = _pool OR max(seen) < _now - _minute
    LOOP
        CONTINUE WHEN NOT pg_try_advisory_xact_lock(hashtextextended('"wsqueue".limiter ' || _each.pool, 0));
        _floor := "wsqueue".limiter_floor_of(_each.pool, 'grants');
        WITH gone AS (
            DELETE FROM "wsqueue".limiter_grant WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM "wsqueue".limiter_grant
                WHERE pool = _each.pool AND at BETWEEN _floor AND _now - _each.span ORDER BY at LIMIT _batch))
            RETURNING at)
        SELECT count(*), max(at) INTO _deleted, _latest FROM gone;
        IF _deleted > 0 OR _floor > _now THEN  -- the latter if the clock was set back
            PERFORM "wsqueue".limiter_move_floor(_each.pool, 'grants', coalesce(_latest, 0));
        END IF;
        IF _deleted = _batch THEN
            _more := true;
        ELSE
            DELETE FROM "wsqueue".limiter_limit WHERE pool = _each.pool AND seen + span < _now - 7 * 1440 * _minute;
        END IF;
    END LOOP;

    DELETE FROM "wsqueue".limiter_pause WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM "wsqueue".limiter_pause WHERE until <= _now ORDER BY until LIMIT _batch FOR UPDATE SKIP LOCKED));

    _floor := "wsqueue".limiter_floor_of(_pool, 'seats');
    SELECT array_agg(ctid), coalesce(min(stamp), nextval('"wsqueue".limiter_stamp')) INTO _seats, _floor
    FROM (SELECT ctid, stamp FROM "wsqueue".limiter_seat WHERE pool = _pool AND stamp >= _floor ORDER BY stamp) AS seat;
    PERFORM "wsqueue".limiter_move_floor(_pool, 'seats', _floor);
    -- After an outage of the database every process looks dead. So one is first doubted, and loses its slots only if
    -- it then stays silent for longer than it takes to connect again.
    DELETE FROM "wsqueue".limiter_seat WHERE ctid = ANY(_seats) AND doubted < clock_timestamp() - interval '2 s';
    UPDATE "wsqueue".limiter_seat SET doubted = clock_timestamp()
    WHERE ctid = ANY(_seats) AND doubted IS NULL AND "wsqueue".lapsed(beat, 15, presence);
    RETURN _more;
END
$$;


--
-- Name: limiter_used(text, bigint); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.limiter_used(_book text, _after bigint) RETURNS bigint
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    RETURN coalesce(
        (SELECT total FROM "wsqueue".limiter_grant WHERE book = _book ORDER BY at DESC LIMIT 1)
        - (SELECT total - cost FROM "wsqueue".limiter_grant WHERE book = _book AND at > _after ORDER BY at LIMIT 1),
        0);
END
$$;


--
-- Name: lock_queue(text); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.lock_queue(name text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
            set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true),
            set_config('enable_sort', 'off', true), set_config('max_parallel_workers_per_gather', '0', true),
            set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true),
            pg_advisory_xact_lock(hashtextextended('"wsqueue".queue ' || name, 0));
END
$$;


--
-- Name: notify(text); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.notify(topic text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM pg_notify((parse_ident('"wsqueue".notify'))[1], topic);
END
$$;


--
-- Name: park(wsqueue.queue, bigint[], text[], wsqueue.state[], boolean); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.park(q wsqueue.queue, claimed bigint[], busy text[], holding wsqueue.state[], starving boolean) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    hidden boolean;
    in_the_way bigint[];
BEGIN
    SELECT count(*) = 4000,
           CASE WHEN starving AND count(*) = 4000 THEN array_agg(id) FILTER (WHERE is_stuck OR is_busy)
                ELSE array_agg(id) FILTER (WHERE is_stuck) END
    INTO hidden, in_the_way
    FROM (SELECT id, is_busy, is_stuck FROM "wsqueue".scan(q.name, q.floor, claimed, busy, holding) LIMIT 4000) front;
    UPDATE "wsqueue".message SET state = 'parked', due = clock_timestamp() WHERE id = ANY (in_the_way);
    RETURN hidden AND FOUND;
END
$$;


--
-- Name: publish(text, text, anycompatible, text, integer, interval, text, integer, jsonb, interval); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.publish(queue text, type text, payload anycompatible, key text DEFAULT NULL::text, priority integer DEFAULT 0, delay interval DEFAULT NULL::interval, dedupe_id text DEFAULT NULL::text, schema_version integer DEFAULT 1, metadata jsonb DEFAULT NULL::jsonb, dedupe_window interval DEFAULT '01:00:00'::interval) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
DECLARE
    is_bytes boolean := pg_typeof(payload) = 'bytea'::regtype;
    body text := payload::text;
    fault text;
BEGIN
    fault := CASE
        WHEN (length(queue) BETWEEN 1 AND 128 AND queue !~ '[[:cntrl:]]') IS NOT TRUE
            THEN 'queue must have 1 to 128 printable characters'
        WHEN (length(type) BETWEEN 1 AND 128 AND type !~ '[[:cntrl:]]') IS NOT TRUE
            THEN 'type must have 1 to 128 printable characters'
        WHEN length(key) NOT BETWEEN 1 AND 512 THEN 'key must have 1 to 512 characters'
        WHEN length(dedupe_id) NOT BETWEEN 1 AND 512 THEN 'dedupe_id must have 1 to 512 characters'
        WHEN jsonb_typeof(metadata) <> 'object' THEN 'metadata must be a JSON object'
        WHEN delay > '1000000000 seconds' THEN 'delay must be at most 1,000,000,000 seconds'
        WHEN body IS NULL THEN 'payload is NULL; the JSON null is written ''null'''
        WHEN octet_length(body) > CASE WHEN is_bytes THEN 2 + 2 * 67108864 ELSE 67108864 END
            THEN 'payload is larger than 64 MiB'
    END;
    IF fault IS NOT NULL THEN
        RAISE 'cannot publish: %', fault USING ERRCODE = 'invalid_parameter_value';
    END IF;
    RETURN last_id FROM "wsqueue".store(
        queue, CASE WHEN is_bytes THEN replace(encode(body::bytea, 'base64'), chr(10), '') ELSE body::json::text END,
        json_build_object(
            'type', type, 'key', key, 'dedupe_id', dedupe_id, 'priority', priority, 'schema_version', schema_version,
            'metadata', metadata::text, 'is_bytes', is_bytes
        ),
        extract(epoch FROM dedupe_window), true, false, clock_timestamp() + nullif(delay, '0')
    );
END
$$;


--
-- Name: raise_floor(wsqueue.queue, bigint[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.raise_floor(q wsqueue.queue, claimed bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    drawn bigint := (SELECT last_value FROM "wsqueue".message_seq WHERE is_called);
    drawers text[];
    prepared boolean;
BEGIN
    SELECT coalesce(array_agg(virtualtransaction), '{}'), bool_or(pid IS NULL) INTO drawers, prepared FROM pg_locks
    WHERE relation = '"wsqueue".message_seq'::regclass AND mode = 'RowExclusiveLock'
      AND pid IS DISTINCT FROM pg_backend_pid();
    -- A transaction changes its name when it is prepared, so while there is one, nobody can be said to have ended.
    IF prepared IS NOT TRUE AND NOT q.publishers && drawers THEN
        q.settled := CASE WHEN drawers = '{}' THEN drawn ELSE q.settling END;
        q.settling := drawn;
        q.publishers := drawers;
    END IF;
    UPDATE "wsqueue".queue
    SET raised = handled, settled = q.settled, settling = q.settling, publishers = q.publishers, floor = least(
        q.settled + 1,
        (SELECT seq FROM "wsqueue".message
         WHERE queue = q.name AND state = 'ready' AND priority = 0 AND seq >= q.floor
           AND id NOT IN (SELECT unnest(claimed))
         ORDER BY seq LIMIT 1)
    ) WHERE name = q.name;
END
$$;


--
-- Name: redrive(text, bigint[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.redrive(of_queue text, ids bigint[]) RETURNS integer
    LANGUAGE plpgsql
    AS $$
BEGIN
    ids := "wsqueue".select_idle(of_queue, ids, '{dead}');
    UPDATE "wsqueue".message SET attempts = 0, crashes = 0, error = NULL WHERE id = ANY (ids);
    PERFORM "wsqueue".restore(of_queue, ids);
    RETURN cardinality(ids);
END
$$;


--
-- Name: refuse_commit(); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.refuse_commit() RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'this transaction is committed by wsqueue, when the handler returns' USING ERRCODE = 'WQ002';
END
$$;


--
-- Name: release(text, bigint[], text[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.release(of_queue text, ids bigint[], keys text[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    lowest bigint;
BEGIN
    IF ids <> '{}' THEN
        lowest := (SELECT min(seq) FROM "wsqueue".message WHERE id = ANY (ids) AND due IS NULL);
        UPDATE "wsqueue".queue SET floor = lowest WHERE name = of_queue AND floor > lowest;
        PERFORM "wsqueue".notify('queue:' || of_queue);
    END IF;
    IF keys <> '{}' AND "wsqueue".any_aside(of_queue, '{parked}') THEN
        PERFORM "wsqueue".wake(of_queue, ARRAY(SELECT DISTINCT unnest(keys)));
    END IF;
END
$$;


--
-- Name: restore(text, bigint[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.restore(of_queue text, ids bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    lowest bigint;
BEGIN
    WITH restored AS (
        UPDATE "wsqueue".message SET state = 'ready', due = NULL, woken = true WHERE id = ANY (ids) RETURNING seq
    )
    SELECT min(seq) INTO lowest FROM restored;
    UPDATE "wsqueue".queue SET floor = lowest WHERE name = of_queue AND floor > lowest;
END
$$;


--
-- Name: retry_now(text, bigint[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.retry_now(of_queue text, ids bigint[]) RETURNS integer
    LANGUAGE plpgsql
    AS $$
DECLARE
    moment timestamptz;
BEGIN
    ids := "wsqueue".select_idle(of_queue, ids, '{retry,delayed}');
    moment := clock_timestamp();
    UPDATE "wsqueue".message SET due = least(due, moment) WHERE id = ANY (ids);
    RETURN cardinality(ids);
END
$$;


--
-- Name: scan(text, bigint, bigint[], text[], wsqueue.state[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.scan(of_queue text, floor bigint, claimed bigint[], busy text[], holding wsqueue.state[]) RETURNS TABLE(id bigint, key text, woken boolean, crashes integer, size integer, is_busy boolean, is_stuck boolean)
    LANGUAGE sql STABLE
    AS $$
    SELECT m.id, m.key, m.woken, m.crashes, octet_length(m.payload) + coalesce(octet_length(m.metadata), 0),
           m.key IS NOT NULL AND m.key IN (SELECT unnest(busy)),
           m.key IS NOT NULL AND holding IS NOT NULL AND EXISTS (
               SELECT FROM "wsqueue".message h
               WHERE h.queue = of_queue AND h.key = m.key AND h.state IN ('retry', 'dead') AND h.state = ANY (holding)
               OFFSET 0
           )
    FROM (
        (SELECT id, key, woken, crashes, payload, metadata FROM "wsqueue".message
         WHERE queue = of_queue AND state = 'ready' AND priority < 0 ORDER BY priority, seq)
        UNION ALL
        (SELECT id, key, woken, crashes, payload, metadata FROM "wsqueue".message
         WHERE queue = of_queue AND state = 'ready' AND (priority, seq) >= (0, floor) ORDER BY priority, seq)
    ) m
    WHERE m.id NOT IN (SELECT unnest(claimed))
$$;


--
-- Name: select_idle(text, bigint[], wsqueue.state[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.select_idle(of_queue text, ids bigint[], states wsqueue.state[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM "wsqueue".lock_queue(of_queue), "wsqueue".notify('queue:' || of_queue);
    RETURN ARRAY(
        SELECT id FROM (
            (SELECT id, queue, state FROM "wsqueue".message WHERE id = ANY (ids) OFFSET 0)
            UNION ALL
            SELECT id, queue, state FROM "wsqueue".message
            WHERE ids IS NULL AND queue = of_queue AND state = ANY (states) AND due IS NOT NULL
            UNION ALL
            SELECT id, queue, state FROM "wsqueue".message
            WHERE ids IS NULL AND queue = of_queue AND state = 'ready' AND 'ready' = ANY (states)
        ) m
        WHERE queue = of_queue AND state = ANY (states) AND id NOT IN (SELECT id FROM "wsqueue".claimed WHERE queue = of_queue)
    );
END
$$;


--
-- Name: set_paused(text, boolean); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.set_paused(of_queue text, pause boolean) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM "wsqueue".lock_queue(of_queue), "wsqueue".notify('queue:' || of_queue);
    INSERT INTO "wsqueue".queue (name, paused) VALUES (of_queue, pause) ON CONFLICT (name) DO UPDATE SET paused = pause;
END
$$;


--
-- Name: consumer; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.consumer (
    id bigint NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL,
    concurrency integer NOT NULL,
    ordered boolean,
    skip_dead boolean NOT NULL,
    max_crashes integer NOT NULL,
    lease double precision NOT NULL,
    presence bigint,
    started_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    beat timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    turn bigint DEFAULT 0 NOT NULL,
    alone boolean DEFAULT false NOT NULL,
    ids bigint[] DEFAULT '{}'::bigint[] NOT NULL,
    keys text[] DEFAULT '{}'::text[] NOT NULL
);
ALTER TABLE ONLY wsqueue.consumer ALTER COLUMN ids SET STORAGE EXTERNAL;
ALTER TABLE ONLY wsqueue.consumer ALTER COLUMN keys SET STORAGE EXTERNAL;


--
-- Name: settle(wsqueue.consumer, bigint[], bigint[], json); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.settle(c wsqueue.consumer, keep bigint[], done bigint[], failures json) RETURNS wsqueue.consumer
    LANGUAGE plpgsql
    AS $$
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
        DELETE FROM "wsqueue".message WHERE id = ANY (done);
        UPDATE "wsqueue".queue SET handled = handled + finished WHERE name = c.queue;
    END IF;
    FOR f IN
        SELECT * FROM json_to_recordset(failures) failure (id bigint, attempts integer, delay float8, error text)
        WHERE id = ANY (unfinished)
    LOOP
        UPDATE "wsqueue".message
        SET state = CASE WHEN f.delay IS NULL THEN 'dead'::"wsqueue".state ELSE 'retry' END,
            due = clock_timestamp() + make_interval(secs => coalesce(f.delay, 0)),
            attempts = f.attempts, crashes = 0, error = f.error
        WHERE id = f.id;
    END LOOP;
    IF freed IS NOT NULL AND c.ids <> '{}' THEN
        freed := ARRAY(SELECT unnest(freed) EXCEPT SELECT unnest(c.keys));
    END IF;
    PERFORM "wsqueue".release(c.queue, unfinished, freed);
    RETURN c;
END
$$;


--
-- Name: store(text, text, json, double precision, boolean, boolean, timestamp with time zone, json, json, json, json, json, text, json, json); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.store(into_queue text, payloads text, common json, dedupe_window double precision, notify boolean, brief boolean, due_at timestamp with time zone DEFAULT NULL::timestamp with time zone, type json DEFAULT NULL::json, key json DEFAULT NULL::json, dedupe_id json DEFAULT NULL::json, priority json DEFAULT NULL::json, schema_version json DEFAULT NULL::json, metadata text DEFAULT NULL::text, is_bytes json DEFAULT NULL::json, error json DEFAULT NULL::json, OUT stored bigint, OUT last_id bigint) RETURNS record
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
#variable_conflict use_variable
DECLARE
    moment timestamptz := clock_timestamp();
    same "wsqueue".message := json_populate_record(NULL::"wsqueue".message, common);
    unseen text[];
BEGIN
    IF dedupe_id IS NOT NULL OR same.dedupe_id IS NOT NULL THEN
        -- In sorted order, so that two batches cannot wait for each other.
        WITH remembered AS (
            INSERT INTO "wsqueue".dedupe AS d
            SELECT into_queue, given, moment + make_interval(secs => dedupe_window)
            FROM json_array_elements_text(coalesce(dedupe_id, json_build_array(same.dedupe_id))) given
            WHERE given IS NOT NULL ORDER BY given COLLATE "C"
            ON CONFLICT ON CONSTRAINT dedupe_pkey DO UPDATE SET expires = excluded.expires WHERE d.expires <= moment
            RETURNING d.dedupe_id
        )
        SELECT array_agg(r.dedupe_id) INTO unseen FROM remembered r;
    END IF;
    IF due_at < moment THEN
        due_at := moment;  -- and still delayed, or it would pass an earlier one that was due at the same time
    END IF;

    INSERT INTO "wsqueue".message (
        id, seq, queued_at, due, state, queue,
        payload, type, key, dedupe_id, priority, schema_version, metadata, is_bytes, error
    )
    SELECT n.id, n.id, moment, CASE WHEN n.error IS NULL THEN due_at ELSE moment END,
           CASE WHEN n.error IS NOT NULL THEN 'dead'::"wsqueue".state WHEN due_at IS NULL THEN 'ready' ELSE 'delayed' END,
           into_queue, coalesce(n.payload, ''), coalesce(n.type, same.type), coalesce(n.key, same.key), n.dedupe_id,
           coalesce(n.priority::integer, same.priority), coalesce(n.schema_version::integer, same.schema_version),
           coalesce(n.metadata, same.metadata), coalesce(n.is_bytes::boolean, same.is_bytes), n.error
    FROM (
        SELECT nextval('"wsqueue".message_seq') AS id, g.payload, g.type, g.key, g.priority, g.schema_version, g.metadata,
               g.is_bytes, coalesce(g.dedupe_id, same.dedupe_id) AS dedupe_id, coalesce(g.error, same.error) AS error
        FROM ROWS FROM (
            string_to_table(payloads COLLATE "C", chr(30)),
            generate_series(1, 1),  -- one empty payload splits into no rows at all
            json_array_elements_text(type), json_array_elements_text(key), json_array_elements_text(dedupe_id),
            json_array_elements_text(priority), json_array_elements_text(schema_version),
            string_to_table(metadata COLLATE "C", chr(30), ''),
            json_array_elements_text(is_bytes), json_array_elements_text(error)
        ) g (payload, first, type, key, dedupe_id, priority, schema_version, metadata, is_bytes, error)
        WHERE coalesce(g.dedupe_id, same.dedupe_id) IS NULL
           OR coalesce(g.dedupe_id, same.dedupe_id) IN (SELECT unnest(unseen))
    ) n;
    GET DIAGNOSTICS stored = ROW_COUNT;
    last_id := CASE WHEN stored > 0 THEN currval('"wsqueue".message_seq') END;

    IF notify AND stored > 0 THEN
        PERFORM "wsqueue".announce(into_queue, brief);
    END IF;
END
$$;


--
-- Name: wake(text, text[]); Type: FUNCTION; Schema: wsqueue; Owner: -
--

CREATE FUNCTION wsqueue.wake(of_queue text, keys text[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM "wsqueue".restore(of_queue, ARRAY(
        SELECT first.id FROM unnest(keys) line (key), LATERAL (
            SELECT m.id, m.state FROM "wsqueue".message m
            WHERE m.queue = of_queue AND m.key = line.key COLLATE "C" AND m.state IN ('ready', 'parked')
            ORDER BY m.seq LIMIT 1
        ) first
        WHERE first.state = 'parked'
    ));
END
$$;


--
-- Name: claimed; Type: VIEW; Schema: wsqueue; Owner: -
--

CREATE VIEW wsqueue.claimed AS
 SELECT consumer.queue,
    unnest(consumer.ids) AS id
   FROM wsqueue.consumer;


--
-- Name: dedupe; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.dedupe (
    queue text NOT NULL COLLATE pg_catalog."C",
    dedupe_id text NOT NULL COLLATE pg_catalog."C",
    expires timestamp with time zone NOT NULL
);


--
-- Name: ingest; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.ingest (
    name text NOT NULL COLLATE pg_catalog."C",
    checkpoint text,
    queue text,
    leader bigint,
    leader_name text,
    lease double precision,
    presence bigint,
    beat timestamp with time zone,
    batch bigint DEFAULT 0 NOT NULL,
    batch_stored bigint DEFAULT 0 NOT NULL,
    stored bigint DEFAULT 0 NOT NULL,
    last_item_at timestamp with time zone
);


--
-- Name: limiter_floor; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.limiter_floor (
    pool text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL COLLATE pg_catalog."C",
    stamp bigint NOT NULL,
    level bigint NOT NULL
);


--
-- Name: limiter_grant; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.limiter_grant (
    at bigint NOT NULL,
    cost bigint NOT NULL,
    total bigint NOT NULL,
    pool text NOT NULL COLLATE pg_catalog."C",
    book text NOT NULL COLLATE pg_catalog."C"
);


--
-- Name: limiter_limit; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.limiter_limit (
    pool text NOT NULL COLLATE pg_catalog."C",
    size bigint NOT NULL,
    span bigint NOT NULL,
    seen bigint NOT NULL
);


--
-- Name: limiter_pause; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.limiter_pause (
    pool text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    until bigint NOT NULL
);


--
-- Name: limiter_seat; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.limiter_seat (
    pool text NOT NULL COLLATE pg_catalog."C",
    book text NOT NULL COLLATE pg_catalog."C",
    stamp bigint NOT NULL,
    client bigint NOT NULL,
    exchange bigint NOT NULL,
    running bigint NOT NULL,
    asks jsonb NOT NULL,
    shares jsonb NOT NULL,
    beat timestamp with time zone NOT NULL,
    presence bigint,
    doubted timestamp with time zone
);


--
-- Name: limiter_stamp; Type: SEQUENCE; Schema: wsqueue; Owner: -
--

CREATE SEQUENCE wsqueue.limiter_stamp
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;


--
-- Name: message; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.message (
    id bigint NOT NULL,
    seq bigint NOT NULL,
    queued_at timestamp with time zone NOT NULL,
    due timestamp with time zone,
    state wsqueue.state NOT NULL,
    priority integer NOT NULL,
    schema_version integer NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    crashes integer DEFAULT 0 NOT NULL,
    woken boolean DEFAULT false NOT NULL,
    is_bytes boolean NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    key text COLLATE pg_catalog."C",
    type text NOT NULL,
    dedupe_id text,
    metadata text,
    error text,
    payload text NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01', autovacuum_vacuum_threshold='10000', autovacuum_vacuum_cost_delay='0', vacuum_truncate='false');


--
-- Name: message_seq; Type: SEQUENCE; Schema: wsqueue; Owner: -
--

CREATE SEQUENCE wsqueue.message_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;


--
-- Name: migration; Type: TABLE; Schema: wsqueue; Owner: -
--

CREATE TABLE wsqueue.migration (
    version integer NOT NULL,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Data for Name: consumer; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.consumer (id, queue, name, concurrency, ordered, skip_dead, max_crashes, lease, presence, started_at, beat, turn, alone, ids, keys) FROM stdin;
3860523075074260992	killed	vm:16409	2	f	f	3	15	3020462639828791585	2027-01-01 02:01:18.359329+00	2027-01-01 02:01:18.359329+00	1	f	{7552,7553}	{a,b}
\.


--
-- Data for Name: dedupe; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.dedupe (queue, dedupe_id, expires) FROM stdin;
payloads	d"\t	2027-01-01 03:01:18.174155+00
dedupe	handled	2027-01-01 03:01:18.178732+00
dedupe	waiting	2027-01-01 03:01:18.186377+00
\.


--
-- Data for Name: ingest; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.ingest (name, checkpoint, queue, leader, leader_name, lease, presence, beat, batch, batch_stored, stored, last_item_at) FROM stdin;
exchange	{"at":3,"n":2}	ticks	\N	\N	8	\N	2027-01-01 02:01:18.196005+00	2	2	3	2027-01-01 02:01:18.196005+00
set by hand	["cursor",1180591620717411303424]	\N	\N	\N	\N	\N	\N	0	0	0	\N
\.


--
-- Data for Name: limiter_floor; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.limiter_floor (pool, kind, stamp, level) FROM stdin;
crm	seats	2	1
mail	seats	4	3
\.


--
-- Data for Name: limiter_grant; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.limiter_grant (at, cost, total, pool, book) FROM stdin;
1798768878261186	2	2	crm	crm\n\n
1798768878261186	2	2	crm	crm\n\nweb
1798768878262160	1	3	crm	crm\n\n
1798768878262160	1	3	crm	crm\n\nweb
1798768878262723	3	6	crm	crm\n\n
1798768878262723	3	3	crm	crm\n\nbulk
1798768878263117	9	9	crm	crm\nbded55e7ce1c08f27738f8c77ec971e3\n
1798768878263117	9	9	crm	crm\nbded55e7ce1c08f27738f8c77ec971e3\nweb
\.


--
-- Data for Name: limiter_limit; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.limiter_limit (pool, size, span, seen) FROM stdin;
crm	10	86400000000	1798768878207091
mail	100	86400000000	1798768878213406
\.


--
-- Data for Name: limiter_pause; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.limiter_pause (pool, key, until) FROM stdin;
mail	bded55e7ce1c08f27738f8c77ec971e3	1798772478213317
\.


--
-- Data for Name: limiter_seat; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.limiter_seat (pool, book, stamp, client, exchange, running, asks, shares, beat, presence, doubted) FROM stdin;
\.


--
-- Data for Name: message; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.message (id, seq, queued_at, due, state, priority, schema_version, attempts, crashes, woken, is_bytes, queue, key, type, dedupe_id, metadata, error, payload) FROM stdin;
2	2	2027-01-01 02:01:17.987172+00	2027-01-01 02:01:18.002089+00	dead	0	1	1	0	f	f	failures	a	Step	\N	\N	wsqueue.errors.Reject: no good\n\nTraceback (most recent call last):\n  File "wsqueue/messaging/handling.py", line 134, in _call\n    result = settings.handler(Delivery(attempt.rows[0], settings.queue, self._loads, attempt))\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File "tests/upgrade/v0_1_0/populate.py", line 113, in fail\n    raise RuntimeError("try later") if message.key == "b" else Reject("no good")\nwsqueue.errors.Reject: no good\n	"a1"
3	3	2027-01-01 02:01:17.987388+00	2027-01-01 03:01:18.002103+00	retry	0	1	1	0	f	f	failures	b	Step	\N	\N	RuntimeError: try later\n\nTraceback (most recent call last):\n  File "wsqueue/messaging/handling.py", line 134, in _call\n    result = settings.handler(Delivery(attempt.rows[0], settings.queue, self._loads, attempt))\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File "tests/upgrade/v0_1_0/populate.py", line 113, in fail\n    raise RuntimeError("try later") if message.key == "b" else Reject("no good")\nRuntimeError: try later\n	"b1"
4	4	2027-01-01 02:01:17.987553+00	2027-01-01 02:01:18.002624+00	parked	0	1	0	0	f	f	failures	a	Step	\N	\N	\N	"a2"
5	5	2027-01-01 02:01:17.987686+00	2027-01-01 02:01:18.002641+00	parked	0	1	0	0	f	f	failures	b	Step	\N	\N	\N	"b2"
6	6	2027-01-01 02:01:17.987817+00	2027-01-01 02:01:18.002647+00	parked	0	1	0	0	f	f	failures	c	Step	\N	\N	\N	"c2"
7	7	2027-01-01 02:01:17.987929+00	2027-01-01 02:01:18.002652+00	parked	0	1	0	0	f	f	failures	a	Step	\N	\N	\N	"a3"
8	8	2027-01-01 02:01:17.988063+00	2027-01-01 02:01:18.002655+00	parked	0	1	0	0	f	f	failures	b	Step	\N	\N	\N	"b3"
9	9	2027-01-01 02:01:17.988176+00	2027-01-01 02:01:18.002659+00	parked	0	1	0	0	f	f	failures	c	Step	\N	\N	\N	"c3"
7528	7528	2027-01-01 02:01:18.168408+00	\N	ready	0	1	0	0	f	f	busy	a	Step	\N	\N	\N	"a1"
1	1	2027-01-01 02:01:17.986082+00	\N	ready	0	1	0	0	t	f	failures	c	Step	\N	\N	\N	"c1"
10	10	2027-01-01 02:01:18.015262+00	\N	ready	0	1	0	0	f	f	failures	a	Step	\N	\N	\N	"a4"
11	11	2027-01-01 02:01:18.015553+00	\N	ready	0	1	0	0	f	f	failures	b	Step	\N	\N	\N	"b4"
12	12	2027-01-01 02:01:18.015779+00	\N	ready	0	1	0	0	f	f	failures	c	Step	\N	\N	\N	"c4"
13	13	2027-01-01 02:01:18.015976+00	\N	ready	0	1	0	0	f	f	failures	d	Step	\N	\N	\N	"d1"
14	14	2027-01-01 02:01:18.016235+00	2027-01-01 04:01:18.016231+00	delayed	0	1	0	0	f	f	delays	a	Step	\N	\N	\N	"a4"
15	15	2027-01-01 02:01:18.016458+00	2027-01-01 03:01:18.016455+00	delayed	0	1	0	0	f	f	delays	a	Step	\N	\N	\N	"a3"
16	16	2027-01-01 02:01:18.01673+00	2027-01-01 02:01:18.116723+00	delayed	0	1	0	0	f	f	delays	a	Step	\N	\N	\N	"a2"
17	17	2027-01-01 02:01:18.016978+00	\N	ready	0	1	0	0	f	f	delays	a	Step	\N	\N	\N	"a1"
18	18	2027-01-01 02:01:18.017137+00	\N	ready	5	1	0	0	f	f	priorities	e	Step	\N	\N	\N	"e1"
19	19	2027-01-01 02:01:18.017269+00	\N	ready	0	1	0	0	f	f	priorities	c	Step	\N	\N	\N	"c1"
20	20	2027-01-01 02:01:18.017386+00	\N	ready	-1	1	0	0	f	f	priorities	b	Step	\N	\N	\N	"b1"
21	21	2027-01-01 02:01:18.017495+00	\N	ready	0	1	0	0	f	f	priorities	d	Step	\N	\N	\N	"d1"
22	22	2027-01-01 02:01:18.017604+00	\N	ready	-2147483648	1	0	0	f	f	priorities	a	Step	\N	\N	\N	"a1"
23	23	2027-01-01 02:01:18.028719+00	\N	ready	5	1	0	0	f	f	ordered	a	Step	\N	\N	\N	"a1"
24	24	2027-01-01 02:01:18.029042+00	\N	ready	0	1	0	0	f	f	ordered	b	Step	\N	\N	\N	"b1"
25	25	2027-01-01 02:01:18.029447+00	\N	ready	-1	1	0	0	f	f	ordered	c	Step	\N	\N	\N	"c1"
26	26	2027-01-01 02:01:18.029663+00	\N	ready	0	1	0	0	f	f	ordered	a	Step	\N	\N	\N	"a2"
27	27	2027-01-01 02:01:18.029868+00	\N	ready	-5	1	0	0	f	f	ordered	d	Step	\N	\N	\N	"d1"
7529	7529	2027-01-01 02:01:18.168751+00	\N	ready	0	1	0	0	f	f	busy	a	Step	\N	\N	\N	"a2"
7530	7530	2027-01-01 02:01:18.168953+00	\N	ready	0	1	0	0	f	f	busy	a	Step	\N	\N	\N	"a3"
7531	7531	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	f	payloads	\N	Odd	\N	\N	\N	null
7532	7532	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	f	payloads	\N	Odd	\N	\N	\N	""
7533	7533	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	t	payloads	\N	Odd	\N	\N	\N	
7534	7534	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	t	payloads	\N	Odd	\N	\N	\N	AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vMDEyMzQ1Njc4OTo7PD0+P0BBQkNERUZHSElKS0xNTk9QUVJTVFVWV1hZWltcXV5fYGFiY2RlZmdoaWprbG1ub3BxcnN0dXZ3eHl6e3x9fn+AgYKDhIWGh4iJiouMjY6PkJGSk5SVlpeYmZqbnJ2en6ChoqOkpaanqKmqq6ytrq+wsbKztLW2t7i5uru8vb6/wMHCw8TFxsfIycrLzM3Oz9DR0tPU1dbX2Nna29zd3t/g4eLj5OXm5+jp6uvs7e7v8PHy8/T19vf4+fr7/P3+/w==
7535	7535	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	f	payloads	\N	Odd	\N	\N	\N	"NUL \\u0000, the separator \\u001e, a lone surrogate \\ud800, an emoji \\ud83d\\ude00"
7536	7536	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	f	payloads	\N	Odd	\N	\N	\N	"'; \\\\. \\\\N %s wsqueue.message $$\\r\\n\\t"
7537	7537	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	f	payloads	\N	Odd	\N	\N	\N	{"z":1,"a":[true,1.0,-0.0,1e+308,5e-324],"\\u0000":{}}
7538	7538	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	f	payloads	\N	Odd	\N	\N	\N	1606938044258990275541962092341162602522202993782792835301376
7539	7539	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	f	payloads	\N	Odd	\N	\N	\N	[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]
7540	7540	2027-01-01 02:01:18.169349+00	\N	ready	0	1	0	0	f	f	payloads	\N	Odd	\N	\N	\N	"large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large large "
7541	7541	2027-01-01 02:01:18.169647+00	\N	ready	0	1	0	0	f	f	payloads	\N	Text	\N	\N	\N	{ "price": 0.00100000,\n"price": 1E+2 }
7542	7542	2027-01-01 02:01:18.172774+00	\N	ready	0	1	0	0	f	t	payloads	\N	Sql	\N	\N	\N	AP8=
7543	7543	2027-01-01 02:01:18.174155+00	\N	ready	2147483647	2147483647	0	0	f	f	payloads	k\n'\\éééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééé	Options é	d"\t	{"trace":"\\u0000\\u001e","n":[1,null]}	\N	1
7546	7546	2027-01-01 02:01:18.186377+00	\N	ready	0	1	0	0	f	f	dedupe	a	Step	waiting	\N	\N	"a3"
7547	7547	2027-01-01 02:01:18.1867+00	\N	ready	0	1	0	0	f	f	paused	a	Step	\N	\N	\N	"a1"
7548	7548	2027-01-01 02:01:18.18693+00	\N	ready	0	1	0	0	f	f	paused	a	Step	\N	\N	\N	"a2"
7549	7549	2027-01-01 02:01:18.194402+00	\N	ready	0	1	0	0	f	f	ticks	feed	Tick	\N	{"received_at":1798768878.193626,"connection":"41e0a1f3294f481991ec1c603883987b"}	\N	1
7550	7550	2027-01-01 02:01:18.195882+00	2027-01-01 02:01:18.195882+00	dead	0	1	0	0	f	f	ticks	\N	websocket.message	\N	{"received_at":1798768878.1939151,"connection":"41e0a1f3294f481991ec1c603883987b"}	KeyError: 'n'\n\nTraceback (most recent call last):\n  File "wsqueue/messaging/intake.py", line 66, in batches\n    records = self._transformed(self._transform(item), item, arrival, arrival_json)\n                                ^^^^^^^^^^^^^^^^^^^^^\n  File "wsqueue/messaging/intake.py", line 132, in call\n    result = callback(item)\n             ^^^^^^^^^^^^^^\n  File "tests/upgrade/v0_1_0/populate.py", line 173, in transform\n    return Message("Tick", json.loads(text)["n"], key="feed")\n                           ~~~~~~~~~~~~~~~~^^^^^\nKeyError: 'n'\n	{"at": 2}
7551	7551	2027-01-01 02:01:18.195882+00	\N	ready	0	1	0	0	f	f	ticks	feed	Tick	\N	{"received_at":1798768878.1939151,"connection":"41e0a1f3294f481991ec1c603883987b"}	\N	2
7552	7552	2027-01-01 02:01:18.214104+00	\N	ready	0	1	0	0	f	f	killed	a	Step	\N	\N	\N	"a1"
7553	7553	2027-01-01 02:01:18.214451+00	\N	ready	0	1	0	0	f	f	killed	b	Step	\N	\N	\N	"b1"
7554	7554	2027-01-01 02:01:18.214667+00	\N	ready	0	1	0	0	f	f	killed	a	Step	\N	\N	\N	"a2"
7555	7555	2027-01-01 02:01:18.214879+00	\N	ready	0	1	0	0	f	f	killed	b	Step	\N	\N	\N	"b2"
7556	7556	2027-01-01 02:01:18.215071+00	\N	ready	0	1	0	0	f	f	killed	a	Step	\N	\N	\N	"a3"
7557	7557	2027-01-01 02:01:18.215248+00	\N	ready	0	1	0	0	f	f	killed	c	Step	\N	\N	\N	"c1"
\.


--
-- Data for Name: migration; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.migration (version, applied_at) FROM stdin;
1	2027-01-01 02:01:17.96957+00
2	2027-01-01 02:01:17.96957+00
3	2027-01-01 02:01:17.96957+00
4	2027-01-01 02:01:17.96957+00
5	2027-01-01 02:01:17.96957+00
6	2027-01-01 02:01:17.96957+00
7	2027-01-01 02:01:17.96957+00
\.


--
-- Data for Name: queue; Type: TABLE DATA; Schema: wsqueue; Owner: -
--

COPY wsqueue.queue (name, paused, ordered, handled, floor, raised, settled, settling, publishers) FROM stdin;
failures	f	f	0	0	0	0	0	{}
ordered	f	t	0	0	0	0	0	{}
busy	f	f	7500	7528	7500	7527	7527	{}
dedupe	f	f	2	0	0	0	0	{}
paused	t	f	0	0	0	0	0	{}
killed	f	f	0	0	0	0	0	{}
\.


--
-- Name: limiter_stamp; Type: SEQUENCE SET; Schema: wsqueue; Owner: -
--

SELECT pg_catalog.setval('wsqueue.limiter_stamp', 4, true);


--
-- Name: message_seq; Type: SEQUENCE SET; Schema: wsqueue; Owner: -
--

SELECT pg_catalog.setval('wsqueue.message_seq', 7557, true);


--
-- Name: consumer consumer_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.consumer
    ADD CONSTRAINT consumer_pkey PRIMARY KEY (id);


--
-- Name: dedupe dedupe_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.dedupe
    ADD CONSTRAINT dedupe_pkey PRIMARY KEY (queue, dedupe_id);


--
-- Name: ingest ingest_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.ingest
    ADD CONSTRAINT ingest_pkey PRIMARY KEY (name);


--
-- Name: limiter_floor limiter_floor_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.limiter_floor
    ADD CONSTRAINT limiter_floor_pkey PRIMARY KEY (pool, kind, stamp);


--
-- Name: limiter_grant limiter_grant_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.limiter_grant
    ADD CONSTRAINT limiter_grant_pkey PRIMARY KEY (book, at);


--
-- Name: limiter_limit limiter_limit_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.limiter_limit
    ADD CONSTRAINT limiter_limit_pkey PRIMARY KEY (pool, size, span);


--
-- Name: limiter_pause limiter_pause_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.limiter_pause
    ADD CONSTRAINT limiter_pause_pkey PRIMARY KEY (pool, key);


--
-- Name: limiter_seat limiter_seat_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.limiter_seat
    ADD CONSTRAINT limiter_seat_pkey PRIMARY KEY (book, stamp);


--
-- Name: message message_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.message
    ADD CONSTRAINT message_pkey PRIMARY KEY (id);


--
-- Name: migration migration_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.migration
    ADD CONSTRAINT migration_pkey PRIMARY KEY (version);


--
-- Name: queue queue_pkey; Type: CONSTRAINT; Schema: wsqueue; Owner: -
--

ALTER TABLE ONLY wsqueue.queue
    ADD CONSTRAINT queue_pkey PRIMARY KEY (name);


--
-- Name: dedupe_expires; Type: INDEX; Schema: wsqueue; Owner: -
--

CREATE INDEX dedupe_expires ON wsqueue.dedupe USING btree (expires);


--
-- Name: limiter_grant_by_age; Type: INDEX; Schema: wsqueue; Owner: -
--

CREATE INDEX limiter_grant_by_age ON wsqueue.limiter_grant USING btree (pool, at);


--
-- Name: limiter_grant_by_total; Type: INDEX; Schema: wsqueue; Owner: -
--

CREATE INDEX limiter_grant_by_total ON wsqueue.limiter_grant USING btree (book, total, at);


--
-- Name: limiter_pause_by_end; Type: INDEX; Schema: wsqueue; Owner: -
--

CREATE INDEX limiter_pause_by_end ON wsqueue.limiter_pause USING btree (until);


--
-- Name: limiter_seat_by_age; Type: INDEX; Schema: wsqueue; Owner: -
--

CREATE INDEX limiter_seat_by_age ON wsqueue.limiter_seat USING btree (pool, stamp);


--
-- Name: message_aside; Type: INDEX; Schema: wsqueue; Owner: -
--

CREATE INDEX message_aside ON wsqueue.message USING btree (queue, state, due, seq) WHERE (due IS NOT NULL);


--
-- Name: message_holder; Type: INDEX; Schema: wsqueue; Owner: -
--

CREATE INDEX message_holder ON wsqueue.message USING btree (queue, key, state) WHERE ((key IS NOT NULL) AND (state = ANY (ARRAY['retry'::wsqueue.state, 'dead'::wsqueue.state])));


--
-- Name: message_line; Type: INDEX; Schema: wsqueue; Owner: -
--

CREATE INDEX message_line ON wsqueue.message USING btree (queue, key, seq) WHERE ((key IS NOT NULL) AND (state = ANY (ARRAY['ready'::wsqueue.state, 'parked'::wsqueue.state])));


--
-- Name: message_ready; Type: INDEX; Schema: wsqueue; Owner: -
--

CREATE INDEX message_ready ON wsqueue.message USING btree (queue, priority, seq) WHERE (state = 'ready'::wsqueue.state);


--
-- PostgreSQL database dump complete
--


