-- The upkeep of streams: sealing blocks, merging small ones, and deleting what has expired. streams.sql has the theory.

-- About what a stored block takes, with its entries in the indexes. It reads none of the long values.
CREATE OR REPLACE FUNCTION wsqueue.disk_bytes(k wsqueue.block) RETURNS integer
LANGUAGE sql STABLE AS $$
    SELECT (260 + 1.04 * (
        pg_column_size(k.payloads) + pg_column_size(k.common) + coalesce(pg_column_size(k.metadata), 0)
        + coalesce(pg_column_size(k.ids), 0) + coalesce(pg_column_size(k.times), 0) + coalesce(pg_column_size(k.type), 0)
        + coalesce(pg_column_size(k.key), 0) + coalesce(pg_column_size(k.dedupe_id), 0)
        + coalesce(pg_column_size(k.priority), 0) + coalesce(pg_column_size(k.schema_version), 0)
        + coalesce(pg_column_size(k.is_bytes), 0) + coalesce(pg_column_size(k.tenant), 0)
    ))::integer
$$;

-- Whether an unsealed block has reached every one of these subscribers.
CREATE OR REPLACE FUNCTION wsqueue.is_delivered(id bigint, version bigint, sent_to text[], subs wsqueue.subscription[])
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT NOT EXISTS (
        SELECT FROM unnest(subs) s WHERE is_delivered.version < s.version AND s.queue <> ALL (sent_to) AND NOT s.caught_up @> id
    )
$$;

-- Seals these blocks, and returns the stream's row with them counted. This and the next four need the stream's lock.
CREATE OR REPLACE FUNCTION wsqueue.seal(s wsqueue.stream, block_ids bigint[]) RETURNS wsqueue.stream
LANGUAGE plpgsql AS $$
BEGIN
    WITH sealed AS (
        UPDATE wsqueue.block k SET version = NULL, sent_to = NULL, disk_bytes = wsqueue.disk_bytes(k)
        WHERE id = ANY (block_ids) AND disk_bytes IS NULL RETURNING count, disk_bytes
    )
    SELECT s.messages + coalesce(sum(count), 0), s.bytes + coalesce(sum(disk_bytes), 0) INTO s.messages, s.bytes FROM sealed;
    RETURN s;
END
$$;

-- Replaces blocks that have no entries by one sealed block, and returns the stream's row with that counted.
CREATE OR REPLACE FUNCTION wsqueue.merge_blocks(s wsqueue.stream, block_ids bigint[]) RETURNS wsqueue.stream
LANGUAGE plpgsql AS $$
DECLARE
    items wsqueue.item[];
BEGIN
    IF cardinality(block_ids) < 2 THEN
        RETURN s;
    END IF;
    items := ARRAY(
        SELECT m FROM wsqueue.block k, wsqueue.block_messages(k, wsqueue.all_of(k)) m WHERE k.id = ANY (block_ids) ORDER BY m.id
    );
    WITH deleted AS (DELETE FROM wsqueue.block WHERE id = ANY (block_ids) RETURNING count, disk_bytes)
    SELECT s.messages - coalesce(sum(count), 0), s.bytes - coalesce(sum(disk_bytes), 0) INTO s.messages, s.bytes
    FROM deleted WHERE disk_bytes IS NOT NULL;
    RETURN wsqueue.seal(s, ARRAY[(wsqueue.insert_block(wsqueue.pack(items), s.name)).id]);
END
$$;

-- Seals up to `most` new blocks, and merges each run of small ones into blocks of up to 500 messages or 1 MiB. A merged
-- block expires with its last message, so it spans at most a hundredth of the retention, or 20 s. In the last run, which
-- will grow, a block is merged only once as many messages have come behind it, so each is rewritten only a few times.
-- One call merges about 20,000 messages or 16 MiB at most, however long upkeep has been missing.
CREATE OR REPLACE FUNCTION wsqueue.seal_and_merge(INOUT s wsqueue.stream, most integer, OUT more boolean)
LANGUAGE plpgsql AS $$
DECLARE
    subs wsqueue.subscription[] := ARRAY(SELECT sub FROM wsqueue.subscription sub WHERE stream = s.name);
    span interval := greatest(s.retain / 100, '20 s');
    first_id bigint;
    k record;
    delivered bigint[] := '{}';
    run bigint[] := '{}';
    counts integer[] := '{}';
    run_count integer := 0;
    run_size bigint := 0;
    run_began timestamptz;
    mergeable boolean;
    examined integer := 0;
    merged_count integer := 0;
    merged_size bigint := 0;
BEGIN
    SELECT id INTO first_id FROM wsqueue.block
    WHERE stream = s.name AND version IS NOT NULL AND wsqueue.is_delivered(id, version, sent_to, subs)
    ORDER BY stream, version, id LIMIT 1;
    more := false;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT least(first_id, min(id)) INTO first_id FROM wsqueue.blocks_before(s.name, first_id, 12);

    FOR k IN
        SELECT id, count, size, published_at, last_at, version, sent_to
        FROM wsqueue.blocks_by_id(s.name, first_id, 9223372036854775807) LIMIT most
    LOOP
        examined := examined + 1;
        mergeable := k.version IS NULL OR k.version >= s.version;
        IF NOT mergeable THEN
            mergeable := wsqueue.is_delivered(k.id, k.version, k.sent_to, subs);
        END IF;
        IF mergeable AND k.version IS NOT NULL THEN
            delivered := array_append(delivered, k.id);
        END IF;
        mergeable := mergeable AND k.count < 250 AND k.size < 524288 AND s.retain > '0'
            AND NOT EXISTS (SELECT FROM wsqueue.message WHERE id = -k.id);
        IF NOT mergeable OR run_count + k.count > 500 OR run_size + k.size > 1048576
            OR k.last_at - run_began NOT BETWEEN -span AND span
        THEN
            s := wsqueue.merge_blocks(s, run);
            SELECT merged_count + run_count, merged_size + run_size INTO merged_count, merged_size;
            SELECT '{}', '{}', 0, 0, NULL INTO run, counts, run_count, run_size, run_began;
            more := merged_count >= 20000 OR merged_size >= 16777216;
            IF more THEN
                delivered := array_remove(delivered, k.id);  -- so that the next call begins there
                EXIT;
            END IF;
        END IF;
        CONTINUE WHEN NOT mergeable;
        run := array_append(run, k.id);
        counts := array_append(counts, k.count);
        run_count := run_count + k.count;
        run_size := run_size + k.size;
        run_began := coalesce(run_began, k.published_at);
    END LOOP;
    WHILE counts[1] > run_count - counts[1] LOOP
        SELECT run[2:], counts[2:], run_count - counts[1] INTO run, counts, run_count;
    END LOOP;
    s := wsqueue.seal(wsqueue.merge_blocks(s, run), delivered);
    more := more OR examined = most;
END
$$;

-- Takes these blocks out of their stream. One that a queue still has an entry for stays until that is gone.
CREATE OR REPLACE FUNCTION wsqueue.detach_blocks(block_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM wsqueue.block k WHERE id = ANY (block_ids) AND NOT EXISTS (SELECT FROM wsqueue.message WHERE id = -k.id OFFSET 0);
    WITH held AS (
        UPDATE wsqueue.block SET stream = NULL, version = NULL, sent_to = NULL WHERE id = ANY (block_ids) RETURNING id
    )
    INSERT INTO wsqueue.released_block SELECT id FROM held;
END
$$;

-- Detaches up to `most` sealed blocks that are too old, or beyond `max_bytes`.
CREATE OR REPLACE FUNCTION wsqueue.expire_blocks(INOUT s wsqueue.stream, most integer, OUT more boolean)
LANGUAGE plpgsql AS $$
DECLARE
    cutoff timestamptz := wsqueue.kept_since(s);
    k record;
    expired bigint[] := '{}';
BEGIN
    FOR k IN
        SELECT id, count, disk_bytes, published_at, last_at FROM wsqueue.block
        WHERE stream = s.name AND count > 0 AND num_nulls(disk_bytes) = 0
          AND published_at <= CASE WHEN s.bytes > s.max_bytes THEN 'infinity' ELSE cutoff END
        ORDER BY published_at LIMIT most
    LOOP
        CONTINUE WHEN k.last_at >= cutoff AND (s.bytes > s.max_bytes) IS NOT TRUE;
        expired := array_append(expired, k.id);
        s.messages := s.messages - k.count;
        s.bytes := s.bytes - k.disk_bytes;
        s.expired_to := greatest(s.expired_to, least(k.last_at, clock_timestamp()));
    END LOOP;
    IF expired <> '{}' THEN
        PERFORM wsqueue.detach_blocks(expired);
    END IF;
    more := cardinality(expired) > most / 2;
END
$$;

-- A bounded step of one stream's upkeep, unless somebody has the stream locked. Returns whether there is more to do.
CREATE OR REPLACE FUNCTION wsqueue.maintain_stream(of_stream text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    before wsqueue.stream;
    sealing record;
    expiring record;
    behind text;
BEGIN
    IF NOT pg_try_advisory_xact_lock(wsqueue.stream_lock(of_stream)) THEN
        RETURN false;
    END IF;
    SELECT * INTO before FROM wsqueue.stream WHERE name = of_stream;
    IF NOT FOUND THEN  -- these committed after the stream was deleted
        PERFORM wsqueue.detach_blocks(ARRAY(SELECT id FROM wsqueue.block WHERE shared AND stream = of_stream));
        RETURN false;
    END IF;
    FOR behind IN SELECT queue FROM wsqueue.subscription WHERE stream = of_stream AND wsqueue.is_owed(queue) LOOP
        IF pg_try_advisory_xact_lock(wsqueue.queue_lock(behind)) THEN
            PERFORM wsqueue.catch_up(behind);
        END IF;
    END LOOP;
    sealing := wsqueue.seal_and_merge(before, 4000);
    expiring := wsqueue.expire_blocks(sealing.s, 4000);
    -- An idle stream's row is written only now and then.
    IF expiring.s IS DISTINCT FROM before OR clock_timestamp() - before.upkeep_at NOT BETWEEN '0' AND '15 s' THEN
        UPDATE wsqueue.stream
        SET messages = (expiring.s).messages, bytes = (expiring.s).bytes, expired_to = (expiring.s).expired_to,
            upkeep_at = clock_timestamp()
        WHERE name = of_stream;
    END IF;
    RETURN sealing.more OR expiring.more;
END
$$;

-- About a quarter second of upkeep for all streams, the most neglected first. Returns whether there is more to do.
CREATE OR REPLACE FUNCTION wsqueue.keep_streams() RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + '0.25 s';
    next_stream text;
    more boolean := false;
    released bigint[];
BEGIN
    PERFORM wsqueue.pin_plans();
    FOR next_stream IN
        WITH RECURSIVE unsealed (name) AS (  -- a skip scan
            SELECT '' COLLATE "C"
            UNION ALL
            SELECT (SELECT stream FROM wsqueue.block WHERE stream > name AND version IS NOT NULL ORDER BY stream LIMIT 1)
            FROM unsealed WHERE name IS NOT NULL
        )
        SELECT name FROM (SELECT name, upkeep_at FROM wsqueue.stream UNION ALL SELECT name, NULL FROM unsealed) known
        WHERE name <> '' GROUP BY name ORDER BY max(upkeep_at) NULLS FIRST
    LOOP
        IF clock_timestamp() > deadline THEN
            more := true;
            EXIT;
        END IF;
        more := wsqueue.maintain_stream(next_stream) OR more;
    END LOOP;

    -- Each stream or queue that is done with a block adds a row here, so the last such row is seen after all have committed.
    WITH taken AS (
        DELETE FROM wsqueue.released_block
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM wsqueue.released_block LIMIT 4000 FOR UPDATE SKIP LOCKED)) RETURNING id
    )
    SELECT array_agg(id) INTO released FROM taken;
    DELETE FROM wsqueue.block k
    WHERE id = ANY (released) AND (stream IS NULL) IS TRUE AND NOT EXISTS (SELECT FROM wsqueue.message WHERE id = -k.id OFFSET 0);
    RETURN more OR coalesce(cardinality(released) = 4000, false);
END
$$;
