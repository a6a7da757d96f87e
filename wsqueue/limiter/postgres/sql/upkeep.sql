-- What a process does for its pool twice a second: forgetting old grants, and evicting the dead. See sync.sql.

-- Deletes a batch of the grants that the pool need not keep, and says whether more are left.
CREATE OR REPLACE FUNCTION wsqueue.limiter_prune(INOUT _state wsqueue.limiter_pool, OUT _more boolean)
LANGUAGE plpgsql AS $$
DECLARE
    _batch CONSTANT integer := 2000;
    _now bigint := wsqueue.limiter_now() + _state.clock_offset;
    _horizon bigint := _now - (SELECT max(span) FROM wsqueue.limiter_retention WHERE pool = _state.pool);
BEGIN
    WITH gone AS (
        DELETE FROM wsqueue.limiter_grant WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM wsqueue.limiter_grant
            WHERE pool = _state.pool AND at BETWEEN _state.oldest_grant AND _horizon ORDER BY at LIMIT _batch))
        RETURNING at)
    SELECT count(*) = _batch, coalesce(max(at), _state.oldest_grant) INTO _more, _state.oldest_grant FROM gone;
    IF NOT _more THEN
        DELETE FROM wsqueue.limiter_retention WHERE pool = _state.pool AND until < _now;
    END IF;
END
$$;

-- Does the same for the pools that nobody uses now, and deletes every pool's ended pauses and observations.
CREATE OR REPLACE FUNCTION wsqueue.limiter_prune_others(_own text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _batch CONSTANT integer := 2000;
    _now bigint := wsqueue.limiter_now();  -- no pool's time is earlier
    _pool text;
    _state wsqueue.limiter_pool;
    _pruned record;
    _more boolean := false;
BEGIN
    FOR _pool IN
        SELECT name FROM (SELECT DISTINCT pool AS name FROM wsqueue.limiter_retention WHERE pool <> _own) AS other
        WHERE (SELECT seen - clock_offset FROM wsqueue.limiter_pool WHERE pool = name ORDER BY version DESC LIMIT 1)
            < _now - 60000000
    LOOP
        CONTINUE WHEN NOT pg_try_advisory_xact_lock(hashtextextended('wsqueue.limiter ' || _pool, 0));
        _state := wsqueue.limiter_lock(_pool);
        SELECT * INTO _pruned FROM wsqueue.limiter_prune(_state);
        _more := _more OR _pruned._more;
        IF NOT _state.overridden AND NOT EXISTS (SELECT FROM wsqueue.limiter_retention WHERE pool = _pool)
            AND NOT EXISTS (SELECT FROM wsqueue.limiter_pause WHERE pool = _pool)
        THEN
            DELETE FROM wsqueue.limiter_pool WHERE pool = _pool;
        ELSIF (_pruned._state).oldest_grant <> _state.oldest_grant THEN
            _state := wsqueue.limiter_save(_pruned._state);
        END IF;
    END LOOP;

    DELETE FROM wsqueue.limiter_pause WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM wsqueue.limiter_pause WHERE until <= _now ORDER BY until LIMIT _batch FOR UPDATE SKIP LOCKED));
    DELETE FROM wsqueue.limiter_observation WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM wsqueue.limiter_observation WHERE until <= _now ORDER BY until LIMIT _batch
        FOR UPDATE SKIP LOCKED));
    RETURN _more;
END
$$;

-- Takes their places in line and their slots from the demands that the caller has watched stay silent for too long.
-- Returns the beats of those that look silent now, by version, for its FailureDetector; null if there are none.
CREATE OR REPLACE FUNCTION wsqueue.limiter_evict(INOUT _state wsqueue.limiter_pool, _suspects jsonb, OUT _silent jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    _place_lease CONSTANT float8 := 0.25;  -- seconds of watched silence, which begins a second after the last beat
    _slot_lease CONSTANT float8 := 15;
    _demands tid[];
BEGIN
    -- A beat in the future looks silent too: the clock has been set back since.
    SELECT array_agg(ctid) FILTER (WHERE abs(extract(epoch FROM clock_timestamp() - beat)) > 1),
           coalesce(min(version), nextval('wsqueue.limiter_version'))
    INTO _demands, _state.oldest_demand
    FROM (
        SELECT ctid, * FROM wsqueue.limiter_demand WHERE pool = _state.pool AND version >= _state.oldest_demand
        ORDER BY version
    ) AS demand;
    IF _demands IS NULL THEN
        RETURN;
    END IF;

    DELETE FROM wsqueue.limiter_demand WHERE ctid = ANY(_demands) AND wsqueue.is_dead(
        _suspects, version::text, beat, CASE WHEN running > 0 THEN _slot_lease ELSE _place_lease END, presence);
    SELECT jsonb_object_agg(version, beat) INTO _silent FROM wsqueue.limiter_demand WHERE ctid = ANY(_demands);
    UPDATE wsqueue.limiter_demand SET waiters = '[]' WHERE ctid = ANY(_demands) AND waiters <> '[]'
        AND wsqueue.is_dead(_suspects, version::text, beat, _place_lease, presence);
END
$$;

-- All of the above, and noting which limits the process has and how much history they need.
CREATE OR REPLACE FUNCTION wsqueue.limiter_upkeep(
    INOUT _state wsqueue.limiter_pool, _upkeep jsonb, _now bigint, OUT _answer jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    _history bigint := (_upkeep->'history')::bigint;
    _result record;
    _more boolean;
BEGIN
    _state.declared := _upkeep->>'declared';
    _state.seen := _now;
    -- For a week, because a process with a longer limit than the others may run only now and then.
    PERFORM wsqueue.limiter_retain(_state.pool, _history, _now + _history + 7 * 86400000000, 86400000000);
    SELECT * INTO _result FROM wsqueue.limiter_prune(_state);
    _more := wsqueue.limiter_prune_others(_state.pool) OR _result._more;
    SELECT * INTO _result FROM wsqueue.limiter_evict(_result._state, _upkeep->'suspects');
    _state := _result._state;
    _answer := jsonb_build_object('more_to_prune', _more, 'silent', _result._silent);
END
$$;
