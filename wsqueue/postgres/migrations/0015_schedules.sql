-- How far each schedule has got. What it publishes is in the program that declares it, and nowhere else.

CREATE TABLE wsqueue.schedule (
    name text COLLATE "C" PRIMARY KEY,
    recurrence text NOT NULL,          -- this and the queue are only shown to operators
    queue text COLLATE "C" NOT NULL,
    declared_at timestamptz NOT NULL,  -- it has no tick before this
    last_tick timestamptz,             -- the latest that was published
    next_tick timestamptz NOT NULL     -- the first that was neither published nor skipped
);
