"""The sending half of a connection: any thread queues frames, and the connection's own thread writes them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from wsqueue.core import fork
from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.errors import ConnectError
from wsqueue.websocket.locks import held_by_this_thread
from wsqueue.websocket.protocol import OPEN, OUTBOX_LIMIT, Protocol
from wsqueue.websocket.replies import PendingRequests, Request
from wsqueue.websocket.send_queue import Outgoing, SendQueue
from wsqueue.websocket.settings import SourceSettings
from wsqueue.websocket.subscriptions import SubscriptionSync
from wsqueue.websocket.transport import Transport

_WRITE_SIZE = 256 * 1024


class SendRefused(ConnectError):
    """The connection had ended, so the frame was not sent."""


class FrameWriter:
    def __init__(self, transport: Transport, protocol: Protocol, settings: SourceSettings):
        self._transport = transport
        self._protocol = protocol
        self._settings = settings
        self._queue = SendQueue(settings.send_interval)
        self._sealed = False  # whether other threads may send no more
        self._on_subscribed: Callable[[], object] | None = None  # until it has been called
        self._make_lock()
        fork.register(self._after_fork)

    def _make_lock(self) -> None:
        #: Guards the protocol's state and outbox, the send queue and the requests.
        self.lock = threading.RLock()
        self._has_room = threading.Condition(self.lock)
        self.requests = PendingRequests(self.lock)

    def _after_fork(self) -> None:
        self._make_lock()
        self.abort()

    def locked_by_this_thread(self) -> bool:
        return held_by_this_thread(self._has_room)

    # Queueing

    @property
    def full(self) -> bool:
        return self._protocol.congested or self._queue.size >= OUTBOX_LIMIT

    def no_room(self) -> ConnectError:
        """The error for a send whose timeout has passed."""
        cause = "the server is not reading" if self._protocol.congested else "too much is waiting for send_interval"
        return ConnectError(f"{self._settings.name} cannot send: {cause}")

    def send(self, frame: bytes, timeout: float | None, request: Request | None) -> None:
        """Queue a frame from another thread than the connection's, waiting while too much is unwritten."""
        try:
            with self.lock:
                backlog = len(self._protocol.outbox) + self._queue.size
                if backlog >= OUTBOX_LIMIT:
                    self._await_room(Deadline(timeout))
                    backlog = 0  # it may all have been written meanwhile
                if self._sealed or not self.enqueue(frame, request):
                    raise SendRefused(f"{self._settings.name} cannot send: the connection has ended")
            if not backlog or request:  # otherwise the connection's thread is already waiting to write
                self._transport.waker.wake()
        except BaseException:  # Ctrl-C may have come after the frame was queued, and later sends rely on this wake-up
            self._transport.waker.wake()
            raise

    def _await_room(self, deadline: Deadline) -> None:
        while self.full:
            if deadline.passed:
                raise self.no_room()
            self._has_room.wait(deadline.left(LONGEST_WAIT))

    def enqueue(self, frame: bytes, request: Request | None) -> bool:
        """With the lock held, queue a frame whatever the room. Returns False if the connection has ended."""
        protocol, queue = self._protocol, self._queue
        if protocol.state is not OPEN or (request and protocol.ending):
            return False
        held_back = queue.interval or queue.waiting
        if request is not None:
            request.sent = not held_back
            self.requests.waiting[request] = None
        if held_back:
            queue.push(Outgoing(frame, request))
            return True
        return protocol.send_frame(frame)

    def forget(self, request: Request) -> None:
        """Stop waiting for the reply, and take the frame back unless it has gone."""
        with self.lock:
            self.requests.waiting.pop(request, None)
            if not request.sent:
                self._queue.cancel(request)

    # Writing, which only the connection's thread does

    def write_now(self, frame: bytes) -> None:
        """Send without waiting, and whatever ``send_interval`` says."""
        with self.lock:
            self._protocol.send_frame(frame)
        self.flush()

    def flush(self) -> bool:
        """Write what is due and the socket takes. Returns whether it took anything."""
        progress = self._write_outbox()
        if self._queue.waiting:
            while not self._protocol.outbox and self._release_next():
                progress = self._write_outbox() or progress
                self._queue.written(time.monotonic())
        if self._on_subscribed is not None and self._queue.subscribed:
            on_subscribed, self._on_subscribed = self._on_subscribed, None
            on_subscribed()
        return progress

    def _release_next(self) -> bool:
        with self.lock:
            if (outgoing := self._queue.pop(time.monotonic())) is not None:
                self._protocol.send_frame(outgoing.frame)
                if outgoing.request is not None:
                    outgoing.request.sent = True
            return outgoing is not None

    def _write_outbox(self) -> bool:
        progress = False
        while self._protocol.outbox:
            with self.lock:
                data = self._protocol.data_to_send(_WRITE_SIZE)
            try:
                written = self._transport.write(data)
            except OSError:
                self.abort()  # reading goes on, and finds the end of the stream after the last message
                break
            with self.lock:
                self._protocol.data_sent(written)
                if not written:
                    break
                self._has_room.notify_all()
            progress = True
        return progress

    def wait(self, timeout: float, *, read: bool) -> bool:
        """As :meth:`Transport.wait`, but no longer than until something can be written."""
        write = bool(self._protocol.outbox)
        if not write and self._queue.waiting:
            timeout = min(timeout, self._queue.due_in(time.monotonic()))
        return self._transport.wait(timeout, read=read, write=write)

    # Subscriptions

    def start_subscribing(self, on_subscribed: Callable[[], object]) -> None:
        """Send the source's subscriptions and follow their changes. :meth:`flush` calls back once all have gone."""
        subscriptions = self._settings.subscriptions
        with self.lock:
            if self._protocol.state is OPEN:
                subscriptions.listeners.add(self._subscription_changed)  # before the copy, so that no change is missed
                self._queue.start_subscribing(SubscriptionSync(subscriptions.wanted))
        self._on_subscribed = on_subscribed
        self.flush()

    def _subscription_changed(self, name: str) -> None:
        with self.lock:
            if self._queue.subscriptions is not None:
                self._queue.subscriptions.note_change(name)
        self._transport.waker.wake()

    def pause_subscribing(self) -> bool:
        """Returns whether any change has yet to be sent."""
        with self.lock:
            if (subscriptions := self._queue.subscriptions) is None:
                return False
            subscriptions.paused = True
            return bool(subscriptions.changed)

    def resume_subscribing(self) -> None:
        with self.lock:
            if self._queue.subscriptions is not None:
                self._queue.subscriptions.resume()
        self._transport.waker.wake()

    # Closing

    def seal_if_idle(self) -> bool:
        """Refuse further sends of other threads, unless a send or a request is still waiting."""
        with self.lock:
            self._queue.subscriptions = None
            self._sealed = not self._queue.size and not self.requests.waiting
            return self._sealed

    def close(self, code: int, deadline: Deadline) -> None:
        """Queue the close frame, after the sends that ``send_interval`` lets through before the deadline."""
        with self.lock:
            self._sealed, self._queue.subscriptions = True, None
        self.requests.fail_all()
        while self._queue.size and self._queue.due_in(time.monotonic()) < deadline.left():
            if not self.flush():
                self.wait(deadline.left(), read=False)
        with self.lock:
            self._queue.clear()
            self._protocol.send_close(code)
            self._has_room.notify_all()
        self.flush()

    def abort(self) -> None:
        """Drop what is unwritten, and write no more."""
        with self.lock:
            self._protocol.abort()
            self._queue.clear()
            self._settings.subscriptions.listeners.discard(self._subscription_changed)
            self._has_room.notify_all()
