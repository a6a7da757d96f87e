-- Finding messages in any state: as rows, packed in entries, or in the history. Nothing here writes or locks.

-- The messages with an id above `after` and up to `through` that meet each other condition that is not null.
CREATE TYPE wsqueue.search AS (
    queue text, after bigint, through bigint, key text, type text, state text, since timestamptz, most integer
);

CREATE TYPE wsqueue.found AS (
    payload text, is_bytes boolean, type text, key text, metadata text, dedupe_id text, priority integer,
    schema_version integer, error text, tenant text, id bigint, attempts integer, deferrals integer,
    published_at timestamptz, state text, queued_at timestamptz, due timestamptz, errors text[], finished_at timestamptz,
    result text
);

-- The first `most` that are rows. It goes by the narrowest index that the search allows.
CREATE OR REPLACE FUNCTION wsqueue.find_rows(s wsqueue.search, running bigint[]) RETURNS SETOF wsqueue.found
LANGUAGE plpgsql STABLE AS $$
DECLARE
    candidates bigint[];
BEGIN
    IF s.state = 'running' THEN
        candidates := running;
    ELSIF s.key IS NOT NULL THEN
        candidates := ARRAY(
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND key = s.key COLLATE "C" AND state IN ('ready', 'parked')
            UNION ALL
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND key = s.key COLLATE "C" AND state IN ('retry', 'dead')
            UNION ALL
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND key = s.key COLLATE "C" AND state = 'delayed'
        );
    ELSIF s.state IN ('delayed', 'retry', 'dead') THEN
        candidates := ARRAY(SELECT id FROM wsqueue.message WHERE queue = s.queue AND state = s.state::wsqueue.state AND due IS NOT NULL);
    END IF;
    RETURN QUERY
    SELECT m.payload, m.is_bytes, m.type, m.key::text COLLATE "default", m.metadata, m.dedupe_id, m.priority, m.schema_version, m.error,
           m.tenant::text COLLATE "default", m.id, m.attempts, m.deferrals, coalesce(m.published_at, m.queued_at), shown.state, m.queued_at,
           CASE WHEN m.state <> 'parked' THEN m.due END, wsqueue.errors_of(m.errors, m.attempts, m.error), NULL::timestamptz, NULL
    FROM ((
        SELECT * FROM wsqueue.message WHERE candidates IS NULL AND id > s.after AND id <= s.through AND queue = s.queue ORDER BY id
    ) UNION ALL (
        SELECT one.* FROM (SELECT c FROM unnest(candidates) c WHERE c > s.after AND c <= s.through ORDER BY c) sorted,
            LATERAL (SELECT * FROM wsqueue.message WHERE id = sorted.c AND queue = s.queue OFFSET 0) one
    )) m, LATERAL (
        SELECT CASE WHEN m.id IN (SELECT unnest(running)) THEN 'running' WHEN m.state = 'parked' THEN 'ready' ELSE m.state::text END
    ) shown (state)
    WHERE (shown.state <> s.state OR m.type <> s.type OR coalesce(m.published_at, m.queued_at) < s.since) IS NOT TRUE
      AND (s.key IS NULL OR m.key = s.key) IS TRUE
    LIMIT s.most;
END
$$;

-- Those among these messages of a block. `template` has the fields that a block does not.
CREATE OR REPLACE FUNCTION wsqueue.find_in_block(
    s wsqueue.search, k wsqueue.block, positions int4multirange, template wsqueue.found, failures jsonb, results jsonb
) RETURNS wsqueue.found[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    positions := positions * wsqueue.matching(k, NULL, s.since, NULL, s.key);
    RETURN ARRAY(
        SELECT ROW(
            m.payload, m.is_bytes, m.type, m.key, m.metadata, m.dedupe_id, m.priority, m.schema_version,
            failures->m.id::text->1->>-1, m.tenant, m.id, coalesce((failures->m.id::text->0)::integer, 0), 0, m.published_at,
            template.state, template.queued_at, NULL, ARRAY(SELECT jsonb_array_elements_text(failures->m.id::text->1)),
            template.finished_at, results->>m.id::text
        )::wsqueue.found
        FROM wsqueue.block_messages(k, positions) m
        WHERE positions <> '{}' AND m.id > s.after AND m.id <= s.through AND (s.type IS NULL OR m.type = s.type) LIMIT s.most
    );
END
$$;

-- The search, ended at the id beyond which it has found enough.
CREATE OR REPLACE FUNCTION wsqueue.narrowed(s wsqueue.search, so_far wsqueue.found[]) RETURNS wsqueue.search
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF cardinality(so_far) >= s.most THEN
        s.through := least(s.through, (SELECT DISTINCT id FROM unnest(so_far) ORDER BY id OFFSET s.most - 1 LIMIT 1));
    END IF;
    RETURN s;
END
$$;

-- At least the first `most` that are packed in entries. With a key it reads the keys of the entries, which have no index.
CREATE OR REPLACE FUNCTION wsqueue.find_packed(s wsqueue.search, running bigint[]) RETURNS wsqueue.found[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- Only a key that JSON has no two ways to write can be looked for in the text.
    needle text := CASE WHEN s.key ~ '^[] !#-[^-~]*$' COLLATE "C" THEN '"' || s.key || '"' ELSE '' END;
    matches wsqueue.found[] := '{}';
    template wsqueue.found;
    e wsqueue.message;
    k wsqueue.block;
BEGIN
    FOR e IN
        SELECT * FROM wsqueue.owed_entries(s.queue)
        UNION ALL
        SELECT m.* FROM wsqueue.blocks_around(s.after + 1, s.after + 1) b,
            LATERAL (SELECT * FROM wsqueue.message WHERE id = -b.id AND queue = s.queue OFFSET 0) m
        WHERE b.id <= s.after
        UNION ALL
        (SELECT * FROM wsqueue.message m
         WHERE id < -s.after AND id >= -s.through AND queue = s.queue AND (s.key IS NULL OR (
             keyed AND (SELECT strpos(b.key::text COLLATE "C", needle) > 0 FROM wsqueue.block b WHERE b.id = -m.id)
         ))
         ORDER BY id DESC)
    LOOP
        CONTINUE WHEN -e.id > s.through;
        template.state := CASE WHEN e.id = ANY (running) THEN 'running' ELSE 'ready' END;
        template.queued_at := e.queued_at;
        CONTINUE WHEN template.state <> s.state;
        SELECT * INTO k FROM wsqueue.block WHERE id = -e.id;
        e.positions := e.positions - wsqueue.positions_of(e, ARRAY(
            SELECT unnest(ids) FROM wsqueue.receipt WHERE entry = e.id AND queue = s.queue
        ));
        matches := matches || wsqueue.find_in_block(s, k, e.positions, template, NULL, NULL);
        s := wsqueue.narrowed(s, matches);
    END LOOP;
    RETURN matches;
END
$$;

-- At least the first `most` that are in the history.
CREATE OR REPLACE FUNCTION wsqueue.find_handled(s wsqueue.search) RETURNS wsqueue.found[]
LANGUAGE plpgsql STABLE SET enable_bitmapscan = on AS $$
DECLARE
    matches wsqueue.found[] := '{}';
    template wsqueue.found;
    candidate record;
    h wsqueue.history;
BEGIN
    template.state := 'handled';
    FOR candidate IN
        (SELECT ctid, id FROM wsqueue.history
         WHERE s.key IS NOT NULL AND key_hashes @> ARRAY[wsqueue.key_hash(s.queue, s.key)] AND last_id > s.after ORDER BY id)
        UNION ALL
        SELECT ctid, id FROM wsqueue.history
        WHERE s.key IS NULL AND last_id > id AND int8range(id, last_id, '[]') @> s.after + 1 AND id <= s.after
          AND (queue = s.queue AND (ids IS NULL OR s.through > s.after + 1 OR s.through = ANY (ids))) IS TRUE
        UNION ALL
        (SELECT ctid, id FROM wsqueue.history
         WHERE s.key IS NULL AND count > 0 AND queue = s.queue AND id > s.after AND (last_at < s.since) IS NOT TRUE
         ORDER BY queue, id)
    LOOP
        EXIT WHEN candidate.id > s.through;
        SELECT * INTO h FROM wsqueue.history WHERE ctid = candidate.ctid;
        CONTINUE WHEN h.queue <> s.queue OR h.expires <= clock_timestamp();
        template.finished_at := h.finished_at;
        -- Decompressed once, and not for each message.
        h.failures := h.failures || '{}';
        h.results := h.results || '{}';
        matches := matches || wsqueue.find_in_block(s, ROW(
            h.id, h.last_id, h.published_at, h.last_at, h.count, h.size, h.packable, h.ids, h.times, h.common, h.type, h.key,
            h.dedupe_id, h.priority, h.schema_version, h.is_bytes, h.tenant, h.metadata, h.payloads, false, NULL, NULL, NULL, NULL
        ), h.positions, template, h.failures, h.results);
        s := wsqueue.narrowed(s, matches);
    END LOOP;
    RETURN matches;
END
$$;

-- In the order of ids. Of a message that was rewound, it gives only the latest that matches. All of these functions
-- are STABLE and so share one snapshot, or a message that moves from one place to another could be missed.
CREATE OR REPLACE FUNCTION wsqueue.find(s wsqueue.search) RETURNS SETOF wsqueue.found
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET enable_hashjoin = off SET enable_mergejoin = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    running bigint[] := ARRAY(SELECT unnest(ids) FROM wsqueue.consumers(s.queue));
    matches wsqueue.found[] := '{}';
BEGIN
    IF s.state IS DISTINCT FROM 'handled' THEN
        matches := ARRAY(SELECT f FROM wsqueue.find_rows(s, running) f);
    END IF;
    IF s.state IS NULL OR s.state IN ('ready', 'running') THEN
        matches := matches || wsqueue.find_packed(wsqueue.narrowed(s, matches), running);
    END IF;
    IF s.state IS NULL OR s.state = 'handled' THEN
        matches := matches || wsqueue.find_handled(wsqueue.narrowed(s, matches));
    END IF;
    RETURN QUERY SELECT DISTINCT ON (id) * FROM unnest(matches) ORDER BY id, finished_at DESC NULLS FIRST LIMIT s.most;
END
$$;
