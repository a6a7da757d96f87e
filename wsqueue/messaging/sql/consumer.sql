-- Consumers: registering, renewing the lease, and evicting the dead.

-- `registered` is false if another consumer disagrees about `ordered`. `peers_lapsed` says that one looks dead.
-- It is safe to repeat.
CREATE OR REPLACE FUNCTION wsqueue.register_consumer(
    me bigint, of_queue text, name text, concurrency integer, ordered boolean, skip_dead boolean,
    max_crashes integer, lease float8, presence bigint, OUT registered boolean, OUT peers_lapsed boolean
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    known wsqueue.queue := wsqueue.open_queue(of_queue, afresh => true);
BEGIN
    IF known.name IS NULL THEN
        INSERT INTO wsqueue.queue VALUES (of_queue) RETURNING * INTO known;
    END IF;
    SELECT bool_or(c.ordered <> ordered) IS NOT TRUE, bool_or(wsqueue.lapsed(c.beat, c.lease, c.presence)) IS TRUE
    INTO registered, peers_lapsed FROM wsqueue.consumer c WHERE c.queue = of_queue AND c.generation >= known.generation;
    IF NOT registered THEN
        RETURN;
    END IF;
    IF known.ordered <> ordered THEN
        UPDATE wsqueue.queue q SET ordered = ordered WHERE q.name = of_queue;
        PERFORM wsqueue.make_ready(of_queue, ARRAY(  -- an ordered queue has nothing parked
            SELECT id FROM wsqueue.message WHERE queue = of_queue AND state = 'parked' AND due IS NOT NULL
        ));
    END IF;
    IF skip_dead AND wsqueue.any_parked(of_queue) THEN
        PERFORM wsqueue.unpark(of_queue, ARRAY(
            SELECT key FROM wsqueue.message WHERE queue = of_queue AND state = 'dead' AND due IS NOT NULL
        ));
    END IF;
    INSERT INTO wsqueue.consumer (
        id, queue, generation, name, concurrency, ordered, skip_dead, max_crashes, lease, presence
    ) VALUES (me, of_queue, known.generation, name, concurrency, ordered, skip_dead, max_crashes, lease, presence)
    ON CONFLICT DO NOTHING;
END
$$;

-- `renewed` is false if the lease is lost. `beats` are those of the queue's other consumers, for the FailureDetector.
-- `longest_age` and `longest_id` are of the call of the handler that has run for longest, if one is running.
CREATE OR REPLACE FUNCTION wsqueue.renew_consumer(
    me bigint, of_queue text, new_presence bigint, longest_age float8 DEFAULT NULL, longest_id bigint DEFAULT NULL,
    OUT renewed boolean, OUT beats json
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    UPDATE wsqueue.consumer
    SET beat = clock_timestamp(), presence = new_presence, churn = churn + 2, call_age = longest_age, call_id = longest_id
    WHERE queue = of_queue AND generation >= (SELECT generation FROM wsqueue.queue WHERE name = of_queue) AND id = me;
    renewed := FOUND;
    beats := (SELECT json_object_agg(id, beat) FROM wsqueue.consumers(of_queue) WHERE id <> me);
END
$$;

-- The rows that living consumers have. Those of a consumer that looks dead are shown as ready, before it is evicted too.
CREATE OR REPLACE FUNCTION wsqueue.running_ids(of_queue text) RETURNS bigint[]
LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT unnest(ids) FROM wsqueue.consumers(of_queue) WHERE NOT wsqueue.lapsed(beat, lease, presence))
$$;

-- See consumer/quarantine.py.
CREATE OR REPLACE FUNCTION wsqueue.set_isolated(me bigint, message_id bigint) RETURNS void
LANGUAGE sql AS $$
    UPDATE wsqueue.consumer SET isolated = CASE WHEN message_id = ANY (ids) THEN message_id END WHERE id = me
$$;

-- Deletes the row of a consumer that has no messages. This and the next two need the queue's lock.
CREATE OR REPLACE FUNCTION wsqueue.deregister(c wsqueue.consumer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM wsqueue.consumer WHERE queue = c.queue AND generation >= c.generation AND id = c.id;
    UPDATE wsqueue.queue
    SET handled = handled + c.handled, churn = churn + c.churn + 8, last_tenant = coalesce(c.last_tenant, last_tenant)
    WHERE name = c.queue;
    PERFORM wsqueue.notify('queue:' || c.queue);
END
$$;

-- Takes back a consumer's messages. If it `crashed`, any of them may be the cause, and the crash count of each goes up.
-- Only one that ran in isolation can become a dead letter.
CREATE OR REPLACE FUNCTION wsqueue.evict(c wsqueue.consumer, crashed boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    keys_in_entries text[] := wsqueue.keys_in_entries(c.queue, c.ids);
BEGIN
    PERFORM wsqueue.end_transactions(c.id, c.id + 1048575);
    c := wsqueue.settle(c, (SELECT json_agg(json_build_object('entry', id)) FROM unnest(c.ids) id WHERE id < 0), NULL);
    -- This update also keeps a handler that still runs from committing: see wsqueue.ack_in_transaction.
    UPDATE wsqueue.message SET crashes = crashes + crashed::integer WHERE id = ANY (c.ids) AND queue = c.queue;
    UPDATE wsqueue.message SET state = 'dead', due = clock_timestamp(), error = format(
        'Crashed: its consumer died or froze %s times while it had this message, the last time with nothing else running',
        crashes
    ) WHERE id = c.isolated AND queue = c.queue AND id = ANY (c.ids) AND crashed AND crashes >= greatest(2, c.max_crashes);
    IF FOUND THEN
        PERFORM wsqueue.regroup(c.queue, c.isolated);
    END IF;
    c.handled := c.handled + wsqueue.release(c.queue, c.ids, array_remove(c.keys, NULL) || keys_in_entries);
    PERFORM wsqueue.deregister(c);
END
$$;

-- `suspects` comes from the caller's FailureDetector.
CREATE OR REPLACE FUNCTION wsqueue.evict_dead(of_queue text, suspects jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    c wsqueue.consumer;
BEGIN
    FOR c IN
        SELECT * FROM wsqueue.consumer
        WHERE queue = of_queue AND generation >= (SELECT generation FROM wsqueue.queue WHERE name = of_queue)
          AND wsqueue.is_dead(suspects, id::text, beat, lease, presence)
        FOR UPDATE
    LOOP
        PERFORM wsqueue.evict(c, crashed => NOT c.stopping);
    END LOOP;
END
$$;

-- For a caller that has no heartbeat to watch with: evicts the dead, and returns the beats of those that look dead.
CREATE OR REPLACE FUNCTION wsqueue.watch_lapsed(of_queue text, me bigint, suspects jsonb) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.open_queue(of_queue);
    PERFORM wsqueue.evict_dead(of_queue, suspects);
    RETURN json_object_agg(id, beat) FROM wsqueue.consumers(of_queue)
    WHERE id <> me AND wsqueue.lapsed(beat, lease, presence);
END
$$;

-- A consumer that was evicted while it was only cut off from the database has not crashed on these messages.
CREATE OR REPLACE FUNCTION wsqueue.clear_blame(of_queue text, ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    blamed bigint[];
BEGIN
    ids := wsqueue.select_idle(of_queue, ids, enum_range(NULL::wsqueue.state));
    WITH cleared AS (
        UPDATE wsqueue.message SET crashes = crashes - 1
        WHERE id = ANY (ids) AND queue = of_queue AND crashes > 0 RETURNING id, state
    )
    SELECT array_agg(id) INTO blamed FROM cleared WHERE state = 'dead';  -- any other failure resets the count
    UPDATE wsqueue.message SET error = NULL WHERE id = ANY (blamed) AND queue = of_queue;
    PERFORM wsqueue.restore(of_queue, blamed);
END
$$;
