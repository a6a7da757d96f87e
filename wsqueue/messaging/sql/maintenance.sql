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
