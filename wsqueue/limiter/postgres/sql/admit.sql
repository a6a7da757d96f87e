-- Deciding which calls start. See sync.sql.

-- The usual case: grants all calls of each key for which that is plainly right, in two statements however many keys
-- there are. Returns the other keys, which limiter_admit() has to decide.
--
-- `_fresh` is what the process would be charged: its `keys`, `checks` of [key, log, the most that the window may hold,
-- window], and `charges` of [key, log, cost].
CREATE OR REPLACE FUNCTION wsqueue.limiter_admit_at_once(
    _state wsqueue.limiter_pool, _fresh jsonb, _skip text[], _now bigint, _at bigint
) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    _skip := _skip || ARRAY(
        SELECT each FROM jsonb_array_elements_text(_fresh->'keys') AS each
        WHERE coalesce(
            (SELECT true FROM wsqueue.limiter_demand
             WHERE log = wsqueue.limiter_log(_state.pool, each) AND version >= _state.oldest_demand
             ORDER BY log, version LIMIT 1),
            (SELECT true FROM wsqueue.limiter_observation
             WHERE log = wsqueue.limiter_log(_state.pool, each) AND until > _now ORDER BY log DESC, until DESC LIMIT 1),
            greatest((SELECT until FROM wsqueue.limiter_pause WHERE pool = _state.pool AND key = ''),
                     (SELECT until FROM wsqueue.limiter_pause WHERE pool = _state.pool AND key = each)) > _now)
        UNION ALL
        SELECT each->>0 FROM jsonb_array_elements(_fresh->'checks') AS each
        WHERE (each->2)::bigint < 0 OR (
            SELECT at >= _at OR total - (
                SELECT total - cost FROM wsqueue.limiter_grant
                WHERE log = each->>1 AND at > wsqueue.limiter_window_start(each->3, _now) ORDER BY at LIMIT 1
            ) > (each->2)::bigint
            FROM wsqueue.limiter_grant WHERE log = each->>1 ORDER BY at DESC LIMIT 1));
    INSERT INTO wsqueue.limiter_grant
    SELECT _at, (each->2)::bigint, (each->2)::bigint + coalesce(
               (SELECT total FROM wsqueue.limiter_grant WHERE log = each->>1 ORDER BY at DESC LIMIT 1), 0),
           _state.pool, each->>1
    FROM jsonb_array_elements(_fresh->'charges') AS each
    WHERE each->>0 <> ALL(_skip);
    RETURN _skip;
END
$$;

-- Decides the calls of one key or, under limits over all keys, of all that have asked, by the four tests of
-- admission.py. The calls that wait in other processes are part of the same line, and allowance is left for those that
-- are ahead. Returns a decision for each key of `_requests`.
--
-- A waiter is [queue, order, since, cost, calls, age, max_wait]. `since` is its arrival, and null until the process has
-- learnt that from an answer. `max_wait` is how much longer it may wait. A stored waiter has its deadline there
-- instead, so nothing is left for a call that has timed out, even before its process says so.
-- A waiter with calls > 0 sums up the tail of a long line: allowance is left for it, but it is never granted.
--
-- Each test is against an account: a key, or all keys, with a queue or without. An account has a meter for each unit
-- and one for slots. A waiter passes a test if its cost and that of the waiters ahead fit in the room of each meter.
CREATE OR REPLACE FUNCTION wsqueue.limiter_admit(
    _state wsqueue.limiter_pool, _sync jsonb, _requests jsonb, _received bigint
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _pool text := _state.pool;
    _client bigint := (_sync->'client')::bigint;
    _now bigint := wsqueue.limiter_now() + _state.clock_offset;
    _lead bigint := (_sync->'lead')::bigint;
    _max_concurrency bigint := (_sync->>'max_concurrency')::bigint;
    _common jsonb := _sync->'common';  -- the windows over all keys; null if there are none
    _tests integer := CASE WHEN _common IS NULL THEN 2 ELSE 4 END;
    _units text[];
    _width integer;                    -- the number of an account's meters

    _keys text[];                      -- first those of the requests; the next arrays are in the same order
    _asked integer;
    _windows jsonb[];
    _running bigint[];
    _was_running bigint[];
    _has_rivals boolean[];
    _next integer[];                   -- its next waiter in _line
    _orders integer[];                 -- that one's order, or null if none is left
    _arrivals bigint[];
    _served bigint[];                  -- when it last had a turn
    _granted jsonb[];
    _charges jsonb[];                  -- by queue and unit
    _waiting jsonb[];
    _available_at jsonb[];             -- by queue: when its first refused call may fit

    _accounts text[] := '{}';
    _limits jsonb[] := '{}';           -- each account's windows, by unit
    _held integer[] := '{}';           -- for the account of a key's queue: the test that holds that line up
    _room bigint[] := '{}';            -- by meter
    _ahead bigint[] := '{}';

    _demands wsqueue.limiter_demand[];
    _demand wsqueue.limiter_demand;
    _rivals wsqueue.limiter_demand[] := '{}';
    _replaced wsqueue.limiter_demand[] := '{}';
    _line jsonb[];                     -- [key, index or null, queue, order, since, cost, calls, max_wait], key by key
    _waiter jsonb;
    _cost bigint[] := '{}';            -- by meter
    _tested integer[] := '{}';         -- the account of each test
    _failed integer;                   -- the first test that the waiter fails, or 0
    _blocked boolean := false;         -- whether a waiter has failed the last test, and so blocks all
    _contended boolean := false;
    _turns bigint := 0;
    _decisions jsonb := '{}';
    _restrictions jsonb;
    _sum jsonb;
    _key text;
    _queue text;
    _name text;
    _amount bigint;
    _at bigint;
    _k integer;
    _a integer;
    _m integer;
BEGIN
    SELECT ARRAY(SELECT jsonb_array_elements_text(_sync->'units')), ARRAY(SELECT jsonb_object_keys(_requests))
    INTO _units, _keys;
    _width := cardinality(_units) + 1;
    _asked := cardinality(_keys);
    FOR k IN 1 .. _asked LOOP
        _windows[k] := coalesce(_requests->_keys[k]->'windows', _sync->'windows');
        _running[k] := (_requests->_keys[k]->'running')::bigint;
        _granted[k] := '[]';
        _charges[k] := '{}';
        _waiting[k] := '[]';
        _available_at[k] := '{}';
    END LOOP;

    IF _common IS NULL THEN
        _demands := ARRAY(
            SELECT demand FROM wsqueue.limiter_demand AS demand
            WHERE log = wsqueue.limiter_log(_pool, _keys[1]) AND version >= _state.oldest_demand ORDER BY log, version);
    ELSE
        _demands := ARRAY(
            SELECT demand FROM wsqueue.limiter_demand AS demand
            WHERE pool = _pool AND version >= _state.oldest_demand ORDER BY version);
    END IF;
    FOREACH _demand IN ARRAY _demands LOOP
        _key := split_part(_demand.log, chr(10), 2);
        _k := array_position(_keys, _key);
        IF _demand.client = _client AND _demand.sync_number > (_sync->'number')::bigint THEN
            RETURN '{}';  -- this sync was delayed, and a later one of its client has overtaken it
        ELSIF _demand.client = _client AND _k <= _asked THEN
            _replaced := _replaced || _demand;
            _was_running[_k] := _demand.running;
            CONTINUE;
        ELSIF _k IS NULL THEN
            _keys := _keys || _key;
            _k := cardinality(_keys);
        END IF;
        _running[_k] := coalesce(_running[_k], 0) + _demand.running;
        IF _demand.waiters <> '[]' THEN
            _rivals := _rivals || _demand;
            _has_rivals[_k] := true;
            _contended := true;
            -- Its windows count for the keys and queues that this process has said nothing about.
            _windows[_k] := (_demand.windows->'own') || coalesce(_windows[_k], '{}');
            _common := coalesce(nullif(_demand.windows->'common', 'null'), '{}') || _common;
        END IF;
    END LOOP;

    _line := ARRAY(
        SELECT jsonb_build_array(key, index, waiter->0, waiter->1, since, waiter->3, waiter->4, waiter->6)
        FROM (
            SELECT key, _client AS client, n, n - 1 AS index, waiter,
                   -- Never before the calls ahead in this process, whose sync may have taken longer to arrive.
                   max(coalesce((waiter->>2)::bigint, _received - (waiter->5)::bigint))
                       OVER (PARTITION BY key, (waiter->1)::integer ORDER BY n) AS since
            FROM jsonb_each(_requests) AS request(key, body),
                 jsonb_array_elements(body->'waiters') WITH ORDINALITY AS own(waiter, n)
            UNION ALL
            SELECT split_part(log, chr(10), 2), client, n, NULL, waiter, (waiter->2)::bigint
            FROM unnest(_rivals) AS demand, jsonb_array_elements(waiters) WITH ORDINALITY AS other(waiter, n)
            WHERE (waiter->6)::bigint > _now
        ) AS line
        ORDER BY key, (waiter->1)::integer, since, client, n);
    _orders := array_fill(NULL::integer, ARRAY[cardinality(_keys)]);
    _arrivals := array_fill(0::bigint, ARRAY[cardinality(_keys)]);
    _served := _arrivals;
    FOR i IN 1 .. cardinality(_line) LOOP
        CONTINUE WHEN _line[i]->>0 = _line[i - 1]->>0;
        _key := _line[i]->>0;
        _k := array_position(_keys, _key);
        _next[_k] := i;
        _orders[_k] := (_line[i]->3)::integer;
        _arrivals[_k] := (_line[i]->4)::bigint;
        IF _common IS NOT NULL THEN
            _served[_k] := coalesce((
                SELECT at - _lead FROM wsqueue.limiter_grant WHERE log = wsqueue.limiter_log(_pool, _key) AND cost > 0
                ORDER BY at DESC LIMIT 1), 0);
            _turns := greatest(_turns, _served[_k], _now);
        END IF;
    END LOOP;

    FOR step IN 1 .. cardinality(_line) LOOP
        IF _common IS NULL THEN
            _k := 1;
        ELSIF NOT _blocked OR _orders[_k] IS NULL THEN  -- once all are blocked, turns no longer matter
            SELECT k INTO _k FROM unnest(_orders, _arrivals, _served) WITH ORDINALITY AS head(rank, arrival, served, k)
            WHERE rank IS NOT NULL ORDER BY rank, greatest(arrival, served), arrival LIMIT 1;
        END IF;
        _key := _keys[_k];
        _waiter := _line[_next[_k]];
        _queue := _waiter->>2;
        _next[_k] := _next[_k] + 1;
        _orders[_k] := CASE WHEN _line[_next[_k]]->>0 = _key THEN (_line[_next[_k]]->3)::integer END;
        _arrivals[_k] := (_line[_next[_k]]->4)::bigint;
        FOR u IN 1 .. _width - 1 LOOP
            _cost[u] := coalesce((_waiter->5->_units[u])::bigint, 0);
        END LOOP;
        _cost[_width] := greatest((_waiter->6)::bigint, 1);

        _failed := 0;
        FOR test IN 1 .. _tests LOOP
            _name := wsqueue.limiter_log(
                _pool, CASE WHEN test <= 2 THEN _key ELSE '*' END, CASE WHEN test % 2 = 1 THEN _queue ELSE '' END);
            _a := array_position(_accounts, _name);
            IF _a IS NULL THEN  -- open the account
                _accounts := _accounts || _name;
                _a := cardinality(_accounts);
                _limits[_a] := coalesce(
                    CASE WHEN test <= 2 THEN _windows[_k] ELSE _common END
                        -> CASE WHEN test % 2 = 1 THEN _queue ELSE '' END,
                    '{}');
                _restrictions := CASE WHEN test = 2 THEN wsqueue.limiter_restrictions(_pool, _key, _now) END;
                FOR u IN 1 .. _width - 1 LOOP
                    IF _restrictions ? _units[u] THEN
                        _limits[_a] := _limits[_a] || jsonb_build_object(
                            _units[u], coalesce(_limits[_a]->_units[u], '[]') || (_restrictions->_units[u]));
                    END IF;
                    _room := _room || wsqueue.limiter_available(
                        _name || CASE WHEN u > 1 THEN chr(10) || _units[u] ELSE '' END, _limits[_a]->_units[u], _now,
                        _state.refunds);
                END LOOP;
                _room := _room || coalesce(CASE WHEN test = 2 THEN _max_concurrency - _running[_k] END, 1e18::bigint);
                _ahead := _ahead || array_fill(0::bigint, ARRAY[_width]);
                _held[_a] := 0;
            END IF;
            _tested[test] := _a;
            FOR u IN 1 .. _width LOOP
                _m := (_a - 1) * _width + u;
                IF _failed = 0 AND _ahead[_m] + _cost[u] > _room[_m] THEN
                    _failed := test;
                END IF;
            END LOOP;
        END LOOP;
        _failed := coalesce(nullif(_held[_tested[1]], 0), _failed);

        IF _waiter->1 = 'null' THEN
            NULL;  -- another process's
        ELSIF _failed = 0 AND (_waiter->6)::bigint = 0 THEN
            _granted[_k] := _granted[_k] || (_waiter->1);
            _sum := '{}';
            FOR u IN 1 .. _width - 1 LOOP
                _sum := _sum || jsonb_build_object(
                    _units[u], coalesce((_charges[_k]->_queue->_units[u])::bigint, 0) + _cost[u]);
            END LOOP;
            _charges[_k] := _charges[_k] || jsonb_build_object(_queue, _sum);
        ELSE
            IF (_waiter->6)::bigint = 0 AND NOT _available_at[_k] ? _queue THEN
                _at := _now;
                FOREACH _a IN ARRAY _tested LOOP
                    FOR u IN 1 .. _width - 1 LOOP
                        _m := (_a - 1) * _width + u;
                        CONTINUE WHEN _ahead[_m] + _cost[u] <= _room[_m];
                        _at := greatest(_at, wsqueue.limiter_available_at(
                            _accounts[_a] || CASE WHEN u > 1 THEN chr(10) || _units[u] ELSE '' END,
                            _limits[_a]->_units[u], _ahead[_m] + _cost[u], _now, _state.refunds));
                    END LOOP;
                END LOOP;
                _available_at[_k] := _available_at[_k] || jsonb_build_object(_queue, _at);
                _m := _tested[2] * _width;
                _contended := _contended OR _ahead[_m] >= _room[_m];  -- no slot is left for it
            END IF;
            CONTINUE WHEN (_waiter->7)::bigint <= 0;  -- it leaves, and holds up nobody
            _waiting[_k] := _waiting[_k] || jsonb_build_array(jsonb_build_array(
                _queue, _waiter->3, _waiter->4, _waiter->5, _waiter->6, 0, _received + (_waiter->7)::bigint));
        END IF;

        -- Leave room for it, in the accounts where it holds others up.
        IF _failed IN (1, 3) AND _held[_tested[1]] = 0 AND (_waiter->6)::bigint > 0 THEN
            FOR u IN 1 .. _width LOOP  -- the start of a tail may still fit in its share
                -- A share has no slots of its own, so its plain room bounds those.
                _m := (_tested[_failed] - 1) * _width + CASE WHEN u = _width THEN 1 ELSE u END;
                _amount := least(_cost[u], greatest(_room[_m] - _ahead[_m], 0));
                _m := (_tested[_failed + 1] - 1) * _width + u;
                _ahead[_m] := _ahead[_m] + _amount;
            END LOOP;
        END IF;
        FOR test IN 1 .. _tests LOOP
            CONTINUE WHEN test > _failed AND _failed > 0 OR test = 2 AND _failed = 3 OR test = 4 AND _blocked;
            FOR u IN 1 .. _width LOOP
                _m := (_tested[test] - 1) * _width + u;
                _ahead[_m] := _ahead[_m] + _cost[u];
            END LOOP;
        END LOOP;
        _held[_tested[1]] := _failed;
        _blocked := _blocked OR _failed = 4;
        IF _failed = 0 THEN
            _turns := _turns + 1;
            _served[_k] := _turns;
        END IF;
    END LOOP;

    FOREACH _demand IN ARRAY _replaced LOOP
        DELETE FROM wsqueue.limiter_demand WHERE ctid = (
            SELECT ctid FROM wsqueue.limiter_demand WHERE log = _demand.log AND version >= _demand.version
            ORDER BY log, version LIMIT 1);
    END LOOP;
    -- In the order of their last turns, which the times of the grants then show.
    FOR _k IN SELECT k FROM generate_series(1, _asked) AS k ORDER BY _served[k] LOOP
        _key := _keys[_k];
        _at := NULL;
        IF _granted[_k] <> '[]' THEN
            _at := wsqueue.limiter_charge(
                _state, _key, _charges[_k], wsqueue.limiter_now() + _state.clock_offset + _lead);
        END IF;
        _amount := (_requests->_key->'running')::bigint
            + CASE WHEN _max_concurrency IS NULL THEN 0 ELSE jsonb_array_length(_granted[_k]) END;
        IF _amount > 0 OR _waiting[_k] <> '[]' THEN
            INSERT INTO wsqueue.limiter_demand
            VALUES (_pool, wsqueue.limiter_log(_pool, _key), nextval('wsqueue.limiter_version'), _client,
                    (_sync->'number')::bigint, _amount, _waiting[_k],
                    jsonb_build_object(
                        'own', coalesce(_requests->_key->'windows', _sync->'windows'), 'common', _sync->'common'),
                    clock_timestamp(), (_sync->>'presence')::bigint);
        END IF;
        IF _amount < _was_running[_k] AND _has_rivals[_k] THEN
            PERFORM wsqueue.notify('limiter:' || _pool);
        END IF;
        _decisions := _decisions || jsonb_build_object(_key, jsonb_build_object(
            'decided', _now, 'granted', _granted[_k], 'at', _at, 'available_at', _available_at[_k],
            'contended', _contended));
    END LOOP;
    RETURN _decisions;
END
$$;
