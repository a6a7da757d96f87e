-- Streams keep blocks, and share them with queues. messaging/sql/streams.sql explains how.

CREATE TABLE wsqueue.stream (
    name text COLLATE "C" PRIMARY KEY,
    retain interval NOT NULL,
    max_bytes bigint,
    created_in xid8 NOT NULL DEFAULT pg_current_xact_id(),
    version bigint NOT NULL DEFAULT 0,                     -- that of its latest subscription
    messages bigint NOT NULL DEFAULT 0,                    -- in its sealed blocks
    bytes bigint NOT NULL DEFAULT 0,
    expired_to timestamptz NOT NULL DEFAULT '-infinity',   -- the time of the latest message that has been deleted
    upkeep_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

CREATE TABLE wsqueue.subscription (
    stream text COLLATE "C",
    queue text COLLATE "C",
    version bigint NOT NULL,
    patterns text[] NOT NULL,
    regex text,  -- the patterns, to be matched with '.' || type. Null takes everything
    caught_up int8multirange NOT NULL DEFAULT '{}',  -- the ids of the blocks that were owed to it, and that it has got
    PRIMARY KEY (stream, queue)
);
CREATE INDEX subscription_queue ON wsqueue.subscription (queue);

ALTER TABLE wsqueue.queue ADD subscribed boolean NOT NULL DEFAULT false;
ALTER TABLE wsqueue.ingest ADD to_stream boolean NOT NULL DEFAULT false;

ALTER TABLE wsqueue.block
    ADD shared boolean NOT NULL DEFAULT false,  -- it was published to a stream
    ADD stream text COLLATE "C",                -- null once the stream has let go of it
    -- Until the block is sealed: the stream's version that its publisher saw, and the queues that have got it.
    ADD version bigint,
    ADD sent_to text[],
    ADD disk_bytes integer;                     -- once it is sealed

-- Each query can prove the condition of only one of these, so no statistics can lead the planner astray.
-- num_nulls(disk_bytes) is 0 for a sealed block and 1 for a new one. Apart from the sealed ones, the entries of small new
-- blocks leave whole pages empty when those are merged. Among them, each merged block would keep a page to itself.
CREATE INDEX block_stream ON wsqueue.block (stream, num_nulls(disk_bytes), id) WHERE shared;
CREATE INDEX block_time ON wsqueue.block (stream, num_nulls(disk_bytes), published_at) WHERE stream IS NOT NULL AND count > 0;
CREATE INDEX block_unsealed ON wsqueue.block (stream, version, id) WHERE version IS NOT NULL;
CREATE INDEX block_span ON wsqueue.block USING gist (tstzrange(published_at, last_at, '[]')) WHERE last_at > published_at;

-- Shared blocks that a stream or a queue has let go of. Upkeep deletes those that nothing else holds.
CREATE TABLE wsqueue.released_block (id bigint NOT NULL);
