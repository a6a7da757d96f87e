"""Making a queue handle kept messages again."""

import threading
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import closing
from datetime import timedelta

import psycopg2
import pytest

from tests.messaging.conftest import drain, payloads, reaches
from tests.streams.conftest import age, now, numbered, upkeep
from wsqueue import Consumer, Message, Reject, StreamError, TransactionError


@pytest.fixture
def stream(stream):
    stream.subscribe("q")
    return stream


@pytest.mark.parametrize("merged", [False, True])
def test_the_queue_holds_each_message_once_whatever_it_had(broker, stream, storage, merged):
    def handler(message):
        if message.payload == 30:
            raise Reject

    stream.subscribe("other")
    stream.publish_many(numbered(0, 10, key="k"))
    moment = now(broker)
    for start, stop in [(10, 11), (11, 100), (100, 103), (103, 200)]:
        stream.publish_many(numbered(start, stop, key="k"))
    assert broker.process("q", handler, limit=1000) == 30  # the rest is parked behind a dead letter
    drain(broker, "other")
    if merged:
        upkeep(broker)
    assert stream.rewind("q", moment) == stream.rewind("q", moment) == 190
    stream.publish("t", 200, key="k")
    assert [broker.stats("q")[name] for name in ("ready", "dead")] == [191, 0]
    again = drain(broker, "q")
    assert [(m.id, m.published_at, m.attempt) for m in again] == [
        (m.id, m.published_at, 1) for m in stream.read(since=moment)
    ]
    assert payloads(drain(broker, "other")) == [200]


def test_messages_that_came_by_other_ways_keep_their_places(broker, stream):
    other = broker.stream("quotes", retain=3600)
    other.subscribe("q")
    for n in range(0, 30, 2):
        stream.publish("t", n, key="k")
        other.publish("t", n + 1, key="k")
    drain(broker, "q")
    upkeep(broker)
    assert other.rewind("q", "earliest") == stream.rewind("q", "earliest") == 15
    got = []
    with Consumer(broker, "q", got.extend, batch_size=100):
        reaches(broker, "q", ready=0, running=0)
    assert payloads(got) == list(range(30))


def test_it_joins_the_callers_transaction_and_leaves_its_settings(broker, stream, effects):
    stream.publish_many(numbered(0, 100))
    broker.process("q", lambda message: effects.write(message.conn, message.payload), limit=100)

    def rebuild(conn):
        assert stream.rewind("q", "earliest") == 100
        with conn.cursor() as cursor:
            cursor.execute(f"DELETE FROM {effects.table}; SHOW enable_seqscan")
            assert cursor.fetchone() == ("on",)

    with pytest.raises(KeyError), broker.transaction() as conn:
        rebuild(conn)
        raise KeyError
    assert (broker.stats("q")["ready"], len(effects.read())) == (0, 100)
    with broker.transaction() as conn:
        rebuild(conn)
    assert (broker.stats("q")["ready"], len(effects.read())) == (100, 0)


def test_an_open_rewind_holds_up_no_publisher_and_no_other_queue(broker, stream, dsn):
    stream.subscribe("other")
    stream.publish_many(numbered(0, 100))
    with closing(psycopg2.connect(dsn)) as rewinding, closing(psycopg2.connect(dsn)) as publishing:
        stream.publish("t", 100, conn=publishing)
        stream.rewind("q", "earliest", conn=rewinding)
        publishing.commit()
        stream.publish("t", 101)
        stream.subscribe("other")
        upkeep(broker)
        assert payloads(drain(broker, "other")) == list(range(102))
        rewinding.commit()
    assert payloads(drain(broker, "q")) == list(range(102))


def test_it_needs_a_pause_and_waits_for_running_handlers(broker, stream):
    started, release, got = threading.Event(), threading.Event(), []

    def handler(message):
        started.set()
        release.wait(60)
        got.append(message.payload)

    stream.publish("t", 1)
    with Consumer(broker, "q", handler), ThreadPoolExecutor() as pool:
        assert started.wait(20)
        with pytest.raises(StreamError, match="running consumers; pause"):
            stream.rewind("q", "earliest")
        broker.pause("q")
        rewinding = pool.submit(stream.rewind, "q", "earliest")
        with pytest.raises(FutureTimeout):
            rewinding.result(0.3)
        release.set()
        assert rewinding.result(20) == 1 and got == [1]
        broker.resume("q")
        reaches(broker, "q", handled=2)


def test_a_killed_consumer_is_no_obstacle(broker, stream, dsn, schema, spawn):
    stream.publish_many(Message("t", n, key="k") for n in range(100))
    code = """
        import os, sys, wsqueue
        broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2])
        wsqueue.Consumer(broker, "q", lambda batch: os._exit(1), batch_size=100, lease=2).start().wait()
    """
    assert spawn(code, dsn, schema).wait(30) == 1
    broker.pause("q")
    assert stream.rewind("q", "earliest") == 100
    broker.resume("q")
    assert payloads(drain(broker, "q")) == list(range(100))


def test_a_refusal_names_its_cause_and_leaves_the_transaction_usable(broker, stream):
    stream.publish("t", "expired")
    age(broker, 4000)
    stream.publish("t", "kept")
    drain(broker, "q")
    earliest = stream.stats()["oldest"]
    with broker.transaction():
        with pytest.raises(StreamError, match=f"the earliest that it keeps is {earliest:%Y-%m-%dT%H:%M:%S}"):
            stream.rewind("q", earliest - timedelta(hours=2))
        with pytest.raises(StreamError, match="'typo' does not subscribe"):
            stream.rewind("typo", "earliest")
        with pytest.raises(ValueError, match="naive"):
            stream.rewind("q", earliest.replace(tzinfo=None))
        assert broker.stats("q")["ready"] == 0
        assert stream.rewind("q", earliest - timedelta(minutes=5)) == 1
    with broker.transaction("repeatable read"), pytest.raises(StreamError, match="read committed"):
        stream.rewind("q", "earliest")
    assert payloads(drain(broker, "q")) == ["kept"]


def test_what_would_wait_for_this_threads_own_rewind_is_refused(broker, stream, monkeypatch):
    monkeypatch.setattr("wsqueue.messaging.lock_guard._LOCK_TIMEOUT", "50ms")
    stream.publish("t", 1)
    broker.pause("q")
    with broker.transaction():
        stream.rewind("q", "earliest")
        for action in (lambda: broker.resume("q"), lambda: stream.subscribe("new"), lambda: stream.unsubscribe("q")):
            with pytest.raises(TransactionError, match="after that has committed"):
                action()
        broker.pause("unrelated")
    broker.resume("q")
    assert payloads(drain(broker, "q")) == [1]


def test_a_rewind_that_waits_for_handlers_does_not_wait_for_this_threads_own_lock(broker, stream, monkeypatch):
    monkeypatch.setattr("wsqueue.messaging.stream.REWIND_WAIT", 0.2)
    started, release = threading.Event(), threading.Event()
    stream.publish("t", 1)
    with Consumer(broker, "q", lambda message: (started.set(), release.wait(60))):
        try:
            assert started.wait(60)
            broker.pause("q")
            with broker.transaction(), pytest.raises(StreamError, match="still run"):
                broker.redrive("q")
                stream.rewind("q", "earliest")
        finally:
            release.set()


def test_a_rewind_to_the_edge_of_the_retention_is_whole_or_refused(broker, stream):
    stream.publish("t", 1)
    drain(broker, "q")
    # Each look at the clock is a retention later than the one before.
    broker.database.query("""
        CREATE SEQUENCE wsqueue.looks MINVALUE 0;
        CREATE OR REPLACE FUNCTION wsqueue.kept_since(s wsqueue.stream) RETURNS timestamptz LANGUAGE sql
        AS $$ SELECT clock_timestamp() + s.retain * (nextval('wsqueue.looks') - 1) $$
    """)
    assert stream.rewind("q", now(broker) - timedelta(minutes=30)) == 1
