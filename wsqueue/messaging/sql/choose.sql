-- Which messages a claim takes. Everything here needs the queue's lock. claim.sql has the theory.

-- What a consumer asks for. `idle` of the `want` messages could start at once. It can work off an entry of up to
-- `block_limit` messages quickly enough to take it whole, and has `room` for that many messages in all.
-- `tenant_cap` is the most that it may have of one tenant, or null. With `strict_priority` it fetches nothing ahead of an
-- urgent message that is still behind others of its line.
CREATE TYPE wsqueue.demand AS (
    want integer, idle integer, block_limit integer, room integer, max_bytes bigint, tenant_cap integer, strict_priority boolean
);

-- What stands in a claim's way. `claimed` are the rows that consumers have, and `busy` their keys. `lasting` are those of
-- the keys that may stay busy for a while. `holding` are the states in which a failed message holds its line, or null if
-- no message does. `skipped_by_others` says that another consumer goes on behind dead letters.
CREATE TYPE wsqueue.holds AS (
    claimed bigint[], busy text[], lasting text[], holding wsqueue.state[], skipped_by_others boolean
);

-- The rows to claim, in the order in which to handle them. Any prefix of it is a valid choice too. `count` includes the
-- messages of entries. `status` is 'again' if asking again would get further, and 'busy' if it would in a moment.
CREATE TYPE wsqueue.choice AS (
    ids bigint[], keys text[], priorities integer[], count integer, size bigint, crashes integer, status text,
    last_tenant jsonb
);

CREATE OR REPLACE FUNCTION wsqueue.ask_again() RETURNS wsqueue.choice
LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(NULL, NULL, NULL, 0, 0, 0, 'again', NULL)::wsqueue.choice
$$;

CREATE OR REPLACE FUNCTION wsqueue.size_of(packed_bytes integer, payload text, metadata text) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(packed_bytes, octet_length(payload) + coalesce(octet_length(metadata), 0))
$$;

CREATE OR REPLACE FUNCTION wsqueue.find_holds(q wsqueue.queue, me wsqueue.consumer) RETURNS wsqueue.holds
LANGUAGE plpgsql AS $$
DECLARE
    h wsqueue.holds := ROW('{}', '{}', '{}', NULL, false);
    c wsqueue.consumer;
    keys text[];
BEGIN
    FOR c IN
        SELECT (me).* UNION ALL
        SELECT * FROM wsqueue.consumer WHERE queue = q.name AND generation >= q.generation AND id <> me.id
    LOOP
        h.skipped_by_others := h.skipped_by_others OR c.skip_dead;
        CONTINUE WHEN c.ids = '{}';
        h.claimed := h.claimed || c.ids;
        CONTINUE WHEN q.ordered;
        keys := array_remove(c.keys, NULL);
        IF 0 > ANY (c.ids) THEN
            keys := keys || wsqueue.keys_in_entries(q.name, c.ids);
        END IF;
        h.busy := h.busy || keys;
        -- Between the two bounds, because the clock may have been set back.
        IF (c.quick_until - clock_timestamp() BETWEEN '0' AND '1 s') IS NOT TRUE THEN
            h.lasting := h.lasting || keys;
        END IF;
    END LOOP;
    IF wsqueue.first_due(q, 'retry') IS NOT NULL OR (NOT me.skip_dead AND wsqueue.first_due(q, 'dead') IS NOT NULL) THEN
        h.holding := CASE WHEN me.skip_dead THEN '{retry}' ELSE '{retry,dead}' END;
    END IF;
    RETURN h;
END
$$;

-- The failed message that holds this key's line at a place, if there is one. A dead letter holds only what is behind it,
-- for an ingest can store one in the middle of a line. This and the next are inlined into their callers.
CREATE OR REPLACE FUNCTION wsqueue.holder_of(of_queue text, of_key text, holding wsqueue.state[], place bigint)
RETURNS TABLE (state wsqueue.state) LANGUAGE sql STABLE AS $$
    SELECT m.state FROM wsqueue.message m
    WHERE m.queue = of_queue AND m.key = of_key COLLATE "C" AND m.state IN ('retry', 'dead') AND m.state = ANY (holding)
      AND (m.state = 'retry' OR m.seq < place) IS NOT FALSE
    ORDER BY m.state LIMIT 1
$$;

-- The first ready rows of an ordered queue. The index sorts by priority first, so the starts of all priorities are merged.
-- It is not inlined, because every claim would pay for setting up its plan.
CREATE OR REPLACE FUNCTION wsqueue.scan_by_place(q wsqueue.queue, want integer) RETURNS TABLE (
    id bigint, seq bigint, key text, priority integer, crashes integer, packed integer, size integer
) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT m.* FROM (
        SELECT 0 AS tenants, * FROM wsqueue.ready_priorities(q, 2147483647)
        UNION ALL SELECT 1, priority, 0 FROM wsqueue.tenant_priorities(q.name)
    ) used, LATERAL (
        SELECT id, seq, key, priority, crashes, packed, wsqueue.size_of(packed_bytes, payload, metadata)
        FROM wsqueue.message
        WHERE queue = q.name AND state = 'ready' AND num_nonnulls(tenant) = used.tenants AND priority = used.priority
          AND seq >= used.first_seq
        ORDER BY seq LIMIT want
    ) m
    ORDER BY m.seq;
END
$$;

-- The ready rows that nobody has, in the order in which they would be claimed: by priority, or else `by_place`.
CREATE OR REPLACE FUNCTION wsqueue.scan(q wsqueue.queue, h wsqueue.holds, want integer, by_place boolean) RETURNS TABLE (
    id bigint, seq bigint, key text, priority integer, crashes integer, packed integer, size integer, is_busy boolean,
    held_by wsqueue.state
) LANGUAGE sql STABLE AS $$
    SELECT m.id, m.seq, m.key, m.priority, m.crashes, m.packed, wsqueue.size_of(m.packed_bytes, m.payload, m.metadata),
           m.key IS NOT NULL AND m.key IN (SELECT unnest(h.busy)),
           CASE WHEN m.key IS NOT NULL AND h.holding IS NOT NULL AND NOT q.ordered
                THEN (SELECT state FROM wsqueue.holder_of(q.name, m.key, h.holding, m.seq)) END
    FROM wsqueue.ready(q) m
    WHERE NOT by_place AND m.id NOT IN (SELECT unnest(h.claimed))
    UNION ALL
    SELECT *, false, NULL FROM wsqueue.scan_by_place(q, want) WHERE by_place
$$;

-- In an ordered queue, the place of the first failed message that holds it.
CREATE OR REPLACE FUNCTION wsqueue.held_at(q wsqueue.queue, holding wsqueue.state[]) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN min(failed.seq) FROM unnest(holding) held_by, LATERAL (
        SELECT seq FROM wsqueue.message
        WHERE queue = q.name AND state = held_by AND due >= wsqueue.due_floor(q, held_by) OFFSET 0
    ) failed;
END
$$;

-- Parks the rows that a claim has passed over behind failed messages, if they are many or it is `starving`. A line that
-- is merely busy will be free in a moment, so rows `behind_busy` are parked only if a slow consumer has their line.
CREATE OR REPLACE FUNCTION wsqueue.park(
    q wsqueue.queue, h wsqueue.holds, behind_failed bigint[], behind_busy bigint[], starving boolean
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF behind_busy <> '{}' AND h.lasting <> '{}' THEN
        behind_failed := behind_failed || ARRAY(
            SELECT id FROM wsqueue.message
            WHERE id = ANY (behind_busy) AND queue = q.name AND (key IN (SELECT unnest(h.lasting))) IS TRUE
        );
    END IF;
    IF cardinality(behind_failed) <= (CASE WHEN starving THEN 0 ELSE 64 END) THEN
        RETURN false;
    END IF;
    UPDATE wsqueue.message SET state = 'parked', due = clock_timestamp() WHERE id = ANY (behind_failed) AND queue = q.name;
    RETURN true;
END
$$;

-- One pass over the scan. It takes free rows and whole entries, and passes over at most 4,000 messages of held lines.
-- An entry that cannot be taken ends the pass, so that no row gets ahead of a packed message of its line.
CREATE OR REPLACE FUNCTION wsqueue.choose(q wsqueue.queue, d wsqueue.demand, h wsqueue.holds) RETURNS wsqueue.choice
LANGUAGE plpgsql AS $$
DECLARE
    m record;
    e wsqueue.message;
    ids bigint[] := '{}';
    keys text[] := '{}';
    priorities integer[] := '{}';
    taken integer := 0;
    size bigint := 0;
    crashes integer := 0;
    status text;
    keeps_order boolean;          -- found out when the first key is met
    has_entries boolean := false;
    has_keyed_rows boolean := false;
    has_unseen_rows boolean := false;  -- unpacked since the scan began, of lines that may be held only further on
    by_place boolean := false;
    held_at bigint;
    passed integer := 0;
    behind_failed bigint[] := '{}';
    behind_busy bigint[] := '{}';
BEGIN
    IF q.ordered THEN
        by_place := (SELECT count(*) FROM wsqueue.ready_priorities(q, 2)) > 1 OR wsqueue.has_tenants(q.name);
        held_at := CASE WHEN h.holding IS NOT NULL THEN wsqueue.held_at(q, h.holding) END;
    END IF;
    FOR m IN SELECT * FROM wsqueue.scan(q, h, d.want, by_place) LOOP
        EXIT WHEN m.seq > held_at OR (d.strict_priority AND has_keyed_rows AND m.priority > priorities[cardinality(priorities)]);
        IF m.is_busy OR m.held_by IS NOT NULL THEN
            IF m.held_by IS NULL THEN
                behind_busy := array_append(behind_busy, m.id);
            ELSIF m.held_by = 'retry' OR NOT h.skipped_by_others THEN
                behind_failed := array_append(behind_failed, m.id);
            END IF;
            passed := passed + 1;
            EXIT WHEN passed >= 4000;
            CONTINUE;
        ELSIF m.key IS NOT NULL AND has_unseen_rows THEN
            status := 'again';
            EXIT;
        ELSIF m.key IS NOT NULL AND NOT has_keyed_rows THEN
            keeps_order := coalesce(keeps_order, wsqueue.scan_keeps_order(q));
            IF has_entries AND NOT keeps_order THEN  -- from_line_starts takes only rows
                status := 'again';
                EXIT;
            END IF;
            has_keyed_rows := true;
        ELSIF m.packed IS NOT NULL THEN
            SELECT * INTO e FROM wsqueue.message WHERE id = m.id AND queue = q.name;
            IF e.keyed THEN
                keeps_order := coalesce(keeps_order, wsqueue.scan_keeps_order(q));
            END IF;
            IF (has_keyed_rows AND NOT keeps_order) OR (m.packed <= d.block_limit AND taken + m.packed > d.room) THEN
                status := CASE WHEN taken > 0 THEN 'again' ELSE 'busy' END;
                EXIT;
            END IF;
            IF q.ordered AND e.woken OR e.keyed AND NOT keeps_order AND e.seq > (
                SELECT seq FROM wsqueue.keyed_entries(q, 0, h.claimed || ids) LIMIT 1
            ) THEN
                d.block_limit := 0;  -- its messages are out of place, which only rows can put right
            ELSIF e.keyed AND NOT q.ordered THEN
                e := wsqueue.clear_conflicts(q, e, h, keeps_order, starving => taken < d.idle);
                IF e.id IS NULL THEN
                    status := 'busy';
                    EXIT;
                END IF;
                passed := passed + m.packed - e.packed;
                has_unseen_rows := has_unseen_rows OR (e.packed < m.packed AND h.holding IS NOT NULL);
            END IF;
            IF e.packed = 0 OR e.packed > d.block_limit THEN
                IF e.packed > 0 THEN
                    e := wsqueue.unpack(e, e.positions);
                END IF;
                status := 'unpacked';
                EXIT;
            END IF;
            has_entries := true;
            taken := taken + e.packed - 1;
        END IF;

        ids := array_append(ids, m.id);
        keys := array_append(keys, m.key);
        taken := taken + 1;
        size := size + m.size;
        crashes := greatest(crashes, m.crashes);
        IF m.priority IS DISTINCT FROM priorities[cardinality(priorities)] THEN
            priorities := array_append(priorities, m.priority);
        END IF;
        EXIT WHEN taken >= d.want OR size > d.max_bytes;
    END LOOP;

    IF q.ordered AND NOT by_place AND taken > 0 AND (SELECT count(*) FROM wsqueue.ready_priorities(q, 2)) > 1 THEN
        RETURN wsqueue.ask_again();  -- a second priority has committed just before the scan began
    END IF;
    -- Busy lines count only if they hide the rest of the queue from an idle worker.
    IF passed > 0 AND wsqueue.park(q, h, behind_failed, CASE WHEN passed >= 4000 AND taken < d.idle THEN behind_busy END, taken = 0) THEN
        status := coalesce(status, CASE WHEN passed >= 4000 THEN 'again' END);
    ELSIF passed >= 4000 AND cardinality(h.busy) > cardinality(h.lasting) THEN
        status := coalesce(status, 'busy');
    END IF;

    IF has_keyed_rows AND NOT keeps_order THEN
        RETURN wsqueue.from_line_starts(q, ROW(ids, keys, priorities, taken, size, crashes, status, NULL), d.want, h, d.want);
    END IF;
    RETURN ROW(ids, keys, priorities, taken, size, crashes, status, NULL)::wsqueue.choice;
END
$$;

-- How many rows from the start of a choice to take: what fits in `max_bytes`, or one if a worker is idle. Messages that a
-- consumer has died with are not fetched ahead, so that the next death has few suspects. One that has been through
-- `last_chance` deaths is not taken with others.
CREATE OR REPLACE FUNCTION wsqueue.claimable_count(of_queue text, ids bigint[], d wsqueue.demand, last_chance integer)
RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    RETURN count(*) FROM (
        SELECT c.n, count(*) FILTER (WHERE m.crashes > 0) OVER so_far AS suspects, max(m.crashes) OVER so_far AS crashes,
               sum(wsqueue.size_of(m.packed_bytes, m.payload, m.metadata)) OVER so_far AS size
        FROM unnest(ids) WITH ORDINALITY c (id, n),
            LATERAL (SELECT * FROM wsqueue.message WHERE id = c.id AND queue = of_queue OFFSET 0) m
        WINDOW so_far AS (ORDER BY c.n)
    ) running
    WHERE (size <= d.max_bytes OR (n = 1 AND d.idle > 0)) AND suspects <= d.idle AND crashes < last_chance;
END
$$;
