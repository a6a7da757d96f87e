-- Rate limits that hold across processes.
--
-- Theory of operation. A process calls limiter_sync() with what it has running and waiting in one pool, and learns
-- which calls may start. The syncs of a pool run one at a time, under an advisory lock. Each process sends its own
-- limits, so only the history is shared:
--
--   limiter_grant      A log of grants for each key of a pool, and one more for each queue's part of it. Every row has
--                      the running total, so what a window holds and when a cost will fit are an index lookup each.
--   limiter_demand     What one process (a client) has running and waiting for one key. Each sync replaces the row
--                      with one of a higher version. It is also the client's heartbeat.
--   limiter_pause      The end of a key's pause. The key '' pauses the whole pool.
--   limiter_limit      The limits that processes have used. The longest says how much history a pool keeps.
--   limiter_watermark  Where a pool's scans start: no live grant is older, and no live demand has a lower version. An
--                      old transaction, such as a backup's, keeps deleted rows in the indexes, and each sync would
--                      otherwise read more of them than the last.
--
-- Times are microseconds by this server's clock. `windows` is a JSON list of [size, span]. A key is a hash, or '' for
-- the calls that name none.

CREATE OR REPLACE FUNCTION wsqueue.limiter_get_watermark(_pool text, _kind text) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT level FROM wsqueue.limiter_watermark WHERE pool = _pool AND kind = _kind ORDER BY version DESC LIMIT 1),
        0);
END
$$;

-- The row is replaced and not updated, so that a lookup finds it without reading its dead predecessors.
CREATE OR REPLACE FUNCTION wsqueue.limiter_set_watermark(_pool text, _kind text, _level bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM wsqueue.limiter_watermark WHERE ctid = (
        SELECT ctid FROM wsqueue.limiter_watermark WHERE pool = _pool AND kind = _kind ORDER BY version DESC LIMIT 1);
    INSERT INTO wsqueue.limiter_watermark VALUES (_pool, _kind, nextval('wsqueue.limiter_version'), _level);
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.limiter_now() RETURNS bigint
LANGUAGE sql AS $$ SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint $$;

-- The name of a log of grants. Line feeds can separate its parts, because names hold no control characters.
CREATE OR REPLACE FUNCTION wsqueue.limiter_log(pool text, key text, queue text DEFAULT '') RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT pool || chr(10) || key || chr(10) || queue $$;

-- The cost of the grants after a time.
CREATE OR REPLACE FUNCTION wsqueue.limiter_used(_log text, _after bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT total FROM wsqueue.limiter_grant WHERE log = _log ORDER BY at DESC LIMIT 1)
        - (SELECT total - cost FROM wsqueue.limiter_grant WHERE log = _log AND at > _after ORDER BY at LIMIT 1),
        0);
END
$$;

-- The cost that fits in every window now.
CREATE OR REPLACE FUNCTION wsqueue.limiter_available(_log text, _windows jsonb, _now bigint) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _available bigint := 1e18;
BEGIN
    FOR i IN 0 .. jsonb_array_length(_windows) - 1 LOOP
        _available := least(
            _available, (_windows->i->0)::bigint - wsqueue.limiter_used(_log, _now - (_windows->i->1)::bigint));
    END LOOP;
    RETURN _available;
END
$$;

-- When a cost fits, from now on. A cost larger than a window is taken to fill it as often as it can.
CREATE OR REPLACE FUNCTION wsqueue.limiter_available_at(_log text, _windows jsonb, _cost bigint, _now bigint)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    _at bigint := _now;
    _total bigint := (SELECT total FROM wsqueue.limiter_grant WHERE log = _log ORDER BY at DESC LIMIT 1);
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
        IF wsqueue.limiter_used(_log, _now - _span) + _rest > _size THEN
            SELECT at + _span INTO _first FROM wsqueue.limiter_grant
            WHERE log = _log AND total >= _total + _rest - _size ORDER BY total, at LIMIT 1;
        END IF;
        _at := greatest(_at, _first + least((_cost - 1) / _size, 1000) * _span);
    END LOOP;
    RETURN _at;
END
$$;

-- Returns the time under which the grant is recorded, which follows the last one even if the clock was set back.
CREATE OR REPLACE FUNCTION wsqueue.limiter_charge(_pool text, _log text, _cost bigint, _at bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _last record;
BEGIN
    SELECT at, total INTO _last FROM wsqueue.limiter_grant WHERE log = _log ORDER BY at DESC LIMIT 1;
    _at := greatest(_at, _last.at + 1);
    INSERT INTO wsqueue.limiter_grant VALUES (_at, _cost, coalesce(_last.total, 0) + _cost, _pool, _log);
    RETURN _at;
END
$$;

-- Decides one key's calls, by the rules of admission.py. The calls that wait in other processes are part of the same
-- line, and allowance is left for those that are ahead.
--
-- A waiter is [queue, order, since, cost, calls, age, max_wait]. `since` is its arrival, and null until the process has
-- learnt that from an answer. `max_wait` is how much longer it may wait. A stored waiter has its deadline there
-- instead, so nothing is left for a call that has timed out, even before its process says so.
-- A waiter with calls > 0 sums up the tail of a long line: allowance is left for it, but it is never granted.
CREATE OR REPLACE FUNCTION wsqueue.limiter_admit(_pool text, _sync jsonb, _request jsonb, _received bigint)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _key text := _request->>'key';
    _client bigint := (_sync->'client')::bigint;
    _windows jsonb := _sync->'windows';
    _log text := wsqueue.limiter_log(_pool, _key);
    _now bigint := wsqueue.limiter_now();
    _running bigint := (_request->'running')::bigint;
    _slots bigint := (_sync->>'max_concurrency')::bigint;  -- null if there is no such limit
    _watermark bigint := wsqueue.limiter_get_watermark(_pool, 'demands');
    _demands record;
    _waiter record;
    _paused_until bigint;
    _available bigint;
    _ahead bigint := 0;            -- the cost of the waiters so far
    _cost bigint;
    _share_left jsonb := '{}';     -- by queue: what its share had left at first
    _share_ahead jsonb := '{}';    -- by queue: the cost of its waiters so far
    _in_share bigint;
    _before record;                -- the sums before the current waiter
    _charges jsonb := '{}';        -- by queue: the cost granted
    _charge bigint := 0;
    _granted bigint[] := '{}';
    _waiting jsonb[] := '{}';
    _available_at jsonb := '{}';   -- by queue: when its first refused call may fit
    _contended boolean := false;
    _queue text;
    _at bigint;
BEGIN
    SELECT max(sync_number) FILTER (WHERE client = _client) AS sync_number,
           max(running) FILTER (WHERE client = _client) AS was_running,
           max(ctid) FILTER (WHERE client = _client) AS own,
           coalesce(sum(running) FILTER (WHERE client <> _client), 0) AS running_elsewhere,
           array_agg(ctid) FILTER (WHERE client <> _client AND waiters <> '[]') AS competitors
    INTO _demands
    FROM (
        SELECT ctid, * FROM wsqueue.limiter_demand WHERE log = _log AND version >= _watermark ORDER BY version
    ) AS demand;
    IF _demands.sync_number > (_sync->'number')::bigint THEN
        RETURN NULL;  -- this sync was delayed, and a later one of its client has overtaken it
    END IF;

    IF _request->'waiters' <> '[]' THEN
        -- Not max(until), for which the planner may walk through the pauses of all keys.
        _paused_until := greatest(
            (SELECT until FROM wsqueue.limiter_pause WHERE pool = _pool AND key = ''),
            (SELECT until FROM wsqueue.limiter_pause WHERE pool = _pool AND key = _key));
        _available := CASE WHEN _paused_until > _now THEN 0 ELSE wsqueue.limiter_available(_log, _windows, _now) END;
        _slots := _slots - _demands.running_elsewhere - _running;
        FOR _waiter IN
            SELECT client = _client AS own, n - 1 AS index, waiter, waiter->>0 AS queue, since,
                   (waiter->3)::bigint AS cost, (waiter->4)::bigint AS calls, (waiter->6)::bigint AS max_wait, share
            FROM (
                SELECT _client AS client, n, waiter, _sync->'shares'->(waiter->>0) AS share,
                       -- Never before the calls ahead in this process, whose sync may have taken longer to arrive.
                       max(coalesce((waiter->>2)::bigint, _received - (waiter->5)::bigint))
                           OVER (PARTITION BY (waiter->1)::integer ORDER BY n) AS since
                FROM jsonb_array_elements(_request->'waiters') WITH ORDINALITY AS own(waiter, n)
                UNION ALL
                SELECT client, n, waiter, coalesce(_sync->'shares'->(waiter->>0), shares->(waiter->>0)),
                       (waiter->2)::bigint
                FROM wsqueue.limiter_demand AS demand, jsonb_array_elements(waiters) WITH ORDINALITY AS other(waiter, n)
                WHERE demand.ctid = ANY(_demands.competitors) AND (waiter->6)::bigint > _now
            ) AS line
            ORDER BY (waiter->1)::integer, since, client, n
        LOOP
            _before := (_ahead, _slots, _share_ahead);
            _queue := _waiter.queue;
            _cost := _waiter.cost;
            IF _waiter.share <> '[]' THEN
                IF NOT _share_left ? _queue THEN
                    _share_left := _share_left || jsonb_build_object(
                        _queue,
                        wsqueue.limiter_available(wsqueue.limiter_log(_pool, _key, _queue), _waiter.share, _now));
                END IF;
                _in_share := coalesce((_share_ahead->_queue)::bigint, 0);
                _share_ahead := _share_ahead || jsonb_build_object(_queue, _in_share + _cost);
                _in_share := (_share_left->_queue)::bigint - _in_share;
                IF _cost > _in_share THEN  -- it blocks its own queue, and no other
                    _cost := CASE WHEN _waiter.calls > 0 THEN greatest(_in_share, 0) ELSE 0 END;
                END IF;
            END IF;
            IF _cost > 0 THEN
                _ahead := _ahead + _cost;
                _slots := _slots - least(greatest(_waiter.calls, 1), _cost);
            END IF;

            IF NOT _waiter.own THEN
                CONTINUE;
            ELSIF _waiter.calls = 0 AND _cost > 0 AND _ahead <= _available AND coalesce(_slots, 0) >= 0 THEN
                _granted := _granted || _waiter.index;
                _charge := _charge + _cost;
                _charges := _charges || jsonb_build_object(_queue, coalesce((_charges->_queue)::bigint, 0) + _cost);
                CONTINUE;
            END IF;
            IF _waiter.calls = 0 AND NOT _available_at ? _queue THEN
                _contended := _contended OR _demands.competitors IS NOT NULL OR coalesce(_slots, 0) < 0;
                _available_at := _available_at || jsonb_build_object(_queue, greatest(
                    _paused_until,
                    wsqueue.limiter_available_at(_log, _windows, _ahead - _cost + _waiter.cost, _now),
                    wsqueue.limiter_available_at(
                        wsqueue.limiter_log(_pool, _key, _queue), _waiter.share,
                        (_share_ahead->_queue)::bigint, _now)));
            END IF;
            IF _waiter.max_wait > 0 THEN
                _waiting := _waiting || jsonb_build_array(
                    _queue, _waiter.waiter->1, _waiter.since, _waiter.cost, _waiter.calls, 0,
                    _received + _waiter.max_wait);
            ELSE
                SELECT _before.f1, _before.f2, _before.f3 INTO _ahead, _slots, _share_ahead;
            END IF;
        END LOOP;
    END IF;

    IF _charge > 0 AND _windows <> '[]' THEN
        -- Dated ahead by the time that the calls may need to get the answer and start.
        _at := wsqueue.limiter_now() + coalesce((_sync->>'lead')::bigint, 0);
        _at := wsqueue.limiter_charge(_pool, _log, _charge, _at);
        PERFORM wsqueue.limiter_charge(_pool, wsqueue.limiter_log(_pool, _key, key), value::bigint, _at)
        FROM jsonb_each(_charges);
    END IF;
    IF _slots IS NOT NULL THEN
        _running := _running + cardinality(_granted);
    END IF;
    IF _demands.own IS NOT NULL THEN
        DELETE FROM wsqueue.limiter_demand WHERE ctid = _demands.own;
    END IF;
    IF _running > 0 OR cardinality(_waiting) > 0 THEN
        INSERT INTO wsqueue.limiter_demand
        VALUES (_pool, _log, nextval('wsqueue.limiter_version'), _client, (_sync->'number')::bigint, _running,
                to_jsonb(_waiting), _sync->'shares', clock_timestamp(), (_sync->>'presence')::bigint);
    END IF;
    IF _running < _demands.was_running AND _demands.competitors IS NOT NULL THEN
        PERFORM wsqueue.notify('limiter:' || _pool);
    END IF;
    RETURN jsonb_build_object(
        'decided', _now, 'granted', _granted, 'at', _at, 'available_at', _available_at, 'contended', _contended);
END
$$;

-- Deletes what has expired, in this pool and in those that nobody uses now. Returns whether more is left to delete.
CREATE OR REPLACE FUNCTION wsqueue.limiter_prune(_pool text, _windows jsonb, _now bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _batch CONSTANT integer := 2000;
    _minute CONSTANT bigint := 60000000;
    _each record;
    _watermark bigint;
    _deleted bigint;
    _latest bigint;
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
        _watermark := wsqueue.limiter_get_watermark(_each.pool, 'grants');
        WITH gone AS (
            DELETE FROM wsqueue.limiter_grant WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM wsqueue.limiter_grant
                WHERE pool = _each.pool AND at BETWEEN _watermark AND _now - _each.span ORDER BY at LIMIT _batch))
            RETURNING at)
        SELECT count(*), max(at) INTO _deleted, _latest FROM gone;
        IF _deleted > 0 OR _watermark > _now THEN  -- the latter if the clock was set back
            PERFORM wsqueue.limiter_set_watermark(_each.pool, 'grants', coalesce(_latest, 0));
        END IF;
        IF _deleted = _batch THEN
            _more := true;
        ELSE
            DELETE FROM wsqueue.limiter_limit WHERE pool = _each.pool AND seen + span < _now - 7 * 1440 * _minute;
        END IF;
    END LOOP;

    DELETE FROM wsqueue.limiter_pause WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM wsqueue.limiter_pause WHERE until <= _now ORDER BY until LIMIT _batch FOR UPDATE SKIP LOCKED));

    RETURN _more;
END
$$;

-- Takes their places in line and their slots from the demands that the caller has watched stay silent for too long.
-- Returns the beats of those that look silent now, by version, for its FailureDetector; null if there are none.
CREATE OR REPLACE FUNCTION wsqueue.limiter_evict(_pool text, _suspects jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _place_lease CONSTANT float8 := 0.25;  -- seconds of watched silence, which begins a second after the last beat
    _slot_lease CONSTANT float8 := 15;
    _watermark bigint := wsqueue.limiter_get_watermark(_pool, 'demands');
    _demands tid[];
    _silent jsonb;
BEGIN
    -- A beat in the future looks silent too: the clock has been set back since.
    SELECT array_agg(ctid) FILTER (WHERE abs(extract(epoch FROM clock_timestamp() - beat)) > 1),
           coalesce(min(version), nextval('wsqueue.limiter_version'))
    INTO _demands, _watermark
    FROM (
        SELECT ctid, * FROM wsqueue.limiter_demand WHERE pool = _pool AND version >= _watermark ORDER BY version
    ) AS demand;
    PERFORM wsqueue.limiter_set_watermark(_pool, 'demands', _watermark);
    IF _demands IS NULL THEN
        RETURN NULL;
    END IF;

    DELETE FROM wsqueue.limiter_demand WHERE ctid = ANY(_demands) AND wsqueue.is_dead(
        _suspects, version::text, beat, CASE WHEN running > 0 THEN _slot_lease ELSE _place_lease END, presence);
    SELECT jsonb_object_agg(version, beat) INTO _silent FROM wsqueue.limiter_demand WHERE ctid = ANY(_demands);
    UPDATE wsqueue.limiter_demand SET waiters = '[]' WHERE ctid = ANY(_demands) AND waiters <> '[]'
        AND wsqueue.is_dead(_suspects, version::text, beat, _place_lease, presence);
    RETURN _silent;
END
$$;

-- The planner settings keep each lookup on its index, also while the statistics say that the tables are empty. Where
-- two indexes could serve, an ORDER BY that only one of them can give makes the choice.
CREATE OR REPLACE FUNCTION wsqueue.limiter_sync(_pool text, _sync jsonb) RETURNS jsonb
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '3s'
AS $$
DECLARE
    _received bigint := wsqueue.limiter_now();
    _item jsonb;
    _at bigint;
    _decisions jsonb[] := '{}';
    _durable boolean := false;
    _more_to_prune boolean := false;
    _silent jsonb;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('wsqueue.limiter ' || _pool, 0));
    IF (_sync->'prune')::boolean THEN
        _more_to_prune := wsqueue.limiter_prune(_pool, _sync->'windows', _received);
        _silent := wsqueue.limiter_evict(_pool, _sync->'suspects');
    END IF;

    FOR i IN 0 .. jsonb_array_length(_sync->'pauses') - 1 LOOP
        _item := _sync->'pauses'->i;
        _durable := true;
        IF _item->>'duration' IS NULL THEN
            DELETE FROM wsqueue.limiter_pause WHERE pool = _pool AND key = _item->>'key';
        ELSE
            INSERT INTO wsqueue.limiter_pause AS old
            VALUES (_pool, _item->>'key', _received + (_item->'duration')::bigint)
            ON CONFLICT (pool, key) DO UPDATE SET until = greatest(old.until, excluded.until);
        END IF;
    END LOOP;

    -- Refund the calls that had given up before their grant arrived. A call that started late is refunded too, and
    -- charged again at the time of its start.
    FOR i IN 0 .. jsonb_array_length(_sync->'refunds') - 1 LOOP
        _item := _sync->'refunds'->i;
        UPDATE wsqueue.limiter_grant
        SET total = total - (_item->'cost')::bigint,
            cost = cost - CASE WHEN at = (_item->'at')::bigint THEN (_item->'cost')::bigint ELSE 0 END
        WHERE ctid = ANY(ARRAY(
            SELECT later.ctid FROM unnest(ARRAY['', _item->>'queue']) AS queue, LATERAL (
                SELECT ctid FROM wsqueue.limiter_grant
                WHERE log = wsqueue.limiter_log(_pool, _item->>'key', queue) AND at >= (_item->'at')::bigint
                ORDER BY at) AS later));
        IF _item ? 'late' THEN
            _at := least((_item->'at')::bigint + (_item->'late')::bigint, _received);
            _at := wsqueue.limiter_charge(
                _pool, wsqueue.limiter_log(_pool, _item->>'key'), (_item->'cost')::bigint, _at);
            PERFORM wsqueue.limiter_charge(
                _pool, wsqueue.limiter_log(_pool, _item->>'key', _item->>'queue'), (_item->'cost')::bigint, _at);
        END IF;
    END LOOP;

    FOR i IN 0 .. jsonb_array_length(_sync->'keys') - 1 LOOP
        _item := wsqueue.limiter_admit(_pool, _sync, _sync->'keys'->i, _received);
        _durable := _durable OR coalesce(_item->'granted' <> '[]', false);
        _decisions := _decisions || _item;
    END LOOP;

    -- A grant that a crash forgot would be given twice. All else is sent again anyway, and need not wait for the disk.
    IF NOT _durable THEN
        PERFORM set_config('synchronous_commit', 'off', true);
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN jsonb_build_object(
        'received', _received, 'now', wsqueue.limiter_now(), 'keys', _decisions, 'more_to_prune', _more_to_prune,
        'silent', _silent);
END
$$;

-- For each pool, the limits that were in use during its last active minute, and what the calls without a key have
-- used of them.
CREATE OR REPLACE FUNCTION wsqueue.limiter_quotas()
RETURNS TABLE (pool text, size bigint, span bigint, used bigint, paused bigint, idle bigint)
LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
AS $$
    SELECT pool, size, span, wsqueue.limiter_used(wsqueue.limiter_log(pool, ''), now - span),
           greatest((SELECT until - now FROM wsqueue.limiter_pause AS p WHERE p.pool = l.pool AND key = ''), 0),
           greatest(now - seen, 0)
    FROM (SELECT *, max(seen) OVER (PARTITION BY pool) AS latest FROM wsqueue.limiter_limit) AS l,
         wsqueue.limiter_now() AS now
    WHERE seen > latest - 60000000
    ORDER BY pool, span, size
$$;
