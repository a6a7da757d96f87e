"""A subclass of ``str`` means its value wherever a name is taken."""

import enum
import json

import pytest

from tests.support import eventually
from wsqueue import Broker, CallQueue, Consumer, Ingest, Limit, Message, RateLimiter, RatePool, Router, WebSocketSource
from wsqueue.limiter.keys import digest
from wsqueue.testing import Feed, deliver


class Disguised(str):
    def __str__(self):
        return "wrong"

    def __format__(self, spec):
        return "wrong"


@pytest.fixture(params=["enum", "subclass"])
def n(request):
    return Disguised if request.param == "subclass" else lambda text: enum.Enum("Names", {"X": text}, type=str).X


def plain(*values):
    assert all(type(value) is str for value in values), values
    return list(values)


def test_in_the_queue(dsn, schema, n):
    seen, events, router = [], [], Router()
    router.on(n("A.*"))(seen.append)
    with Broker(n(dsn), schema=n(schema)) as broker:
        broker.events.subscribe(events.append, n("message.published"))
        with broker.transaction(n("serializable")):
            broker.publish(n("A.b"), 1, queue=n("q"), key=n("k"), dedupe_id=n("d"), tenant=n("t"))
        broker.publish_many([Message(n("A.c"), each, key=n("k")) for each in range(200)], queue=n("q"))
        broker.publish(n("A.d"), 1, queue=n("q"), delay=60, name=n("later"))
        assert broker.cancel(n("q"), n("later"))
        stream = broker.stream(n("s"), retain=60)
        stream.subscribe(n("q"), n("A.#"))
        stream.publish(n("A.e"), 1)
        assert [message.type for message in stream.read(n("A.*"))] == ["A.e"]
        assert len(broker.find(n("q"), key=n("k"), type=n("A.b"), state=n("ready"))) == 1
        with Consumer(broker, n("q"), router) as consumer:
            eventually(lambda: len(seen) == 202)
        assert "'q'" in repr(consumer) and plain(broker.database.schema, events[0].data["queue"]) == [schema, "q"]
    [first] = [message for message in seen if message.type == "A.b"]
    assert plain(first.queue, first.key, first.dedupe_id, first.tenant) == ["q", "k", "d", "t"]
    deliver(lambda message: plain(message.queue, message.type), Message(n("A"), 1), queue=n("q"))


@pytest.mark.parametrize("shared", [False, True])
def test_in_the_limiter(broker, n, shared):
    pools = {n("p"): RatePool(Limit(9, unit=n("u")))}
    with RateLimiter(pools, {n("q"): CallQueue(n("p"))}, broker=broker if shared else None) as limiter:
        with limiter.slot(n("q"), cost={n("u"): 2}, key=n("k")) as grant:
            grant.settle(**{n("u"): 1})
        limiter.observe(n("p"), 5, 1, unit=n("u"))
        limiter.set_limits(n("p"), Limit(8, unit=n("u")))
        assert limiter.run(lambda: 1, n("q"), cost={n("u"): 1}) == 1
        assert limiter.stats()["queues.q.granted"] == 2 and any(name.startswith("pools.p.") for name in limiter.stats())


def test_in_a_feed(broker, n):
    events = []
    with Feed([1]) as feed:
        source = WebSocketSource(n(feed.url), name=n("feed"), headers={n("X-A"): n("b")})
        source.events.subscribe(events.append, "feed.#")
        with Ingest(broker, source, n("q"), name=n("i"), position=json.loads):
            eventually(lambda: broker.checkpoint("i") == 1)
    assert events and feed.connections[0].headers["x-a"] == "b" and broker.queues() == ["q"]


def test_an_integer_enum_as_a_key_is_its_number():
    seven = enum.Enum("Tenants", {"X": 7}, type=int).X
    assert Message("t", 1, key=seven).key == "7" and digest(seven) == digest(7)
