-- Passing over many resting tenants at once. Everything here needs the queue's lock. tenants.sql has the theory.
--
-- A round that has passed over hundreds of resting tenants makes a *shortlist* of those with ready rows that do not rest
-- for all of the next ten seconds. For that long, a round visits only these, and the tenants of the rows that are new
-- or have come back (floors.sql). Whatever else makes an old row claimable, or ends a rest early, drops the shortlist.

CREATE OR REPLACE FUNCTION wsqueue.shortlist_lifetime() RETURNS interval
LANGUAGE sql IMMUTABLE AS $$
    SELECT interval '10 s'
$$;

-- The priority's shortlist, unless that has expired. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.shortlist(of_queue text, of_priority integer, moment timestamptz)
RETURNS SETOF wsqueue.tenant_shortlist LANGUAGE sql STABLE AS $$
    SELECT * FROM wsqueue.tenant_shortlist
    WHERE queue = of_queue AND priority = of_priority AND moment - made_at BETWEEN '0' AND wsqueue.shortlist_lifetime()
$$;

CREATE OR REPLACE FUNCTION wsqueue.drop_shortlists(of_queue text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM wsqueue.tenant_shortlist WHERE queue = of_queue;
END
$$;

-- Unless the priority has one.
CREATE OR REPLACE FUNCTION wsqueue.make_shortlist(q wsqueue.queue, of_priority integer) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    next_place bigint;
    awake text[];
BEGIN
    IF EXISTS (SELECT FROM wsqueue.shortlist(q.name, of_priority, moment)) THEN
        RETURN;
    END IF;
    -- In this order, so that every row under the floor has been committed by the time of the scan.
    next_place := (SELECT last_value + 1 FROM wsqueue.message_seq);
    IF wsqueue.find_publishers() <> '{}' THEN
        next_place := wsqueue.committed_below(q);
    END IF;
    awake := ARRAY(
        SELECT t.tenant FROM wsqueue.tenant_heads(q.name, of_priority, '', NULL, NULL) t
        WHERE NOT EXISTS (SELECT FROM wsqueue.rest_beyond(q.name, t.tenant, moment + wsqueue.shortlist_lifetime()) OFFSET 0)
        LIMIT 2000
    );
    DELETE FROM wsqueue.tenant_shortlist
    WHERE queue = q.name AND (priority = of_priority OR made_at < moment - wsqueue.shortlist_lifetime());
    INSERT INTO wsqueue.tenant_shortlist
    VALUES (q.name, of_priority, moment, next_place, CASE WHEN cardinality(awake) < 2000 THEN awake END);
END
$$;

-- The tenants that a round has to visit, in the order of their names, or null for all.
CREATE OR REPLACE FUNCTION wsqueue.tenants_to_visit(q wsqueue.queue, of_priority integer) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    listed wsqueue.tenant_shortlist;
    of_new_rows text[];
BEGIN
    SELECT * INTO listed FROM wsqueue.shortlist(q.name, of_priority, moment);
    IF listed.tenants IS NULL THEN
        RETURN NULL;
    END IF;
    of_new_rows := ARRAY(
        SELECT tenant FROM wsqueue.message
        WHERE queue = q.name AND state = 'ready' AND num_nonnulls(tenant) = 1 AND priority = of_priority AND seq >= listed.floor
        ORDER BY seq LIMIT 5000
    );
    IF cardinality(of_new_rows) = 5000 THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY(
        SELECT DISTINCT name COLLATE "C" FROM unnest(listed.tenants || of_new_rows || ARRAY(
            SELECT tenant::text COLLATE "default" FROM wsqueue.message WHERE id = ANY (q.returned) AND queue = q.name
        )) name WHERE name IS NOT NULL ORDER BY 1
    );
END
$$;
