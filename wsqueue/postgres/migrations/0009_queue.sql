ALTER TABLE wsqueue.consumer
    DROP alone,
    ADD isolated bigint,                          -- the message that its process is running with nothing else
    ADD stopping boolean NOT NULL DEFAULT false;  -- it was told to stop, so its death is no crash

-- Failures in a row that counted no attempt.
ALTER TABLE wsqueue.message ADD deferrals integer NOT NULL DEFAULT 0;

-- Finds the most urgent message of a parked line.
CREATE INDEX message_parked ON wsqueue.message (queue, key, priority, seq) WHERE key IS NOT NULL AND state = 'parked';

-- Version 0.1.0 left that message parked when its line became free.
UPDATE wsqueue.message SET state = 'ready', due = NULL, woken = true WHERE id IN (
    SELECT DISTINCT ON (queue, key) id FROM wsqueue.message WHERE key IS NOT NULL AND state = 'parked'
    ORDER BY queue, key, priority, seq
);
UPDATE wsqueue.queue SET floor = 0;
