-- When the holder of a lease counts as dead. postgres/heartbeat.py explains who may say so.

-- Whether this many seconds without a renewal end a lease. A living process holds the advisory lock `presence`, so a
-- free lock shows that it was killed, and two seconds are enough. A frozen process keeps the lock, and gets the whole
-- lease. Behind a pooler there is no lock to tell the two apart, and both get a third of the lease.
CREATE OR REPLACE FUNCTION wsqueue.silent_too_long(silence float8, lease float8, presence bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE
        WHEN silence > lease THEN true
        WHEN silence <= 2 THEN false
        WHEN presence IS NULL THEN silence > lease / 3
        ELSE pg_try_advisory_xact_lock(presence)
    END;
END
$$;

-- Whether a holder looks dead by the server's clock, which may have been set back. This is good enough for a display,
-- but not for taking a lease away.
CREATE OR REPLACE FUNCTION wsqueue.lapsed(beat timestamptz, lease float8, presence bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    verdict boolean;
BEGIN
    verdict := wsqueue.silent_too_long(least(
        abs(extract(epoch FROM clock_timestamp() - beat)),
        abs(extract(epoch FROM clock_timestamp() - pg_postmaster_start_time()))
    ), lease, presence);
    -- Rolling this block back frees `presence` at once. While we had it, others would take its holder for alive.
    RAISE SQLSTATE 'WQL01';
EXCEPTION WHEN SQLSTATE 'WQL01' THEN
    RETURN verdict;
END
$$;

-- Whether a holder's lease may be taken away. `suspects` comes from the caller's FailureDetector, and maps holders to
-- [beat, seconds for which the caller has watched it stand still]. Once that is 15 s the server's clock is believed too,
-- or a lease that is longer than any observer's life would never end.
CREATE OR REPLACE FUNCTION wsqueue.is_dead(
    suspects jsonb, holder text, beat timestamptz, lease float8, presence bigint
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    silence float8 := (suspects->holder->>1)::float8;
BEGIN
    IF ((suspects->holder->>0)::timestamptz = beat) IS NOT TRUE THEN
        RETURN false;
    END IF;
    RETURN wsqueue.silent_too_long(silence, lease, presence) OR (silence >= 15 AND wsqueue.lapsed(beat, lease, presence));
END
$$;
