import random
import threading
from collections import defaultdict
from contextlib import ExitStack, closing
from datetime import datetime, timedelta, timezone

import psycopg2
import pytest

from tests.messaging.conftest import drain, empties, fail, payloads, reaches
from tests.support import eventually
from wsqueue import Consumer, Message, OrderConflict, Reject, Retry


class Referee:
    """A handler that notes each line's order, and whether two handlers ever had one line at once."""

    def __init__(self, line=lambda message: message.key, failures=0.0):
        self.lines = defaultdict(list)
        self.overlaps = 0
        self._line, self._failures = line, failures
        self._locks = defaultdict(threading.Lock)

    def __call__(self, given):
        messages = given if isinstance(given, list) else [given]
        with ExitStack() as stack:
            for line in set(map(self._line, messages)):
                if self._locks[line].acquire(blocking=False):
                    stack.callback(self._locks[line].release)
                else:
                    self.overlaps += 1
            if any(random.Random(f"{m.payload} {m.attempt}").random() < self._failures for m in messages):
                raise RuntimeError
            threading.Event().wait(0.0001)
            for message in messages:
                self.lines[self._line(message)].append(message.payload)


@pytest.mark.parametrize("batch_size", [None, 7])
@pytest.mark.parametrize("priorities", [[0], [-1, 0, 3]])
@pytest.mark.parametrize("ordered", [False, True])
def test_lines_keep_their_order_over_consumers_retries_and_priorities(broker, caplog, ordered, priorities, batch_size):
    caplog.set_level("CRITICAL")
    chance = random.Random(1)
    messages = [Message("t", n, key=chance.randrange(9), priority=chance.choice(priorities)) for n in range(900)]
    line = (lambda message: None) if ordered else (lambda message: message.key)
    referee = Referee(line, failures=0.03)
    options = {"ordered": ordered, "batch_size": batch_size, "backoff": 0.002}
    broker.publish_many(messages[:450])
    with Consumer(broker, "default", referee, **options), Consumer(broker, "default", referee, **options):
        for start in range(450, 900, 15):
            broker.publish_many(messages[start : start + 15])
        reaches(broker, handled=900)
    assert referee.overlaps == 0
    assert referee.lines == {
        name: [m.payload for m in messages if line(m) == name] for name in set(map(line, messages))
    }


def test_an_urgent_message_pulls_its_line_forward_but_does_not_pass_it(broker):
    broker.publish_many([Message("t", "other"), Message("t", "first", key="k", priority=5)])
    broker.publish("t", "urgent", key="k", priority=-5)
    assert payloads(drain(broker)) == ["first", "urgent", "other"]


def test_a_delayed_message_joins_the_end_of_its_line(broker):
    delayed = broker.publish("t", "delayed", key="k", delay=600)
    broker.publish_many([Message("t", 1, key="k"), Message("t", 2, key="k")])
    assert broker.process("default", lambda message: None) == 1
    broker.retry_now("default", [delayed])
    assert [(message.id == delayed, message.payload) for message in drain(broker)] == [(False, 2), (True, "delayed")]


def test_a_delayed_message_joins_its_line_when_due_also_while_every_worker_is_busy(broker, inbox):
    release = threading.Event()
    broker.publish("t", "busy")
    with Consumer(broker, "default", lambda message: (inbox(message), release.wait(60)), concurrency=1):
        assert inbox.payloads(1) == ["busy"]
        broker.publish("t", "delayed", key="k", delay=0.1)
        eventually(lambda: broker.peek()[-1].state == "ready")
        broker.publish("t", "later", key="k")
        release.set()
        assert inbox.payloads(2) == ["delayed", "later"]


def test_messages_keep_their_order_when_their_time_comes_while_they_are_published(broker, inbox):
    due = datetime.now(timezone.utc) + timedelta(seconds=0.5)

    def messages():
        for n in range(8000):
            if n == 6000:
                eventually(lambda: datetime.now(timezone.utc) > due)
            yield Message("t", n, key="k")

    broker.migrate()
    broker.publish_many(messages(), delay=due)
    with Consumer(broker, "default", inbox):
        assert inbox.payloads(8000) == list(range(8000))


def reject(message):
    raise Reject("no")


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(("cure", "rest"), [("redrive", [0, 1, 2]), ("discard", [1, 2])])
def test_a_dead_letter_holds_its_line_and_its_place(broker, inbox, ordered, cure, rest):
    broker.publish_many(Message("t", n, key=None if ordered else "k") for n in range(3))
    with Consumer(broker, "default", reject, ordered=ordered):
        reaches(broker, dead=1, running=0)
    assert drain(broker) == []
    [line] = broker.blocked("default")
    assert (line.key, line.message.payload, line.reason, line.waiting) == (None if ordered else "k", 0, "dead", 2)
    with Consumer(broker, "default", inbox, ordered=ordered, poll_interval=600):
        assert getattr(broker, cure)("default", [line.message.id]) == 1
        assert inbox.payloads(len(rest)) == rest
    assert broker.blocked("default") == []


@pytest.mark.parametrize("ordered", [False, True])
def test_skip_dead_moves_on_also_where_another_consumer_had_stopped(broker, inbox, ordered):
    broker.publish_many(Message("t", n, key="k") for n in range(5))
    broker.process("default", reject, limit=5)
    with Consumer(
        broker, "default", lambda m: reject(m) if m.payload == 2 else inbox(m), ordered=ordered, skip_dead=True
    ):
        assert inbox.payloads(3) == [1, 3, 4]
        assert broker.blocked("default") == []
    assert payloads(broker.dead_letters("default")) == [0, 2]


def test_a_failing_key_holds_only_itself_even_with_100000_behind_it(broker):
    broker.publish_many(Message("t", n, key="bad") for n in range(100_000))
    broker.publish_many(Message("t", n, key=n % 10) for n in range(100))
    with Consumer(broker, "default", lambda message: message.key == "bad" and fail(message), backoff=600):
        reaches(broker, handled=100, timeout=60)
    [line] = broker.blocked("default")
    assert (line.key, line.reason, line.waiting) == ("bad", "retry", 99_999)

    seen = []
    broker.retry_now("default", [line.message.id])
    with Consumer(broker, "default", lambda message: seen.append(message.payload)):
        empties(broker, timeout=60)
    assert seen == list(range(100_000))


def test_a_slow_key_with_a_long_line_does_not_hide_the_others(broker):
    release = threading.Event()
    broker.publish_many(Message("t", n, key="slow") for n in range(12_000))
    broker.publish("t", "other")
    seen = []

    def handler(message):
        if message.key:
            release.wait(60)
            seen.append(message.payload)

    with Consumer(broker, "default", handler):
        reaches(broker, handled=1)
        release.set()
        empties(broker)
    assert seen == list(range(12_000))


@pytest.mark.parametrize("ordered", [False, True])
def test_a_lower_id_that_commits_late_waits_for_the_running_one(broker, dsn, inbox, ordered):
    release = threading.Event()

    def handler(message):
        inbox(message)
        release.wait(60)

    with closing(psycopg2.connect(dsn)) as slow, ExitStack() as consumers:
        broker.publish("t", "late", key="k", conn=slow)
        broker.publish("t", "early", key="k")
        for _ in range(2):
            consumers.enter_context(Consumer(broker, "default", handler, ordered=ordered))
        assert inbox.payloads(1) == ["early"]
        slow.commit()
        assert drain(broker) == [] and inbox.empty()
        release.set()
        assert inbox.payloads(1) == ["late"]


@pytest.mark.parametrize("ordered", [False, True])
def test_the_floor_passes_an_open_publisher_and_comes_back_for_its_message(broker, server, schema, dsn, ordered):
    seen = []

    def work_off_until_the_floor_passes(place):
        while server.sql(f"SELECT floor FROM {schema}.queue")[0][0] <= place:
            assert len(seen) < 200_000
            broker.publish_many(Message("t", "filler", key="k") for _ in range(2000))
            empties(broker)

    with closing(psycopg2.connect(dsn)) as slow, Consumer(broker, "default", seen.append, ordered=ordered):
        late = broker.publish("t", "late", key="k", conn=slow)
        work_off_until_the_floor_passes(late)
        before = len(seen)
        slow.commit()
        work_off_until_the_floor_passes(broker.publish("t", "next", key="k"))
        empties(broker)
    assert payloads(seen[before : before + 2]) == ["late", "next"]


def test_what_comes_back_from_under_the_floor_is_delivered(broker, storage):
    release, attempts = threading.Event(), []

    def handler(message):
        if message.type == "odd":
            attempts.append(message.attempt)
            release.wait(60)
            fail(message)

    odd = broker.publish("odd", 0)
    broker.publish_many(Message("t", n) for n in range(3000))
    with Consumer(broker, "default", handler, backoff=0, max_attempts=2):
        reaches(broker, handled=3000)
        release.set()
        reaches(broker, dead=1)
        broker.publish_many(Message("t", n) for n in range(3000))
        reaches(broker, handled=6000)
    broker.redrive("default")
    assert (attempts, [message.id for message in drain(broker)]) == ([1, 2], [odd])


@pytest.mark.parametrize("ordered", [False, True])
def test_a_consumer_that_disagrees_about_order_refuses_to_start(broker, inbox, ordered):
    other = Consumer(broker, "default", inbox, ordered=not ordered)
    with Consumer(broker, "default", inbox, ordered=ordered), pytest.raises(OrderConflict, match=f"ordered={ordered}"):
        other.start()
    with other:
        broker.publish("t", 1)
        assert inbox.payloads(1) == [1]


@pytest.mark.parametrize("held_by", [Retry(600), Reject()], ids=["a retry", "a dead letter"])
def test_an_urgent_message_pulls_its_line_forward_also_after_that_was_parked(broker, held_by):
    def fail_once(message):
        raise held_by

    first = broker.publish("t", "first", key="k", priority=5)
    broker.publish_many(Message("t", name, key="k", priority=n) for name, n in (("second", 7), ("urgent", -9)))
    broker.process("default", fail_once, limit=9)
    broker.publish_many(Message("t", n) for n in range(3))
    assert broker.retry_now("default", [first]) + broker.redrive("default") == 1
    assert payloads(drain(broker)) == ["first", "second", "urgent", 0, 1, 2]
