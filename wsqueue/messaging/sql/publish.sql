-- Consumers and ingests call this as they get and renew their lease, which it must not hold up.
CREATE OR REPLACE FUNCTION wsqueue.forget_expired() RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '20ms' AS $$
BEGIN
    DELETE FROM wsqueue.dedupe WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM wsqueue.dedupe WHERE expires < now() ORDER BY expires LIMIT 50000 FOR UPDATE SKIP LOCKED
    ));
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END
$$;

-- Commits that notify pass through one lock, one at a time. So of the publishers that overlap, only one notifies, and
-- consumers poll quickly for a moment afterwards. A caller's transaction may stay open for long, and therefore speaks
-- only for those that publish within the same 10 ms.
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

-- Stores messages in the order given. `payloads` are joined by U+001E, which neither JSON nor base64 can hold. A field
-- that is the same in all of them is in `common`. Each other one comes as a JSON array, except that `metadata` is joined
-- like the payloads. No dedupe_id may repeat. A message with an `error` is stored as a dead letter.
CREATE OR REPLACE FUNCTION wsqueue.store(
    into_queue text, payloads text, common json, dedupe_window float8, notify boolean, brief boolean,
    due_at timestamptz DEFAULT NULL, type json DEFAULT NULL, key json DEFAULT NULL, dedupe_id json DEFAULT NULL,
    priority json DEFAULT NULL, schema_version json DEFAULT NULL, metadata text DEFAULT NULL,
    is_bytes json DEFAULT NULL, error json DEFAULT NULL,
    OUT stored bigint, OUT last_id bigint
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
    moment timestamptz := clock_timestamp();
    same wsqueue.message := json_populate_record(NULL::wsqueue.message, common);
    unseen text[];
BEGIN
    IF dedupe_id IS NOT NULL OR same.dedupe_id IS NOT NULL THEN
        -- In sorted order, so that two batches cannot wait for each other.
        WITH remembered AS (
            INSERT INTO wsqueue.dedupe AS d
            SELECT into_queue, given, moment + make_interval(secs => dedupe_window)
            FROM json_array_elements_text(coalesce(dedupe_id, json_build_array(same.dedupe_id))) given
            WHERE given IS NOT NULL ORDER BY given COLLATE "C"
            ON CONFLICT ON CONSTRAINT dedupe_pkey DO UPDATE SET expires = excluded.expires WHERE d.expires <= moment
            RETURNING d.dedupe_id
        )
        SELECT array_agg(r.dedupe_id) INTO unseen FROM remembered r;
    END IF;
    IF due_at < moment THEN
        due_at := moment;  -- and still delayed, or it would pass an earlier one that was due at the same time
    END IF;

    INSERT INTO wsqueue.message (
        id, seq, queued_at, due, state, queue,
        payload, type, key, dedupe_id, priority, schema_version, metadata, is_bytes, error
    )
    SELECT n.id, n.id, moment, CASE WHEN n.error IS NULL THEN due_at ELSE moment END,
           CASE WHEN n.error IS NOT NULL THEN 'dead'::wsqueue.state WHEN due_at IS NULL THEN 'ready' ELSE 'delayed' END,
           into_queue, coalesce(n.payload, ''), coalesce(n.type, same.type), coalesce(n.key, same.key), n.dedupe_id,
           coalesce(n.priority::integer, same.priority), coalesce(n.schema_version::integer, same.schema_version),
           coalesce(n.metadata, same.metadata), coalesce(n.is_bytes::boolean, same.is_bytes), n.error
    FROM (
        SELECT nextval('wsqueue.message_seq') AS id, g.payload, g.type, g.key, g.priority, g.schema_version, g.metadata,
               g.is_bytes, coalesce(g.dedupe_id, same.dedupe_id) AS dedupe_id, coalesce(g.error, same.error) AS error
        FROM ROWS FROM (
            string_to_table(payloads COLLATE "C", chr(30)),
            generate_series(1, 1),  -- one empty payload splits into no rows at all
            json_array_elements_text(type), json_array_elements_text(key), json_array_elements_text(dedupe_id),
            json_array_elements_text(priority), json_array_elements_text(schema_version),
            string_to_table(metadata COLLATE "C", chr(30), ''),
            json_array_elements_text(is_bytes), json_array_elements_text(error)
        ) g (payload, first, type, key, dedupe_id, priority, schema_version, metadata, is_bytes, error)
        WHERE coalesce(g.dedupe_id, same.dedupe_id) IS NULL
           OR coalesce(g.dedupe_id, same.dedupe_id) IN (SELECT unnest(unseen))
    ) n;
    GET DIAGNOSTICS stored = ROW_COUNT;
    last_id := CASE WHEN stored > 0 THEN currval('wsqueue.message_seq') END;

    IF notify AND stored > 0 THEN
        PERFORM wsqueue.announce(into_queue, brief);
    END IF;
END
$$;

-- Publishing for triggers and other languages. The payload is json, jsonb, JSON text or bytea.
-- Returns the message's id, or null for a duplicate.
CREATE OR REPLACE FUNCTION wsqueue.publish(
    queue text, type text, payload anycompatible, key text DEFAULT NULL, priority integer DEFAULT 0,
    delay interval DEFAULT NULL, dedupe_id text DEFAULT NULL, schema_version integer DEFAULT 1,
    metadata jsonb DEFAULT NULL, dedupe_window interval DEFAULT '1 hour'
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    is_bytes boolean := pg_typeof(payload) = 'bytea'::regtype;
    body text := payload::text;
    fault text;
BEGIN
    fault := CASE
        WHEN (length(queue) BETWEEN 1 AND 128 AND queue !~ '[[:cntrl:]]') IS NOT TRUE
            THEN 'queue must have 1 to 128 printable characters'
        WHEN (length(type) BETWEEN 1 AND 128 AND type !~ '[[:cntrl:]]') IS NOT TRUE
            THEN 'type must have 1 to 128 printable characters'
        WHEN length(key) NOT BETWEEN 1 AND 512 THEN 'key must have 1 to 512 characters'
        WHEN length(dedupe_id) NOT BETWEEN 1 AND 512 THEN 'dedupe_id must have 1 to 512 characters'
        WHEN jsonb_typeof(metadata) <> 'object' THEN 'metadata must be a JSON object'
        WHEN delay > '1000000000 seconds' THEN 'delay must be at most 1,000,000,000 seconds'
        WHEN body IS NULL THEN 'payload is NULL; the JSON null is written ''null'''
        WHEN octet_length(body) > CASE WHEN is_bytes THEN 2 + 2 * 67108864 ELSE 67108864 END
            THEN 'payload is larger than 64 MiB'
    END;
    IF fault IS NOT NULL THEN
        RAISE 'cannot publish: %', fault USING ERRCODE = 'invalid_parameter_value';
    END IF;
    RETURN last_id FROM wsqueue.store(
        queue, CASE WHEN is_bytes THEN replace(encode(body::bytea, 'base64'), chr(10), '') ELSE body::json::text END,
        json_build_object(
            'type', type, 'key', key, 'dedupe_id', dedupe_id, 'priority', priority, 'schema_version', schema_version,
            'metadata', metadata::text, 'is_bytes', is_bytes
        ),
        extract(epoch FROM dedupe_window), true, false, clock_timestamp() + nullif(delay, '0')
    );
END
$$;
