-- Delayed messages with a name. The name's row says which message has it, and those who use one name take turns at that row.
-- Nothing here takes the queue's lock: a claim passes over a delayed message whose row is locked.

-- Gives the name to the message `new_id`, or with null to none. Returns whether it has deleted a message that had the name
-- and was not due yet.
CREATE OR REPLACE FUNCTION wsqueue.move_name(of_queue text, of_name text, new_id bigint, new_due timestamptz) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    old_id bigint;
BEGIN
    INSERT INTO wsqueue.named_delay AS n VALUES (of_queue, of_name, new_id, NULL, coalesce(new_due, clock_timestamp()))
    ON CONFLICT (queue, name) DO UPDATE SET id = excluded.id, replaced = n.id, due = excluded.due
    RETURNING replaced INTO old_id;
    DELETE FROM wsqueue.message WHERE id = old_id AND queue = of_queue AND (state = 'delayed' AND due > clock_timestamp()) IS TRUE;
    RETURN FOUND;
END
$$;

-- What wsqueue.store is for one message with a name. A duplicate replaces nothing.
CREATE OR REPLACE FUNCTION wsqueue.store_named(
    into_queue text, batches wsqueue.batch[], dedupe_window float8, notify boolean, brief boolean, due_at timestamptz,
    name text, OUT stored bigint, OUT last_id bigint
) LANGUAGE plpgsql AS $$
BEGIN
    IF length(name) NOT BETWEEN 1 AND 512 THEN
        RAISE 'cannot publish: name must have 1 to 512 characters' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    SELECT * INTO stored, last_id FROM wsqueue.store(into_queue, batches, dedupe_window, notify, brief, due_at);
    IF stored > 0 AND name IS NOT NULL THEN
        PERFORM wsqueue.move_name(into_queue, name, last_id, due_at);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.cancel(queue text, name text) RETURNS boolean
LANGUAGE sql AS $$
    SELECT wsqueue.move_name(queue, name, NULL, NULL)
$$;
