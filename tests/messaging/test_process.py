"""``broker.process`` fetches ahead for a quick handler, and keeps the order and the promises of single claims."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest

from tests.messaging.conftest import drain, payloads, reaches
from tests.support import eventually
from wsqueue import Consumer, Message
from wsqueue.messaging.consumer import prefetch
from wsqueue.messaging.consumer.lease import Lease


@pytest.fixture(autouse=True)
def every_handler_counts_as_quick(monkeypatch):
    monkeypatch.setattr(prefetch, "LOOKAHEAD", 1e6)


def test_it_claims_many_at_once_but_no_more_than_its_limit(broker, storage):
    got, running = [], []

    def handler(message):
        got.append(message.payload)
        if message.payload == 1:
            running.append(broker.stats()["running"])

    broker.publish_many(Message("t", n, key=n % 7) for n in range(100))
    assert broker.process("default", handler, limit=63) == 63
    assert (got, payloads(drain(broker))) == (list(range(63)), list(range(63, 100)))
    assert 1 < running[0] < 63


@pytest.mark.parametrize("later", [{"tenant": "t"}, {}])
def test_lines_stay_interleaved_when_the_queue_has_several_priorities(broker, storage, later):
    broker.publish_many(Message("t", n, key=n % 3) for n in range(30))
    broker.publish("t", 30, priority=1, **later)
    assert payloads(drain(broker)) == list(range(31))


def test_a_handler_that_turns_slow_holds_up_only_its_own_line(broker, storage):
    release = threading.Event()
    broker.publish_many(Message("t", n, key="k" if n in (20, 30) else None) for n in range(40))
    with ThreadPoolExecutor(1) as pool:
        try:
            handled = pool.submit(broker.process, "default", lambda m: m.payload == 20 and release.wait(60), limit=40)
            reaches(broker, handled=20, running=1, ready=19)
            assert payloads(drain(broker)) == [n for n in range(21, 40) if n != 30]
        finally:
            release.set()
        assert handled.result() == 22


@pytest.mark.parametrize("ordered", [False, True])
def test_a_failure_holds_its_line_among_the_messages_that_were_fetched_ahead(broker, storage, ordered, monkeypatch):
    got = []

    def handler(message):
        assert message.payload != 10
        got.append(message.payload)

    monkeypatch.setattr("wsqueue.messaging.consumer.settings.retry_delay", lambda *_: lambda attempt: 3600)
    Consumer(broker, "default", print, ordered=ordered).start().stop()
    broker.publish_many(Message("t", n, key=n % 2) for n in range(20))
    broker.process("default", handler, limit=16)
    assert got == [*range(10), *([] if ordered else range(11, 20, 2))]
    assert [message.payload for message in broker.peek("default", 20) if message.attempts] == [10]


def test_a_commit_also_removes_what_was_handled_before_it(broker, effects, storage):
    def handler(message):
        if message.payload == 15:
            effects.write(message.conn, 15)
        elif message.payload == 16:
            left.extend(payloads(broker.peek("default", 20)))

    left = []
    broker.publish_many(Message("t", n, key="k") for n in range(20))
    assert broker.process("default", handler, limit=20) == 20
    assert left == [16, 17, 18, 19]


def test_an_interrupt_keeps_what_was_handled_and_releases_the_rest(broker, storage):
    def handler(message):
        if message.payload == 10:
            raise KeyboardInterrupt

    broker.publish_many(Message("t", n) for n in range(20))
    with pytest.raises(KeyboardInterrupt):
        broker.process("default", handler, limit=20)
    assert [(message.payload, message.attempt) for message in drain(broker)] == [(n, 1) for n in range(10, 20)]


def test_a_renewal_that_overtakes_the_registration_loses_no_lease(broker, server, schema, caplog, monkeypatch):
    assert drain(broker) == []
    broker.publish("t", 1)
    renewals = []
    monkeypatch.setattr("wsqueue.postgres.heartbeat.Renewal.succeeded", lambda self: renewals.append(self))
    with ThreadPoolExecutor(1) as pool, closing(psycopg2.connect(server.dsn)) as conn:
        conn.cursor().execute(f"SELECT {schema}.lock_queue('default')")
        got = pool.submit(drain, broker)
        eventually(lambda: renewals)
        conn.rollback()
        assert payloads(got.result()) == [1]
    assert "lost its lease" not in caplog.text


def test_a_client_that_stops_reading_its_payloads_leaves_the_queue_unlocked(broker, server, schema, monkeypatch):
    start, locked, payload = Lease.start_renewing, [], secrets.token_hex(12 * 2**20)
    writing = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'ClientWrite' AND strpos(query, %s) > 0"

    def stall(lease):  # it is called once the claim has been sent
        if not lease.registered:
            eventually(lambda: server.sql(writing, [schema]))
            locked.extend(server.sql(f"SELECT NOT pg_try_advisory_xact_lock({schema}.queue_lock('default'))"))
        start(lease)

    assert drain(broker) == []
    broker.publish("t", payload)
    monkeypatch.setattr(Lease, "start_renewing", stall)
    assert payloads(drain(broker)) == [payload] and locked == [(False,)]
