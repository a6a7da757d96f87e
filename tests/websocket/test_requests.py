"""A request gets its reply, and every other message flows on."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.feeds import PATIENCE
from tests.websocket.watching import Watched
from wsqueue import ConnectError, Processor
from wsqueue.testing import Feed


def reply_to(n):
    return lambda text: json.loads(text)["id"] == n  # raises for a notification


def echo(connection):
    while True:
        asked = connection.recv(None)
        connection.send("before", asked, "after")


@pytest.mark.parametrize("send_interval", [0, 0.001])
def test_replies_in_any_order_and_behind_notifications_reach_their_callers(send_interval):
    def server(connection):
        for round in range(10):
            asked = [connection.recv() for _ in range(8)]
            random.Random(round).shuffle(asked)
            for index, text in enumerate(asked):
                connection.send([round * 8 + index], text)

    with Feed(server) as feed, Watched(feed.url, send_interval=send_interval) as source, ThreadPoolExecutor(8) as pool:
        source.event("success")
        replies = pool.map(lambda n: source.request({"id": n}, reply_to(n), PATIENCE), range(80))
        assert [json.loads(reply)["id"] for reply in replies] == list(range(80))
        assert source.take(80, PATIENCE) == [f"[{n}]" for n in range(80)]


def test_the_reader_itself_gets_a_reply_from_behind_a_full_buffer(monkeypatch):
    monkeypatch.setattr("wsqueue.websocket.lag.MAX_LAG", 3600)

    def server(connection):
        connection.send(*range(100))
        asked = connection.recv()
        connection.send(*range(100, 2000), asked, 2000)

    with Feed(server) as feed, Watched(feed.url, buffer_size=5) as source:
        assert source.get(PATIENCE) == "0"
        assert source.request({"id": 1}, reply_to(1), PATIENCE) == '{"id":1}'
        assert source.take(2000, PATIENCE) == [str(n) for n in range(1, 2001)]


def test_requests_inside_callbacks_keep_the_other_messages_in_order():
    def on_connect(ws):
        ws.state["reply"] = ws.request("login", "login".__eq__)

    def on_frame(text, ws):
        return [text, ws.state.pop("reply"), ws.request("more", "more".__eq__)] if "reply" in ws.state else [text]

    with Feed(echo) as feed, Watched(feed.url, on_connect=on_connect, on_frame=on_frame, send_interval=0.01) as source:
        assert source.take(6, PATIENCE) == ["before", "login", "more", "after", "before", "after"]


def test_a_timeout_names_what_match_raised_and_the_late_reply_is_an_item():
    with Feed() as feed, Watched(feed.url) as source, ThreadPoolExecutor(1) as pool:
        source.event("success")
        asking = pool.submit(source.request, {"id": 1}, reply_to(1), 1)
        asked = feed.connections[0].recv()
        feed.connections[0].send({})
        assert isinstance(asking.exception(), TimeoutError) and isinstance(asking.exception().__cause__, KeyError)
        feed.connections[0].send(asked)
        assert source.take(2, PATIENCE) == ["{}", asked]


def test_a_request_that_got_no_turn_is_never_sent():
    with Feed() as feed, Watched(feed.url, send_interval=1) as source:
        source.event("success")
        source.send("first")
        with pytest.raises(TimeoutError, match="no turn"):
            source.request("withdrawn", bool, 0.01)
        source.send("second")
        assert [feed.connections[0].recv() for _ in range(2)] == ["first", "second"]


@pytest.mark.parametrize("ending", ["cut", "close", "reconnect", "stop"])
def test_a_request_ends_with_its_connection(ending):
    with Feed() as feed, Watched(feed.url, backoff=3600) as source, ThreadPoolExecutor(1) as pool:
        source.event("success")
        asking = pool.submit(source.request, "hello", bool, None)
        feed.connections[0].recv()
        getattr(feed.connections[0] if ending in ("cut", "close") else source, ending)()
        assert isinstance(asking.exception(PATIENCE), ConnectError)
        with pytest.raises(ConnectError):
            source.request("hello", bool)


def test_a_connection_that_ends_during_a_request_in_on_connect_is_tried_again():
    def server(connection):
        echo(connection) if connection.number > 1 else connection.cut()

    with Feed(server) as feed, Watched(feed.url, on_connect=lambda ws: ws.request("a", "a".__eq__, None)) as source:
        assert source.take(2, PATIENCE) == ["before", "after"]


def test_a_handler_gets_its_reply_during_a_stop():
    replies = []

    def handle(item):
        if item == "work":
            processor.stop(PATIENCE)
            replies.append(source.request("done", "done".__eq__))

    with Feed(lambda connection: (connection.send("work"), echo(connection))) as feed:
        source = Watched(feed.url)
        processor = Processor(source, handle)
        assert processor.start().wait(PATIENCE) and replies == ["done"]
