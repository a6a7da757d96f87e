"""Running the protocol over a transport: the I/O, the lock and the clock that :class:`Protocol` leaves out.

The thread that made the driver does all of its I/O. Other threads only queue frames and wake that thread.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from wsqueue.core import fork
from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.errors import ConnectError
from wsqueue.websocket import frames
from wsqueue.websocket.frames import MessageBatch
from wsqueue.websocket.handshake import HandshakeResult
from wsqueue.websocket.keepalive import Keepalive
from wsqueue.websocket.lag import Lag
from wsqueue.websocket.locks import held_by_this_thread
from wsqueue.websocket.protocol import OUTBOX_LIMIT, ConnectionEnded, ConnectionState, Protocol
from wsqueue.websocket.replies import PendingRequests, Request
from wsqueue.websocket.send_queue import Outgoing, SendQueue
from wsqueue.websocket.settings import SourceSettings
from wsqueue.websocket.subscriptions import SubscriptionSync
from wsqueue.websocket.transport import READ_SIZE, Transport

#: How long a close waits for a server that neither reads nor hangs up.
CLOSE_TIMEOUT = 0.5
# Compressed data can inflate a thousandfold, and a stop buffers all that was read. So read less of it at a time.
_COMPRESSED_READ_SIZE = 32 * 1024
_LAST_SENDS_TIME = 1.0  # how long a close waits for the sends that send_interval holds back
_READ_AHEAD_TIME = 0.02  # bounds one call of read_ahead, which a flood of pings could otherwise keep busy


class SendRefused(ConnectError):
    """The connection had ended, so the frame was not sent."""


class ProtocolDriver:
    def __init__(self, transport: Transport, upgrade: HandshakeResult, settings: SourceSettings, *, tolerant: bool):
        self.subprotocol = upgrade.subprotocol
        self.io_thread: threading.Thread | None = threading.current_thread()  # None once closed
        self.established = False  # whether on_connect has finished
        self.reconnect_requested = False
        self._reconnect_reason = ""
        self.idle_time = 0.0  # the seconds spent waiting for the server with nothing left to read
        #: By time.monotonic(): all messages until then have been returned, and the server has answered since.
        self.heard_at = -math.inf
        self._drained_at = -math.inf  # when a wait for the server last ended
        self._transport = transport
        self._settings = settings
        self._read_size = _COMPRESSED_READ_SIZE if upgrade.deflate else READ_SIZE
        self._protocol = Protocol(
            frames.Parser(settings.max_message_size, deflate=upgrade.deflate, tolerant=tolerant),
            Keepalive(settings.ping_interval, settings.ping_timeout, settings.idle_timeout),
        )
        self._protocol.receive_data(upgrade.rest)
        # Guards the protocol's state and outbox, the send queue and the requests, and is notified when the outbox
        # shrinks. Only the I/O thread uses the parser and the timers.
        self._outbox_changed = threading.Condition()
        self._queue = SendQueue(settings.send_interval)
        self._requests = PendingRequests(self._outbox_changed)
        self._sealed = False  # whether other threads may send no more
        self._on_subscribed: Callable[[], object] | None = None  # until it has been called
        self._ahead: deque[Any] = deque()  # messages that were read ahead, and not returned yet
        self._ahead_size = 0
        self._lag = Lag(settings.ping_interval, time.monotonic())
        self._next_ping = Deadline(settings.ping_interval)  # for pause(), during which the protocol's timers stop
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._outbox_changed = threading.Condition()
        self._requests = PendingRequests(self._outbox_changed)
        self.abort()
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

    def locked_by_this_thread(self) -> bool:
        return held_by_this_thread(self._outbox_changed)

    # Sending

    @property
    def congested(self) -> bool:
        return self._protocol.congested

    def _full(self) -> bool:
        return self._protocol.congested or self._queue.size >= OUTBOX_LIMIT

    def send(self, frame: bytes, deadline: Deadline, request: Request | None = None) -> None:
        """Queue a frame from any thread, waiting while too much is unwritten."""
        if threading.current_thread() is self.io_thread:
            # This does not raise if the server has gone: the messages that it sent before are still to be delivered.
            while self._full():
                self._raise_if_passed(deadline)
                if not self.local_ending():
                    self.pause(deadline.left())
                elif self.congested:
                    self._flush_or_abort()
                else:
                    return  # its turn would come long after the close
            with self._outbox_changed:
                self._enqueue(frame, request)
            self._flush()
            return
        with self._outbox_changed:
            while self._full():
                self._raise_if_passed(deadline)
                self._outbox_changed.wait(deadline.left(LONGEST_WAIT))
            was_empty = not self._protocol.unwritten and not self._queue.waiting
            if self._sealed or not self._enqueue(frame, request):
                raise SendRefused(f"{self._settings.name} cannot send: the connection has ended")
            if was_empty or request:  # otherwise the I/O thread is already waiting to write
                self._transport.waker.wake()

    def _enqueue(self, frame: bytes, request: Request | None) -> bool:
        if self._protocol.state is not ConnectionState.OPEN or (request and self._protocol.ending):
            return False
        if request is not None:
            self._requests.waiting[request] = None
        if self._queue.interval or self._queue.waiting:
            self._queue.push(Outgoing(frame, request))
        else:
            self._to_outbox(frame, request)
        return True

    def _to_outbox(self, frame: bytes, request: Request | None) -> None:
        self._protocol.send_frame(frame)
        if request is not None:
            request.sent = True

    def write(self, frame: bytes) -> None:
        """Send from the I/O thread, without waiting, and whatever ``send_interval`` says."""
        with self._outbox_changed:
            self._protocol.send_frame(frame)
        self._flush()

    def ping(self) -> None:
        """Ask the server for a sign of life, from the I/O thread, unless pings are turned off."""
        if self._settings.ping_interval is not None:
            with self._outbox_changed:
                self._protocol.send_ping()

    def _raise_if_passed(self, deadline: Deadline) -> None:
        if deadline.passed:
            cause = "the server is not reading" if self.congested else "too much is waiting for send_interval"
            raise ConnectError(f"{self._settings.name} cannot send: {cause}")

    def _flush(self) -> bool:
        """Write what is due and the socket takes. Returns whether it took anything."""
        progress = self._write_outbox()
        if self._queue.waiting:
            while not self._protocol.unwritten and self._release_next():
                progress = self._write_outbox() or progress
                self._queue.written(time.monotonic())
        if self._on_subscribed is not None and self._queue.subscribed:
            on_subscribed, self._on_subscribed = self._on_subscribed, None
            on_subscribed()
        return progress

    def _release_next(self) -> bool:
        with self._outbox_changed:
            if (outgoing := self._queue.pop(time.monotonic())) is not None:
                self._to_outbox(*outgoing)
            return outgoing is not None

    def _write_outbox(self) -> bool:
        progress = False
        while self._protocol.unwritten:
            with self._outbox_changed:
                data = self._protocol.data_to_send(READ_SIZE)
            try:
                written = self._transport.write(data)
            except OSError:
                self.abort()  # reading goes on, and finds the end of the stream after the last message
                break
            with self._outbox_changed:
                self._protocol.data_sent(written)
                if not written:
                    break
                self._outbox_changed.notify_all()
            progress = True
        return progress

    def _flush_or_abort(self) -> None:
        """On a connection that is ending, wait at most CLOSE_TIMEOUT for the server to read something."""
        deadline = Deadline(CLOSE_TIMEOUT)
        while self._protocol.unwritten and not self._flush():
            if deadline.passed:
                self.abort()
            self._wait(deadline.left(), read=False)

    def abort(self) -> None:
        """Drop what is unwritten, and write no more."""
        with self._outbox_changed:
            self._protocol.abort()
            self._queue.clear()
            self._settings.subscriptions.listeners.discard(self._subscription_changed)
            self._outbox_changed.notify_all()

    def _wait(self, timeout: float, *, read: bool) -> None:
        write = self._protocol.unwritten > 0
        if not write:
            timeout = min(timeout, self._queue.due_in(time.monotonic()))
        self._transport.wait(timeout, read=read, write=write)

    # Subscriptions

    def start_subscribing(self, on_subscribed: Callable[[], object]) -> None:
        """Send the source's subscriptions and follow their changes. The I/O thread calls back once all have gone."""
        subscriptions = self._settings.subscriptions
        with self._outbox_changed:
            if self._protocol.state is ConnectionState.OPEN:
                subscriptions.listeners.add(self._subscription_changed)  # before the copy, so that no change is missed
                self._queue.start_subscribing(SubscriptionSync(subscriptions.wanted))
        self._on_subscribed = on_subscribed
        self._flush()

    def _subscription_changed(self, name: str) -> None:
        with self._outbox_changed:
            if self._queue.subscriptions is not None:
                self._queue.subscriptions.note_change(name)
        self._transport.waker.wake()

    def pause_subscribing(self) -> None:
        with self._outbox_changed:
            if self._queue.subscriptions is not None:
                self._queue.subscriptions.paused = True

    def resume_subscribing(self) -> None:
        with self._outbox_changed:
            if self._queue.subscriptions is not None:
                self._queue.subscriptions.resume()
        self._transport.waker.wake()

    # Requests

    @property
    def awaits_reply(self) -> bool:
        return bool(self._requests.waiting)

    def request(self, frame: bytes, request: Request, deadline: Deadline) -> None:
        """Send the frame from any thread, and wait until the request is done or the deadline has passed."""
        try:
            self.send(frame, deadline, request)
            if threading.current_thread() is self.io_thread:
                self._read_until_done(request, deadline)
            else:
                deadline.wait(request.done)
        finally:
            with self._outbox_changed:
                self._requests.waiting.pop(request, None)
                if not request.sent:
                    self._queue.cancel(request)

    def _read_until_done(self, request: Request, deadline: Deadline) -> None:
        """Inside a callback nobody else reads. The other messages are kept for later."""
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
            with self._outbox_changed:  # parsing queues pongs
                batch = self._protocol.next_messages(limit, limit_bytes)
            if batch:
                self._lag.received(batch.size, time.monotonic())
            if not batch or not self._requests.waiting or (batch := self._requests.take_replies(batch)):
                break
        self._flush()
        if self._protocol.ending is not None:
            self._requests.fail_all()
        return batch

    def receive(self, limit: int, limit_bytes: int, timeout: float) -> MessageBatch | None:
        """Read at most once, and return the next messages if there are any. Raises ConnectionEnded after the last."""
        protocol = self._protocol
        began = time.monotonic()
        if batch := self.already_read(limit, limit_bytes):
            self._flush()
            return batch
        with self._outbox_changed:
            if protocol.check_timers():
                self._next_ping = Deadline(self._settings.ping_interval)
        if protocol.ending is not None:
            raise protocol.ending
        self._flush()
        if not (data := self._read()) and protocol.ending is None:
            idle_from = time.monotonic()
            self._wait(min(timeout, protocol.next_timer()), read=True)
            self._lag.waited((now := time.monotonic()) - idle_from, now)
            self.idle_time += now - idle_from
            self._drained_at = now
            data = self._read()
        read_at = time.monotonic()
        protocol.advance(read_at - began)
        if not data:
            return None
        self.heard_at = self._drained_at
        protocol.receive_data(data)
        if not (batch := self._parse(limit, limit_bytes)):
            protocol.advance(time.monotonic() - read_at)  # or a flood of pings would keep idle_timeout from expiring
        return batch

    def _read(self) -> bytes:
        try:
            return self._transport.read(self._read_size)
        except OSError as error:
            self._protocol.receive_eof(str(error))
            self._requests.fail_all()
            return b""

    def until_read_ahead(self) -> float:
        """The seconds until the source lags so much that it must read ahead, or 0 if it does or a reply is due."""
        return 0 if self._requests.waiting else self._lag.until_read_ahead(time.monotonic())

    def receive_without_timeouts(self, limit_bytes: int, timeout: float) -> MessageBatch | None:
        """As :meth:`receive`, for a full buffer: the protocol's timers stand still."""
        if batch := self.already_read(sys.maxsize, limit_bytes):
            self.pause(0)
            return batch
        if self._protocol.ending is not None:
            raise self._protocol.ending
        if data := self._read():
            self._protocol.receive_data(data)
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
            elif self._protocol.ending is None and (data := self._read()):
                self._protocol.receive_data(data)
            else:
                return True
        return False

    def pause(self, timeout: float, *, until_readable: bool = False) -> None:
        """Wait without reading, until the timeout or a wake-up. Queued frames and our pings still go out."""
        if self._next_ping.passed:
            self._next_ping = Deadline(self._settings.ping_interval)
            with self._outbox_changed:
                self._protocol.send_ping()
        if not self._flush():
            self._wait(self._next_ping.left(timeout), read=until_readable)

    # Closing

    def seal_if_idle(self) -> bool:
        """Refuse further sends of other threads, unless a send or a request is still waiting."""
        with self._outbox_changed:
            self._queue.subscriptions = None
            self._sealed = not self._queue.size and not self._requests.waiting
            return self._sealed

    def close(self, code: int, deadline: Deadline) -> None:
        """Write what is queued and the close frame, and give the server a moment to hang up.

        Closing a socket with unread bytes resets it, which can destroy the last frames we sent. So read to the end.
        """
        with self._outbox_changed:
            self._sealed, self._queue.subscriptions = True, None
        self._requests.fail_all()
        last_turn = Deadline(0 if code == frames.ABNORMAL else deadline.left(_LAST_SENDS_TIME))
        while self._queue.size and self._queue.due_in(time.monotonic()) < last_turn.left():
            if not self._flush():
                self._wait(last_turn.left(), read=False)
        with self._outbox_changed:
            self._queue.clear()
            self._protocol.send_close(code)
            self._outbox_changed.notify_all()
        self._flush()
        stalled = Deadline(0 if code == frames.ABNORMAL else CLOSE_TIMEOUT)
        with suppress(OSError):
            while not stalled.passed and not deadline.passed:
                if self._transport.read():
                    self.heard_at = self._drained_at
                else:
                    self._wait(stalled.left(deadline.left()), read=True)
                if self._flush():
                    stalled = Deadline(CLOSE_TIMEOUT)
        self.abort()
        self.io_thread = None  # from now on send() raises in every thread
