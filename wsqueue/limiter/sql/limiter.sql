CREATE OR REPLACE FUNCTION wsqueue.limiter_floor_of(_pool text, _kind text) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT level FROM wsqueue.limiter_floor WHERE pool = _pool AND kind = _kind ORDER BY stamp DESC LIMIT 1), 0);
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.limiter_move_floor(_pool text, _kind text, _level bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM wsqueue.limiter_floor WHERE ctid = (
        SELECT ctid FROM wsqueue.limiter_floor WHERE pool = _pool AND kind = _kind ORDER BY stamp DESC LIMIT 1);
    INSERT INTO wsqueue.limiter_floor VALUES (_pool, _kind, nextval('wsqueue.limiter_stamp'), _level);
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.limiter_now() RETURNS bigint
LANGUAGE sql AS $$ SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint $$;

-- Names hold no control characters.
CREATE OR REPLACE FUNCTION wsqueue.limiter_book(pool text, key text, queue text DEFAULT '') RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT pool || chr(10) || key || chr(10) || queue $$;

-- The cost of the grants after a time.
CREATE OR REPLACE FUNCTION wsqueue.limiter_used(_book text, _after bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT total FROM wsqueue.limiter_grant WHERE book = _book ORDER BY at DESC LIMIT 1)
        - (SELECT total - cost FROM wsqueue.limiter_grant WHERE book = _book AND at > _after ORDER BY at LIMIT 1),
        0);
END
$$;

-- The cost that fits in every window now.
CREATE OR REPLACE FUNCTION wsqueue.limiter_room(_book text, _windows jsonb, _now bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _room bigint := 1e18;
BEGIN
    FOR i IN 0 .. jsonb_array_length(_windows) - 1 LOOP
        _room := least(_room, (_windows->i->0)::bigint - wsqueue.limiter_used(_book, _now - (_windows->i->1)::bigint));
    END LOOP;
    RETURN _room;
END
$$;

-- When a cost fits, from now on. More than a window holds is taken to go as fast as it can.
CREATE OR REPLACE FUNCTION wsqueue.limiter_opening(_book text, _windows jsonb, _cost bigint, _now bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _opening bigint := _now;
    _total bigint := (SELECT total FROM wsqueue.limiter_grant WHERE book = _book ORDER BY at DESC LIMIT 1);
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
        IF wsqueue.limiter_used(_book, _now - _span) + _rest > _size THEN
            SELECT at + _span INTO _first FROM wsqueue.limiter_grant
            WHERE book = _book AND total >= _total + _rest - _size ORDER BY total, at LIMIT 1;
        END IF;
        _opening := greatest(_opening, _first + least((_cost - 1) / _size, 1000) * _span);
    END LOOP;
    RETURN _opening;
END
$$;

-- Returns the time under which the grant is recorded, which follows the last one even if the clock was set back.
CREATE OR REPLACE FUNCTION wsqueue.limiter_charge(_pool text, _book text, _cost bigint, _at bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _last record;
BEGIN
    SELECT at, total INTO _last FROM wsqueue.limiter_grant WHERE book = _book ORDER BY at DESC LIMIT 1;
    _at := greatest(_at, _last.at + 1);
    INSERT INTO wsqueue.limiter_grant VALUES (_at, _cost, coalesce(_last.total, 0) + _cost, _pool, _book);
    RETURN _at;
END
$$;

-- Decides one key's calls, by the rules of the in-process gate. The calls that wait in other processes stand in the
-- same line, and room is left for those that are ahead.
--
-- An ask is [queue, order, since, cost, calls, age, stay]. `since` is null until the process has learnt it from an
-- answer. `stay` is how much longer the call may wait, and a seat keeps the end of that in its place. So no room is
-- left for a call whose time is up, even before its process says that it has gone.
-- An ask with calls > 0 sums up the end of a long line: it keeps room for those calls, and is never granted itself.
CREATE OR REPLACE FUNCTION wsqueue.limiter_decide(_pool text, _request jsonb, _gate jsonb, _received bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _key text := _gate->>'key';
    _client bigint := (_request->'client')::bigint;
    _windows jsonb := _request->'windows';
    _book text := wsqueue.limiter_book(_pool, _key);
    _now bigint := wsqueue.limiter_now();
    _running bigint := (_gate->'running')::bigint;
    _slots bigint := (_request->>'max_concurrency')::bigint;  -- null if there is no such limit
    _floor bigint := wsqueue.limiter_floor_of(_pool, 'seats');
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
    FROM (SELECT ctid, * FROM wsqueue.limiter_seat WHERE book = _book AND stamp >= _floor ORDER BY stamp) AS seat;
    IF _seats.exchange > (_request->'number')::bigint THEN
        RETURN NULL;
    END IF;

    IF _gate->'asks' <> '[]' THEN
        -- Not max(until), for which the planner may walk through the pauses of all keys.
        _paused_until := greatest(
            (SELECT until FROM wsqueue.limiter_pause WHERE pool = _pool AND key = ''),
            (SELECT until FROM wsqueue.limiter_pause WHERE pool = _pool AND key = _key));
        _room := CASE WHEN _paused_until > _now THEN 0 ELSE wsqueue.limiter_room(_book, _windows, _now) END;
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
                FROM wsqueue.limiter_seat AS seat, jsonb_array_elements(asks) WITH ORDINALITY AS other(ask, n)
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
                        _queue, wsqueue.limiter_room(wsqueue.limiter_book(_pool, _key, _queue), _ask.share, _now));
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
                    wsqueue.limiter_opening(_book, _windows, _ahead - _cost + _ask.cost, _now),
                    wsqueue.limiter_opening(
                        wsqueue.limiter_book(_pool, _key, _queue), _ask.share, (_share_ahead->_queue)::bigint, _now)));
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
        _at := wsqueue.limiter_now() + coalesce((_request->>'lead')::bigint, 0);
        _at := wsqueue.limiter_charge(_pool, _book, _charge, _at);
        PERFORM wsqueue.limiter_charge(_pool, wsqueue.limiter_book(_pool, _key, key), value::bigint, _at)
        FROM jsonb_each(_charges);
    END IF;
    IF _slots IS NOT NULL THEN
        _running := _running + cardinality(_granted);
    END IF;
    IF _seats.own IS NOT NULL THEN
        DELETE FROM wsqueue.limiter_seat WHERE ctid = _seats.own;
    END IF;
    IF _running > 0 OR cardinality(_waiting) > 0 THEN
        INSERT INTO wsqueue.limiter_seat
        VALUES (_pool, _book, nextval('wsqueue.limiter_stamp'), _client, (_request->'number')::bigint, _running,
                to_jsonb(_waiting), _request->'shares', clock_timestamp(), (_request->>'presence')::bigint);
    END IF;
    IF _running < _seats.was_running AND _seats.rivals IS NOT NULL THEN
        PERFORM wsqueue.notify('limiter:' || _pool);
    END IF;
    RETURN jsonb_build_object(
        'decided', _now, 'granted', _granted, 'at', _at, 'openings', _openings, 'contended', _contended);
END
$$;

-- Forgets what has expired, in this pool and in those that nobody uses now. Returns whether more is left to forget.
CREATE OR REPLACE FUNCTION wsqueue.limiter_tidy(_pool text, _windows jsonb, _now bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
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
    INSERT INTO wsqueue.limiter_limit
    SELECT DISTINCT _pool, (w->0)::bigint, (w->1)::bigint, _now FROM jsonb_array_elements(_windows) AS w
    ON CONFLICT (pool, size, span) DO UPDATE SET seen = excluded.seen
    WHERE abs(excluded.seen - limiter_limit.seen) >= 1000000;  -- one new row version a second, however many processes

    FOR _each IN
        SELECT pool, max(span) AS span FROM wsqueue.limiter_limit
        GROUP BY pool HAVING pool = _pool OR max(seen) < _now - _minute
    LOOP
        CONTINUE WHEN NOT pg_try_advisory_xact_lock(hashtextextended('wsqueue.limiter ' || _each.pool, 0));
        _floor := wsqueue.limiter_floor_of(_each.pool, 'grants');
        WITH gone AS (
            DELETE FROM wsqueue.limiter_grant WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM wsqueue.limiter_grant
                WHERE pool = _each.pool AND at BETWEEN _floor AND _now - _each.span ORDER BY at LIMIT _batch))
            RETURNING at)
        SELECT count(*), max(at) INTO _deleted, _latest FROM gone;
        IF _deleted > 0 OR _floor > _now THEN  -- the latter if the clock was set back
            PERFORM wsqueue.limiter_move_floor(_each.pool, 'grants', coalesce(_latest, 0));
        END IF;
        IF _deleted = _batch THEN
            _more := true;
        ELSE
            DELETE FROM wsqueue.limiter_limit WHERE pool = _each.pool AND seen + span < _now - 7 * 1440 * _minute;
        END IF;
    END LOOP;

    DELETE FROM wsqueue.limiter_pause WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM wsqueue.limiter_pause WHERE until <= _now ORDER BY until LIMIT _batch FOR UPDATE SKIP LOCKED));

    _floor := wsqueue.limiter_floor_of(_pool, 'seats');
    SELECT array_agg(ctid), coalesce(min(stamp), nextval('wsqueue.limiter_stamp')) INTO _seats, _floor
    FROM (SELECT ctid, stamp FROM wsqueue.limiter_seat WHERE pool = _pool AND stamp >= _floor ORDER BY stamp) AS seat;
    PERFORM wsqueue.limiter_move_floor(_pool, 'seats', _floor);
    -- After an outage of the database every process looks dead. So one is first doubted, and loses its slots only if
    -- it then stays silent for longer than it takes to connect again.
    DELETE FROM wsqueue.limiter_seat WHERE ctid = ANY(_seats) AND doubted < clock_timestamp() - interval '2 s';
    UPDATE wsqueue.limiter_seat SET doubted = clock_timestamp()
    WHERE ctid = ANY(_seats) AND doubted IS NULL AND wsqueue.lapsed(beat, 15, presence);
    RETURN _more;
END
$$;

-- The planner settings keep each lookup on its index, also while the statistics say that the tables are empty. Where
-- two indexes could serve, an ORDER BY that only one of them can give makes the choice.
CREATE OR REPLACE FUNCTION wsqueue.limiter_exchange(_pool text, _request jsonb) RETURNS jsonb
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '5s'
AS $$
DECLARE
    _received bigint := wsqueue.limiter_now();
    _item jsonb;
    _at bigint;
    _answers jsonb[] := '{}';
    _durable boolean := false;
    _untidy boolean := false;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('wsqueue.limiter ' || _pool, 0));
    IF (_request->'tidy')::boolean THEN
        _untidy := wsqueue.limiter_tidy(_pool, _request->'windows', _received);
    END IF;

    FOR i IN 0 .. jsonb_array_length(_request->'pauses') - 1 LOOP
        _item := _request->'pauses'->i;
        _durable := true;
        IF _item->>'duration' IS NULL THEN
            DELETE FROM wsqueue.limiter_pause WHERE pool = _pool AND key = _item->>'key';
        ELSE
            INSERT INTO wsqueue.limiter_pause AS old
            VALUES (_pool, _item->>'key', _received + (_item->'duration')::bigint)
            ON CONFLICT (pool, key) DO UPDATE SET until = greatest(old.until, excluded.until);
        END IF;
    END LOOP;

    -- For calls that had given up by the time that their grant arrived, and for those that started late: these are
    -- charged again, at the time of their start.
    FOR i IN 0 .. jsonb_array_length(_request->'refunds') - 1 LOOP
        _item := _request->'refunds'->i;
        UPDATE wsqueue.limiter_grant
        SET total = total - (_item->'cost')::bigint,
            cost = cost - CASE WHEN at = (_item->'at')::bigint THEN (_item->'cost')::bigint ELSE 0 END
        WHERE ctid = ANY(ARRAY(
            SELECT later.ctid FROM unnest(ARRAY['', _item->>'queue']) AS queue, LATERAL (
                SELECT ctid FROM wsqueue.limiter_grant
                WHERE book = wsqueue.limiter_book(_pool, _item->>'key', queue) AND at >= (_item->'at')::bigint
                ORDER BY at) AS later));
        IF _item ? 'late' THEN
            _at := least((_item->'at')::bigint + (_item->'late')::bigint, _received);
            _at := wsqueue.limiter_charge(
                _pool, wsqueue.limiter_book(_pool, _item->>'key'), (_item->'cost')::bigint, _at);
            PERFORM wsqueue.limiter_charge(
                _pool, wsqueue.limiter_book(_pool, _item->>'key', _item->>'queue'), (_item->'cost')::bigint, _at);
        END IF;
    END LOOP;

    FOR i IN 0 .. jsonb_array_length(_request->'gates') - 1 LOOP
        _item := wsqueue.limiter_decide(_pool, _request, _request->'gates'->i, _received);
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
        'received', _received, 'now', wsqueue.limiter_now(), 'gates', _answers, 'untidy', _untidy);
END
$$;

-- For each pool, the limits that were in use at the end, with what the calls without a key have used of them.
CREATE OR REPLACE FUNCTION wsqueue.limiter_quotas()
RETURNS TABLE (pool text, size bigint, span bigint, used bigint, paused bigint, idle bigint)
LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
AS $$
    SELECT pool, size, span, wsqueue.limiter_used(wsqueue.limiter_book(pool, ''), now - span),
           greatest((SELECT until - now FROM wsqueue.limiter_pause AS p WHERE p.pool = l.pool AND key = ''), 0),
           greatest(now - seen, 0)
    FROM (SELECT *, max(seen) OVER (PARTITION BY pool) AS latest FROM wsqueue.limiter_limit) AS l,
         wsqueue.limiter_now() AS now
    WHERE seen > latest - 60000000
    ORDER BY pool, span, size
$$;
