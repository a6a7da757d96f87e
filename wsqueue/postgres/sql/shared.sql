-- Whether the holder of a lease has lost it. A live process holds the advisory lock `presence`, so a free lock gives
-- a killed one away after two seconds of silence. A frozen one keeps the lock, and gets the whole lease. Behind a
-- pooler there is no lock to tell the two apart, and a third of the lease has to do for both. The time in
-- which the server was down is nobody's silence.
CREATE OR REPLACE FUNCTION wsqueue.lapsed(beat timestamptz, lease float8, presence bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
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

-- The channel is the schema's name. Listeners sort notifications by topic.
CREATE OR REPLACE FUNCTION wsqueue.notify(topic text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify((parse_ident('wsqueue.notify'))[1], topic);
END
$$;
