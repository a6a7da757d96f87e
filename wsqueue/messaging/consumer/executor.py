"""Running the handler on claimed messages.

Each call goes through the steps *begin*, *call* and *commit*, and ends in an :class:`Outcome`, which is reported to the
claims, the log and the events.
"""

from __future__ import annotations

import enum
import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import chain, groupby
from typing import Any, Literal, NamedTuple

from wsqueue.core import checks, scope
from wsqueue.core.deadline import Deadline
from wsqueue.errors import Retry, Throttled
from wsqueue.events import Events
from wsqueue.messaging.consumer import retries
from wsqueue.messaging.consumer.attempt import Assignment, Attempt
from wsqueue.messaging.consumer.batch import ClaimedBatch, line_of
from wsqueue.messaging.consumer.quarantine import Suspect, quarantine
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.messaging.message import Delivery, describe
from wsqueue.messaging.row import ATTEMPTS, ID, TYPE
from wsqueue.messaging.transactions import TransactionEnded
from wsqueue.postgres.connections import Row
from wsqueue.postgres.database import Database

log = logging.getLogger(__name__)

Step = Literal["begin", "call", "commit"]


class Outcome(enum.Enum):
    HANDLED = enum.auto()
    RETRY = enum.auto()  # the messages come again after a wait
    DEAD = enum.auto()
    SPLIT = enum.auto()  # a batch failed, and its halves are tried next
    RELEASED = enum.auto()  # a stop ended the handler's wait, and the messages can be claimed again at once
    TIMED_OUT = enum.auto()  # and the claim loop has reported that already


class StepFailure(NamedTuple):
    step: Step
    error: BaseException
    message_id: int


class Worker:
    """What one thread has done. Only that thread writes to it."""

    __slots__ = ("busy_time", "failure", "handled", "seen")

    def __init__(self) -> None:
        self.handled = 0
        self.seen = 0  # whatever their outcome
        self.busy_time = 0.0
        self.failure: StepFailure | None = None  # of the latest call, until the worker takes another batch


class Executor:
    """Shared by the workers of one consumer."""

    def __init__(self, database: Database, loads: Callable[[str], Any], settings: ConsumerSettings, events: Events):
        self.settings = settings
        self.events = events
        #: Once set, no further call starts, and the running ones stop waiting in limiters.
        self.stopping = scope.Cancellation()
        #: Whoever removes an attempt from here reports on its messages: its worker, or :meth:`time_out`.
        self.running: dict[Attempt, bool] = {}
        #: The attempts that have timed out, and whose threads have not come back.
        self.timed_out: set[Attempt] = set()
        self.counts: Counter[str] = Counter()
        self._counting = threading.Lock()  # guards counts
        self._database = database
        self._loads = loads

    def run(self, worker: Worker, batch: ClaimedBatch) -> None:
        """Take lines from the batch and handle them, until it has none left."""
        least = self.settings.batch_size or 1
        with quarantine.admit(self._suspect(batch), lambda: self.stopping.is_set() or not batch.lines) as admitted:
            if not admitted:
                batch.release()
            while rows := batch.take(least):
                self._work_off(worker, Assignment(batch.claims, self._calls(rows), batch.fresh_until))

    def _suspect(self, batch: ClaimedBatch) -> Suspect | None:
        if not batch.crashes or not (lines := batch.lines.copy()):
            return None
        message_id, lease = lines[0][0][ID], batch.claims.lease
        return Suspect(
            batch.crashes, self.settings.max_crashes, lambda on: lease.set_isolated(message_id if on else None)
        )

    def _calls(self, rows: list[Row]) -> deque[Sequence[Row]]:
        """Split the rows into the handler's calls. A message that has failed before is kept out of batches."""
        size = self.settings.batch_size
        if size is None:
            return deque(zip(rows))
        calls: deque[Sequence[Row]] = deque()
        for failed_before, stretch in groupby(rows, lambda row: row[ATTEMPTS] > 0):
            alike, step = list(stretch), 1 if failed_before else size
            calls.extend(alike[start : start + step] for start in range(0, len(alike), step))
        return calls

    def _work_off(self, worker: Worker, assignment: Assignment) -> None:
        lease, calls = assignment.claims.lease, assignment.calls
        while calls:
            now = time.monotonic()
            stale = now >= assignment.fresh_until or self.stopping.is_set()
            if stale or (now >= lease.valid_until and not lease.await_renewal()):
                assignment.claims.release(chain.from_iterable(calls))
                return
            if self._execute(worker, Attempt(self._database, assignment, calls.popleft(), now)) is Outcome.TIMED_OUT:
                return

    def _execute(self, worker: Worker, attempt: Attempt) -> Outcome:
        self.running[attempt] = True
        failure = self._run_steps(attempt)
        if not self.running.pop(attempt, False):
            self.timed_out.discard(attempt)
            return Outcome.TIMED_OUT
        duration = time.monotonic() - attempt.started
        worker.seen += len(attempt.rows)
        worker.busy_time += duration
        if failure is None:
            return self._acknowledge(worker, attempt, duration)
        worker.failure = failure
        blameless = failure.step == "begin" or retries.is_blameless(failure.error)
        if isinstance(failure.error, Throttled) and self.stopping.is_set():
            return self._release(attempt)
        # If a batch's writes may have been committed, no part of it is tried again: all become dead letters.
        escaped = isinstance(failure.error, TransactionEnded) and failure.error.escaped
        if len(attempt.rows) > 1 and not blameless and not escaped:
            return self._split(attempt, failure.error)
        return self._fail(attempt, failure.error, blameless=blameless)

    # The steps

    def _run_steps(self, attempt: Attempt) -> StepFailure | None:
        settings = self.settings
        attempt.stopping = self.stopping
        if settings.handler_timeout is not None:
            attempt.deadline = Deadline(settings.handler_timeout)
        attempt.nest_in(scope.current.get())
        scope.current.set(attempt)
        step: Step = "begin"
        try:
            if settings.transaction is not None:
                attempt.begin(settings.transaction)
            step = "call"
            self._call(attempt)
            step = "commit"
            if attempt.transaction is not None:
                attempt.commit()
        except BaseException as error:
            verdict = attempt.rollback(error)
            if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
                raise
            return StepFailure(step, verdict, attempt.rows[0][ID])
        finally:
            attempt.over = True
            scope.current.set(attempt.outer)
        return None

    def _call(self, attempt: Attempt) -> None:
        settings = self.settings
        if settings.batch_size is None:
            result = settings.handler(Delivery(attempt.rows[0], settings.queue, self._loads, attempt))
        else:
            result = settings.handler([Delivery(row, settings.queue, self._loads, attempt) for row in attempt.rows])
        if result is not None:
            checks.ran("handler", result)

    # The outcomes

    def _acknowledge(self, worker: Worker, attempt: Attempt, duration: float) -> Outcome:
        assignment, ids = attempt.assignment, [row[ID] for row in attempt.rows]
        if attempt.transaction is None:
            assignment.claims.done.extend(ids)
            assignment.done += attempt.rows
        else:
            assignment.claims.committed.extend(ids)
            assignment.committed, assignment.done = attempt.rows, []
        worker.handled += len(ids)
        if self.events.subscribers:
            for row in attempt.rows:
                self._emit("message.handled", row, duration=duration)
        return Outcome.HANDLED

    def _release(self, attempt: Attempt) -> Outcome:
        attempt.assignment.calls.appendleft(attempt.rows)
        attempt.assignment.claims.release(chain.from_iterable(attempt.assignment.calls))
        attempt.assignment.calls.clear()
        return Outcome.RELEASED

    def _split(self, attempt: Attempt, error: BaseException) -> Outcome:
        """Halve the batch until the bad message is alone. If it were released, the same batch would form again."""
        rows, queue = attempt.rows, self.settings.queue
        if isinstance(error, TransactionEnded):  # it fails every time, so call the culprit only once more
            attempt.assignment.calls.extendleft(zip(reversed(rows)))
        else:
            attempt.assignment.calls.extendleft((rows[len(rows) // 2 :], rows[: len(rows) // 2]))
        attempt.assignment.fresh_until = math.inf
        # The halves may fail in turn, and one traceback for all of them is enough.
        traceback = None if attempt.assignment.split else error
        attempt.assignment.split = True
        log.warning(
            "a batch of %d messages in the queue %r failed with %s, and is tried in parts",
            *(len(rows), queue, type(error).__name__),
            exc_info=traceback,
        )
        self._count("batches_split")
        self.events.emit("batch.split", queue=queue, size=len(rows), error=type(error).__name__)
        return Outcome.SPLIT

    def _fail(self, attempt: Attempt, error: BaseException, *, blameless: bool) -> Outcome:
        claims, calls, text = attempt.assignment.claims, attempt.assignment.calls, describe(error)
        for row in attempt.rows:
            if blameless:
                report = retries.deferral(row, error, text, self.settings)
            else:
                report = retries.failure(row, error, text, self.settings, alone=len(attempt.rows) == 1)
            claims.failures.append(report)
            self._announce(row, error, report.delay)
        # Later messages of the same lines have to wait for these.
        ordered = self.settings.ordered
        held_up = {line_of(row, ordered) for row in attempt.rows}
        for _ in range(len(calls)):
            rows = calls.popleft()
            claims.release(row for row in rows if line_of(row, ordered) in held_up)
            if free := [row for row in rows if line_of(row, ordered) not in held_up]:
                calls.append(free)
        return Outcome.DEAD if report.delay is None else Outcome.RETRY

    def time_out(self, now: float) -> None:
        """Fail the calls that have run for longer than ``handler_timeout``. The claim loop calls this."""
        if (timeout := self.settings.handler_timeout) is None:
            return
        for attempt in self.running.copy():
            if now - attempt.started - attempt.excused <= timeout:
                continue
            self.timed_out.add(attempt)  # first, because its worker may come back at any moment
            if not self.running.pop(attempt, False):
                self.timed_out.discard(attempt)
                continue
            attempt.abandon()
            attempt.assignment.claims.release(chain.from_iterable(attempt.assignment.calls))
            attempt.assignment.calls.clear()
            self._count("timeouts")
            for row in attempt.rows:
                self._emit("message.timeout", row)
            error = TimeoutError(f"the handler ran for more than handler_timeout, {timeout:g} s")
            self._fail(attempt, error, blameless=False)

    def _announce(self, row: Row, error: BaseException, delay: float | None) -> None:
        what = f"message {row[ID]} ({row[TYPE]}) in the queue {self.settings.queue!r}, attempt {row[ATTEMPTS] + 1}"
        if delay is None:
            log.error("%s, is a dead letter", what, exc_info=error)
        elif isinstance(error, (Retry, Throttled)):
            log.debug("%s, comes again in %.3g s", what, delay)
        else:
            log.warning("%s, failed and comes again in %.3g s", what, delay, exc_info=error)
        self._count("dead" if delay is None else "retried")
        self._emit("message.dead" if delay is None else "message.retry", row, error=type(error).__name__, delay=delay)

    def _count(self, what: str) -> None:
        with self._counting:
            self.counts[what] += 1

    def _emit(self, name: str, row: Row, **data: object) -> None:
        self.events.emit(name, queue=self.settings.queue, id=row[ID], type=row[TYPE], attempt=row[ATTEMPTS] + 1, **data)
