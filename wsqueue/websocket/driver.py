"""Running the protocol over a transport: the reading, waiting and timing that :class:`Protocol` leaves out.

The thread that made the driver does all of its I/O, and alone uses the parser and the timers. Other threads only queue
frames with the writer.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.websocket import frames
from wsqueue.websocket.frames import MessageBatch
from wsqueue.websocket.handshake import HandshakeResult
from wsqueue.websocket.keepalive import Keepalive
from wsqueue.websocket.lag import Lag
from wsqueue.websocket.parser import Parser
from wsqueue.websocket.progress import Moment, ReadProgress
from wsqueue.websocket.protocol import ConnectionEnded, Protocol
from wsqueue.websocket.replies import Request
from wsqueue.websocket.settings import SourceSettings
from wsqueue.websocket.transport import Transport
from wsqueue.websocket.writer import FrameWriter

#: How long a close waits for a server that neither reads nor hangs up.
CLOSE_TIMEOUT = 0.5
_READ_SIZE = 256 * 1024
# Compressed data can inflate a thousandfold, and a stop buffers all that was read. So read less of it at a time.
_COMPRESSED_READ_SIZE = 32 * 1024
# A full read with fewer messages than this is followed by more reads, for a batch of up to this many bytes.
_FEW_MESSAGES, _LARGE_BATCH = 1000, 1024 * 1024
_LAST_SENDS_TIME = 1.0  # how long a close waits for the sends that send_interval holds back
_SHRINK_INTERVAL = 1.0  # how often a read buffer that has grown for a large message is given back
_READ_AHEAD_TIME = 0.02  # bounds one call of read_ahead, which a flood of pings could otherwise keep busy


class ProtocolDriver:
    def __init__(self, transport: Transport, upgrade: HandshakeResult, settings: SourceSettings, *, tolerant: bool):
        self.subprotocol = upgrade.subprotocol
        self.io_thread: int | None = threading.get_ident()  # None once closed
        self.established = False  # whether on_connect has finished
        self.reconnect_requested = False
        self._reconnect_reason = ""
        self.idle_time = 0.0  # the seconds spent waiting for the server with nothing left to read
        self.progress = ReadProgress(time.time())
        self._transport = transport
        self._settings = settings
        self._read_size = _COMPRESSED_READ_SIZE if upgrade.deflate else _READ_SIZE
        parser = Parser(settings.max_message_size, deflate=upgrade.deflate, tolerant=tolerant)
        self._parser = parser
        self._read_buffer = parser.buffer
        self._next_shrink = Deadline(_SHRINK_INTERVAL)
        self._protocol = Protocol(
            parser, Keepalive(settings.ping_interval, settings.ping_timeout, settings.idle_timeout)
        )
        self._protocol.receive_data(upgrade.rest)
        self.writer = FrameWriter(transport, self._protocol, settings)
        self._ahead: deque[Any] = deque()  # messages that were read ahead, and not returned yet
        self._ahead_size = 0
        self._lag = Lag(settings.ping_interval, time.monotonic())
        self._next_ping = Deadline(settings.ping_interval)  # for pause(), during which the protocol's timers stop
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self.io_thread = None

    def request_reconnect(self, reason: str = "a reconnect was asked for") -> None:
        self._reconnect_reason = reason
        self.reconnect_requested = True
        self._transport.waker.wake()

    def local_ending(self) -> ConnectionEnded | None:
        """Why our side wants to end this connection, if it does."""
        if self._transport.stopping.is_set():
            return ConnectionEnded("the source was stopped", frames.NORMAL)
        if self.reconnect_requested:
            return ConnectionEnded(self._reconnect_reason, frames.RECONNECTING)
        return None

    # Sending

    @property
    def congested(self) -> bool:
        return self._protocol.congested

    def send(self, frame: bytes, timeout: float | None, request: Request | None = None) -> None:
        """Queue a frame from any thread, waiting while too much is unwritten."""
        if threading.get_ident() == self.io_thread:
            self._send_from_callback(frame, Deadline(timeout), request)
        else:
            self.writer.send(frame, timeout, request)

    def _send_from_callback(self, frame: bytes, deadline: Deadline, request: Request | None) -> None:
        """If the server has gone, the frame is dropped without an error, so that its last messages are delivered."""
        writer = self.writer
        while writer.full:
            if deadline.passed:
                raise writer.no_room()
            if not self.local_ending():
                self.pause(deadline.left())
            elif self.congested:
                self._flush_or_abort()
            else:
                return  # send_interval would hold the frame until long after the close
        with writer.lock:
            writer.enqueue(frame, request)
        writer.flush()

    def ping(self) -> None:
        """Ask the server for a sign of life, from the I/O thread, unless pings are turned off."""
        if self._settings.ping_interval is not None:
            with self.writer.lock:
                self._protocol.send_ping()

    def _flush_or_abort(self) -> None:
        """On a connection that is ending, wait at most CLOSE_TIMEOUT for the server to read something."""
        deadline = Deadline(CLOSE_TIMEOUT)
        while self._protocol.outbox and not self.writer.flush():
            if deadline.passed:
                self.writer.abort()
            self.writer.wait(deadline.left(), read=False)

    # Requests

    @property
    def awaits_reply(self) -> bool:
        return bool(self.writer.requests.waiting)

    def request(self, frame: bytes, request: Request, timeout: float | None) -> None:
        """Send the frame from any thread, and wait until the request is done or the timeout has passed."""
        deadline = Deadline(timeout)
        try:
            self.send(frame, timeout, request)
            if threading.get_ident() == self.io_thread:
                self._read_until_done(request, deadline)
            else:
                deadline.wait(request.done)
        finally:
            self.writer.forget(request)

    def _read_until_done(self, request: Request, deadline: Deadline) -> None:
        """A callback has the I/O thread, so its request must do the reading. Other messages are kept for later."""
        limit = self._settings.hold_limits.bytes
        while request.reply is None and not deadline.passed:
            if ending := self.local_ending() or self._protocol.ending:
                raise ending
            drained = self.read_ahead(limit)
            if not request.done.is_set() and not self._protocol.ending and (drained or self._ahead_size >= limit):
                self.pause(deadline.left(), until_readable=drained)

    # Receiving

    def already_read(self, limit: int, limit_bytes: int) -> MessageBatch | None:
        """The next messages among the bytes that have been read from the socket."""
        if not self._ahead:
            return self._parse(limit, limit_bytes)
        messages: list[Any] = []
        size = 0
        while self._ahead and len(messages) < limit and size < limit_bytes:
            messages.append(self._ahead.popleft())
            size += messages[-1].__sizeof__()
        self._ahead_size -= size
        return MessageBatch(messages, size, frames.BadMessage in map(type, messages))

    def _parse(self, limit: int, limit_bytes: int) -> MessageBatch | None:
        while True:
            with self.writer.lock:  # parsing queues pongs
                batch = self._protocol.next_messages(limit, limit_bytes)
            if batch:
                self.progress.returned = True
                self._lag.received(batch.size, time.monotonic())
            if not batch or not self.writer.requests.waiting or (batch := self.writer.requests.take_replies(batch)):
                break
        self.writer.flush()
        if self._protocol.ending is not None:
            self.writer.requests.fail_all()
        return batch

    def receive(self, limit: int, limit_bytes: int, timeout: float) -> MessageBatch | None:
        """Wait at most once, and return the next messages if there are any. Raises ConnectionEnded after the last."""
        protocol = self._protocol
        began = time.monotonic()
        if batch := self.already_read(limit, limit_bytes):
            self.writer.flush()
            return batch
        with self.writer.lock:
            if protocol.check_timers():
                self._next_ping = Deadline(self._settings.ping_interval)
        if protocol.ending is not None:
            raise protocol.ending
        self.writer.flush()
        if self._read_buffer.can_shrink:
            timeout = min(timeout, _SHRINK_INTERVAL)
            if self._next_shrink.passed:
                self._next_shrink = Deadline(_SHRINK_INTERVAL)
                self._read_buffer.shrink()
        if not (count := self._read()) and protocol.ending is None:
            wall = time.time() - (time.monotonic() - began)
            self.progress.found_empty(Moment(began, wall), in_message=self._parser.in_message)
            count = self._read_after_wait(min(timeout, protocol.next_timer()))
        read_at = time.monotonic()
        protocol.advance(read_at - began)
        if not count:
            return None
        self.progress.heard()
        protocol.data_read(count)
        if not (batch := self._parse(limit, limit_bytes)):
            protocol.advance(time.monotonic() - read_at)  # or a flood of pings would keep idle_timeout from expiring
            return None
        if count >= self._read_size and len(batch.messages) < _FEW_MESSAGES:
            batch = self._extend(batch, limit, min(limit_bytes, _LARGE_BATCH))
        self._read_buffer.pin(batch)
        return batch

    def _extend(self, batch: MessageBatch, limit: int, limit_bytes: int) -> MessageBatch:
        """Add what further reads find at once. With few messages to a read, waking the reader is the main cost."""
        messages, size, bad = batch
        for _ in range(_LARGE_BATCH // _READ_SIZE):
            if len(messages) >= limit or size >= limit_bytes or self._protocol.ending is not None:
                break
            if not (more := self._parse(limit - len(messages), limit_bytes - size)):
                if self._protocol.ending is not None or not (count := self._read()):
                    break
                self._protocol.data_read(count)
                more = self._parse(limit - len(messages), limit_bytes - size)
            if more:
                messages, size, bad = messages + more.messages, size + more.size, bad or more.bad
        return MessageBatch(messages, size, bad)

    def _read_after_wait(self, timeout: float) -> int:
        idle_from = time.monotonic()
        ready = self.writer.wait(timeout, read=True)
        self._lag.waited((now := time.monotonic()) - idle_from, now)
        self.idle_time += now - idle_from
        if ready:
            return self._read()
        self.writer.flush()  # a wake-up mostly means that another thread has queued a frame
        return 0

    def _read(self) -> int:
        """Read into the protocol's space. The caller reports the count to it."""
        try:
            return self._transport.read_into(self._protocol.read_space(self._read_size))
        except OSError as error:
            self._protocol.receive_eof(str(error))
            self.writer.requests.fail_all()
            return 0

    def until_read_ahead(self) -> float:
        """The seconds until the source lags so much that it must read ahead, or 0 if it does or a reply is due."""
        return 0 if self.writer.requests.waiting else self._lag.until_read_ahead(time.monotonic())

    def receive_without_timeouts(self, limit_bytes: int, timeout: float) -> MessageBatch | None:
        """As :meth:`receive`, for a full buffer: the protocol's timers stand still."""
        if batch := self.already_read(sys.maxsize, limit_bytes):
            self.pause(0)
            return batch
        if self._protocol.ending is not None:
            raise self._protocol.ending
        if count := self._read():
            self._protocol.data_read(count)
        elif self._protocol.ending is None:
            self.pause(timeout, until_readable=True)
        return None

    def read_ahead(self, limit_bytes: int) -> bool:
        """Read what has arrived and answer its pings, until ``limit_bytes`` of messages are kept for later.

        Returns whether it has read all that there was.
        """
        deadline = Deadline(_READ_AHEAD_TIME)
        while self._protocol.ending is None and self._ahead_size < limit_bytes and not deadline.passed:
            if batch := self._parse(sys.maxsize, limit_bytes - self._ahead_size):
                self._ahead += batch.messages
                self._ahead_size += batch.size
            elif self._protocol.ending is None and (count := self._read()):
                self._protocol.data_read(count)
            else:
                return True
        return False

    def pause(self, timeout: float, *, until_readable: bool = False) -> None:
        """Wait without reading, until the timeout or a wake-up. Queued frames and our pings still go out."""
        if self._next_ping.passed:
            self._next_ping = Deadline(self._settings.ping_interval)
            with self.writer.lock:
                self._protocol.send_ping()
        if timeout and not until_readable:
            self._read_buffer.shrink()
        if not self.writer.flush():
            self.writer.wait(self._next_ping.left(timeout), read=until_readable)

    # Closing

    def close(self, code: int, deadline: Deadline) -> None:
        """Write what is queued and the close frame, and give the server a moment to hang up.

        Closing a socket with unread bytes resets it, which can destroy the last frames we sent. So read to the end.
        """
        lost = code == frames.ABNORMAL
        self.writer.close(code, Deadline(0 if lost else deadline.left(_LAST_SENDS_TIME)))
        stalled = Deadline(0 if lost else CLOSE_TIMEOUT)
        with suppress(OSError):
            while not stalled.passed and not deadline.passed:
                if self._transport.read_into(self._protocol.read_space(_READ_SIZE)):
                    self.progress.heard()
                else:
                    self.writer.wait(stalled.left(deadline.left()), read=True)
                if self.writer.flush():
                    stalled = Deadline(CLOSE_TIMEOUT)
        self.writer.abort()
        self._read_buffer.release()
        self.io_thread = None  # from now on send() raises in every thread
