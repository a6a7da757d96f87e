-- What ingests tell operators with each beat. ingest/status.py makes the reports.
--
-- The database keeps the time, so an outage of the feed goes on counting when a leader is restarted or replaced. The reports
-- have tables of their own, because a busy leader's batches keep the ingest's row locked.

CREATE OR REPLACE FUNCTION wsqueue.record_status(feed text, me bigint, leads boolean, status jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    is_connected boolean := status->'connected';
    i wsqueue.ingest;
    f wsqueue.ingest_feed;
    earlier jsonb;
    new_reconnects bigint;
BEGIN
    SELECT * INTO i FROM wsqueue.ingest WHERE name = feed;
    -- A leader's last beat may come after it has resigned, and does not make it a standby.
    IF NOT FOUND OR status IS NULL OR (leads AND i.leader IS DISTINCT FROM me) THEN
        RETURN;
    ELSIF i.leader IS DISTINCT FROM me THEN
        UPDATE wsqueue.ingest_standby SET connected = is_connected, beat = moment WHERE name = feed AND id = me;
        IF NOT FOUND THEN
            DELETE FROM wsqueue.ingest_standby WHERE name = feed AND beat < moment - interval '1 min';
            INSERT INTO wsqueue.ingest_standby VALUES (feed, me, status->>'process', is_connected, moment) ON CONFLICT DO NOTHING;
        END IF;
        RETURN;
    END IF;

    INSERT INTO wsqueue.ingest_feed (name) VALUES (feed) ON CONFLICT DO NOTHING;
    SELECT * INTO f FROM wsqueue.ingest_feed WHERE name = feed;
    earlier := CASE WHEN f.leader = me THEN f.report END;
    IF earlier = status THEN
        RETURN;
    END IF;
    -- The counts are those of one leader's whole term, so a report that is lost or repeated does no harm.
    new_reconnects := (status->'reconnects')::bigint - coalesce((earlier->'reconnects')::bigint, 0);
    IF new_reconnects > 0 THEN
        IF NOT wsqueue.reconnects_in_vain(f, i.last_item_at) THEN
            f.futile_reconnects := 0;
            f.futile_since := moment;
        END IF;
        f.futile_reconnects := f.futile_reconnects + new_reconnects;
        f.reconnected_at := moment;
        f.down_since := NULL;  -- there was a connection, even if no beat saw it
    END IF;
    UPDATE wsqueue.ingest_feed t
    SET leader = me, report = status, down_since = CASE WHEN NOT is_connected THEN coalesce(f.down_since, moment) END,
        reconnects = t.reconnects + new_reconnects,
        gaps = t.gaps + (status->'gaps')::bigint - coalesce((earlier->'gaps')::bigint, 0),
        reconnected_at = f.reconnected_at, futile_reconnects = f.futile_reconnects, futile_since = f.futile_since
    WHERE name = feed;
END
$$;

-- Whether the feed keeps reconnecting and gives nothing new. A fresh item ends that, and so do five minutes without a
-- reconnect.
CREATE OR REPLACE FUNCTION wsqueue.reconnects_in_vain(f wsqueue.ingest_feed, last_item_at timestamptz) RETURNS boolean
LANGUAGE sql AS $$
    SELECT (f.reconnected_at > clock_timestamp() - interval '5 min') IS TRUE AND (last_item_at > f.futile_since) IS NOT TRUE
$$;
