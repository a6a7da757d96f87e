import json
import signal
import threading
from contextlib import closing

import psycopg2
import pytest

from tests.cli.support import bury, fail
from tests.support import eventually
from tests.support.cluster import Cluster
from wsqueue import Broker, CallQueue, Consumer, Ingest, Limit, Message, RateLimiter, RatePool, Retry, WebSocketSource
from wsqueue.messaging import Schedule, Scheduler
from wsqueue.monitoring import formatting, health, snapshot
from wsqueue.testing import Feed


def test_status_shows_every_part(cli, broker):
    bury(broker, [Message("T", 0, key="a")], "no")
    fail(broker, [Message("T", 0, key="b"), Message("T", 0)], Retry(3600))
    broker.publish_many([Message("T", n, key="a") for n in range(1200)])
    with (
        closing(
            RateLimiter({"crm": RatePool(Limit(100, per=3600))}, {"q": CallQueue("crm")}, broker=broker)
        ) as limiter,
        Feed(["1", "2"]) as feed,
        Ingest(broker, WebSocketSource(feed.url, proxy=None), "trades", name="exchange"),
        Consumer(broker, "trades", lambda message: None, concurrency=3),
    ):
        limiter.run(lambda: None, "q", cost=30)
        eventually(lambda: broker.stats("trades")["handled"] == 2)
        now, lines = json.loads(cli("status", "--json")), [line.split() for line in cli("status").splitlines()]
        narrowed = json.loads(cli("status", "default", "--json"))
    assert lines[1][:6] == ["default", "1,200", "2", "0", "1", "2"]
    assert lines[2] == ["trades", "0", "0", "0", "0", "0", "-", "1", "2"]
    assert ["crm", "100", "per", "1", "h", "70", "-"] in lines
    [consumer], [ingest] = now["consumers"], now["ingests"]
    assert (consumer["concurrency"], ingest["stored"], ingest["leader"]) == (3, 2, consumer["name"])
    assert now["problems"] == [
        "The queue default has 1 dead letter.",
        "The queue default has 1,200 messages ready and no consumer.",
    ]
    assert (len(narrowed["queues"]), narrowed["consumers"], narrowed["ingests"]) == (1, [], [])


@pytest.mark.parametrize("options", [{}, {"ordered": True}, {"skip_dead": True}])
def test_the_count_of_blocked_keys_agrees_with_their_list(options, broker):
    bury(broker, [Message("T", 0, key="a"), Message("T", 0, key="b"), Message("T", 0)], "no")
    fail(broker, [Message("T", 0, key="c")], Retry(3600))
    with Consumer(broker, "default", lambda message: None, **options):
        eventually(lambda: broker.stats()["consumers"])
        assert snapshot.read(broker).queues[0].blocked == len(broker.blocked("default")) == (1 if options else 3)


def test_check_fails_past_each_threshold(cli, broker):
    bury(broker, [Message("T", 0)], "no")
    assert cli("status", "--check", status=1) == "The queue default has 1 dead letter.\n"
    check = "status", "--check", "--max-dead", 1
    assert cli(*check) == "OK\n"
    broker.pause("default")
    broker.publish("T", 1)
    cli(*check)
    assert "and is paused" in json.loads(cli(*check, "--max-age", 0, "--json", status=1))["problems"][0]
    with Feed(["1"]) as feed, Ingest(broker, WebSocketSource(feed.url, proxy=None), "default", name="f") as ingest:
        eventually(lambda: ingest.stats()["stored"])
        cli(*check, "--max-silence", 600)
        assert "has had no item for" in cli(*check, "--max-silence", 0, status=1)
    assert "--max-age" in cli(*check, "--max-age", "nan", status=None)


def test_an_old_transaction_is_named_without_its_statement(cli, broker, dsn, monkeypatch):
    broker.migrate()
    with closing(psycopg2.connect(dsn, application_name="report")) as idler:
        idler.cursor().execute("SELECT txid_current(), 'secret'")
        assert "Vacuum" not in cli("status")
        monkeypatch.setattr(snapshot, "OLD_SECONDS", 0)
        printed = cli("status")
        assert f"process {idler.get_backend_pid()} (postgres, report, idle in transaction)" in printed
        assert "secret" not in printed
        now = snapshot.read(broker)
    assert not health.problems(now, health.Thresholds())
    assert "Vacuum" in health.problems(now, health.Thresholds(transaction_age=0))[0]


def test_watch_shows_rates_and_outlives_an_outage(launch, cluster):
    with Broker(cluster.dsn) as broker:
        broker.publish("T", 1)
    child = launch("status", "--watch", "--interval", 0.05, "--dsn", cluster.dsn)
    eventually(lambda: child.line().endswith("0/s"))
    cluster.stop()
    eventually(lambda: "PostgreSQL" in child.line())
    cluster.start()
    eventually(lambda: child.line().endswith("0/s"))
    child.send_signal(signal.SIGINT)
    assert not any("Traceback" in line for line in child.finish())


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(None, "-"), (-0.2, "0 s"), (0.26, "0.3 s"), (59, "59 s"), (90, "1.5 min"), (86400 * 400, "400 d")],
)
def test_a_duration_has_one_unit(seconds, text):
    assert formatting.duration(seconds) == text


def test_a_forgotten_prepared_transaction_is_named(monkeypatch):
    monkeypatch.setattr(snapshot, "OLD_SECONDS", 0)
    with Cluster(max_prepared_transactions=1) as cluster, Broker(cluster.dsn) as broker:
        cluster.sql("BEGIN; SELECT txid_current(); PREPARE TRANSACTION 'left over'")
        assert snapshot.read(broker).old_transaction.holder == "the prepared transaction 'left over'"


def test_status_shows_schedules_and_reports_an_overdue_one_until_it_is_forgotten(cli, broker, server, schema):
    Scheduler(broker, Schedule("leap", "0 0 29 2 *", Message("T", 0), queue="q")).start().stop()
    [shown] = json.loads(cli("status", "--json", "--check"))["schedules"]
    assert (shown["name"], shown["queue"], shown["last_tick"]) == ("leap", "q", None)
    server.sql(f"UPDATE {schema}.schedule SET last_tick = '2016-02-29 0:00+00', next_tick = '2020-02-29 0:00+00'")
    row = "leap 0 0 29 2 * UTC q 2016-02-29 00:00:00 UTC 2020-02-29 00:00:00 UTC"
    assert row.split() in [line.split() for line in cli("status").splitlines()]
    assert cli("status", "--check", status=1).startswith("The schedule leap is overdue by ")
    assert "there is no schedule 'lap'" in cli("forget-schedule", "lap", "--yes", status=1)
    cli("forget-schedule", "leap", "--yes")
    assert cli("status", "--check") == "OK\n"


def test_the_messages_of_a_killed_consumer_are_ready_and_can_be_discarded(cli, broker, spawn, dsn, schema):
    broker.publish("T", 1)
    code = """
        import sys, time, wsqueue
        broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2])
        wsqueue.run(wsqueue.Consumer(broker, "default", lambda message: (print("running"), time.sleep(60))))
    """
    child = spawn(code, dsn, schema)
    child.line()
    assert cli("status", "--check") == "OK\n" and broker.get("default", 1).state == "running"
    child.end()
    eventually(lambda: broker.stats()["ready"])
    with broker.transaction() as conn:  # one who is looking too must not make the consumer seem alive
        conn.cursor().execute(f"SELECT {schema}.running_ids('default')")
        assert cli("status", "--check", status=1) == "The queue default has 1 message ready and no consumer.\n"
    stats = broker.stats()
    assert stats["running"] == 0 and stats["oldest_age"] > 2
    assert broker.get("default", 1).state == broker.peek()[0].state == "ready"
    assert cli("discard", "default", 1, "-y") == "Deleted 1 message.\n"


def test_a_handler_that_runs_for_long_is_named_until_it_returns(cli, broker):
    release, check = threading.Event(), ("status", "--check", "--max-run", 0.01)
    id = broker.publish("T", 1)
    with Consumer(broker, "default", lambda message: release.wait(60)):
        eventually(lambda: any((each.call_age or 0) > 0.01 for each in broker.admin.consumers()))
        failing, by_default = cli(*check, status=1), cli("status", "--check")
        release.set()
        eventually(lambda: broker.admin.consumers()[0].call_age is None)
        assert cli(*check) == by_default == "OK\n"
    assert failing.startswith("A handler of the queue default has run for ") and f"on message {id} in " in failing


def test_a_tick_missed_by_two_minutes_and_a_stream_without_upkeep_fail_the_check(cli, broker, server, schema):
    Scheduler(broker, Schedule("hourly", 3600, Message("T", 0))).start().stop()
    broker.stream("s", retain=60).stats()
    server.sql(f"UPDATE {schema}.schedule SET next_tick = now() - interval '2 min'")
    server.sql(f"UPDATE {schema}.stream SET upkeep_at = now() - interval '2 min'")
    stream, schedule = cli("status", "--check", status=1).splitlines()
    assert "upkeep of the stream s for 2 min" in stream and "hourly is overdue by 2 min" in schedule
    assert "hourly" not in cli("status", "--check", "--max-overdue", 600, status=1)


def test_status_shows_each_subscribers_lag_and_the_busiest_tenants(cli, broker):
    stream = broker.stream("s", retain=60)
    for name in ("behind", "level"):
        stream.subscribe(name)
    stream.publish_many(Message("T", n, tenant=f"t{t}", priority=n % 2) for t in range(1, 8) for n in range(t))
    broker.process("level", lambda message: None, limit=99)
    now = json.loads(cli("status", "--json"))
    assert [(s["queue"], s["behind"], s["lag"] > 0) for s in now["subscribers"]] == [
        ("behind", 28, True),
        ("level", 0, False),
    ]
    assert [(t["name"], t["ready"], t["among"]) for t in now["tenants"]] == [(f"t{n}", n, 7) for n in range(7, 2, -1)]
    lines = [line.split() for line in cli("status").splitlines()]
    assert ["t7", "behind", "7", "0", "-"] in lines and ["level", "s", "0", "0", "s"] in lines


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.02, "0.02 s"),
        (1e-5, "0.00001 s"),
        (10, "10 s"),
        (61, "61 s"),
        (6000, "100 min"),
        (129600, "36 h"),
        (864000, "10 d"),
    ],
)
def test_a_setting_is_shown_exactly(seconds, text):
    assert formatting.exact(seconds) == text
