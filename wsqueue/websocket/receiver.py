"""A connection that is up: its messages go through ``on_frame`` into the buffer, and its heartbeats go out."""

from __future__ import annotations

import logging
import math
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from itertools import repeat
from typing import Any

from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.core.service import Run
from wsqueue.errors import ConnectError, Fatal
from wsqueue.websocket import encoding, frames
from wsqueue.websocket.buffer import ItemBuffer
from wsqueue.websocket.callbacks import ITEM_SOURCES, call, retry_delay, wrong_result
from wsqueue.websocket.chunk import Chunk
from wsqueue.websocket.frames import BadMessage
from wsqueue.websocket.identity import Identifier
from wsqueue.websocket.lag import READ_AHEAD
from wsqueue.websocket.protocol import ConnectionEnded
from wsqueue.websocket.reader import BufferReader
from wsqueue.websocket.report import SourceReporter
from wsqueue.websocket.rotation import TICK, ConnectAttempt, Role, Rotator
from wsqueue.websocket.settings import SourceSettings

log = logging.getLogger(__name__)

# After this many seconds of on_frame calls, their items are buffered and a heartbeat that is due is sent.
_TIME_SLICE = 0.02
# Where gaps are reported, no wait is longer. What the driver knows of a quiet feed's times is this much behind.
_LONGEST_TICK = 0.25
_UNLIMITED = sys.maxsize


class Receiver:
    def __init__(
        self,
        run: Run,
        attempt: ConnectAttempt,
        rotator: Rotator,
        buffer: ItemBuffer,
        settings: SourceSettings,
        report: SourceReporter,
    ):
        assert attempt.ws is not None and attempt.driver is not None
        self._run = run
        self._attempt = attempt
        self._ws = attempt.ws
        self._driver = attempt.driver
        self._rotator = rotator
        self._buffer = buffer
        self._settings = settings
        self._counters = report.counters
        self._report_bad_message = report.bad_message
        self._id = uuid.uuid4().hex
        self._identifier = None if settings.item_id is None else Identifier(settings.name, settings.item_id)
        reports_gaps = self._identifier is not None or (buffer.reader is not None and buffer.reader.for_ingest)
        self._longest_tick = _LONGEST_TICK if reports_gaps else math.inf
        self._heartbeat = settings.heartbeat
        self._next_beat = Deadline(settings.heartbeat_interval if settings.heartbeat else None)
        self._failure: Exception | None = None  # ends the connection once the messages already read are delivered
        self._reading_ahead = False  # whether the buffer is over its limit of items

    def run(self) -> None:
        """Deliver until a stop or a reconnect is asked for. Any other end of the connection is raised."""
        driver, stopping = self._driver, self._run.stopping
        while True:
            limit, limit_bytes = self._await_room()
            timeout = self._run_timers()
            if driver.reconnect_requested:
                break
            if stopping.is_set() or self._failure is not None:
                if not (batch := driver.already_read(limit, limit_bytes)):
                    break
            elif self._reading_ahead:
                # The timeouts stand still, so wake up now and then to see whether they run again.
                if not (batch := driver.receive_without_timeouts(limit_bytes, min(timeout, LONGEST_WAIT))):
                    continue
            elif not (batch := driver.receive(limit, limit_bytes, timeout)):
                continue
            self._deliver(batch, limit)
        if self._failure is not None:
            raise self._failure
        if stopping.is_set() and self._attempt.role is Role.CURRENT:
            self._buffer.end(self._run)
            self._linger()

    def _await_room(self) -> tuple[int, int]:
        """Wait until items and bytes may be added, and return how many. After a stop, all that was read is added."""
        driver = self._driver
        while not self._run.stopping.is_set() and not driver.reconnect_requested:
            if self._attempt.role is Role.CANDIDATE:
                if room := self._rotator.room():
                    return room
                driver.pause(min(TICK, self._run_timers()))
                continue
            if room := self._buffer.room(self._run):
                self._reading_ahead = False
                return room
            if wait := driver.until_read_ahead():
                driver.pause(min(wait, self._run_timers()))
            elif spare := self._buffer.read_ahead_room(self._run, for_reply=driver.awaits_reply):
                self._reading_ahead = True
                return _UNLIMITED, spare
            else:
                driver.pause(self._run_timers())
        return _UNLIMITED, _UNLIMITED

    def _linger(self) -> None:
        """Stay open while an attached reader drains, so that it can still acknowledge to the feed."""
        run, driver = self._run, self._driver
        while not self._buffer.settled(run) and not run.deadline.passed and not driver.reconnect_requested:
            timeout = run.deadline.left(self._run_timers())
            if not driver.awaits_reply:
                driver.pause(timeout)
            else:
                with suppress(ConnectionEnded):
                    driver.receive_without_timeouts(READ_AHEAD, timeout)  # the stop has ended the items

    def _run_timers(self) -> float:
        """Do what is due. Returns the seconds until something is again."""
        due_in = min(self._heartbeat_if_due(), self._longest_tick)
        return due_in if self._identifier is None else min(due_in, self._rotator.tick(self._attempt))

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
            self._driver.writer.write_now(encoding.encode_message(data))

    def _deliver(self, batch: frames.MessageBatch, room: int) -> None:
        arrived = time.time()
        self._counters.messages += len(batch.messages)
        self._counters.last_message = time.monotonic()
        if batch.bad:
            for message in batch.messages:
                if isinstance(message, BadMessage):
                    self._report_bad_message(message.error, str(message.error))
        if self._settings.on_frame is None:
            if not self._driver.reconnect_requested:
                self._add(batch.messages, arrived, batch.size)
            return
        messages = iter(batch.messages)
        while self._call_on_frame(self._settings.on_frame, messages, room, arrived):
            self._keep_alive(0)
            room, _ = self._await_room()
        self._answer_pings()

    def _keep_alive(self, timeout: float) -> None:
        """Between calls of ``on_frame``, send the heartbeat, our pings and the answers to the server's."""
        self._answer_pings()
        self._driver.pause(min(timeout, self._run_timers()))

    def _answer_pings(self) -> None:
        """If ``on_frame`` is what makes the source lag, read ahead of it."""
        if not self._driver.until_read_ahead() and not self._run.stopping.is_set():
            self._driver.read_ahead(self._buffer.read_ahead_room(self._run, for_reply=self._driver.awaits_reply))

    def _call_on_frame(
        self, on_frame: Callable[[Any, Any], Any], messages: Iterator[Any], room: int, arrived: float
    ) -> bool:
        """Call ``on_frame`` for one time slice, and buffer the items. Returns whether messages may be left."""
        reader = self._buffer.reader
        ingest = reader if reader is not None and reader.for_ingest else None
        ws, driver, clock = self._ws, self._driver, time.monotonic
        items: list[Any] = []
        origins: list[Any] = []
        size = 0
        until = clock() + _TIME_SLICE
        try:
            with ingest.on_frame_lock if ingest else self._rotator.on_frame_lock if self._identifier else nullcontext():
                for message in messages:
                    if driver.reconnect_requested:
                        return False
                    try:
                        made = [message] if ingest and type(message) is BadMessage else on_frame(message, ws)
                        if made is not None:
                            if not isinstance(made, ITEM_SOURCES):
                                raise wrong_result(made)
                            size += message.__sizeof__()
                            if not ingest:
                                items += made
                            elif made := list(made):  # all of a message's items or none, since it may be redriven
                                items += made
                                origins.append(message)
                                if len(made) > 1:
                                    origins += repeat(None, len(made) - 1)
                    except Fatal:
                        raise
                    except Exception as error:
                        failure = error
                        break
                    if len(items) >= room or clock() > until:
                        return True
                else:
                    return False
        finally:
            if items:
                self._add(items, arrived, size, origins or None)
        self._on_frame_failed(message, failure, ingest, arrived)
        return True

    def _on_frame_failed(self, message: Any, error: Exception, ingest: BufferReader | None, arrived: float) -> None:
        """The failure costs only this message. For an Ingest it is tried again if that may help, or else kept."""
        driver, failures = self._driver, 1
        items: list[Any] | None = None
        while items is None and ingest and ingest.attached and (delay := retry_delay(error, failures)) is not None:
            if failures == 1:
                log.warning("%s will call on_frame again: it raised %s", self._settings.name, type(error).__name__)
            failures += 1
            due = Deadline(delay)
            self._keep_alive(0)
            while not due.passed and ingest.attached and not driver.reconnect_requested:
                self._keep_alive(due.left(LONGEST_WAIT))
            if driver.reconnect_requested:
                return
            try:
                items = ingest.call_on_frame(message, self._ws)
            except Fatal:
                raise
            except Exception as again:
                error = again
        if items is None:
            self._report_bad_message(error, f"on_frame raised {type(error).__name__}")
            items = [BadMessage(message, error)] if ingest else []
            if isinstance(error, ConnectError) and driver.congested:
                # Its send timed out. Without this, on_frame would wait as long for every further message.
                driver.writer.abort()
                self._failure = self._failure or ConnectionEnded("the server is not reading")
        if items:
            origins = [message, *repeat(None, len(items) - 1)]
            self._add(items, arrived, message.__sizeof__(), origins)

    def _add(self, items: list[Any], arrived: float, size: int, origins: list[Any] | None = None) -> None:
        lag = max(0.0, arrived - self._driver.progress.caught_up_at)
        if self._identifier is None:
            chunk = Chunk(items, self._id, arrived, size, origins, self._attempt.coverage, None, lag)
            self._buffer.add(self._run, chunk)
            return
        ids, fatal = self._identifier.identify(items)
        count = len(ids)
        while fatal and origins and origins[count] is None:  # all of a message's items or none
            count -= 1
        if count:
            chunk = Chunk(items, self._id, arrived, size, origins, None, ids, lag)
            self._rotator.add(self._attempt, chunk.part(0, count))
        if fatal:
            raise fatal
