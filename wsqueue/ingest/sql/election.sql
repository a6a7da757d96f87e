-- Who writes a feed. postgres/heartbeat.py explains when a leader counts as dead.

-- Takes the lead if nobody has it, if the caller's failure detector shows its holder dead, or if a failover has undone
-- the caller's own election to `my_term`. Returns the term that `me` leads, or else the leader's beat for the detector.
CREATE OR REPLACE FUNCTION wsqueue.lead(
    feed text, me bigint, my_name text, into_queue text, my_lease float8, my_presence bigint, suspects jsonb,
    my_term bigint, OUT led_term bigint, OUT beats json
) LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
BEGIN
    INSERT INTO wsqueue.ingest (name) VALUES (feed) ON CONFLICT DO NOTHING;
    UPDATE wsqueue.ingest
    SET leader = me, leader_name = my_name, queue = into_queue, lease = my_lease, presence = my_presence,
        beat = clock_timestamp(), dedupe_clock_at = NULL, batch = CASE WHEN leader = me THEN batch ELSE 0 END,
        term = CASE WHEN leader = me THEN term ELSE coalesce(my_term, term + 1) END,
        covered_until = CASE WHEN leader = me THEN covered_until WHEN offer IS NULL THEN beat ELSE cut_at END,
        led_at = clock_timestamp(), offer = NULL
    WHERE name = feed AND CASE
        WHEN leader = me THEN true
        WHEN my_term IS NOT NULL THEN term < my_term
        ELSE leader IS NULL OR wsqueue.is_dead(suspects, leader::text, beat, lease, presence)
    END
    RETURNING term INTO led_term;
    IF NOT FOUND THEN
        SELECT json_object_agg(leader, beat) INTO beats FROM wsqueue.ingest WHERE name = feed AND leader IS NOT NULL;
    END IF;
END
$$;

-- Returns the number of the leader's latest batch, or null if `me` does not lead, and whether redriven letters wait.
CREATE OR REPLACE FUNCTION wsqueue.renew_lead(
    feed text, me bigint, my_presence bigint, OUT last_batch bigint, OUT redriven boolean
) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE wsqueue.ingest SET beat = clock_timestamp(), presence = my_presence WHERE name = feed AND leader = me
    RETURNING batch INTO last_batch;
    redriven := EXISTS (SELECT FROM wsqueue.ingest_redrive WHERE name = feed);
END
$$;

-- The heartbeat's function for ingests: see postgres/heartbeat.py. A leader's answer is that of wsqueue.renew_lead. A
-- standby's has the beat of whoever else leads.
CREATE OR REPLACE FUNCTION wsqueue.renew_leads(requests json, my_presence bigint) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
DECLARE
    r record;
    answer json;
    answers json[] := '{}';
BEGIN
    FOR r IN SELECT * FROM json_to_recordset(requests) listed (feed text, me bigint, leads boolean, status jsonb) LOOP
        PERFORM wsqueue.record_status(r.feed, r.me, r.leads, r.status);
        IF r.leads THEN
            answer := NULL;
            PERFORM FROM wsqueue.ingest WHERE name = r.feed AND leader = r.me FOR NO KEY UPDATE SKIP LOCKED;
            IF FOUND THEN
                answer := to_json(wsqueue.renew_lead(r.feed, r.me, my_presence));
            END IF;
        ELSE
            SELECT json_build_object('beats', json_build_object(leader, beat)) INTO answer
            FROM wsqueue.ingest WHERE name = r.feed AND leader <> r.me;
        END IF;
        answers := array_append(answers, answer);
    END LOOP;
    RETURN to_json(answers);
EXCEPTION WHEN lock_not_available THEN
    RETURN NULL;
END
$$;

CREATE OR REPLACE FUNCTION wsqueue.resign(feed text, me bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE wsqueue.ingest SET leader = NULL, leader_name = NULL WHERE name = feed AND leader = me;
    DELETE FROM wsqueue.ingest_standby WHERE name = feed AND id = me;
    PERFORM wsqueue.notify('ingest:' || feed);
END
$$;

-- Deletes all that is kept about an ingest, unless it is running. Returns whether it was deleted.
CREATE OR REPLACE FUNCTION wsqueue.forget_ingest(feed text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM wsqueue.ingest WHERE name = feed AND (leader IS NULL OR wsqueue.lapsed(beat, lease, presence));
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM wsqueue.ingest_tail WHERE name = feed;
    DELETE FROM wsqueue.ingest_id_log WHERE name = feed;
    DELETE FROM wsqueue.ingest_redrive WHERE name = feed;
    PERFORM wsqueue.expire_ingest_ids(feed, 0, 'infinity', NULL);
    RETURN true;
END
$$;
