-- Taking turns among tenants. Everything here needs the queue's lock.
--
-- While a queue has ready rows with a tenant, a claim does not scan it in order of place. Within each priority it goes
-- round the tenants in the order of their names, from the one that had the latest turn, and takes one row from each that
-- has nothing running. If it has gone all the way round and wants more, it fills up those that have the fewest. So a
-- claim reads about as many tenants as it takes messages. The rows without a tenant are the tenant ''. Each priority has
-- a round of its own, or a trickle of urgent messages would keep sending the others back to the same name.
--
-- A tenant *rests* after its handler was throttled, and is passed over until then, which costs each round one
-- lookup. Where many rest, a round leaves them out (tenant_shortlist.sql).

CREATE OR REPLACE FUNCTION wsqueue.has_tenants(of_queue text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM wsqueue.message WHERE queue = of_queue AND tenant IS NOT NULL AND due IS NULL);
END
$$;

-- The priorities that have ready rows with a tenant. It is inlined into its callers, and reads only as far as they do.
CREATE OR REPLACE FUNCTION wsqueue.tenant_priorities(of_queue text) RETURNS TABLE (priority integer)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE used (priority) AS (
        SELECT -2147483649
        UNION ALL
        SELECT (
            SELECT m.priority FROM wsqueue.message m
            WHERE m.queue = of_queue AND m.tenant IS NOT NULL AND m.due IS NULL AND m.priority > used.priority
            ORDER BY m.priority LIMIT 1
        ) FROM used WHERE used.priority IS NOT NULL
    )
    SELECT priority::integer FROM used WHERE priority >= -2147483648
$$;

-- The first ready row of each tenant whose name is above `above` and, unless that is null, up to `up_to`. Unless
-- `among` is null, it visits only those tenants. It is inlined too.
CREATE OR REPLACE FUNCTION wsqueue.tenant_heads(of_queue text, of_priority integer, above text, up_to text, among text[])
RETURNS TABLE (tenant text, id bigint, seq bigint, key text) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE heads (tenant, id, seq, key) AS (
        SELECT above COLLATE "C", NULL::bigint, NULL::bigint, NULL::text COLLATE "C"
        UNION ALL
        SELECT next.* FROM heads, LATERAL (
            SELECT m.tenant, m.id, m.seq, m.key FROM wsqueue.message m
            WHERE m.queue = of_queue AND m.priority = of_priority AND m.tenant > heads.tenant AND m.due IS NULL
            ORDER BY m.tenant, m.seq LIMIT 1
        ) next
        WHERE (next.tenant > up_to COLLATE "C") IS NOT TRUE
    )
    SELECT * FROM heads WHERE among IS NULL AND id IS NOT NULL
    UNION ALL
    SELECT first.* FROM unnest(among) name, LATERAL (
        SELECT m.tenant, m.id, m.seq, m.key FROM wsqueue.message m
        WHERE m.queue = of_queue AND m.priority = of_priority AND m.tenant = name COLLATE "C" AND m.due IS NULL
        ORDER BY m.seq LIMIT 1
    ) first
    WHERE among IS NOT NULL AND name > above COLLATE "C" AND (name > up_to COLLATE "C") IS NOT TRUE
$$;

-- The tenant's rest, if that lasts beyond the moment. It is inlined too.
CREATE OR REPLACE FUNCTION wsqueue.rest_beyond(of_queue text, of_tenant text, moment timestamptz)
RETURNS SETOF wsqueue.tenant_rest LANGUAGE sql STABLE AS $$
    SELECT * FROM wsqueue.tenant_rest WHERE queue = of_queue AND tenant = of_tenant COLLATE "C" AND until > moment
$$;

CREATE OR REPLACE FUNCTION wsqueue.rest_tenant(of_queue text, of_tenant text, rest_until timestamptz) RETURNS void
LANGUAGE sql AS $$
    INSERT INTO wsqueue.tenant_rest AS r VALUES (of_queue, of_tenant, rest_until)
    ON CONFLICT (queue, tenant) DO UPDATE SET until = greatest(r.until, excluded.until)
$$;

-- Up to `most` of a tenant's rows of one priority that are free to be taken, behind the place `reached`, which it moves
-- on. It unpacks the entries that it meets, and parks rows by the same rules as wsqueue.choose. `parked` says that it has.
CREATE OR REPLACE FUNCTION wsqueue.free_rows(
    q wsqueue.queue, h wsqueue.holds, of_priority integer, of_tenant text, most integer,
    INOUT reached bigint, OUT ids bigint[], OUT parked boolean
) LANGUAGE plpgsql AS $$
DECLARE
    m record;
    passed integer := 0;
    behind_failed bigint[] := '{}';
    behind_busy bigint[] := '{}';
    untenanted_floor bigint := CASE WHEN q.returned = '{}' THEN q.floors[array_position(q.priorities, of_priority)] ELSE q.floor END;
BEGIN
    ids := '{}';
    <<scanning>> LOOP
        FOR m IN
            SELECT r.id, r.seq, r.packed, r.key IS NOT NULL AND r.key IN (SELECT unnest(h.busy)) AS is_busy,
                   CASE WHEN r.key IS NOT NULL AND h.holding IS NOT NULL
                        THEN (SELECT state FROM wsqueue.holder_of(q.name, r.key, h.holding, r.seq)) END AS held_by
            FROM ((
                SELECT id, seq, key, packed FROM wsqueue.message
                WHERE of_tenant <> '' AND queue = q.name AND priority = of_priority AND tenant = of_tenant COLLATE "C"
                  AND due IS NULL AND seq > reached
                ORDER BY seq
            ) UNION ALL (
                SELECT id, seq, key, packed FROM wsqueue.message
                WHERE of_tenant = '' AND queue = q.name AND state = 'ready' AND num_nonnulls(tenant) = 0
                  AND priority = of_priority AND seq > greatest(reached, untenanted_floor - 1)
                ORDER BY seq
            )) r
            WHERE r.id NOT IN (SELECT unnest(h.claimed))
        LOOP
            IF m.packed IS NOT NULL THEN
                PERFORM wsqueue.unpack(e, e.positions) FROM wsqueue.message e WHERE id = m.id AND queue = q.name;
                CONTINUE scanning;
            END IF;
            reached := m.seq;
            IF m.held_by IS NULL AND NOT m.is_busy THEN
                ids := array_append(ids, m.id);
            ELSE
                passed := passed + 1;
                IF m.held_by IS NULL THEN
                    behind_busy := array_append(behind_busy, m.id);
                ELSIF m.held_by = 'retry' OR NOT h.skipped_by_others THEN
                    behind_failed := array_append(behind_failed, m.id);
                END IF;
            END IF;
            EXIT WHEN cardinality(ids) >= most OR passed >= 4000;
        END LOOP;
        EXIT;
    END LOOP;
    parked := passed > 0 AND wsqueue.park(q, h, behind_failed, CASE WHEN passed >= 4000 THEN behind_busy END, ids = '{}');
END
$$;

-- How many of these rows' messages each tenant has.
CREATE OR REPLACE FUNCTION wsqueue.count_by_tenant(of_queue text, row_ids bigint[]) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce(jsonb_object_agg(name, count), '{}') FROM (
        SELECT coalesce(tenant, '') AS name, sum(coalesce(packed, 1)) AS count FROM wsqueue.message
        WHERE id = ANY (row_ids) AND queue = of_queue GROUP BY 1
    ) counts;
END
$$;

-- Up to `want` free rows of one priority, in the order of their turns. `running` counts what all consumers have of each
-- tenant, and `own` what this one has, which `cap` bounds. `more` says that a further claim may find more.
CREATE OR REPLACE FUNCTION wsqueue.take_turns(
    q wsqueue.queue, h wsqueue.holds, of_priority integer, want integer, running jsonb, own jsonb, cap integer,
    INOUT last_tenant text, OUT ids bigint[], OUT more boolean
) LANGUAGE plpgsql AS $$
DECLARE
    start text COLLATE "C" := coalesce(last_tenant, '');
    moment timestamptz := clock_timestamp();
    among text[] := wsqueue.tenants_to_visit(q, of_priority);
    resting integer := 0;
    head record;
    found_rows record;
    count integer;
    -- The tenants that may have more, in the order of the round: what each has, may still get, and has been read up to.
    names text[] := '{}';
    counts integer[] := '{}';
    rooms integer[] := '{}';
    places bigint[] := '{}';
    -- For each of `ids`, its tenant's index in those, and how many that tenant had before it.
    turns integer[] := '{}';
    ranks integer[] := '{}';
    level integer;
    share integer;
BEGIN
    ids := '{}';
    more := false;
    FOR head IN
        SELECT t.*, coalesce((running->t.tenant)::integer, 0) AS count,
               coalesce(cap - coalesce((own->t.tenant)::integer, 0), want) AS room,
               EXISTS (SELECT FROM wsqueue.rest_beyond(q.name, t.tenant, moment) OFFSET 0) AS rests
        FROM (
            SELECT * FROM wsqueue.tenant_heads(q.name, of_priority, start, NULL, among)
            UNION ALL SELECT '', NULL, 0, NULL
            UNION ALL SELECT * FROM wsqueue.tenant_heads(q.name, of_priority, '', start, among)
        ) t
    LOOP
        resting := resting + head.rests::integer;
        CONTINUE WHEN head.rests OR head.room <= 0;
        count := head.count;
        IF count > 0 THEN
            head.seq := 0;
        ELSIF head.id IS NULL OR head.key IS NOT NULL THEN
            found_rows := wsqueue.free_rows(q, h, of_priority, head.tenant, 1, 0);
            more := more OR found_rows.parked;
            CONTINUE WHEN found_rows.ids = '{}';
            head.id := found_rows.ids[1];
            head.seq := found_rows.reached;
        END IF;
        names := array_append(names, head.tenant);
        counts := array_append(counts, greatest(count, 1));
        rooms := array_append(rooms, head.room - (count = 0)::integer);
        places := array_append(places, head.seq);
        IF count = 0 THEN
            ids := array_append(ids, head.id);
            turns := array_append(turns, cardinality(names));
            ranks := array_append(ranks, 0);
            EXIT WHEN cardinality(ids) >= want;
        END IF;
    END LOOP;

    IF resting > 200 AND among IS NULL THEN
        PERFORM wsqueue.make_shortlist(q, of_priority);
    END IF;

    -- Fill up to a level that would be enough if all had that many, and again until `want` rows lie under the level.
    level := 1;
    WHILE cardinality(ids) < want LOOP
        SELECT greatest(level + 1, ceil((want - cardinality(ids) + sum(c))::float8 / count(*))) INTO level
        FROM unnest(counts, rooms) open (c, room) WHERE room > 0 HAVING count(*) > 0;
        EXIT WHEN NOT FOUND;
        FOR turn IN 1..cardinality(names) LOOP
            share := least(level - counts[turn], rooms[turn], want);
            CONTINUE WHEN share <= 0;
            found_rows := wsqueue.free_rows(q, h, of_priority, names[turn], share, places[turn]);
            more := more OR found_rows.parked;
            count := cardinality(found_rows.ids);
            ids := ids || found_rows.ids;
            turns := turns || array_fill(turn, ARRAY[count]);
            ranks := ranks || ARRAY(SELECT generate_series(counts[turn], counts[turn] + count - 1));
            counts[turn] := counts[turn] + count;
            rooms[turn] := CASE WHEN count < share THEN 0 ELSE rooms[turn] - count END;
            places[turn] := found_rows.reached;
        END LOOP;
    END LOOP;

    IF ids <> '{}' THEN
        SELECT array_agg(id), names[(array_agg(turn))[count(*)]] INTO ids, last_tenant
        FROM (SELECT * FROM unnest(ids, turns, ranks) t (id, turn, rank) ORDER BY rank, turn LIMIT want) taken;
    END IF;
END
$$;

-- Chooses the rows of a claim in a queue with tenants, as wsqueue.choose does in one without.
CREATE OR REPLACE FUNCTION wsqueue.choose_fairly(q wsqueue.queue, c wsqueue.consumer, d wsqueue.demand, h wsqueue.holds)
RETURNS wsqueue.choice LANGUAGE plpgsql AS $$
DECLARE
    chosen wsqueue.choice;
    taken bigint[] := '{}';
    earlier_turns jsonb := coalesce(c.last_tenant, q.last_tenant);
    reached bigint := -2147483649;
    of_priority integer;
    round record;
    extra integer;
BEGIN
    chosen.last_tenant := '{}';
    LOOP
        of_priority := least((SELECT priority FROM wsqueue.ready(q, reached + 1) LIMIT 1), (
            SELECT priority FROM wsqueue.message
            WHERE queue = q.name AND tenant IS NOT NULL AND due IS NULL AND priority > reached ORDER BY priority LIMIT 1
        ));
        EXIT WHEN of_priority IS NULL;
        reached := of_priority;
        round := wsqueue.take_turns(
            q, h, of_priority, d.want - cardinality(taken), wsqueue.count_by_tenant(q.name, h.claimed || taken),
            CASE WHEN d.tenant_cap IS NOT NULL THEN wsqueue.count_by_tenant(q.name, c.ids || taken) END, d.tenant_cap,
            earlier_turns->>of_priority::text
        );
        taken := taken || round.ids;
        chosen.last_tenant := chosen.last_tenant || jsonb_build_object(of_priority, round.last_tenant);
        chosen.priorities := array_append(chosen.priorities, of_priority);
        chosen.status := CASE WHEN round.more THEN 'again' END;
        EXIT WHEN round.more OR cardinality(taken) >= d.want OR (d.strict_priority AND taken <> '{}');
    END LOOP;
    -- The priorities that were passed over are empty, and are forgotten.
    chosen.last_tenant := chosen.last_tenant || (
        SELECT coalesce(jsonb_object_agg(key, value), '{}')
        FROM (SELECT * FROM jsonb_each(earlier_turns) WHERE key::integer > reached ORDER BY key::integer LIMIT 32) later
    );

    SELECT array_agg(m.id), array_agg(m.key), count(*), sum(m.size), max(m.crashes)
    INTO chosen.ids, chosen.keys, chosen.count, chosen.size, chosen.crashes
    FROM unnest(taken) given, LATERAL (
        SELECT id, key, crashes, wsqueue.size_of(NULL, payload, metadata) AS size FROM wsqueue.message
        WHERE id = given AND queue = q.name OFFSET 0
    ) m;
    IF array_remove(chosen.keys, NULL) <> '{}' THEN
        q.floor := 0;  -- it knows nothing of the rows of tenants
        -- The lines that have been unparked get what nobody else could use, as far as any of their tenants has room for it.
        extra := CASE WHEN chosen.status IS NULL THEN d.want - chosen.count ELSE 0 END;
        IF extra > 0 AND d.tenant_cap IS NOT NULL THEN
            SELECT greatest(0, least(extra, d.tenant_cap - max((own->coalesce(m.tenant, ''))::integer))) INTO extra
            FROM wsqueue.count_by_tenant(q.name, c.ids || taken) own, wsqueue.message m
            WHERE m.id = ANY (taken) AND m.queue = q.name AND m.woken IS TRUE;
        END IF;
        RETURN wsqueue.from_line_starts(q, chosen, chosen.count + extra, h, extra);
    END IF;
    RETURN chosen;
END
$$;
