import threading
from contextlib import closing

import psycopg2
import pytest

from tests.messaging.conftest import drain, fail, payloads, reaches
from wsqueue import Consumer, Message, Reject, TransactionError


@pytest.fixture
def mixed(broker):
    """A queue with a message in each state, which is also its payload. Gives their ids."""
    release = threading.Event()

    def handler(message):
        if message.payload == "running":
            release.wait(60)
        else:
            raise Reject if message.payload == "dead" else KeyError

    ids = {state: broker.publish("t", state, key=state) for state in ("dead", "retry", "running")}
    with Consumer(broker, "default", handler, concurrency=1, backoff=600):
        reaches(broker, dead=1, delayed=1, running=1, ready=0)
        broker.pause("default")
        ids["delayed"] = broker.publish("t", "delayed", delay=900)
        ids["ready"] = broker.publish("t", "ready")
        yield ids
        release.set()


def test_stats_count_each_state(broker, mixed):
    stats = broker.stats("default")
    assert 0 < stats.pop("oldest_age") < 60 and 540 < stats.pop("next_due") < 600
    assert stats == {
        "ready": 1,
        "delayed": 2,
        "running": 1,
        "dead": 1,
        "paused": True,
        "ordered": False,
        "handled": 0,
        "consumers": 1,
    }


def test_an_unknown_queue_is_empty(broker):
    assert not any(broker.stats("nothing").values())
    assert (
        broker.peek("nothing") == broker.blocked("nothing") == broker.dead_letters("nothing") == broker.queues() == []
    )


def test_peek_shows_what_comes_next_and_takes_nothing(broker, mixed):
    assert [(m.state, m.payload) for m in broker.peek("default")] == [
        (state, state) for state in ("running", "ready", "retry", "delayed")
    ]
    broker.publish("t", "elsewhere", queue="other", delay=600)
    assert payloads(broker.peek("default", 2)) == ["running", "ready"]
    assert [message.queue for message in broker.peek()] == ["default"] * 4 + ["other"]
    assert broker.queues() == ["default", "other"]


@pytest.mark.parametrize(("operation", "touched"), [("redrive", 1), ("retry_now", 2), ("discard", 4)])
def test_an_operation_touches_only_what_it_is_for(broker, mixed, operation, touched):
    assert getattr(broker, operation)("other", mixed.values()) == getattr(broker, operation)("default", []) == 0
    assert getattr(broker, operation)("default", [*mixed.values(), 10**9]) == touched
    stats = broker.stats("default")
    assert (stats["running"], stats["ready"]) == (1, 0 if operation == "discard" else 1 + touched)


def test_purge_leaves_running_messages_and_other_queues(broker, mixed):
    broker.publish("t", "elsewhere", queue="other")
    assert broker.purge("default") == 4
    assert payloads(broker.peek()) == ["running", "elsewhere"]


def test_every_action_reaches_the_messages_of_a_killed_consumer(broker, spawn, dsn, schema):
    ids = {queue: broker.publish("t", 0, queue=queue) for queue in ("discard", "retry_now", "purge")}
    code = """
        import sys, time, wsqueue
        broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2])
        wsqueue.run(*(wsqueue.Consumer(broker, queue, lambda message: time.sleep(60)) for queue in sys.argv[3:]))
    """
    child = spawn(code, dsn, schema, *ids)
    for queue in ids:
        reaches(broker, queue, running=1)
    child.end()
    for queue in ids:
        reaches(broker, queue, ready=1)
    with broker.transaction():
        assert broker.discard("discard", [ids["discard"]]) == 1
    assert broker.retry_now("retry_now", [ids["retry_now"]]) == 0  # it is ready, and now free for any consumer
    assert broker.purge("purge") == 1
    assert broker.database.query("SELECT 1 FROM wsqueue.consumer") == []
    assert [message.queue for message in broker.peek()] == ["retry_now"]


def test_what_would_wait_for_this_threads_own_action_is_refused(broker, monkeypatch):
    monkeypatch.setattr("wsqueue.messaging.lock_guard._LOCK_TIMEOUT", "50ms")
    first, _ = broker.publish("t", 1), broker.publish("t", 2)
    with broker.transaction():
        broker.discard("default", [first])
        for action in (broker.pause, broker.purge, broker.discard_dead):
            with pytest.raises(TransactionError, match="after that has committed"):
                action("default")
    assert broker.purge("default") == 1


def test_an_action_that_forgets_its_connection_is_refused_too(broker, dsn, monkeypatch):
    monkeypatch.setattr("wsqueue.messaging.lock_guard._LOCK_TIMEOUT", "50ms")
    first, second = broker.publish("t", 1), broker.publish("t", 2)
    with closing(psycopg2.connect(dsn)) as conn, conn:
        conn.cursor().execute("SET idle_in_transaction_session_timeout = '10s'")  # ends a wait that is not refused
        broker.discard("default", [first], conn=conn)
        assert broker.redrive("other") == 0  # a transaction of its own, which must not make it forget the open one
        for action in (lambda: broker.discard("default", [second]), lambda: broker.pause("default")):
            with pytest.raises(TransactionError, match="after that has committed"):
                action()
    assert broker.discard("default", [first, second]) == 1


def test_redriven_messages_start_their_attempts_afresh(broker):
    broker.publish_many(Message("t", n) for n in range(3))
    with Consumer(broker, "default", fail, max_attempts=2, backoff=0):
        reaches(broker, dead=3)
    assert len(broker.dead_letters("default", limit=2)) == 2
    assert broker.redrive("default") == 3
    assert [(message.payload, message.attempt) for message in drain(broker)] == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize("ids", [None, 1, "12", [1.0]])
def test_ids_must_be_a_list_of_ids(broker, ids):
    with pytest.raises(TypeError, match="id"):
        broker.discard("default", ids)


def test_a_preview_fetches_only_the_start_of_each_payload(broker):
    broker.publish_many([Message("t", "abcdefghijkl", key="k"), Message("t", bytes(range(99)))])
    assert [message.raw for message in broker.peek(preview=7)] == ['"abcdefg', bytes(range(6))]
    broker.process("default", fail)
    assert broker.blocked("default", preview=4)[0].message.raw == '"abc'
