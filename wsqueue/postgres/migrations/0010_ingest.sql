-- What an ingest needs to resume exactly where it stopped, and to take its dead letters back.

ALTER TABLE wsqueue.ingest
    ADD term bigint NOT NULL DEFAULT 0,                   -- counts the changes of leader
    ADD shares_positions boolean NOT NULL DEFAULT false,  -- the feed has sent two frames with one position
    ADD dedupe_clock float8 NOT NULL DEFAULT 0,           -- the seconds for which it has been storing messages
    ADD ids_expired_to float8 NOT NULL DEFAULT 0,         -- by that clock, no earlier batch is left in ingest_dedupe
    ADD dedupe_clock_at timestamptz;                      -- when this leader last advanced that clock

-- Items that were stored after the checkpoint, and that a resumed feed will therefore send again.
CREATE TABLE wsqueue.ingest_tail (
    name text COLLATE "C" NOT NULL,
    checkpoint text,
    fingerprints text[] NOT NULL
);
CREATE INDEX ingest_tail_name ON wsqueue.ingest_tail (name);

-- One row for each batch whose dedupe ids expire by the ingest's dedupe_clock.
CREATE TABLE wsqueue.ingest_dedupe (
    name text COLLATE "C" NOT NULL,
    clock float8 NOT NULL,        -- when the batch was stored
    queue text COLLATE "C" NOT NULL,
    expires timestamptz NOT NULL  -- with the queue, this finds the batch's ids in the table of dedupe ids
);
CREATE INDEX ingest_dedupe_clock ON wsqueue.ingest_dedupe (name, clock);

-- Dead letters that were redriven, and wait for the ingest that made them.
CREATE TABLE wsqueue.ingest_redrive (
    id bigint PRIMARY KEY,
    name text COLLATE "C" NOT NULL
);

-- What it takes to leave no gap in a feed that cannot resume. ingest/sql/standby.sql explains the handover.
ALTER TABLE wsqueue.ingest
    ADD caught_up_at float8,                    -- the Unix time from which a gap after the last stored item counts
    ADD covered_until timestamptz,              -- when the leader before this one was last known to read the feed
    ADD stored_until timestamptz,               -- a leader has stored all that the feed had sent it by then
    ADD gap_since float8,                       -- the Unix time at which a gap began that is yet to be reported
    ADD led_at timestamptz,
    ADD id_scope text COLLATE "C",              -- the dedupe scope of the latest batch, if it logged its ids
    ADD logged_ids bigint NOT NULL DEFAULT 0,
    ADD log_start bigint NOT NULL DEFAULT 0,    -- no row of ingest_id_log has a lower `through`
    ADD offer text,                             -- while the lead is on offer: 'cut', or 'reconnected'
    ADD cut_at timestamptz,                     -- when the connection ended that led to the latest offer
    ADD cut_blamed boolean NOT NULL DEFAULT false,
    ADD blamed_cuts float8 NOT NULL DEFAULT 0,  -- how many cuts in a row came soon after a standby connected
    ADD alone_until timestamptz;                -- no standby connects before then

-- The item ids of the latest batches: one row for each batch, where the table of dedupe ids has one for each message.
CREATE TABLE wsqueue.ingest_id_log (
    has_rows boolean NOT NULL,  -- its ids are in the table of dedupe ids too
    name text COLLATE "C" NOT NULL,
    through bigint NOT NULL,     -- the ingest's logged_ids after this batch
    expires float8 NOT NULL,     -- by its dedupe_clock
    after_gap boolean NOT NULL,  -- the leader may have missed events just before these
    ids text NOT NULL,           -- a JSON array
    PRIMARY KEY (name, through)
);
ALTER TABLE wsqueue.ingest_id_log ALTER ids SET STORAGE EXTERNAL;  -- compressing would take longer than writing
