"""The queue beside a model that is simple enough to be obviously right."""

import secrets
from contextlib import suppress
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.support import eventually
from wsqueue import Broker, Consumer, Reject, Retry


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
    @rule()
    def restart_and_consume(self):
        self.broker.close()
        self.broker = self.connect()
        expected, got = [], []
        while message := self.next_up():
            expected.append(message)
            self.messages.remove(message)
        with Consumer(self.broker, self.queue, got.append, ordered=self.ordered):
            eventually(lambda: len(got) >= len(expected))
        assert len(got) == len(expected)
        for line in set(map(self.line, expected)):
            assert [m.id for m in got if self.line(m) == line] == [m.id for m in expected if self.line(m) == line]

    @invariant()
    def the_figures_agree(self):
        stats = self.broker.stats(self.queue)
        modelled = [self.having("ready"), self.having("retry", "delayed"), self.having("dead"), []]
        assert [stats[name] for name in ("ready", "delayed", "dead", "running")] == list(map(len, modelled))
        held = {self.line(m) for m in self.having("retry", "dead") if self.ordered or m.key}
        assert {line.key for line in self.broker.blocked(self.queue)} == held


@pytest.mark.parametrize("ordered", [False, True])
def test_the_queue_behaves_as_its_model(dsn, schema, ordered, soak):
    run_state_machine_as_test(
        lambda: Queue(dsn, schema, ordered), settings=settings(max_examples=150 if soak else 12, stateful_step_count=40)
    )
