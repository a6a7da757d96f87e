-- Handing the lead to a connected standby.
--
-- A leader whose connection to the feed has ended stores all that it had read, and then offers the lead. It stores
-- nothing of its next connection until it has withdrawn the offer. A standby accepts if it is connected and the leader is
-- not, or if what it holds reaches back to the cut.
--
-- Some feeds close a connection when a second one opens, and there the two would push each other out for ever. So a cut
-- that comes just as a standby connects is blamed on that, and after two in a row all standbys stay away for a time. A
-- cut up to 30 s later counts half. Where the feed takes longer still, the handovers are rare and leave no gap.

-- Records what a successor needs to find gaps. Returns whether `me` still leads. A null `stored_ago` changes nothing.
CREATE OR REPLACE FUNCTION wsqueue.record_coverage(feed text, me bigint, open_gap float8, stored_ago float8)
RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
BEGIN
    UPDATE wsqueue.ingest
    SET gap_since = open_gap, stored_until = coalesce(clock_timestamp() - make_interval(secs => stored_ago), stored_until)
    WHERE name = feed AND leader = me;
    RETURN FOUND;
END
$$;

-- Returns whether `me` still leads. A null `new_offer` withdraws the offer.
CREATE OR REPLACE FUNCTION wsqueue.offer_lead(feed text, me bigint, new_offer text, cut_ago float8) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
BEGIN
    UPDATE wsqueue.ingest
    SET offer = new_offer, cut_blamed = cut_blamed AND (offer IS NOT NULL OR new_offer IS NULL),
        cut_at = CASE WHEN offer IS NULL AND new_offer IS NOT NULL
                      THEN clock_timestamp() - make_interval(secs => cut_ago) ELSE cut_at END
    WHERE name = feed AND leader = me;
    RETURN FOUND;
END
$$;

-- A connected standby's poll. The first two times are those of its latest connection. `reach` is how many seconds back
-- it holds the feed, or null while it is not connected. After `accepted`, nobody leads, and the standby calls wsqueue.lead.
CREATE OR REPLACE FUNCTION wsqueue.stand_by(
    feed text, opened_ago float8, established_ago float8, reach float8,
    OUT accepted boolean, OUT may_connect boolean, OUT alone_for float8
) LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    longest_lateness CONSTANT float8 := 30;
    cut_ago float8 := (SELECT extract(epoch FROM moment - cut_at) FROM wsqueue.ingest WHERE name = feed);
    blame float8 := CASE
        WHEN cut_ago > opened_ago + 0.5 THEN 0
        WHEN established_ago - cut_ago <= 0.5 THEN 1
        WHEN established_ago - cut_ago <= longest_lateness AND reach IS NOT NULL THEN 0.5
    END;
BEGIN
    UPDATE wsqueue.ingest
    SET cut_blamed = true, blamed_cuts = blamed_cuts + blame,
        alone_until = CASE WHEN blamed_cuts + blame >= 2
                           THEN moment + make_interval(secs => least(300 * 6 ^ least(blamed_cuts + blame - 2, 9), 86400)) END
    WHERE name = feed AND NOT cut_blamed AND blame > 0;

    UPDATE wsqueue.ingest SET blamed_cuts = 0
    WHERE name = feed AND blamed_cuts > 0 AND offer IS NULL AND reach IS NOT NULL AND established_ago > longest_lateness;

    UPDATE wsqueue.ingest SET leader = NULL, leader_name = NULL
    WHERE name = feed AND reach IS NOT NULL AND offer IS NOT NULL
      AND (offer = 'cut' OR reach > extract(epoch FROM moment - cut_at));
    accepted := FOUND;

    -- A new leader gets to connect first, in case the feed refuses a second connection.
    SELECT batch > 0 OR (abs(extract(epoch FROM moment - led_at)) < 1) IS NOT TRUE,
           greatest(extract(epoch FROM alone_until - moment), 0)
    INTO may_connect, alone_for FROM wsqueue.ingest WHERE name = feed;
END
$$;
