"""A type checker accepts a correct program, and finds the usual mistakes."""

import inspect
import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT
from wsqueue import Broker, Consumer, Message, Schedule, Stream
from wsqueue.integrations.framework import FrameworkIntegration
from wsqueue.messaging.consumer.settings import ConsumerOptions
from wsqueue.messaging.settings import BrokerOptions

CORRECT = """
from datetime import timedelta

from wsqueue import *
from wsqueue.integrations.flask import WSQueue
from wsqueue.testing import deliver, drain

def one(message: Delivery) -> None: ...
def many(messages: list[Delivery]) -> int: return 0
def parsed(message: Delivery) -> list[int]: return message.parse(list[int])
def number(n: int) -> None: ...

minute = timedelta(minutes=1)
broker, queues, router = Broker.local("folder", pool_size=2, dedupe_window=minute), WSQueue(), Router()
broker.publish("t", {}, queue="mail", key=7, priority=-1, delay=minute, dedupe_id="x", metadata={"a": 1})
queues.publish("t", {}, queue="mail", key=7)
consumer = Consumer(broker, "q", one, lease=minute, handler_timeout=minute, poll_interval=1, backoff=minute)
Consumer(broker, "q", many, batch_size=10, backoff=lambda attempt: attempt * minute)
Consumer(broker, "q", lambda message: message.payload, backoff=Backoff(minute, maximum=minute))
Consumer(broker, "q", router), Consumer(broker, "q", router, batch_size=10), Consumer(broker, "q", print)
router.on("a")(one), router.on("b")(many), Retry(minute), consumer.stop(minute), consumer.wait(minute)
queues.handler("q", concurrency=2, stream=queues.stream("s", retain=minute), types=["a"], atomic=False)(one)
Scheduler(broker, queues.schedule("s", minute, Message("t", 1), queue=queues.stream("s")))
queues.handler("q")(router).on("c")
size: int = queues.handler("q", batch_size=10)(many)([])
drain(consumer), drain(broker, "q", one, limit=1, ordered=True), drain(broker, "q", many, batch_size=2)
deliver(many, Message.from_json("t", "1", key="k"), batch=True)
source = WebSocketSource("ws://localhost", ping_interval=minute, connect_timeout=minute, backoff=minute)
source.send("text", minute)
source.get(minute), Processor(source, print, batch_timeout=minute).stop(minute)
"""

MISTAKES = """
broker.publish("t", {}, queu="mail")
broker.publish("t", {}, priority="high")
broker.publish("t", {}, delay="soon")
broker.publish_many([{"type": "t"}])
queues.publish("t", {}, queu="mail")
queues.publish("t", {}, priority="high")
queues.publish_many([], queu="mail")
Message.from_json("t", "1", kee="k")
Broker.local("folder", poolsize=2)
Consumer(broker, "q", number)
Consumer(broker, "q", many)
Consumer(broker, "q", one, batch_size=10)
Consumer(broker, "q", one, concurency=2)
Consumer(broker, "q", lambda message: message.paylod)
broker.peek()[0].parse(Event).nam
broker.process("q", number)
router.on("a")(number)
queues.handler("q")(number)
queues.handler("q")(many)
queues.handler("q", batch_size=10)(one)
queues.handler("q", concurency=2)
queues.handler("q", atomic="no")
queues.stream("s").publish("t", {}, kee=1)
queues.handler("q", max_attempts="3")
drain(broker, "q", number)
drain(broker, "q", one, orderd=True)
deliver(number, Message("t", 1))
""".strip().splitlines()


def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    program = CORRECT.splitlines() + MISTAKES
    (tmp_path / "program.py").write_text("\n".join(program))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", tmp_path / "program.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    numbers = sorted({int(number) for number in re.findall(r"program\.py:(\d+): error", report.stdout)})
    assert [program[number - 1] for number in numbers] == MISTAKES, report.stdout + report.stderr


def options(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("original", "repeated"),
    [
        (Message, Message.from_json),
        (Message, Broker.publish),
        (Message, Stream.publish),
        (Broker.publish, FrameworkIntegration.publish),
        (Broker.stream, FrameworkIntegration.stream),
        (Schedule, FrameworkIntegration.schedule),
        (Broker.publish_many, FrameworkIntegration.publish_many),
    ],
)
def test_a_function_that_passes_options_on_has_them_all_with_their_defaults(original, repeated):
    assert options(original).items() <= options(repeated).items()


def test_the_types_of_the_options_list_them_all():
    assert BrokerOptions.__annotations__.keys() == options(Broker).keys()
    assert {*ConsumerOptions.__annotations__, "batch_size"} == options(Consumer).keys()
