-- Subscribing a queue to a stream, and giving it messages that were published before. streams.sql has the theory.

-- The blocks that are owed to the queue, each with the subscription's regex. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.owed(of_queue text) RETURNS TABLE (k wsqueue.block, regex text)
LANGUAGE sql STABLE AS $$
    SELECT b.k, s.regex FROM wsqueue.subscription s, LATERAL (
        SELECT k FROM wsqueue.block k
        WHERE k.stream = s.stream AND k.version < s.version AND of_queue <> ALL (k.sent_to) AND NOT s.caught_up @> k.id
        OFFSET 0
    ) b
    WHERE s.queue = of_queue
$$;

CREATE OR REPLACE FUNCTION wsqueue.is_owed(of_queue text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM wsqueue.owed(of_queue));
END
$$;

-- What is owed to the queue, as entries, for queries that count or list messages without catching up.
CREATE OR REPLACE FUNCTION wsqueue.owed_entries(of_queue text) RETURNS SETOF wsqueue.message
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT e.* FROM wsqueue.owed(of_queue) o, wsqueue.entry_for(o.k, of_queue, wsqueue.matching(o.k, o.regex)) e
    WHERE e.packed > 0;
END
$$;

-- Gives the queue what it is owed, in the places that those messages would have had. Needs the queue's lock. It
-- writes no row that another queue shares, so it cannot deadlock with that one's claim or with the stream's upkeep.
CREATE OR REPLACE FUNCTION wsqueue.catch_up(of_queue text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    debt record;
    streams text[];
    ids bigint[];
    keyed boolean := false;
BEGIN
    FOR debt IN SELECT * FROM wsqueue.owed(of_queue) o ORDER BY (o.k).id LOOP
        PERFORM wsqueue.fan_out(debt.k, ARRAY[of_queue], ARRAY[debt.regex]);
        streams := array_append(streams, (debt.k).stream::text);
        ids := array_append(ids, (debt.k).id);
        keyed := keyed OR ((debt.k).packable AND (debt.k).key IS NOT NULL);
    END LOOP;
    IF ids IS NOT NULL THEN
        UPDATE wsqueue.subscription s SET caught_up = caught_up + (
            SELECT range_agg(int8range(id, id + 1)) FROM unnest(streams, ids) got (stream, id) WHERE got.stream = s.stream
        ) WHERE queue = of_queue AND stream = ANY (streams);
        PERFORM wsqueue.make_way(of_queue, ids[1], keyed);
    END IF;
END
$$;

-- Makes the queue hold each of these messages of a block once, as if it were new. One that is `claimed` stays as it is.
CREATE OR REPLACE FUNCTION wsqueue.replay_block(k wsqueue.block, of_queue text, wanted int4multirange, claimed bigint[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    e wsqueue.message;
    in_range bigint[] := ARRAY(SELECT id FROM wsqueue.message WHERE id BETWEEN k.id AND k.last_id AND queue = of_queue);
    copies bigint[];
    as_rows boolean := NOT k.packable;
BEGIN
    IF in_range <> '{}' THEN
        SELECT array_agg(id) FILTER (WHERE NOT running),
               wanted - coalesce(range_agg(int4range(pos, pos + 1)) FILTER (WHERE running), '{}')
        INTO copies, wanted FROM (
            SELECT *, id IN (SELECT unnest(claimed)) AS running
            FROM wsqueue.entry_ids(wsqueue.entry_for(k, of_queue, wanted)) WHERE (id IN (SELECT unnest(in_range))) IS TRUE
        ) held;
        IF wsqueue.delete_rows(of_queue, copies) < cardinality(in_range) THEN
            as_rows := true;
        END IF;
    END IF;
    SELECT * INTO e FROM wsqueue.message WHERE id = -k.id AND queue = of_queue;
    IF e.id = ANY (claimed) THEN
        wanted := wanted - e.positions;
        as_rows := true;
    ELSIF FOUND THEN
        wanted := wanted + e.positions;
        DELETE FROM wsqueue.message WHERE id = e.id AND queue = of_queue;
    END IF;
    -- A merged block has no one place: messages that came to the queue by another way may belong between its own.
    FOR e IN
        SELECT m.* FROM wsqueue.blocks_around(k.id, k.last_id) other,
            LATERAL (SELECT * FROM wsqueue.message WHERE id = -other.id AND queue = of_queue OFFSET 0) m
        WHERE other.id <> k.id AND (other.times IS NOT NULL OR k.times IS NOT NULL) AND m.id <> ALL (claimed)
    LOOP
        PERFORM wsqueue.unpack(e, e.positions);
        as_rows := true;
    END LOOP;
    IF as_rows THEN
        PERFORM wsqueue.insert_rows(k, wanted, ARRAY[of_queue]), wsqueue.release_blocks(ARRAY[k.id]);
    ELSE
        PERFORM wsqueue.insert_entry(k, of_queue, wanted);
    END IF;
END
$$;

-- Gives a subscriber what is kept from `since` on, which may be null for nothing. Those blocks are then not owed to it. If
-- it `is_new`, neither is any other that has committed. Returns how many messages. Needs both locks.
CREATE OR REPLACE FUNCTION wsqueue.replay(s wsqueue.stream, sub wsqueue.subscription, since timestamptz, is_new boolean)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    claimed bigint[] := ARRAY(SELECT unnest(ids) FROM wsqueue.consumers(sub.queue));
    block_ids bigint[];
    block_id bigint;
    k wsqueue.block;
    wanted int4multirange;
    keyed boolean := false;
    total bigint := 0;
BEGIN
    -- A moment that wsqueue.require_kept has accepted holds, even if it has passed out of the retention since.
    since := CASE WHEN since = '-infinity' THEN wsqueue.kept_since(s) ELSE coalesce(since, 'infinity') END;
    -- In one statement, so that a publish which commits meanwhile is either replayed or owed.
    WITH marked AS (
        UPDATE wsqueue.block
        SET sent_to = sent_to || sub.queue, version = CASE WHEN is_new AND version = s.version THEN sub.version ELSE version END
        WHERE stream = s.name AND version < sub.version AND (is_new OR last_at >= since) IS TRUE
    )
    SELECT ARRAY(SELECT id FROM wsqueue.blocks_between(s.name, since, 'infinity') ORDER BY id) INTO block_ids;

    FOREACH block_id IN ARRAY block_ids LOOP
        SELECT * INTO k FROM wsqueue.block WHERE id = block_id;
        wanted := wsqueue.matching(k, sub.regex, since);
        CONTINUE WHEN wanted = '{}';
        PERFORM wsqueue.replay_block(k, sub.queue, wanted, claimed);
        total := total + wsqueue.count_of(wanted);
        keyed := keyed OR k.key IS NOT NULL;
    END LOOP;
    IF total > 0 THEN
        PERFORM wsqueue.make_way(sub.queue, block_ids[1], keyed);
    END IF;
    RETURN total;
END
$$;

-- Refuses `since` if a message from then on has expired. With `strictly`, it refuses any moment beyond the retention.
-- '-infinity' stands for the earliest that is kept.
CREATE OR REPLACE FUNCTION wsqueue.require_kept(s wsqueue.stream, since timestamptz, strictly boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    cutoff timestamptz := wsqueue.kept_since(s);
BEGIN
    IF strictly AND s.retain = '0' THEN
        PERFORM wsqueue.refuse(format('the stream %L keeps nothing: its retention is 0', s.name));
    ELSIF since > '-infinity' AND since < cutoff AND (strictly OR since <= s.expired_to OR EXISTS (
        SELECT FROM wsqueue.blocks_between(s.name, since, cutoff) k WHERE wsqueue.matching(k, NULL, since, cutoff) <> '{}'
    )) THEN
        PERFORM wsqueue.refuse(format(
            'the stream %L does not reach back to %s: the earliest that it keeps is %s', s.name, to_json(since) #>> '{}',
            to_json(coalesce((wsqueue.stream_stats(s.name)).oldest, cutoff)) #>> '{}'
        ));
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.subscribe(
    of_stream text, of_queue text, new_patterns text[], new_regex text, since timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s wsqueue.stream;
    sub wsqueue.subscription;
BEGIN
    -- A repeat waits for no lock, and needs no privilege but SELECT.
    IF EXISTS (SELECT FROM wsqueue.subscription WHERE stream = of_stream AND queue = of_queue AND patterns = new_patterns) THEN
        RETURN;
    END IF;
    s := wsqueue.lock_stream(of_stream);
    PERFORM wsqueue.lock_queue(of_queue);
    PERFORM wsqueue.catch_up(of_queue);
    UPDATE wsqueue.subscription SET patterns = new_patterns, regex = new_regex WHERE stream = of_stream AND queue = of_queue;
    IF FOUND THEN
        RETURN;
    END IF;
    PERFORM wsqueue.require_kept(s, since, strictly => false);
    INSERT INTO wsqueue.subscription
    VALUES (of_stream, of_queue, nextval('wsqueue.message_seq'), new_patterns, new_regex) RETURNING * INTO sub;
    UPDATE wsqueue.stream SET version = sub.version WHERE name = of_stream;
    INSERT INTO wsqueue.queue (name, subscribed) VALUES (of_queue, true) ON CONFLICT (name) DO UPDATE SET subscribed = true;
    PERFORM wsqueue.replay(s, sub, since, is_new => true);
END
$$;

-- Returns whether the queue was a subscriber. It keeps the messages that it has.
CREATE OR REPLACE FUNCTION wsqueue.unsubscribe(of_stream text, of_queue text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    was boolean;
BEGIN
    PERFORM wsqueue.lock_stream(of_stream), wsqueue.lock_queue(of_queue);
    PERFORM wsqueue.catch_up(of_queue);
    DELETE FROM wsqueue.subscription WHERE stream = of_stream AND queue = of_queue;
    was := FOUND;
    UPDATE wsqueue.queue SET subscribed = EXISTS (SELECT FROM wsqueue.subscription WHERE queue = of_queue) WHERE name = of_queue;
    RETURN was;
END
$$;

-- Returns how many messages it has put in the queue. If it returns a `refusal`, or null because handlers are still
-- running, it has changed nothing, holds no lock, and leaves the caller's transaction usable.
CREATE OR REPLACE FUNCTION wsqueue.rewind(of_stream text, of_queue text, since timestamptz, OUT replayed bigint, OUT refusal text)
LANGUAGE plpgsql AS $$
DECLARE
    settings jsonb;
    s wsqueue.stream;
    sub wsqueue.subscription;
BEGIN
    settings := wsqueue.join_transaction('rewind');
    s := wsqueue.lock_stream(of_stream);
    PERFORM wsqueue.lock_queue(of_queue);
    SELECT * INTO sub FROM wsqueue.subscription WHERE stream = of_stream AND queue = of_queue;
    IF NOT FOUND THEN
        PERFORM wsqueue.refuse(format('the queue %L does not subscribe to the stream %L', of_queue, of_stream));
    ELSIF NOT (SELECT paused FROM wsqueue.queue WHERE name = of_queue) AND EXISTS (
        SELECT FROM wsqueue.consumers(of_queue) WHERE NOT wsqueue.lapsed(beat, lease, presence)
    ) THEN
        PERFORM wsqueue.refuse(format('the queue %L has running consumers; pause it before you rewind it', of_queue));
    END IF;
    PERFORM wsqueue.require_kept(s, since, strictly => true);
    IF EXISTS (SELECT FROM wsqueue.consumers(of_queue) WHERE ids <> '{}') THEN
        RAISE object_in_use;
    END IF;
    replayed := wsqueue.replay(s, sub, since, is_new => false);
    PERFORM wsqueue.leave_transaction(settings);
EXCEPTION
    WHEN SQLSTATE 'WQ002' OR SQLSTATE 'WQ003' THEN refusal := SQLERRM;
    WHEN object_in_use THEN NULL;
END
$$;
