"""What networks and servers do to a connection, over TCP and over TLS."""

import itertools
import logging
import socket
import struct
import threading
import time

import pytest

from tests.support.feeds import CLOSE, CONTINUATION, PATIENCE, PING, PONG, Scripted, frame, header, sending, stay
from tests.websocket.watching import Watched, until
from wsqueue import ConnectError, HandshakeError, RetriesExhausted
from wsqueue.websocket import reconnect


def first_then_fine(misbehave):
    """A script that misbehaves on its first connection, and says "again" on later ones."""

    def script(peer):
        if peer.number == 1:
            return misbehave(peer)
        peer.upgrade(then=frame("again"))
        return peer.stay()

    return script


def recording(attempts_seen):
    return lambda attempt: attempts_seen.append(attempt) or 0


@pytest.mark.parametrize("compression", [True, False])
def test_every_kind_of_message_arrives_in_order(net, compression):
    sent = ["", "héllo 😀", b"\x00\xff", "x" * 70_000, bytes(range(256)) * 5000, *map(str, range(500))]
    agreed = []

    def handler(connection):
        agreed.extend(connection.protocol.extensions)
        sending(*sent, iter(["frag", "ments"]))(connection)

    with net.feed(handler) as url, net.source(url, compression=compression) as source:
        assert source.take(len(sent) + 1, PATIENCE) == [*sent, "fragments"]
    assert bool(agreed) == compression


def test_a_silent_connection_is_pinged_and_then_replaced(net):
    heard = []

    def silent(peer):
        peer.upgrade()
        heard.append(peer.read_frame()[0])
        peer.hang()

    with net.scripted(first_then_fine(silent)) as server:
        with net.source(server.url, ping_interval=0.05, ping_timeout=0.1) as source:
            assert source.get(PATIENCE) == "again"
        assert source.kinds()[:5] == ["success", "status", "timeout", "disconnected", "status"]
        assert source.event("timeout")["setting"] == "ping_timeout"
    assert heard == [PING]


def test_a_connection_that_only_answers_pings_meets_the_idle_timeout(net):
    with net.feed(stay) as url, net.source(url, ping_interval=0.01, idle_timeout=0.15) as source:
        assert source.event("timeout")["setting"] == "idle_timeout"
        source.event("success")


def test_a_flood_of_pings_is_not_data(net):
    def script(peer):
        peer.upgrade()
        while True:
            peer.sock.sendall(frame(b"", PONG) * 100 + frame(b"", PING))

    with net.scripted(script) as server, net.source(server.url, idle_timeout=0.1, backoff=60) as source:
        assert source.event("timeout")["setting"] == "idle_timeout"


def test_a_steady_stream_needs_no_pongs_and_a_slow_message_is_not_idle(net):
    def script(peer):
        peer.upgrade(then=header(35))
        for _ in range(35):
            peer.hang(0.02)
            peer.sock.sendall(b"x")

    options = {"ping_interval": 0.001, "ping_timeout": 0.5, "idle_timeout": 0.5, "backoff": 60}
    with net.scripted(script) as server, net.source(server.url, **options) as source:
        assert source.get(PATIENCE) == "x" * 35
    assert "timeout" not in source.kinds()


def test_a_server_that_accepts_and_closes_gets_growing_waits(net):
    waits = []
    with net.feed(lambda connection: connection.send("hi")) as url:
        source = net.source(url, backoff=recording(waits), max_retries=4).start()
        with pytest.raises(RetriesExhausted, match=r"max_retries \(4\).*1000"):
            source.wait(PATIENCE)
    assert waits == [1, 2, 3, 4]
    assert source.take(9) == ["hi"] * 5


def test_a_connection_that_stayed_up_resets_the_backoff(monkeypatch):
    def script(peer):
        if peer.number == 3:
            monkeypatch.setattr(reconnect, "STABLE_AFTER", 0)
            return peer.upgrade()
        return peer.refuse(503)

    waits = []
    with Scripted(script) as server, pytest.raises(RetriesExhausted):
        Watched(server.url, backoff=recording(waits), max_retries=2).start().wait(PATIENCE)
    assert waits == [1, 2, 1, 2]


@pytest.mark.parametrize("torn", [b"\x81", header(200) + b"half", frame("first half", final=False)])
def test_a_cut_in_mid_frame_keeps_what_was_whole_and_splices_nothing(net, torn):
    script = first_then_fine(lambda peer: peer.upgrade(then=frame("whole") + torn))
    with net.scripted(script) as server, net.source(server.url) as source:
        assert source.take(2, PATIENCE) == ["whole", "again"]
        assert source.event("disconnected")["code"] == 1006


def test_a_reset_loses_nothing_that_had_arrived(net):
    full = threading.Event()
    sent = [str(number) for number in range(200)]

    def reset(peer):
        peer.upgrade(then=frame("first"))
        full.wait(PATIENCE)
        peer.send(*sent)
        peer.read_frame()
        peer.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def acknowledge(text, ws):
        ws.send("ack")
        return [text]

    beats = []
    options = {"on_frame": acknowledge, "heartbeat": lambda: beats.append(1) or "hi", "heartbeat_interval": 0.01}
    with net.scripted(first_then_fine(reset)) as server, net.source(server.url, buffer_size=1, **options) as source:
        until(lambda: source.stats()["buffered"])
        full.set()
        until(lambda: server.peers[0].sock.fileno() < 0)
        beats.clear()
        until(lambda: len(beats) > 2)  # so writing has failed
        assert source.take(202, PATIENCE) == ["first", *sent, "again"]


def test_a_clean_close_is_answered_and_reconnects(net):
    answers = []

    def close(peer):
        peer.upgrade(then=frame("last") + frame(b"\x03\xe9going\naway", CLOSE) + frame("too late"))
        answers.append(peer.stay())

    with net.scripted(first_then_fine(close)) as server, net.source(server.url) as source:
        assert source.take(2, PATIENCE) == ["last", "again"]
        ending = source.event("disconnected")
    assert ending == {"code": 1001, "reason": "the server closed the connection with 1001: 'going\\naway'"}
    assert answers == [1001]


def drip(peer):
    peer.read_request()
    for byte in itertools.chain(b"HTTP/1.1 101 -\r\nX: ", itertools.repeat(120)):
        peer.sock.sendall(bytes([byte]))
        peer.hang(0.01)


@pytest.mark.parametrize("script", [drip, lambda peer: peer.hang()], ids=["drips", "mute"])
def test_a_handshake_has_one_deadline(net, script):
    with net.scripted(script) as server, net.source(server.url, connect_timeout=0.15) as source:
        assert source.event("timeout")["setting"] == "connect_timeout"
        assert "connect_timeout" in source.event("failure")["reason"]
        until(lambda: len(server.peers) > 1)


def test_a_handshake_that_never_ends_meets_a_size_limit(net):
    def endless(peer):
        peer.read_request()
        peer.sock.sendall(b"HTTP/1.1 101 -\r\nX: ")
        while True:
            peer.sock.sendall(b"x" * 10_000)

    with net.scripted(first_then_fine(endless)) as server, net.source(server.url) as source:
        assert "bytes of headers" in source.event("failure")["reason"]
        assert source.get(PATIENCE) == "again"


@pytest.mark.parametrize("status", [200, 401, 403, 404])
def test_a_refusal_that_points_to_a_setting_is_fatal_at_first(net, status):
    script = lambda peer: peer.refuse(status, "WWW-Authenticate: Bearer", "Content-Length: 999999999")  # noqa: E731
    with net.scripted(script) as server, net.source(server.url) as source:
        with pytest.raises(HandshakeError, match=f"HTTP {status}") as caught:
            source.get(PATIENCE)
        assert len(server.peers) == 1
    assert (caught.value.status, caught.value.headers["WWW-Authenticate"]) == (status, "Bearer")


def test_the_same_refusal_passes_once_the_source_has_got_through(net):
    def script(peer):
        return peer.refuse(401) if peer.number == 2 else peer.upgrade(then=frame(str(peer.number)))

    with net.scripted(script) as server, net.source(server.url) as source:
        assert source.take(2, PATIENCE) == ["1", "3"]
        assert source.event("failure")["status"] == 401


@pytest.mark.parametrize("status", [408, 425, 429, 500, 503])
def test_a_busy_server_is_tried_again(net, status):
    with net.scripted(first_then_fine(lambda peer: peer.refuse(status))) as server, net.source(server.url) as source:
        assert source.get(PATIENCE) == "again"


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(net, status):
    asked = []
    with net.scripted(first_then_fine(lambda peer: peer.refuse(status, "Retry-After: 0.15"))) as server:
        with net.source(lambda: asked.append(time.monotonic()) or server.url, backoff=0) as source:
            assert source.get(PATIENCE) == "again"
        assert asked[1] - asked[0] >= 0.15


def test_a_closed_port_is_tried_until_the_retries_run_out():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with Watched(f"ws://127.0.0.1:{unused.getsockname()[1]}", max_retries=2) as source:
            with pytest.raises(RetriesExhausted, match="refused") as caught:
                list(source)
            assert isinstance(caught.value.__cause__, ConnectError)
    assert source.kinds() == ["failure"] * 3


def test_a_server_that_stops_reading_blocks_senders_but_not_the_feed(net, monkeypatch):
    monkeypatch.setattr("wsqueue.websocket.driver.CLOSE_TIMEOUT", PATIENCE)
    blocked = threading.Event()

    def script(peer):
        peer.upgrade()
        blocked.wait(PATIENCE)
        peer.send("still flowing")
        peer.hang()

    with net.scripted(script) as server, net.source(server.url) as source:
        source.event("success")
        with pytest.raises(ConnectError, match="not reading"):
            for _ in range(100):
                source.send(bytes(1 << 20), timeout=0.1)
        blocked.set()
        assert source.get(PATIENCE) == "still flowing"
        assert source.stop(2)  # half of which goes to a goodbye that cannot be sent


@pytest.mark.parametrize("chatty", [b"", frame(b"", PONG), frame("tick")], ids=["mute", "pongs", "data"])
def test_a_server_that_stops_reading_is_replaced_and_frees_the_sender(net, chatty):
    def deaf(peer):
        peer.upgrade()
        while not peer.hang(0.01):
            peer.sock.sendall(chatty)

    opened = []
    with net.scripted(first_then_fine(deaf)) as server:
        with net.source(server.url, ping_timeout=0.15, on_connect=opened.append) as source:
            source.event("success")
            with pytest.raises(ConnectError, match="has ended"):
                for _ in range(100):
                    opened[0].send(bytes(1 << 20))
            assert "again" in source
        assert "read nothing" in source.event("timeout")["reason"]


@pytest.mark.parametrize(
    "big",
    [header(1 << 40), frame("x" * 600, final=False) + header(600, CONTINUATION)],
    ids=["declared", "fragmented"],
)
def test_a_message_past_the_limit_closes_with_1009(net, big, caplog):
    answers = []

    def script(peer):
        peer.upgrade(then=frame("small") + big)
        answers.append(peer.stay())

    with net.scripted(first_then_fine(script)) as server, net.source(server.url, max_message_size=1000) as source:
        assert source.take(2, PATIENCE) == ["small", "again"]
    assert answers == [1009]
    assert [r.levelno for r in caplog.records if "max_message_size (1,000" in r.message] == [logging.WARNING]


def test_a_message_that_inflates_past_the_limit_closes_with_1009(net):
    with net.feed(sending("x" * 100_000)) as url, net.source(url, max_message_size=1000, max_retries=0) as source:
        with pytest.raises(RetriesExhausted, match="max_message_size"):
            source.get(PATIENCE)
        assert source.event("disconnected")["code"] == 1009
