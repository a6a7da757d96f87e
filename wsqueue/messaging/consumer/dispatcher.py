"""A running consumer: one thread that claims, and the pool that it feeds."""

from __future__ import annotations

import logging
import math
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from wsqueue.core.service import Run
from wsqueue.errors import DatabaseUnavailable
from wsqueue.events import Events
from wsqueue.messaging.consumer.claims import Lease
from wsqueue.messaging.consumer.executor import Handling, Worker
from wsqueue.messaging.consumer.prefetch import TICK, Pace
from wsqueue.messaging.consumer.quarantine import Solitude
from wsqueue.messaging.consumer.settings import Settings
from wsqueue.postgres.connections import Row
from wsqueue.postgres.database import Database

log = logging.getLogger(__name__)

#: Messages that have not started this long after their claim are given back, for other consumers and a new choice.
FRESH_FOR = 1.0


class Batch(NamedTuple):
    """One claim. Every worker helps to empty ``lines``, so a slow message holds up only its own line."""

    lease: Lease
    lines: deque[list[Row]]
    fresh_until: float

    def take(self, least: int) -> list[Row]:
        """Whole lines, until they come to ``least`` messages or none is left."""
        rows: list[Row] = []
        try:
            while len(rows) < least:
                rows += self.lines.popleft()
        except IndexError:
            pass
        return rows


class Dispatcher(Run):
    def __init__(
        self, database: Database, settings: Settings, events: Events, handling: Callable[[threading.Event], Handling]
    ):
        super().__init__(f"consumer-{settings.queue}")
        self._database = database
        self._settings = settings
        self._events = events
        self.handling = handling(self.stopping)
        self._workers = [Worker() for _ in range(settings.concurrency)]
        self._leases_lost = 0
        self.connected = True
        self._pace = Pace(settings.concurrency, settings.batch_size, settings.poll_interval)
        self._inbox: queue.Queue[Batch | None] = queue.Queue()
        self._batches: list[Batch] = []
        self._unfed: list[Batch] = []  # those that the workers have not been told of
        self._busy: set[Worker] = set()
        self._news = threading.Event()  # ends the claiming thread's wait
        self._called = False  # something says that there may be messages
        self._worker_freed = False  # so the reports should go now: they may free a line
        self._solitude = Solitude()
        self._unsubscribe = database.listener.subscribe(f"queue:{settings.queue}", self.poll_now)
        try:
            self.lease = self._enrol()
        except BaseException:
            self._unsubscribe()
            raise

    def _enrol(self) -> Lease:
        lease = Lease(self._database, self._settings, self.poll_now)
        lease.enrol(prove=True)
        return lease

    def poll_now(self) -> None:
        self._called = True
        self._news.set()

    def wake(self) -> None:
        self._news.set()

    def counts(self) -> Counter[str]:
        handled = sum(worker.handled for worker in self._workers)
        return Counter(handled=handled, leases_lost=self._leases_lost, **self.handling.counts)

    def left(self) -> str:
        running = sum(len(attempt.rows) for attempt in [*self.handling.running, *self.handling.timed_out])
        unreported = "; the database has yet to hear of others" if self.lease.unsent else ""
        return f"{running} messages are still being handled{unreported}. What is not acknowledged will come again"

    def work(self) -> None:
        try:
            for number, worker in enumerate(self._workers, 1):
                self.spawn(f"worker-{number}", partial(self._serve, worker))
            while not (self.stopping.is_set() and len(self._busy) <= len(self.handling.timed_out) and self._leave()):
                self._step()
        finally:
            for _ in self._workers:
                self._inbox.put(None)
            self._solitude.leave()
            self.lease.close()
            self._unsubscribe()

    def _serve(self, worker: Worker) -> None:
        """A worker's thread."""
        least = self._settings.batch_size or 1
        while (batch := self._inbox.get()) is not None:
            if not batch.lines:
                continue
            self._busy.add(worker)
            try:
                while rows := batch.take(least):
                    self.handling.work(worker, batch.lease, rows, batch.fresh_until)
            finally:
                self._busy.discard(worker)
                self._worker_freed = True
                self._news.set()

    def _step(self) -> None:
        """Exchange with the database if it is time to, or else wait."""
        self._news.clear()
        now = time.monotonic()
        self.handling.time_out(now)
        self._recall(stale_at=math.inf if self.stopping.is_set() else now)
        freed, self._worker_freed = self._worker_freed, False
        self.lease.gather_reports()
        if self._called:
            self._called = False
            self._pace.note_call(now)
        want, startable = self._appetite()
        reports = self.lease.has_reports
        urgent = (reports and freed) or self.lease.alarmed or self._solitude.may_start(len(self.lease.held))
        wait = self._pace.next_exchange(want=want > 0, reports=reports, urgent=urgent) - now
        if wait <= 0:
            self._try(lambda: self._exchange(want, startable))
        else:
            self._feed_workers()
            self._news.wait(min(wait, TICK) if self.lease.held or self._busy else wait)

    def _appetite(self) -> tuple[int, int]:
        """How many messages to claim, and how many of those could start at once."""
        held = len(self.lease.held)
        if self.stopping.is_set() or self.lease.unsure or (held and (self._solitude or self._settings.ordered)):
            return 0, 0
        self._pace.measure(sum(w.seen for w in self._workers), sum(w.busy_time for w in self._workers))
        waiting = sum(len(batch.lines) for batch in self._batches)
        startable = self._pace.startable(len(self._workers) - len(self._busy), waiting)
        return self._pace.want(startable, len(self._batches), held), startable

    def _recall(self, stale_at: float = math.inf) -> None:
        """Give back what no worker has taken, of the batches that are stale at that time, or of all."""
        for batch in self._batches:
            if batch.lines and batch.fresh_until <= stale_at:
                self._pace.forget()
                while rows := batch.take(1):
                    batch.lease.give_back(rows)
        self._batches = [batch for batch in self._batches if batch.lines]
        if stale_at == math.inf:
            self.lease.give_back(self._solitude.pop())

    def _try(self, talk: Callable[[], object]) -> bool:
        """Talk to the database, and outlast its absence."""
        try:
            talk()
        except DatabaseUnavailable as error:
            self._pace.note_failure(time.monotonic())
            if self.connected:
                self.connected = False
                log.warning("the consumer of %r waits for the database: %s", self._settings.queue, error)
                self._events.emit("consumer.disconnected", queue=self._settings.queue, reason=str(error))
            return False
        if not self.connected:
            self.connected = True
            log.info("the consumer of %r has the database again", self._settings.queue)
            self._events.emit("consumer.reconnected", queue=self._settings.queue)
        return True

    def _exchange(self, want: int, startable: int) -> None:
        if self.lease.lost:
            self._start_afresh()
        alone = self._solitude.inside and bool(self.lease.held)
        rows, outcome, next_due = self.lease.exchange(want, startable, alone=alone, sent=self._feed_workers)
        now = time.monotonic()
        self._pace.note_answer(now, len(rows), more=len(rows) >= want or outcome == "again", next_due=next_due)
        if not alone:
            self._solitude.leave()
        if outcome in ("paused", "lost"):
            self._recall()
        elif outcome == "alone":
            self._solitude.waiting = rows
        elif rows := self._solitude.pop() if alone else rows:
            self._line_up(rows, now)

    def _line_up(self, rows: list[Row], now: float) -> None:
        lines: dict[object, list[Row]] = {}
        line_of = self.handling.line_of
        for row in rows:
            lines.setdefault(line_of(row), []).append(row)
        self._pace.note_claim(len(rows), len(lines))
        batch = Batch(self.lease, deque(lines.values()), now + FRESH_FOR)
        self._batches.append(batch)
        self._unfed.append(batch)

    def _feed_workers(self) -> None:
        """Done only once the next exchange is on its way, if one follows at once.

        Busy workers keep the GIL for milliseconds at a time, and the server would sit idle until they had finished.
        """
        for batch in self._unfed:
            for _ in range(min(len(batch.lines), len(self._workers))):
                self._inbox.put(batch)
        self._unfed.clear()

    def _start_afresh(self) -> None:
        """Others have taken our messages. Handlers that still run on them can no longer commit."""
        self._recall()
        self.lease.close()
        self.lease = self._enrol()
        self._leases_lost += 1
        log.warning("the consumer of %r lost its lease, and what it had is delivered again", self._settings.queue)
        self._events.emit("consumer.lease_lost", queue=self._settings.queue)

    def _leave(self) -> bool:
        """Report and sign off. With something to report, keep trying until a little after ``stop`` has given up."""
        self._recall()
        if self.lease.lost:
            return True
        self.lease.gather_reports()
        if not self.lease.unsent:
            with suppress(DatabaseUnavailable):
                self.lease.exchange(leaving=True, timeout=2)
            return True
        due = self._pace.next_exchange(urgent=True) <= time.monotonic()
        return (due and self._try(lambda: self.lease.exchange(leaving=True))) or time.monotonic() > self.deadline.at + 1
