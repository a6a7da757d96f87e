"""A running :class:`~wsqueue.Consumer`: the claim loop on one thread, feeding a pool of worker threads."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress

from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import Outage
from wsqueue.core.service import Run
from wsqueue.errors import DatabaseUnavailable
from wsqueue.messaging.consumer.assignment import Call
from wsqueue.messaging.consumer.batch import ClaimedBatch
from wsqueue.messaging.consumer.claims import ClaimResult
from wsqueue.messaging.consumer.dispatcher import Dispatcher
from wsqueue.messaging.consumer.executor import Executor, Worker
from wsqueue.messaging.consumer.idle_poll import IdlePoll
from wsqueue.messaging.consumer.prefetch import Demand, Prefetch
from wsqueue.messaging.consumer.threads import Spawn, WorkerThreads
from wsqueue.messaging.maintenance import Maintenance
from wsqueue.postgres.database import Database

log = logging.getLogger(__name__)


class PoolDispatcher(Dispatcher):
    """Fetches ahead for a pool of workers, and outlasts the database's absence."""

    long_lived = True

    def __init__(self, database: Database, executor: Executor, spawn: Spawn):
        settings = executor.settings
        self.workers = [Worker() for _ in range(settings.concurrency)]
        self.threads = WorkerThreads(self.workers, spawn, self._work)
        self.outage = Outage(self._disconnected, self._reconnected)
        #: Of the latest request to stop.
        self.deadline = Deadline(None)
        self._prefetch = Prefetch(settings.concurrency, settings.batch_size)
        self._unannounced: list[ClaimedBatch] = []  # batches that the threads have not been given yet
        self._busy: set[Worker] = set()
        self._worker_freed = False
        super().__init__(database, executor)

    def _work(self, worker: Worker, batch: ClaimedBatch) -> None:
        """Runs in the worker's thread."""
        if not batch.lines:
            return
        self._busy.add(worker)
        try:
            self.executor.run(worker, batch)
        finally:
            worker.failure = None  # or an idle worker would keep the traceback, and all that it refers to
            self._busy.discard(worker)
            self._worker_freed = True
            self._wakeup.set()

    def _reports_are_urgent(self) -> bool:
        """A worker has run out of work, and the reports may free the lines that hold its next messages."""
        freed, self._worker_freed = self._worker_freed, False
        return freed and sum(len(batch.lines) for batch in self._batches) < len(self.workers)

    def _demand(self) -> Demand:
        self._prefetch.measure(sum(w.measured for w in self.workers), sum(w.busy_time for w in self.workers))
        waiting = sum(len(batch.lines) for batch in self._batches)
        startable = self._prefetch.startable(len(self.workers) - len(self._busy), waiting)
        return self._prefetch.demand(startable, len(self._batches), self.claims.held)

    def _release_unstarted(self, stale_at: float = math.inf) -> bool:
        if released := super()._release_unstarted(stale_at):
            self._prefetch.forget()
        return released

    def _dispatch(self, batch: ClaimedBatch | None, result: ClaimResult) -> None:
        if batch is not None:
            self._prefetch.claimed(len(batch.claim.rows), len(batch.lines), tenants=batch.has_tenants)
            self._unannounced.append(batch)

    def _start_workers(self) -> None:
        # Busy workers keep the GIL for milliseconds at a time. If they started before the next claim was sent, the
        # server would sit idle until they had finished. Woken after it, they often share a local server's core.
        self.threads.submit(self._unannounced)
        self._unannounced.clear()

    def _call_database(self, call: Callable[[], object]) -> bool:
        try:
            call()
        except DatabaseUnavailable as error:
            self._schedule.failed(time.monotonic() + self.outage.failed(error))
            return False
        self.outage.succeeded()
        return True

    def _disconnected(self, error: Exception) -> None:
        log.warning("the consumer of %r waits for the database: %s", self._settings.queue, error)
        self.executor.events.emit("consumer.disconnected", queue=self._settings.queue, reason=str(error))

    def _reconnected(self) -> None:
        log.info("the consumer of %r has the database again", self._settings.queue)
        self.executor.events.emit("consumer.reconnected", queue=self._settings.queue)

    def _finished(self) -> bool:
        """With outcomes still to report, it keeps trying until a little after ``stop`` has given up."""
        if not self.executor.stopping.is_set() or len(self._busy) > len(self.executor.timed_out):
            return False
        claims = self.claims
        self._release_unstarted()
        if claims.lease.lost:
            return True
        claims.collect_reports()
        if not claims.unsent:
            with suppress(DatabaseUnavailable):
                claims.ack_and_claim(phase="leaving", timeout=2)
            return True
        due = self._schedule.next_call(urgent=True) <= time.monotonic()
        left = due and self._call_database(lambda: claims.ack_and_claim(phase="leaving"))
        return left or time.monotonic() > self.deadline.at + 1


class ConsumerRun(Run):
    def __init__(self, database: Database, executor: Executor, maintenance: Maintenance, poll: IdlePoll):
        super().__init__(f"consumer-{executor.settings.queue}")
        self.executor = executor
        self.dispatcher = dispatcher = PoolDispatcher(database, executor, self.spawn)
        queue, interval = executor.settings.queue, executor.settings.poll_interval
        with ExitStack() as shared:
            shared.callback(lambda: dispatcher.claims.lease.close())  # in case one of the threads below cannot start
            shared.callback(maintenance.join())
            shared.callback(database.listener.subscribe(f"queue:{queue}", dispatcher.notify))
            shared.callback(poll.watch(queue, interval, lambda: dispatcher.idle, dispatcher.hurry))
            self._shared = shared.pop_all()

    def work(self) -> None:
        with self._shared:
            try:
                self.dispatcher.run()
            finally:
                self.dispatcher.threads.end()
                self.dispatcher.claims.lease.close()

    def wake(self) -> None:
        self.dispatcher.deadline = self.deadline
        self.dispatcher.stop()

    def counts(self) -> Counter[str]:
        handled = sum(worker.handled for worker in self.dispatcher.workers)
        return Counter(handled=handled, leases_lost=self.dispatcher.leases_lost, **self.executor.reporter.counts)

    def calls(self) -> list[Call]:
        """The messages of each call of the handler that is under way."""
        return [call for w in self.dispatcher.workers if (taken := w.assignment) and (call := taken.call)]

    def left(self) -> str:
        running = sum(map(len, self.calls()))
        unreported = "; the database has yet to hear of others" if self.dispatcher.claims.unsent else ""
        return f"{running} messages are still being handled{unreported}. What is not acknowledged will come again"
