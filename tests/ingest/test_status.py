"""An ingest's health, as `status`, the dashboard and the metrics show it."""

import threading
import time

from click.testing import CliRunner
from werkzeug.test import Client

from tests.integrations.test_prometheus import scrape
from tests.support import eventually
from tests.support.proxy import Proxy
from wsqueue import Ingest, Message, WebSocketSource
from wsqueue.cli import main
from wsqueue.integrations.dashboard import Dashboard
from wsqueue.postgres.heartbeat import holder_name
from wsqueue.testing import Feed


def ingest_of(broker, url, item_id=None, **options):
    broker.pause("q")  # so that what is stored is no problem
    return Ingest(broker, WebSocketSource(url, proxy=None, backoff=0.05, item_id=item_id), "q", name="f", **options)


def shown(broker, test):
    """Wait until the ingest's snapshot passes the test, and return it."""
    return eventually(lambda: [each for each in broker.admin.ingests() if test(each)])[0]


def verdict(broker):
    """What `status --check` prints, once the dashboard and the metrics are seen to agree."""
    result = CliRunner().invoke(main, ["--dsn", broker.dsn, "--schema", broker.database.schema, "status", "--check"])
    metrics, page = scrape(broker), Client(Dashboard(broker, authorize=lambda environ: True)).get("/").text
    healthy = result.exit_code == 0
    assert (
        metrics["wsqueue_healthy",] == metrics["wsqueue_ingest_up", "f", "q"] == healthy == ("The ingest f" not in page)
    )
    return result.output.strip()


def test_a_feed_that_is_unreachable_for_a_minute_fails_the_check_also_after_a_restart(broker, server, schema):
    with Feed(["1"]) as feed, Proxy(int(feed.url.rpartition(":")[2].strip("/"))) as proxy:
        ingest = ingest_of(broker, f"ws://127.0.0.1:{proxy.port}")
        with ingest:
            shown(broker, lambda i: i.connected and i.stored)
            proxy.refuse()
            proxy.cut()
            assert shown(broker, lambda i: i.down_for and i.reconnects).reconnects == 1
            assert verdict(broker) == "OK"
        server.sql(f"UPDATE {schema}.ingest_feed SET down_since = down_since - interval '10 min', leader = NULL")
        with ingest:
            eventually(lambda: server.sql(f"SELECT 1 FROM {schema}.ingest_feed WHERE leader IS NOT NULL"))
            assert verdict(broker) == "The ingest f has been unable to reach its feed for 10 min."
            proxy.accept()
            assert shown(broker, lambda i: i.connected).reconnects == 1
            assert verdict(broker) == "OK"
    assert broker.admin.forget_ingest("f") and not server.sql(f"SELECT 1 FROM {schema}.ingest_feed")


def test_reconnecting_and_storing_only_duplicates_fails_the_check_until_a_fresh_item_comes(broker, server, schema):
    repaired = threading.Event()

    def serve(ws):
        if repaired.is_set():
            ws.send("fresh")
            ws.sleep(60)
        ws.send("the same")
        ws.close()

    with Feed(serve) as feed, ingest_of(broker, feed.url, transform=lambda text: Message("t", text, dedupe_id=text)):
        shown(broker, lambda i: i.stored and i.futile_reconnects >= 3)
        assert verdict(broker) == "OK"
        with broker.transaction() as conn, conn.cursor() as cursor:
            cursor.execute(f"LOCK {schema}.ingest_feed")  # no report is half recorded
            cursor.execute(f"UPDATE {schema}.ingest SET last_item_at = last_item_at - interval '2 min'")
            cursor.execute(f"UPDATE {schema}.ingest_feed SET futile_since = futile_since - interval '2 min'")
        assert verdict(broker).endswith(" min, and stored nothing new.")
        repaired.set()
        assert shown(broker, lambda i: i.stored == 2).reconnects >= 3
        assert verdict(broker) == "OK"


def test_standbys_are_shown_until_they_stop_or_lead(broker):
    with Feed() as feed, ingest_of(broker, feed.url) as leader:
        shown(broker, lambda i: i.connected)
        with ingest_of(broker, feed.url, item_id=str, standby="connected"):
            assert shown(broker, lambda i: i.connected_standbys).standbys == [holder_name()]
            assert scrape(broker)["wsqueue_ingest_standbys", "f", "q"] == 1
        shown(broker, lambda i: not i.standbys)
        with ingest_of(broker, feed.url):
            shown(broker, lambda i: i.standbys)
            leader.stop()
            assert not shown(broker, lambda i: i.connected).standbys


def test_lag_and_gaps_are_shown(broker):
    def serve(ws):
        ws.send(str(time.time() - 600))
        ws.sleep(60)

    with Feed(serve) as feed, ingest_of(broker, feed.url, event_time=float):
        assert shown(broker, lambda i: (i.lag or 0) > 600).lag < 660
        feed.cut()
        shown(broker, lambda i: i.gaps and i.reconnects and i.stored == 2)
        metrics = scrape(broker)
    assert metrics["wsqueue_ingest_gaps_total", "f", "q"] == metrics["wsqueue_ingest_reconnects_total", "f", "q"] == 1
