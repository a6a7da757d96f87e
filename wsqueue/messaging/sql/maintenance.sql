-- Upkeep, which any process with a running service does now and then.

-- Deletes some dedupe ids that expired at `since` or later. Returns where to go on from, and whether there is more to do
-- now. Going on from there spares the next call the rows that an old transaction keeps in the index.
CREATE OR REPLACE FUNCTION wsqueue.expire_dedupe_ids(since timestamptz, OUT reached timestamptz, OUT more boolean)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET lock_timeout = '20ms' AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    WITH deleted AS (
        DELETE FROM wsqueue.dedupe WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM wsqueue.dedupe WHERE expires >= coalesce(since, '-infinity') AND expires < moment
            ORDER BY expires LIMIT 20000 FOR UPDATE SKIP LOCKED
        )) RETURNING expires
    )
    SELECT count(*) = 20000, CASE WHEN count(*) = 20000 THEN max(expires) ELSE moment END INTO more, reached FROM deleted;
EXCEPTION WHEN lock_not_available THEN
    reached := since;
    more := false;
END
$$;

-- Deletes some history that has expired, and the names and rests that are over. Returns whether there is more to do now.
CREATE OR REPLACE FUNCTION wsqueue.expire_records() RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    histories integer;
    names integer;
BEGIN
    DELETE FROM wsqueue.history WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM wsqueue.history WHERE expires < moment ORDER BY expires LIMIT 2000 FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS histories = ROW_COUNT;
    DELETE FROM wsqueue.named_delay WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM wsqueue.named_delay WHERE due < moment - interval '1 min' ORDER BY due LIMIT 2000 FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS names = ROW_COUNT;
    DELETE FROM wsqueue.tenant_rest WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM wsqueue.tenant_rest WHERE until < moment FOR UPDATE SKIP LOCKED
    ));
    RETURN 2000 IN (histories, names);
END
$$;
