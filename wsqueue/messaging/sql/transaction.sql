-- A handler's transaction, and broker.transaction().

-- Each such transaction holds an advisory lock, its tag, by which it can be found also behind a pooler. pg_locks covers
-- the whole cluster, where a copy of this database has consumers with the same ids.
CREATE OR REPLACE FUNCTION wsqueue.end_transactions(first_tag bigint, last_tag bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(pid) FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND (classid::bigint << 32 | objid::bigint) BETWEEN first_tag AND last_tag;
EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'cannot end the transaction of a handler that runs as another role; grant pg_signal_backend';
END
$$;

-- Under repeatable read and serializable, the next two functions take the place of ack_in_transaction, which would
-- cause serialization failures: the consumer's claim loop deletes the `earlier` rows at the same time, and a search of
-- the index conflicts with every serializable transaction that publishes.

-- Runs outside the handler's transaction, with ack_in_transaction's arguments. It deletes the `earlier` messages, and
-- returns where the rows of the `handled` ones are. It returns null if the claim is lost.
CREATE OR REPLACE FUNCTION wsqueue.locate_for_ack(me bigint, handled bigint[], earlier bigint[], previous bigint[])
RETURNS text LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM wsqueue.consumer WHERE id = me AND handled[1] = ANY (ids))
       OR EXISTS (SELECT FROM wsqueue.message WHERE id = ANY (previous)) THEN
        RETURN NULL;
    END IF;
    DELETE FROM wsqueue.message WHERE id = ANY (earlier);
    RETURN ARRAY(SELECT ctid FROM wsqueue.message WHERE id = ANY (handled));
END
$$;

-- The last statement of the handler's transaction. It reads no row but those that it deletes. Whoever takes a message
-- from a running handler updates its row, which moves it.
CREATE OR REPLACE FUNCTION wsqueue.ack_located(me bigint, handled bigint[], places tid[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    place tid;
    deleted integer := 0;
BEGIN
    FOREACH place IN ARRAY coalesce(places, '{}') LOOP
        DELETE FROM wsqueue.message WHERE ctid = place AND array_position(handled, id) IS NOT NULL;  -- not by the index
        deleted := deleted + FOUND::integer;
    END LOOP;
    IF deleted <> cardinality(handled)
       OR NOT EXISTS (SELECT FROM wsqueue.consumer WHERE id = me AND handled[1] = ANY (ids)) THEN
        RAISE 'the lease on the message was lost' USING ERRCODE = 'WQ001';
    END IF;
END
$$;
