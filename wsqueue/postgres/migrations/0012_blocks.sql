-- Messages that are published together can be stored as one row. messaging/sql/blocks.sql explains how.

-- A field that is the same in all of a block's messages is in `common`, and the others are JSON arrays.
CREATE TABLE wsqueue.block (
    id bigint PRIMARY KEY,  -- that of its first message
    last_id bigint NOT NULL,
    published_at timestamptz NOT NULL,  -- the earliest of its messages' times
    last_at timestamptz NOT NULL,       -- the latest, which differs only in a block that upkeep has merged
    count integer NOT NULL,
    size integer NOT NULL,              -- of its payloads and metadata, before compression
    packable boolean NOT NULL,          -- whether an entry can stand for its messages
    ids bigint[],                       -- null if they are consecutive
    times timestamptz[],                -- null if they are all the same
    common json NOT NULL,
    type json,
    key json,                           -- never in `common` if the block is packable
    dedupe_id json,
    priority json,
    schema_version json,
    is_bytes json,
    tenant json,
    metadata text,                      -- joined like the payloads
    payloads text NOT NULL              -- joined by U+001E, which neither JSON nor base64 can hold
) WITH (
    -- Few rows hold much space, so vacuum by their number and not by their share of a backlog.
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 100, autovacuum_vacuum_cost_delay = 0,
    toast.autovacuum_vacuum_scale_factor = 0.01, toast.autovacuum_vacuum_threshold = 2000,
    toast.autovacuum_vacuum_cost_delay = 0,
    -- Giving empty pages back takes an exclusive lock, and the pages are needed again at once.
    vacuum_truncate = false, toast.vacuum_truncate = false
);

-- Finds the blocks that may have a given id.
CREATE INDEX block_ids ON wsqueue.block USING gist (int8range(id, last_id, '[]')) WHERE last_id > id;

DO $$
DECLARE
    name text;
BEGIN
    FOR name IN SELECT attname FROM pg_attribute WHERE attrelid = 'wsqueue.block'::regclass AND attstorage = 'x' LOOP
        EXECUTE format('ALTER TABLE wsqueue.block ALTER %I SET COMPRESSION lz4', name);
    END LOOP;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END
$$;

-- The messages of a claimed entry that a handler's transaction has finished.
CREATE TABLE wsqueue.receipt (
    queue text COLLATE "C",
    entry bigint,
    first_id bigint,
    ids bigint[] NOT NULL,
    PRIMARY KEY (entry, queue, first_id)
);

ALTER TABLE wsqueue.message
    -- These four are set in an entry: a row that stands for messages of the block whose id is the negative of its own.
    ADD packed integer,            -- how many
    ADD packed_bytes integer,      -- about how large
    ADD positions int4multirange,  -- which, counted from 1
    ADD keyed boolean,             -- whether any message of the block has a key
    -- No entry with an earlier place than this has a message with this message's key.
    ADD searched_to bigint,
    ADD published_at timestamptz,  -- null if that is `queued_at`
    ADD tenant text COLLATE "C",
    -- A message of a stream has one id in all the queues that get it.
    DROP CONSTRAINT message_pkey,
    ADD PRIMARY KEY (id, queue);

CREATE INDEX message_entry ON wsqueue.message (queue, keyed, seq) WHERE packed IS NOT NULL;

-- Where scans start. messaging/sql/floors.sql explains these.
ALTER TABLE wsqueue.queue
    DROP raised, DROP settled, DROP settling, DROP publishers,
    ADD priorities integer[] NOT NULL DEFAULT '{}',
    ADD floors bigint[] NOT NULL DEFAULT '{}',
    ADD returned bigint[] NOT NULL DEFAULT '{}',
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

DROP VIEW wsqueue.claimed;
