-- Reading a stream. Nothing here writes or locks.
--
-- Messages are read in the order of their ids. Times only say between which ids to look, so a step of the clock reorders
-- nothing. The ids of two blocks can interleave, when their publishers overlapped.
--
-- The indexes by id and by time have two *tiers*, by num_nulls(disk_bytes): 0 for sealed blocks, and 1 for the others. Every
-- query must name the tiers that it reads.

-- Nothing earlier can be read, whether or not upkeep has deleted it yet.
CREATE OR REPLACE FUNCTION wsqueue.kept_since(s wsqueue.stream) RETURNS timestamptz
LANGUAGE sql AS $$
    SELECT CASE WHEN s.retain = '0' THEN 'infinity' ELSE greatest(clock_timestamp() - s.retain, s.expired_to + '1 us') END
$$;

-- The blocks that may have a message from `since` up to `until`. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.blocks_between(of_stream text, since timestamptz, until timestamptz)
RETURNS SETOF wsqueue.block LANGUAGE sql STABLE AS $$
    SELECT * FROM wsqueue.block
    WHERE stream = of_stream AND count > 0 AND num_nulls(disk_bytes) IN (0, 1) AND published_at >= since AND published_at < until
    UNION ALL
    SELECT * FROM (
        SELECT * FROM wsqueue.block WHERE last_at > published_at AND tstzrange(published_at, last_at, '[]') @> since OFFSET 0
    ) merged
    WHERE stream = of_stream AND published_at < least(since, until)
$$;

-- The stream's blocks with an id in this range, in that order. It is inlined, and reads only as far as its caller does.
CREATE OR REPLACE FUNCTION wsqueue.blocks_by_id(of_stream text, low bigint, high bigint)
RETURNS SETOF wsqueue.block LANGUAGE sql STABLE AS $$
    (SELECT * FROM wsqueue.block
     WHERE shared AND stream = of_stream AND num_nulls(disk_bytes) = 0 AND id BETWEEN low AND high ORDER BY id)
    UNION ALL
    (SELECT * FROM wsqueue.block
     WHERE shared AND stream = of_stream AND num_nulls(disk_bytes) = 1 AND id BETWEEN low AND high ORDER BY id)
    ORDER BY id
$$;

-- The ids of the stream's last `most` blocks before this id. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.blocks_before(of_stream text, bound bigint, most integer)
RETURNS TABLE (id bigint) LANGUAGE sql STABLE AS $$
    (SELECT id FROM wsqueue.block
     WHERE shared AND stream = of_stream AND num_nulls(disk_bytes) = 0 AND id < bound ORDER BY id DESC)
    UNION ALL
    (SELECT id FROM wsqueue.block
     WHERE shared AND stream = of_stream AND num_nulls(disk_bytes) = 1 AND id < bound ORDER BY id DESC)
    ORDER BY id DESC LIMIT most
$$;

-- The highest id in the stream, or 0.
CREATE OR REPLACE FUNCTION wsqueue.stream_end(of_stream text) RETURNS bigint
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    last bigint := (SELECT id FROM wsqueue.blocks_before(of_stream, 9223372036854775807, 1));
BEGIN
    RETURN greatest(0, last, max(last_id)) FROM wsqueue.blocks_around(coalesce(last, 0), coalesce(last, 0)) WHERE stream = of_stream;
END
$$;

-- Where a reading begins and ends: its messages have an id above `after` and up to `through`, and a time from `start` on.
CREATE OR REPLACE FUNCTION wsqueue.stream_window(
    of_stream text, since timestamptz, until timestamptz, OUT after bigint, OUT through bigint, OUT start timestamptz
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    start := greatest(since, wsqueue.kept_since(wsqueue.find_stream(of_stream)));
    IF since IS NOT NULL OR until IS NOT NULL THEN
        SELECT min(id) - 1, max(last_id) INTO after, through
        FROM wsqueue.blocks_between(of_stream, start, coalesce(until, 'infinity'));
    ELSE
        after := 0;
    END IF;
    IF until IS NULL THEN
        through := wsqueue.stream_end(of_stream);
    END IF;
    through := coalesce(through, 0);
    after := coalesce(after, through);
END
$$;

-- The blocks with matching messages from the id after `after` on, until about `most` messages or 4 MiB are found. The
-- last row has only an id: the page is complete up to that, and the caller must ignore messages outside that range.
CREATE OR REPLACE FUNCTION wsqueue.stream_page(
    of_stream text, after bigint, through bigint, since timestamptz, until timestamptz, regex text, of_key text, most integer
) RETURNS SETOF wsqueue.client_block
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    k wsqueue.block;
    wanted int4multirange;
    examined integer := 0;
    size bigint := 0;
    reached wsqueue.client_block;
BEGIN
    reached.id := through;
    FOR k IN
        SELECT * FROM wsqueue.blocks_around(after + 1, after + 1) WHERE stream = of_stream AND id <= after
        UNION ALL
        SELECT * FROM wsqueue.blocks_by_id(of_stream, after + 1, through)
    LOOP
        IF k.id > after + 1 AND (most <= 0 OR size >= 4194304 OR examined >= 2000) THEN
            reached.id := k.id - 1;
            EXIT;
        END IF;
        examined := examined + 1;
        wanted := wsqueue.matching(k, regex, since, until, of_key);
        CONTINUE WHEN wanted = '{}';
        RETURN QUERY SELECT * FROM wsqueue.for_client(k, wanted);
        most := most - wsqueue.count_of(wanted);
        size := size + k.size;
    END LOOP;
    RETURN NEXT reached;
END
$$;

-- The time from which a follower reads. It reads what is kept, so it needs a stream that keeps something.
CREATE OR REPLACE FUNCTION wsqueue.follow_start(of_stream text, since timestamptz) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    s wsqueue.stream := wsqueue.find_stream(of_stream);
BEGIN
    IF s.retain = '0' THEN
        PERFORM wsqueue.refuse(format('the stream %L keeps nothing to follow: its retention is 0', s.name));
    END IF;
    RETURN greatest(coalesce(since, clock_timestamp()), wsqueue.kept_since(s));
END
$$;

-- The transactions that are publishing to the stream. A prepared one has no name that lasts, so all of those are ''.
CREATE OR REPLACE FUNCTION wsqueue.stream_publishers(of_stream text) RETURNS text[]
LANGUAGE sql AS $$
    SELECT ARRAY(
        SELECT CASE WHEN pid IS NULL THEN '' ELSE virtualtransaction END FROM pg_locks
        WHERE locktype = 'advisory' AND objsubid = 1
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND (classid::bigint << 32 | objid::bigint) = wsqueue.publishing_lock(of_stream)
    )
$$;

-- Reading for other languages. Of `payload` and `bytes`, one is null.
CREATE OR REPLACE FUNCTION wsqueue.read(stream text, since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL)
RETURNS TABLE (
    id bigint, published_at timestamptz, type text, key text, payload json, bytes bytea, metadata json, priority integer,
    schema_version integer, dedupe_id text, tenant text
) LANGUAGE sql STABLE SET enable_seqscan = off SET jit = off AS $$
    SELECT m.id, m.published_at, m.type, m.key, CASE WHEN NOT m.is_bytes THEN m.payload::json END,
           CASE WHEN m.is_bytes THEN decode(m.payload, 'base64') END, m.metadata::json, m.priority, m.schema_version,
           m.dedupe_id, m.tenant
    FROM (SELECT greatest(since, wsqueue.kept_since(wsqueue.find_stream(read.stream))) AS start OFFSET 0) w,
        wsqueue.blocks_between(read.stream, w.start, coalesce(until, 'infinity')) k,
        wsqueue.block_messages(k, wsqueue.all_of(k)) m
    WHERE m.published_at >= w.start AND m.published_at < coalesce(until, 'infinity')
    ORDER BY m.id
$$;

-- `messages`, `oldest` and `newest` are about what can be read. `bytes` also has what upkeep has yet to delete.
-- `upkeep_age` is the seconds since any process did the stream's upkeep, or since it was created.
CREATE OR REPLACE FUNCTION wsqueue.stream_stats(
    of_stream text, OUT messages bigint, OUT bytes bigint, OUT oldest timestamptz, OUT newest timestamptz,
    OUT subscribers text[], OUT retain float8, OUT max_bytes bigint, OUT upkeep_age float8
) LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    s wsqueue.stream := wsqueue.find_stream(of_stream);
    cutoff timestamptz := wsqueue.kept_since(s);
    latest timestamptz;
BEGIN
    SELECT s.messages + coalesce(sum(count), 0), s.bytes + coalesce(sum(wsqueue.disk_bytes(k)), 0) INTO messages, bytes
    FROM wsqueue.block k WHERE stream = s.name AND version IS NOT NULL;
    messages := messages - (
        SELECT coalesce(sum(CASE WHEN last_at < cutoff THEN count
                                 ELSE (SELECT count(*) FROM unnest(times) moment WHERE moment < cutoff) END), 0)
        FROM wsqueue.block WHERE stream = s.name AND count > 0 AND num_nulls(disk_bytes) IN (0, 1) AND published_at < cutoff
    );
    IF messages > 0 THEN
        oldest := least((
            SELECT min(published_at) FROM generate_series(0, 1) tier, LATERAL (
                SELECT published_at FROM wsqueue.block
                WHERE stream = s.name AND count > 0 AND num_nulls(disk_bytes) = tier AND published_at >= cutoff
                ORDER BY published_at LIMIT 1
            ) first
        ), (
            SELECT min(moment) FROM wsqueue.blocks_between(s.name, cutoff, cutoff) k, unnest(k.times) moment
            WHERE moment >= cutoff
        ));
        SELECT max(published_at) INTO latest FROM generate_series(0, 1) tier, LATERAL (
            SELECT published_at FROM wsqueue.block WHERE stream = s.name AND count > 0 AND num_nulls(disk_bytes) = tier
            ORDER BY published_at DESC LIMIT 1
        ) last;
        newest := (SELECT max(last_at) FROM wsqueue.blocks_between(s.name, latest, 'infinity'));
    END IF;
    subscribers := ARRAY(SELECT queue FROM wsqueue.subscription WHERE stream = s.name ORDER BY queue);
    retain := extract(epoch FROM s.retain);
    max_bytes := s.max_bytes;
    upkeep_age := greatest(0, extract(epoch FROM clock_timestamp() - s.upkeep_at));
END
$$;
