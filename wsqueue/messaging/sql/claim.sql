-- How many from the start of a choice to take: what fits in `max_bytes` bytes, or one if a worker is idle. Messages that a
-- consumer has died with are not fetched ahead, so that the next death has few suspects, and one on its `last_chance`
-- is not taken with others.
CREATE OR REPLACE FUNCTION wsqueue.claimable_count(ids bigint[], max_bytes bigint, idle integer, last_chance integer) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    RETURN count(*) FROM (
        SELECT c.n, sum(octet_length(m.payload) + coalesce(octet_length(m.metadata), 0)) OVER so_far AS size,
               count(*) FILTER (WHERE m.crashes > 0) OVER so_far AS suspects, max(m.crashes) OVER so_far AS crashes
        FROM unnest(ids) WITH ORDINALITY c (id, n), LATERAL (SELECT * FROM wsqueue.message WHERE id = c.id OFFSET 0) m
        WINDOW so_far AS (ORDER BY c.n)
    ) running
    WHERE (size <= max_bytes OR (n = 1 AND idle > 0)) AND suspects <= idle AND crashes < last_chance;
END
$$;

-- A consumer's one call. It says what it still has (`keep`) and what became of the rest, so repeating a call whose answer
-- was lost is safe, and releases what that answer held. Then it claims up to `want` messages, `idle` of which could start
-- at once. Only ids are returned: a client that froze while reading payloads would keep the queue locked.
CREATE OR REPLACE FUNCTION wsqueue.ack_and_claim(
    me bigint, of_queue text, this_turn bigint, last_stored_turn bigint, phase text,
    keep bigint[], done bigint[], committed bigint[], failures json,
    want integer, idle integer, max_bytes bigint, suspects jsonb,
    OUT status text, OUT taken bigint[], OUT crashes integer, OUT next_due float8, OUT stored_turn bigint
) LANGUAGE plpgsql SET lock_timeout = '5s' AS $$
DECLARE
    c wsqueue.consumer;
    q wsqueue.queue;
    had integer;
    claimed bigint[];
    busy text[];
    holding wsqueue.state[];
    chosen wsqueue.choice;
    last_chance integer;
    n integer := 0;
BEGIN
    PERFORM wsqueue.lock_queue(of_queue);
    SELECT * INTO c FROM wsqueue.consumer WHERE id = me;
    IF NOT FOUND OR c.turn >= this_turn THEN
        status := 'lost';
        RETURN;
    END IF;
    -- A failover has lost commits that the consumer saw. Its ids may have been handed out again, so believe nothing.
    IF c.turn < last_stored_turn OR (committed <> '{}' AND EXISTS (SELECT FROM wsqueue.message WHERE id = ANY (committed))) THEN
        DELETE FROM wsqueue.consumer WHERE id = me;
        PERFORM wsqueue.take_back(c, false);
        status := 'lost';
        RETURN;
    END IF;
    crashes := 0;
    stored_turn := c.turn;
    had := cardinality(c.ids);
    IF had > cardinality(keep) THEN
        c := wsqueue.acknowledge(c, keep, done || committed, failures);
    END IF;
    IF phase = 'leaving' THEN
        DELETE FROM wsqueue.consumer WHERE id = me;
        PERFORM wsqueue.notify('queue:' || of_queue);
        RETURN;
    END IF;
    IF suspects IS NOT NULL THEN
        PERFORM wsqueue.evict_dead(of_queue, suspects);
    END IF;
    next_due := wsqueue.admit_due(of_queue);
    SELECT * INTO q FROM wsqueue.queue WHERE name = of_queue;

    IF q.paused THEN
        status := 'paused';
    ELSIF want > 0 THEN
        SELECT c.ids || array_agg(held.id), array_remove(c.keys || array_agg(held.key), NULL) INTO claimed, busy
        FROM wsqueue.consumer other, unnest(other.ids, other.keys) held (id, key)
        WHERE other.queue = of_queue AND other.id <> me;
        holding := CASE WHEN c.skip_dead THEN '{retry}' ELSE '{retry,dead}' END;
        IF NOT wsqueue.any_in_state(of_queue, holding) THEN
            holding := NULL;
        END IF;

        IF NOT q.ordered THEN
            chosen := wsqueue.choose_by_key(q, want, claimed, busy, holding);
        ELSIF claimed = '{}' THEN
            chosen := wsqueue.choose_in_order(q, want, holding);
        END IF;

        n := coalesce(cardinality(chosen.ids), 0);
        IF chosen.size > max_bytes OR chosen.crashes > 0 THEN
            last_chance := greatest(1, c.max_crashes - 1);
            n := wsqueue.claimable_count(chosen.ids, max_bytes, idle, last_chance);
            status := CASE WHEN n > 0 THEN 'again' END;
            IF n = 0 AND idle > 0 THEN
                SELECT 'suspect', 1, m.crashes INTO status, n, crashes FROM wsqueue.message m WHERE id = chosen.ids[1];
            END IF;
        ELSIF n = 0 AND NOT q.ordered AND (holding IS NOT NULL OR (idle > 0 AND busy <> '{}')) THEN
            -- Nothing is parked behind a dead letter that another consumer would skip.
            IF EXISTS (SELECT FROM wsqueue.consumer WHERE queue = of_queue AND skip_dead) THEN
                holding := '{retry}';
            END IF;
            status := CASE WHEN wsqueue.park(q, claimed, busy, holding, idle > 0) THEN 'again' END;
        END IF;
        taken := chosen.ids[:n];
        IF q.handled >= q.raised + 2048 THEN
            PERFORM wsqueue.raise_floor(q, claimed || taken);
        END IF;
    END IF;

    IF n > 0 OR had > cardinality(c.ids) OR c.stopping <> (phase = 'stopping') THEN  -- an idle poll writes nothing
        UPDATE wsqueue.consumer
        SET turn = this_turn, stopping = phase = 'stopping', ids = c.ids || taken, keys = c.keys || chosen.keys[:n],
            isolated = CASE WHEN isolated = ANY (c.ids) THEN isolated END
        WHERE id = me RETURNING turn INTO stored_turn;
    END IF;
END
$$;
