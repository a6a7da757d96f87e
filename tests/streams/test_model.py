"""A stream and its subscribers beside a model that is simple enough to be obviously right."""

import itertools
import secrets
from dataclasses import dataclass

import psycopg2
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.messaging.conftest import payloads, reaches
from tests.streams.conftest import age, count, upkeep
from wsqueue import Consumer, Message

PATTERNS = {"all": (), "also": ("#",), "odd": ("t.1",)}
QUEUES = st.sampled_from(sorted(PATTERNS))
PUBLISHERS = st.sampled_from(["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])


@dataclass
class Published:
    number: int  # its payload, and its rank in publish order
    key: str | None
    halves: int = 0  # how often it has aged by a little over half of the retention


class Streams(RuleBasedStateMachine):
    def __init__(self, broker):
        super().__init__()
        self.broker = broker
        self.prefix = secrets.token_hex(4)
        self.stream = broker.stream(self.prefix, retain=3600)
        self.stream.declare()
        self.numbers = itertools.count()
        self.open = {}  # by isolation level, a connection and what it has published
        self.kept = []
        self.subscribers = set()
        self.waiting = {queue: {} for queue in PATTERNS}

    def teardown(self):
        for conn, _ in self.open.values():
            conn.close()
        for queue in PATTERNS:
            self.stream.unsubscribe(self.prefix + queue)
            self.broker.purge(self.prefix + queue)
        self.stream.delete()
        upkeep(self.broker)
        assert count(self.broker, "block") == 0

    def give(self, queue, messages):
        self.waiting[queue].update({m.number: m for m in messages if queue != "odd" or m.number % 2})

    def committed(self, messages):
        self.kept = sorted(self.kept + messages, key=lambda message: message.number)
        for queue in self.subscribers:
            self.give(queue, messages)

    def choose_since(self, data):
        """A value for ``since``, and the messages that it stands for."""
        times = [message.published_at for message in self.stream.read()]
        since = data.draw(st.sampled_from(["earliest", *range(len(times))]))
        if since == "earliest":
            return since, self.kept
        return times[since], [m for m, moment in zip(self.kept, times, strict=True) if moment >= times[since]]

    def handled(self, queue, got):
        for message in got:
            handled = self.waiting[queue].pop(message.payload)
            assert not any(
                m.key == handled.key is not None and m.number < handled.number for m in self.waiting[queue].values()
            )

    @rule(level=PUBLISHERS)
    def begin(self, level):
        if level not in self.open:
            self.open[level] = psycopg2.connect(self.broker.dsn), []
            self.open[level][0].cursor().execute(f"SET TRANSACTION ISOLATION LEVEL {level}; SELECT 1")

    @rule(
        level=st.none() | PUBLISHERS, size=st.sampled_from([1, 1, 3, 9, 70]), keys=st.sampled_from([[None], "a", "abc"])
    )
    def publish(self, level, size, keys):
        if level:
            self.begin(level)
        conn, uncommitted = self.open.get(level, (None, []))
        messages = [Published(n, keys[n % len(keys)]) for n in itertools.islice(self.numbers, size)]
        assert self.stream.publish_many(
            [Message(f"t.{m.number % 2}", m.number, key=m.key) for m in messages], conn=conn
        )
        uncommitted += messages
        if conn is None:
            self.committed(messages)

    @precondition(lambda self: self.open)
    @rule(data=st.data(), commit=st.sampled_from([True, True, False]))
    def end(self, data, commit):
        conn, messages = self.open.pop(data.draw(st.sampled_from(sorted(self.open))))
        if commit:
            conn.commit()
            self.committed(messages)
        conn.close()

    @rule(queue=QUEUES, data=st.data(), live=st.booleans())
    def subscribe(self, queue, data, live):
        since, earlier = (None, []) if live else self.choose_since(data)
        self.stream.subscribe(self.prefix + queue, *PATTERNS[queue], since=since)
        if queue not in self.subscribers:
            self.subscribers.add(queue)
            self.give(queue, earlier)

    @precondition(lambda self: not self.open)  # an open publish may count as before or after
    @rule(queue=QUEUES)
    def unsubscribe(self, queue):
        assert self.stream.unsubscribe(self.prefix + queue) == (queue in self.subscribers)
        self.subscribers.discard(queue)

    @precondition(lambda self: self.subscribers)
    @rule(data=st.data())
    def rewind(self, data):
        queue = data.draw(st.sampled_from(sorted(self.subscribers)))
        since, again = self.choose_since(data)
        self.stream.rewind(self.prefix + queue, since)
        self.give(queue, again)

    @rule(queue=QUEUES, limit=st.sampled_from([1, 4]))
    def handle_some(self, queue, limit):
        got = []
        assert self.broker.process(self.prefix + queue, got.append, limit=limit) == min(limit, len(self.waiting[queue]))
        self.handled(queue, got)

    @rule(queue=QUEUES)
    def handle_all(self, queue):
        got = []
        with Consumer(self.broker, self.prefix + queue, got.extend, batch_size=100):
            reaches(self.broker, self.prefix + queue, ready=0, running=0)
        self.handled(queue, got)
        assert not self.waiting[queue]

    @rule()
    def do_upkeep(self):
        upkeep(self.broker)

    @rule()
    def pass_time(self):
        age(self.broker, 1900)
        for message in self.kept:
            message.halves += 1
        self.kept = [message for message in self.kept if message.halves < 2]

    @invariant()
    def the_stream_and_the_queues_agree(self):
        assert payloads(self.stream.read()) == [message.number for message in self.kept]
        assert self.stream.stats()["messages"] == len(self.kept)
        for queue, waiting in self.waiting.items():
            assert sorted(payloads(self.broker.peek(self.prefix + queue, 10_000))) == sorted(waiting)
            assert self.broker.stats(self.prefix + queue)["ready"] == len(waiting)


@pytest.mark.parametrize("storage", ["blocks", "tiny blocks"], indirect=True)
def test_streams_behave_as_their_model(broker, storage, soak):
    examples = settings(max_examples=150 if soak else 12, stateful_step_count=40)
    run_state_machine_as_test(lambda: Streams(broker), settings=examples)
