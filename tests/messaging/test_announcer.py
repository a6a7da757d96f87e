"""The broker's own transactions notify at their commit, and less often while messages follow each other closely."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import psycopg
import psycopg2.errors
import pytest

from tests.messaging.conftest import reaches
from tests.support import eventually
from wsqueue import Broker, Consumer, Message, WSQueueError
from wsqueue.messaging.consumer.prefetch import LINGER
from wsqueue.messaging.transactions.announcer import Announcer


def announced(times):
    announcer, result = Announcer("wsqueue", "q"), []
    for now in times:
        if due := now >= announcer.quiet_until:
            result.append(now)
        assert not announcer.committed(due, now, now)
    return result


def test_each_message_of_a_slow_stream_is_announced():
    times = [n * 0.003 for n in range(100)]
    assert announced(times) == times


def test_a_dense_stream_is_announced_seldom_but_before_its_consumers_go_to_sleep():
    times = announced(n * 0.0002 for n in range(5000))
    assert times[0] == 0 and 10 < len(times) < 60
    assert max(later - earlier for earlier, later in pairwise([*times, 1])) < LINGER / 2


@pytest.mark.parametrize("notify", [True, False])
@pytest.mark.parametrize("inside", ["a handler", "a block"])
def test_each_queue_of_a_transaction_is_notified(dsn, schema, server, inside, notify):
    queues = ["it's 100%", "wsqueue.b"]

    def publish(message=None):
        broker.publish("t", 1, queue=queues[0])
        broker.publish_many([Message("t", 1)] * 20, queue=queues[1])

    with Broker(dsn, schema=schema, notify=notify) as broker, psycopg.connect(dsn, autocommit=True) as listener:
        broker.publish("t", 0)
        listener.execute(f"LISTEN {schema}")
        if inside == "a handler":
            assert broker.process("default", publish) == 1
        else:
            with broker.transaction():
                publish()
        server.sql(f"NOTIFY {schema}, 'end'")
        heard = set(iter((each.payload for each in listener.notifies(timeout=20)).__next__, "end"))
    assert heard - {"queue:default"} == {f"queue:{queue}" for queue in queues if notify}


@pytest.mark.parametrize(("queues", "rounds"), [(1700, 1), (257, 7)])
def test_a_transaction_may_publish_to_any_number_of_queues(broker, dsn, schema, server, queues, rounds):
    broker.migrate()
    with psycopg.connect(dsn, autocommit=True) as listener:
        listener.execute(f"LISTEN {schema}")
        with broker.transaction():
            for n in range(queues * rounds):
                broker.publish("t", n, queue=f"q{n % queues}")
        server.sql(f"NOTIFY {schema}, 'end'")
        heard = set(iter((each.payload for each in listener.notifies(timeout=20)).__next__, "end"))
    assert heard == {f"queue:q{n}" for n in range(queues)}
    assert server.sql(f"SELECT count(*) FROM {schema}.message") == [(queues * rounds,)]


def test_a_transaction_that_overlapped_another_and_commits_late_is_announced(broker, inbox):
    def publish(payload, then):
        with broker.transaction():
            broker.publish("t", payload)
            then()

    def outlast_the_other():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(publish, "late", lambda: time.sleep(3 * LINGER)).result()

    with Consumer(broker, "default", inbox, poll_interval=600):
        eventually(lambda: broker.database.listener.presence)
        with pytest.raises(ZeroDivisionError):
            publish("never", lambda: (outlast_the_other(), 1 / 0))
        assert inbox.payloads(1) == ["late"]
        reaches(broker, handled=1)


@pytest.mark.parametrize("trouble", ["the one before fails", "it is slow"])
def test_a_commit_that_follows_another_closely_is_still_heard_of(broker, server, schema, inbox, monkeypatch, trouble):
    monkeypatch.setattr("wsqueue.messaging.transactions.announcer.GAP", 60)
    broker.migrate()
    server.sql(f"""
        CREATE TABLE {schema}.checked (seconds float8);
        CREATE FUNCTION {schema}.check_it() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN ASSERT NEW.seconds >= 0; PERFORM pg_sleep(NEW.seconds); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER checking AFTER INSERT ON {schema}.checked INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION {schema}.check_it()
    """)

    def publish(seconds):
        with suppress(psycopg2.errors.AssertFailure), broker.transaction() as conn:
            broker.publish("t", seconds)
            conn.cursor().execute(f"INSERT INTO {schema}.checked VALUES (%s)", [seconds])

    with Consumer(broker, "default", inbox, poll_interval=600):
        eventually(lambda: broker.database.listener.presence)
        time.sleep(3 * LINGER)  # until the consumer has gone to sleep
        durations = [-1, 0] if trouble == "the one before fails" else [0, 3 * LINGER]
        for seconds in durations:
            publish(seconds)
        stored = [seconds for seconds in durations if seconds >= 0]
        assert inbox.payloads(len(stored)) == stored


@pytest.mark.parametrize("many", [False, True])
def test_a_publish_that_failed_does_not_fail_the_commit(broker, dsn, schema, effects, many):
    with Broker(dsn, schema=f"{schema}_missing", migrate=False) as other, broker.transaction() as conn:
        effects.write(conn, 1)
        with pytest.raises(WSQueueError), broker.transaction():
            other.publish_many([Message("t", 1)]) if many else other.publish("t", 1)
    assert effects.read() == [1]


def test_a_handler_that_only_publishes_leaves_nothing_in_the_session(broker, server, schema):
    def state():
        with broker.transaction() as conn, conn.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid(), array_agg(name) FROM pg_settings WHERE source = 'session'")
            return cursor.fetchone()

    broker.publish("t", 0)
    server.sql(f"""
        CREATE FUNCTION {schema}.meddle() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN SET work_mem = '7MB'; RETURN NULL; END $$;
        CREATE TRIGGER meddling AFTER INSERT ON {schema}.message EXECUTE FUNCTION {schema}.meddle()
    """)
    before = state()
    assert broker.process("default", lambda message: broker.publish("t", 1, queue="next", dedupe_id=1)) == 1
    with pytest.raises(Exception, match="lastval is not yet defined"), broker.transaction() as conn:
        conn.cursor().execute("SELECT lastval()")
    assert state() == before
