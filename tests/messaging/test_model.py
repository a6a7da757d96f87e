"""The queue beside a model that is simple enough to be obviously right."""

import secrets
from contextlib import suppress
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.messaging.conftest import reaches
from wsqueue import Broker, Consumer, Message, Reject, Retry


@dataclass
class Modelled:
    id: int
    key: str | None
    priority: int
    state: str
    attempts: int = 0


class Queue(RuleBasedStateMachine):
    def __init__(self, dsn, schema, ordered):
        super().__init__()
        self.connect = lambda: Broker(dsn, schema=schema)
        self.broker = self.connect()
        self.queue = secrets.token_hex(8)
        self.ordered = ordered
        self.messages = []  # in the order of their places
        self.seen_ids = set()
        Consumer(self.broker, self.queue, print, ordered=ordered).start().stop()

    def teardown(self):
        self.broker.close()

    def having(self, *states):
        return [message for message in self.messages if message.state in states]

    def line(self, message):
        return None if self.ordered else message.key or message.id

    def next_up(self):
        """The first message of the free line that has the most urgent message."""
        in_line = self.having("ready", "retry", "dead")
        firsts = {self.line(message): message for message in reversed(in_line)}
        free = [message for message in in_line if firsts[self.line(message)].state == "ready"]
        return firsts[self.line(min(free, key=lambda message: message.priority))] if free else None

    @rule(
        key=st.sampled_from([None, "a", "b"]),
        priority=st.sampled_from([0, 0, -1, 1]),
        delay=st.sampled_from([None, None, None, 600]),
        dedupe_id=st.sampled_from([None, None, "x", "y"]),
        roll_back=st.sampled_from([False, False, False, True]),
    )
    def publish(self, key, priority, delay, dedupe_id, roll_back):
        with suppress(KeyError), self.broker.transaction():
            options = {"key": key, "priority": priority, "delay": delay, "dedupe_id": dedupe_id}
            message_id = self.broker.publish("t", 0, queue=self.queue, **options)
            assert (message_id is None) == (dedupe_id in self.seen_ids)
            if roll_back:
                raise KeyError
            if message_id:
                self.messages.append(Modelled(message_id, key, priority, "delayed" if delay else "ready"))
                self.seen_ids |= {dedupe_id} - {None}

    @rule(
        keys=st.lists(st.sampled_from([None, "a", "b", "c"]), min_size=1, max_size=4),
        count=st.sampled_from([3, 7, 20]),
        priorities=st.sampled_from([(0, 0), (0, 0), (-1, -1), (1, 0)]),
        dedupe_ids=st.sampled_from([{}, {}, {0: "x", 2: "z"}, {1: "y", 2: "y"}]),
    )
    def publish_many(self, keys, count, priorities, dedupe_ids):
        label = secrets.token_hex(4)
        messages = [
            Message(label, n, key=keys[n % len(keys)], priority=priorities[n > 1], dedupe_id=dedupe_ids.get(n))
            for n in range(count)
        ]
        stored = self.broker.publish_many(messages, queue=self.queue)
        ids = {m.payload: m.id for m in self.broker.peek(self.queue, 10_000) if m.type == label}
        assert stored == len(ids) and sorted(ids, key=ids.get) == sorted(ids)
        for message in messages:
            if message.dedupe_id not in self.seen_ids:
                self.messages.append(Modelled(ids.pop(message.payload), message.key, message.priority, "ready"))
                self.seen_ids |= {message.dedupe_id} - {None}
        assert not ids

    @rule(outcome=st.sampled_from(["done", "done in a transaction", "retry", "dead", "interrupt"]))
    def handle(self, outcome):
        got = []

        def handler(message):
            got.append(message)
            if outcome != "done":
                message.conn.cursor()
            if error := {"retry": Retry(600), "dead": Reject(), "interrupt": KeyboardInterrupt()}.get(outcome):
                raise error

        with suppress(KeyboardInterrupt):
            self.broker.process(self.queue, handler)
        expected = self.next_up()
        assert bool(got) == bool(expected)
        if not got:
            return
        message = expected
        assert (got[0].id, got[0].attempt) == (message.id, message.attempts + 1)
        if outcome.startswith("done"):
            self.messages.remove(message)
        elif outcome != "interrupt":
            message.state = outcome
            message.attempts += outcome == "dead"

    @precondition(lambda self: self.having("dead"))
    @rule()
    def redrive(self):
        assert self.broker.redrive(self.queue) == len(self.having("dead"))
        for message in self.having("dead"):
            message.state, message.attempts = "ready", 0

    @precondition(lambda self: self.having("retry", "delayed"))
    @rule(data=st.data())
    def come_due(self, data):
        message = data.draw(st.sampled_from(self.having("retry", "delayed")))
        assert self.broker.retry_now(self.queue, [message.id]) == 1
        self.broker.pause(self.queue)
        assert self.broker.process(self.queue, print) == 0  # lets it in
        self.broker.resume(self.queue)
        if message.state == "delayed":
            self.messages.remove(message)
            self.messages.append(message)
        message.state = "ready"

    @precondition(lambda self: self.messages)
    @rule(data=st.data())
    def discard(self, data):
        message = data.draw(st.sampled_from(self.messages))
        assert self.broker.discard(self.queue, [message.id]) == 1
        self.messages.remove(message)

    @precondition(lambda self: len(self.messages) > 4)
    @rule(data=st.data(), batch_size=st.sampled_from([None, 50]), in_transaction=st.booleans())
    def restart_and_consume(self, data, batch_size, in_transaction):
        """With ``batch_size``, the consumer takes whole blocks from the start."""
        self.broker.close()
        self.broker = self.connect()
        bad = data.draw(st.sampled_from([None, *self.messages]))
        expected, got = [], []
        while message := self.next_up():
            if message is bad:
                message.state, message.attempts = "dead", message.attempts + 1
            else:
                expected.append(message)
                self.messages.remove(message)

        def handler(given):
            call = given if batch_size else [given]
            if in_transaction and call[0].id % 3 == 0:
                call[0].conn.cursor().execute("SELECT 1")
            if bad and bad.id in [message.id for message in call]:
                raise Reject
            got.extend(call)

        with Consumer(self.broker, self.queue, handler, ordered=self.ordered, batch_size=batch_size):
            reaches(self.broker, self.queue, running=0, ready=len(self.having("ready")), dead=len(self.having("dead")))
        assert len(got) == len(expected)
        for line in set(map(self.line, expected)):
            assert [m.id for m in got if self.line(m) == line] == [m.id for m in expected if self.line(m) == line]

    @invariant()
    def the_figures_agree(self):
        stats = self.broker.stats(self.queue)
        modelled = [self.having("ready"), self.having("retry", "delayed"), self.having("dead"), []]
        assert [stats[name] for name in ("ready", "delayed", "dead", "running")] == list(map(len, modelled))
        held = {self.line(m) for m in self.having("retry", "dead") if self.ordered or m.key}
        blocked = {line.key: line.waiting for line in self.broker.blocked(self.queue)}
        assert set(blocked) == held
        if not self.ordered:
            assert blocked == {key: sum(m.key == key for m in self.having("ready")) for key in held}
        waiting = {m.id: (m.key, m.priority, m.state) for m in self.messages if m.state != "dead"}
        assert {m.id: (m.key, m.priority, m.state) for m in self.broker.peek(self.queue, 10_000)} == waiting


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("storage", ["blocks", "tiny blocks"], indirect=True)
def test_the_queue_behaves_as_its_model(dsn, schema, ordered, storage, soak):
    run_state_machine_as_test(
        lambda: Queue(dsn, schema, ordered), settings=settings(max_examples=150 if soak else 12, stateful_step_count=40)
    )
