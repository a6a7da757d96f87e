-- Many messages as one value, column by column, and back.

-- A field that is the same in all of the messages is in `common`, and each other one is a JSON array. `payloads` and
-- `metadata` are joined by U+001E instead. `pack` says that an entry may stand for them. `ids` and `times` are null until
-- the messages are stored.
CREATE TYPE wsqueue.batch AS (
    count integer, pack boolean, ids bigint[], times timestamptz[], common json, payloads text, is_bytes json, type json,
    key json, metadata text, dedupe_id json, priority json, schema_version json, error json, tenant json
);

-- One message of a batch. `pos` counts from 1.
CREATE TYPE wsqueue.item AS (
    pos integer, id bigint, published_at timestamptz, payload text, is_bytes boolean, type text, key text, metadata text,
    dedupe_id text, priority integer, schema_version integer, error text, tenant text
);

-- The batch's messages, in order. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.expand(b wsqueue.batch) RETURNS SETOF wsqueue.item
LANGUAGE sql STABLE AS $$
    SELECT m.pos, m.id, m.published_at, coalesce(m.payload, ''), coalesce(m.is_bytes::boolean, same.is_bytes),
           coalesce(m.type, same.type), coalesce(m.key, same.key), coalesce(m.metadata, same.metadata),
           coalesce(m.dedupe_id, same.dedupe_id), coalesce(m.priority::integer, same.priority),
           coalesce(m.schema_version::integer, same.schema_version), coalesce(m.error, same.error),
           coalesce(m.tenant, same.tenant)
    FROM json_to_record(b.common) same (
        is_bytes boolean, type text, key text, metadata text, dedupe_id text, priority integer, schema_version integer,
        error text, tenant text
    ), ROWS FROM (
        generate_series(1, b.count), unnest(b.ids), unnest(b.times), string_to_table(b.payloads COLLATE "C", chr(30)),
        json_array_elements_text(b.is_bytes), json_array_elements_text(b.type), json_array_elements_text(b.key),
        string_to_table(b.metadata COLLATE "C", chr(30), ''), json_array_elements_text(b.dedupe_id),
        json_array_elements_text(b.priority), json_array_elements_text(b.schema_version),
        json_array_elements_text(b.error), json_array_elements_text(b.tenant)
    ) m (pos, id, published_at, payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, error, tenant)
$$;

-- The reverse of wsqueue.expand.
CREATE OR REPLACE FUNCTION wsqueue.pack(items wsqueue.item[]) RETURNS wsqueue.batch
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ROW(
        count(*), min(priority) = max(priority) AND count(tenant) + count(error) = 0,
        array_agg(id) FILTER (WHERE id IS NOT NULL), array_agg(published_at) FILTER (WHERE id IS NOT NULL),
        json_build_object(
            'is_bytes', bool_and(is_bytes), 'type', min(type COLLATE "C"), 'priority', min(priority),
            'schema_version', min(schema_version)
        ),
        string_agg(payload, chr(30)),
        CASE WHEN bool_or(is_bytes) <> bool_and(is_bytes) THEN json_agg(is_bytes) END,
        CASE WHEN min(type COLLATE "C") <> max(type COLLATE "C") THEN json_agg(type) END,
        CASE WHEN count(key) > 0 THEN json_agg(key) END,
        CASE WHEN count(metadata) > 0 THEN string_agg(coalesce(metadata, ''), chr(30)) END,
        CASE WHEN count(dedupe_id) > 0 THEN json_agg(dedupe_id) END,
        CASE WHEN min(priority) <> max(priority) THEN json_agg(priority) END,
        CASE WHEN min(schema_version) <> max(schema_version) THEN json_agg(schema_version) END,
        CASE WHEN count(error) > 0 THEN json_agg(error) END,
        CASE WHEN count(tenant) > 0 THEN json_agg(tenant) END
    )::wsqueue.batch FROM unnest(items);
END
$$;
