-- Storing a batch.
--
-- A feed that sends items again must find their dedupe ids after a stop of any length. So those ids are stored with an
-- expiry a century away, and the ingest deletes them itself, by a clock that runs only while it leads. If the feed is
-- known to replay, the clock also all but stops while nothing new is stored.
--
-- With item_id, an ingest whose feed cannot resume drops duplicates itself, and logs each batch's ids as one row. Its
-- messages then need no rows in the table of dedupe ids, unless someone else may be storing the same ids.

-- The advisory lock that keeps a batch without such rows apart from publishers, who could not see its ids before its
-- commit, nor it theirs. Whoever writes dedupe ids shares the lock. The batch takes it alone, or else writes rows too.
-- Scopes share 1,024 locks, so that a transaction which publishes to many queues cannot fill the server's lock table.
CREATE OR REPLACE FUNCTION wsqueue.dedupe_lock(scope text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT (hashtext('wsqueue.dedupe')::bigint << 32) | (hashtext(scope) & 1023)
$$;

-- Deletes the dedupe ids of up to `most` batches that were stored between two readings of the ingest's clock. Returns
-- the `since` of the next call, which is thus spared the deleted rows that an old transaction keeps in the index.
CREATE OR REPLACE FUNCTION wsqueue.expire_ingest_ids(feed text, since float8, before_clock float8, most integer)
RETURNS float8 LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    old wsqueue.ingest_dedupe;
    reached float8 := since;
BEGIN
    FOR old IN
        DELETE FROM wsqueue.ingest_dedupe WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM wsqueue.ingest_dedupe
            WHERE name = feed AND clock >= since AND clock < before_clock ORDER BY clock LIMIT most
        )) RETURNING *
    LOOP
        -- IS TRUE keeps the planner from reading all ids of the queue through the primary key.
        DELETE FROM wsqueue.dedupe WHERE expires = old.expires AND (queue = old.queue) IS TRUE;
        reached := greatest(reached, old.clock);
    END LOOP;
    RETURN reached;
END
$$;

-- Records the dedupe ids that this transaction has stored, all of which have one expiry from `earliest` on.
CREATE OR REPLACE FUNCTION wsqueue.track_ingest_ids(feed text, into_queue text, at_clock float8, earliest timestamptz)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    INSERT INTO wsqueue.ingest_dedupe
    SELECT feed, at_clock, into_queue, expires FROM wsqueue.dedupe
    WHERE expires >= earliest AND xmin = pg_current_xact_id()::xid ORDER BY expires LIMIT 1;
END
$$;

-- Those of the ids that would make a message of this queue a duplicate.
CREATE OR REPLACE FUNCTION wsqueue.known_ids(of_queue text, ids text[]) RETURNS text[]
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN ARRAY(
        SELECT d.dedupe_id FROM unnest(ids) given, LATERAL (
            SELECT dedupe_id, expires FROM wsqueue.dedupe
            WHERE queue = of_queue AND dedupe_id = given COLLATE "C" OFFSET 0
        ) d
        WHERE d.expires > clock_timestamp()
    );
END
$$;

-- Those of a publisher's dedupe ids that no ingest has lately stored in this scope.
CREATE OR REPLACE FUNCTION wsqueue.not_in_id_log(scope text, given text[]) RETURNS text[]
LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    -- A single id that JSON spells as it is can be searched for, which spares parsing the other rows.
    needle text := CASE WHEN cardinality(given) = 1 AND given[1] ~ '^[A-Za-z0-9:_.-]+$' THEN '"' || given[1] || '"' END;
BEGIN
    RETURN ARRAY(
        SELECT unnest(given) EXCEPT
        SELECT json_array_elements_text(l.ids::json) FROM wsqueue.ingest i JOIN wsqueue.ingest_id_log l USING (name)
        WHERE i.id_scope = scope AND l.expires > i.dedupe_clock AND NOT l.has_rows
          AND (needle IS NULL OR strpos(l.ids, needle) > 0)
    );
END
$$;

-- Whether one of these ids has a row in the table of dedupe ids, as after a publish.
CREATE OR REPLACE FUNCTION wsqueue.shares_ids(scope text, item_ids text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM wsqueue.dedupe WHERE queue = scope ORDER BY dedupe_id LIMIT 1;  -- the order makes it use the index
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    RETURN wsqueue.known_ids(scope, ARRAY(SELECT json_array_elements_text(item_ids::json))) <> '{}';
END
$$;

-- Stores a batch and its checkpoint, if `me` still leads and has not stored it before. The arguments from `into_queue` on
-- are those of the function that stores messages.
--
-- `last_batch` is the number of the batch before, or null if `me` does not lead. If it is less than `number` - 1, a
-- failover has lost batches, and the batch of a feed that `resumes` is refused. `added` is how many messages the batch
-- stored, also when it is repeated, or null if it is refused.
CREATE OR REPLACE FUNCTION wsqueue.ingest_batch(
    feed text, me bigint, number bigint, resumes boolean, replays boolean, only_repeats boolean,
    moves boolean, new_checkpoint text, shared boolean, tail text[], is_stream boolean, caught_up float8,
    item_ids text, id_count integer, ids_kept bigint, after_gap boolean, own_ids boolean,
    into_queue text, batches wsqueue.batch[], dedupe_window float8, notify boolean, brief boolean,
    OUT added bigint, OUT last_batch bigint
) LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    feed_row wsqueue.ingest;
    moment timestamptz;
    keeps_ids boolean := EXISTS (SELECT FROM unnest(batches) b WHERE b.dedupe_id IS NOT NULL);
    kept_for float8 := CASE WHEN keeps_ids THEN 100 * 365 * 86400::float8 ELSE dedupe_window END;
    scope text := wsqueue.dedupe_scope(into_queue, is_stream);
    needs_rows boolean := keeps_ids;
    has_lock boolean := false;
    beside_another boolean;
BEGIN
    SELECT * INTO feed_row FROM wsqueue.ingest WHERE name = feed AND leader = me FOR NO KEY UPDATE;
    last_batch := feed_row.batch;
    IF NOT FOUND OR (resumes AND last_batch < number - 1) THEN
        RETURN;
    ELSIF last_batch >= number THEN
        added := feed_row.batch_stored;
        RETURN;
    END IF;

    moment := clock_timestamp();
    IF keeps_ids AND NOT replays THEN
        feed_row.dedupe_clock := feed_row.dedupe_clock + greatest(extract(epoch FROM moment - feed_row.dedupe_clock_at), 0);
        feed_row.dedupe_clock_at := moment;
        feed_row.ids_expired_to := wsqueue.expire_ingest_ids(feed, feed_row.ids_expired_to, feed_row.dedupe_clock - dedupe_window, 100);
    END IF;
    IF keeps_ids AND item_ids IS NOT NULL THEN
        IF NOT replays AND NOT own_ids THEN
            has_lock := pg_try_advisory_xact_lock(wsqueue.dedupe_lock(scope));
        END IF;
        IF NOT has_lock THEN  -- this waits for another ingest's batch, so that the next statement sees that ingest
            PERFORM pg_advisory_xact_lock_shared(wsqueue.dedupe_lock(scope));
        END IF;
    END IF;
    -- Beside another ingest with item ids, it stores as a publisher does: with rows, and checked against the logs.
    beside_another := keeps_ids AND item_ids IS NOT NULL AND EXISTS (
        SELECT FROM wsqueue.ingest WHERE id_scope = scope AND name <> feed AND beat > moment - make_interval(secs => dedupe_window)
    );
    IF keeps_ids AND item_ids IS NOT NULL AND NOT beside_another THEN
        needs_rows := NOT has_lock OR wsqueue.shares_ids(scope, item_ids);
        -- For wsqueue.remember_ids.
        PERFORM set_config('wsqueue_transaction.ingest_ids', CASE WHEN needs_rows THEN 'rows' ELSE 'logged' END, true);
    END IF;
    IF is_stream THEN
        SELECT s.stored INTO added FROM wsqueue.append(into_queue, batches, kept_for, notify, brief) s;
    ELSE
        SELECT s.stored INTO added FROM wsqueue.store(into_queue, batches, kept_for, notify, brief) s;
    END IF;
    IF needs_rows AND added > 0 THEN
        -- An outage or a silence of the feed counts for at most a tenth of the window.
        feed_row.dedupe_clock := feed_row.dedupe_clock
            + least(greatest(extract(epoch FROM moment - feed_row.dedupe_clock_at), 0), dedupe_window / 10);
        feed_row.dedupe_clock_at := moment;
        PERFORM wsqueue.track_ingest_ids(feed, scope, feed_row.dedupe_clock, moment + make_interval(secs => kept_for - 0.001));
        feed_row.ids_expired_to := wsqueue.expire_ingest_ids(feed, feed_row.ids_expired_to, feed_row.dedupe_clock - dedupe_window, 10);
    ELSIF beside_another THEN  -- an id that was found in a log has got a row all the same
        PERFORM wsqueue.track_ingest_ids(feed, scope, feed_row.dedupe_clock, moment + make_interval(secs => kept_for - 0.001));
    END IF;

    IF id_count > 0 THEN
        feed_row.logged_ids := feed_row.logged_ids + id_count;
        INSERT INTO wsqueue.ingest_id_log
        VALUES (beside_another, feed, feed_row.logged_ids, feed_row.dedupe_clock + dedupe_window, after_gap, item_ids);
        IF feed_row.logged_ids % 4096 < id_count THEN  -- not for each of a quiet feed's small batches
            DELETE FROM wsqueue.ingest_id_log
            WHERE name = feed AND through >= feed_row.log_start AND through < feed_row.logged_ids - ids_kept;
            feed_row.log_start := greatest(feed_row.log_start, feed_row.logged_ids - ids_kept);
        END IF;
    END IF;

    IF moves THEN
        feed_row.checkpoint := new_checkpoint;
        DELETE FROM wsqueue.ingest_tail WHERE name = feed;
    END IF;
    IF tail <> '{}' THEN
        INSERT INTO wsqueue.ingest_tail VALUES (feed, feed_row.checkpoint, tail);
    END IF;
    UPDATE wsqueue.ingest
    SET batch = number, batch_stored = added, stored = stored + added, beat = clock_timestamp(), to_stream = is_stream,
        checkpoint = feed_row.checkpoint, shares_positions = shares_positions OR shared,
        dedupe_clock = feed_row.dedupe_clock, dedupe_clock_at = feed_row.dedupe_clock_at,
        ids_expired_to = feed_row.ids_expired_to, log_start = feed_row.log_start,
        caught_up_at = caught_up, logged_ids = feed_row.logged_ids, id_scope = CASE WHEN item_ids IS NOT NULL THEN scope END,
        last_item_at = CASE WHEN added = 0 AND (cardinality(batches) > 0 OR only_repeats) THEN last_item_at
                            ELSE clock_timestamp() END
    WHERE name = feed;
END
$$;

-- Where a feed resumes: its checkpoint, whether frames share positions, and the items stored after the checkpoint.
CREATE OR REPLACE FUNCTION wsqueue.resume_point(feed text, OUT saved text, OUT shared boolean, OUT tail text[])
LANGUAGE plpgsql AS $$
BEGIN
    SELECT checkpoint, shares_positions INTO saved, shared FROM wsqueue.ingest WHERE name = feed;
    tail := ARRAY(
        SELECT unnest(fingerprints) FROM wsqueue.ingest_tail WHERE name = feed AND checkpoint IS NOT DISTINCT FROM saved
    );
END
$$;
