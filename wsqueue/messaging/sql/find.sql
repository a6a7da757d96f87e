-- Finding messages in any state: as rows, packed in entries, in the history, or in a stream. Nothing here writes or locks.

-- The messages with an id above `after` and up to `through` that meet each other condition that is not null. `error`
-- is text in the first line of any of its errors. With the state 'kept', `queue` names a stream. `cut` shortens payloads.
-- `most_candidates` is for a search that goes in steps: see wsqueue.search_horizon.
CREATE TYPE wsqueue.search AS (
    queue text, after bigint, through bigint, key text, type text, state text, since timestamptz, most integer,
    error text, error_group bigint, error_line bigint, cut integer, most_candidates integer
);

CREATE TYPE wsqueue.found AS (
    payload text, is_bytes boolean, type text, key text, metadata text, dedupe_id text, priority integer,
    schema_version integer, error text, tenant text, id bigint, attempts integer, deferrals integer,
    published_at timestamptz, state text, queued_at timestamptz, due timestamptz, errors text[], finished_at timestamptz,
    result text
);

-- The rows that may match, by the narrowest index that the search allows. Null if there is none, or they are too many.
CREATE OR REPLACE FUNCTION wsqueue.candidates(s wsqueue.search, running bigint[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    ids bigint[];
BEGIN
    IF s.state = 'running' THEN
        RETURN running;
    ELSIF s.through - s.after <= 1 THEN
        RETURN ARRAY[s.through];
    ELSIF s.key IS NOT NULL THEN
        ids := ARRAY(
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND key = s.key COLLATE "C" AND state IN ('retry', 'dead')
            UNION ALL
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND key = s.key COLLATE "C" AND state = 'delayed'
            UNION ALL
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND key = s.key COLLATE "C" AND state IN ('ready', 'parked')
              AND (s.state <> 'ready') IS NOT TRUE
            LIMIT s.most_candidates
        );
    ELSIF s.error_line IS NOT NULL THEN
        ids := ARRAY(
            SELECT id FROM wsqueue.message
            WHERE queue = s.queue AND state = 'dead' AND error_group = s.error_group AND error_line = s.error_line
            LIMIT s.most_candidates
        );
    ELSIF s.error_group IS NOT NULL THEN
        ids := ARRAY(
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND state = 'dead' AND error_group = s.error_group
            LIMIT s.most_candidates
        );
    ELSIF s.state IN ('delayed', 'retry', 'dead') THEN
        ids := ARRAY(
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND state = s.state::wsqueue.state AND due IS NOT NULL
            LIMIT s.most_candidates
        );
    ELSIF s.most_candidates IS NOT NULL THEN  -- the primary key would lead a small queue through the rows of the large ones
        ids := ARRAY(
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND state = 'ready'
            UNION ALL
            SELECT id FROM wsqueue.message WHERE queue = s.queue AND due IS NOT NULL AND (s.state IS NULL OR state = 'parked')
            LIMIT s.most_candidates
        );
    END IF;
    RETURN CASE WHEN cardinality(ids) = s.most_candidates THEN NULL ELSE ids END;
END
$$;

-- Whether any of the lines has this text. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.mentions(lines text[], wanted text) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT coalesce(strpos(array_to_string(lines, chr(10)) COLLATE "C", wanted) > 0, false)
$$;

-- The first `most` that are rows.
CREATE OR REPLACE FUNCTION wsqueue.find_rows(s wsqueue.search, running bigint[]) RETURNS SETOF wsqueue.found
LANGUAGE plpgsql STABLE AS $$
DECLARE
    candidates bigint[] := wsqueue.candidates(s, running);
BEGIN
    RETURN QUERY
    SELECT CASE WHEN s.cut IS NULL THEN m.payload ELSE substr(m.payload, 1, s.cut) END,
           m.is_bytes, m.type, m.key::text COLLATE "default", m.metadata, m.dedupe_id, m.priority, m.schema_version, m.error,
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
      AND (s.error_group IS NULL OR m.error_group = s.error_group AND (m.error_line <> s.error_line) IS NOT TRUE) IS TRUE
      AND (s.error IS NULL OR wsqueue.mentions(m.errors || split_part(m.error, chr(10), 1), s.error))
    LIMIT s.most;
END
$$;

-- Those among these messages of a block. `template` has the fields that a block does not.
CREATE OR REPLACE FUNCTION wsqueue.find_in_block(
    s wsqueue.search, k wsqueue.block, positions int4multirange, template wsqueue.found, failures jsonb, results jsonb
) RETURNS wsqueue.found[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- Much quicker than expanding the block.
    IF (s.error IS NOT NULL AND failures IS NULL) OR (k.type IS NULL AND k.common->>'type' <> s.type) THEN
        RETURN '{}';
    ELSIF s.type IS NOT NULL AND k.type IS NOT NULL THEN
        IF NOT EXISTS (SELECT FROM json_array_elements_text(k.type) type WHERE type = s.type) THEN
            RETURN '{}';
        END IF;
    END IF;
    positions := positions * wsqueue.matching(k, NULL, s.since, NULL, s.key);
    RETURN ARRAY(
        SELECT ROW(
            CASE WHEN s.cut IS NULL THEN m.payload ELSE substr(m.payload, 1, s.cut) END,
            m.is_bytes, m.type, m.key, m.metadata, m.dedupe_id, m.priority, m.schema_version,
            failures->m.id::text->1->>-1, m.tenant, m.id, coalesce((failures->m.id::text->0)::integer, 0), 0, m.published_at,
            template.state, template.queued_at, NULL, ARRAY(SELECT jsonb_array_elements_text(failures->m.id::text->1)),
            template.finished_at, results->>m.id::text
        )::wsqueue.found
        FROM wsqueue.block_messages(k, positions) m
        WHERE positions <> '{}' AND m.id > s.after AND m.id <= s.through AND (s.type IS NULL OR m.type = s.type)
          AND (s.error IS NULL OR wsqueue.mentions(ARRAY(SELECT jsonb_array_elements_text(failures->m.id::text->1)), s.error))
        LIMIT s.most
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

-- At least the first `most` that a stream keeps.
CREATE OR REPLACE FUNCTION wsqueue.find_kept(s wsqueue.search) RETURNS wsqueue.found[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    matches wsqueue.found[] := '{}';
    template wsqueue.found;
    k wsqueue.block;
BEGIN
    template.state := 'kept';
    s.since := greatest(s.since, wsqueue.kept_since(wsqueue.find_stream(s.queue)));
    FOR k IN
        SELECT * FROM wsqueue.blocks_around(s.after + 1, s.after + 1) WHERE stream = s.queue AND id <= s.after
        UNION ALL
        SELECT * FROM wsqueue.blocks_by_id(s.queue, s.after + 1, s.through)
    LOOP
        EXIT WHEN k.id > s.through;
        matches := matches || wsqueue.find_in_block(s, k, wsqueue.all_of(k), template, NULL, NULL);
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
    running bigint[] := wsqueue.running_ids(s.queue);
    matches wsqueue.found[] := '{}';
BEGIN
    IF s.state = 'kept' THEN
        matches := wsqueue.find_kept(s);
    ELSIF s.state IS DISTINCT FROM 'handled' THEN
        matches := ARRAY(SELECT f FROM wsqueue.find_rows(s, running) f);
    END IF;
    IF s.error IS NULL AND (s.state IS NULL OR s.state IN ('ready', 'running')) THEN
        matches := matches || wsqueue.find_packed(wsqueue.narrowed(s, matches), running);
    END IF;
    IF s.state IS NULL OR s.state = 'handled' THEN
        matches := matches || wsqueue.find_handled(wsqueue.narrowed(s, matches));
    END IF;
    RETURN QUERY SELECT DISTINCT ON (id) * FROM unnest(matches) ORDER BY id, finished_at DESC NULLS FIRST LIMIT s.most;
END
$$;

-- The id up to which one step of a search should go, so that it looks at no more than about `effort` messages in each of
-- the places above. Null if it can go to the end. Opening a block counts as 30 messages.
CREATE OR REPLACE FUNCTION wsqueue.search_horizon(s wsqueue.search, effort integer) RETURNS bigint
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    horizon bigint;
BEGIN
    IF s.state = 'kept' THEN
        RETURN id FROM (
            SELECT id, sum(count + 30) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS spent
            FROM wsqueue.blocks_by_id(s.queue, s.after + 1, s.through)
        ) blocks WHERE spent > effort LIMIT 1;
    END IF;
    IF s.state IS DISTINCT FROM 'handled' AND wsqueue.candidates(s, '{}') IS NULL THEN
        horizon := (SELECT id FROM wsqueue.message WHERE id > s.after AND queue = s.queue ORDER BY id OFFSET effort LIMIT 1);
    END IF;
    IF s.error IS NULL AND (s.state IS NULL OR s.state = 'ready') THEN
        horizon := least(horizon, (
            SELECT -id FROM (
                SELECT id, sum(packed + 30) OVER (ORDER BY id DESC ROWS UNBOUNDED PRECEDING) AS spent
                FROM wsqueue.message WHERE id < -s.after AND queue = s.queue
            ) entries WHERE spent > effort * 4 LIMIT 1  -- most are passed over without being expanded
        ));
    END IF;
    IF s.key IS NULL AND (s.state IS NULL OR s.state = 'handled') THEN
        horizon := least(horizon, (
            SELECT id FROM (
                SELECT id, sum(count + 30) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS spent
                FROM wsqueue.history WHERE count > 0 AND queue = s.queue AND id > s.after
            ) blocks WHERE spent > effort LIMIT 1
        ));
    END IF;
    RETURN horizon;
END
$$;
