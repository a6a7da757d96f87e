-- Schedules. messaging/scheduler.py explains how each tick is published once.

-- The database's time, with the row of each of these schedules, or nulls where it has none.
CREATE OR REPLACE FUNCTION wsqueue.read_schedules(names text[]) RETURNS TABLE (
    moment timestamptz, name text, recurrence text, queue text,
    declared_at timestamptz, last_tick timestamptz, next_tick timestamptz
) LANGUAGE sql STABLE AS $$
    SELECT statement_timestamp(), wanted.name, s.recurrence, s.queue, s.declared_at, s.last_tick, s.next_tick
    FROM unnest(names) wanted (name) LEFT JOIN wsqueue.schedule s ON s.name = wanted.name COLLATE "C"
$$;

CREATE OR REPLACE FUNCTION wsqueue.declare_schedule(
    name text, recurrence text, queue text, declared_at timestamptz, next_tick timestamptz
) RETURNS void LANGUAGE sql AS $$
    INSERT INTO wsqueue.schedule (name, recurrence, queue, declared_at, next_tick)
    SELECT $1, $2, $3, $4, $5 ON CONFLICT DO NOTHING
$$;

-- Moves a schedule on, and keeps it locked for the transaction that publishes its ticks. Returns false, without waiting,
-- if another scheduler is doing so or has done so since the caller read the row.
CREATE OR REPLACE FUNCTION wsqueue.advance_schedule(
    of_schedule text, seen_declared_at timestamptz, seen_last_tick timestamptz, seen_next_tick timestamptz,
    new_recurrence text, new_queue text, new_last_tick timestamptz, new_next_tick timestamptz
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM wsqueue.schedule
    WHERE name = of_schedule AND declared_at = seen_declared_at
      AND last_tick IS NOT DISTINCT FROM seen_last_tick AND next_tick = seen_next_tick
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE wsqueue.schedule
    SET recurrence = new_recurrence, queue = new_queue, last_tick = new_last_tick, next_tick = new_next_tick
    WHERE name = of_schedule;
    RETURN true;
END
$$;
