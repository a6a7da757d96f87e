-- One step of an upgrade. It does nothing if it has been done, and fails if an earlier step is missing.
DO $step$
DECLARE
    lock_timeout_before text := current_setting('lock_timeout');
    check_bodies_before text := current_setting('check_function_bodies');
    applied integer[];
    milliseconds integer;
BEGIN
    -- This wait is bounded too: an index that is built concurrently waits for this transaction to end.
    BEGIN
        SET LOCAL lock_timeout = '{turn_timeout}s';
        PERFORM pg_advisory_xact_lock({lock});
    EXCEPTION WHEN lock_not_available THEN
        RAISE 'another session is upgrading the schema' USING ERRCODE = '{upgrading}';
    END;
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN
        CREATE SCHEMA "{schema}";
    END IF;
    IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = '{schema}' AND tablename = 'migration') THEN
        CREATE TABLE wsqueue.migration (
            version integer PRIMARY KEY,
            applied_at timestamptz NOT NULL DEFAULT now()
        );
    END IF;
    applied := ARRAY(SELECT n FROM wsqueue.migration m (n));  -- by position, because migration 8 renames the column
    IF NOT applied @> ARRAY{earlier}::integer[] THEN
        RAISE 'an earlier migration has failed, so this step was not tried';
    END IF;

    -- Other statements queue behind a request for a table lock. So each attempt is short, and is followed by as long a
    -- pause. Only the last one outlasts deadlock_timeout, after which autovacuum gives way.
    SET LOCAL check_function_bodies = off;
    FOREACH milliseconds IN ARRAY ARRAY[100, 200, 400, 1200] LOOP
        BEGIN
            PERFORM set_config('lock_timeout', milliseconds::text, true);
            IF NOT ({done}) THEN
{body}
            END IF;
            PERFORM set_config('lock_timeout', lock_timeout_before, true),
                    set_config('check_function_bodies', check_bodies_before, true);
            RETURN;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(milliseconds / 1000.0);
        END;
    END LOOP;
    RAISE 'an open transaction holds a lock that the upgrade needs' USING ERRCODE = '{blocked}';
END
$step$;
