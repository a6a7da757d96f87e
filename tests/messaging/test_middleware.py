"""Middleware, and the context of a delivery."""

from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import SimpleNamespace

import psycopg2
import pytest

from tests.messaging.conftest import drain, empties, fail
from wsqueue import Broker, Consumer, Message, Middleware, Reject
from wsqueue.messaging.middleware import MiddlewareChain
from wsqueue.testing import deliver


@pytest.fixture
def using(dsn, schema):
    made = []

    def using(*middleware):
        made.append(Broker(dsn, schema=schema, middleware=middleware))
        return made[-1]

    yield using
    for broker in made:
        broker.close()


def handling(function):
    return SimpleNamespace(handling=contextmanager(function))


class Stamp(Middleware):
    def __init__(self, name, log):
        self.name, self.log = name, log

    def publishing(self, message):
        message.metadata["stamps"] = [*message.metadata.get("stamps", []), f"{self.name} to {message.queue}"]

    @contextmanager
    def handling(self, messages):
        self.log.append(f"{self.name} {[message.payload for message in messages]}")
        try:
            yield
        except Exception as error:
            self.log.append(f"{self.name} {error}")
            raise


def test_publishing_adds_metadata_in_order_and_leaves_the_callers_message_alone(using, storage):
    broker, shared = using(Stamp("a", []), Stamp("b", [])), {"own": 1}
    message = Message.from_json("t", "1.00", metadata=shared, key="k", priority=2)
    broker.publish("t", 1, queue="q", metadata=shared, key="k", priority=2)
    broker.publish_many([message] * 3, queue="q")
    got = drain(broker, "q")
    assert [each.raw for each in got] == ["1", "1.00", "1.00", "1.00"]
    assert all((m.metadata, m.key, m.priority) == ({"own": 1, "stamps": ["a to q", "b to q"]}, "k", 2) for m in got)
    assert shared == message.metadata == {"own": 1}


def test_publishing_also_sees_a_streams_messages_and_those_that_are_published_again(using):
    broker = using(Stamp("a", []))
    stream, options = broker.stream("s", retain=60), {"key": "k", "tenant": "x", "dedupe_id": "d", "schema_version": 2}
    stream.publish_many([Message.from_json("t", "1.00", **options), Message("t", b"\0")])
    broker.publish_many(stream.read(), queue="q")
    text, data = drain(broker, "q")
    assert (text.raw, data.raw, {name: getattr(text, name) for name in options}) == ("1.00", b"\0", options)
    assert text.metadata == data.metadata == {"stamps": ["a to s", "a to q"]}


def test_an_error_in_publishing_stores_nothing(using):
    broker = using(SimpleNamespace(publishing=lambda message: 1 / message.payload))
    with pytest.raises(ZeroDivisionError):
        broker.publish_many(Message("t", n) for n in reversed(range(5000)))
    with pytest.raises(TypeError, match="expected a Message"):
        broker.publish_many([{}])
    assert broker.peek() == []


def test_handling_nests_and_sees_the_exception_of_each_call(using):
    log = []
    broker = using(Stamp("a", log), Stamp("b", log))
    broker.publish("t", 0)
    assert broker.process("default", fail) == 0
    assert log == ["a [0]", "b [0]", "b boom", "a boom"]
    log.clear()
    broker.publish_many([Message("t", 1), Message("t", 2)], queue="q")
    with Consumer(broker, "q", lambda messages: log.append("handler"), batch_size=2):
        empties(broker, "q")
    assert log == ["a [1, 2]", "b [1, 2]", "handler"]


def test_a_suppressed_exception_still_fails_the_delivery_and_reaches_outer_middleware(using, effects):
    log = []
    broker = using(Stamp("outer", log), SimpleNamespace(handling=lambda messages: suppress(Exception)))
    broker.publish("t", 0)
    assert broker.process("default", lambda message: (effects.write(message.conn, 1), fail(message))) == 0
    assert (effects.read(), broker.peek()[0].attempts, log[-1]) == ([], 1, "outer boom")


def test_middleware_is_inside_the_transaction_and_its_error_is_the_handlers(using, effects):
    @handling
    def audit(messages):
        [message] = messages
        effects.write(message.conn, 10)
        yield
        effects.write(message.conn, 20)
        if message.payload == 2:
            raise Reject("too large")

    broker = using(audit)
    broker.publish_many([Message("t", 1), Message("t", 2)])
    assert broker.process("default", lambda message: effects.write(message.conn, message.payload), limit=2) == 1
    assert (effects.read(), len(broker.dead_letters("default"))) == ([10, 1, 20], 1)


@pytest.mark.parametrize("with_middleware", [False, True])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_no_context_variable_reaches_the_next_delivery(using, with_middleware, batch_size):
    tenant, seen = ContextVar("tenant", default="nobody"), []

    def handle(given):
        seen.append(tenant.get())
        tenant.set("by the handler")
        if len(seen) == 3:
            raise Reject("no")

    @handling
    def middleware(messages):
        yield
        tenant.set("by the middleware")

    broker = using(*[middleware] * with_middleware)
    broker.publish_many([Message("t", n) for n in range(20)])
    consumer = Consumer(broker, "default", handle, concurrency=1, batch_size=batch_size)
    consumer.events.subscribe(lambda event: tenant.set("by a subscriber"))
    with consumer:
        empties(broker)
    deliver(handle, Message("t", 1), Message("t", 2))
    assert (seen, tenant.get()) == (["nobody"] * 22, "nobody")


def test_a_transactions_context_variables_reach_its_handler_and_no_further(broker, dsn):
    depth, seen = ContextVar("depth", default=0), []
    connection = psycopg2.connect(dsn)

    @contextmanager
    def begin():
        depth.set(depth.get() + 1)
        with connection:
            yield connection
        depth.set(depth.get() + 1)

    depth.set(10)
    broker.publish_many([Message("t", 1), Message("t", 2)])
    assert broker.process("default", lambda message: seen.append(depth.get()), limit=2, transaction=begin) == 2
    connection.close()
    assert (seen, depth.get()) == ([11, 11], 10)


def test_without_hooks_nothing_is_wrapped():
    class OnlyPublishing(Middleware):
        def publishing(self, message):
            pass

    messages = [Message("t", 1)]
    assert MiddlewareChain([OnlyPublishing()]).around(print) is print
    assert MiddlewareChain([handling(print)]).outgoing(messages, "q") is messages


def test_wrong_middleware_is_refused():
    async def asynchronous(message):
        pass

    for middleware, text in [
        (Stamp("a", []), "must be a list"),
        ([Stamp], r"instances such as Stamp\(\)"),
        ([Middleware()], "neither publishing nor handling"),
        ([print], "neither publishing nor handling"),
        ([SimpleNamespace(publishing=asynchronous)], "async def"),
    ]:
        with pytest.raises(TypeError, match=text):
            Broker("", middleware=middleware)
    with pytest.raises(TypeError, match="use @contextmanager"):
        deliver(print, Message("t", 1), middleware=[SimpleNamespace(handling=lambda messages: (yield))])
    with pytest.raises(TypeError, match="has not run"):
        deliver(lambda message: asynchronous(message), Message("t", 1), middleware=[Stamp("a", [])])
