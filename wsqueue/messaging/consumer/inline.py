"""The claim loop and the executor in the caller's own thread, for ``Broker.process`` and ``testing.drain``."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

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
        super().__init__(database, executor)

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
        return Demand(min(ahead.want, left), 1, min(ahead.block_limit, left), left, strict_priority=True)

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
        with self._reporting(batch) if count > 1 else nullcontext():
            self.executor.run(worker, batch)
        self._prefetch.measure(worker.measured, worker.busy_time)
        if self._stepwise or worker.handled < handled + count:  # a failure releases all that was fetched ahead
            self._prefetch.forget()

    @contextmanager
    def _reporting(self, batch: ClaimedBatch) -> Iterator[None]:
        """During the block, a thread acknowledges and releases for this one, in case the handler turns slow."""
        ended = threading.Event()

        def report() -> None:
            while not ended.wait(TICK):
                self._release_unstarted(now := time.monotonic())
                if now >= batch.fresh_until and (assignment := self.worker.assignment):
                    assignment.release_calls()
                self.claims.collect_reports()
                if self.claims.out_of_sync and not self.claims.lease.lost:
                    with suppress(DatabaseError):  # the caller's next claim raises it, if it lasts
                        self.claims.ack_and_claim(timeout=_REPORT_TIMEOUT)

        thread = start_thread(f"reports-{self._settings.queue}", report)
        try:
            yield
        finally:
            ended.set()
            thread.join()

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
        with suppress(DatabaseError):
            dispatcher.claims.ack_and_claim(phase="leaving", timeout=_REPORT_TIMEOUT)
        raise
    finally:
        dispatcher.claims.lease.close()
    return dispatcher.worker
