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
from wsqueue.websocket.buffer import Chunk, ItemBuffer
from wsqueue.websocket.connection import Connection
from wsqueue.websocket.driver import ProtocolDriver
from wsqueue.websocket.protocol import ConnectionEnded
from wsqueue.websocket.settings import SourceSettings

T = TypeVar("T")

# After this many seconds of on_frame calls, their items are buffered and a heartbeat that is due is sent.
_TIME_SLICE = 0.02
_UNLIMITED = sys.maxsize
# A server hangs up when its pings go unanswered, and what it had yet to send is lost. So after a stall of this many
# seconds, or half of ping_interval, the source reads ahead to find the pings.
_LONG_STALL = 10.0
_READ_AHEAD = 8 * 1024 * 1024


def call(name: str, callback: Callable[..., T], *arguments: object) -> T:
    """Run a user's callback. Fatal ends the source, and any other exception ends the connection."""
    try:
        return callback(*arguments)
    except (Fatal, ConnectionEnded):
        raise
    except Exception as error:
        # Its text may hold a payload, so only the logged traceback shows that.
        raise ConnectionEnded(f"{name} raised {type(error).__name__}", frames.INTERNAL_ERROR) from error


@dataclass
class SourceCounters:
    upgrades: int = 0
    connections: int = 0  # the upgrades that got through on_connect
    failures: int = 0
    disconnects: int = 0
    timeouts: int = 0
    messages: int = 0
    last_message: float | None = None  # by time.monotonic()


class Receiver:
    def __init__(
        self,
        run: Run,
        ws: Connection,
        driver: ProtocolDriver,
        buffer: ItemBuffer,
        settings: SourceSettings,
        counters: SourceCounters,
    ):
        self._run = run
        self._ws = ws
        self._driver = driver
        self._buffer = buffer
        self._settings = settings
        self._counters = counters
        self._id = uuid.uuid4().hex
        self._heartbeat = settings.heartbeat
        self._next_beat = Deadline(settings.heartbeat_interval if settings.heartbeat else None)
        self._failure: Exception | None = None  # the heartbeat's, kept until the messages in hand are delivered

    def run(self) -> None:
        """Deliver until a stop or a reconnect is asked for. Any other end of the connection is raised."""
        driver, stopping = self._driver, self._run.stopping
        while True:
            limit, limit_bytes = self._await_room()
            timeout = self._heartbeat_if_due()
            if driver.reconnect_requested:
                break
            if stopping.is_set() or self._failure is not None:
                if not (batch := driver.already_read(limit, limit_bytes)):
                    break
            elif not (batch := driver.receive(limit, limit_bytes, timeout)):
                continue
            self._deliver(batch, limit)
        if self._failure is not None:
            raise self._failure
        if stopping.is_set():
            self._buffer.end(self._run)
            self._linger()

    def _await_room(self) -> tuple[int, int]:
        """Wait for room in the buffer. A stop waits for nothing: what has been read goes in regardless."""
        deadline = Deadline(min(_LONG_STALL, (self._settings.ping_interval or math.inf) / 2))
        while not self._run.stopping.is_set() and not self._driver.reconnect_requested:
            if room := self._buffer.room(self._run):
                return room
            if deadline.passed:
                spare = self._buffer.max_bytes - self._buffer.fill()[1]
                self._driver.read_ahead(min(spare, _READ_AHEAD), self._heartbeat_if_due())
            else:
                self._driver.pause(deadline.left(self._heartbeat_if_due()))
        return _UNLIMITED, _UNLIMITED

    def _linger(self) -> None:
        """Stay open while an attached reader drains, so that it can still acknowledge to the feed."""
        while (
            not self._buffer.settled(self._run)
            and not self._run.deadline.passed
            and not self._driver.reconnect_requested
        ):
            self._driver.pause(self._run.deadline.left(self._heartbeat_if_due()))

    def _heartbeat_if_due(self) -> float:
        """Send the heartbeat if it is due. Returns the seconds until the next."""
        if self._heartbeat is not None and self._next_beat.passed:
            self._next_beat = Deadline(self._settings.heartbeat_interval)
            try:
                call("heartbeat", self._send_heartbeat, self._heartbeat)
            except (Fatal, ConnectionEnded) as error:
                self._failure, self._heartbeat, self._next_beat = error, None, Deadline(None)
                return 0
        return self._next_beat.left()

    def _send_heartbeat(self, make: Callable[[], object]) -> None:
        if not self._driver.congested and (data := make()) is not None:
            self._driver.write(frames.encode_message(data))

    def _deliver(self, batch: frames.MessageBatch, room: int) -> None:
        arrived = time.time()
        self._counters.messages += len(batch.messages)
        self._counters.last_message = time.monotonic()
        if self._settings.on_frame is None:
            if not self._driver.reconnect_requested:
                self._buffer.add(Chunk(batch.messages, self._id, arrived, batch.size))
            return
        messages = iter(batch.messages)
        while call("on_frame", self._call_on_frame, self._settings.on_frame, messages, room, arrived):
            self._heartbeat_if_due()
            self._driver.pause(0)
            room, _ = self._await_room()

    def _call_on_frame(
        self, on_frame: Callable[[Any, Any], object], messages: Iterator[frames.Data], room: int, arrived: float
    ) -> bool:
        """Make one chunk of what ``on_frame`` returns, also if it raises. Returns whether messages may be left."""
        ws, driver, clock = self._ws, self._driver, time.monotonic
        items: list[Any] = []
        size = 0
        # A reader that saves a cursor would resume after a frame of which a failed generator gave it only a part.
        whole_frames = (reader := self._buffer.reader) is not None and reader.settle_before_connect
        until = clock() + _TIME_SLICE
        try:
            for message in messages:
                if driver.reconnect_requested:
                    break
                made = on_frame(message, ws)
                if made is not None:
                    if not isinstance(made, (list, Iterator)):
                        wrong = f"on_frame must yield items, or return a list or None, not a {type(made).__name__}"
                        raise ConnectionEnded(f"TypeError: {wrong}", frames.INTERNAL_ERROR) from TypeError(wrong)
                    size += message.__sizeof__()
                    items += list(made) if whole_frames else made
                if len(items) >= room or clock() > until:
                    return True
            return False
        finally:
            if items:
                self._buffer.add(Chunk(items, self._id, arrived, size))
