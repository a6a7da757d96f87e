"""The protocol of an open connection: pings, pongs, timeouts and closing. It has no socket, thread, lock or clock.

The caller reports what happened (bytes arrived, bytes were written, time passed), and asks for the messages that have
arrived and the bytes to write. However the connection ends, the messages before the end are returned first.

The two directions end separately. :attr:`Protocol.ending` says why no more messages will come, and
:attr:`Protocol.state` says what may still be sent::

    OPEN --send_close()--> CLOSING --abort()--> CLOSED
      '------------------abort()------------------^
"""

from __future__ import annotations

import enum

from wsqueue.errors import ConnectError
from wsqueue.websocket import encoding, frames
from wsqueue.websocket.keepalive import Keepalive
from wsqueue.websocket.parser import Parser

#: With this many bytes unwritten, the connection is congested.
OUTBOX_LIMIT = 1024 * 1024


class ConnectionEnded(ConnectError):
    """The end of a connection, with its close code and the setting whose time ran out, if one did."""

    def __init__(self, reason: str, code: int = frames.ABNORMAL, timeout: str | None = None):
        super().__init__(reason)
        self.code = code
        self.timeout = timeout


class ConnectionState(enum.Enum):
    OPEN = enum.auto()  # frames can be queued
    CLOSING = enum.auto()  # our close frame is queued, and nothing may follow it
    CLOSED = enum.auto()  # nothing more is written


OPEN = ConnectionState.OPEN  # looking up a member is slow before Python 3.12


class Protocol:
    def __init__(self, parser: Parser, keepalive: Keepalive):
        self.state = ConnectionState.OPEN
        self.ending: ConnectionEnded | None = None
        self._parser = parser
        self._keepalive = keepalive
        self._progress = parser.progress
        self.outbox = bytearray()  # the bytes to write. Only this class changes it
        self._deferred_pong: bytes | None = None  # the payload of the latest ping that came during congestion

    # Receiving

    def read_space(self, size: int) -> memoryview:
        """Where to put the next ``size`` bytes. It is longer while a large message is arriving."""
        return self._parser.space(size)

    def data_read(self, count: int) -> None:
        """Report how many bytes were put into :meth:`read_space`."""
        self._keepalive.received_bytes()
        self._parser.filled(count)

    def receive_data(self, data: bytes) -> None:
        """Copy bytes that were read elsewhere."""
        self.read_space(len(data))[: len(data)] = data
        self.data_read(len(data))

    def receive_eof(self, reason: str) -> None:
        """Report that the stream has ended. Call it only once :meth:`next_messages` has returned None."""
        self.ending = self.ending or ConnectionEnded(f"the connection was lost: {reason}")

    def next_messages(self, limit: int, limit_bytes: int) -> frames.MessageBatch | None:
        """The next messages among the bytes received. Pings on the way are answered, and a close sets ``ending``."""
        while self.ending is None:
            try:
                found = self._parser.parse(limit, limit_bytes)
            except frames.ProtocolError as error:
                self.ending = ConnectionEnded(str(error), error.code)
                break
            if self._progress != self._parser.progress:
                self._progress = self._parser.progress
                self._keepalive.received_data()
            if isinstance(found, frames.Close):
                said = f": {found.reason!r}" if found.reason else ""
                self.ending = ConnectionEnded(f"the server closed the connection with {found.code}{said}", found.code)
            elif not isinstance(found, frames.Ping):
                return found
            elif self.congested:
                self._deferred_pong = found.payload  # RFC 6455 allows answering only the latest, which bounds memory
            else:
                self.send_frame(encoding.encode(frames.PONG, found.payload))
        return None

    # Sending

    @property
    def congested(self) -> bool:
        return len(self.outbox) >= OUTBOX_LIMIT

    def send_frame(self, frame: bytes) -> bool:
        """Queue an encoded frame. Returns False, and queues nothing, unless the state is OPEN."""
        if self.state is not OPEN:
            return False
        self.outbox += frame
        return True

    def send_ping(self) -> None:
        if not self.congested:
            self.send_frame(encoding.encode(frames.PING, b""))

    def send_close(self, code: int) -> None:
        """Queue the close frame behind all others. 1006 may not be sent, and becomes the code for a reconnect."""
        if self.send_frame(encoding.encode_close(frames.RECONNECTING if code == frames.ABNORMAL else code)):
            self.state = ConnectionState.CLOSING

    def abort(self) -> None:
        """Drop what is unwritten, and write no more. Receiving goes on."""
        self.state = ConnectionState.CLOSED
        self.outbox.clear()
        self._keepalive.wrote(some=False, everything=True)

    def data_to_send(self, limit: int) -> bytearray:
        """The next bytes to write. They stay queued until :meth:`data_sent` counts them."""
        return self.outbox[:limit]

    def data_sent(self, count: int) -> None:
        """Report how many bytes the socket took, which may be none."""
        del self.outbox[:count]
        if self._deferred_pong is not None and not self.congested:
            self.send_frame(encoding.encode(frames.PONG, self._deferred_pong))
            self._deferred_pong = None
        self._keepalive.wrote(some=count > 0, everything=not self.outbox)

    # Time

    def advance(self, seconds: float) -> None:
        """Report time that was spent listening to the server."""
        self._keepalive.advance(seconds)

    def check_timers(self) -> bool:
        """Set ``ending`` if a timeout has expired, or else queue a ping if one is due. Returns whether one was due."""
        if self.ending is None and (expired := self._keepalive.expired()):
            self.ending = ConnectionEnded(expired.reason, timeout=expired.setting)
        if self.ending is not None or not self._keepalive.ping_due():
            return False
        self.send_ping()
        return True

    def next_timer(self) -> float:
        """The seconds of listening until :meth:`check_timers` has something to do."""
        return self._keepalive.next_timer()
