-- History: handled messages that stay findable for a time. They are recorded in the transaction that removes them.
--
-- `kept` is null for a consumer that keeps nothing. Else it has `seconds`, and if there are any `results`: by id, the
-- JSON text that the handler returned.

CREATE OR REPLACE FUNCTION wsqueue.key_hash(of_queue text, key text) RETURNS integer
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtext(of_queue || chr(31) || key COLLATE "C")
$$;

CREATE OR REPLACE FUNCTION wsqueue.record_block(of_queue text, k wsqueue.block, wanted int4multirange, failures jsonb, kept jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    INSERT INTO wsqueue.history
    SELECT of_queue, wanted, moment, moment + make_interval(secs => (kept->'seconds')::float8),
           CASE WHEN k.key IS NOT NULL THEN ARRAY(
               SELECT wsqueue.key_hash(of_queue, key) FROM json_array_elements_text(k.key) key WHERE key IS NOT NULL GROUP BY 1
           ) END,
           failures,
           CASE WHEN kept ? 'results' THEN (
               SELECT jsonb_object_agg(id, result) FROM (
                   SELECT coalesce(m.id, k.id + m.pos - 1)::text AS id
                   FROM ROWS FROM (generate_series(1, k.count), unnest(k.ids)) m (pos, id) WHERE wanted @> m.pos
               ) own, jsonb_extract_path(kept, 'results', id) result  -- the operator -> would copy all the results
               WHERE result IS NOT NULL
           ) END,
           (k).*;
END
$$;

-- Records these messages of an entry. The block is copied as it is, unless most of it would be waste.
CREATE OR REPLACE FUNCTION wsqueue.record_packed(e wsqueue.message, wanted int4multirange, kept jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    k wsqueue.block;
BEGIN
    IF wanted = '{}' THEN
        RETURN;
    END IF;
    SELECT * INTO k FROM wsqueue.block WHERE id = -e.id;
    IF wsqueue.count_of(wanted) * 2 < k.count THEN
        k := wsqueue.make_block(wsqueue.pack(ARRAY(SELECT m FROM wsqueue.block_messages(k, wanted) m)));
        wanted := wsqueue.all_of(k);
    END IF;
    PERFORM wsqueue.record_block(e.queue, k, wanted, NULL, kept);
END
$$;

-- Records rows that have been deleted, in blocks of about 1 MiB. A search for an id reads each block whose ids lie around
-- it, and tenants, priorities and delays bring distant ids together. So a block spans at most 4,096.
CREATE OR REPLACE FUNCTION wsqueue.record_rows(of_queue text, deleted wsqueue.message[], kept jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    part record;
    k wsqueue.block;
BEGIN
    FOR part IN
        SELECT array_agg(ROW(
                   NULL, id, coalesce(published_at, queued_at), payload, is_bytes, type, key, metadata, dedupe_id, priority,
                   schema_version, NULL, tenant
               )::wsqueue.item ORDER BY id) AS items,
               jsonb_object_agg(id, jsonb_build_array(attempts, wsqueue.errors_of(errors, attempts, error)))
                   FILTER (WHERE attempts > 0 OR errors IS NOT NULL) AS failures
        FROM (
            SELECT *, sum(wsqueue.size_of(NULL, payload, metadata)) OVER (ORDER BY id) / 1048576 AS part FROM unnest(deleted)
        ) m
        GROUP BY m.part, m.id / 4096
    LOOP
        k := wsqueue.make_block(wsqueue.pack(part.items));
        PERFORM wsqueue.record_block(of_queue, k, wsqueue.all_of(k), part.failures, kept);
    END LOOP;
END
$$;

-- A message that failed under version 0.1.0 has only its latest error.
CREATE OR REPLACE FUNCTION wsqueue.errors_of(errors text[], attempts integer, error text) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(errors, CASE WHEN attempts > 0 THEN ARRAY[split_part(error, chr(10), 1)] ELSE '{}' END)
$$;

-- Deletes the rows of handled messages, and returns how many were there.
CREATE OR REPLACE FUNCTION wsqueue.finish_rows(of_queue text, row_ids bigint[], kept jsonb) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    count integer;
    deleted wsqueue.message[];
BEGIN
    IF kept IS NULL THEN
        DELETE FROM wsqueue.message WHERE id = ANY (row_ids) AND queue = of_queue;
        GET DIAGNOSTICS count = ROW_COUNT;
        RETURN count;
    END IF;
    WITH gone AS (DELETE FROM wsqueue.message m WHERE id = ANY (row_ids) AND queue = of_queue RETURNING m)
    SELECT ARRAY(SELECT m FROM gone) INTO deleted;
    PERFORM wsqueue.record_rows(of_queue, deleted, kept);
    RETURN cardinality(deleted);
END
$$;
