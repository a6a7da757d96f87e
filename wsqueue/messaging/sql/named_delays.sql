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

CREATE OR REPLACE FUNCTION wsqueue.cancel(queue text, name text) RETURNS boolean
LANGUAGE sql AS $$
    SELECT wsqueue.move_name(queue, name, NULL, NULL)
$$;
