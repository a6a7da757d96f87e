-- Publishing to a queue: wsqueue.store_one takes one message, and wsqueue.store takes batches.
--
-- What runs for each single message prefers assignments to PERFORM, because PL/pgSQL evaluates a plain expression without
-- starting the executor.

-- Commits that notify pass through one lock, one at a time. So of the publishers that overlap, only the one that gets an
-- advisory lock notifies, and consumers poll quickly for a moment afterwards. `brief` says that the transaction commits at
-- once. Any other may stay open for long, so its lock covers only those that publish within the same 10 ms: the first 22
-- characters of timeofday() end with the hundredths. Returns whether it has notified. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.try_announce(queue text, brief boolean) RETURNS boolean
LANGUAGE sql AS $$
    SELECT CASE WHEN pg_try_advisory_xact_lock(
        hashtext(textcat('wsqueue.queue:', queue)), CASE WHEN brief THEN 0 ELSE hashtext(left(timeofday(), 22)) END
    ) THEN wsqueue.notify(textcat('queue:', queue)) END IS NOT NULL
$$;

-- The same for a transaction that may publish any number of times. Once it has a lock it just notifies, or it would pile
-- locks up. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.announce(queue text, brief boolean) RETURNS boolean
LANGUAGE sql AS $$
    SELECT CASE
        WHEN NOT brief AND current_setting('wsqueue_transaction.announced', true) = 'on'
            THEN wsqueue.notify('queue:' || queue) IS NOT NULL
        WHEN wsqueue.try_announce(queue, brief)
            THEN CASE WHEN brief THEN true ELSE set_config('wsqueue_transaction.announced', 'on', true) IS NOT NULL END
        ELSE false
    END
$$;

-- A new message's id. The transaction gets its own id first, because wsqueue.find_publishers knows a publisher by that.
-- It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.draw_id() RETURNS bigint
LANGUAGE sql AS $$
    SELECT CASE WHEN pg_current_xact_id() IS NOT NULL THEN nextval('wsqueue.message_seq') END
$$;

-- Remembers the dedupe ids of these batches, and returns those that the queue had not seen lately. Null stands for
-- all, from an ingest that has checked its ids and logs them itself (ingest/sql/batch.sql).
CREATE OR REPLACE FUNCTION wsqueue.remember_ids(into_queue text, batches wsqueue.batch[], dedupe_window float8)
RETURNS text[] LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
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

-- The same for one id. Returns whether it is new.
CREATE OR REPLACE FUNCTION wsqueue.remember_id(into_queue text, dedupe_id text, dedupe_window float8) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    b wsqueue.batch;
BEGIN
    b.dedupe_id := json_build_array(dedupe_id);
    RETURN wsqueue.remember_ids(into_queue, ARRAY[b], dedupe_window) IS DISTINCT FROM '{}';
END
$$;

-- Stores one message. Returns its id, or null for a duplicate, which also replaces no message of its `name`. Without a
-- `dedupe_window`, its `dedupe_id` has been checked already. A stream gives the id and the time that the message has there.
CREATE OR REPLACE FUNCTION wsqueue.store_one(
    into_queue text, payload text, is_bytes boolean, type text, key text, metadata text, dedupe_id text, priority integer,
    schema_version integer, tenant text, dedupe_window float8, notify boolean, brief boolean, due_at timestamptz, name text,
    id bigint, published_at timestamptz
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    ignored boolean;
BEGIN
    IF dedupe_id IS NOT NULL AND dedupe_window IS NOT NULL THEN
        IF NOT wsqueue.remember_id(into_queue, dedupe_id, dedupe_window) THEN
            RETURN NULL;
        END IF;
    END IF;
    id := coalesce(id, wsqueue.draw_id());
    INSERT INTO wsqueue.message (
        id, seq, queued_at, published_at, due, state, queue,
        payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, tenant
    ) VALUES (
        id, id, clock_timestamp(), published_at, wsqueue.initial_due(due_at), wsqueue.initial_state(due_at), into_queue,
        payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, tenant
    );
    IF name IS NOT NULL THEN
        ignored := wsqueue.move_name(into_queue, name, id, due_at);
    END IF;
    ignored := CASE WHEN notify THEN wsqueue.announce(into_queue, brief) END;
    RETURN id;
END
$$;

-- The same for a JSON payload with no option, which is a tenth quicker without the other arguments.
CREATE OR REPLACE FUNCTION wsqueue.store_plain(into_queue text, payload text, type text, notify boolean, brief boolean)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    id bigint := wsqueue.draw_id();
    ignored boolean;
BEGIN
    INSERT INTO wsqueue.message (id, seq, queued_at, state, queue, payload, is_bytes, type, priority, schema_version)
    VALUES (id, id, clock_timestamp(), 'ready', into_queue, payload, false, type, 0, 1);
    ignored := CASE WHEN notify THEN wsqueue.announce(into_queue, brief) END;
    RETURN id;
END
$$;

-- The `state` and the `due` of a new message. A time that has passed still makes it delayed, or it would pass an earlier
-- message with that time. Both are inlined into their callers.
CREATE OR REPLACE FUNCTION wsqueue.initial_state(due_at timestamptz) RETURNS wsqueue.state
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN due_at IS NULL THEN 'ready'::wsqueue.state ELSE 'delayed' END
$$;

CREATE OR REPLACE FUNCTION wsqueue.initial_due(due_at timestamptz) RETURNS timestamptz
LANGUAGE sql AS $$
    SELECT CASE WHEN due_at IS NOT NULL THEN greatest(due_at, clock_timestamp()) END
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
-- stored as a dead letter. A batch that is to be packed has no error, no `due_at` and one priority.
CREATE OR REPLACE FUNCTION wsqueue.store(
    into_queue text, batches wsqueue.batch[], dedupe_window float8, notify boolean, brief boolean,
    due_at timestamptz DEFAULT NULL, OUT stored bigint, OUT last_id bigint
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    xid xid8 := pg_current_xact_id();  -- see wsqueue.draw_id
    b wsqueue.batch;
    unseen text[];
    added integer;
BEGIN
    stored := 0;
    FOREACH b IN ARRAY batches LOOP
        IF b.dedupe_id IS NOT NULL AND unseen IS NULL THEN
            unseen := wsqueue.remember_ids(into_queue, batches, dedupe_window);
        END IF;
        IF b.pack THEN
            added := wsqueue.store_block(into_queue, b, unseen);
        ELSIF b.count = 1 AND b.common->'error' IS NULL AND num_nonnulls(
            b.is_bytes, b.type, b.key, b.metadata, b.dedupe_id, b.priority, b.schema_version, b.error, b.tenant
        ) = 0 THEN
            -- One message, all in `common`, as from a quiet feed. Setting up wsqueue.expand takes longer than its INSERT.
            PERFORM wsqueue.store_one(
                into_queue, b.payloads, m.is_bytes, m.type, m.key, m.metadata, NULL, m.priority, m.schema_version, m.tenant,
                NULL, false, brief, due_at, NULL, NULL, NULL
            ) FROM json_to_record(b.common) m (
                is_bytes boolean, type text, key text, metadata text, priority integer, schema_version integer, tenant text
            );
            added := 1;
        ELSE
            INSERT INTO wsqueue.message (
                id, seq, queued_at, due, state, queue,
                payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, error, tenant,
                error_group, error_line
            )
            SELECT m.drawn, m.drawn, clock_timestamp(),
                   CASE WHEN m.error IS NOT NULL THEN clock_timestamp() ELSE wsqueue.initial_due(due_at) END,
                   CASE WHEN m.error IS NOT NULL THEN 'dead' ELSE wsqueue.initial_state(due_at) END,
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

-- Checks a message that comes from SQL, and returns its payload as it is stored. That is json, jsonb, JSON text or bytea.
CREATE OR REPLACE FUNCTION wsqueue.check_message(
    noun text, destination text, type text, payload anycompatible, key text, priority integer, dedupe_id text,
    schema_version integer, metadata jsonb, dedupe_window interval, tenant text, delay interval, name text
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    control CONSTANT text := E'[\\x01-\\x1f\\x7f-\\x9f]';
    body text := payload::text;
    fault text;
BEGIN
    -- A session plans each expression that it reaches, so a short one lets the usual message through.
    IF (
        length(destination) BETWEEN 1 AND 128 AND length(type) BETWEEN 1 AND 128 AND textcat(destination, type) !~ control
        AND octet_length(body) <= 67108864 AND num_nulls(priority, schema_version) = 0
        AND num_nonnulls(key, dedupe_id, tenant, name, metadata, delay) = 0
    ) IS NOT TRUE THEN
        fault := CASE
            WHEN (length(destination) BETWEEN 1 AND 128 AND destination !~ control) IS NOT TRUE
                THEN noun || ' must have 1 to 128 printable characters'
            WHEN (length(type) BETWEEN 1 AND 128 AND type !~ control) IS NOT TRUE
                THEN 'type must have 1 to 128 printable characters'
            WHEN length(key) NOT BETWEEN 1 AND 512 THEN 'key must have 1 to 512 characters'
            WHEN length(dedupe_id) NOT BETWEEN 1 AND 512 THEN 'dedupe_id must have 1 to 512 characters'
            WHEN length(tenant) NOT BETWEEN 1 AND 512 THEN 'tenant must have 1 to 512 characters'
            WHEN length(name) NOT BETWEEN 1 AND 512 THEN 'name must have 1 to 512 characters'
            WHEN dedupe_id IS NOT NULL AND dedupe_window IS NULL THEN 'dedupe_window must not be NULL'
            WHEN priority IS NULL OR schema_version IS NULL THEN 'priority and schema_version must not be NULL'
            WHEN jsonb_typeof(metadata) <> 'object' THEN 'metadata must be a JSON object'
            WHEN delay > '1000000000 seconds' THEN 'delay must be at most 1,000,000,000 seconds'
            WHEN body IS NULL THEN 'payload is NULL; the JSON null is written ''null'''
            WHEN octet_length(body) > CASE WHEN pg_typeof(payload) = 'bytea'::regtype THEN 2 + 2 * 67108864 ELSE 67108864 END
                THEN 'payload is larger than 64 MiB'
        END;
        IF fault IS NOT NULL THEN
            RAISE 'cannot publish: %', fault USING ERRCODE = 'invalid_parameter_value';
        END IF;
    END IF;
    RETURN CASE pg_typeof(payload)
        WHEN 'bytea'::regtype THEN replace(encode(body::bytea, 'base64'), chr(10), '')
        WHEN 'json'::regtype THEN body
        WHEN 'jsonb'::regtype THEN body
        ELSE body::json::text
    END;
END
$$;

-- Publishing for triggers and other languages. Returns the message's id, or null for a duplicate.
CREATE OR REPLACE FUNCTION wsqueue.publish(
    queue text, type text, payload anycompatible, key text DEFAULT NULL, priority integer DEFAULT 0,
    delay interval DEFAULT NULL, dedupe_id text DEFAULT NULL, schema_version integer DEFAULT 1,
    metadata jsonb DEFAULT NULL, dedupe_window interval DEFAULT '1 hour', tenant text DEFAULT NULL, name text DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    body text := wsqueue.check_message(
        'queue', queue, type, payload, key, priority, dedupe_id, schema_version, metadata, dedupe_window, tenant, delay, name
    );
    is_bytes boolean := pg_typeof(payload) = 'bytea'::regtype;
BEGIN
    IF num_nonnulls(key, delay, dedupe_id, metadata, tenant, name) = 0 AND priority = 0 AND schema_version = 1 AND NOT is_bytes THEN
        RETURN wsqueue.store_plain(queue, body, type, true, false);
    END IF;
    RETURN wsqueue.store_one(
        queue, body, is_bytes, type, key, metadata::text, dedupe_id, priority, schema_version, tenant,
        date_part('epoch', dedupe_window), true, false, clock_timestamp() + nullif(delay, '0'), name, NULL, NULL
    );
END
$$;
