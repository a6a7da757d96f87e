-- Waiting for a batch to fill, for a consumer with batch_timeout. The messages wait in the queue, and not with a consumer:
-- a claim would hold their keys, so that later messages with those keys could not join them.

-- Like wsqueue.claim, but it chooses again until it has `enough`, for as long as that gets further. One choice unpacks
-- only a few entries.
CREATE OR REPLACE FUNCTION wsqueue.claim_enough(of_queue text, c wsqueue.consumer, d wsqueue.demand, enough integer)
RETURNS wsqueue.choice LANGUAGE plpgsql AS $$
DECLARE
    q wsqueue.queue;
    chosen wsqueue.choice;
    reached integer := 0;
BEGIN
    LOOP
        SELECT * INTO q FROM wsqueue.queue WHERE name = of_queue;  -- a choice may move the floors
        chosen := wsqueue.claim(q, c, d);
        EXIT WHEN (chosen.status = 'again' AND chosen.count > reached AND chosen.count < enough) IS NOT TRUE;
        reached := chosen.count;
    END LOOP;
    RETURN chosen;
END
$$;

-- Like wsqueue.claim, but where the queue runs out it takes only a multiple of `batch_size` messages. The status 'filling'
-- says that it has left some.
CREATE OR REPLACE FUNCTION wsqueue.claim_whole_batches(
    q wsqueue.queue, c wsqueue.consumer, d wsqueue.demand, batch_size integer
) RETURNS wsqueue.choice LANGUAGE plpgsql AS $$
DECLARE
    chosen wsqueue.choice := wsqueue.claim_enough(q.name, c, d, batch_size);
BEGIN
    IF (chosen.count < d.want AND chosen.count % batch_size > 0 AND coalesce(chosen.status, 'busy') = 'busy') IS NOT TRUE THEN
        RETURN chosen;
    END IF;
    d.want := chosen.count - chosen.count % batch_size;
    IF d.want = 0 THEN
        chosen := NULL;
    ELSE
        d.idle := least(d.idle, d.want);
        d.block_limit := 0;  -- an entry is taken whole or not at all
        chosen := wsqueue.claim_enough(q.name, c, d, d.want);
    END IF;
    IF coalesce(chosen.status, 'busy') = 'busy' THEN
        chosen.status := 'filling';
    END IF;
    RETURN chosen;
END
$$;
