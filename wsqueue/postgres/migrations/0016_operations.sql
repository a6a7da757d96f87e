-- What operators need to see.

-- The call of the handler that had run for longest at the consumer's latest beat: its seconds, and its first message.
ALTER TABLE wsqueue.consumer ADD call_age float8, ADD call_id bigint;

-- Of a dead letter: hashes of its error's origin and first line. messaging/sql/dead_letters.sql explains them.
ALTER TABLE wsqueue.message ADD error_group bigint, ADD error_line bigint;

-- These are wsqueue.error_group and wsqueue.error_line, which are installed only after the migrations.
UPDATE wsqueue.message SET
    error_group = 281474976710655 & hashtextextended(
        split_part(split_part(error COLLATE "C", chr(10), 1), ':', 1) || CASE WHEN strpos(error COLLATE "C", '  File "') = 0 THEN ''
        ELSE ' at ' || replace(replace(split_part(translate(
            split_part(split_part(error COLLATE "C", '  File "', -1), chr(10), 1), chr(92), '/'
        ), '/', -1), '", line ', ':'), ', in ', ' in ') END, 0
    ),
    error_line = hashtextextended(split_part(error COLLATE "C", chr(10), 1), 0)
WHERE state = 'dead' AND due IS NOT NULL;

-- Only a query that names a group can prove its condition, so no statistics can lead the others to it.
CREATE INDEX message_dead ON wsqueue.message (queue, error_group, error_line, due) INCLUDE (id)
    WHERE state = 'dead' AND error_group IS NOT NULL;

-- How each ingest's feed is doing, over all its leaders. ingest/sql/status.sql explains it.
CREATE TABLE wsqueue.ingest_feed (
    name text COLLATE "C" PRIMARY KEY REFERENCES wsqueue.ingest ON DELETE CASCADE,
    leader bigint,
    report jsonb,                                  -- that leader's latest
    reconnects bigint NOT NULL DEFAULT 0,
    gaps bigint NOT NULL DEFAULT 0,
    down_since timestamptz,                        -- null while it is connected
    reconnected_at timestamptz,
    futile_reconnects integer NOT NULL DEFAULT 0,  -- in a row, with nothing new stored in between
    futile_since timestamptz                       -- the first of those
);

CREATE TABLE wsqueue.ingest_standby (
    name text COLLATE "C" REFERENCES wsqueue.ingest ON DELETE CASCADE,
    id bigint,
    process text NOT NULL,
    connected boolean NOT NULL,
    beat timestamptz NOT NULL,
    PRIMARY KEY (name, id)
);
