-- The schema records its version, and its functions come from the sql/ folders from here on.

-- Wait for open publishes and for backups while everything still works, and not in a later migration.
LOCK TABLE wsqueue.dedupe, wsqueue.message IN ACCESS EXCLUSIVE MODE;

-- Version 0.1.0 reads the column `version` when it starts, and knows no other check. Without it, it stops there.
ALTER TABLE wsqueue.migration RENAME version TO number;

-- These are set only in row 0, which describes the schema as a whole.
ALTER TABLE wsqueue.migration
    ADD package_version text,  -- of the wsqueue that last changed the schema
    ADD oldest_served text,    -- the oldest version of wsqueue that may use it
    ADD digest text,           -- of the installed functions; null in the middle of an upgrade
    ADD objects jsonb;         -- the functions, views and types that wsqueue installed, each with its definition's hash

-- Users' views and grants may depend on the documented function publish, so it stays until it is replaced.
INSERT INTO wsqueue.migration (number, package_version, objects)
VALUES (0, '0.1.0', '{"function publish(text,text,anycompatible,text,int4,interval,text,int4,jsonb,interval)": ""}');

-- A running process of 0.1.0 must not apply these to the tables as later migrations leave them.
DROP FUNCTION
    wsqueue.admit_due(text),
    wsqueue.affordable(bigint[], bigint, integer, integer),
    wsqueue.announce(text, boolean),
    wsqueue.any_aside(text, wsqueue.state[]),
    wsqueue.beat(bigint, bigint),
    wsqueue.choose_by_key(wsqueue.queue, integer, bigint[], text[], wsqueue.state[]),
    wsqueue.choose_in_order(wsqueue.queue, integer, wsqueue.state[]),
    wsqueue.discard(text, bigint[]),
    wsqueue.end_transactions(bigint, bigint),
    wsqueue.enrol(bigint, text, text, integer, boolean, boolean, integer, float8, bigint),
    wsqueue.evict_lapsed(text, bigint),
    wsqueue.exchange(bigint, text, bigint, bigint[], bigint[], json, integer, integer, bigint, boolean, boolean,
        boolean),
    wsqueue.finish(bigint, bigint[], bigint[]),
    wsqueue.forget_expired(),
    wsqueue.ingest_batch(text, bigint, bigint, text, text, text, json, float8, boolean, boolean, json, json, json,
        json, json, text, json, json),
    wsqueue.lapsed(timestamptz, float8, bigint),
    wsqueue.lead(text, bigint, text, text, float8, bigint, boolean),
    wsqueue.limiter_book(text, text, text),
    wsqueue.limiter_charge(text, text, bigint, bigint),
    wsqueue.limiter_decide(text, jsonb, jsonb, bigint),
    wsqueue.limiter_exchange(text, jsonb),
    wsqueue.limiter_floor_of(text, text),
    wsqueue.limiter_move_floor(text, text, bigint),
    wsqueue.limiter_now(),
    wsqueue.limiter_opening(text, jsonb, bigint, bigint),
    wsqueue.limiter_quotas(),
    wsqueue.limiter_room(text, jsonb, bigint),
    wsqueue.limiter_tidy(text, jsonb, bigint),
    wsqueue.limiter_used(text, bigint),
    wsqueue.lock_queue(text),
    wsqueue.notify(text),
    wsqueue.park(wsqueue.queue, bigint[], text[], wsqueue.state[], boolean),
    wsqueue.raise_floor(wsqueue.queue, bigint[]),
    wsqueue.redrive(text, bigint[]),
    wsqueue.refuse_commit(),
    wsqueue.release(text, bigint[], text[]),
    wsqueue.restore(text, bigint[]),
    wsqueue.retry_now(text, bigint[]),
    wsqueue.scan(text, bigint, bigint[], text[], wsqueue.state[]),
    wsqueue.select_idle(text, bigint[], wsqueue.state[]),
    wsqueue.set_paused(text, boolean),
    wsqueue.settle(wsqueue.consumer, bigint[], bigint[], json),
    wsqueue.store(text, text, json, float8, boolean, boolean, timestamptz, json, json, json, json, json, text, json,
        json),
    wsqueue.wake(text, text[]);
DROP TYPE wsqueue.choice;
