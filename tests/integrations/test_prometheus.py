import logging
import re
import runpy
from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.test import Client

from tests.cli.support import bury
from tests.support import eventually, free_port
from tests.support.docs import EXAMPLES, blocks
from wsqueue import (
    Broker,
    CallQueue,
    Ingest,
    Limit,
    Message,
    RateLimiter,
    RatePool,
    Schedule,
    Scheduler,
    WebSocketSource,
)
from wsqueue.integrations.prometheus import Collector
from wsqueue.testing import Feed

QUEUE = 'a "queue" \\ é'


def scrape(broker):
    registry = CollectorRegistry()
    registry.register(Collector(broker))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {(s.name, *(s.labels[name] for name in sorted(s.labels))): s.value for f in families for s in f.samples}


def test_a_scrape_has_the_figures_and_the_manual_lists_them(broker):
    broker.publish("T", 0, queue=QUEUE)
    broker.process(QUEUE, lambda message: None)
    bury(broker, [Message("T", 0, key="k")], "no", QUEUE)
    broker.publish("T", 0, queue=QUEUE, delay=100)
    broker.stream("kept", retain=60).publish("T", 0)
    broker.stream("kept").subscribe("later")
    Scheduler(broker, Schedule("leap", "0 0 29 2 *", Message("T", 0))).start().stop()
    with (
        closing(
            RateLimiter({"crm": RatePool(Limit(100, per=3600))}, {"q": CallQueue("crm")}, broker=broker)
        ) as limiter,
        Feed(["1", "2"]) as feed,
        Ingest(broker, WebSocketSource(feed.url, proxy=None), QUEUE, name="feed", event_time=float) as ingest,
    ):
        limiter.run(lambda: None, "q", cost=30)
        eventually(lambda: ingest.stats()["stored"] == 2)
        eventually(lambda: broker.admin.ingests()[0].lag)
        found = scrape(broker)
    expected = {
        ("wsqueue_up",): 1,
        ("wsqueue_healthy",): 0,
        ("wsqueue_problems", QUEUE, "queue"): 2,
        ("wsqueue_longest_call_seconds", QUEUE): 0,
        ("wsqueue_stream_lag_seconds", "later", "kept"): 0,
        ("wsqueue_schedule_overdue_seconds", "leap"): 0,
        ("wsqueue_messages", QUEUE, "ready"): 2,
        ("wsqueue_messages", QUEUE, "delayed"): 1,
        ("wsqueue_messages", QUEUE, "dead"): 1,
        ("wsqueue_handled_total", QUEUE): 1,
        ("wsqueue_blocked_keys", QUEUE): 1,
        ("wsqueue_next_due_seconds", QUEUE): pytest.approx(100, abs=30),
        ("wsqueue_stream_messages", "kept"): 1,
        ("wsqueue_stream_subscribers", "kept"): 1,
        ("wsqueue_ingest_up", "feed", QUEUE): 1,
        ("wsqueue_ingest_stored_total", "feed", QUEUE): 2,
        ("wsqueue_quota_left", "100", "3600", "crm"): 70,
    }
    assert {key: found[key] for key in expected} == expected
    assert scrape(broker)["wsqueue_ingest_up", "feed", QUEUE] == 0
    manual = (EXAMPLES.parent / "metrics.rst").read_text()
    assert set(re.findall(r"wsqueue_\w+", manual)) == {name for name, *_ in found}


def test_without_a_database_a_scrape_says_only_that(broker, server, schema, caplog):
    away = Broker(server.dsn_at(free_port()))
    CollectorRegistry(auto_describe=True).register(Collector(away))
    assert not caplog.records, "registering connected"
    assert scrape(away) == scrape(broker) == {("wsqueue_up",): 0, ("wsqueue_healthy",): 0}
    assert "not installed" in caplog.text
    assert not server.sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema])


def test_the_manuals_exporter_serves_metrics(cluster, monkeypatch):
    monkeypatch.setenv("WSQUEUE_DSN", cluster.dsn)
    Broker().migrate()
    assert scrape(Broker())["wsqueue_healthy",] == 1
    assert (
        "\nwsqueue_up 1.0\n" in Client(runpy.run_path(EXAMPLES / "operations_metrics.py")["app"]).get("/metrics").text
    )


def test_the_manuals_logging_setup_shows_wsqueues_lines(spawn):
    [setup] = blocks("metrics.rst")
    child = spawn(f"{setup}\nprint(logging.getLogger('wsqueue.ingest').getEffectiveLevel())")
    assert child.finish() == [str(logging.INFO)]
