-- Takes the lead if nobody has it, or with `may_depose` if its holder has lapsed. Returns whether `me` leads.
CREATE OR REPLACE FUNCTION wsqueue.lead(
    feed text, me bigint, my_name text, into_queue text, my_lease float8, my_presence bigint, may_depose boolean
) RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
BEGIN
    INSERT INTO wsqueue.ingest (name) VALUES (feed) ON CONFLICT DO NOTHING;
    UPDATE wsqueue.ingest
    SET leader = me, leader_name = my_name, queue = into_queue, lease = my_lease, presence = my_presence,
        beat = clock_timestamp(), batch = CASE WHEN leader = me THEN batch ELSE 0 END
    WHERE name = feed AND (leader IS NULL OR leader = me OR (may_depose AND wsqueue.lapsed(beat, lease, presence)));
    RETURN FOUND;
END
$$;

-- Stores a batch and its checkpoint, if `me` still leads and has not stored it before. The arguments from `payloads` on
-- are those of wsqueue.store. Returns how many messages the batch stored, also when it is repeated, or null if deposed.
CREATE OR REPLACE FUNCTION wsqueue.ingest_batch(
    feed text, me bigint, number bigint, new_checkpoint text,
    into_queue text, payloads text, common json, dedupe_window float8, notify boolean, brief boolean,
    type json DEFAULT NULL, key json DEFAULT NULL, dedupe_id json DEFAULT NULL, priority json DEFAULT NULL,
    schema_version json DEFAULT NULL, metadata text DEFAULT NULL, is_bytes json DEFAULT NULL, error json DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    before wsqueue.ingest;
    added bigint := 0;
BEGIN
    SELECT * INTO before FROM wsqueue.ingest WHERE name = feed AND leader = me FOR NO KEY UPDATE;
    IF NOT FOUND OR before.batch >= number THEN
        RETURN before.batch_stored;
    END IF;
    IF payloads IS NOT NULL THEN
        SELECT s.stored INTO added FROM wsqueue.store(
            into_queue, payloads, common, dedupe_window, notify, brief, NULL,
            type, key, dedupe_id, priority, schema_version, metadata, is_bytes, error
        ) s;
    END IF;
    UPDATE wsqueue.ingest
    SET batch = number, batch_stored = added, stored = stored + added, checkpoint = coalesce(new_checkpoint, checkpoint),
        beat = clock_timestamp(), last_item_at = clock_timestamp()
    WHERE name = feed;
    RETURN added;
END
$$;
