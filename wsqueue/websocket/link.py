"""An open connection's protocol: reading messages, writing frames, pings, and the close.

The thread that made the link does all of its I/O. Other threads only add frames to the outbox and ring the alarm.
However the link ends, the messages that were read before the end are handed out first.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from contextlib import suppress

from wsqueue.core import fork
from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.errors import ConnectError
from wsqueue.websocket import frames
from wsqueue.websocket.frames import Batch
from wsqueue.websocket.handshake import Upgrade
from wsqueue.websocket.liveness import Liveness
from wsqueue.websocket.settings import Settings
from wsqueue.websocket.wire import BLOCK, Wire

#: Senders wait while this much is unwritten.
OUTBOX_LIMIT = 1024 * 1024
#: How long a close waits for a server that does nothing.
CLOSE_TIMEOUT = 0.5
# A block can inflate a thousandfold, and a stop keeps all of it.
_COMPRESSED_BLOCK = 32 * 1024


class Disconnected(ConnectError):
    """The end of a connection, with its close code and the setting whose time ran out, if one did."""

    def __init__(self, reason: str, code: int = frames.ABNORMAL, timeout: str | None = None):
        super().__init__(reason)
        self.code = code
        self.timeout = timeout


class Link:
    def __init__(self, wire: Wire, upgrade: Upgrade, settings: Settings):
        self.subprotocol = upgrade.subprotocol
        self.owner = threading.current_thread()
        self.abandoned = False  # a reconnect was asked for
        self._wire = wire
        self._settings = settings
        self._block = _COMPRESSED_BLOCK if upgrade.deflate else BLOCK
        self._parser = frames.Parser(settings.max_message_size, deflate=upgrade.deflate)
        self._parser.feed(upgrade.rest)
        self._progress = 0
        self._ahead: deque[frames.Data] = deque()  # parsed during a stall, and not handed out yet
        self._ahead_size = 0
        self._liveness = Liveness(settings.ping_interval, settings.ping_timeout, settings.idle_timeout)
        self._next_ping = Deadline(settings.ping_interval)  # for the times when we are not listening
        self._ending: Disconnected | None = None
        self._owed_pong: bytes | None = None
        self._room = threading.Condition()  # guards _outbox and _writable
        self._outbox = bytearray()
        self._writable = True
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._room = threading.Condition()
        self._writable = False
        self.owner = threading.Thread()

    def abandon(self) -> None:
        self.abandoned = True
        self._wire.alarm.ring()

    def send(self, frame: bytes, deadline: Deadline) -> None:
        """Queue a frame from any thread, waiting while the outbox is full."""
        if threading.current_thread() is self.owner:
            # A callback's reply to a server that has gone must not cost the messages that are still to be read.
            while self.congested:
                self._refuse_after(deadline)
                if self._wire.stopping.is_set() or self.abandoned:
                    self._flush_or_give_up()
                else:
                    self.hold(deadline.left())
            self.write(frame)
            return
        with self._room:
            while self.congested:
                self._refuse_after(deadline)
                self._room.wait(deadline.left(LONGEST_WAIT))
            if not self._writable:
                raise ConnectError(f"{self._settings.name} cannot send: the connection has ended")
            was_empty = not self._outbox
            self._outbox += frame
            if was_empty:  # otherwise the link's thread is waiting to write already
                self._wire.alarm.ring()

    def _flush_or_give_up(self) -> None:
        """A connection that is ending waits no longer for a server that does not read than its close would."""
        patience = Deadline(CLOSE_TIMEOUT)
        while self._outbox and not self._flush():
            if patience.passed:
                self._stop_writing()
            self._wire.wait(patience.left(), read=False, write=True)

    def _refuse_after(self, deadline: Deadline) -> None:
        if deadline.passed:
            raise ConnectError(f"{self._settings.name} cannot send: the server is not reading")

    @property
    def congested(self) -> bool:
        return len(self._outbox) >= OUTBOX_LIMIT

    def write(self, frame: bytes) -> None:
        """Send from the link's own thread, without waiting."""
        with self._room:
            if self._writable:
                self._outbox += frame
        self._flush()

    def _flush(self) -> bool:
        """Write what the socket takes. Returns whether it took anything."""
        some = False
        while self._outbox:
            with self._room:
                chunk = self._outbox[:BLOCK]
            try:
                written = self._wire.write(chunk)
            except OSError:
                self._stop_writing()  # reading goes on, and meets the end after the last message
                break
            if not written:
                break
            some = True
            with self._room:
                del self._outbox[:written]
                self._room.notify_all()
                if self._owed_pong is not None and not self.congested and self._writable:
                    self._outbox += frames.encode(frames.PONG, self._owed_pong)
                    self._owed_pong = None
        self._liveness.wrote(some=some, everything=not self._outbox)
        return some

    def _stop_writing(self) -> None:
        with self._room:
            self._writable = False
            self._outbox.clear()
            self._room.notify_all()

    def _ping(self) -> None:
        self._next_ping = Deadline(self._settings.ping_interval)
        if not self.congested:
            self.write(frames.encode(frames.PING, b""))

    def parsed(self, most: int, budget: int) -> Batch | None:
        """The next messages among the bytes that have been read already."""
        if not self._ahead:
            return self._parse(most, budget)
        messages: list[frames.Data] = []
        size = 0
        while self._ahead and len(messages) < most and size < budget:
            messages.append(self._ahead.popleft())
            size += messages[-1].__sizeof__()
        self._ahead_size -= size
        return Batch(messages, size)

    def _parse(self, most: int, budget: int) -> Batch | None:
        while self._ending is None:
            try:
                found = self._parser.parse(most, budget)
            except frames.ProtocolError as error:
                self._ending = Disconnected(str(error), error.code)
                break
            if self._progress != self._parser.progress:
                self._progress = self._parser.progress
                self._liveness.got_data()
            if isinstance(found, frames.Close):
                said = f": {found.reason!r}" if found.reason else ""
                self._ending = Disconnected(f"the server closed the connection with {found.code}{said}", found.code)
            elif not isinstance(found, frames.Ping):
                return found
            elif self.congested:
                self._owed_pong = found.payload  # answering only the latest is allowed, and bounds the outbox
            else:
                self.write(frames.encode(frames.PONG, found.payload))
        return None

    def receive(self, most: int, budget: int, timeout: float) -> Batch | None:
        """Take one step towards the next messages. Returns None early for the alarm, and raises Disconnected."""
        began = time.monotonic()
        self._flush()
        if batch := self.parsed(most, budget):
            return batch
        if self._ending is None and (late := self._liveness.timeout()):
            self._ending = Disconnected(late.reason, timeout=late.setting)
        if self._ending is not None:
            raise self._ending
        if self._liveness.wants_ping():
            self._ping()
        if not (block := self._read()):
            self._wire.wait(min(timeout, self._liveness.quiet_for()), read=True, write=bool(self._outbox))
            block = self._read()
        read_at = time.monotonic()
        self._liveness.listened(read_at - began)
        if not block:
            return None
        self._liveness.heard()
        self._parser.feed(block)
        if not (batch := self.parsed(most, budget)):
            self._liveness.listened(time.monotonic() - read_at)  # or a flood of pings would stop the idle clock
        return batch

    def _read(self) -> bytes:
        try:
            return self._wire.read(self._block)
        except OSError as error:
            self._ending = Disconnected(f"the connection was lost: {error}")
            raise self._ending from None

    def read_ahead(self, budget: int, timeout: float) -> None:
        """As :meth:`hold`, but take one step in setting aside ``budget`` bytes of messages, answering pings."""
        if self._ending is not None or self._ahead_size >= budget:
            self.hold(timeout)
        elif batch := self._parse(BLOCK, budget - self._ahead_size):
            self._ahead += batch.messages
            self._ahead_size += batch.size
        elif self._ending is None:
            with suppress(Disconnected):  # raised again after the last message
                if block := self._read():
                    self._liveness.heard()
                    self._parser.feed(block)
                else:
                    self.hold(timeout, until_readable=True)

    def hold(self, timeout: float, *, until_readable: bool = False) -> None:
        """Wait without reading, until the alarm at the latest. Frames and pings still go out."""
        if self._next_ping.passed:
            self._ping()
        if not self._flush():
            self._wire.wait(self._next_ping.left(timeout), read=until_readable, write=bool(self._outbox))

    def close(self, code: int, deadline: Deadline) -> None:
        """Write what is queued, say goodbye, and give the server a moment to hang up.

        Closing a socket with unread bytes resets it, which can destroy the last frames we sent. So read to the end.
        """
        with self._room:
            if self._writable:
                self._outbox += frames.encode_close(frames.COMING_BACK if code == frames.ABNORMAL else code)
            self._writable = False
            self._room.notify_all()
        self._flush()
        patience = Deadline(0 if code == frames.ABNORMAL else CLOSE_TIMEOUT)
        with suppress(OSError):
            while not patience.passed and not deadline.passed:
                if not self._wire.read():
                    self._wire.wait(patience.left(deadline.left()), read=True, write=bool(self._outbox))
                if self._flush():
                    patience = Deadline(CLOSE_TIMEOUT)
        self._stop_writing()
        self.owner = threading.Thread()  # from now on a send fails in every thread
