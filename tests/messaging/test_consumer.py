import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.messaging.conftest import drain, empties, fail, payloads, reaches
from tests.support import eventually, free_port
from wsqueue import (
    Backoff,
    Broker,
    Consumer,
    DatabaseUnavailable,
    Message,
    QueueFull,
    RateLimitTimeout,
    Reject,
    Retry,
    Router,
)
from wsqueue.messaging.consumer import claims
from wsqueue.messaging.consumer.prefetch import MAX_CLAIM


def test_a_delivery_has_the_messages_fields(broker, inbox):
    options = {"schema_version": 2, "metadata": {"m": 1}, "key": "k", "priority": -3, "dedupe_id": "d"}
    message_id = broker.publish("A.b", {"x": 1}, queue="q", **options)
    with Consumer(broker, "q", inbox) as consumer:
        got = inbox.get()
    assert (got.id, got.queue, got.type, got.payload, got.attempt) == (message_id, "q", "A.b", {"x": 1}, 1)
    assert {name: getattr(got, name) for name in options} == options
    assert (broker.peek(), consumer.stats()["handled"], broker.stats("q")["handled"]) == ([], 1, 1)


def test_notify_wakes_a_consumer_for_every_kind_of_publish(broker, server, schema, inbox):
    def in_a_transaction():
        with broker.transaction():
            broker.publish("t", 1)

    with Consumer(broker, "default", inbox, poll_interval=600):
        eventually(lambda: broker.database.listener.presence)
        for publish in (
            lambda: broker.publish("t", 1),
            in_a_transaction,
            lambda: server.sql(f"SELECT {schema}.publish('default', 't', '1')"),
        ):
            time.sleep(0.2)  # until the quick polls that follow any activity are over
            publish()
            assert inbox.payloads(1) == [1]


def test_an_open_transaction_does_not_silence_other_publishers(broker, dsn, schema, inbox):
    with Consumer(broker, "default", inbox, poll_interval=600), Broker(dsn, schema=schema) as other:
        time.sleep(0.2)
        with broker.transaction(), ThreadPoolExecutor(1) as elsewhere:
            broker.publish("t", "slow")
            elsewhere.submit(other.publish, "t", "quick").result()
            assert inbox.payloads(1) == ["quick"]


def test_polling_finds_what_no_notify_announced(dsn, schema, inbox):
    with Broker(dsn, schema=schema, notify=False) as broker:
        with Consumer(broker, "default", inbox, poll_interval=0.1):
            time.sleep(0.2)
            broker.publish("t", 1)
            assert inbox.payloads(1) == [1]
        with Consumer(broker, "default", inbox, poll_interval=600) as consumer:
            time.sleep(0.2)
            broker.publish("t", 2)
            consumer.poll_now()
            assert inbox.payloads(1) == [2]


def test_a_lower_priority_goes_first_and_then_the_older(broker, inbox):
    priorities = [0, 5, -1, 0, -7, 5]
    broker.publish_many(Message("t", n, priority=priority) for n, priority in enumerate(priorities))
    with Consumer(broker, "default", inbox, concurrency=1):
        assert inbox.payloads(6) == [4, 2, 0, 3, 1, 5]


def test_as_many_handlers_run_at_once_as_concurrency_allows(broker):
    together, threads = threading.Barrier(6, timeout=20), set()

    def handler(message):
        threads.add(threading.current_thread())
        together.wait()

    broker.publish_many(Message("t", n) for n in range(18))
    with Consumer(broker, "default", handler, concurrency=6, max_attempts=1):
        reaches(broker, handled=18)
    assert len(threads) == 6


def test_several_consumers_handle_each_message_once(broker):
    seen = []
    broker.publish_many(Message("t", n) for n in range(6000))
    with Consumer(broker, "default", seen.append), Consumer(broker, "default", seen.append):
        reaches(broker, handled=6000, consumers=2)
    assert sorted(payloads(seen)) == list(range(6000))


def test_failures_are_retried_after_backoff_and_end_as_a_dead_letter(broker):
    attempts, asked, events = [], [], []

    def handler(message):
        attempts.append((message.attempt, time.monotonic()))
        raise KeyError("the cause")

    broker.publish("t", {"kept": 1})
    consumer = Consumer(broker, "default", handler, max_attempts=3, backoff=lambda n: asked.append(n) or 0.1)
    consumer.events.subscribe(events.append, "message.*")
    with consumer:
        reaches(broker, dead=1)
    assert ([n for n, _ in attempts], asked) == ([1, 2, 3], [1, 2])
    assert attempts[2][1] - attempts[0][1] >= 0.2
    assert [event.name for event in events] == ["message.retry", "message.retry", "message.dead"]
    [letter] = broker.dead_letters("default")
    assert (letter.payload, letter.attempts, letter.state) == ({"kept": 1}, 3, "dead")
    assert letter.error.startswith("KeyError: 'the cause'\n") and "in handler" in letter.error


@pytest.mark.parametrize(
    "error", [Retry(0), Retry(), RateLimitTimeout("slow", 0.01), QueueFull("full"), DatabaseUnavailable("away")]
)
def test_a_postponement_counts_no_attempt(broker, error):
    attempts = []

    def handler(message):
        attempts.append(message.attempt)
        if len(attempts) < 4:
            raise error

    broker.publish("t", 1)
    with Consumer(broker, "default", handler, max_attempts=1, backoff=0):
        reaches(broker, handled=1)
    assert attempts == [1, 1, 1, 1]


@pytest.mark.parametrize("error", [Retry(), QueueFull("full"), DatabaseUnavailable("away")])
def test_failures_that_count_no_attempt_back_off_too(broker, error):
    script, asked = [error, error, Retry(0), error, KeyError(), error, error], []

    def handler(message):
        if script:
            raise script.pop(0)

    broker.publish("t", 1)
    with Consumer(broker, "default", handler, backoff=lambda n: asked.append(n) or 0):
        reaches(broker, handled=1)
    assert asked == [1, 2, 3, 1, 2, 3]


def test_retry_says_when_and_reject_gives_up_at_once(broker):
    def handler(message):
        raise Retry(600) if message.payload == "later" else Reject("not ours")

    broker.publish_many([Message("t", "later"), Message("t", "never")])
    assert broker.process("default", handler, limit=9) == 0
    assert 540 < broker.stats("default")["next_due"] <= 600
    assert "Reject: not ours" in broker.dead_letters("default")[0].error


@pytest.mark.parametrize("backoff", [lambda n: 1 / 0, lambda n: "soon", lambda n: float("nan"), Backoff(maximum=3600)])
def test_neither_a_broken_backoff_nor_attempt_5000_harms_anything(broker, server, schema, backoff):
    broker.publish("t", 1)
    server.sql(f"UPDATE {schema}.message SET attempts = 4999")
    with Consumer(broker, "default", fail, max_attempts=None, backoff=backoff):
        reaches(broker, delayed=1, running=0)
    assert broker.peek()[0].attempts == 5000
    assert 3000 < broker.stats("default")["next_due"] <= 3600


class Unprintable(Exception):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize("error", [ValueError("\0 \ud800"), ValueError("x" * 10**6), Unprintable(), SystemExit(1)])
def test_any_exception_fails_cleanly_and_is_retried(broker, error, caplog):
    def handler(message):
        if message.attempt == 1:
            raise error

    caplog.set_level("CRITICAL")
    broker.publish("t", 1)
    with Consumer(broker, "default", handler, backoff=0, concurrency=1) as consumer:
        reaches(broker, handled=1)
    assert consumer.stats()["retried"] == 1


def test_a_payload_that_python_cannot_read_fails_alone(broker, server, schema):
    broker.migrate()
    server.sql(f"SELECT {schema}.publish('default', 't', repeat('9', 5000)), {schema}.publish('default', 't', '1')")
    with Consumer(broker, "default", lambda message: message.payload, max_attempts=1):
        reaches(broker, handled=1, dead=1)


def test_a_batch_handler_gets_full_lists(broker, inbox):
    broker.publish_many(Message("t", n) for n in range(25))
    with Consumer(broker, "default", inbox, batch_size=10, concurrency=1):
        batches = [payloads(inbox.get()) for _ in range(3)]
    assert batches == [list(range(10)), list(range(10, 20)), list(range(20, 25))]


@pytest.mark.parametrize("error", [RuntimeError, Reject])
def test_a_bad_message_does_not_take_its_batch_along(broker, effects, error):
    def handler(messages):
        for message in messages:
            effects.write(message.conn, message.payload)
            if message.payload in (13, 40):
                raise error

    broker.publish_many(Message("t", n) for n in range(64))
    with Consumer(broker, "default", handler, batch_size=32, max_attempts=1):
        reaches(broker, handled=62, dead=2)
    assert sorted(effects.read()) == [n for n in range(64) if n not in (13, 40)]
    assert sorted(payloads(broker.dead_letters("default"))) == [13, 40]


def test_a_batch_that_is_halved_shows_in_the_log_the_events_and_the_counts(broker, caplog):
    def handler(messages):
        if len(messages) > 2:
            raise MemoryError("too many")

    events = []
    broker.publish_many(Message("t", n) for n in range(8))
    consumer = Consumer(broker, "default", handler, batch_size=8, concurrency=1)
    consumer.events.subscribe(events.append, "batch.split")
    with consumer:
        reaches(broker, handled=8)
    assert [event.data for event in events] == [
        {"queue": "default", "size": size, "error": "MemoryError"} for size in (8, 4, 4)
    ]
    assert consumer.stats()["batches_split"] == 3
    assert "a batch of 8 messages" in caplog.text and caplog.text.count("MemoryError: too many") == 1


def test_a_slow_message_does_not_hold_up_those_fetched_with_it(broker):
    release = threading.Event()
    broker.publish_many(Message("t", n) for n in range(3000))
    with Consumer(broker, "default", lambda message: message.payload == 1500 and release.wait(60), concurrency=2):
        reaches(broker, handled=2999, running=1)
        release.set()


def test_a_stuck_consumer_gives_back_what_it_fetched_ahead(broker):
    release, stuck = threading.Event(), threading.Event()

    def handler(message):
        if message.payload == 500:
            stuck.set()
            release.wait(60)

    broker.publish_many(Message("t", n) for n in range(3000))
    with Consumer(broker, "default", handler, concurrency=1):
        assert stuck.wait(20)
        reaches(broker, handled=500, running=1, ready=2499)
        with Consumer(broker, "default", lambda message: None):
            reaches(broker, handled=2999)
        release.set()


@pytest.mark.parametrize(("count", "size", "most"), [(8000, 1, 2 * MAX_CLAIM + 4), (60, 100_000, 10 + 4)])
def test_what_is_fetched_ahead_is_bounded_in_number_and_bytes(broker, monkeypatch, count, size, most):
    monkeypatch.setattr(claims, "MAX_BYTES", 1_000_000)
    broker.publish_many(Message("t", "x" * size) for _ in range(count))
    held = []
    consumer = Consumer(broker, "default", lambda message: held.append(consumer.stats()["held"]))
    with consumer:
        reaches(broker, handled=count)
    assert 4 < max(held) <= most


def test_stop_finishes_what_runs_and_gives_back_the_rest(broker):
    started, seen = threading.Event(), []

    def handler(message):
        if message.payload == 100:
            started.set()
            eventually(lambda: not consumer.running)
        seen.append(message.payload)

    broker.publish_many(Message("t", n) for n in range(300))
    consumer = Consumer(broker, "default", handler, concurrency=1).start()
    assert started.wait(20)
    assert consumer.stop()
    stats = broker.stats("default")
    assert (seen, stats["ready"], stats["running"], stats["consumers"]) == (list(range(101)), 199, 0, 0)
    with consumer:
        empties(broker)
    assert (seen, consumer.stats()["handled"]) == (list(range(300)), 300)


def test_a_stop_that_runs_out_of_time_says_so_and_loses_nothing(broker, caplog):
    release = threading.Event()
    broker.publish("t", 1)
    consumer = Consumer(broker, "default", lambda message: release.wait(60)).start()
    eventually(lambda: consumer.stats()["running"])
    assert consumer.stop(0.05) is False
    assert "1 messages are still being handled" in caplog.text
    release.set()
    assert consumer.wait(20)
    assert broker.stats("default")["handled"] == 1


def test_a_paused_queue_is_not_consumed(broker, inbox):
    broker.pause("default")
    broker.publish("t", 1)
    with Consumer(broker, "default", inbox, poll_interval=600):
        assert drain(broker) == []
        time.sleep(0.2)
        assert inbox.empty() and broker.stats("default")["paused"]
        broker.resume("default")
        assert inbox.payloads(1) == [1]


def test_process_works_in_the_callers_thread_up_to_its_limit(broker):
    threads = Counter()
    broker.publish_many(Message("t", n) for n in range(5))

    def handler(message):
        threads[threading.current_thread()] += 1

    assert [broker.process("default", handler, **limit) for limit in ({}, {"limit": 3}, {"limit": 3}, {})] == [
        1,
        3,
        1,
        0,
    ]
    assert threads == {threading.current_thread(): 5}


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_in_process_loses_and_counts_nothing(broker, effects, interrupt):
    def handler(message):
        effects.write(message.conn, 1)
        raise interrupt

    broker.publish("t", 1)
    with pytest.raises(interrupt):
        broker.process("default", handler)
    assert ([message.attempt for message in drain(broker)], effects.read()) == ([1], [])


def test_a_wrong_dsn_refuses_the_start():
    consumer = Consumer(Broker(f"postgresql://u:secret@127.0.0.1:{free_port()}/d"), "q", fail)
    with pytest.raises(DatabaseUnavailable, match="Check the DSN") as refusal:
        consumer.start()
    assert "secret" not in str(refusal.value) and not consumer.running


async def coroutine(message):
    pass


def generator(message):
    yield


@pytest.mark.parametrize("lazy", [coroutine, generator])
def test_a_handler_that_only_returns_its_work_has_not_handled_the_message(broker, lazy):
    router = Router()
    router.on("#")(lambda message: lazy(message))
    for handler in (router, lambda message: lazy(message)):
        broker.publish("t", 1)
        assert broker.process("default", handler) == 0
    assert ["has not run" in message.error for message in broker.peek()] == [True, True]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("queue", ""),
        ("handler", None),
        ("handler", coroutine),
        ("handler", generator),
        ("broker", "postgresql://"),
        ("concurrency", 0),
        ("batch_size", 0),
        ("backoff", -1),
        ("max_attempts", 0),
        ("max_crashes", None),
        ("handler_timeout", 0),
        ("transaction", 1),
        ("poll_interval", float("nan")),
        ("lease", "15"),
    ],
)
def test_the_constructor_names_a_bad_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Consumer(**{"broker": Broker(""), "queue": "q", "handler": fail, name: value})
