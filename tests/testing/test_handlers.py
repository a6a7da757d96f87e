"""``drain`` and ``deliver``."""

import json
import threading
from datetime import date
from decimal import Decimal

import pytest

from wsqueue import (
    Consumer,
    Message,
    Reject,
    Retry,
    Schedule,
    Scheduler,
    SerializationError,
    TransactionError,
    WSQueueError,
)
from wsqueue.testing import deliver, drain, handlers


def test_drain_handles_what_is_due_and_then_what_waits_earliest_first(broker):
    seen = []

    def handle(message):
        seen.append((message.payload, threading.current_thread()))
        if message.payload == "now":
            broker.publish("t", "follow-up")

    for payload, delay in [("year", 3e7), ("minute", 60), ("now", None), ("day", 86_400)]:
        broker.publish("t", payload, delay=delay)
    broker.publish("t", "elsewhere", queue="other", delay=60)
    assert drain(broker, "default", handle) == 5
    assert seen == [(each, threading.current_thread()) for each in ("now", "follow-up", "minute", "day", "year")]
    assert broker.stats("other")["delayed"] == 1
    assert drain(broker, "default", handle) == 0


@pytest.mark.parametrize(
    ("error", "state", "attempts"),
    [
        (KeyError("x"), "retry", 1),
        (Retry(60), "retry", 0),
        (Reject("no"), "dead", 1),
        (pytest.fail.Exception("not even an Exception"), "ready", 0),
    ],
)
def test_drain_stops_at_the_first_failure_records_it_and_raises_it(broker, error, state, attempts):
    def handle(message):
        broker.publish("t", "undone", queue="other")
        raise error

    first, second = broker.publish("t", 1), broker.publish("t", 2)
    with pytest.raises(type(error)) as raised:
        drain(broker, "default", handle)
    assert raised.value is error
    left = {each.id: (each.state, each.attempts) for each in broker.peek() + broker.dead_letters("default")}
    assert left == {first: (state, attempts), second: ("ready", 0)}
    assert not broker.events.subscribers


def test_drain_keeps_the_consumers_max_attempts(broker):
    broker.publish("t", 0)
    with pytest.raises(ZeroDivisionError):
        drain(broker, "default", lambda message: 1 / message.payload, max_attempts=1)
    assert broker.stats()["dead"] == 1


@pytest.mark.parametrize(("key", "ordered"), [("k", False), (None, True)])
def test_the_next_drain_makes_the_next_attempt_in_order(broker, key, ordered):
    seen = []

    def handle(message):
        seen.append((message.payload, message.attempt))
        assert len(seen) > 1

    broker.publish_many([Message("t", n, key=key) for n in (1, 2)])
    with pytest.raises(AssertionError):
        drain(broker, "default", handle, ordered=ordered)
    assert drain(broker, "default", handle, ordered=ordered) == 2
    assert seen == [(1, 1), (1, 2), (2, 1)]


def test_drain_raises_for_a_transaction_that_fails_after_the_handler(broker):
    table = "CREATE TEMP TABLE t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED); INSERT INTO t VALUES (1), (1)"
    broker.publish("t", 1)
    with pytest.raises(TransactionError, match="duplicate key"):
        drain(broker, "default", lambda message: message.conn.cursor().execute(table))


def test_drain_follows_messages_between_consumers_and_gives_batch_handlers_lists(broker):
    seen = []

    def bounce(messages):
        [message] = messages
        seen.append(message.queue)
        if message.payload:
            broker.publish("t", message.payload - 1, queue="ba"[message.queue == "b"], delay=message.payload % 2)

    broker.publish("t", 3, queue="b")
    assert drain(*(Consumer(broker, queue, bounce, batch_size=10) for queue in "ab")) == 4
    assert seen == list("baba")


def test_drain_chases_neither_a_schedule_nor_a_handler_that_reschedules_itself(broker):
    seen = []

    def handle(message):
        seen.append((message.type, message.payload))
        if message.type == "poll":
            broker.publish("poll", message.payload + 1, delay=60)
            broker.publish("report", message.payload, delay=3600)

    broker.publish("poll", 0)
    broker.publish("poll", 10, delay=5)
    services = Consumer(broker, "default", handle), Scheduler(broker, Schedule("s", 0.01, Message("tick", 0)))
    assert drain(*services) == 4
    assert seen == [("poll", 0), ("poll", 10), ("report", 0), ("report", 10)]
    assert [(each.payload, each.state) for each in broker.peek()] == [(1, "delayed"), (11, "delayed")]
    assert (drain(*services), drain(*services, limit=20)) == (4, 20)


def test_a_handler_that_publishes_for_ever_needs_a_limit(broker, monkeypatch):
    def again(message):
        broker.publish("t", 1)

    monkeypatch.setattr(handlers, "_ROUNDS", 3)
    monkeypatch.setattr(handlers, "_ROUND_SIZE", 2)
    again(None)
    assert drain(broker, "default", again, limit=7) == 7
    with pytest.raises(WSQueueError, match="pass limit="):
        drain(broker, "default", again)


def test_drain_does_not_pass_over_messages_that_it_cannot_handle(broker):
    def reject(message):
        raise Reject("no")

    broker.publish_many([Message("t", n, key="k") for n in (1, 2)])
    broker.pause("default")
    with pytest.raises(WSQueueError, match=r"2 messages .* paused"):
        drain(broker, "default", reject)
    broker.resume("default")
    with pytest.raises(Reject):
        drain(broker, "default", reject)
    with pytest.raises(WSQueueError, match="dead letter"):
        drain(broker, "default", reject)


def test_a_message_that_arrives_after_the_last_look_is_not_taken_for_blocked(broker, monkeypatch):
    looks = []

    def look(*arguments, process=handlers._process):
        looks.append(process(*arguments))
        if looks == [0, 0]:
            broker.publish("t", "late")
        return looks[-1]

    monkeypatch.setattr(handlers, "_process", look)
    assert [drain(broker, "default", print) for _ in range(2)] == [0, 1]


def test_a_wrong_drain_is_refused(broker):
    consumer = Consumer(broker, "default", print)
    for arguments, options in [((), {}), ((broker, "default"), {}), ((consumer,), {"batch_size": 2})]:
        with pytest.raises(TypeError, match="call it as"):
            drain(*arguments, **options)
    with consumer, pytest.raises(ValueError, match="running consumer"):
        drain(consumer)


FIELDS = ("type", "payload", "raw", "key", "priority", "schema_version", "dedupe_id", "metadata", "queue", "attempt")


def test_deliver_gives_what_a_real_broker_would(broker):
    messages = [
        Message("a.b", {"text": "é\0\ud800", "list": [1, None]}, key=7, priority=-1, metadata={"by": "me"}),
        Message("c", b"\0\xff", schema_version=3, dedupe_id="once"),
        Message.from_json("d", '{"price": 0.00100000}'),
    ]
    real, direct = [], []
    broker.publish_many(messages, queue="q")
    drain(broker, "q", real.append)
    deliver(direct.append, *messages, queue="q")
    real, direct = ([[getattr(message, name) for name in FIELDS] for message in each] for each in (real, direct))
    assert direct == real
    assert direct[0][1] is not messages[0].payload


@pytest.mark.parametrize("payload", [date(2020, 1, 1), (1, 2), {1: "x"}, float("nan")])
def test_deliver_refuses_what_could_not_be_published_before_any_call(payload):
    with pytest.raises(SerializationError):
        deliver(lambda message: pytest.fail("called"), Message("t", 1), Message("t", payload))


def test_deliver_takes_a_batch_an_attempt_a_connection_and_a_codec():
    calls = []
    codec = {"dumps": lambda value: json.dumps(value, default=str), "loads": lambda text: Decimal(json.loads(text))}
    deliver(calls.append, *[Message("t", Decimal("0.1"))] * 2, batch=True, attempt=3, conn="mine", **codec)
    [batch] = calls
    assert [(m.id, m.payload, m.attempt, m.conn) for m in batch] == [(n, Decimal("0.1"), 3, "mine") for n in (1, 2)]


def test_a_wrong_delivery_is_refused():
    with pytest.raises(TransactionError, match="pass it conn="):
        deliver(lambda message: message.conn, Message("t", 1))
    with pytest.raises(TypeError, match="expected a Message"):
        deliver(print, {"n": 1})
    with pytest.raises(TypeError, match="at least one"):
        deliver(print)
