"""Writing a feed to a queue: the one place where the two meet."""

from __future__ import annotations

import itertools
import logging
import queue as queues
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from wsqueue.core import checks
from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import RECONNECT
from wsqueue.core.service import Run, Service
from wsqueue.errors import DatabaseUnavailable, SourceClosed
from wsqueue.ingest.batcher import Batch, Batcher, Transform
from wsqueue.ingest.election import Deposed, Term
from wsqueue.messaging.broker import Broker
from wsqueue.messaging.message import Key
from wsqueue.websocket.buffer import Reader
from wsqueue.websocket.source import WebSocketSource

log = logging.getLogger(__name__)

# A batch is whole parcels, so that it ends where a frame does. It takes no more of them once it has this many bytes.
_BATCH_BYTES = 2**20
_SOURCE_STOP = 5.0  # for a source whose items are of no more use


class Ingest(Service):
    """Writes the items of ``source`` to ``queue``, in order. It starts and stops the source.

    :param name: names the feed's checkpoint. Of all ingests with one name one writes, and the others stand by.
    :param transform: turns an item into a :class:`Message`, a list of them, or None.
    :param key: gives an item's key, for the messages that have none of their own.
    :param position: gives an item's cursor in the feed, or None. The latest is saved with each batch.
    :param on_stored: is called with each item after its batch has committed.
    """

    latest_run: _Writer | None

    def __init__(
        self,
        broker: Broker,
        source: WebSocketSource,
        queue: str,
        *,
        name: str,
        transform: Transform | None = None,
        key: Callable[[Any], Key | None] | None = None,
        position: Callable[[Any], Any] | None = None,
        on_stored: Callable[[Any], object] | None = None,
    ):
        super().__init__()
        self.broker = checks.instance("broker", broker, Broker)
        self.source = checks.instance("source", source, WebSocketSource)
        self.queue = checks.name("queue", queue)
        self.name = checks.name("name", name)
        if position is not None and source.overflow != "block":
            raise ValueError("with position, the source needs overflow='block', or the checkpoint would pass its drops")
        self._batcher = Batcher(name, broker.publisher, transform, key, position)
        self._on_stored = checks.optional_function("on_stored", on_stored)
        self._counts = Counter(stored=0, duplicates=0, dead=0, batches=0)

    def _new_run(self) -> _Writer:
        return _Writer(self)

    def stats(self) -> dict[str, Any]:
        """What this ingest has done, and what it is doing."""
        run = self.latest_run
        return {
            **self._counts,
            "pending": run.pending if run else 0,
            "leader": bool(run and run.reader),
            "connected": bool(run and run.connected and not run.ended.is_set()),
            "last_item_age": time.time() - run.last_item_at if run and run.last_item_at else None,
        }

    def __repr__(self) -> str:
        return f"<Ingest {self.name!r} into {self.queue!r}, {'running' if self.running else 'stopped'}>"


class _Writer(Run):
    """Stands by, leads, and if it is deposed stands by again."""

    def __init__(self, ingest: Ingest):
        super().__init__(f"ingest-{ingest.name}")
        self.pending = 0  # items taken from the source and not yet committed
        self.last_item_at = 0.0
        self.connected = True
        self.reader: Reader | None = None  # while it leads
        self._ingest = ingest
        self._news = threading.Event()
        database = ingest.broker.database
        database.prepare()  # so that a wrong DSN refuses the start
        self._unsubscribe = database.listener.subscribe(f"ingest:{ingest.name}", self._news.set)

    def wake(self) -> None:
        self._news.set()
        if reader := self.reader:
            reader.stop_source(self.deadline)

    def left(self) -> str:
        unstored = self.pending + self._ingest.source.stats()["buffered"]
        return f"{unstored} items are not stored yet. It goes on trying for as long as this process lives"

    def _emit(self, name: str, **data: object) -> None:
        self._ingest.events.emit(f"ingest.{name}", name=self._ingest.name, queue=self._ingest.queue, **data)

    def work(self) -> None:
        ingest = self._ingest
        try:
            while not self.stopping.is_set():
                term = Term(ingest.broker.database, ingest.broker.publisher, ingest.name, ingest.queue, self._news.set)
                try:
                    if self._stand_by(term) and self._lead(term):
                        return
                finally:
                    term.end()
        finally:
            self._unsubscribe()

    def _stand_by(self, term: Term) -> bool:
        """Wait for the lead. Returns False if the stop came first."""
        announced = False
        while not self.stopping.is_set():
            with suppress(DatabaseUnavailable):
                if term.ask():
                    return True
                if not announced:
                    announced = True
                    log.warning("the ingest %r stands by, unconnected: another of that name writes", self._ingest.name)
                    self._emit("standby")
            self._news.wait()
            self._news.clear()
        return False

    def _lead(self, term: Term) -> bool:
        """Run the source and store its items. Returns True at the source's end, and False when deposed."""
        source = self._ingest.source
        reader = source._reader(settle_before_connect=self._ingest._batcher.position is not None)
        try:
            log.info("the ingest %r leads", self._ingest.name)
            source.start()
            self.reader = reader
            self._emit("leader")
            if self.stopping.is_set():
                self.wake()
            self._write(term, reader)
        except Deposed:
            self._end_source(reader)
            dropped, self.pending = self.pending + reader.discard(), 0
            log.warning("the ingest %r was deposed, and drops %d items that it had read", self._ingest.name, dropped)
            self._emit("deposed", dropped=dropped)
            return False
        finally:
            self._end_source(reader)
        return True

    def _end_source(self, reader: Reader) -> None:
        self.reader = None
        reader.stop_source(Deadline(_SOURCE_STOP))  # first, or the detached source would connect again
        reader.close()
        self._ingest.source.stop(_SOURCE_STOP)

    def _write(self, term: Term, reader: Reader) -> None:
        """While the database stores one batch, the next is being made. A quiet feed's item waits for nothing."""
        sent: Batch | None = None
        while not term.deposed:
            try:
                parcels = reader.get(sys.maxsize, _BATCH_BYTES, timeout=0 if sent else 0.5)
            except Exception as error:
                if sent:
                    self._settle(term, sent)
                    sent = None
                reader.done()
                if isinstance(error, queues.Empty):
                    continue
                if isinstance(error, SourceClosed):
                    return
                raise
            self.pending += sum(len(parcel.items) for parcel in parcels)
            self.last_item_at = parcels[-1].arrived
            for batch in self._ingest._batcher.batches(parcel[:3] for parcel in parcels):
                statement = term.prepare(batch.records, batch.checkpoint)
                if sent:
                    self._settle(term, sent)
                term.stage(statement)
                del statement  # or a quiet feed would keep it
                sent = batch
        raise Deposed

    def _settle(self, term: Term, batch: Batch) -> None:
        """See the staged batch through to its commit, however long the database stays away."""
        for failures in itertools.count(1):
            try:
                stored = term.confirm()
                break
            except DatabaseUnavailable as error:
                if self.connected:
                    self.connected = False
                    log.warning(
                        "the ingest %r holds its items until the database is back: %s", self._ingest.name, error
                    )
                    self._emit("disconnected", reason=str(error))
                time.sleep(RECONNECT(failures))
        if not self.connected:
            self.connected = True
            log.info("the ingest %r has the database again", self._ingest.name)
            self._emit("reconnected")
        duplicates = len(batch.records) - stored
        self._ingest._counts.update(stored=stored - batch.dead, duplicates=duplicates, dead=batch.dead, batches=1)
        self.pending -= len(batch.items)
        self._emit("stored", count=stored - batch.dead, dead=batch.dead)
        if self._ingest._on_stored is not None:
            self._acknowledge(batch, self._ingest._on_stored)

    def _acknowledge(self, batch: Batch, on_stored: Callable[[Any], object]) -> None:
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
