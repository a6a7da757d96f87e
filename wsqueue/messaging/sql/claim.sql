-- Claiming messages: a theory of operation.
--
-- A consumer's row lists the ids and keys of the messages that it has. So a claim writes that one row and no message,
-- and one renewal covers them all. A healthy message is inserted once and deleted once.
--
-- Claims of one queue take turns under an advisory lock. Only publishers act at the same time, and they only add rows.
-- A claim *scans* the ready rows by priority and then by place (`seq`), from the queue's floors on (floors.sql). A
-- *line* is the messages of one key, or with `ordered` the whole queue. The scan passes over the lines that are held,
-- by a consumer or by a failed message, and parks long ones (lines.sql). If it can meet a line in the middle, as when
-- there are several priorities, the claim takes that line from its start instead (line_order.sql). A row of the scan may
-- be an entry that stands for a block of messages (blocks.sql). If messages have tenants, those take turns (tenants.sql).

-- Whether a publisher that has committed since the queue was opened may have messages where no scan looks: under the
-- floors, or in a stream.
CREATE OR REPLACE FUNCTION wsqueue.hides_messages(q wsqueue.queue) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (q.open_publishers <> '{}' AND wsqueue.ended_publishers(q) <> '{}') OR (q.subscribed AND wsqueue.is_owed(q.name));
END
$$;

-- Chooses rows for a consumer, within its limits. The status is as wsqueue.ack_and_claim returns it.
CREATE OR REPLACE FUNCTION wsqueue.claim(q wsqueue.queue, c wsqueue.consumer, d wsqueue.demand) RETURNS wsqueue.choice
LANGUAGE plpgsql AS $$
DECLARE
    began timestamptz := clock_timestamp();
    h wsqueue.holds := wsqueue.find_holds(q, c);
    chosen wsqueue.choice;
    last_chance integer := greatest(1, c.max_crashes - 1);
    has_tenants boolean := wsqueue.has_tenants(q.name);
    n integer;
BEGIN
    IF q.ordered AND h.claimed <> '{}' THEN
        RETURN chosen;
    END IF;
    IF (has_tenants OR d.tenant_cap IS NOT NULL) AND NOT q.ordered THEN
        chosen := wsqueue.choose_fairly(q, c, d, h);
    ELSE
        FOR pass IN 1..4 LOOP
            chosen := wsqueue.choose(q, d, h);
            EXIT WHEN chosen.status IS DISTINCT FROM 'unpacked';
            chosen.status := 'again';
        END LOOP;
    END IF;
    -- A publisher that has committed meanwhile may have earlier messages of these lines where the scan did not look, which
    -- includes those with a tenant. Or an ingest may have committed a dead letter that holds one of them.
    IF wsqueue.hides_messages(q) OR (chosen.count > 0 AND NOT has_tenants AND wsqueue.has_tenants(q.name))
        OR (chosen.count > 0 AND h.holding IS NULL AND NOT c.skip_dead AND wsqueue.first_due(q, 'dead') IS NOT NULL)
    THEN
        RETURN wsqueue.ask_again();
    END IF;

    IF chosen.size > d.max_bytes OR chosen.crashes > 0 THEN
        n := wsqueue.claimable_count(q.name, chosen.ids, d, last_chance);
        chosen.status := CASE WHEN n > 0 THEN 'again' END;
        chosen.crashes := 0;
        IF n = 0 AND d.idle > 0 THEN
            SELECT 'suspect', 1, crashes INTO chosen.status, n, chosen.crashes
            FROM wsqueue.message WHERE id = chosen.ids[1] AND queue = q.name;
        END IF;
        chosen.ids := chosen.ids[:n];
        chosen.keys := chosen.keys[:n];
    END IF;

    q := wsqueue.track_priorities(q, chosen.priorities);
    -- A slow scan that found little has passed over rows that it cannot see, which others may have left.
    IF q.churn + c.churn >= 1024 OR (
        chosen.count < 8 AND chosen.status IS NULL AND clock_timestamp() - began > '2 ms'
        AND q.drawn + 1024 < (SELECT last_value FROM wsqueue.message_seq)
    ) THEN
        PERFORM wsqueue.raise_floors(q, h.claimed);  -- not past the choice, which the caller may drop
    END IF;
    RETURN chosen;
END
$$;

CREATE TYPE wsqueue.claim_answer AS (status text, taken bigint[], crashes integer, next_due float8, stored_turn bigint);

-- A consumer's one call. It says which rows it still has (`keep`) and what became of the rest, so repeating a call whose
-- answer was lost is safe, and releases what that answer held. Then it claims more. wsqueue.read_claim has the messages.
--
-- `phase` is 'running', 'stopping' or 'leaving', or for a consumer that has nothing in hand 'waking'. That call does not
-- wait for the disk. If it has written, the next is 'flushing' and follows at once.
--
-- `quick` says that the consumer will be done in a moment with all that it has. `last_stored_turn` is the `stored_turn` of
-- its previous answer. `kept` is for history.sql. The status is null or one of these:
--
--   lost     the lease is gone              paused   the queue is paused
--   again    there is more: ask at once     busy     there is more when a quick consumer has freed its keys
--   suspect  the one message taken has been through `crashes` deaths, and is to run in quarantine
--   filling  messages were left, because they make no whole batch of `multiple_of` (whole_batches.sql)
CREATE OR REPLACE FUNCTION wsqueue.ack_and_claim(
    me bigint, of_queue text, this_turn bigint, last_stored_turn bigint, phase text, quick boolean,
    keep bigint[], done bigint[], committed bigint[], failures json, settled json, kept jsonb,
    d wsqueue.demand, lookahead float8, suspects jsonb, multiple_of integer DEFAULT 1
) RETURNS wsqueue.claim_answer LANGUAGE plpgsql SET lock_timeout = '5s' AS $$
DECLARE
    q wsqueue.queue := wsqueue.open_queue(of_queue);
    c wsqueue.consumer;
    changed boolean;
    chosen wsqueue.choice;
    answer wsqueue.claim_answer;
BEGIN
    SELECT * INTO c FROM wsqueue.consumer WHERE queue = of_queue AND generation = q.generation AND id = me;
    IF NOT FOUND OR c.turn >= this_turn THEN
        answer.status := 'lost';
        RETURN answer;
    END IF;
    -- A failover or a crash has lost commits that the consumer saw. Its ids may be others' now, so no report counts.
    IF c.turn < last_stored_turn OR (
        (committed <> '{}' OR settled IS NOT NULL) AND wsqueue.commit_is_lost(c, committed, settled)
    ) THEN
        PERFORM wsqueue.evict(c, crashed => false);
        answer.status := 'lost';
        RETURN answer;
    END IF;

    changed := cardinality(c.ids) > cardinality(keep) OR settled IS NOT NULL;
    IF changed THEN
        c := wsqueue.acknowledge(c, keep, done, committed, failures, settled, kept);
    END IF;
    IF phase = 'leaving' THEN
        PERFORM wsqueue.deregister(c);
        answer.stored_turn := this_turn;
        RETURN answer;
    END IF;
    IF suspects IS NOT NULL THEN
        PERFORM wsqueue.evict_dead(of_queue, suspects);
    END IF;
    answer.next_due := wsqueue.admit_due(q, lookahead);

    c.quick_until := CASE WHEN quick THEN clock_timestamp() + '0.1 s' END;
    IF q.paused THEN
        answer.status := 'paused';
    ELSIF d.want > 0 THEN
        IF q.subscribed THEN
            PERFORM wsqueue.catch_up(of_queue);
        END IF;
        SELECT * INTO q FROM wsqueue.queue WHERE name = of_queue;  -- the steps above may have lowered the floors
        IF phase = 'waking' THEN
            SET LOCAL synchronous_commit = off;
            chosen := CASE WHEN multiple_of = 1 AND d.tenant_cap IS NULL THEN wsqueue.claim_all(q, c, d) END;
        END IF;
        IF chosen.ids IS NULL THEN
            chosen := CASE WHEN multiple_of > 1 THEN wsqueue.claim_whole_batches(q, c, d, multiple_of) ELSE wsqueue.claim(q, c, d) END;
        END IF;
        answer.status := chosen.status;
        answer.taken := chosen.ids;
        answer.crashes := chosen.crashes;
    END IF;

    answer.stored_turn := c.turn;
    -- An idle poll writes nothing. A commit waits for the disk only if it has written.
    IF changed OR chosen.ids <> '{}' OR c.stopping <> (phase = 'stopping') OR phase = 'flushing' THEN
        UPDATE wsqueue.consumer
        SET turn = this_turn, stopping = phase = 'stopping', ids = c.ids || chosen.ids, keys = c.keys || chosen.keys,
            handled = c.handled, quick_until = c.quick_until, churn = churn + 8 + coalesce(cardinality(chosen.ids), 0),
            last_tenant = coalesce(chosen.last_tenant, last_tenant), isolated = CASE WHEN isolated = ANY (c.ids) THEN isolated END
        WHERE queue = of_queue AND generation >= q.generation AND id = me RETURNING turn INTO answer.stored_turn;
    END IF;
    RETURN answer;
END
$$;

-- A message as a handler gets it: see row.py.
CREATE TYPE wsqueue.client_row AS (
    payload text, is_bytes boolean, type text, key text, metadata text, dedupe_id text, priority integer,
    schema_version integer, error text, tenant text, id bigint, attempts integer, deferrals integer, published_at float8
);

-- Follows wsqueue.ack_and_claim in the same round trip, but in a transaction of its own, because a client that froze while
-- reading payloads would keep the queue locked. The answer is handed over in a setting of the session.
--
-- A client gets only one result, so three kinds of row share these columns. The first row's payload is the answer, in
-- JSON. A message is itself. An entry has its block's payloads and metadata, and in `error` the rest, in JSON.
CREATE OR REPLACE FUNCTION wsqueue.read_claim(of_queue text) RETURNS SETOF wsqueue.client_row
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET jit = off SET lock_timeout = '5s'
SET work_mem = '64MB'  -- or the result of a large claim would go through a temporary file
AS $$
DECLARE
    answer wsqueue.claim_answer := current_setting('wsqueue_claim.answer')::wsqueue.claim_answer;
    cleared text := set_config('wsqueue_claim.answer', '', false);
    r wsqueue.client_row;
    b wsqueue.client_block;
BEGIN
    r.payload := to_json(answer);
    RETURN NEXT r;
    IF 0 < ANY (answer.taken) THEN
        RETURN QUERY
        SELECT payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, NULL, tenant, id, attempts,
               deferrals, date_part('epoch', coalesce(published_at, queued_at))
        FROM wsqueue.message WHERE id = ANY (answer.taken) AND queue = of_queue AND (packed IS NULL) IS TRUE;
    END IF;
    IF 0 > ANY (answer.taken) THEN
        FOR b IN SELECT * FROM wsqueue.read_entries(of_queue, answer.taken) LOOP
            r.id := -b.id;
            r.payload := b.payloads;
            r.metadata := b.metadata;
            b.payloads := NULL;
            b.metadata := NULL;
            r.error := to_json(b);
            RETURN NEXT r;
        END LOOP;
    END IF;
END
$$;
