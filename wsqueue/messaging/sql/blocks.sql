-- Blocks: many messages in one row.
--
-- A large publish is stored as blocks. For each, the queue gets one row in wsqueue.message, an *entry*, which stands in
-- the scan for the block's messages and lists their positions. An entry is always ready, and has one priority.
--
-- A consumer that is quick enough claims an entry whole, and later *settles* it, once: the entry and its block are
-- deleted, and the messages that are not finished by then are *unpacked* into ordinary rows. A slower consumer unpacks
-- the entry before it claims. So does anything else that singles a message out. Retries, dead letters, parking and
-- blame therefore know only ordinary rows.
--
-- A claimed entry never changes. A handler's transaction that finishes some of its messages writes a *receipt*.

-- Messages as a client sends them. A field that is the same in all of them is in `common`, and each other one is a JSON
-- array. `payloads` and `metadata` are joined by U+001E instead. `pack` asks for a block. `ids` is for stored ones.
CREATE TYPE wsqueue.batch AS (
    count integer, pack boolean, ids bigint[], common json, payloads text, is_bytes json, type json, key json,
    metadata text, dedupe_id json, priority json, schema_version json, error json
);

-- The batch's messages, in order. This function and the next three are inlined into their callers.
CREATE OR REPLACE FUNCTION wsqueue.expand(b wsqueue.batch) RETURNS TABLE (
    pos integer, id bigint, payload text, is_bytes boolean, type text, key text, metadata text, dedupe_id text,
    priority integer, schema_version integer, error text
) LANGUAGE sql STABLE AS $$
    SELECT m.pos, m.id, coalesce(m.payload, ''), coalesce(m.is_bytes::boolean, same.is_bytes),
           coalesce(m.type, same.type), coalesce(m.key, same.key), coalesce(m.metadata, same.metadata),
           coalesce(m.dedupe_id, same.dedupe_id), coalesce(m.priority::integer, same.priority),
           coalesce(m.schema_version::integer, same.schema_version), coalesce(m.error, same.error)
    FROM json_to_record(b.common) same (
        is_bytes boolean, type text, key text, metadata text, dedupe_id text, priority integer, schema_version integer,
        error text
    ), ROWS FROM (
        generate_series(1, b.count), unnest(b.ids), string_to_table(b.payloads COLLATE "C", chr(30)),
        json_array_elements_text(b.is_bytes), json_array_elements_text(b.type), json_array_elements_text(b.key),
        string_to_table(b.metadata COLLATE "C", chr(30), ''), json_array_elements_text(b.dedupe_id),
        json_array_elements_text(b.priority), json_array_elements_text(b.schema_version),
        json_array_elements_text(b.error)
    ) m (pos, id, payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, error)
$$;

-- These messages of the entry's block, as the rows that unpacking makes of them.
CREATE OR REPLACE FUNCTION wsqueue.entry_messages(e wsqueue.message, wanted int4multirange) RETURNS TABLE (
    id bigint, payload text, is_bytes boolean, type text, key text, metadata text, dedupe_id text, schema_version integer
) LANGUAGE sql STABLE AS $$
    SELECT coalesce(m.id, -e.id + m.pos - 1), m.payload, m.is_bytes, m.type, m.key, m.metadata, m.dedupe_id,
           m.schema_version
    FROM (
        SELECT ROW(
            count, true, ids, common, payloads, is_bytes, type, key, metadata, dedupe_id, NULL, schema_version, NULL
        )::wsqueue.batch AS contents
        FROM wsqueue.block WHERE id = -e.id OFFSET 0
    ) b, wsqueue.expand(b.contents) m
    WHERE wanted @> m.pos
$$;

CREATE OR REPLACE FUNCTION wsqueue.entry_ids(e wsqueue.message) RETURNS TABLE (pos integer, id bigint)
LANGUAGE sql STABLE AS $$
    SELECT m.pos, coalesce(m.id, b.id + m.pos - 1)
    FROM wsqueue.block b, ROWS FROM (generate_series(1, b.count), unnest(b.ids)) m (pos, id)
    WHERE b.id = -e.id AND e.positions @> m.pos
$$;

-- One row for each of the entry's messages that has a key.
CREATE OR REPLACE FUNCTION wsqueue.entry_keys(e wsqueue.message) RETURNS TABLE (pos integer, key text)
LANGUAGE sql STABLE AS $$
    SELECT m.pos::integer, m.key
    FROM wsqueue.block b, json_array_elements_text(b.key) WITH ORDINALITY m (key, pos)
    WHERE b.id = -e.id AND m.key IS NOT NULL AND e.positions @> m.pos::integer
$$;

CREATE OR REPLACE FUNCTION wsqueue.count_of(positions int4multirange) RETURNS integer
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN coalesce(sum(upper(r) - lower(r)), 0) FROM unnest(positions) r;
END
$$;

-- Turns these messages of an entry into ordinary rows, and returns the entry with what is left. With `finished`, that
-- is deleted too. Needs the queue's lock.
CREATE OR REPLACE FUNCTION wsqueue.unpack(e wsqueue.message, wanted int4multirange, finished boolean DEFAULT false)
RETURNS wsqueue.message LANGUAGE plpgsql AS $$
BEGIN
    IF wanted <> '{}' THEN
        INSERT INTO wsqueue.message (
            id, seq, queued_at, state, queue, priority, payload, is_bytes, type, key, metadata, dedupe_id, schema_version
        )
        SELECT m.id, e.seq + (m.id + e.id), e.queued_at, 'ready', e.queue, e.priority, m.payload, m.is_bytes, m.type,
               m.key, m.metadata, m.dedupe_id, m.schema_version
        FROM wsqueue.entry_messages(e, wanted) m;
    ELSIF NOT finished THEN
        RETURN e;
    END IF;
    IF finished OR wanted @> e.positions THEN
        DELETE FROM wsqueue.message WHERE id = e.id;
        DELETE FROM wsqueue.block WHERE id = -e.id;
        e.packed := 0;
    ELSE
        -- `woken` tells an ordered queue that rows now stand between the entry's messages.
        UPDATE wsqueue.message
        SET positions = positions - wanted, packed = wsqueue.count_of(positions - wanted), woken = true
        WHERE id = e.id RETURNING * INTO e;
    END IF;
    RETURN e;
END
$$;

-- Unpacks the entry's messages that have these keys.
CREATE OR REPLACE FUNCTION wsqueue.unpack_keys(e wsqueue.message, keys text[]) RETURNS wsqueue.message
LANGUAGE plpgsql AS $$
BEGIN
    RETURN wsqueue.unpack(e, (
        SELECT range_agg(int4range(pos, pos + 1)) FROM wsqueue.entry_keys(e) WHERE (key IN (SELECT unnest(keys))) IS TRUE
    ));
END
$$;

-- Ends a claimed entry, and returns how many messages it had. Those in `unfinished`, or with null all, become rows
-- unless they have a receipt. `ids` is that list, and `keys` has the key of each.
CREATE OR REPLACE FUNCTION wsqueue.settle_entry(
    entry_id bigint, unfinished bigint[], OUT size integer, OUT ids bigint[], OUT keys text[]
) LANGUAGE plpgsql AS $$
DECLARE
    e wsqueue.message;
    finished bigint[];
    wanted int4multirange;
BEGIN
    -- Waits for handlers' transactions that are writing a receipt, and keeps later ones from doing so.
    SELECT * INTO e FROM wsqueue.message WHERE id = entry_id FOR UPDATE;
    WITH received AS (DELETE FROM wsqueue.receipt r WHERE r.entry = entry_id RETURNING r.ids)
    SELECT array_agg(id) INTO finished FROM received, unnest(received.ids) id;
    size := coalesce(e.packed, 0);
    ids := coalesce(unfinished, ARRAY(SELECT id FROM wsqueue.entry_ids(e)));
    IF ids <> '{}' THEN
        SELECT range_agg(int4range(pos, pos + 1)) INTO wanted FROM wsqueue.entry_ids(e)
        WHERE (id IN (SELECT unnest(ids))) IS TRUE AND id NOT IN (SELECT unnest(finished));
    END IF;
    PERFORM wsqueue.unpack(e, wanted, finished => true);
    IF ids <> '{}' THEN
        keys := ARRAY(SELECT (SELECT m.key FROM wsqueue.message m WHERE m.id = given) FROM unnest(ids) given);
    END IF;
END
$$;

-- The keys of the messages in those of these rows that are entries.
CREATE OR REPLACE FUNCTION wsqueue.keys_in_entries(ids bigint[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT k.key FROM unnest(ids) given,
            LATERAL (SELECT m FROM wsqueue.message m WHERE m.id = given AND m.keyed OFFSET 0) e (entry),
            wsqueue.entry_keys(e.entry) k
        WHERE given < 0
    );
END
$$;

-- The blocks of entries that a consumer claimed in this turn. `positions` is null if the entry has all of its block.
CREATE OR REPLACE FUNCTION wsqueue.read_entries(me bigint, of_queue text, of_turn bigint, entry_ids bigint[])
RETURNS TABLE (
    entry bigint, size integer, positions integer[], count integer, ids bigint[], common text, payloads text,
    is_bytes text, type text, key text, metadata text, dedupe_id text, priority text, schema_version text, error text
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT e.id, e.packed_bytes,
           CASE WHEN e.packed < b.count THEN ARRAY(SELECT generate_series(lower(r), upper(r) - 1) FROM unnest(e.positions) r) END,
           b.count, b.ids, b.common::text, b.payloads, b.is_bytes::text, b.type::text, b.key::text, b.metadata,
           b.dedupe_id::text, NULL, b.schema_version::text, NULL
    FROM wsqueue.message e, LATERAL (SELECT * FROM wsqueue.block WHERE block.id = -e.id OFFSET 0) b
    WHERE e.id = ANY (entry_ids) AND EXISTS (SELECT FROM wsqueue.consumers(of_queue) c WHERE c.id = me AND c.turn = of_turn);
END
$$;
