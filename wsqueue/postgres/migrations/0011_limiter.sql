-- The limiter's tables get plain names, and what units, observations and changed limits need. Grants and pauses keep
-- counting. limiter/postgres/sql/sync.sql describes the tables.

ALTER SEQUENCE wsqueue.limiter_stamp RENAME TO limiter_version;
ALTER TABLE wsqueue.limiter_grant RENAME book TO log;

ALTER TABLE wsqueue.limiter_seat RENAME TO limiter_demand;
ALTER INDEX wsqueue.limiter_seat_pkey RENAME TO limiter_demand_pkey;
ALTER INDEX wsqueue.limiter_seat_by_age RENAME TO limiter_demand_by_age;
ALTER TABLE wsqueue.limiter_demand RENAME book TO log;
ALTER TABLE wsqueue.limiter_demand RENAME stamp TO version;
ALTER TABLE wsqueue.limiter_demand RENAME exchange TO sync_number;
ALTER TABLE wsqueue.limiter_demand RENAME asks TO waiters;
ALTER TABLE wsqueue.limiter_demand RENAME shares TO windows;
ALTER TABLE wsqueue.limiter_demand DROP doubted;  -- each process measures the others' silence itself
UPDATE wsqueue.limiter_demand SET waiters = '[]', windows = '{}';  -- those calls now fail, but running ones go on

-- One live row for each pool. It is replaced and not updated, so that a lookup finds it without reading its dead
-- predecessors.
CREATE TABLE wsqueue.limiter_pool (
    pool text COLLATE "C" NOT NULL,
    version bigint NOT NULL,
    declared text NOT NULL,           -- JSON: the limits in the code of the process that reported last
    seen bigint NOT NULL,             -- when that was
    clock_offset bigint NOT NULL,     -- by how much the server's clock has been set back, in all
    overridden boolean NOT NULL,      -- whether limiter_override may have rows for it
    all_keys boolean NOT NULL,        -- whether its grants are also logged for all keys together
    oldest_grant bigint NOT NULL,     -- no live grant is older
    oldest_demand bigint NOT NULL,    -- no live demand has a lower version
    refunds jsonb NOT NULL,           -- by log, [at, amount] for each refund that its totals do not show yet
    refunds_since bigint,
    PRIMARY KEY (pool, version)
);
INSERT INTO wsqueue.limiter_pool
SELECT pool, nextval('wsqueue.limiter_version'),
       json_agg(json_build_object('count', size, 'per', span / 1e6::float8) ORDER BY span, size), max(seen), 0, false,
       false, 0, 0, '{}', NULL
FROM (SELECT *, max(seen) OVER (PARTITION BY pool) AS latest FROM wsqueue.limiter_limit) AS used
WHERE seen > latest - 2000000
GROUP BY pool;

CREATE TABLE wsqueue.limiter_retention (
    pool text COLLATE "C" NOT NULL,
    span bigint NOT NULL,
    until bigint NOT NULL,
    PRIMARY KEY (pool, span)
);
INSERT INTO wsqueue.limiter_retention
SELECT pool, span, max(seen) + span + 7 * 86400000000 FROM wsqueue.limiter_limit GROUP BY pool, span;

DROP TABLE wsqueue.limiter_limit, wsqueue.limiter_floor;

CREATE TABLE wsqueue.limiter_override (
    pool text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    limits text NOT NULL,  -- JSON, which only processes read
    PRIMARY KEY (pool, key)
);

-- One live row for each key, replaced like that of a pool.
CREATE TABLE wsqueue.limiter_observation (
    log text COLLATE "C" NOT NULL,
    until bigint NOT NULL,   -- no earlier than the end of its last window, and later than that of the row it replaced
    windows jsonb NOT NULL,  -- by unit
    PRIMARY KEY (log, until)
);
CREATE INDEX limiter_observation_by_end ON wsqueue.limiter_observation (until);
