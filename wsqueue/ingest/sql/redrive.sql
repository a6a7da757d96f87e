-- Redriving the dead letters that an ingest made. Such a letter holds a feed's item and not yet a message, so it stays
-- dead, and keeps its key held, until the leader has run it through the callbacks and replaced it.

-- Hands each of these dead letters that an existing ingest made to that ingest, and returns the others.
CREATE OR REPLACE FUNCTION wsqueue.redrive_to_ingests(ids bigint[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    letter record;
    handed bigint[] := '{}';
BEGIN
    FOR letter IN
        SELECT id, queue, metadata::json->'dead_in_ingest'->>'name' AS name FROM wsqueue.message
        WHERE id = ANY (ids) AND starts_with(metadata, '{"dead_in_ingest":')
    LOOP
        CONTINUE WHEN NOT EXISTS (SELECT FROM wsqueue.ingest WHERE name = letter.name);
        handed := handed || letter.id;
        INSERT INTO wsqueue.ingest_redrive VALUES (letter.id, letter.name) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            UPDATE wsqueue.message SET due = clock_timestamp(), error = format(
                E'Redriven: it waits for the ingest %L\n\n%s', letter.name, error
            ) WHERE id = letter.id;
            PERFORM wsqueue.regroup(letter.queue, letter.id);
        END IF;
    END LOOP;
    RETURN CASE WHEN handed = '{}' THEN ids ELSE ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(handed)) END;
END
$$;

-- Gives the new messages `ids` consecutive places in the queue, at `old_place`. To make room for several, the messages
-- before that place move down, and those are few when consumers keep up. If that would need places below 1, the messages
-- behind it move up instead, into the places that the new messages had. If more than 100,000 would have to move, only
-- those do that may share a key with the new ones.
CREATE OR REPLACE FUNCTION wsqueue.take_place(of_queue text, ids bigint[], old_place bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    extra integer := cardinality(ids) - 1;
    first_place bigint := old_place;
    lowest bigint := old_place;
    moving bigint[];
    keys text[] := ARRAY(SELECT key FROM wsqueue.message WHERE id = ANY (ids));
BEGIN
    IF extra > 0 THEN
        SELECT array_agg(id), least(min(seq), old_place) INTO moving, lowest
        FROM wsqueue.placed_between(of_queue, 0, old_place);
        IF lowest > extra THEN
            first_place := old_place - extra;
            lowest := lowest - extra;
        ELSE
            moving := ARRAY(SELECT id FROM wsqueue.placed_between(of_queue, old_place, ids[1]));
        END IF;
        UPDATE wsqueue.message SET seq = seq + CASE WHEN first_place < old_place THEN -extra ELSE extra END
        WHERE id = ANY (moving) AND queue = of_queue AND (cardinality(moving) <= 100000 OR key = ANY (keys) OR keyed) IS TRUE;
        PERFORM wsqueue.make_way(of_queue, lowest, keyed_entries => true);
    END IF;
    FOR n IN 0..extra LOOP
        UPDATE wsqueue.message SET seq = first_place + n WHERE id = ids[n + 1];
    END LOOP;
    PERFORM wsqueue.restore(of_queue, ids);
END
$$;

-- The queue's messages whose places lie strictly between these two.
CREATE OR REPLACE FUNCTION wsqueue.placed_between(of_queue text, above bigint, below bigint)
RETURNS TABLE (id bigint, seq bigint) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT m.id, m.seq FROM wsqueue.message m
    WHERE m.queue = of_queue AND m.state = 'ready' AND m.seq > above AND m.seq < below
    UNION ALL
    SELECT m.id, m.seq FROM wsqueue.message m
    WHERE m.queue = of_queue AND m.state IN ('parked', 'retry', 'dead') AND m.due IS NOT NULL
      AND m.seq > above AND m.seq < below;
END
$$;

-- Takes a redriven letter off its ingest's list. Returns its place, or null if it is no longer there to be redriven.
CREATE OR REPLACE FUNCTION wsqueue.end_redrive(of_queue text, letter bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.lock_queue(of_queue);
    DELETE FROM wsqueue.ingest_redrive WHERE id = letter;
    RETURN CASE WHEN FOUND THEN (SELECT seq FROM wsqueue.message WHERE id = letter AND due IS NOT NULL) END;
END
$$;

-- Leaves a redriven letter dead, with a new error.
CREATE OR REPLACE FUNCTION wsqueue.fail_redrive(of_queue text, letter bigint, new_error text) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
BEGIN
    IF wsqueue.end_redrive(of_queue, letter) IS NOT NULL THEN
        UPDATE wsqueue.message SET error = new_error, due = clock_timestamp() WHERE id = letter;
        PERFORM wsqueue.regroup(of_queue, letter);
    END IF;
END
$$;

-- Replaces a redriven letter by its messages, of which there may be none. The arguments from `into_queue` on are those
-- of wsqueue.store, with nothing to pack. Returns how many were no duplicates, or null if the letter is gone.
CREATE OR REPLACE FUNCTION wsqueue.replace_letter(
    letter bigint, is_stream boolean,
    into_queue text, batches wsqueue.batch[], dedupe_window float8, notify boolean, brief boolean
) RETURNS bigint LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    old_place bigint := wsqueue.end_redrive(into_queue, letter);
    before_id bigint;
    made record;
BEGIN
    IF old_place IS NULL THEN
        RETURN NULL;
    END IF;
    before_id := nextval('wsqueue.message_seq');
    IF is_stream THEN  -- a stream is a record, so they go at its end
        SELECT * INTO made FROM wsqueue.append(into_queue, batches, dedupe_window, notify, brief);
    ELSE
        SELECT * INTO made FROM wsqueue.store(into_queue, batches, dedupe_window, notify, brief);
    END IF;
    IF made.stored > 0 AND NOT is_stream THEN
        PERFORM wsqueue.take_place(into_queue, ARRAY(
            SELECT id FROM wsqueue.message
            WHERE id > before_id AND id <= made.last_id AND xmin = pg_current_xact_id()::xid ORDER BY id
        ), old_place);
    END IF;
    PERFORM wsqueue.discard(into_queue, ARRAY[letter]);
    RETURN made.stored;
END
$$;
