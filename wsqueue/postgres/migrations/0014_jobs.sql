-- Tenants, named delays and history. The files of those names in messaging/sql explain them.

-- The rows of tenants come after all others, so that a scan of those never meets them.
DROP INDEX wsqueue.message_ready;
CREATE INDEX message_ready ON wsqueue.message (queue, num_nonnulls(tenant), priority, seq) WHERE state = 'ready';
CREATE INDEX message_tenant ON wsqueue.message (queue, priority, tenant, seq) WHERE tenant IS NOT NULL AND due IS NULL;
CREATE INDEX message_delayed ON wsqueue.message (queue, key) WHERE key IS NOT NULL AND state = 'delayed';

ALTER TABLE wsqueue.message ADD errors text[];  -- the first line of each failed attempt's error

-- By priority, the tenant that had the latest turn. A consumer keeps its own, and leaves it to the queue.
ALTER TABLE wsqueue.queue ADD last_tenant jsonb;
ALTER TABLE wsqueue.consumer ADD last_tenant jsonb;

CREATE TABLE wsqueue.tenant_rest (
    queue text COLLATE "C",
    tenant text COLLATE "C",
    until timestamptz NOT NULL,
    PRIMARY KEY (queue, tenant)
);

CREATE TABLE wsqueue.tenant_shortlist (
    queue text COLLATE "C",
    priority integer,
    made_at timestamptz NOT NULL,
    floor bigint NOT NULL,  -- it covers the ready rows with an earlier place than this
    tenants text[],         -- null if they are too many
    PRIMARY KEY (queue, priority)
);

CREATE TABLE wsqueue.named_delay (
    queue text COLLATE "C",
    name text COLLATE "C",
    id bigint,        -- of the latest message with this name
    replaced bigint,  -- and of the one before
    due timestamptz NOT NULL,
    PRIMARY KEY (queue, name)
);
CREATE INDEX named_delay_due ON wsqueue.named_delay (due);

-- Each row has messages of one queue that were acknowledged together, in the form of a block.
CREATE TABLE wsqueue.history (
    queue text COLLATE "C" NOT NULL,
    positions int4multirange NOT NULL,  -- which of the block's messages
    finished_at timestamptz NOT NULL,
    expires timestamptz NOT NULL,
    key_hashes integer[],
    failures jsonb,                     -- by id, for those that had any: their number, and the errors
    results jsonb,                      -- by id, for those that have one: JSON text
    LIKE wsqueue.block INCLUDING COMPRESSION
) WITH (autovacuum_vacuum_scale_factor = 0.05, toast.autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX history_id ON wsqueue.history (queue, id) WHERE count > 0;
CREATE INDEX history_ids ON wsqueue.history USING gist (int8range(id, last_id, '[]')) WHERE last_id > id;
CREATE INDEX history_keys ON wsqueue.history USING gin (key_hashes) WITH (gin_pending_list_limit = 1024)
    WHERE key_hashes IS NOT NULL;
CREATE INDEX history_expires ON wsqueue.history (expires);
