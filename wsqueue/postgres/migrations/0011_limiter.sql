-- The limiter's tables get plain names. Grants and pauses keep counting.

ALTER TABLE wsqueue.limiter_grant RENAME book TO log;

ALTER TABLE wsqueue.limiter_seat RENAME TO limiter_demand;
ALTER INDEX wsqueue.limiter_seat_pkey RENAME TO limiter_demand_pkey;
ALTER INDEX wsqueue.limiter_seat_by_age RENAME TO limiter_demand_by_age;
ALTER TABLE wsqueue.limiter_demand RENAME book TO log;
ALTER TABLE wsqueue.limiter_demand RENAME stamp TO version;
ALTER TABLE wsqueue.limiter_demand RENAME exchange TO sync_number;
ALTER TABLE wsqueue.limiter_demand RENAME asks TO waiters;
ALTER TABLE wsqueue.limiter_demand DROP doubted;  -- each process measures the others' silence itself

ALTER TABLE wsqueue.limiter_floor RENAME TO limiter_watermark;
ALTER INDEX wsqueue.limiter_floor_pkey RENAME TO limiter_watermark_pkey;
ALTER TABLE wsqueue.limiter_watermark RENAME stamp TO version;
UPDATE wsqueue.limiter_watermark SET kind = 'demands' WHERE kind = 'seats';

ALTER SEQUENCE wsqueue.limiter_stamp RENAME TO limiter_version;
