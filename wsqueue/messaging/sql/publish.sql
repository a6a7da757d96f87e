-- Publishing.

-- Commits that notify pass through one lock, one at a time. So of the publishers that overlap, only one notifies, and
-- consumers poll quickly for a moment afterwards. A caller's transaction may stay open for long, so it notifies only on
-- behalf of those that publish within the same 10 ms.
CREATE OR REPLACE FUNCTION wsqueue.announce(queue text, brief boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    topic text := 'queue:' || queue;
    slot integer := 0;
BEGIN
    IF NOT brief THEN
        -- A transaction that has taken a lock before just notifies, or a long one would pile locks up.
        IF current_setting('wsqueue_transaction.announced', true) = 'on' THEN
            PERFORM wsqueue.notify(topic);
            RETURN;
        END IF;
        slot := 1 + (extract(epoch FROM clock_timestamp()) * 100)::bigint % 1000000;
    END IF;
    IF pg_try_advisory_xact_lock(hashtext('wsqueue.' || topic), slot) THEN
        PERFORM set_config('wsqueue_transaction.announced', 'on', true), wsqueue.notify(topic);
    END IF;
END
$$;

-- Remembers the dedupe ids of these batches, and returns those that the queue had not seen lately. Null stands for
-- all, from an ingest that has checked its ids and logs them itself (ingest/sql/batch.sql).
CREATE OR REPLACE FUNCTION wsqueue.remember_ids(into_queue text, batches wsqueue.batch[], dedupe_window float8)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    unseen text[];
    ingest_ids text := coalesce(current_setting('wsqueue_transaction.ingest_ids', true), '');
BEGIN
    IF ingest_ids = 'logged' THEN
        RETURN NULL;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(wsqueue.dedupe_lock(into_queue));
    -- In sorted order, so that two publishers cannot wait for each other.
    WITH remembered AS (
        INSERT INTO wsqueue.dedupe AS d
        SELECT into_queue, given, moment + make_interval(secs => dedupe_window)
        FROM unnest(batches) b, json_array_elements_text(b.dedupe_id) given
        WHERE given IS NOT NULL ORDER BY given COLLATE "C"
        ON CONFLICT ON CONSTRAINT dedupe_pkey DO UPDATE SET expires = excluded.expires WHERE d.expires <= moment
        RETURNING d.dedupe_id
    )
    SELECT coalesce(array_agg(r.dedupe_id), '{}') INTO unseen FROM remembered r;
    IF ingest_ids = '' AND EXISTS (SELECT FROM wsqueue.ingest WHERE id_scope = into_queue) THEN
        unseen := wsqueue.not_in_id_log(into_queue, unseen);
    END IF;
    RETURN unseen;
END
$$;

-- Stores a batch as a block with one entry. Returns how many of its messages are no duplicates.
CREATE OR REPLACE FUNCTION wsqueue.store_block(into_queue text, b wsqueue.batch, unseen text[]) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    fresh int4multirange := int4multirange(int4range(1, b.count + 1));
BEGIN
    IF b.dedupe_id IS NOT NULL AND unseen IS NOT NULL THEN
        SELECT range_agg(int4range(n::integer, n::integer + 1)) INTO fresh
        FROM json_array_elements_text(b.dedupe_id) WITH ORDINALITY m (given, n)
        WHERE given IS NULL OR given IN (SELECT unnest(unseen));
        IF fresh IS NULL THEN
            RETURN 0;
        END IF;
    END IF;
    PERFORM wsqueue.insert_entry(wsqueue.insert_block(b), into_queue, fresh);
    RETURN wsqueue.count_of(fresh);
END
$$;

-- Stores messages in the order given. A dedupe_id must not repeat, nor be in `common`. A message with an `error` is
-- stored as a dead letter. A batch that is to be packed has no error, no `due_at` and one priority. `brief` says that the
-- transaction commits at once.
CREATE OR REPLACE FUNCTION wsqueue.store(
    into_queue text, batches wsqueue.batch[], dedupe_window float8, notify boolean, brief boolean,
    due_at timestamptz DEFAULT NULL, OUT stored bigint, OUT last_id bigint
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    -- Before any number is drawn: wsqueue.find_publishers knows a publisher by its transaction id.
    xid xid8 := pg_current_xact_id();
    b wsqueue.batch;
    unseen text[];
    added integer;
    drawn_id bigint;
BEGIN
    stored := 0;
    FOREACH b IN ARRAY batches LOOP
        IF b.dedupe_id IS NOT NULL AND unseen IS NULL THEN
            unseen := wsqueue.remember_ids(into_queue, batches, dedupe_window);
        END IF;
        IF b.pack THEN
            added := wsqueue.store_block(into_queue, b, unseen);
        ELSIF b.count = 1 AND due_at IS NULL AND b.common->'error' IS NULL AND num_nonnulls(
            b.is_bytes, b.type, b.key, b.metadata, b.dedupe_id, b.priority, b.schema_version, b.error, b.tenant
        ) = 0 THEN
            -- The usual single publish, all in `common`. Setting up wsqueue.expand would take longer than the INSERT.
            drawn_id := nextval('wsqueue.message_seq');
            INSERT INTO wsqueue.message (
                id, seq, queued_at, state, queue, payload, is_bytes, type, key, metadata, priority, schema_version, tenant
            )
            SELECT drawn_id, drawn_id, clock_timestamp(), 'ready', into_queue, b.payloads, m.*
            FROM json_to_record(b.common) m (
                is_bytes boolean, type text, key text, metadata text, priority integer, schema_version integer, tenant text
            );
            added := 1;
        ELSE
            -- A time that has passed still makes the message delayed, or it would pass an earlier one with that time.
            INSERT INTO wsqueue.message (
                id, seq, queued_at, due, state, queue,
                payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, error, tenant,
                error_group, error_line
            )
            SELECT m.drawn, m.drawn, clock_timestamp(),
                   CASE WHEN m.error IS NOT NULL THEN clock_timestamp() WHEN due_at IS NOT NULL THEN greatest(due_at, clock_timestamp()) END,
                   CASE WHEN m.error IS NOT NULL THEN 'dead'::wsqueue.state WHEN due_at IS NULL THEN 'ready' ELSE 'delayed' END,
                   into_queue, m.payload, m.is_bytes, m.type, m.key, m.metadata, m.dedupe_id, m.priority, m.schema_version,
                   m.error, m.tenant, wsqueue.error_group(m.error), wsqueue.error_line(m.error)
            FROM (
                SELECT nextval('wsqueue.message_seq') AS drawn, * FROM wsqueue.expand(b)
                WHERE dedupe_id IS NULL OR unseen IS NULL OR dedupe_id IN (SELECT unnest(unseen))
            ) m;
            GET DIAGNOSTICS added = ROW_COUNT;
        END IF;
        stored := stored + added;
    END LOOP;
    IF stored > 0 THEN
        last_id := currval('wsqueue.message_seq');
        IF notify THEN
            PERFORM wsqueue.announce(into_queue, brief);
        END IF;
    END IF;
END
$$;

-- Checks a message that comes from SQL, and returns it as a batch. The payload is json, jsonb, JSON text or bytea.
CREATE OR REPLACE FUNCTION wsqueue.single(
    noun text, destination text, type text, payload anycompatible, key text, priority integer, dedupe_id text,
    schema_version integer, metadata jsonb, tenant text, delay interval
) RETURNS wsqueue.batch LANGUAGE plpgsql AS $$
DECLARE
    is_bytes boolean := pg_typeof(payload) = 'bytea'::regtype;
    body text := payload::text;
    fault text;
    b wsqueue.batch;
BEGIN
    fault := CASE
        WHEN (length(destination) BETWEEN 1 AND 128 AND destination !~ '[[:cntrl:]]') IS NOT TRUE
            THEN noun || ' must have 1 to 128 printable characters'
        WHEN (length(type) BETWEEN 1 AND 128 AND type !~ '[[:cntrl:]]') IS NOT TRUE
            THEN 'type must have 1 to 128 printable characters'
        WHEN length(key) NOT BETWEEN 1 AND 512 THEN 'key must have 1 to 512 characters'
        WHEN length(dedupe_id) NOT BETWEEN 1 AND 512 THEN 'dedupe_id must have 1 to 512 characters'
        WHEN length(tenant) NOT BETWEEN 1 AND 512 THEN 'tenant must have 1 to 512 characters'
        WHEN priority IS NULL OR schema_version IS NULL THEN 'priority and schema_version must not be NULL'
        WHEN jsonb_typeof(metadata) <> 'object' THEN 'metadata must be a JSON object'
        WHEN delay > '1000000000 seconds' THEN 'delay must be at most 1,000,000,000 seconds'
        WHEN body IS NULL THEN 'payload is NULL; the JSON null is written ''null'''
        WHEN octet_length(body) > CASE WHEN is_bytes THEN 2 + 2 * 67108864 ELSE 67108864 END
            THEN 'payload is larger than 64 MiB'
    END;
    IF fault IS NOT NULL THEN
        RAISE 'cannot publish: %', fault USING ERRCODE = 'invalid_parameter_value';
    END IF;
    b.count := 1;
    b.pack := false;
    b.payloads := CASE WHEN is_bytes THEN replace(encode(body::bytea, 'base64'), chr(10), '') ELSE body::json::text END;
    b.common := json_build_object(
        'type', type, 'key', key, 'priority', priority, 'schema_version', schema_version, 'metadata', metadata::text,
        'is_bytes', is_bytes, 'tenant', tenant
    );
    b.dedupe_id := CASE WHEN dedupe_id IS NOT NULL THEN json_build_array(dedupe_id) END;
    RETURN b;
END
$$;

-- Publishing for triggers and other languages. Returns the message's id, or null for a duplicate.
CREATE OR REPLACE FUNCTION wsqueue.publish(
    queue text, type text, payload anycompatible, key text DEFAULT NULL, priority integer DEFAULT 0,
    delay interval DEFAULT NULL, dedupe_id text DEFAULT NULL, schema_version integer DEFAULT 1,
    metadata jsonb DEFAULT NULL, dedupe_window interval DEFAULT '1 hour', tenant text DEFAULT NULL, name text DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN last_id FROM wsqueue.store_named(
        queue,
        ARRAY[wsqueue.single('queue', queue, type, payload, key, priority, dedupe_id, schema_version, metadata, tenant, delay)],
        extract(epoch FROM dedupe_window), true, false, clock_timestamp() + nullif(delay, '0'), name
    );
END
$$;
