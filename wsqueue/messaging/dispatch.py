"""A running consumer: one thread that claims, and the pool that it feeds."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from wsqueue import forks
from wsqueue.backoff import Backoff
from wsqueue.errors import DatabaseUnavailable
from wsqueue.events import Events
from wsqueue.messaging.handling import Handling, Worker
from wsqueue.messaging.lease import Answer, Lease
from wsqueue.messaging.message import ID
from wsqueue.messaging.pace import Pace
from wsqueue.messaging.settings import Settings
from wsqueue.postgres.connections import Row
from wsqueue.postgres.database import Database
from wsqueue.service import Run

log = logging.getLogger(__name__)

#: Messages that have not started this long after their claim are given back, for other consumers and a new choice.
FRESH_FOR = 1.0
#: While it has messages, the consumer reports on them at least this often.
TICK = 0.05
_RECONNECT = Backoff(initial=0.05, maximum=1)


class _LastChance:
    """The one place in this process for a message that may be killing it, so that a death has one suspect."""

    def __init__(self) -> None:
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self.lock = threading.Lock()


_last_chance = _LastChance()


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
        self.workers = [Worker() for _ in range(settings.concurrency)]
        self.leases_lost = 0
        self.connected = True
        self._pace = Pace(settings.concurrency, settings.batch_size, settings.poll_interval)
        self._inbox: queue.Queue[Batch | None] = queue.Queue()
        self._batches: list[Batch] = []
        self._busy: set[Worker] = set()
        self._news = threading.Event()  # ends the claiming thread's wait
        self._called = False  # something says that there may be messages
        self._poll_at = 0.0
        self._failures = 0  # exchanges that failed in a row
        self._wants_solitude = False  # the next message is on its last chance
        self._alone = False  # we hold _last_chance
        self._unsubscribe = database.listener.subscribe(f"queue:{settings.queue}", self.poll_now)
        try:
            self.lease = self._enrol()
        except BaseException:
            self._unsubscribe()
            raise

    def _enrol(self) -> Lease:
        lease = Lease(self._database, self._settings, self.poll_now)
        lease.enrol()
        return lease

    def poll_now(self) -> None:
        self._called = True
        self._news.set()

    def wake(self) -> None:
        self._news.set()

    def left(self) -> str:
        running = sum(len(attempt.rows) for attempt in self.handling.running.copy())
        unreported = "; the database has yet to hear of others" if self.lease.has_reports else ""
        return f"{running} messages are still being handled{unreported}. What is not acknowledged will come again"

    def work(self) -> None:
        try:
            for number, worker in enumerate(self.workers, 1):
                self.spawn(f"worker-{number}", partial(self._serve, worker))
            while not (self.stopping.is_set() and not self._busy and self._leave()):
                self._step()
        finally:
            for _ in self.workers:
                self._inbox.put(None)
            self._leave_solitude()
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
                self._news.set()

    def _step(self) -> None:
        """Exchange with the database if there is a reason to, or else wait for one."""
        self._news.clear()
        now = time.monotonic()
        self.handling.time_out(now)
        self._recall(lambda batch: now >= batch.fresh_until or self.stopping.is_set())
        if self._called and not self._failures:
            self._called, self._poll_at = False, now
            self._pace.note_activity(now)

        self._pace.measure(sum(w.seen for w in self.workers), sum(w.busy_time for w in self.workers))
        waiting = sum(len(batch.lines) for batch in self._batches)
        startable = self._pace.startable(len(self.workers) - len(self._busy), waiting)
        want = self._pace.want(startable, len(self._batches), len(self.lease.held) - len(self.lease.done))
        occupied = (self._alone or self._settings.ordered) and (self._batches or self.handling.running)
        if occupied or self.stopping.is_set():
            want = 0

        reasons = self.lease.has_reports or self.lease.lost
        if (now >= self._poll_at and (want or reasons)) or (reasons and not self._failures):
            self._try(lambda: self._exchange(want, startable))
        else:
            wait = self._poll_at - now if want or self._failures else self._settings.poll_interval
            self._news.wait(max(0.001, min(wait, TICK) if self.lease.held or self._busy else wait))

    def _recall(self, stale: Callable[[Batch], bool]) -> None:
        """Give back the lines of stale batches that no worker has taken."""
        for batch in self._batches:
            if batch.lines and stale(batch):
                self._pace.forget()
                while rows := batch.take(1):
                    batch.lease.given_back.extend(row[ID] for row in rows)
        self._batches = [batch for batch in self._batches if batch.lines]

    def _try(self, talk: Callable[[], object]) -> bool:
        """Talk to the database, and outlast its absence."""
        try:
            talk()
        except DatabaseUnavailable as error:
            self._failures += 1
            self._poll_at = time.monotonic() + _RECONNECT(self._failures)
            if self.connected:
                self.connected = False
                log.warning("the consumer of %r waits for the database: %s", self._settings.queue, error)
                self._events.emit("consumer.disconnected", queue=self._settings.queue, reason=str(error))
            return False
        self._failures = 0
        if not self.connected:
            self.connected = True
            log.info("the consumer of %r has the database again", self._settings.queue)
            self._events.emit("consumer.reconnected", queue=self._settings.queue)
        return True

    def _exchange(self, want: int, startable: int) -> None:
        if self.lease.lost:
            self._start_afresh()
        self.lease.gather_reports()
        empty_handed = not self.lease.held and not self.handling.running
        if self._alone and empty_handed:
            self.lease.exchange()  # the database must know that the message is over before another one runs
            self._leave_solitude()
        if self._wants_solitude and empty_handed and want:
            self._alone = _last_chance.lock.acquire(blocking=False)
        answer = self.lease.exchange(
            0 if self._alone and not empty_handed else want, startable, alone=self._alone and empty_handed
        )
        if self._alone and empty_handed and not (answer.rows and answer.outcome == "alone"):
            self._leave_solitude()
        self._act_on(answer, want)

    def _act_on(self, answer: Answer, want: int) -> None:
        now = time.monotonic()
        if answer.outcome == "paused":
            self._recall(lambda batch: True)
        if answer.rows:
            self._pace.note_activity(now)
            self._hand_out(answer.rows, now)
        newly_solitary = answer.outcome == "alone" and not self._wants_solitude
        if want:
            self._wants_solitude = answer.outcome == "alone"
        more = len(answer.rows) >= want or answer.outcome == "again" or newly_solitary
        self._poll_at = now if more else self._pace.next_poll(now, answer.next_due)

    def _hand_out(self, rows: list[Row], now: float) -> None:
        lines: dict[object, list[Row]] = {}
        line_of = self.handling.line_of
        for row in rows:
            lines.setdefault(line_of(row), []).append(row)
        self._pace.note_claim(len(rows), len(lines))
        batch = Batch(self.lease, deque(lines.values()), now + FRESH_FOR)
        self._batches.append(batch)
        for _ in range(min(len(lines), len(self.workers))):
            self._inbox.put(batch)

    def _leave_solitude(self) -> None:
        if self._alone:
            self._alone = False
            _last_chance.lock.release()

    def _start_afresh(self) -> None:
        """Others have taken our messages. Handlers that still run on them can no longer commit."""
        self._recall(lambda batch: True)
        self.lease.close()
        self.lease = self._enrol()
        self.leases_lost += 1
        log.warning("the consumer of %r lost its lease, and what it had is delivered again", self._settings.queue)
        self._events.emit("consumer.lease_lost", queue=self._settings.queue)

    def _leave(self) -> bool:
        """Report and sign off. With something to report, keep trying until a little after ``stop`` has given up."""
        self._recall(lambda batch: True)
        if self.lease.lost:
            return True
        if not self.lease.held and not self.lease.unsent:
            with suppress(DatabaseUnavailable):
                self.lease.exchange(leaving=True, timeout=2)
            return True
        due = not self._failures or time.monotonic() >= self._poll_at
        return (due and self._try(lambda: self.lease.exchange(leaving=True))) or time.monotonic() > self.deadline.at + 1
