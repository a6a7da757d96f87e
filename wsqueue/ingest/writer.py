"""An ingest's thread: it waits for the lead, and then stores the source's items batch by batch."""

from __future__ import annotations

import logging
import queue as queues
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wsqueue.core import checks
from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import Outage
from wsqueue.core.service import Run
from wsqueue.errors import DatabaseUnavailable, SourceClosed
from wsqueue.events import Events
from wsqueue.ingest.batcher import Batcher, IngestBatch
from wsqueue.ingest.election import Election, LeadershipLost
from wsqueue.messaging.broker import Broker
from wsqueue.websocket.buffer import BufferReader
from wsqueue.websocket.source import WebSocketSource

log = logging.getLogger(__name__)

# A batch is whole chunks, so that it ends where a frame does. It takes no more of them once it has this many bytes.
_BATCH_BYTES = 2**20
_SOURCE_STOP = 5.0  # the seconds to wait for the source once its items are no longer wanted


@dataclass(frozen=True)
class IngestSettings:
    broker: Broker
    source: WebSocketSource
    queue: str
    name: str
    batcher: Batcher
    on_stored: Callable[[Any], object] | None


class Writer(Run):
    """Stands by, leads, and if it is deposed stands by again."""

    def __init__(self, ingest: IngestSettings, counts: Counter[str], events: Events):
        super().__init__(f"ingest-{ingest.name}")
        self.pending = 0  # items taken from the source and not yet committed
        self.last_item_at = 0.0
        self.outage = Outage(self._on_outage, self._on_recovery)
        self._counts = counts
        self._events = events
        self.reader: BufferReader | None = None  # while it leads
        self._ingest = ingest
        self._wakeup = threading.Event()
        database = ingest.broker.database
        database.prepare()  # so that a wrong DSN refuses the start
        self._unsubscribe = database.listener.subscribe(f"ingest:{ingest.name}", self._wakeup.set)

    def wake(self) -> None:
        self._wakeup.set()
        if reader := self.reader:
            reader.stop_source(self.deadline)

    def left(self) -> str:
        unstored = self.pending + self._ingest.source.stats()["buffered"]
        return f"{unstored} items are not stored yet. It goes on trying for as long as this process lives"

    def _emit(self, name: str, **data: object) -> None:
        self._events.emit(f"ingest.{name}", name=self._ingest.name, queue=self._ingest.queue, **data)

    def work(self) -> None:
        ingest = self._ingest
        try:
            while not self.stopping.is_set():
                election = Election(
                    ingest.broker.database, ingest.broker.publisher, ingest.name, ingest.queue, self._wakeup.set
                )
                try:
                    if self._stand_by(election) and self._lead(election):
                        return
                finally:
                    election.end()
        finally:
            self._unsubscribe()

    def _stand_by(self, election: Election) -> bool:
        """Wait for the lead. Returns False if the stop came first."""
        announced = False
        while not self.stopping.is_set():
            with suppress(DatabaseUnavailable):
                if election.try_lead():
                    return True
                if not announced:
                    announced = True
                    log.warning("the ingest %r stands by, unconnected: another of that name writes", self._ingest.name)
                    self._emit("standby")
            self._wakeup.wait()
            self._wakeup.clear()
        return False

    def _lead(self, election: Election) -> bool:
        """Run the source and store its items. Returns True at the source's end, and False when deposed."""
        source = self._ingest.source
        reader = source.attach_reader(settle_before_connect=self._ingest.batcher.position is not None)
        try:
            log.info("the ingest %r leads", self._ingest.name)
            source.start()
            self.reader = reader
            self._emit("leader")
            if self.stopping.is_set():
                self.wake()
            self._write(election, reader)
        except LeadershipLost:
            self._end_source(reader)
            dropped, self.pending = self.pending + reader.discard(), 0
            log.warning("the ingest %r was deposed, and drops %d items that it had read", self._ingest.name, dropped)
            self._emit("deposed", dropped=dropped)
            return False
        finally:
            self._end_source(reader)
        return True

    def _end_source(self, reader: BufferReader) -> None:
        self.reader = None
        reader.stop_source(Deadline(_SOURCE_STOP))  # first, or the detached source would connect again
        reader.close()
        self._ingest.source.stop(_SOURCE_STOP)

    def _write(self, election: Election, reader: BufferReader) -> None:
        """While the database stores one batch, the next is being made. A quiet feed's item waits for nothing."""
        sent: IngestBatch | None = None
        while not election.deposed:
            try:
                chunks = reader.get(sys.maxsize, _BATCH_BYTES, timeout=0 if sent else 0.5)
            except Exception as error:
                if sent:
                    self._commit(election, sent)
                    sent = None
                reader.done()
                if isinstance(error, queues.Empty):
                    continue
                if isinstance(error, SourceClosed):
                    return
                raise
            self.pending += sum(len(chunk.items) for chunk in chunks)
            self.last_item_at = chunks[-1].arrived
            for batch in self._ingest.batcher.batches(chunk[:3] for chunk in chunks):
                statement = election.prepare(batch.records, batch.checkpoint)
                if sent:
                    self._commit(election, sent)
                election.stage(statement)
                del statement  # or it would stay in memory until the next batch
                sent = batch
        raise LeadershipLost

    def _commit(self, election: Election, batch: IngestBatch) -> None:
        """Wait for the staged batch to commit, and send it again for as long as the database is away."""
        while True:
            try:
                stored = election.confirm()
                break
            except DatabaseUnavailable as error:
                time.sleep(self.outage.failed(error))
        self.outage.succeeded()
        duplicates = len(batch.records) - stored
        self._counts.update(stored=stored - batch.dead, duplicates=duplicates, dead=batch.dead, batches=1)
        self.pending -= len(batch.items)
        self._emit("stored", count=stored - batch.dead, dead=batch.dead)
        if self._ingest.on_stored is not None:
            self._acknowledge(batch, self._ingest.on_stored)

    def _on_outage(self, error: Exception) -> None:
        log.warning("the ingest %r holds its items until the database is back: %s", self._ingest.name, error)
        self._emit("disconnected", reason=str(error))

    def _on_recovery(self) -> None:
        log.info("the ingest %r has the database again", self._ingest.name)
        self._emit("reconnected")

    def _acknowledge(self, batch: IngestBatch, on_stored: Callable[[Any], object]) -> None:
        errors = []
        for item in batch.items:
            try:
                checks.ran("on_stored", on_stored(item))
            except Exception as error:
                errors.append(error)
        if errors:
            log.error(
                "on_stored failed for %d items of the ingest %r", len(errors), self._ingest.name, exc_info=errors[0]
            )
