"""on_connect, on_frame, heartbeats and sending."""

import itertools
import json
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.feeds import PATIENCE, TEXT, Scripted, feed, frame, sending, stay
from tests.websocket.watching import Watched
from wsqueue import ConnectError, Fatal, Retry, Throttled, WSQueueError


def echo(connection):
    for message in connection:
        connection.send(message)


def burst(*messages, closes=None):
    """A script whose messages come in one packet with the upgrade."""

    def script(peer):
        peer.upgrade(then=b"".join(map(frame, messages)))
        code = peer.stay()
        if closes:
            closes.put(code)

    return script


def test_on_connect_logs_in_before_the_connection_counts_as_up():
    def log_in(ws):
        ws.state["greeting"] = ws.recv()
        ws.state["early"] = source.connected, source.kinds()

    with Scripted(burst("welcome", "one")) as server:
        source = Watched(server.url, on_connect=log_in, on_frame=lambda text, ws: [(text, ws.state)])
        with source:
            assert source.get(PATIENCE) == ("one", {"greeting": "welcome", "early": (False, [])})


def test_a_login_that_gets_no_answer_fails_the_attempt():
    with feed(stay) as url, Watched(url, on_connect=lambda ws: ws.recv(0.02)) as source:
        assert source.event("failure")["reason"] == "on_connect raised TimeoutError"
    assert "success" not in source.kinds()


def test_a_close_during_the_login_is_reported_with_its_code():
    with feed(lambda c: c.close(4004, "bad token")) as url, Watched(url, on_connect=lambda ws: ws.recv()) as source:
        assert source.event("failure")["code"] == 4004


def test_recv_is_refused_outside_on_connect():
    with Scripted(burst("a", "b")) as server, Watched(server.url, on_frame=lambda _, ws: [ws]) as source:
        with pytest.raises(WSQueueError, match="only inside on_connect"):
            source.get(PATIENCE).recv()
        assert source.get(PATIENCE).number == 1


@pytest.mark.parametrize("wrap", [list, iter])
def test_on_frame_makes_no_item_one_or_many(wrap):
    def unpack(text, ws):
        items = json.loads(text)
        return None if items is None else wrap(items)

    with feed(sending("null", "[]", "[null]", "[1, [2]]")) as url, Watched(url, on_frame=unpack) as source:
        assert [source.get(PATIENCE) for _ in range(3)] == [None, 1, [2]]


@pytest.mark.parametrize("result", ["text", b"", {"a": 1}, (1, 2), 0])
def test_any_other_result_of_on_frame_is_a_type_error(result, caplog):
    def on_frame(text, ws):
        return result if text == "a" else [text]

    with Scripted(burst("a", "b")) as server, Watched(server.url, on_frame=on_frame) as source:
        assert source.get(PATIENCE) == "b"
    assert (
        f"TypeError: on_frame must yield items, or return a list or None, not a {type(result).__name__}" in caplog.text
    )


@pytest.mark.parametrize("error", [KeyError, TimeoutError, ConnectError, Retry])
def test_an_exception_in_on_frame_costs_only_its_message(error, caplog):
    def on_frame(text, ws):
        yield f"{ws.number}{text}"
        if text == "b":
            raise error(1)
        yield text

    failed = []
    with Scripted(burst("a", "b", "c")) as server:
        source = Watched(server.url, on_frame=on_frame)
        source.events.subscribe(lambda event: failed.append(event.data), "websocket.message.failed")
        with source:
            assert source.take(5, PATIENCE) == ["1a", "a", "1b", "1c", "c"]
            assert (source.stats()["bad_messages"], source.stats()["disconnects"]) == (1, 0)
    assert failed == [{"error": error.__name__}] and "raise error(1)" in caplog.text


def test_on_frame_can_resync_before_it_raises():
    def on_frame(text, ws):
        if (ws.number, text) == (1, "b"):
            ws.reconnect()
            raise KeyError
        return [f"{ws.number}{text}"]

    with Scripted(burst("a", "b", "c")) as server, Watched(server.url, on_frame=on_frame) as source:
        assert source.take(4, PATIENCE) == ["1a", "2a", "2b", "2c"]


def options_where(name, url, error):
    """A source's options, with one callback that raises the first time."""
    calls = itertools.count()
    result = {"url": url, "on_frame": ["item"]}.get(name)

    def callback(*_):
        if next(calls) == 0:
            raise error
        return result

    return {"url": url, name: callback, "heartbeat_interval": 0.01}


CALLBACKS = ["url", "headers", "on_connect", "on_frame", "heartbeat"]


@pytest.mark.parametrize("error", [ValueError(), TimeoutError(), ConnectError("x")], ids=repr)
@pytest.mark.parametrize("name", [name for name in CALLBACKS if name != "on_frame"])
def test_an_exception_in_any_other_callback_is_followed_by_another_attempt(name, error):
    with Scripted(burst("a")) as server, Watched(**options_where(name, server.url, error)) as source:
        ending = source.event("disconnected" if name == "heartbeat" else "failure")
        assert ending["reason"] == f"{name} raised {type(error).__name__}"
        source.event("success")
    assert "timeout" not in source.kinds()


@pytest.mark.parametrize("error", [Retry(0.3), Throttled("busy", 0.3)], ids=repr)
@pytest.mark.parametrize("name", ["headers", "on_connect"])
def test_the_next_attempt_waits_as_long_as_a_callback_asks(name, error):
    began = time.monotonic()
    with Scripted(burst("a")) as server, Watched(**options_where(name, server.url, error)) as source:
        source.event("success")
        assert time.monotonic() - began >= 0.3


@pytest.mark.parametrize("name", CALLBACKS)
def test_fatal_in_any_callback_ends_the_source(name):
    with Scripted(burst("a")) as server, Watched(**options_where(name, server.url, Fatal("banned"))) as source:
        with pytest.raises(Fatal, match="banned"):
            list(source)
        assert not source.running


def test_after_a_reconnect_no_later_frame_is_seen_and_the_state_is_new():
    def on_frame(text, ws):
        ws.state[text] = True
        if ws.number == 1 and text == "b":
            ws.reconnect()
        return [(ws.number, "".join(ws.state))]

    closes = queue.SimpleQueue()
    with Scripted(burst("a", "b", "c", closes=closes)) as server, Watched(server.url, on_frame=on_frame) as source:
        assert source.take(5, PATIENCE) == [(1, "a"), (1, "ab"), (2, "a"), (2, "ab"), (2, "abc")]
        assert closes.get(timeout=PATIENCE) == 4000
        source.reconnect()
        assert source.get(PATIENCE) == (3, "a")


def test_an_old_connection_neither_sends_on_the_new_one_nor_ends_it():
    opened = []
    with feed(echo) as url, Watched(url, on_connect=opened.append) as source:
        source.event("success")
        source.reconnect()
        source.event("success")
        opened[0].reconnect()
        with pytest.raises(ConnectError, match="has ended"):
            opened[0].send("stale")
        source.send("fresh")
        assert (source.get(PATIENCE), len(opened)) == ("fresh", 2)


def test_text_bytes_and_json_are_sent_and_anything_else_is_refused():
    with feed(echo) as url, Watched(url) as source:
        source.event("success")
        for bad in (object(), float("nan"), "\ud800"):
            with pytest.raises((TypeError, ValueError)):
                source.send(bad)
        for data in ("é", bytearray(b"\0"), {"a": [1, None]}, None):
            source.send(data)
        assert source.take(4, PATIENCE) == ["é", b"\0", '{"a":[1,null]}', "null"]
    with pytest.raises(ConnectError, match="not connected"):
        source.send("late")


def test_many_threads_send_while_the_source_reads(net):
    def talk(name):
        for number in range(100):
            source.send([name, number, "x" * (100_000 if number % 25 == 0 else 10)])

    with net.feed(echo) as url, net.source(url, compression=False) as source, ThreadPoolExecutor(4) as pool:
        source.event("success")
        list(pool.map(talk, "abcd"))
        echoed = [json.loads(text) for text in source.take(400, PATIENCE)]
    for name in "abcd":
        assert [number for sender, number, _ in echoed if sender == name] == list(range(100))


def test_what_was_sent_just_before_a_stop_arrives(net):
    received = queue.SimpleQueue()
    with net.feed(lambda connection: received.put(sum(map(len, connection)))) as url:
        with net.source(url) as source:
            source.event("success")
            for _ in range(3):
                source.send(bytes(2_000_000))
        assert received.get(timeout=PATIENCE) == 6_000_000


def test_a_heartbeat_is_a_value_or_made_anew():
    for heartbeat, expected in [({"op": "ping"}, ['{"op":"ping"}'] * 2), (itertools.count().__next__, ["0", "1"])]:
        with feed(echo) as url, Watched(url, heartbeat=heartbeat, heartbeat_interval=0.01) as source:
            assert source.take(2, PATIENCE) == expected


def test_a_slow_on_frame_holds_back_neither_its_items_nor_the_heartbeat():
    beat = threading.Event()

    def script(peer):
        peer.upgrade(then=frame("x") * 5000)
        assert peer.read_frame() == (TEXT, b"beat")
        beat.set()
        peer.stay()

    def slow(text, ws):
        return [beat.wait(0.002)]

    with Scripted(script) as server, Watched(server.url, on_frame=slow, heartbeat="beat", heartbeat_interval=0.1) as s:
        assert s.get(PATIENCE) is False
        assert s.take(4999, PATIENCE)[-1] is True
