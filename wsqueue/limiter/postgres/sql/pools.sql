-- A pool's own row, and what is set from outside: pauses, observations and replaced limits. See sync.sql.

CREATE OR REPLACE FUNCTION wsqueue.limiter_now() RETURNS bigint
LANGUAGE sql AS $$ SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint $$;

-- Replaces the pool's row.
CREATE OR REPLACE FUNCTION wsqueue.limiter_save(INOUT _state wsqueue.limiter_pool) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM wsqueue.limiter_pool WHERE pool = _state.pool AND version = _state.version;
    _state.version := nextval('wsqueue.limiter_version');
    INSERT INTO wsqueue.limiter_pool SELECT (_state).*;
END
$$;

-- Takes the pool's lock until the commit, and returns its row. If the server's clock has been set back, the pool's time
-- goes on from where it was. Else its grants would lie in the future, and it would stand still for the whole step.
CREATE OR REPLACE FUNCTION wsqueue.limiter_lock(_pool text, OUT _state wsqueue.limiter_pool) LANGUAGE plpgsql AS $$
DECLARE
    -- Not PERFORM, which is several times as slow.
    _locked boolean := pg_advisory_xact_lock(hashtextextended('wsqueue.limiter ' || _pool, 0)) IS NULL;
BEGIN
    SELECT * INTO _state FROM wsqueue.limiter_pool WHERE pool = _pool ORDER BY version DESC LIMIT 1;
    IF NOT FOUND THEN
        _state := (_pool, 0, '[]', wsqueue.limiter_now(), 0, false, false, 0, 0, '{}'::jsonb, NULL);
    ELSIF wsqueue.limiter_now() + _state.clock_offset < _state.seen - 1000000 THEN
        _state.clock_offset := _state.seen - wsqueue.limiter_now();
        _state := wsqueue.limiter_save(_state);
    END IF;
END
$$;

-- Has the pool keep its grants for that span, at least until that time. The slack makes renewals rare.
CREATE OR REPLACE FUNCTION wsqueue.limiter_retain(_pool text, _span bigint, _until bigint, _slack bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM wsqueue.limiter_retention WHERE pool = _pool AND span = _span AND until >= _until) THEN
        INSERT INTO wsqueue.limiter_retention VALUES (_pool, _span, _until + _slack)
        ON CONFLICT (pool, span) DO UPDATE SET until = excluded.until;
    END IF;
END
$$;

-- Pauses a key or, for the key '', the pool. Without a duration it ends the pause, and forgets the key's observations.
CREATE OR REPLACE FUNCTION wsqueue.limiter_set_pause(_state wsqueue.limiter_pool, _key text, _duration bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _duration IS NULL THEN
        DELETE FROM wsqueue.limiter_pause WHERE pool = _state.pool AND key = _key;
        DELETE FROM wsqueue.limiter_observation WHERE log = wsqueue.limiter_log(_state.pool, _key);
    ELSE
        INSERT INTO wsqueue.limiter_pause AS old
        VALUES (_state.pool, _key, wsqueue.limiter_now() + _state.clock_offset + _duration)
        ON CONFLICT (pool, key) DO UPDATE SET until = greatest(old.until, excluded.until);
    END IF;
END
$$;

-- Replaces the limits of a key or, for the key '', of the pool. Null brings back those that were replaced.
CREATE OR REPLACE FUNCTION wsqueue.limiter_set_limits(_pool text, _key text, _limits text, _declared text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _state wsqueue.limiter_pool := wsqueue.limiter_lock(_pool);
BEGIN
    DELETE FROM wsqueue.limiter_override WHERE pool = _pool AND key = _key;
    INSERT INTO wsqueue.limiter_override SELECT _pool, _key, _limits WHERE _limits IS NOT NULL;
    _state.overridden := EXISTS (SELECT FROM wsqueue.limiter_override WHERE pool = _pool);
    _state.declared := coalesce(_declared, _state.declared);
    _state := wsqueue.limiter_save(_state);
END
$$;

-- The windows, by unit, that the observations and the pauses of a key add to its limits. A pause has room for nothing.
CREATE OR REPLACE FUNCTION wsqueue.limiter_restrictions(_pool text, _key text, _now bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _windows jsonb;
    _paused_until bigint;
BEGIN
    -- Not max(until), for which the planner may walk through the pauses of all keys.
    SELECT (SELECT windows FROM wsqueue.limiter_observation
            WHERE log = wsqueue.limiter_log(_pool, _key) AND until > _now ORDER BY log DESC, until DESC LIMIT 1),
           greatest((SELECT until FROM wsqueue.limiter_pause WHERE pool = _pool AND key = ''),
                    (SELECT until FROM wsqueue.limiter_pause WHERE pool = _pool AND key = _key))
    INTO _windows, _paused_until;
    IF _windows IS NOT NULL THEN
        SELECT jsonb_object_agg(
            key, jsonb_path_query_array(value, 'strict $[*] ? (@[2] > $now)', jsonb_build_object('now', _now)))
        INTO _windows FROM jsonb_each(_windows);
    END IF;
    _windows := coalesce(_windows, '{}');
    IF _paused_until > _now THEN
        _windows := _windows || jsonb_build_object(
            '', coalesce(_windows->'', '[]') || jsonb_build_array(jsonb_build_array(-1, 0, _paused_until, true)));
    END IF;
    RETURN _windows;
END
$$;

-- Adds a key's reports, each [unit, remaining, duration, after], to its observations by the rules of GrantLog.observe.
-- `after` is the time of the last grant that `remaining` allows for, or null for all so far.
CREATE OR REPLACE FUNCTION wsqueue.limiter_observe(_state wsqueue.limiter_pool, _key text, _reports jsonb, _now bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _most CONSTANT integer := 8;
    _key_log text := wsqueue.limiter_log(_state.pool, _key);
    -- Grants are dated ahead, so the last one may lie in the future.
    _latest bigint := greatest(
        _now - 1, (SELECT at FROM wsqueue.limiter_grant WHERE log = _key_log ORDER BY at DESC LIMIT 1));
    _old record;
    _windows jsonb;
    _until bigint;
    _span bigint := 1000000;
    _unit text;
    _log text;
    _each record;
    _untils bigint[];
    _afters bigint[];
    _lefts bigint[];
    _sizes bigint[];
    _kept jsonb;
    _at integer;
BEGIN
    SELECT until, windows INTO _old FROM wsqueue.limiter_observation
    WHERE log = _key_log AND until > _now ORDER BY log DESC, until DESC LIMIT 1;
    _windows := coalesce(_old.windows, '{}');
    _until := _old.until + 1;

    FOR _unit IN SELECT DISTINCT report->>0 FROM jsonb_array_elements(_reports) AS report LOOP
        _log := wsqueue.limiter_log(_state.pool, _key, '', _unit);
        -- The old and the new, by their end, but for those that another implies.
        WITH live AS MATERIALIZED (
            SELECT *, size - wsqueue.limiter_used(_log, after, _state.refunds) AS room
            FROM (
                SELECT (each->0)::bigint AS size, (each->2)::bigint AS until,
                       (each->2)::bigint - (each->1)::bigint - 1 AS after
                FROM jsonb_array_elements(_windows->_unit) AS each
                UNION
                SELECT (each->1)::bigint, _now + (each->2)::bigint, coalesce((each->>3)::bigint, _latest)
                FROM jsonb_array_elements(_reports) AS each WHERE each->>0 = _unit
            ) AS observation
            WHERE until > _now)
        SELECT array_agg(until), array_agg(after), array_agg(room), array_agg(size)
        INTO _untils, _afters, _lefts, _sizes
        FROM (
            SELECT * FROM live WHERE NOT EXISTS (
                SELECT FROM live AS other
                WHERE other.until >= live.until AND other.room <= live.room AND other.after >= live.after
                    AND other <> live)
            ORDER BY until
        ) AS needed;

        WHILE cardinality(_untils) > _most LOOP  -- the two that end closest together become one
            SELECT i INTO _at FROM generate_series(1, cardinality(_untils) - 1) AS i
            ORDER BY _untils[i + 1] - _untils[i] LIMIT 1;
            _lefts[_at + 1] := least(_lefts[_at], _lefts[_at + 1]);
            _afters[_at + 1] := greatest(_afters[_at], _afters[_at + 1]);
            _sizes[_at + 1] := _lefts[_at + 1] + wsqueue.limiter_used(_log, _afters[_at + 1], _state.refunds);
            _untils := _untils[:_at - 1] || _untils[_at + 1:];
            _afters := _afters[:_at - 1] || _afters[_at + 1:];
            _lefts := _lefts[:_at - 1] || _lefts[_at + 1:];
            _sizes := _sizes[:_at - 1] || _sizes[_at + 1:];
        END LOOP;

        _kept := '[]';
        FOR i IN 1 .. coalesce(cardinality(_untils), 0) LOOP
            _kept := _kept || jsonb_build_array(
                jsonb_build_array(_sizes[i], _untils[i] - _afters[i] - 1, _untils[i], true));
            _until := greatest(_until, _untils[i]);
            WHILE _span < _untils[i] - _afters[i] LOOP  -- rounded up, so that there are few different spans
                _span := _span * 2;
            END LOOP;
        END LOOP;
        _windows := _windows || jsonb_build_object(_unit, _kept);
    END LOOP;

    IF _until IS NOT NULL THEN
        DELETE FROM wsqueue.limiter_observation WHERE log = _key_log AND until = _old.until;
        INSERT INTO wsqueue.limiter_observation VALUES (_key_log, _until, _windows);
        PERFORM wsqueue.limiter_retain(_state.pool, _span, _until, _span);
    END IF;
END
$$;

-- Of each pool, or of the one that is named: its limits, and what else holds the key back.
CREATE OR REPLACE FUNCTION wsqueue.limiter_describe(_pool text, _key text)
RETURNS TABLE (
    pool text, now bigint, clock_offset bigint, idle bigint, declared text, of_pool text, of_key text, paused bigint)
LANGUAGE sql AS $$
    SELECT pool, now, clock_offset, greatest(now - seen, 0), declared,
           (SELECT limits FROM wsqueue.limiter_override AS o WHERE o.pool = state.pool AND key = ''),
           (SELECT limits FROM wsqueue.limiter_override AS o WHERE o.pool = state.pool AND key = _key AND _key <> ''),
           greatest((SELECT until - now FROM wsqueue.limiter_pause AS p WHERE p.pool = state.pool AND key = ''),
                    (SELECT until - now FROM wsqueue.limiter_pause AS p WHERE p.pool = state.pool AND key = _key), 0)
    FROM wsqueue.limiter_pool AS state, LATERAL (SELECT wsqueue.limiter_now() + clock_offset AS now) AS clock
    WHERE _pool IS NULL OR pool = _pool
    ORDER BY pool
$$;

-- For each [pool, key, unit, window, now]: what the window holds, and the room that observations leave, or null.
CREATE OR REPLACE FUNCTION wsqueue.limiter_usage(_lookups jsonb) RETURNS TABLE (used bigint, observed bigint)
LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
AS $$
    SELECT wsqueue.limiter_used(log, wsqueue.limiter_window_start(each->3, now), refunds),
           nullif(wsqueue.limiter_available(log, jsonb_path_query_array(
               wsqueue.limiter_restrictions(each->>0, each->>1, now)->(each->>2), 'strict $[*] ? (@[1] != 0)'
           ), now, refunds), 1e18)
    FROM jsonb_array_elements(_lookups) WITH ORDINALITY AS lookup(each, n), LATERAL (
        SELECT wsqueue.limiter_log(each->>0, each->>1, '', each->>2) AS log, (each->4)::bigint AS now, coalesce(
            (SELECT refunds FROM wsqueue.limiter_pool WHERE pool = each->>0 ORDER BY version DESC LIMIT 1), '{}'
        ) AS refunds
    ) AS parts
    ORDER BY n
$$;
