"""Running the handler on claimed messages.

Each call goes through the steps *begin*, *call* and *commit*. If all pass, its messages are handled. If one fails,
``outcomes.judge`` names their outcome. A call that needs neither a transaction nor a timeout skips the first step
and the last, and costs little more than the handler itself. All steps of a call run in one fresh copy of the
thread's context, so that no ``ContextVar`` which they set outlives it.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from wsqueue.core import checks, scope
from wsqueue.core.deadline import Deadline
from wsqueue.events import Events
from wsqueue.messaging.consumer.assignment import Assignment, Call
from wsqueue.messaging.consumer.attempt import Attempt
from wsqueue.messaging.consumer.batch import ClaimedBatch
from wsqueue.messaging.consumer.history import ResultEncoder
from wsqueue.messaging.consumer.outcomes import Reporter, Step, StepFailure
from wsqueue.messaging.consumer.quarantine import Suspect, quarantine
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.messaging.message import Delivery
from wsqueue.messaging.middleware import MiddlewareChain
from wsqueue.messaging.row import ID
from wsqueue.messaging.transactions import ForeignTransaction
from wsqueue.postgres.database import Database


class Worker:
    """What one thread has done. Only that thread writes to it."""

    __slots__ = ("assignment", "busy_time", "failed", "failure", "handled", "measured")

    def __init__(self) -> None:
        self.handled = 0
        self.failed = 0  # messages in calls that failed
        self.failure: StepFailure | None = None  # the latest
        self.assignment: Assignment | None = None
        #: The messages of its finished assignments, whatever their outcome, and the seconds that those took.
        self.measured = 0
        self.busy_time = 0.0


def _flush() -> None:
    """Send what an ORM has pending in the running call. Its commit would, but outside the middleware."""
    assignment = scope.current.get()
    attempt = assignment.attempt if isinstance(assignment, Assignment) else None
    if attempt is not None and not attempt.over and isinstance(attempt.transaction, ForeignTransaction):
        attempt.transaction.flush()


class Executor:
    """Shared by the workers of one consumer."""

    def __init__(
        self,
        database: Database,
        loads: Callable[[str], Any],
        settings: ConsumerSettings,
        events: Events,
        middleware: MiddlewareChain,
    ):
        self.settings = settings
        self.events = events
        self.reporter = Reporter(settings, events)
        #: Once set, no further call starts, and the running ones stop waiting in limiters.
        self.stopping = scope.Cancellation()
        #: The attempts that have timed out, and whose threads have not come back.
        self.timed_out: set[Attempt] = set()
        # The calls under handler_timeout. Whoever removes one reports on its messages: its worker, or time_out().
        self._timed: dict[Attempt, Assignment] = {}
        self._assignments: set[Assignment] = set()  # changed and copied in single operations
        self._timing_out = threading.Lock()  # held while a call is being timed out
        self._needs_begin = settings.transaction is not None or settings.handler_timeout is not None
        self._results = ResultEncoder(settings.queue)
        self._database = database
        self._loads = loads
        self._handler = middleware.around(settings.handler, _flush)

    def run(self, worker: Worker, batch: ClaimedBatch) -> None:
        """Take lines from the batch and handle them, until it has none left."""
        assignment = Assignment(self._database, batch, self.settings.batch_size, self.stopping)
        with quarantine.admit(self._suspect(batch), lambda: self.stopping.is_set() or not batch.lines) as admitted:
            if not admitted:
                batch.release()
                return
            began, worker.assignment = time.monotonic(), assignment
            try:
                self._assignments.add(assignment)
                with scope.entered(assignment):
                    self._execute(worker, assignment)
            finally:
                worker.assignment = None
                self._assignments.discard(assignment)
                if (seen := worker.handled + worker.failed) > worker.measured:
                    worker.busy_time += time.monotonic() - began
                    worker.measured = seen

    def longest_call(self) -> tuple[float, int] | tuple[None, None]:
        """Of the call that has run for longest: its seconds so far, and its first message. Any thread may ask."""
        now = time.monotonic()
        running = [(now - each.started, call[0][ID]) for each in self._assignments.copy() if (call := each.call)]
        return max(running) if running else (None, None)

    def _suspect(self, batch: ClaimedBatch) -> Suspect | None:
        if not batch.crashes or not (lines := batch.lines.copy()):
            return None
        message_id, lease = lines[0][0][ID], batch.claims.lease
        return Suspect(
            batch.crashes, self.settings.max_crashes, lambda on: lease.set_isolated(message_id if on else None)
        )

    def _execute(self, worker: Worker, assignment: Assignment) -> None:
        """The loop that runs for every message, and so looks up and calls as little as it can."""
        handler, queue, one_by_one = self._handler, self.settings.queue, self.settings.batch_size is None
        needs_begin, loads, events = self._needs_begin, self._loads, self.events
        done, later_calls, progress = assignment.claim.done, assignment.calls, assignment.progress
        step: Step
        for call in assignment:
            assignment.call, context = call, copy_context()
            try:
                if needs_begin:
                    step = "begin"
                    context.run(self._begin, assignment, call)
                step = "call"
                if one_by_one:
                    result = context.run(handler, Delivery(call[0], queue, loads, assignment, call))
                else:
                    result = context.run(handler, [Delivery(row, queue, loads, assignment, call) for row in call])
                if result is not None:
                    checks.ran("handler", result)
                    if self.settings.keep:
                        self._results.encode(result, call, assignment.claim.results)
                if (attempt := assignment.attempt) is not None:
                    step = "commit"
                    context.run(attempt.commit)
            except BaseException as error:
                context.run(self._fail, worker, assignment, call, step, error)
                continue
            assignment.call = None
            if attempt is not None and not self._end(assignment, attempt):
                continue
            if attempt is not None and attempt.transaction is not None:
                assignment.claim.committed += call
                progress.committed, progress.done = call[0] if later_calls else None, []
            else:
                done += call
                if later_calls:
                    progress.done += call
            worker.handled += len(call)
            if events.subscribers:
                context.run(self.reporter.handled, assignment, call)

    def _fail(self, worker: Worker, assignment: Assignment, call: Call, step: Step, error: BaseException) -> None:
        attempt = assignment.attempt
        try:
            verdict = error if attempt is None else attempt.rollback(error)
        finally:
            assignment.call = None
        if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
            raise error
        if attempt is not None and not self._end(assignment, attempt):
            return  # the claim loop has reported the timeout
        worker.failed += len(call)
        worker.failure = StepFailure(step, verdict, call[0][ID])
        self.reporter.failed(assignment, call, worker.failure)

    def _begin(self, assignment: Assignment, call: Call) -> None:
        attempt = assignment.attempt_of(call)
        if self.settings.handler_timeout is not None:
            assignment.deadline = Deadline(self.settings.handler_timeout)
            self._timed[attempt] = assignment
        if self.settings.transaction is not None:
            attempt.begin(self.settings.transaction)

    def _end(self, assignment: Assignment, attempt: Attempt) -> bool:
        """Returns False if the attempt has timed out."""
        attempt.over, assignment.attempt = True, None
        if self.settings.handler_timeout is None or self._timed.pop(attempt, None) is not None:
            return True
        with self._timing_out:  # until the claim loop has finished with this worker's calls
            self.timed_out.discard(attempt)
        return False

    def time_out(self, now: float) -> None:
        """Fail the calls that have run for longer than ``handler_timeout``. The claim loop calls this."""
        for attempt, assignment in self._timed.copy().items():
            if now - attempt.started - attempt.excused <= (self.settings.handler_timeout or 0):
                continue
            with self._timing_out:
                if self._timed.pop(attempt, None):
                    self.timed_out.add(attempt)
                    attempt.abandon()
                    self.reporter.timed_out(assignment, attempt.rows)
