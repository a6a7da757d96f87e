"""Running the handler on claimed messages.

Each call goes through the steps *begin*, *call* and *commit*, and ends in an :class:`Outcome`. A call that needs
neither a transaction nor a timeout skips the first and the last, and costs little more than the handler itself.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from wsqueue.core import checks, scope
from wsqueue.core.deadline import Deadline
from wsqueue.events import Events
from wsqueue.messaging.consumer.assignment import Assignment, Call
from wsqueue.messaging.consumer.attempt import Attempt
from wsqueue.messaging.consumer.batch import ClaimedBatch
from wsqueue.messaging.consumer.outcomes import Outcome, Reporter, Step, StepFailure
from wsqueue.messaging.consumer.quarantine import Suspect, quarantine
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.messaging.message import Delivery
from wsqueue.messaging.row import ID
from wsqueue.postgres.database import Database

_HANDLED = Outcome.HANDLED  # looking a member up in its enum is slow
_id_of = itemgetter(ID)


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


class Executor:
    """Shared by the workers of one consumer."""

    def __init__(self, database: Database, loads: Callable[[str], Any], settings: ConsumerSettings, events: Events):
        self.settings = settings
        self.events = events
        self.reporter = Reporter(settings, events)
        #: Once set, no further call starts, and the running ones stop waiting in limiters.
        self.stopping = scope.Cancellation()
        #: The attempts that have timed out, and whose threads have not come back.
        self.timed_out: set[Attempt] = set()
        # The calls under handler_timeout. Whoever removes one reports on its messages: its worker, or time_out().
        self._timed: dict[Attempt, Assignment] = {}
        self._timing_out = threading.Lock()  # held while a call is being timed out
        self._needs_begin = settings.transaction is not None or settings.handler_timeout is not None
        self._database = database
        self._loads = loads

    def run(self, worker: Worker, batch: ClaimedBatch) -> None:
        """Take lines from the batch and handle them, until it has none left."""
        assignment = Assignment(self._database, batch, self.settings.batch_size, self.stopping)
        with quarantine.admit(self._suspect(batch), lambda: self.stopping.is_set() or not batch.lines) as admitted:
            if not admitted:
                batch.release()
                return
            began, worker.assignment = time.monotonic(), assignment
            try:
                with scope.entered(assignment):
                    for call in assignment:
                        self._execute(worker, assignment, call)
            finally:
                worker.assignment = None
                if (seen := worker.handled + worker.failed) > worker.measured:
                    worker.busy_time += time.monotonic() - began
                    worker.measured = seen

    def _suspect(self, batch: ClaimedBatch) -> Suspect | None:
        if not batch.crashes or not (lines := batch.lines.copy()):
            return None
        message_id, lease = lines[0][0][ID], batch.claims.lease
        return Suspect(
            batch.crashes, self.settings.max_crashes, lambda on: lease.set_isolated(message_id if on else None)
        )

    def _execute(self, worker: Worker, assignment: Assignment, call: Call) -> Outcome:
        assignment.call = call
        failure = None
        step: Step = "begin"
        try:
            if self._needs_begin:
                self._begin(assignment, call)
            step = "call"
            self._call(assignment, call)
            step = "commit"
            if assignment.attempt is not None:
                assignment.attempt.commit()
        except BaseException as error:
            verdict = error if assignment.attempt is None else assignment.attempt.rollback(error)
            if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
                raise
            failure = StepFailure(step, verdict, call[0][ID])
        finally:
            assignment.call = None

        attempt = assignment.attempt
        if attempt is not None and not self._end(assignment, attempt):
            return Outcome.TIMED_OUT  # which the claim loop has reported
        if failure is None:
            return self._acknowledge(worker, assignment, call, attempt)
        worker.failed += len(call)
        worker.failure = failure
        return self.reporter.failed(assignment, call, failure)

    def _begin(self, assignment: Assignment, call: Call) -> None:
        attempt = assignment.attempt_of(call)
        if self.settings.handler_timeout is not None:
            assignment.deadline = Deadline(self.settings.handler_timeout)
            self._timed[attempt] = assignment
        if self.settings.transaction is not None:
            attempt.begin(self.settings.transaction)

    def _call(self, assignment: Assignment, call: Call) -> None:
        settings = self.settings
        if settings.batch_size is None:
            result = settings.handler(Delivery(call[0], settings.queue, self._loads, assignment, call))
        else:
            result = settings.handler([Delivery(row, settings.queue, self._loads, assignment, call) for row in call])
        if result is not None:
            checks.ran("handler", result)

    def _end(self, assignment: Assignment, attempt: Attempt) -> bool:
        """Returns False if the attempt has timed out."""
        attempt.over, assignment.attempt = True, None
        if self.settings.handler_timeout is None or self._timed.pop(attempt, None) is not None:
            return True
        with self._timing_out:  # until the claim loop has finished with this worker's calls
            self.timed_out.discard(attempt)
        return False

    def _acknowledge(self, worker: Worker, assignment: Assignment, call: Call, attempt: Attempt | None) -> Outcome:
        if attempt is not None and attempt.transaction is not None:
            assignment.claims.committed.extend(map(_id_of, call))
            assignment.progress.committed, assignment.progress.done = call[0] if assignment.calls else None, []
        else:
            for row in call:
                assignment.claims.done.append(row[ID])
            if assignment.calls:
                assignment.progress.done += call
        worker.handled += len(call)
        if self.events.subscribers:
            duration = time.monotonic() - assignment.started
            for row in call:
                self.reporter.emit("message.handled", row, duration=duration)
        return _HANDLED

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
