-- Messages that are published together can be stored as one row. messaging/sql/blocks.sql explains how.

-- A field that is the same in all of a block's messages is in `common`, and the others are JSON arrays.
CREATE TABLE wsqueue.block (
    id bigint PRIMARY KEY,  -- that of its first message
    last_id bigint NOT NULL,
    count integer NOT NULL,
    ids bigint[],           -- null if they are consecutive
    common json NOT NULL,
    type json,
    key json,               -- null if no message has one, and never in `common`
    dedupe_id json,
    schema_version json,
    is_bytes json,
    metadata text,          -- joined like the payloads
    payloads text NOT NULL  -- joined by U+001E, which neither JSON nor base64 can hold
) WITH (
    -- Few rows hold much space, so vacuum by their number and not by their share of a backlog.
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 100, autovacuum_vacuum_cost_delay = 0,
    toast.autovacuum_vacuum_scale_factor = 0.01, toast.autovacuum_vacuum_threshold = 2000,
    toast.autovacuum_vacuum_cost_delay = 0,
    -- Giving empty pages back takes an exclusive lock, and the pages are needed again at once.
    vacuum_truncate = false, toast.vacuum_truncate = false
);

DO $$
BEGIN
    ALTER TABLE wsqueue.block
        ALTER ids SET COMPRESSION lz4, ALTER type SET COMPRESSION lz4, ALTER key SET COMPRESSION lz4,
        ALTER dedupe_id SET COMPRESSION lz4, ALTER schema_version SET COMPRESSION lz4,
        ALTER is_bytes SET COMPRESSION lz4, ALTER metadata SET COMPRESSION lz4, ALTER payloads SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END
$$;

-- The messages of a claimed entry that a handler's transaction has finished.
CREATE TABLE wsqueue.receipt (
    entry bigint,
    first_id bigint,
    ids bigint[] NOT NULL,
    PRIMARY KEY (entry, first_id)
);

ALTER TABLE wsqueue.message
    -- These four are set in an entry: a row that stands for messages of the block whose id is the negative of its own.
    ADD packed integer,            -- how many
    ADD packed_bytes integer,      -- about how large
    ADD positions int4multirange,  -- which, counted from 1
    ADD keyed boolean,             -- whether any message of the block has a key
    -- No entry with an earlier place than this has a message with this message's key.
    ADD searched_to bigint;

CREATE INDEX message_entry ON wsqueue.message (queue, keyed, seq) WHERE packed IS NOT NULL;

-- Where scans start. messaging/sql/floors.sql explains these.
ALTER TABLE wsqueue.queue
    DROP raised, DROP settled, DROP settling, DROP publishers,
    ADD priorities integer[] NOT NULL DEFAULT '{}',
    ADD floors bigint[] NOT NULL DEFAULT '{}',
    ADD due_floors jsonb NOT NULL DEFAULT '{}',
    ADD generation bigint NOT NULL DEFAULT 0,
    ADD churn bigint NOT NULL DEFAULT 0,
    ADD raised_at timestamptz NOT NULL DEFAULT '-infinity',
    ADD drawn bigint NOT NULL DEFAULT 0,
    ADD open_publishers jsonb NOT NULL DEFAULT '{}';

ALTER TABLE wsqueue.consumer
    ADD generation bigint NOT NULL DEFAULT 0,
    ADD churn bigint NOT NULL DEFAULT 0,
    ADD handled bigint NOT NULL DEFAULT 0,  -- added to the queue's count when this row is deleted
    ADD quick_until timestamptz,            -- until then, others can expect it to free its keys in a moment
    DROP CONSTRAINT consumer_pkey,
    ADD PRIMARY KEY (queue, generation, id);

-- Whoever may use the table of messages may use these two in the same way.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(relacl) WHERE oid = 'wsqueue.message'::regclass AND grantee <> relowner
    LOOP
        EXECUTE format('GRANT %s ON wsqueue.block, wsqueue.receipt TO %s', granted.privilege_type, granted.role);
    END LOOP;
END
$$;

DROP VIEW wsqueue.claimed;
