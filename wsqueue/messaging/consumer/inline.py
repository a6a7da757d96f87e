"""The claim loop and the executor in the caller's own thread, for ``Broker.process`` and ``testing.drain``."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from wsqueue.core.service import start_thread
from wsqueue.errors import DatabaseError, DatabaseUnavailable
from wsqueue.messaging.consumer.batch import ClaimedBatch
from wsqueue.messaging.consumer.claims import ClaimResult
from wsqueue.messaging.consumer.dispatcher import Dispatcher
from wsqueue.messaging.consumer.executor import Executor, Worker
from wsqueue.messaging.consumer.prefetch import TICK, Demand, Prefetch
from wsqueue.postgres.database import Database

_REPORT_TIMEOUT = 2.0  # for the reports that hold up an interrupted caller


class InlineDispatcher(Dispatcher):
    """Takes turns at claiming and handling, and handles the messages of a claim in that claim's order.

    With ``stepwise`` it claims one message at a time, and ends at the first failure.
    """

    long_lived = False

    def __init__(self, database: Database, executor: Executor, limit: int, stepwise: bool):
        self.worker = Worker()
        self._limit = limit
        self._stepwise = stepwise
        self._prefetch = Prefetch(1, None)
        self._exhausted = self._asking = False
        self._reporter: threading.Thread | None = None
        self._batch_ended = threading.Event()
        super().__init__(database, executor)

    def abort(self) -> None:
        """After an error or an interrupt, report what is known and release the rest, if the database answers soon."""
        self._end_reporter()  # an interrupt may have cut short the wait for it
        with suppress(DatabaseError):
            self.claims.ack_and_claim(phase="leaving", timeout=_REPORT_TIMEOUT)

    def _finished(self) -> bool:
        if self.claims.lease.in_doubt:
            raise DatabaseUnavailable(f"the lease on the queue {self._settings.queue!r} cannot be renewed; see the log")
        failed = self._stepwise and self.worker.failure is not None
        if finished := self._exhausted or failed or self.worker.measured >= self._limit:
            self.claims.ack_and_claim(phase="leaving", sent=self.claims.lease.close)
        return finished

    def _demand(self) -> Demand:
        self._asking = True
        left, ahead = self._limit - self.worker.measured, self._prefetch.demand(1, 0, 0)
        want, block_limit, room = min(ahead.want, left), min(ahead.block_limit, left), min(ahead.room, left)
        return Demand(want, 1, block_limit, room, strict_priority=True)

    def _dispatch(self, batch: ClaimedBatch | None, result: ClaimResult) -> None:
        asked, self._asking = self._asking, False
        if batch is not None:
            self._run(batch)
        elif asked and result.status == "busy":
            return  # the loop polls again in a moment
        elif asked and result.status not in ("again", "lost") and (result.next_due or 1) > 0:
            self._exhausted = True
        if asked:
            self.hurry()

    def _run(self, batch: ClaimedBatch) -> None:
        worker, handled, count = self.worker, self.worker.handled, len(batch.claim.rows)
        if count > 1:
            self._batch_ended.clear()
            self._reporter = start_thread(f"reports-{self._settings.queue}", lambda: self._report(batch))
        self.executor.run(worker, batch)
        self._end_reporter()
        self._prefetch.measure(worker.measured, worker.busy_time)
        if self._stepwise or worker.handled < handled + count:  # a failure releases all that was fetched ahead
            self._prefetch.forget()

    def _report(self, batch: ClaimedBatch) -> None:
        """A thread acknowledges and releases while the caller runs the batch, in case the handler turns slow."""
        while not self._batch_ended.wait(TICK):
            self._release_unstarted(now := time.monotonic())
            if now >= batch.fresh_until and (assignment := self.worker.assignment):
                assignment.release_calls()
            self.claims.collect_reports()
            if self.claims.out_of_sync and not self.claims.lease.lost:
                with suppress(DatabaseError):  # the caller's next claim raises it, if it lasts
                    self.claims.ack_and_claim(timeout=_REPORT_TIMEOUT)

    def _end_reporter(self) -> None:
        """Once this returns, the caller's thread has the claims to itself."""
        self._batch_ended.set()
        if self._reporter is not None:
            self._reporter.join()
            self._reporter = None

    def _start_workers(self) -> None:
        """The only worker is this thread, which has run each batch already."""

    def _call_database(self, call: Callable[[], object]) -> bool:
        call()
        return True


def process(database: Database, executor: Executor, limit: int, *, stepwise: bool = False) -> Worker:
    """Deliver up to ``limit`` messages that are due. Returns the counts, with the latest failure."""
    dispatcher = InlineDispatcher(database, executor, limit, stepwise)
    try:
        dispatcher.run()
    except BaseException:
        dispatcher.abort()
        raise
    finally:
        dispatcher.claims.lease.close()
    return dispatcher.worker
