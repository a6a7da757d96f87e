-- A handler's transaction.

-- A handler's transaction holds an advisory lock, its tag, by which it can be found also behind a pooler.
CREATE OR REPLACE FUNCTION wsqueue.end_transactions(first_tag bigint, last_tag bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1
      AND (classid::bigint << 32 | objid::bigint) BETWEEN first_tag AND last_tag;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'cannot end the transaction of a handler that runs as another role; grant pg_signal_backend';
END
$$;

-- Selected by a cursor WITH HOLD, which PostgreSQL runs at COMMIT. Only closing that cursor lets a commit through.
CREATE OR REPLACE FUNCTION wsqueue.refuse_commit() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'this transaction is committed by wsqueue, when the handler returns' USING ERRCODE = 'WQ002';
END
$$;
