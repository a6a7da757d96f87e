-- Rate limits that hold across processes.
--
-- Theory of operation. A process calls limiter_sync() with what it has running and waiting in one pool, and learns
-- which calls may start. The syncs of a pool run one at a time, under an advisory lock. Each process turns the limits
-- into windows and sends those along, so SQL knows neither shares nor cron expressions. What is shared:
--
--   limiter_grant        A log of grants for each key and unit of a pool, and one more for each queue's part of it.
--                        The key '*' has the grants of all keys, once a limit has needed that. Every row has the
--                        running total, so what a window holds and when a cost will fit are an index lookup each.
--   limiter_demand       What one process (a client) has running and waiting for one key. Each sync replaces the row
--                        with one of a higher version. It is also the client's heartbeat.
--   limiter_pause        The end of a key's pause. The key '' pauses the whole pool.
--   limiter_observation  What a service has said remains for a key.
--   limiter_override     The limits that set_limits() gave a key or, for the key '', the pool. A sync says which ones
--                        its windows came from. If those are out of date it decides nothing, and returns the new.
--   limiter_retention    The spans that windows have had. The longest says how much history a pool keeps.
--   limiter_pool         The rest, such as where a pool's scans start. An old transaction, such as a backup's, keeps
--                        deleted rows in the indexes, and each sync would otherwise read more of them than the last.
--
-- Times are microseconds by this server's clock, plus the pool's clock_offset. A key is a hash, or '' for the calls
-- that name none. The queue '' stands for all queues, and the unit '' for the limits that name none. A cost is an
-- object with an amount for each unit. A window is [size, span] if it slides, [size, span, end] for a period, and
-- [size, span, end, true] for one that is not followed by another. A key's windows are by queue and then by unit.

-- Applies what a process had in its outbox. Returns the time of each correction, and whether to wait for the disk.
CREATE OR REPLACE FUNCTION wsqueue.limiter_deliver(
    INOUT _state wsqueue.limiter_pool, _sync jsonb, _now bigint, OUT _charged bigint[], OUT _durable boolean
) LANGUAGE plpgsql AS $$
DECLARE
    _item jsonb;
    _at bigint;
BEGIN
    _charged := '{}';
    _durable := false;
    FOR i IN 0 .. coalesce(jsonb_array_length(_sync->'pauses'), 0) - 1 LOOP
        PERFORM wsqueue.limiter_set_pause(_state, _sync->'pauses'->i->>0, (_sync->'pauses'->i->>1)::bigint);
        _durable := true;
    END LOOP;

    -- A correction has a refund for the grant of the time `at`, or a new charge, or both for a `late` start.
    FOR i IN 0 .. coalesce(jsonb_array_length(_sync->'corrections'), 0) - 1 LOOP
        _item := _sync->'corrections'->i;
        _at := (_item->>'at')::bigint;
        IF _item ? 'refund' THEN
            _state := wsqueue.limiter_refund(_state, _item->>'key', _item->>'queue', _at, _item->'refund', _now);
        END IF;
        IF _item ? 'charge' THEN
            _at := wsqueue.limiter_charge(
                _state, _item->>'key', jsonb_build_object(_item->>'queue', _item->'charge'),
                coalesce(least(_at + (_item->>'late')::bigint, _now), _now));
            _durable := _durable OR NOT _item ? 'late';
        END IF;
        _charged := _charged || _at;
    END LOOP;

    IF _sync ? 'observations' THEN
        PERFORM wsqueue.limiter_observe(_state, key, value, _now) FROM jsonb_each(_sync->'observations');
    END IF;
END
$$;

-- Each expression costs a microsecond the first time in a transaction, so the usual sync passes all that is rare with
-- one test.
--
-- The planner settings keep each lookup on its index, also while the statistics say that the tables are empty. Where
-- two indexes could serve, an ORDER BY that only one of them can give makes the choice.
CREATE OR REPLACE FUNCTION wsqueue.limiter_sync(_pool text, _sync jsonb) RETURNS jsonb
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '3s'
AS $$
DECLARE
    _received bigint := wsqueue.limiter_now();
    _state wsqueue.limiter_pool := wsqueue.limiter_lock(_pool);
    _requests jsonb := _sync->'keys';
    _saved wsqueue.limiter_pool;
    _now bigint;
    _answer jsonb;
    _decisions jsonb;
    _at_once jsonb;
    _undecided text[];
    _durable boolean;
    _result record;
    _item jsonb;
    _key text;
    _at bigint;
    _setting text;  -- assigning to it is quicker than PERFORM
BEGIN
    IF _sync ?| '{pauses, corrections, observations, overrides, valid, upkeep, common}'
        OR _state.overridden OR _state.refunds_since IS NOT NULL OR _state.version = 0
    THEN
        _saved := _state;
        _now := wsqueue.limiter_now() + _state.clock_offset;
        SELECT * INTO _result FROM wsqueue.limiter_deliver(_state, _sync, _now);
        _state := _result._state;
        _durable := _result._durable;
        _answer := jsonb_build_object('charged', _result._charged);

        -- Set aside the requests whose windows came from limits or from a period that no longer hold.
        IF _state.overridden OR _sync ? 'overrides' THEN
            SELECT jsonb_object_agg(each, stored), array_agg(each) INTO _item, _undecided
            FROM (SELECT '' UNION SELECT jsonb_object_keys(_requests)) AS asked(each), LATERAL (
                SELECT (SELECT limits FROM wsqueue.limiter_override WHERE pool = _pool AND key = each) AS stored
            ) AS override
            WHERE stored IS DISTINCT FROM _sync->'overrides'->>each;
            _requests := CASE WHEN _item ? '' THEN '{}' ELSE _requests - coalesce(_undecided, '{}') END;
            _answer := _answer || jsonb_build_object('overrides', _item);
        END IF;
        IF _now - _state.clock_offset NOT BETWEEN (_sync->'valid'->0)::bigint AND (_sync->'valid'->1)::bigint - 1
            OR _state.clock_offset <> (_sync->'valid'->2)::bigint
        THEN
            _requests := '{}';
        END IF;

        IF _sync ? 'upkeep' THEN
            SELECT * INTO _result FROM wsqueue.limiter_upkeep(_state, _sync->'upkeep', _now);
            _state := _result._state;
            _answer := _answer || _result._answer;
        END IF;
        IF _state.refunds_since < _now - 1000000 OR pg_column_size(_state.refunds) > 4000 THEN
            _state := wsqueue.limiter_apply_refunds(_state);
        END IF;
        IF _sync ? 'common' AND NOT _state.all_keys AND _requests <> '{}' THEN
            _state := wsqueue.limiter_log_all_keys(_state, _now);
        END IF;
        IF _state IS DISTINCT FROM _saved OR _state.version = 0 THEN
            _state := wsqueue.limiter_save(_state);
        END IF;
    END IF;

    IF _sync ? 'fresh' AND NOT _state.all_keys AND _requests <> '{}' THEN
        _now := wsqueue.limiter_now() + _state.clock_offset;
        _at := greatest(_now + (_sync->'lead')::bigint, _state.oldest_grant);
        _undecided := wsqueue.limiter_admit_at_once(_state, _sync->'fresh', coalesce(_undecided, '{}'), _now, _at);
        _at_once := (_sync->'fresh'->'keys') - _undecided;
        FOR i IN 0 .. jsonb_array_length(_at_once) - 1 LOOP
            _requests := _requests - (_at_once->>i);
        END LOOP;
    END IF;
    IF _requests <> '{}' THEN
        IF _sync ? 'common' THEN
            _decisions := wsqueue.limiter_admit(_state, _sync, _requests, _received + _state.clock_offset);
        ELSE
            FOR _key, _item IN SELECT * FROM jsonb_each(_requests) LOOP
                _decisions := coalesce(_decisions, '{}') || wsqueue.limiter_admit(
                    _state, _sync, jsonb_build_object(_key, _item), _received + _state.clock_offset);
            END LOOP;
        END IF;
    END IF;

    -- A charge that a crash forgot would be given twice. The rest is sent again or does no harm, and need not wait for
    -- the disk.
    IF (_at_once <> '[]' OR _durable OR _decisions @? '$.*.granted[0]') IS NOT TRUE THEN
        _setting := set_config('synchronous_commit', 'off', true);
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        _setting := set_config('synchronous_commit', 'on', true);
    END IF;
    RETURN coalesce(_answer, '{}') || jsonb_build_object(
        'received', _received + _state.clock_offset, 'now', wsqueue.limiter_now() + _state.clock_offset,
        'offset', _state.clock_offset, 'at_once', coalesce(_at_once, '[]'), 'at', _at,
        'keys', coalesce(_decisions, '{}'));
END
$$;
