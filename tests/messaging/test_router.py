from dataclasses import dataclass

import pytest

from tests.messaging.conftest import fail, payloads, reaches
from wsqueue import Consumer, Message, Router
from wsqueue.testing import deliver


def test_every_matching_handler_runs_once_in_order_of_registration(broker):
    router, calls = Router(), []
    for name, patterns in {"star": ["Orders.*"], "all": ["#"], "both": ["*.Placed", "Orders.#"]}.items():
        router.on(*patterns)(lambda message, name=name: calls.append(f"{message.type} {name}"))
    broker.publish_many(Message(type, 1) for type in ["Orders.Placed", "Orders", "Users.a.b"])
    assert broker.process("default", router, limit=9) == 3
    assert calls == [
        *("Orders.Placed star", "Orders.Placed all", "Orders.Placed both"),
        *("Orders all", "Orders both", "Users.a.b all"),
    ]


def test_the_handlers_of_a_message_share_one_transaction(broker, effects):
    router = Router()
    router.on("#")(lambda message: effects.write(message.conn, message.payload))
    router.on("bad")(fail)
    broker.publish_many([Message("bad", 1), Message("good", 2)])
    assert broker.process("default", router, limit=2) == 1
    assert effects.read() == [2]


def test_a_consumer_that_does_not_know_a_type_leaves_it_for_one_that_does(broker, inbox):
    router = Router()
    message_id = broker.publish("New.Thing", 1)
    assert broker.process("default", router) == 0
    assert "no handler matches the type 'New.Thing'" in broker.peek()[0].error
    router.on("New.*")(inbox)
    broker.retry_now("default", [message_id])
    assert broker.process("default", router) == 1


def test_unmatched_messages_may_be_dropped(broker):
    broker.publish("t", 1)
    assert broker.process("default", Router(unmatched="drop")) == 1


def test_a_batch_is_routed_in_stretches_that_keep_its_order(broker):
    router, calls = Router(), []
    router.on("a")(lambda messages: calls.append(("a", payloads(messages))))
    router.on("b")(lambda messages: calls.append(("b", payloads(messages))))
    broker.publish_many(Message(type, n, key="k") for n, type in enumerate("aaba"))
    with Consumer(broker, "default", router, batch_size=10):
        reaches(broker, handled=4)
    assert calls == [("a", [0, 1]), ("b", [2]), ("a", [3])]


@pytest.mark.parametrize(
    "misuse", [lambda: Router("ignore"), lambda: Router().on(), lambda: Router().on("a*"), lambda: Router().on(fail)]
)
def test_misuse_is_refused_at_once(misuse):
    with pytest.raises((TypeError, ValueError), match=r"unmatched|pattern"):
        misuse()


def test_any_callable_can_be_a_handler():
    @dataclass
    class Recorder:  # equal to its twin, and unhashable
        seen: list

        def __call__(self, message):
            self.seen.append(message.payload)

        def method(self, message):
            self.seen.append("method")

    seen = []
    router, one, twin = Router(), Recorder(seen), Recorder(seen)
    for handler in (one, twin, one, one.method, one.method):
        router.on("#")(handler)
    deliver(router, Message("t", 1))
    assert seen == [1, 1, "method"]
