"""The source's arguments and lifecycle."""

import gc
import logging
import os
import queue
import socket
import threading
from contextlib import ExitStack

import pytest

from tests.support.feeds import PATIENCE, Scripted, feed, frame, sending, stay
from tests.websocket.watching import Watched, until
from wsqueue import HandshakeError, WebSocketSource
from wsqueue.core.selector import Waker

#: Far below every timeout that a stop could be sitting out, and long enough for a loaded machine.
PROMPT = 5
SLOW = {"connect_timeout": 100, "backoff": 100}


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(("url", url) for url in (None, "", "http://h", "ws://", "ws://h:x", "ws://h:0", "ws://h/\na", "ws://a b")),
        *(("url", url) for url in ("ws://me:hunter2/x@h", "ws://h/#hunter2", "me:hunter2@h", coroutine)),
        *(("headers", headers) for headers in ("A: hunter2", ["A: hunter2"], {"A: hunter2": ""}, 3)),
        *(("subprotocols", names) for names in ("v1", ["a,b"], ["a\r\n"], [1], None)),
        *(("proxy", proxy) for proxy in ("socks5://me:hunter2@h", "https://h", 3128)),
        ("on_connect", "x"),
        ("on_frame", coroutine),
        ("heartbeat", object()),
        ("heartbeat_interval", 0),
        ("ping_interval", -1),
        ("ping_timeout", "1"),
        ("idle_timeout", float("nan")),
        ("connect_timeout", None),
        ("backoff", -1),
        ("max_retries", -1),
        ("buffer_size", 0),
        ("buffer_bytes", 1.5),
        ("overflow", "drop"),
        ("max_message_size", 0),
        ("ssl_context", {}),
        ("compression", "deflate"),
        ("name", ""),
    ],
)
def test_a_bad_argument_is_named_at_once_and_not_quoted(argument, value):
    with pytest.raises((TypeError, ValueError), match=argument) as caught:
        WebSocketSource(**{"url": "ws://127.0.0.1", argument: value})
    assert "hunter2" not in str(caught.value)


def test_events_and_stats_tell_a_connections_story():
    with feed(sending("a", "b")) as url, Watched(url, name="prices") as source:
        source.take(2, PATIENCE)
        assert source.stats().items() >= {"connected": True, "connections": 1, "messages": 2, "buffered": 0}.items()
    assert source.seen == [
        ("prices.connection.success", {"url": url}),
        ("prices.connection.status", {"value": 1}),
        ("prices.connection.disconnected", {"reason": "the source was stopped", "code": 1000}),
        ("prices.connection.status", {"value": 0}),
    ]
    assert source.stats().items() >= {"connected": False, "disconnects": 1, "failures": 0}.items()
    assert repr(source) == f"<WebSocketSource 'prices' {url}>"


def test_with_raises_a_fatal_error_that_nobody_saw():
    with (
        Scripted(lambda peer: peer.refuse(403)) as server,
        pytest.raises(HandshakeError),
        Watched(server.url) as source,
    ):
        until(lambda: not source.running)


def test_stop_is_prompt_while_resolving(monkeypatch):
    asked, answer = threading.Event(), threading.Event()

    def resolve(*_, flags=0, **__):
        if not flags:
            asked.set()
            answer.wait(PATIENCE)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    source = Watched("ws://feed.test", proxy=None, **SLOW).start()
    assert asked.wait(PATIENCE)
    assert source.stop(PROMPT)
    answer.set()


@pytest.fixture
def waits(monkeypatch):
    """Gets an entry whenever a source's thread goes to sleep."""
    entries, real = [], Waker.wait
    monkeypatch.setattr(Waker, "wait", lambda *arguments: entries.append(1) or real(*arguments))
    return entries


def test_stop_is_prompt_while_connecting(waits):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, ExitStack() as stack:
        for _ in range(3):  # with its backlog full, the listener ignores further connections
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        source = Watched(f"ws://127.0.0.1:{listener.getsockname()[1]}", **SLOW).start()
        until(lambda: waits)
        assert source.stop(PROMPT)
    assert source.seen == []


def test_stop_is_prompt_while_shaking_hands(net):
    with net.scripted(lambda peer: peer.hang()) as server:
        source = net.source(server.url, **SLOW).start()
        until(lambda: server.peers)
        assert source.stop(PROMPT)


def test_stop_is_prompt_while_logging_in(net):
    waiting = threading.Event()
    with net.feed(stay) as url:
        source = net.source(url, on_connect=lambda ws: waiting.set() or ws.recv(), **SLOW).start()
        assert waiting.wait(PATIENCE)
        assert source.stop(PROMPT)


def test_stop_is_prompt_while_backing_off():
    with Scripted(lambda peer: peer.refuse(503, "Retry-After: 100")) as server:
        source = Watched(server.url).start()
        source.event("failure")
        assert source.stop(PROMPT)


def test_stop_is_prompt_with_a_full_buffer_and_a_server_that_floods_on(net):
    def flood(peer):
        peer.upgrade()
        while True:
            peer.sock.sendall(frame("x" * 1000) * 50)

    with net.scripted(flood) as server:
        source = net.source(server.url, buffer_size=5).start()
        until(lambda: source.stats()["buffered"] == 5)
        assert source.stop(PROMPT)


def test_a_stop_that_on_frame_outlasts_says_so_and_a_restart_keeps_the_order(caplog):
    entered, release = threading.Event(), threading.Event()

    def on_frame(text, ws):
        if ws.number == 1:
            entered.set()
            release.wait(PATIENCE)
        return [ws.number]

    with feed(sending("a")) as url, Watched(url, on_frame=on_frame) as source:
        assert entered.wait(PATIENCE)
        assert not source.stop(0.02)
        assert "did not stop in time" in caplog.text
        assert source.start().stop(PROMPT)
        with pytest.raises(queue.Empty):
            source.start().get(0.2)
        release.set()
        assert source.take(2, PATIENCE) == [1, 2]


def test_a_url_callable_that_hangs_does_not_hold_up_a_restart():
    entered, release = threading.Event(), threading.Event()

    def ask():
        if not entered.is_set():
            entered.set()
            release.wait(2 * PATIENCE)
        return url

    with feed(sending("a")) as url, Watched(ask) as source:
        assert entered.wait(PATIENCE)
        old = source.latest_run
        assert not source.stop(0)
        assert source.start().get(PATIENCE) == "a"
        release.set()
        assert old.ended.wait(PATIENCE)
        assert source.stats()["connections"] == 1


def test_stop_is_prompt_while_a_callback_sends_to_a_server_that_does_not_read(net):
    drivers = []

    def script(peer):
        peer.upgrade(then=frame("a") + frame("b"))
        peer.hang()

    def on_frame(text, ws):
        drivers.append(ws._driver)
        for _ in range(16):
            ws.send(bytes(1 << 20), timeout=PATIENCE)
        return [text]

    with net.scripted(script) as server, net.source(server.url, on_frame=on_frame) as source:
        until(lambda: drivers and drivers[0].congested)
        assert source.stop(PROMPT)
        assert list(source) == ["a", "b"]


@pytest.mark.parametrize("lock", ["source._buffer._lock", "source.latest_run.established._driver.writer.lock"])
def test_a_signal_handler_may_stop_the_source_in_the_middle_of_a_read_or_a_send(spawn, lock):
    with feed(sending("a")) as url:
        child = spawn(
            f"""
            import signal, sys, time
            from wsqueue import WebSocketSource

            source = WebSocketSource(sys.argv[1]).start()
            signal.signal(signal.SIGTERM, lambda *_: source.stop(None))
            source.get()
            with {lock}:
                signal.raise_signal(signal.SIGTERM)
            print(list(source), source.wait())
            """,
            url,
        )
        assert child.line(PATIENCE) == "[] True"


def test_a_callback_may_stop_its_own_source():
    with feed(sending("a")) as url:
        source = Watched(url, on_frame=lambda text, ws: [text, source.stop()])
        assert list(source.start()) == ["a", False]
        assert source.wait(PATIENCE)


@pytest.mark.parametrize("buffer_size", [1, 10], ids=["full", "idle"])
def test_a_source_with_nothing_to_do_sleeps(net, waits, buffer_size):
    with net.feed(sending("a", "b", "c")) as url, net.source(url, buffer_size=buffer_size) as source:
        until(lambda: source.stats()["buffered"])
        waits.clear()
        assert not source.wait(0.1)
        assert len(waits) < 10


def test_a_thousand_reconnects_leak_no_thread_or_descriptor(caplog):
    def script(peer):
        if peer.number % 3 == 0:
            peer.refuse(503)
        elif peer.number % 3 == 1:
            peer.upgrade(then=frame("x") + b"\x81")

    caplog.set_level(logging.ERROR)
    gc.collect()
    before = len(os.listdir("/dev/fd")), threading.active_count()
    kept = []  # so that it is not the garbage collector that closes the sockets
    with Scripted(script) as server, Watched(server.url, backoff=0, on_connect=kept.append) as source:
        source.take(334, 100)
    assert len(server.peers) >= 1000
    assert len(os.listdir("/dev/fd")) <= before[0]
    assert threading.active_count() <= before[1]


def test_a_forked_child_neither_disturbs_the_connection_nor_keeps_it_open(spawn):
    ended = threading.Event()

    def handler(connection):
        try:
            connection.send("the parent's")
            for message in connection:
                connection.send(message)
        finally:
            ended.set()

    with feed(handler) as url:
        parent = spawn(
            """
            import os, sys, time, warnings
            from wsqueue import WebSocketSource

            warnings.simplefilter("ignore", DeprecationWarning)
            source = WebSocketSource(sys.argv[1]).start()
            while not source.stats()["buffered"]:
                time.sleep(0.01)
            if not os.fork():
                print(source.running, source.connected, source.stats()["buffered"], source.stop())
                sys.exit()
            os.wait()
            source.send("still up")
            print(source.take(2), source.stats()["connections"])
            if not os.fork():
                input()
            os._exit(0)
            """,
            url,
        )
        assert parent.line() == "False False 0 True"
        assert parent.line() == """["the parent's", 'still up'] 1"""
        assert ended.wait(PROMPT)
