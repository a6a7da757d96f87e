-- Keeping each line in order where the scan alone would not: past entries with keys, across priorities, and after
-- parking. Everything here needs the queue's lock. claim.sql has the theory.

-- Whether the scan meets every line from its start and in order: there is one priority, and nothing is parked.
CREATE OR REPLACE FUNCTION wsqueue.scan_keeps_order(q wsqueue.queue) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN q.ordered OR (wsqueue.first_due(q, 'parked') IS NULL AND (SELECT count(*) FROM wsqueue.ready_priorities(q, 2)) < 2);
END
$$;

-- The entries with keys that nobody has, from a place on and in order. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.keyed_entries(q wsqueue.queue, from_seq bigint, claimed bigint[])
RETURNS SETOF wsqueue.message LANGUAGE sql STABLE AS $$
    SELECT * FROM wsqueue.message
    WHERE queue = q.name AND packed IS NOT NULL AND keyed AND seq >= greatest(from_seq, q.floor)
      AND id NOT IN (SELECT unnest(claimed))
    ORDER BY seq
$$;

-- The place before which this key's line has no unclaimed message. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.line_floor(q wsqueue.queue, of_key text) RETURNS TABLE (floor bigint)
LANGUAGE sql STABLE AS $$
    SELECT coalesce((
        SELECT 0 FROM wsqueue.message WHERE queue = q.name AND key = of_key COLLATE "C" AND state = 'parked'
        ORDER BY priority, seq LIMIT 1
    ), q.floor) OFFSET 0
$$;

-- Unpacks those messages of an entry whose lines are not free to go on with it, and returns what is left. Returns null
-- if it is better to wait: a quick consumer has many of its keys, or one that is not quick has and `starving` is false.
CREATE OR REPLACE FUNCTION wsqueue.clear_conflicts(
    q wsqueue.queue, e wsqueue.message, h wsqueue.holds, keeps_order boolean, starving boolean
) RETURNS wsqueue.message LANGUAGE plpgsql AS $$
DECLARE
    busy record;
    conflicts text[];
BEGIN
    IF h.busy <> '{}' THEN
        SELECT count(*) AS messages, array_agg(key) AS keys, bool_and(key IN (SELECT unnest(h.lasting))) AS lasting INTO busy
        FROM wsqueue.entry_keys(e) WHERE (key IN (SELECT unnest(h.busy))) IS TRUE;
        IF busy.messages > e.packed / 16 AND NOT (busy.lasting AND starving) THEN
            RETURN NULL;
        END IF;
        conflicts := busy.keys;
    END IF;
    IF h.holding IS NOT NULL OR NOT keeps_order THEN
        conflicts := conflicts || ARRAY(
            SELECT line.key FROM (SELECT DISTINCT key FROM wsqueue.entry_keys(e) OFFSET 0) line
            WHERE (h.holding IS NOT NULL AND EXISTS (SELECT FROM wsqueue.holder_of(q.name, line.key, h.holding, NULL) OFFSET 0))
               OR (NOT keeps_order AND (
                   SELECT m.seq FROM wsqueue.line_floor(q, line.key) start, LATERAL (
                       SELECT seq FROM wsqueue.message
                       WHERE queue = q.name AND key = line.key COLLATE "C" AND state IN ('ready', 'parked')
                         AND seq >= start.floor
                       ORDER BY seq LIMIT 1
                   ) m
               ) < e.seq)
        );
    END IF;
    RETURN CASE WHEN conflicts <> '{}' THEN wsqueue.unpack_keys(e, conflicts) ELSE e END;
END
$$;

-- An urgent row pulls the earlier messages of its key out of the entries before it, from the place `horizon` on. That
-- means reading the keys of all those entries, which is done once for each row, in steps of at most a quarter second.
-- Every 16th entry is unpacked whole, so that many such rows cost little more than unpacking everything once.
-- Returns the place that it reached. The rows remember that only as far as no entry can still commit.
CREATE OR REPLACE FUNCTION wsqueue.pull_out_of_entries(q wsqueue.queue, ids bigint[], horizon bigint, claimed bigint[])
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    pulling record;
    e wsqueue.message;
    reached bigint;
    searched integer := 0;
    deadline timestamptz := clock_timestamp() + '0.25 s';
BEGIN
    SELECT array_agg(id) AS ids, array_agg(key) AS keys, min(coalesce(searched_to, 0)) AS low, max(seq) + 1 AS high
    INTO pulling FROM wsqueue.message
    WHERE id = ANY (ids) AND queue = q.name AND (key IS NOT NULL AND seq >= greatest(horizon, searched_to)) IS TRUE;
    IF pulling.ids IS NULL THEN
        RETURN NULL;
    END IF;
    reached := pulling.high;
    FOR e IN SELECT * FROM wsqueue.keyed_entries(q, pulling.low, claimed) LOOP
        EXIT WHEN e.seq >= pulling.high;
        IF searched > 0 AND clock_timestamp() > deadline THEN
            reached := e.seq;
            EXIT;
        END IF;
        searched := searched + 1;
        e := CASE WHEN searched % 16 = 0 THEN wsqueue.unpack(e, e.positions) ELSE wsqueue.unpack_keys(e, pulling.keys) END;
    END LOOP;
    UPDATE wsqueue.message SET searched_to = greatest(searched_to, least(reached, wsqueue.committed_below(q)))
    WHERE id = ANY (pulling.ids) AND queue = q.name;
    IF searched > 4 AND reached > q.drawn + 1 THEN  -- the next raise of the floors moves that bound
        UPDATE wsqueue.queue SET churn = 1000000 WHERE name = q.name;
    END IF;
    RETURN reached;
END
$$;

-- For a scan that does not keep order: the rows that it met only show whose turn it is, and each of their lines gives as
-- many from its start, in those turns. The lines that have just been unparked share `extra` more, because their other
-- messages are not in the scan. Those must be of the tenant whose turn it was.
CREATE OR REPLACE FUNCTION wsqueue.from_line_starts(
    q wsqueue.queue, met wsqueue.choice, want integer, h wsqueue.holds, extra integer
) RETURNS wsqueue.choice LANGUAGE plpgsql AS $$
DECLARE
    chosen wsqueue.choice := met;
    claimed bigint[] := h.claimed;
    next_place bigint := (SELECT last_value + 1 FROM wsqueue.message_seq);
    recent bigint := wsqueue.committed_below(q);
    recent_entries bigint[] := ARRAY(SELECT id FROM wsqueue.keyed_entries(q, recent, claimed));
    -- No row before the horizon can follow a packed message of its line.
    horizon bigint := least(next_place, (SELECT seq FROM wsqueue.keyed_entries(q, 0, claimed) LIMIT 1));
    reached bigint;
    share_ran_out boolean;
BEGIN
    IF horizon < next_place THEN
        reached := wsqueue.pull_out_of_entries(q, met.ids, horizon, claimed);
    END IF;
    WITH turns AS MATERIALIZED (
        SELECT given.turn, m.* FROM unnest(met.ids) WITH ORDINALITY given (id, turn), LATERAL (
            SELECT id, key, seq, crashes, woken, tenant, searched_to, wsqueue.size_of(NULL, payload, metadata) AS size
            FROM wsqueue.message WHERE id = given.id AND queue = q.name OFFSET 0
        ) m
    ), lines AS (
        SELECT key, array_agg(turn ORDER BY turn) AS met_at, max(tenant) FILTER (WHERE woken) AS tenant, least(
                   greatest(horizon, max(searched_to), CASE WHEN bool_or(seq >= greatest(horizon, searched_to)) THEN reached END),
                   CASE WHEN 'dead' = ANY (h.holding) THEN (
                       SELECT min(seq) FROM (
                           SELECT seq FROM wsqueue.message m
                           WHERE m.queue = q.name AND m.key = turns.key COLLATE "C" AND m.state = 'dead' OFFSET 0
                       ) letters
                   ) END
               ) AS before,
               -- The earlier lines get the remainder.
               count(*) + CASE WHEN bool_or(woken) THEN
                   (extra + count(*) OVER alike - row_number() OVER (alike ORDER BY min(turn))) / count(*) OVER alike
               ELSE 0 END AS n
        FROM turns WHERE key IS NOT NULL GROUP BY key WINDOW alike AS (PARTITION BY bool_or(woken))
    )
    SELECT array_agg(id), array_agg(key), count(*), sum(size), max(crashes), bool_or(ends_share)
    INTO chosen.ids, chosen.keys, chosen.count, chosen.size, chosen.crashes, share_ran_out
    FROM (
        SELECT * FROM (
            SELECT turn, id, key, seq, crashes, size, false AS ends_share FROM turns WHERE key IS NULL
            UNION ALL
            SELECT lines.met_at[least(m.nth, cardinality(lines.met_at))], m.id, m.key, m.seq, m.crashes, m.size,
                   m.nth = lines.n AND m.nth > cardinality(lines.met_at)
            FROM lines, wsqueue.line_floor(q, lines.key) start, LATERAL (
                SELECT id, key, seq, crashes, wsqueue.size_of(NULL, payload, metadata) AS size,
                       row_number() OVER so_far AS nth,
                       bool_and(tenant IS NOT DISTINCT FROM lines.tenant) OVER so_far AS same_tenant
                FROM wsqueue.message
                WHERE queue = q.name AND key = lines.key COLLATE "C" AND state IN ('ready', 'parked')
                  AND seq >= start.floor AND seq < lines.before
                WINDOW so_far AS (ORDER BY seq ROWS UNBOUNDED PRECEDING) ORDER BY seq LIMIT lines.n
            ) m
            WHERE m.nth <= cardinality(lines.met_at) OR m.same_tenant
        ) m
        ORDER BY turn, seq LIMIT want
    ) taken;
    IF EXISTS (SELECT FROM wsqueue.keyed_entries(q, recent, claimed || recent_entries) WHERE seq < next_place) THEN
        RETURN wsqueue.ask_again();  -- that entry has committed during the search
    ELSIF chosen.count < met.count THEN
        chosen.status := 'again';  -- the search through the entries is not finished
    ELSIF chosen.count < want AND share_ran_out THEN
        chosen.status := 'again';  -- shorter lines have left their shares unused, and the queue has not run out
    END IF;
    RETURN chosen;
END
$$;
