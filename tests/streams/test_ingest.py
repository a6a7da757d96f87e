"""Storing a feed in a stream."""

import pytest

from tests.ingest.support import resuming
from tests.messaging.conftest import drain, payloads, reaches
from tests.support import eventually
from wsqueue import Broker, Ingest, Message, WebSocketSource
from wsqueue.testing import Feed


def test_a_replaying_feed_is_stored_once_for_all_subscribers(broker, stream):
    def script(ws):
        ws.send(*range(max(1, int(ws.query["after"]) - 50), 300 * ws.number + 1))
        if ws.number == 1:
            ws.cut()

    for queue in "ab":
        stream.subscribe(queue)
    with Feed(script) as feed:
        source = WebSocketSource(resuming(broker, feed.url), backoff=0.01)
        transform = lambda text: Message("t", int(text), dedupe_id=text)  # noqa: E731
        with Ingest(broker, source, stream, name="feed", position=int, transform=transform):
            eventually(lambda: broker.checkpoint("feed") == 600)
    assert payloads(stream.read()) == payloads(drain(broker, "a")) == payloads(drain(broker, "b")) == [*range(1, 601)]


def test_a_dead_letter_waits_in_the_queue_of_the_streams_name_until_it_is_redriven(broker, stream):
    known = {"1": 1, "3": 3}
    stream.subscribe("q")
    with Feed(lambda ws: ws.send(1, 2, 3)) as feed:
        source = WebSocketSource(feed.url)
        with Ingest(broker, source, stream, name="feed", transform=lambda text: Message("t", known[text])):
            reaches(broker, "trades", dead=1)
            reaches(broker, "q", ready=2, dead=0)
            known["2"] = 2
            broker.redrive("trades")
            reaches(broker, "trades", dead=0, ready=0)
    assert payloads(stream.read()) == payloads(drain(broker, "q")) == [1, 3, 2]


def test_an_unknown_or_foreign_stream_refuses_the_start(broker, dsn):
    source = WebSocketSource("ws://127.0.0.1:9")
    with pytest.raises(ValueError, match="no stream 'typo'"):
        Ingest(broker, source, broker.stream("typo"), name="feed").start()
    with pytest.raises(ValueError, match="another broker"):
        Ingest(broker, source, Broker(dsn).stream("trades"), name="feed")
