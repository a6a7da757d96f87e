"""A connection that is up: its messages go through ``on_frame`` into the buffer, and its heartbeats go out."""

from __future__ import annotations

import math
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from wsqueue.core.deadline import Deadline
from wsqueue.core.service import Run
from wsqueue.errors import Fatal
from wsqueue.websocket import frames
from wsqueue.websocket.buffer import Buffer, Parcel
from wsqueue.websocket.connection import Connection
from wsqueue.websocket.link import Disconnected
from wsqueue.websocket.settings import Settings

T = TypeVar("T")

# However slow on_frame is, its items and the heartbeats wait no longer than this and one more call.
_TURN = 0.02
_UNLIMITED = sys.maxsize
# A server whose pings go unanswered hangs up, and our next frame then makes its kernel destroy all that it still holds
# for us. So a stall that lasts this long, or half of ping_interval, reads on a little.
_LONG_STALL = 10.0
_READ_AHEAD = 8 * 1024 * 1024


def call(name: str, callback: Callable[..., T], *arguments: object) -> T:
    """Run a user's callback. Anything but Fatal that it raises costs only the connection."""
    try:
        return callback(*arguments)
    except (Fatal, Disconnected):
        raise
    except Exception as error:
        # Its text may hold a payload, so only the logged traceback shows that.
        raise Disconnected(f"{name} raised {type(error).__name__}", frames.INTERNAL_ERROR) from error


@dataclass
class Counters:
    upgrades: int = 0
    connections: int = 0  # the upgrades that got through on_connect
    failures: int = 0
    disconnects: int = 0
    timeouts: int = 0
    messages: int = 0
    last_message: float | None = None  # by time.monotonic()


class Pump:
    def __init__(self, run: Run, ws: Connection, buffer: Buffer, settings: Settings, counters: Counters):
        self._run = run
        self._ws = ws
        self._link = ws._link
        self._buffer = buffer
        self._settings = settings
        self._counters = counters
        self._id = uuid.uuid4().hex
        self._heartbeat = settings.heartbeat
        self._next_beat = Deadline(settings.heartbeat_interval if settings.heartbeat else None)
        self._failure: Exception | None = None  # the heartbeat's, kept until the messages in hand are delivered

    def run(self) -> None:
        """Deliver until a stop or a reconnect is asked for. Any other end of the connection is raised."""
        link, stopping = self._link, self._run.stopping
        while True:
            most, budget = self._await_room()
            timeout = self._beat()
            if link.abandoned:
                break
            if stopping.is_set() or self._failure is not None:
                if not (batch := link.parsed(most, budget)):
                    break
            elif not (batch := link.receive(most, budget, timeout)):
                continue
            self._deliver(batch, most)
        if self._failure is not None:
            raise self._failure
        if stopping.is_set():
            self._buffer.end(self._run)
            self._linger()

    def _await_room(self) -> tuple[int, int]:
        """Wait for room in the buffer. A stop waits for nothing: what has been read goes in regardless."""
        patience = Deadline(min(_LONG_STALL, (self._settings.ping_interval or math.inf) / 2))
        while not self._run.stopping.is_set() and not self._link.abandoned:
            if room := self._buffer.room(self._run):
                return room
            if patience.passed:
                spare = self._buffer.max_bytes - self._buffer.fill()[1]
                self._link.read_ahead(min(spare, _READ_AHEAD), self._beat())
            else:
                self._link.hold(patience.left(self._beat()))
        return _UNLIMITED, _UNLIMITED

    def _linger(self) -> None:
        """Stay open while an attached reader drains, so that it can still acknowledge to the feed."""
        while not self._buffer.settled(self._run) and not self._run.deadline.passed and not self._link.abandoned:
            self._link.hold(self._run.deadline.left(self._beat()))

    def _beat(self) -> float:
        """Send the heartbeat if it is due. Returns the seconds until the next."""
        if self._heartbeat is not None and self._next_beat.passed:
            self._next_beat = Deadline(self._settings.heartbeat_interval)
            try:
                call("heartbeat", self._send_heartbeat, self._heartbeat)
            except (Fatal, Disconnected) as error:
                self._failure, self._heartbeat, self._next_beat = error, None, Deadline(None)
                return 0
        return self._next_beat.left()

    def _send_heartbeat(self, make: Callable[[], object]) -> None:
        if not self._link.congested and (data := make()) is not None:
            self._link.write(frames.encode_message(data))

    def _deliver(self, batch: frames.Batch, room: int) -> None:
        arrived = time.time()
        self._counters.messages += len(batch.messages)
        self._counters.last_message = time.monotonic()
        if self._settings.on_frame is None:
            if not self._link.abandoned:
                self._buffer.add(Parcel(batch.messages, self._id, arrived, batch.size))
            return
        messages = iter(batch.messages)
        while call("on_frame", self._take_turn, self._settings.on_frame, messages, room, arrived):
            self._beat()
            self._link.hold(0)
            room, _ = self._await_room()

    def _take_turn(
        self, on_frame: Callable[[Any, Any], object], messages: Iterator[frames.Data], room: int, arrived: float
    ) -> bool:
        """Make one parcel of what ``on_frame`` returns, also if it raises. Returns whether messages may be left."""
        ws, link, clock = self._ws, self._link, time.monotonic
        items: list[Any] = []
        size = 0
        # A reader that saves a cursor would resume after a frame of which a failed generator gave it only a part.
        whole_frames = (reader := self._buffer.reader) is not None and reader.settle_before_connect
        until = clock() + _TURN
        try:
            for message in messages:
                if link.abandoned:
                    break
                made = on_frame(message, ws)
                if made is not None:
                    if not isinstance(made, (list, Iterator)):
                        wrong = f"on_frame must yield items, or return a list or None, not a {type(made).__name__}"
                        raise Disconnected(f"TypeError: {wrong}", frames.INTERNAL_ERROR) from TypeError(wrong)
                    size += message.__sizeof__()
                    items += list(made) if whole_frames else made
                if len(items) >= room or clock() > until:
                    return True
            return False
        finally:
            if items:
                self._buffer.add(Parcel(items, self._id, arrived, size))
