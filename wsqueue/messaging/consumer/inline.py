"""The claim loop and the executor in the caller's own thread, for ``Broker.process`` and ``testing.drain``."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from wsqueue.errors import DatabaseUnavailable
from wsqueue.messaging.consumer.batch import ClaimedBatch
from wsqueue.messaging.consumer.claims import ClaimResult
from wsqueue.messaging.consumer.dispatcher import Dispatcher
from wsqueue.messaging.consumer.executor import Executor, Worker
from wsqueue.messaging.consumer.prefetch import Demand
from wsqueue.postgres.database import Database


class InlineDispatcher(Dispatcher):
    """Claims one message at a time, because nobody could acknowledge or release others while the handler runs."""

    long_lived = False

    def __init__(self, database: Database, executor: Executor, limit: int, stop_at_failure: bool):
        self.worker = Worker()
        self._limit = limit
        self._stop_at_failure = stop_at_failure
        self._exhausted = self._asking = False
        super().__init__(database, executor)

    def _finished(self) -> bool:
        if self.claims.lease.in_doubt:
            raise DatabaseUnavailable(f"the lease on the queue {self._settings.queue!r} cannot be renewed; see the log")
        failed = self._stop_at_failure and self.worker.failure is not None
        if finished := self._exhausted or failed or self.worker.measured >= self._limit:
            self.claims.ack_and_claim(phase="leaving")
        return finished

    def _demand(self) -> Demand:
        self._asking = True
        return Demand(want=1, idle=1)

    def _dispatch(self, batch: ClaimedBatch | None, result: ClaimResult) -> None:
        asked, self._asking = self._asking, False
        if batch is not None:
            self.executor.run(self.worker, batch)
        elif asked and result.status == "busy":
            return  # the loop polls again in a moment
        elif asked and result.status not in ("again", "lost") and (result.next_due or 1) > 0:
            self._exhausted = True
        if asked:
            self.hurry()

    def _start_workers(self) -> None:
        """The only worker is this thread, which has run each batch already."""

    def _call_database(self, call: Callable[[], object]) -> bool:
        call()
        return True


def process(database: Database, executor: Executor, limit: int, *, stop_at_failure: bool = False) -> Worker:
    """Deliver up to ``limit`` messages that are due. Returns the counts, with the latest failure."""
    dispatcher = InlineDispatcher(database, executor, limit, stop_at_failure)
    try:
        dispatcher.run()
    except BaseException:
        with suppress(DatabaseUnavailable):
            dispatcher.claims.ack_and_claim(phase="leaving", timeout=2)
        raise
    finally:
        dispatcher.claims.lease.close()
    return dispatcher.worker
