-- The logs of grants: what a window holds, when a cost will fit, and how grants are charged and refunded. See sync.sql.

-- The name of a log. Line feeds can separate its parts, because names hold no control characters.
CREATE OR REPLACE FUNCTION wsqueue.limiter_log(pool text, key text, queue text DEFAULT '', unit text DEFAULT '')
RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT pool || chr(10) || key || chr(10) || queue || CASE unit WHEN '' THEN '' ELSE chr(10) || unit END
$$;

-- The latest time whose grants a window does not count. A period that has ended is followed by the next.
CREATE OR REPLACE FUNCTION wsqueue.limiter_window_start(_window jsonb, _now bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN _window->2 IS NULL THEN _now - (_window->1)::bigint
        WHEN _now < (_window->2)::bigint THEN (_window->2)::bigint - (_window->1)::bigint - 1
        ELSE (_window->2)::bigint - 1
    END
$$;

-- What has been refunded for the grants after a time, and is still in the log's totals.
CREATE OR REPLACE FUNCTION wsqueue.limiter_refunded(_log text, _after bigint, _refunds jsonb) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF NOT _refunds ? _log THEN
        RETURN 0;
    END IF;
    RETURN (SELECT coalesce(sum((refund->1)::bigint), 0) FROM jsonb_array_elements(_refunds->_log) AS refund
            WHERE (refund->0)::bigint > _after);
END
$$;

-- The cost of the grants after a time.
CREATE OR REPLACE FUNCTION wsqueue.limiter_used(_log text, _after bigint, _refunds jsonb) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT total FROM wsqueue.limiter_grant WHERE log = _log ORDER BY at DESC LIMIT 1)
        - (SELECT total - cost FROM wsqueue.limiter_grant WHERE log = _log AND at > _after ORDER BY at LIMIT 1)
        - wsqueue.limiter_refunded(_log, _after, _refunds),
        0);
END
$$;

-- The cost that fits in every window now. It is negative while more is owed.
CREATE OR REPLACE FUNCTION wsqueue.limiter_available(_log text, _windows jsonb, _now bigint, _refunds jsonb)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    _available bigint := 1e18;
BEGIN
    FOR i IN 0 .. coalesce(jsonb_array_length(_windows), 0) - 1 LOOP
        _available := least(_available, (_windows->i->0)::bigint
            - wsqueue.limiter_used(_log, wsqueue.limiter_window_start(_windows->i, _now), _refunds));
    END LOOP;
    RETURN _available;
END
$$;

-- When a cost fits, from now on. A cost larger than a window is taken to fill it as often as it can. While the log has
-- refunds outside its totals the time may be too early, but it is still in the future.
CREATE OR REPLACE FUNCTION wsqueue.limiter_available_at(
    _log text, _windows jsonb, _cost bigint, _now bigint, _refunds jsonb
) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    _at bigint := _now;
    _window jsonb;
    _size bigint;
    _span bigint;
    _start bigint;
    _refills bigint;
    _excess bigint;
    _first bigint;
BEGIN
    FOR i IN 0 .. coalesce(jsonb_array_length(_windows), 0) - 1 LOOP
        _window := _windows->i;
        _size := (_window->0)::bigint;
        _span := (_window->1)::bigint;
        _start := wsqueue.limiter_window_start(_window, _now);
        _refills := CASE WHEN _window->3 IS NULL THEN greatest(_cost - 1, 0) / _size ELSE 0 END;
        _excess := wsqueue.limiter_used(_log, _start, _refunds) + _cost - (_refills + 1) * _size;
        IF _excess <= 0 THEN
            _first := _now;
        ELSIF _window->2 IS NOT NULL THEN
            _first := _start + 1 + _span;
        ELSE
            SELECT at + _span INTO _first FROM wsqueue.limiter_grant
            WHERE log = _log AND total >= _excess + (
                SELECT total - cost FROM wsqueue.limiter_grant WHERE log = _log AND at > _start ORDER BY at LIMIT 1)
            ORDER BY total, at LIMIT 1;
        END IF;
        _at := greatest(_at, _first + least(_refills, 1000) * _span);
    END LOOP;
    RETURN _at;
END
$$;

-- Records a grant of one key, whose costs are by queue and unit, in all its logs. Returns the time that it has in each
-- of them. That follows the time of the last grant, which is also in the plain log if its plain cost was 0.
CREATE OR REPLACE FUNCTION wsqueue.limiter_charge(_state wsqueue.limiter_pool, _key text, _costs jsonb, _at bigint)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _keys text[] := CASE WHEN _state.all_keys THEN ARRAY[_key, '*'] ELSE ARRAY[_key] END;
    _each text;
BEGIN
    FOREACH _each IN ARRAY _keys LOOP
        _at := greatest(_at, _state.oldest_grant, (
            SELECT at + 1 FROM wsqueue.limiter_grant WHERE log = wsqueue.limiter_log(_state.pool, _each)
            ORDER BY at DESC LIMIT 1));
    END LOOP;
    INSERT INTO wsqueue.limiter_grant
    SELECT _at, cost, cost + coalesce(
               (SELECT total FROM wsqueue.limiter_grant AS last WHERE last.log = new.log ORDER BY at DESC LIMIT 1), 0),
           _state.pool, log
    FROM (
        SELECT wsqueue.limiter_log(_state.pool, owner, part, unit) AS log, sum(amount::bigint)::bigint AS cost
        FROM unnest(_keys) AS owner, jsonb_each(_costs) AS queues(queue, cost), unnest(ARRAY['', queue]) AS part,
             jsonb_each(cost) AS units(unit, amount)
        GROUP BY 1
    ) AS new;
    RETURN _at;
END
$$;

-- Lowers the cost of a grant. That changes the totals of all later ones, so it is only noted in the pool's row, and
-- limiter_apply_refunds() later does many at once. A grant that is not there, because it has expired or a failover
-- has lost it, gets nothing back.
CREATE OR REPLACE FUNCTION wsqueue.limiter_refund(
    INOUT _state wsqueue.limiter_pool, _key text, _queue text, _at bigint, _cost jsonb, _now bigint
) LANGUAGE plpgsql AS $$
DECLARE
    _part text;
    _unit text;
    _amount bigint;
    _owner text;
    _log text;
    _row record;
BEGIN
    FOR _part, _unit, _amount IN SELECT * FROM unnest(ARRAY['', _queue]), jsonb_each_text(_cost) LOOP
        FOREACH _owner IN ARRAY CASE WHEN _state.all_keys THEN ARRAY[_key, '*'] ELSE ARRAY[_key] END LOOP
            _log := wsqueue.limiter_log(_state.pool, _owner, _part, _unit);
            -- In the log of all keys, limiter_log_all_keys() may have merged the grant into a later one.
            SELECT at, cost INTO _row FROM wsqueue.limiter_grant WHERE log = _log AND at >= _at ORDER BY at LIMIT 1;
            EXIT WHEN NOT FOUND OR (_owner = _key AND _row.at <> _at);
            _amount := least(_amount, _row.cost - wsqueue.limiter_refunded(_log, _row.at - 1, _state.refunds)
                                                + wsqueue.limiter_refunded(_log, _row.at, _state.refunds));
            EXIT WHEN _amount <= 0;
            _state.refunds := _state.refunds || jsonb_build_object(
                _log, coalesce(_state.refunds->_log, '[]') || jsonb_build_array(jsonb_build_array(_row.at, _amount)));
            _state.refunds_since := coalesce(_state.refunds_since, _now);
        END LOOP;
    END LOOP;
END
$$;

-- Moves the pool's refunds into the totals. One that lies behind very many later grants is dropped, which wastes room
-- but keeps the pool from standing still.
CREATE OR REPLACE FUNCTION wsqueue.limiter_apply_refunds(INOUT _state wsqueue.limiter_pool) LANGUAGE plpgsql AS $$
DECLARE
    _most_rows CONSTANT integer := 10000;
    _log text;
    _refunds jsonb;
    _rows tid[];
    _own bigint[];
    _so_far bigint[];
BEGIN
    FOR _log, _refunds IN SELECT * FROM jsonb_each(_state.refunds) LOOP
        SELECT array_agg(id), array_agg(own), array_agg(so_far) INTO _rows, _own, _so_far
        FROM (
            SELECT id, coalesce(amount, 0) AS own, sum(amount) OVER (ORDER BY at) AS so_far
            FROM (
                SELECT ctid AS id, at FROM wsqueue.limiter_grant
                WHERE log = _log AND at >= (SELECT min((each->0)::bigint) FROM jsonb_array_elements(_refunds) AS each)
                ORDER BY at DESC LIMIT _most_rows
            ) AS later
            LEFT JOIN (
                SELECT (each->0)::bigint AS at, sum((each->1)::bigint) AS amount
                FROM jsonb_array_elements(_refunds) AS each GROUP BY 1
            ) AS refund USING (at)
        ) AS changes
        WHERE so_far > 0;
        FOR i IN 1 .. coalesce(cardinality(_rows), 0) LOOP
            UPDATE wsqueue.limiter_grant SET cost = cost - _own[i], total = total - _so_far[i] WHERE ctid = _rows[i];
        END LOOP;
    END LOOP;
    _state.refunds := '{}';
    _state.refunds_since := NULL;
END
$$;

-- Starts the logs of all keys together, from the keys' own. Grants of nearly the same age share a row with the time of
-- the latest, which keeps this quick, as does the bound on the rows that it reads.
CREATE OR REPLACE FUNCTION wsqueue.limiter_log_all_keys(INOUT _state wsqueue.limiter_pool, _now bigint)
LANGUAGE plpgsql AS $$
BEGIN
    _state := wsqueue.limiter_apply_refunds(_state);
    INSERT INTO wsqueue.limiter_grant
    SELECT at, cost, sum(cost) OVER (PARTITION BY log ORDER BY at), _state.pool, log
    FROM (
        SELECT wsqueue.limiter_log(_state.pool, '*', split_part(log, chr(10), 3), split_part(log, chr(10), 4)) AS log,
               max(at) AS at, sum(cost) AS cost
        FROM (
            SELECT log, at, cost FROM wsqueue.limiter_grant WHERE pool = _state.pool AND at >= _state.oldest_grant
            ORDER BY at DESC LIMIT 300000
        ) AS latest
        GROUP BY 1, floor(200 * ln(greatest(_now - at, 0) + 1.0::float8))
    ) AS merged;
    _state.all_keys := true;
END
$$;
