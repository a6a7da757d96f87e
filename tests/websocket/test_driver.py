"""What the driver knows of how far it has read, on a socket whose other end the test writes to."""

import math
import socket
import threading
import time
from contextlib import closing

import pytest

from tests.support.feeds import PATIENCE
from wsqueue import WebSocketSource
from wsqueue.core.deadline import Deadline
from wsqueue.core.selector import Waker
from wsqueue.websocket import driver as driver_module
from wsqueue.websocket import frames
from wsqueue.websocket.driver import ProtocolDriver
from wsqueue.websocket.handshake import HandshakeResult
from wsqueue.websocket.transport import Transport

MESSAGE, PONG = b"\x81\x02hi", b"\x8a\x00"


@pytest.fixture
def connect():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(Waker()) as waker,
        closing(Transport(waker, threading.Event())) as transport,
    ):
        transport.connect(*listener.getsockname(), Deadline(PATIENCE))
        settings, upgrade = WebSocketSource("ws://127.0.0.1")._settings, HandshakeResult(None, False, b"")
        with listener.accept()[0] as server:
            yield lambda: (ProtocolDriver(transport, upgrade, settings, tolerant=False), server)


def arrive_during_the_wait(driver, server, data):
    """As in a stall of the process. Returns a list that gets a time just before the data is sent."""
    wait, times = driver.writer.wait, []

    def stalled(*args, **options):
        driver.writer.wait = wait
        times.append(time.monotonic())
        server.sendall(data)
        return wait(*args, **options)

    driver.writer.wait = stalled
    return times


def test_bytes_vouch_for_the_time_until_the_socket_was_last_empty(connect):
    driver, server = connect()
    assert driver.receive(10, 10**6, 0) is None and driver.progress.heard_at == -math.inf
    before, sent = time.monotonic(), arrive_during_the_wait(driver, server, MESSAGE * 3)
    assert len(driver.receive(10, 10**6, PATIENCE).messages) == 3
    assert before <= driver.progress.heard_at <= sent[0]


def test_a_stall_after_a_wait_that_found_nothing_is_not_vouched_for(connect):
    driver, server = connect()
    sent = []
    driver.writer.wait = lambda *_, **__: sent.append(time.monotonic()) or server.sendall(MESSAGE) or False
    assert driver.receive(10, 10**6, 0) is None
    del driver.writer.wait
    server.shutdown(socket.SHUT_WR)
    driver.close(frames.NORMAL, Deadline(PATIENCE))
    assert -math.inf < driver.progress.heard_at <= sent[0]


@pytest.mark.parametrize(
    "pieces",
    [(b"\x81", b"\x02", b"h", b"i"), (b"\x01\x01h", PONG, b"\x00\x00", b"\x80\x01i")],
    ids=["one frame", "fragments"],
)
def test_no_time_is_vouched_for_since_an_unfinished_message_began(connect, pieces):
    driver, server = connect()
    began = []
    for piece in pieces[:-1]:
        began.append(arrive_during_the_wait(driver, server, piece))
        assert driver.receive(10, 10**6, PATIENCE) is None and driver.progress.heard_at <= began[0][0]
    ended = arrive_during_the_wait(driver, server, pieces[-1] + pieces[0])  # and the next begins at once
    assert driver.receive(10, 10**6, PATIENCE).messages == ["hi"]
    arrive_during_the_wait(driver, server, pieces[1])
    assert driver.receive(10, 10**6, PATIENCE) is None and began[-1][0] <= driver.progress.heard_at <= ended[0]


@pytest.mark.parametrize("cut_short_by", ["the limit", "a control frame", "the size of a read"])
@pytest.mark.parametrize("then", ["read on", "close"])
def test_no_time_is_vouched_for_while_messages_from_before_it_are_unread(connect, monkeypatch, cut_short_by, then):
    if cut_short_by == "the size of a read":
        monkeypatch.setattr(driver_module, "_READ_SIZE", len(MESSAGE))
        monkeypatch.setattr(driver_module, "_FEW_MESSAGES", 0)
    driver, server = connect()
    sent = arrive_during_the_wait(driver, server, MESSAGE + PONG * (cut_short_by == "a control frame") + MESSAGE)
    assert len(driver.receive(1 if cut_short_by == "the limit" else 10, 10**6, PATIENCE).messages) == 1
    if then == "close":
        server.sendall(PONG), server.shutdown(socket.SHUT_WR)
        driver.close(frames.NORMAL, Deadline(PATIENCE))
    assert driver.progress.heard_at <= sent[0]
    if then == "read on":
        assert len(driver.receive(10, 10**6, PATIENCE).messages) == 1
        arrive_during_the_wait(driver, server, PONG)
        assert driver.receive(10, 10**6, PATIENCE) is None and driver.progress.heard_at >= sent[0]
