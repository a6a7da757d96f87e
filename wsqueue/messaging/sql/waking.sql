-- The claim of a consumer that was idle, which decides how soon a new message starts. Everything here needs the queue's
-- lock. claim.sql has the theory.

-- All the ready rows of a quiet queue, if they are a few of one priority and nothing can hold them up, and else null.
-- wsqueue.claim would take the same, but it reads much more, which is slow when the server's caches have gone cold.
CREATE OR REPLACE FUNCTION wsqueue.claim_all(q wsqueue.queue, c wsqueue.consumer, d wsqueue.demand) RETURNS wsqueue.choice
LANGUAGE plpgsql AS $$
DECLARE
    m record;
    chosen wsqueue.choice;
    of_priority integer;
    size bigint := 0;
    has_lines boolean := q.ordered;
BEGIN
    FOR m IN SELECT id, key, priority, crashes, packed, wsqueue.size_of(NULL, payload, metadata) FROM wsqueue.ready(q) LOOP
        size := size + m.size_of;
        IF m.packed IS NOT NULL OR m.crashes > 0 OR m.priority <> of_priority OR m.priority <> ALL (q.priorities)
            OR size > d.max_bytes OR cardinality(chosen.ids) = least(d.want, 16)
        THEN
            RETURN NULL;
        END IF;
        of_priority := m.priority;
        has_lines := has_lines OR m.key IS NOT NULL;
        chosen.ids := array_append(chosen.ids, m.id);
        chosen.keys := array_append(chosen.keys, m.key);
    END LOOP;
    -- These come after the scan, so that they see every publisher that it has.
    IF chosen.ids IS NULL OR wsqueue.hides_messages(q) OR wsqueue.has_tenants(q.name) THEN
        RETURN NULL;
    ELSIF EXISTS (SELECT FROM wsqueue.consumer WHERE queue = q.name AND generation >= q.generation AND ids <> '{}') THEN
        RETURN NULL;
    ELSIF has_lines THEN
        IF (wsqueue.find_holds(q, c)).holding IS NOT NULL OR wsqueue.first_due(q, 'parked') IS NOT NULL THEN
            RETURN NULL;
        END IF;
    END IF;
    RETURN chosen;
END
$$;
