-- What an ingest needs to resume exactly where it stopped, and to take its dead letters back.

ALTER TABLE wsqueue.ingest
    ADD term bigint NOT NULL DEFAULT 0,                   -- counts the changes of leader
    ADD shares_positions boolean NOT NULL DEFAULT false,  -- the feed has sent two frames with one position
    ADD dedupe_clock float8 NOT NULL DEFAULT 0,           -- the seconds for which it has been storing messages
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
