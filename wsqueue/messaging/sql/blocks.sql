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
--
-- The block of a stream is *shared*: several queues may have an entry for it, and it outlives them (streams.sql).

-- A batch as a block that is not stored yet. Unless its messages have ids and times, it gives them some.
CREATE OR REPLACE FUNCTION wsqueue.make_block(b wsqueue.batch) RETURNS wsqueue.block
LANGUAGE plpgsql AS $$
DECLARE
    drawn bigint[] := b.ids;
    earliest timestamptz := clock_timestamp();
    latest timestamptz := earliest;
BEGIN
    IF drawn IS NULL THEN
        drawn := ARRAY(SELECT nextval('wsqueue.message_seq') FROM generate_series(1, b.count));
    END IF;
    IF b.times IS NOT NULL THEN
        SELECT min(moment), max(moment) INTO earliest, latest FROM unnest(b.times) moment;
    END IF;
    RETURN ROW(
        drawn[1], drawn[b.count], earliest, latest, b.count,
        octet_length(b.payloads) + coalesce(octet_length(b.metadata), 0), b.pack,
        CASE WHEN drawn[b.count] - drawn[1] >= b.count THEN drawn END, CASE WHEN latest > earliest THEN b.times END,
        b.common, b.type, b.key, b.dedupe_id, b.priority, b.schema_version, b.is_bytes, b.tenant, b.metadata, b.payloads,
        false, NULL, NULL, NULL, NULL
    )::wsqueue.block;
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.insert_block(
    b wsqueue.batch, of_stream text DEFAULT NULL, seen_version bigint DEFAULT NULL, queues text[] DEFAULT NULL
) RETURNS wsqueue.block LANGUAGE plpgsql AS $$
DECLARE
    k wsqueue.block := wsqueue.make_block(b);
BEGIN
    k.shared := of_stream IS NOT NULL;
    k.stream := of_stream;
    k.version := seen_version;
    k.sent_to := queues;
    INSERT INTO wsqueue.block VALUES (k.*);
    RETURN k;
END
$$;

-- This function and the next five are inlined into their callers.
CREATE OR REPLACE FUNCTION wsqueue.all_of(k wsqueue.block) RETURNS int4multirange
LANGUAGE sql IMMUTABLE AS $$
    SELECT int4multirange(int4range(1, k.count + 1))
$$;

-- The messages at these positions.
CREATE OR REPLACE FUNCTION wsqueue.block_messages(k wsqueue.block, wanted int4multirange) RETURNS SETOF wsqueue.item
LANGUAGE sql STABLE AS $$
    SELECT m.pos, coalesce(m.id, k.id + m.pos - 1), coalesce(m.published_at, k.published_at), m.payload, m.is_bytes,
           m.type, m.key, m.metadata, m.dedupe_id, m.priority, m.schema_version, m.error, m.tenant
    FROM (
        SELECT ROW(
            k.count, k.packable, k.ids, k.times, k.common, k.payloads, k.is_bytes, k.type, k.key, k.metadata, k.dedupe_id,
            k.priority, k.schema_version, NULL, k.tenant
        )::wsqueue.batch AS contents OFFSET 0
    ) b, wsqueue.expand(b.contents) m
    WHERE wanted @> m.pos
$$;

-- A block as a client reads it: see batches.py. `positions` is null if all of its messages are wanted.
CREATE OR REPLACE FUNCTION wsqueue.for_client(k wsqueue.block, wanted int4multirange) RETURNS SETOF wsqueue.client_block
LANGUAGE sql STABLE AS $$
    SELECT k.id, k.size,
           CASE WHEN wanted <> wsqueue.all_of(k)
                THEN to_json(ARRAY(SELECT generate_series(lower(r), upper(r) - 1) FROM unnest(wanted) r))::text END,
           k.count, to_json(k.ids)::text, date_part('epoch', k.published_at),
           CASE WHEN k.times IS NOT NULL
                THEN to_json(ARRAY(SELECT (date_part('epoch', t) * 1e6)::bigint FROM unnest(k.times) t))::text END,
           k.common::text, k.payloads, k.is_bytes::text, k.type::text, k.key::text, k.metadata, k.dedupe_id::text,
           k.priority::text, k.schema_version::text, NULL, k.tenant::text
$$;

-- The blocks of several messages that may have an id in this range.
CREATE OR REPLACE FUNCTION wsqueue.blocks_around(low bigint, high bigint) RETURNS SETOF wsqueue.block
LANGUAGE sql STABLE AS $$
    SELECT * FROM wsqueue.block WHERE last_id > id AND int8range(id, last_id, '[]') && int8range(low, high, '[]') OFFSET 0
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

CREATE TYPE wsqueue.client_block AS (
    id bigint, size integer, positions text, count integer, ids text, published_at float8, times text, common text,
    payloads text, is_bytes text, type text, key text, metadata text, dedupe_id text, priority text, schema_version text,
    error text, tenant text
);

CREATE OR REPLACE FUNCTION wsqueue.count_of(positions int4multirange) RETURNS integer
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN coalesce(sum(upper(r) - lower(r)), 0) FROM unnest(positions) r;
END
$$;

-- The positions of those of the entry's messages that have these ids.
CREATE OR REPLACE FUNCTION wsqueue.positions_of(e wsqueue.message, wanted bigint[]) RETURNS int4multirange
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(range_agg(int4range(pos, pos + 1)), '{}') FROM wsqueue.entry_ids(e)
    WHERE wanted <> '{}' AND (id IN (SELECT unnest(wanted))) IS TRUE;
END
$$;

-- The row that would stand for these messages of a block in a queue.
CREATE OR REPLACE FUNCTION wsqueue.entry_for(k wsqueue.block, of_queue text, wanted int4multirange)
RETURNS wsqueue.message LANGUAGE plpgsql AS $$
DECLARE
    e wsqueue.message;
BEGIN
    e.id := -k.id;
    e.seq := k.id;
    e.queue := of_queue;
    e.queued_at := clock_timestamp();
    e.state := 'ready';
    e.priority := coalesce((k.common->>'priority')::integer, 0);
    e.packed := wsqueue.count_of(wanted);
    e.packed_bytes := k.size;
    e.positions := wanted;
    e.keyed := k.key IS NOT NULL;
    SELECT 0, 0, 0, 0, false, false, '', ''
    INTO e.schema_version, e.attempts, e.crashes, e.deferrals, e.woken, e.is_bytes, e.type, e.payload;
    RETURN e;
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.insert_entry(k wsqueue.block, of_queue text, wanted int4multirange) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO wsqueue.message SELECT * FROM wsqueue.entry_for(k, of_queue, wanted);
END
$$;

-- Gives each queue a row for each of these messages whose type matches its regex, if it has one. The row's place is its id
-- plus `shift`. Returns the queues that got any.
CREATE OR REPLACE FUNCTION wsqueue.insert_rows(
    k wsqueue.block, wanted int4multirange, queues text[], regexes text[] DEFAULT NULL, shift bigint DEFAULT 0,
    since timestamptz DEFAULT clock_timestamp()
) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    reached text[];
BEGIN
    WITH made AS MATERIALIZED (
        SELECT m.*, taker.queue FROM wsqueue.block_messages(k, wanted) m, unnest(queues, regexes) taker (queue, regex)
        WHERE taker.regex IS NULL OR '.' || m.type ~ taker.regex COLLATE "C"
    ), inserted AS (
        INSERT INTO wsqueue.message (
            id, seq, queued_at, published_at, state, queue, priority, payload, is_bytes, type, key, metadata, dedupe_id,
            schema_version, tenant
        )
        SELECT id, id + shift, since, published_at, 'ready', queue, priority, payload, is_bytes, type, key, metadata,
               dedupe_id, schema_version, tenant
        FROM made
    )
    SELECT ARRAY(SELECT queue FROM made GROUP BY queue) INTO reached;
    RETURN reached;
END
$$;

-- For the blocks of entries that have been deleted.
CREATE OR REPLACE FUNCTION wsqueue.release_blocks(block_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    released bigint;
BEGIN
    FOREACH released IN ARRAY block_ids LOOP
        DELETE FROM wsqueue.block WHERE id = released AND NOT shared;
        IF NOT FOUND THEN
            INSERT INTO wsqueue.released_block VALUES (released);
        END IF;
    END LOOP;
END
$$;

-- Turns these messages of an entry into ordinary rows, and returns the entry with what is left. With `finished`, that
-- is deleted too. Needs the queue's lock.
CREATE OR REPLACE FUNCTION wsqueue.unpack(e wsqueue.message, wanted int4multirange, finished boolean DEFAULT false)
RETURNS wsqueue.message LANGUAGE plpgsql AS $$
BEGIN
    IF wanted <> '{}' THEN
        PERFORM wsqueue.insert_rows(k, wanted, ARRAY[e.queue], NULL, e.seq + e.id, e.queued_at)
        FROM wsqueue.block k WHERE k.id = -e.id;
    ELSIF NOT finished THEN
        RETURN e;
    END IF;
    IF finished OR wanted @> e.positions THEN
        DELETE FROM wsqueue.message WHERE id = e.id AND queue = e.queue;
        PERFORM wsqueue.release_blocks(ARRAY[-e.id]) WHERE FOUND;
        e.packed := 0;
    ELSE
        -- `woken` tells an ordered queue that rows now stand between the entry's messages.
        UPDATE wsqueue.message
        SET positions = positions - wanted, packed = wsqueue.count_of(positions - wanted), woken = true
        WHERE id = e.id AND queue = e.queue RETURNING * INTO e;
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
    of_queue text, entry_id bigint, unfinished bigint[], kept jsonb, OUT size integer, OUT ids bigint[], OUT keys text[]
) LANGUAGE plpgsql AS $$
DECLARE
    e wsqueue.message;
    finished bigint[];
    wanted int4multirange;
BEGIN
    -- Waits for handlers' transactions that are writing a receipt, and keeps later ones from doing so.
    SELECT * INTO e FROM wsqueue.message WHERE id = entry_id AND queue = of_queue FOR UPDATE;
    WITH received AS (DELETE FROM wsqueue.receipt r WHERE r.entry = entry_id AND r.queue = of_queue RETURNING r.ids)
    SELECT array_agg(id) INTO finished FROM received, unnest(received.ids) id;
    size := coalesce(e.packed, 0);
    ids := coalesce(unfinished, ARRAY(SELECT id FROM wsqueue.entry_ids(e)));
    IF ids <> '{}' THEN
        wanted := wsqueue.positions_of(e, ids) - wsqueue.positions_of(e, finished);
    END IF;
    IF kept IS NOT NULL AND size > 0 THEN  -- those with a receipt are in the history already
        PERFORM wsqueue.record_packed(e, e.positions - coalesce(wanted, '{}') - wsqueue.positions_of(e, finished), kept);
    END IF;
    PERFORM wsqueue.unpack(e, wanted, finished => true);
    IF ids <> '{}' THEN
        keys := ARRAY(SELECT (SELECT m.key FROM wsqueue.message m WHERE m.id = given AND m.queue = of_queue) FROM unnest(ids) given);
    END IF;
END
$$;

-- The keys of the messages in those of these rows that are entries.
CREATE OR REPLACE FUNCTION wsqueue.keys_in_entries(of_queue text, ids bigint[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT k.key FROM unnest(ids) given,
            LATERAL (SELECT m FROM wsqueue.message m WHERE m.id = given AND m.queue = of_queue AND m.keyed OFFSET 0) e (entry),
            wsqueue.entry_keys(e.entry) k
        WHERE given < 0
    );
END
$$;

-- The blocks of those of these rows that are entries. It is inlined into its caller.
CREATE OR REPLACE FUNCTION wsqueue.read_entries(of_queue text, row_ids bigint[]) RETURNS SETOF wsqueue.client_block
LANGUAGE sql STABLE AS $$
    SELECT b.* FROM wsqueue.message e, LATERAL (SELECT * FROM wsqueue.block WHERE block.id = -e.id OFFSET 0) k,
        wsqueue.for_client(k, e.positions) b
    WHERE e.id = ANY (row_ids) AND e.id < 0 AND e.queue = of_queue
$$;

-- For rows and entries that are put in front of others, from this place on.
CREATE OR REPLACE FUNCTION wsqueue.make_way(of_queue text, lowest bigint, keyed_entries boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.lower_floors(of_queue, lowest), wsqueue.drop_shortlists(of_queue), wsqueue.notify('queue:' || of_queue);
    IF keyed_entries THEN
        UPDATE wsqueue.message SET searched_to = NULL WHERE queue = of_queue AND id = ANY (ARRAY(
            SELECT id FROM wsqueue.message WHERE queue = of_queue AND state = 'ready' AND searched_to > lowest
            UNION ALL
            SELECT id FROM wsqueue.message WHERE queue = of_queue AND due IS NOT NULL AND searched_to > lowest
        ));
    END IF;
END
$$;
