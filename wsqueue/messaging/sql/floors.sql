-- Floors: where a claim starts to read.
--
-- An index keeps the entries of deleted rows for as long as any old transaction, such as a backup's, might see them. It
-- also has those of rows that are not committed yet. A claim must not read through either again and again, so the
-- queue's row records where the live rows begin:
--
--   floor               no unclaimed ready row has an earlier place
--   priorities, floors  the same for each priority in use, for up to 32 of them
--   returned            the ids of a few rows that have come back under those, such as retries, in order of place
--   due_floors          by state: no row that is set aside has an earlier `due`
--   generation          the rows of the queue's consumers, which change with every claim, have at least this
--
-- The first three cover only the rows without a tenant. The floors are raised now and then, and lowered when too many
-- messages come back under them.
--
-- A raise passes over what open transactions have published. It remembers those in `open_publishers`, each with the
-- earliest place and time that its messages can have, and the floors drop to that once it has ended. `drawn` and
-- `raised_at` are the sequence's value and the time at the latest raise. `churn` counts the work since then.

-- The queue's ready rows without a tenant from a priority on, by priority and then place. It is inlined into its callers,
-- and reads only as far as they do.
CREATE OR REPLACE FUNCTION wsqueue.ready(q wsqueue.queue, from_priority bigint DEFAULT -2147483648)
RETURNS SETOF wsqueue.message LANGUAGE sql STABLE AS $$
    SELECT m.* FROM ROWS FROM (
        unnest(array_prepend(-2147483649, q.priorities::bigint[])), unnest(array_prepend(0, q.floors)),
        unnest(array_append(q.priorities::bigint[], 2147483648))
    ) stretch (low, floor, high), LATERAL (
        SELECT back.* FROM unnest(q.returned) given,
            LATERAL (SELECT * FROM wsqueue.message WHERE id = given AND queue = q.name OFFSET 0) back
        WHERE q.returned <> '{}' AND stretch.low >= from_priority
          AND back.state = 'ready' AND back.tenant IS NULL AND back.priority = stretch.low AND back.seq < stretch.floor
        UNION ALL (
            SELECT * FROM wsqueue.message
            WHERE queue = q.name AND state = 'ready' AND num_nonnulls(tenant) = 0 AND priority < stretch.high
              AND (priority, seq) >= (greatest(stretch.low, from_priority), (stretch.low >= from_priority)::integer * stretch.floor)
            ORDER BY priority, seq
        ) OFFSET 0
    ) m
    WHERE stretch.high > from_priority
$$;

-- Up to `most` of the priorities that have ready rows, each with the place of its first.
CREATE OR REPLACE FUNCTION wsqueue.ready_priorities(q wsqueue.queue, most integer)
RETURNS TABLE (priority integer, first_seq bigint) LANGUAGE plpgsql STABLE AS $$
BEGIN
    FOR n IN 1..most LOOP
        SELECT m.priority, m.seq INTO priority, first_seq
        FROM wsqueue.ready(q, coalesce(ready_priorities.priority + 1::bigint, -2147483648)) m LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.due_floor(q wsqueue.queue, of_state wsqueue.state) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT coalesce((q.due_floors->>of_state::text)::timestamptz, '-infinity')
$$;

-- The earliest `due` among the queue's rows in a state other than ready, or null if none has one up to `until`.
CREATE OR REPLACE FUNCTION wsqueue.first_due(q wsqueue.queue, of_state wsqueue.state, until timestamptz DEFAULT 'infinity')
RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN due FROM wsqueue.message
    WHERE queue = q.name AND state = of_state AND due BETWEEN wsqueue.due_floor(q, of_state) AND until
    ORDER BY due LIMIT 1;
END
$$;

-- The rows of the queue's consumers. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.consumers(of_queue text) RETURNS SETOF wsqueue.consumer
LANGUAGE sql STABLE AS $$
    SELECT * FROM wsqueue.consumer WHERE queue = of_queue AND generation >= (
        SELECT generation FROM wsqueue.queue WHERE name = of_queue
    )
$$;

CREATE OR REPLACE FUNCTION wsqueue.floors_down_to(floors bigint[], lowest bigint) RETURNS bigint[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(SELECT least(floor, lowest) FROM unnest(floors) floor)
$$;

-- For a ready row that comes back to this place. The next claim raises the floors again.
CREATE OR REPLACE FUNCTION wsqueue.lower_floors(of_queue text, lowest bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE wsqueue.queue SET floor = least(floor, lowest), floors = wsqueue.floors_down_to(floors, lowest), churn = 1000000
    WHERE name = of_queue AND (floor > lowest OR lowest < ANY (floors));
END
$$;

-- Those of these rows that are ready, in order of place, and the first of their places.
CREATE OR REPLACE FUNCTION wsqueue.ready_among(of_queue text, row_ids bigint[], OUT ids bigint[], OUT lowest bigint)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT coalesce(array_agg(id ORDER BY seq), '{}'), min(seq) INTO ids, lowest
    FROM wsqueue.message WHERE id = ANY (row_ids) AND queue = of_queue AND (state = 'ready') IS TRUE;
END
$$;

-- For rows that have become ready again. A few are listed, so that no scan has to read all that has come and gone since.
CREATE OR REPLACE FUNCTION wsqueue.come_back(of_queue text, row_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    back record := wsqueue.ready_among(of_queue, row_ids || (SELECT returned FROM wsqueue.queue WHERE name = of_queue));
BEGIN
    IF cardinality(back.ids) > 64 THEN
        PERFORM wsqueue.lower_floors(of_queue, back.lowest), wsqueue.drop_shortlists(of_queue);
        back.ids := '{}';
    END IF;
    UPDATE wsqueue.queue SET returned = back.ids, floor = least(floor, back.lowest) WHERE name = of_queue;
END
$$;

-- The transactions in `open_publishers` that have ended.
CREATE OR REPLACE FUNCTION wsqueue.ended_publishers(q wsqueue.queue) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT xid FROM jsonb_object_keys(q.open_publishers) xid
        WHERE pg_visible_in_snapshot(xid::xid8, pg_current_snapshot())
    );
END
$$;

-- No open transaction has published a message with an earlier place than this.
CREATE OR REPLACE FUNCTION wsqueue.committed_below(q wsqueue.queue) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT least(q.drawn + 1, min((value->>0)::bigint)) FROM jsonb_each(q.open_publishers)
$$;

-- Locks the queue, and returns its row with floors that can be trusted. `afresh` is for a new consumer, before whose
-- start the database may have been restored from a dump, which makes transaction ids meaningless.
CREATE OR REPLACE FUNCTION wsqueue.open_queue(of_queue text, afresh boolean DEFAULT false) RETURNS wsqueue.queue
LANGUAGE plpgsql AS $$
DECLARE
    q wsqueue.queue;
    ended text[];
    lowest bigint;
    earliest timestamptz;
BEGIN
    PERFORM wsqueue.lock_queue(of_queue);
    SELECT * INTO q FROM wsqueue.queue WHERE name = of_queue;
    IF q.open_publishers <> '{}' THEN
        ended := CASE WHEN afresh THEN ARRAY(SELECT jsonb_object_keys(q.open_publishers)) ELSE wsqueue.ended_publishers(q) END;
        SELECT min((q.open_publishers->xid->>0)::bigint), min((q.open_publishers->xid->>1)::timestamptz)
        INTO lowest, earliest FROM unnest(ended) xid;
    END IF;
    IF lowest IS NOT NULL THEN
        UPDATE wsqueue.queue
        -- `afresh` forgets publishers that are still open, and the next raise must give them the same earliest place.
        SET drawn = CASE WHEN afresh THEN least(drawn, lowest - 1) ELSE drawn END,
            churn = CASE WHEN lowest + 1024 < drawn THEN 1000000 ELSE churn END,
            open_publishers = open_publishers - ended, floor = least(floor, lowest),
            floors = wsqueue.floors_down_to(floors, lowest), due_floors = (
                SELECT coalesce(jsonb_object_agg(key, least(value::timestamptz, earliest)), '{}')
                FROM jsonb_each_text(due_floors)
            )
        WHERE name = of_queue RETURNING * INTO q;
    END IF;
    -- If the clock was set back, new rows can be due before the floors.
    IF q.due_floors <> '{}' AND (afresh OR q.raised_at > clock_timestamp()) THEN
        UPDATE wsqueue.queue SET due_floors = '{}', raised_at = '-infinity' WHERE name = of_queue RETURNING * INTO q;
    END IF;
    RETURN q;
END
$$;

-- Gives these priorities floors of their own from the next raise on, while there is room.
CREATE OR REPLACE FUNCTION wsqueue.track_priorities(q wsqueue.queue, used integer[]) RETURNS wsqueue.queue
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT used <@ q.priorities AND cardinality(q.priorities) < 32 THEN
        UPDATE wsqueue.queue SET (priorities, floors) = (
            SELECT array_agg(p ORDER BY p), array_agg(coalesce(q.floors[array_position(q.priorities, p)], q.floor) ORDER BY p)
            FROM (SELECT DISTINCT unnest(q.priorities || used[:32 - cardinality(q.priorities)])) known (p)
        ) WHERE name = q.name RETURNING * INTO q;
    END IF;
    RETURN q;
END
$$;

-- The open transactions that have published. Whoever has drawn a number from the sequence holds a lock on it until
-- their transaction ends. A transaction changes its name as it is prepared, so all prepared ones are included.
CREATE OR REPLACE FUNCTION wsqueue.find_publishers() RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    own bigint := pg_current_xact_id()::text::bigint;  -- age() counts from this one
BEGIN
    RETURN ARRAY(
        WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE pid IS DISTINCT FROM pg_backend_pid())
        SELECT own - max(age(transactionid)) FROM locks  -- the others are those of savepoints
        WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND (pid IS NULL OR virtualtransaction IN (
            SELECT virtualtransaction FROM locks WHERE relation = 'wsqueue.message_seq'::regclass AND mode = 'RowExclusiveLock'
        ))
        GROUP BY virtualtransaction
    );
END
$$;

-- Needs the queue's lock.
CREATE OR REPLACE FUNCTION wsqueue.raise_floors(q wsqueue.queue, claimed bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- In this order: whatever lies under the new floors has been committed by the time of the scans, or its publisher is
    -- among those found. The margin on times is for a clock that is set back a little.
    moment timestamptz := clock_timestamp();
    last_drawn bigint := coalesce((SELECT last_value FROM wsqueue.message_seq WHERE is_called), 0);
    publishers bigint[] := wsqueue.find_publishers();
    margin CONSTANT interval := '5 s';
    new_floors bigint[];
    untracked record;
    back record := wsqueue.ready_among(q.name, q.returned);
BEGIN
    new_floors := ARRAY(
        SELECT least(last_drawn + 1, (
            SELECT seq FROM wsqueue.message
            WHERE queue = q.name AND state = 'ready' AND num_nonnulls(tenant) = 0 AND priority = tracked.priority
              AND seq >= tracked.floor AND id NOT IN (SELECT unnest(claimed))
            ORDER BY seq LIMIT 1
        )) FROM unnest(q.priorities, q.floors) tracked (priority, floor)
    );
    SELECT count(*) AS count, min(first_seq) FILTER (WHERE priority <> ALL (q.priorities)) AS first_seq INTO untracked
    FROM wsqueue.ready_priorities(q, 64);

    UPDATE wsqueue.queue SET
        floor = CASE WHEN untracked.count = 64 THEN floor
                     ELSE least(last_drawn + 1, untracked.first_seq, back.lowest, (SELECT min(f) FROM unnest(new_floors) f)) END,
        returned = back.ids,
        -- A full list starts again, because its priorities may have gone out of use.
        priorities = CASE WHEN cardinality(priorities) < 32 THEN priorities ELSE '{}' END,
        floors = CASE WHEN cardinality(priorities) < 32 THEN new_floors ELSE '{}' END,
        due_floors = (
            SELECT jsonb_object_agg(s, coalesce(wsqueue.first_due(q, s, moment - margin), moment - margin))
            FROM unnest('{parked,delayed,retry,dead}'::wsqueue.state[]) s
        ),
        open_publishers = (
            SELECT coalesce(jsonb_object_agg(xid, jsonb_build_array(drawn + 1, raised_at - margin)), '{}')
            FROM unnest(publishers) xid
        ) || open_publishers,
        drawn = last_drawn, raised_at = moment, churn = 0, generation = generation + 1
    WHERE name = q.name;
    UPDATE wsqueue.consumer SET generation = q.generation + 1, churn = 0
    WHERE queue = q.name AND generation >= q.generation;
END
$$;
