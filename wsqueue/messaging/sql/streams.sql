-- Streams: a theory of operation.
--
-- A stream is the blocks that were published to it (blocks.sql). The publisher stores each block once, and in the same
-- transaction gives every subscribing queue an entry for it, or rows if it is small. From then on the queues and the
-- stream have nothing to do with each other, except that a block stays for as long as any of them holds it.
--
-- A publisher takes no lock that anybody waits for, so a queue can subscribe that it does not see. Each new subscription
-- therefore raises the stream's *version*, and a block records the version that its publisher saw. A block with an
-- earlier version than a subscription is *owed* to that queue, unless its `sent_to` lists the queue or the
-- subscription's `caught_up` lists the block. Every claim first catches up on what is owed (subscriptions.sql). Upkeep
-- *seals* a block that is owed to nobody, after which it may merge or expire it (stream_upkeep.sql).
--
-- Subscribing, rewinding and upkeep take turns under the stream's lock. It is taken before a queue's.

CREATE OR REPLACE FUNCTION wsqueue.refuse(reason text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE '%', reason USING ERRCODE = 'WQ002';
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.find_stream(of_stream text) RETURNS wsqueue.stream
LANGUAGE plpgsql STABLE AS $$
DECLARE
    s wsqueue.stream;
BEGIN
    SELECT * INTO s FROM wsqueue.stream WHERE name = of_stream;
    IF NOT FOUND THEN
        PERFORM wsqueue.refuse(format('there is no stream %L; create it by giving it a retention', of_stream));
    END IF;
    RETURN s;
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.stream_lock(of_stream text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended('wsqueue.stream ' || of_stream, 0)
$$;

-- Every publisher holds this lock, shared. Nobody asks for it otherwise: it only shows who is publishing.
CREATE OR REPLACE FUNCTION wsqueue.publishing_lock(of_stream text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended('wsqueue.publishing ' || of_stream, 0)
$$;

CREATE OR REPLACE FUNCTION wsqueue.lock_stream(of_stream text) RETURNS wsqueue.stream
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.pin_plans(), pg_advisory_xact_lock(wsqueue.stream_lock(of_stream));
    RETURN (SELECT s FROM wsqueue.find_stream(of_stream) s);
END
$$;

-- The name under which a queue or a stream remembers dedupe ids. No queue's name has a control character.
CREATE OR REPLACE FUNCTION wsqueue.dedupe_scope(name text, is_stream boolean) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN is_stream THEN chr(31) || name ELSE name END
$$;

-- Creates the stream or changes the settings that are not null, and returns the transaction that created it. A
-- `new_max_bytes` of 0 removes that bound. It writes nothing if nothing changes, so a role that only publishes may call it.
CREATE OR REPLACE FUNCTION wsqueue.declare_stream(of_stream text, new_retain interval, new_max_bytes bigint) RETURNS xid8
LANGUAGE plpgsql AS $$
DECLARE
    s wsqueue.stream;
BEGIN
    IF new_retain IS NOT NULL AND NOT EXISTS (SELECT FROM wsqueue.stream WHERE name = of_stream) THEN
        INSERT INTO wsqueue.stream (name, retain) VALUES (of_stream, new_retain) ON CONFLICT DO NOTHING;
    END IF;
    SELECT * INTO s FROM wsqueue.find_stream(of_stream);
    IF new_retain <> s.retain OR new_max_bytes <> coalesce(s.max_bytes, 0) THEN
        UPDATE wsqueue.stream
        SET retain = coalesce(new_retain, retain), max_bytes = nullif(coalesce(new_max_bytes, max_bytes), 0)
        WHERE name = of_stream;
    END IF;
    RETURN s.created_in;
END
$$;

-- The positions of the block's messages that meet each condition that is not null.
CREATE OR REPLACE FUNCTION wsqueue.matching(
    k wsqueue.block, regex text, since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL, of_key text DEFAULT NULL
) RETURNS int4multirange LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF k.last_at < since OR k.published_at >= until THEN
        RETURN '{}';
    ELSIF regex IS NOT NULL AND k.type IS NULL THEN
        IF '.' || (k.common->>'type') !~ regex COLLATE "C" THEN
            RETURN '{}';
        END IF;
        regex := NULL;
    END IF;
    IF of_key IS NOT NULL AND k.key IS NULL THEN
        IF k.common->>'key' IS DISTINCT FROM of_key THEN
            RETURN '{}';
        END IF;
        of_key := NULL;
    END IF;
    IF regex IS NULL AND of_key IS NULL AND (k.published_at < since OR k.last_at >= until) IS NOT TRUE THEN
        RETURN wsqueue.all_of(k);
    END IF;
    RETURN coalesce(range_agg(int4range(pos, pos + 1)), '{}') FROM ROWS FROM (
        generate_series(1, k.count), unnest(k.times),
        json_array_elements_text(CASE WHEN regex IS NOT NULL THEN k.type END),
        json_array_elements_text(CASE WHEN of_key IS NOT NULL THEN k.key END)
    ) m (pos, moment, type, key)
    WHERE (regex IS NULL OR '.' || m.type ~ regex COLLATE "C") AND (of_key IS NULL OR m.key = of_key)
      AND (m.moment < since OR m.moment >= until) IS NOT TRUE;
END
$$;

-- Gives a block to these queues, each filtered by its regex. Returns the queues that got something.
CREATE OR REPLACE FUNCTION wsqueue.fan_out(k wsqueue.block, queues text[], regexes text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    wanted int4multirange;
    reached text[] := '{}';
BEGIN
    IF NOT k.packable THEN
        RETURN wsqueue.insert_rows(k, wsqueue.all_of(k), queues, regexes);
    END IF;
    FOR n IN 1..cardinality(queues) LOOP
        wanted := wsqueue.matching(k, regexes[n]);
        IF wanted <> '{}' THEN
            PERFORM wsqueue.insert_entry(k, queues[n], wanted);
            reached := reached || queues[n];
        END IF;
    END LOOP;
    RETURN reached;
END
$$;

-- What a publisher does first. Returns the version that it sees, and the subscribers with their regexes. `created_in` is
-- from wsqueue.declare_stream, and lets a transaction publish whose snapshot is older than the stream.
CREATE OR REPLACE FUNCTION wsqueue.begin_append(
    destination text, created_in xid8, OUT seen_version bigint, OUT queues text[], OUT regexes text[]
) LANGUAGE plpgsql AS $$
DECLARE
    xid xid8 := pg_current_xact_id();  -- see wsqueue.draw_id
    locked boolean := pg_advisory_xact_lock_shared(wsqueue.publishing_lock(destination)) IS NOT NULL;
BEGIN
    SELECT (SELECT version FROM wsqueue.stream WHERE name = destination), coalesce(array_agg(queue), '{}'), array_agg(regex)
    INTO seen_version, queues, regexes FROM wsqueue.subscription WHERE stream = destination;
    IF seen_version IS NULL THEN
        IF current_setting('transaction_isolation') = 'read committed'
            OR pg_visible_in_snapshot(created_in, pg_current_snapshot()) IS NOT FALSE
        THEN
            PERFORM wsqueue.find_stream(destination);
        END IF;
        seen_version := 0;
    END IF;
END
$$;

-- Stores one message in a stream, as wsqueue.store_one does in a queue.
CREATE OR REPLACE FUNCTION wsqueue.append_one(
    destination text, payload text, is_bytes boolean, type text, key text, metadata text, dedupe_id text, priority integer,
    schema_version integer, tenant text, dedupe_window float8, notify boolean, brief boolean, created_in xid8
) RETURNS bigint LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    seen record := wsqueue.begin_append(destination, created_in);
    b wsqueue.batch;
    k wsqueue.block;
    ignored bigint;
BEGIN
    IF dedupe_id IS NOT NULL THEN
        IF NOT wsqueue.remember_id(wsqueue.dedupe_scope(destination, true), dedupe_id, dedupe_window) THEN
            RETURN NULL;
        END IF;
        b.dedupe_id := json_build_array(dedupe_id);
    END IF;
    b.count := 1;
    b.pack := false;
    b.ids := ARRAY[wsqueue.draw_id()];
    b.payloads := payload;
    b.common := json_strip_nulls(json_build_object(
        'is_bytes', is_bytes, 'type', type, 'key', key, 'metadata', metadata, 'priority', priority,
        'schema_version', schema_version, 'tenant', tenant
    ));
    k := wsqueue.insert_block(b, destination, seen.seen_version, seen.queues);
    FOR n IN 1..cardinality(seen.queues) LOOP
        CONTINUE WHEN seen.regexes[n] IS NOT NULL AND wsqueue.matching(k, seen.regexes[n]) = '{}';
        ignored := wsqueue.store_one(
            seen.queues[n], payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, tenant,
            NULL, notify, brief, NULL, NULL, k.id, k.published_at
        );
    END LOOP;
    RETURN k.id;
END
$$;

-- Stores batches in a stream, as wsqueue.store does in a queue.
-- A message with an `error` does not enter the stream: it becomes a dead letter in the
-- queue of the same name.
CREATE OR REPLACE FUNCTION wsqueue.append(
    destination text, batches wsqueue.batch[], dedupe_window float8, notify boolean, brief boolean,
    created_in xid8 DEFAULT NULL, OUT stored bigint, OUT last_id bigint
) LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    seen record := wsqueue.begin_append(destination, created_in);
    b wsqueue.batch;
    k wsqueue.block;
    unseen text[];
    has_errors boolean;
    reached text[] := '{}';
BEGIN
    stored := 0;
    FOREACH b IN ARRAY batches LOOP
        IF b.dedupe_id IS NOT NULL AND unseen IS NULL THEN
            unseen := wsqueue.remember_ids(wsqueue.dedupe_scope(destination, true), batches, dedupe_window);
        END IF;
        has_errors := b.error IS NOT NULL OR b.common->'error' IS NOT NULL;
        IF has_errors THEN
            stored := stored + (wsqueue.store(
                destination, ARRAY[wsqueue.pack(ARRAY(SELECT m FROM wsqueue.expand(b) m WHERE m.error IS NOT NULL))],
                dedupe_window, notify, brief
            )).stored;
        END IF;
        IF has_errors OR (b.dedupe_id IS NOT NULL AND unseen IS NOT NULL) THEN
            b := wsqueue.without_rejects(b, has_errors, unseen);
            CONTINUE WHEN b.count = 0;
        END IF;
        k := wsqueue.insert_block(b, destination, seen.seen_version, seen.queues);
        IF seen.queues <> '{}' THEN
            reached := reached || wsqueue.fan_out(k, seen.queues, seen.regexes);
        END IF;
        stored := stored + k.count;
        last_id := k.last_id;
    END LOOP;
    IF notify THEN
        PERFORM wsqueue.announce(queue, brief) FROM unnest(seen.queues) queue WHERE queue = ANY (reached);
    END IF;
END
$$;

-- The batch without its dead letters and duplicates.
CREATE OR REPLACE FUNCTION wsqueue.without_rejects(b wsqueue.batch, has_errors boolean, unseen text[])
RETURNS wsqueue.batch LANGUAGE plpgsql AS $$
DECLARE
    rest wsqueue.batch;
BEGIN
    IF NOT has_errors AND NOT EXISTS (
        SELECT FROM json_array_elements_text(b.dedupe_id) given
        WHERE given IS NOT NULL AND given NOT IN (SELECT unnest(unseen))
    ) THEN
        RETURN b;
    END IF;
    rest := wsqueue.pack(ARRAY(
        SELECT m FROM wsqueue.expand(b) m
        WHERE m.error IS NULL AND (m.dedupe_id IS NULL OR unseen IS NULL OR m.dedupe_id IN (SELECT unnest(unseen)))
    ));
    rest.pack := b.pack AND rest.count > 1;
    RETURN rest;
END
$$;

-- Publishing for triggers and other languages. Returns the message's id, or null for a duplicate.
CREATE OR REPLACE FUNCTION wsqueue.publish_to_stream(
    stream text, type text, payload anycompatible, key text DEFAULT NULL, priority integer DEFAULT 0,
    dedupe_id text DEFAULT NULL, schema_version integer DEFAULT 1, metadata jsonb DEFAULT NULL,
    dedupe_window interval DEFAULT '1 hour', tenant text DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN wsqueue.append_one(
        stream, wsqueue.check_message(
            'stream', stream, type, payload, key, priority, dedupe_id, schema_version, metadata, dedupe_window, tenant, NULL, NULL
        ), pg_typeof(payload) = 'bytea'::regtype, type, key, metadata::text, dedupe_id, priority, schema_version, tenant,
        date_part('epoch', dedupe_window), true, false, NULL
    );
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.delete_stream(of_stream text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    s wsqueue.stream := wsqueue.lock_stream(of_stream);
    queues text := (SELECT string_agg(quote_literal(queue), ', ' ORDER BY queue) FROM wsqueue.subscription WHERE stream = s.name);
BEGIN
    IF queues IS NOT NULL THEN
        PERFORM wsqueue.refuse(format('the stream %L has subscribers; first unsubscribe %s', s.name, queues));
    END IF;
    DELETE FROM wsqueue.stream WHERE name = s.name;
    DELETE FROM wsqueue.dedupe WHERE queue = wsqueue.dedupe_scope(s.name, true);
    PERFORM wsqueue.detach_blocks(ARRAY(SELECT id FROM wsqueue.block WHERE shared AND stream = s.name));
END
$$;
