"""An ingest's work while it leads: it takes the source's items, stores them batch by batch, and acknowledges them."""

from __future__ import annotations

import logging
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any, TypeVar

from wsqueue.core import checks
from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.errors import DatabaseUnavailable, Fatal, SourceClosed
from wsqueue.ingest.backlog import Backlog
from wsqueue.ingest.batcher import Batcher, IngestBatch, Interruption
from wsqueue.ingest.checkpoint import CheckpointTracker, CheckpointUpdate
from wsqueue.ingest.continuity import Continuity
from wsqueue.ingest.election import Election
from wsqueue.ingest.event_time import EventClock
from wsqueue.ingest.id_log import IdLog, IdLogEntry
from wsqueue.ingest.redrive import Redriver
from wsqueue.ingest.report import IngestReporter
from wsqueue.ingest.settings import IngestSettings
from wsqueue.messaging import codec
from wsqueue.messaging.row import DEDUPE_ID, ERROR
from wsqueue.websocket.callbacks import retry_delay
from wsqueue.websocket.chunk import Chunk
from wsqueue.websocket.frames import BadMessage
from wsqueue.websocket.identity import DUPLICATE
from wsqueue.websocket.reader import BufferReader

log = logging.getLogger(__name__)

T = TypeVar("T")

# The leader takes whole chunks, so that it stops where a frame does, and no more once it has this many bytes.
_TAKE_BYTES = 2**20
# How long redriven letters may hold up the feed at a stretch.
_REDRIVE_TIME = 0.1
# A callback that holds up the feed for this many seconds by asking to be called again gets a warning.
_WARN_AFTER = 10.0


class Leader:
    """While the database stores one batch, the next is being made. A quiet feed's item waits for nothing."""

    def __init__(
        self,
        settings: IngestSettings,
        election: Election,
        reader: BufferReader,
        report: IngestReporter,
        wakeup: threading.Event,
    ):
        self.reader = reader
        self.pending = 0  # items taken from the source and not yet committed
        self._settings = settings
        self._election = election
        self._report = report
        self._wakeup = wakeup  # set when the election has changed
        self._batcher = Batcher(settings.name, settings.converter, settings.position, settings.logs_ids)
        self._redriver = Redriver(settings, reader)
        self._taken: deque[Chunk] = deque()  # the pending items
        self._sent: IngestBatch | None = None  # staged and not yet confirmed
        self._connection: str | None = None  # the one that the tracker follows
        self._tracker: CheckpointTracker | None = None
        self._warn_at = Deadline(None)  # about the callback that is being retried
        self._continuity = None if settings.resumes else Continuity(settings, election, reader, report)
        self._id_log = IdLog(settings) if settings.logs_ids else None
        self._ids: list[str | None] = []  # with an id log, those of the pending items that are in no batch yet
        self._skipped = 0  # the duplicates among the staged batch's items, which gave no records
        self._event_clock = None if settings.event_time is None else EventClock(settings.name, settings.event_time)
        self._lag: float | None = None

    @property
    def lag(self) -> float | None:
        """The seconds from the latest event to its commit, or for which the oldest pending item has waited if more."""
        if self._event_clock is not None:
            with suppress(IndexError):
                waited = time.time() - self._taken[0].arrived
                return waited if self._lag is None else max(self._lag, waited)
        return self._lag

    def take_over(self, backlog: Backlog) -> None:
        """Begin with what this ingest has read as a standby."""
        assert self._continuity is not None and self._id_log is not None
        self._continuity.take_over(backlog, self._until_available(self._id_log.load), self._until_available)

    def finish(self) -> None:
        """Call this after :meth:`run` has returned and the source has closed its connection."""
        if self._continuity is not None:
            self._continuity.finish()

    def run(self) -> None:
        """Store items until the source ends. Raises LeadershipLost, BatchesLost or a fatal error."""
        continuity = self._continuity
        while True:
            self._election.check()
            if continuity is not None and continuity.gap_has_ended:
                self._commit()
                continuity.settle_gap(self._until_available)
            redriving = self._election.redriven and self._redrive()
            try:
                chunks = self.reader.get(sys.maxsize, _TAKE_BYTES, 0 if self._sent or redriving else LONGEST_WAIT)
            except queue.Empty:
                self._commit()
                self.reader.done()
                if continuity is not None:
                    with suppress(DatabaseUnavailable):
                        continuity.idle()
                continue
            except Exception as error:
                self._commit()
                self.reader.done()
                if isinstance(error, SourceClosed):
                    return
                raise
            self._taken += chunks
            self.pending += sum(len(chunk.items) for chunk in chunks)
            self._store(chunks)

    def put_back(self) -> None:
        """Return the pending items to the source's buffer."""
        self.reader.put_back(self._taken)
        self._taken.clear()
        self.pending = 0

    def _store(self, chunks: list[Chunk]) -> None:
        for connection, group in groupby(chunks, attrgetter("connection")):
            same = list(group)
            continuity, coverage = self._continuity, same[0].coverage
            if continuity is not None and coverage is not None and coverage is not continuity.coverage:
                self._commit()
                continuity.follow(coverage, same[0].arrived, self._until_available)
            if self._id_log is not None:
                same = self._mark_duplicates(same, self._id_log)
            if self._settings.resumes and connection != self._connection:
                self._commit()
                [saved] = self._query("SELECT * FROM wsqueue.resume_point(%s)", self._settings.name)
                self._connection, self._tracker = connection, CheckpointTracker(*saved)
            for step in self._batcher.batches(same, self._tracker):
                if isinstance(step, Interruption):
                    self._commit()
                    self._wait_or_raise(step)
                else:
                    self._send(step)

    def _mark_duplicates(self, chunks: list[Chunk], id_log: IdLog) -> list[Chunk]:
        if not id_log.loaded:
            self._until_available(id_log.load)
        chunks = list(map(id_log.mark_duplicates, chunks))
        for chunk in chunks:
            self._ids += chunk.ids or repeat(None, len(chunk.items))
        return chunks

    def _log_entry(self, count: int) -> tuple[IdLogEntry, int]:
        """The entry for the next ``count`` items, and how many of them are duplicates."""
        if self._id_log is None or self._continuity is None:
            return IdLogEntry(), 0
        ids, self._ids = self._ids[:count], self._ids[count:]
        new = list(filter(None, ids))
        after_gap = bool(new) and self._continuity.take_after_gap()
        kept, own_ids = self._settings.source.hold_limits.ids, self._settings.converter.own_ids
        skipped = ids.count(DUPLICATE) if len(new) < count else 0
        return IdLogEntry(codec.dumps_plain(new), len(new), kept, after_gap, own_ids), skipped

    def _last_chunk(self, count: int) -> Chunk:
        """That of the last of the first ``count`` pending items."""
        for chunk in self._taken:
            if (count := count - len(chunk.items)) <= 0:
                break
        return chunk

    def _send(self, batch: IngestBatch) -> None:
        update = CheckpointUpdate()
        if self._tracker is not None:
            update = self._tracker.advance(batch.marks, batch.next_position, self._known_ids)
        entry, skipped = self._log_entry(len(batch.items))
        only_repeats = not batch.records and (skipped > 0 or any(mark.repeat for mark in batch.marks))
        caught_up_at = self._last_chunk(len(batch.items) + (len(self._sent.items) if self._sent else 0)).caught_up_at
        statement = self._election.prepare(batch.records, update, entry, caught_up_at, only_repeats=only_repeats)
        self._commit()
        self._election.stage(statement)
        self._sent, self._skipped = batch, skipped

    def _known_ids(self, ids: list[str]) -> Collection[str]:
        """Those of the dedupe ids that the queue will have seen once the batch under way has committed."""
        scope = (self._settings.queue, self._settings.stream is not None)
        sql = "SELECT wsqueue.known_ids(wsqueue.dedupe_scope(%s, %s), %s)"
        try:
            [(known,)] = self._settings.broker.database.query(sql, (*scope, ids))
        except DatabaseUnavailable:
            self._commit()  # on a full server, that batch may have the only connection
            [(known,)] = self._query(sql, *scope, ids)
        under_way = self._sent.records.column(DEDUPE_ID) if self._sent else []
        return {*known, *set(ids).intersection(under_way)}

    def _commit(self) -> None:
        """Wait for the staged batch to commit, and send it again for as long as the database is away."""
        batch, self._sent = self._sent, None
        if batch is None:
            return
        stored, lost = self._until_available(self._election.confirm)
        if lost:
            self._report.batches_lost(lost)
        last = self._release(len(batch.items))
        dead = len(batch.records) - batch.records.column(ERROR).count(None)
        duplicates = len(batch.records) - stored + sum([len(mark.records) for mark in batch.marks if mark.repeat])
        duplicates += self._skipped
        if self._continuity is not None:
            self._continuity.caught_up_at = last.caught_up_at
        if stored or not duplicates:
            self._report.last_item_at = last.arrived
        self._report.stored(stored - dead, duplicates, dead)
        if self._settings.on_stored is not None:
            self._acknowledge(batch, self._settings.on_stored)
        if stored and self._event_clock is not None and (moment := self._event_clock.latest(batch.items)) is not None:
            self._lag = time.time() - moment

    def _release(self, count: int) -> Chunk:
        """Forget the first ``count`` pending items. Returns the chunk of the last."""
        self.pending -= count
        while True:
            chunk = self._taken.popleft()
            if count < len(chunk.items):
                self._taken.appendleft(chunk.part(count, len(chunk.items)))
            count -= len(chunk.items)
            if count <= 0:
                return chunk

    def _acknowledge(self, batch: IngestBatch, on_stored: Callable[[Any], object]) -> None:
        errors = []
        for item in batch.items:
            failures = 0
            while type(item) is not BadMessage:
                try:
                    checks.ran("on_stored", on_stored(item))
                    break
                except Exception as error:
                    failures += 1
                    if (delay := retry_delay(error, failures)) is None and not isinstance(error, Fatal):
                        errors.append(error)
                        break
                    self._wait_or_raise(Interruption(error, delay, failures))
        if errors:
            name = self._settings.name
            log.error("on_stored failed for %d items of the ingest %r", len(errors), name, exc_info=errors[0])

    def _wait_or_raise(self, interruption: Interruption) -> None:
        error, delay, failures = interruption
        if delay is None:
            raise error
        if failures == 1:
            self._warn_at = Deadline(0 if isinstance(error, DatabaseUnavailable) else _WARN_AFTER)
        if self._warn_at.left() <= delay:
            self._warn_at = Deadline(None)
            self._report.held_up(error)
        due = Deadline(delay)
        while not due.passed:
            self._election.check()
            self._wakeup.wait(due.left())
            self._wakeup.clear()

    def _redrive(self) -> bool:
        """Work on redriven letters for a moment. Returns whether more may be waiting."""
        self._commit()
        deadline = Deadline(_REDRIVE_TIME)
        while not deadline.passed:
            if (result := self._redriver.redrive_next()) is None:
                self._election.redriven = False
                return False
            self._report.stored(*result)
        return True

    def _query(self, sql: str, *values: object) -> list[Any]:
        return self._until_available(lambda: self._settings.broker.database.query(sql, values))

    def _until_available(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                result = attempt()
            except DatabaseUnavailable as error:
                time.sleep(self._report.outage.failed(error))
            else:
                self._report.outage.succeeded()
                return result
