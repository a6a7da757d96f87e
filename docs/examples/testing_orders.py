import json

import pytest

from wsqueue import CallQueue, Limit, Message, RateLimiter, RateLimitTimeout, RatePool, Reject, Router, WebSocketSource
from wsqueue.testing import FakeClock, Feed, deliver, drain


def shop(broker, outbox):
    """The program under test."""
    router = Router()

    @router.on("Order.Placed")
    def confirm(message):
        if not message.payload["items"]:
            raise Reject("an empty order")
        outbox.append("thank you")
        broker.publish("Order.Aged", message.payload, delay=7 * 86_400)

    @router.on("Order.Aged")
    def ask_for_review(message):
        outbox.append("how was it?")

    return router


def test_a_review_is_asked_for_later(wsqueue_broker):
    outbox = []
    wsqueue_broker.publish("Order.Placed", {"items": ["tea"]})
    assert drain(wsqueue_broker, "default", shop(wsqueue_broker, outbox)) == 2
    assert outbox == ["thank you", "how was it?"]


def test_an_empty_order_is_rejected():
    with pytest.raises(Reject):
        deliver(shop(None, []), Message("Order.Placed", {"items": []}))


def test_the_source_subscribes_again_after_a_cut():
    def script(connection):
        assert json.loads(connection.recv()) == {"subscribe": "orders"}
        connection.send(f"hello {connection.number}")

    with (
        Feed(script) as feed,
        WebSocketSource(feed.url, on_connect=lambda ws: ws.send({"subscribe": "orders"}), backoff=0) as source,
    ):
        assert source.get(timeout=10) == "hello 1"
        feed.cut()
        assert source.get(timeout=10) == "hello 2"


def test_the_quota_comes_back_after_an_hour():
    clock = FakeClock()
    limiter = RateLimiter({"mail": RatePool(Limit(1, per=3600))}, {"send": CallQueue("mail", timeout=0)}, clock=clock)
    assert limiter.run(lambda: "sent", "send") == "sent"
    with pytest.raises(RateLimitTimeout):
        limiter.run(lambda: "sent", "send")
    clock.advance(3601)
    assert limiter.run(lambda: "sent", "send") == "sent"
