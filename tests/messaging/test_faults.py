"""The queue's promises under killed and frozen processes, and a database that crashes or cannot be reached."""

import signal
import threading
import time
from collections import defaultdict
from contextlib import ExitStack

import pytest

from tests.messaging.conftest import payloads, reaches
from tests.support import eventually
from tests.support.chaos import Chaos
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import Proxy
from wsqueue import Broker, Consumer, DatabaseError, Message

HANGS_IN_ITS_TRANSACTION = """
    import sys, wsqueue
    dsn, schema, lease = sys.argv[1:]
    def handler(message):
        message.conn.cursor().execute(f"LOCK {schema}.effect; INSERT INTO {schema}.effect (value) VALUES (-1)")
        print("started")
        input()
    with wsqueue.Consumer(wsqueue.Broker(dsn, schema=schema), "default", handler, lease=float(lease)) as consumer:
        consumer.events.subscribe(lambda event: print(event.name), "consumer.lease_lost")
        consumer.wait()
"""


@pytest.fixture(params=["direct", "pgbouncer"])
def route(request, server):
    if request.param == "direct":
        yield server.dsn
    else:
        with PgBouncer(server) as pooler:
            yield pooler.dsn


def test_a_killed_consumers_messages_come_back_long_before_its_lease_ends(
    broker, server, schema, effects, spawn, route
):
    direct = route == server.dsn
    lease = 600 if direct else 15
    broker.publish_many(Message("t", n, key="k") for n in range(3))
    child = spawn(HANGS_IN_ITS_TRANSACTION, route, schema, lease)
    assert child.line() == "started"
    eventually(lambda: not direct or server.sql(f"SELECT 1 FROM {schema}.consumer WHERE presence IS NOT NULL"))
    with Consumer(broker, "default", lambda message: effects.write(message.conn, message.payload), poll_interval=600):
        child.kill()
        reaches(broker, handled=3, consumers=1, timeout=12)
    assert effects.read() == [0, 1, 2]


def test_a_frozen_consumer_loses_its_messages_and_its_transaction(broker, schema, effects, spawn, route):
    broker.publish("t", 1)
    child = spawn(HANGS_IN_ITS_TRANSACTION, route, schema, 2)
    assert child.line() == "started"
    child.send_signal(signal.SIGSTOP)
    with Consumer(broker, "default", lambda message: effects.write(message.conn, message.payload)):
        reaches(broker, handled=1)
    child.send_signal(signal.SIGCONT)
    child.tell()
    assert child.line() == "consumer.lease_lost"
    broker.publish("t", 2)
    assert child.line() == "started"
    child.tell()
    reaches(broker, handled=2)
    assert effects.read() == [1, -1]


def test_a_frozen_consumer_is_ended_also_by_one_whose_workers_all_wait_for_it(broker, dsn, schema, effects, spawn):
    broker.publish("t", 0)
    child = spawn(HANGS_IN_ITS_TRANSACTION, dsn, schema, 3)
    assert child.line() == "started"
    child.send_signal(signal.SIGSTOP)
    broker.publish_many(Message("t", n) for n in range(1, 9))
    with Consumer(broker, "default", lambda message: effects.write(message.conn, message.payload), poll_interval=600):
        reaches(broker, handled=9)


def test_a_handler_may_run_for_longer_than_the_lease(broker, inbox):
    broker.publish("t", 1)
    with Consumer(broker, "default", lambda message: time.sleep(4.5), lease=2) as slow:
        reaches(broker, running=1)
        with Consumer(broker, "default", inbox):
            reaches(broker, handled=1)
    assert inbox.empty() and slow.stats()["leases_lost"] == 0


def test_a_statement_that_was_given_up_does_not_stay_on_the_server(broker, server, schema):
    with broker.transaction() as conn:
        conn.cursor().execute(f"LOCK {schema}.dedupe")
        with pytest.raises(DatabaseError, match="in time"):
            broker.database.query("SELECT 1 FROM wsqueue.dedupe", timeout=0.5)
        eventually(lambda: not server.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert broker.database.query("SELECT renewed FROM wsqueue.renew_consumer(0, '', NULL)", timeout=5) == [(False,)]


def test_a_lost_listener_comes_back_and_finds_what_it_missed(broker, server, schema, inbox):
    with (
        Proxy(server.port) as proxy,
        Broker(server.dsn, schema=schema, listen_dsn=server.dsn_at(proxy.port)) as listening,
        Consumer(listening, "default", inbox, poll_interval=600),
    ):
        eventually(lambda: listening.database.listener.presence)
        proxy.refuse()
        proxy.cut()
        eventually(lambda: not listening.database.listener.presence)
        time.sleep(0.2)  # until the quick polls are over
        broker.publish("t", "meanwhile")
        proxy.accept()
        assert inbox.payloads(1) == ["meanwhile"]
        time.sleep(0.2)
        broker.publish("t", "afterwards")
        assert inbox.payloads(1) == ["afterwards"]


def test_a_server_that_turned_read_only_is_left_and_rejoined(cluster):
    """The setting sticks to each connection made meanwhile, as a demoted primary does to its own."""
    release, events = threading.Event(), []

    def handler(message):
        release.wait(60)
        broker.publish("next", message.payload, queue="next")

    def turn(setting):
        cluster.sql(f"BEGIN READ WRITE; ALTER ROLE postgres SET default_transaction_read_only = {setting}; COMMIT")

    with Broker(cluster.dsn) as broker, Consumer(broker, "default", handler, backoff=0.05, max_attempts=1) as consumer:
        consumer.events.subscribe(lambda event: events.append(event.name), "consumer.*")
        broker.publish("t", 1)
        eventually(lambda: consumer.stats()["running"])
        turn("on")
        cluster.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'wsqueue'")
        release.set()
        eventually(lambda: not consumer.stats()["connected"])
        with pytest.raises(DatabaseError, match="read-only"):
            broker.publish("t", "refused")
        turn("off")
        broker.publish("t", 2)
        reaches(broker, handled=2, dead=0)
        assert sorted(payloads(broker.peek("next"))) == [1, 2]
    assert (events[0], events[-1]) == ("consumer.disconnected", "consumer.reconnected")


@pytest.mark.parametrize("fault", ["freeze", "refuse"])
def test_stop_returns_on_time_without_the_database(broker, server, schema, fault):
    release = threading.Event()
    broker.publish("t", 1)
    with Proxy(server.port) as proxy, Broker(server.dsn_at(proxy.port), schema=schema) as proxied:
        consumer = Consumer(proxied, "default", lambda message: release.wait(60)).start()
        eventually(lambda: consumer.stats()["running"])
        getattr(proxy, fault)()
        if fault == "refuse":
            proxy.cut()
        release.set()
        began = time.monotonic()
        assert consumer.stop(0.2) is False
        assert time.monotonic() - began < 5
    assert consumer.wait(20)


def test_a_consumer_that_cannot_renew_says_so_and_claims_nothing(cluster, inbox, caplog):
    def limit(connections):
        cluster.sql(f"ALTER ROLE worker CONNECTION LIMIT {connections}")

    cluster.sql("CREATE ROLE worker LOGIN CONNECTION LIMIT 1; GRANT CREATE ON DATABASE postgres TO worker")
    as_worker = cluster.dsn.replace("postgres@", "worker@")
    with Broker(as_worker, listen_dsn=cluster.dsn) as broker, Broker(cluster.dsn) as other:
        consumer = Consumer(broker, "default", inbox, poll_interval=600)
        with pytest.raises(DatabaseError, match="too many connections"):
            consumer.start()
        limit(9)
        with consumer:
            limit(1)
            renewers = (
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'worker' AND query ~ 'renew'"
            )
            eventually(lambda: cluster.sql(renewers))
            eventually(lambda: not consumer.stats()["connected"])
            other.publish("t", 1)
            time.sleep(0.2)
            assert other.stats("default")["running"] == 0 and "cannot renew" in caplog.text
            limit(9)
            assert inbox.payloads(1) == [1]


def test_a_dropped_schema_is_fatal(broker, server, schema, inbox):
    consumer = Consumer(broker, "default", inbox, poll_interval=0.05).start()
    server.sql(f"DROP FUNCTION {schema}.ack_and_claim")
    with pytest.raises(DatabaseError, match="refused a statement"):
        consumer.wait(20)


def test_a_stricter_default_isolation_changes_nothing(server, schema, broker, effects):
    strict = server.dsn + "?options=-c%20default_transaction_isolation%3Drepeatable%5C%20read"
    broker.publish_many(Message("t", n, key="k") for n in range(200))

    def handler(message):
        if message.payload % 2:
            effects.write(message.conn, message.payload)

    with Broker(strict, schema=schema) as other, ExitStack() as consumers:
        for _ in range(2):
            consumers.enter_context(Consumer(other, "default", handler, backoff=0))
        reaches(broker, ready=0, running=0, delayed=0, dead=0)
    assert effects.read() == list(range(1, 200, 2))


WORKER = """
    import logging, random, signal, sys, time, wsqueue
    logging.disable()
    broker = wsqueue.Broker(sys.argv[1])
    def handler(message):
        n = message.payload
        if n % 5:  # the others are acknowledged in groups
            message.conn.cursor().execute("INSERT INTO effect (key, value) VALUES (%s, %s)", [message.key, n])
            broker.publish("echo", n, queue="echo")
        if random.Random(f"{n} {message.attempt}").random() < 0.02:
            raise RuntimeError
    consumer = wsqueue.Consumer(broker, "default", handler, backoff=0.01, lease=2, poll_interval=0.2, max_attempts=None)
    while not consumer.running:
        try:
            consumer.start()
        except wsqueue.DatabaseUnavailable:
            time.sleep(0.1)
    input()
    began = time.monotonic()
    consumer.stop(2)
    print(time.monotonic() - began)
    consumer.wait(0)
"""


@pytest.mark.parametrize(
    ("pooled", "storage"), [(False, "rows"), (True, "blocks"), (False, "tiny blocks")], indirect=["storage"]
)
def test_nothing_is_lost_doubled_or_reordered_whatever_fails(cluster, spawn, soak, pooled, storage):
    cluster.sql("CREATE TABLE effect (n serial, key text, value integer)")
    published = []

    def publish_and_see_progress():
        before = cluster.sql("SELECT count(*) FROM effect")[0][0]
        numbers = range(len(published), len(published) + 500)
        published.extend(Message("t", n, key=None if n % 4 == 0 else n * n % 23) for n in numbers)
        broker.publish_many(published[-500:])
        eventually(lambda: cluster.sql("SELECT count(*) FROM effect")[0][0] > before + 20, timeout=60)

    with ExitStack() as stack:
        broker = stack.enter_context(Broker(cluster.dsn))
        port = stack.enter_context(PgBouncer(cluster, server_login_retry=0.2)).port if pooled else cluster.port
        proxy = stack.enter_context(Proxy(port))
        chaos = Chaos(
            *(pooled, lambda: spawn(WORKER, cluster.dsn_at(proxy.port)), 3, cluster, proxy),
            commits=[b".ack_in_transaction(", b".ack_and_claim("],
            freeze_for=lambda victim: time.sleep(3),
        )
        chaos.rage(25 if soak else 1, publish_and_see_progress)
        reaches(broker, ready=0, running=0, delayed=0, dead=0, timeout=300 if soak else 90)

        proxy.freeze()
        for worker in chaos.processes:
            worker.tell()
        assert all(float(worker.line()) < 5 for worker in chaos.processes)
        proxy.thaw()
        assert [worker.wait(30) for worker in chaos.processes] == [0, 0, 0]
        echoes = payloads(broker.peek("echo", len(published)))

    wanted, written = defaultdict(list), defaultdict(list)
    for message in published:
        if message.payload % 5:
            wanted[message.key].append(message.payload)
    for key, value in cluster.sql("SELECT key, value FROM effect ORDER BY n"):
        written[key].append(value)
    written[None].sort()
    assert written == wanted
    assert cluster.sql("SELECT FROM wsqueue.receipt") == []
    assert sorted(echoes) == [message.payload for message in published if message.payload % 5]
