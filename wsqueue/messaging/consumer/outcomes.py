"""What becomes of the messages of a call that failed, and who hears of it: the claims, the log and the events."""

from __future__ import annotations

import enum
import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from wsqueue.errors import Retry, Throttled
from wsqueue.events import Events
from wsqueue.messaging.consumer import retries
from wsqueue.messaging.consumer.assignment import Assignment, Call, by_tenant, tenant_of
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.messaging.message import describe
from wsqueue.messaging.row import ATTEMPTS, ID, TYPE
from wsqueue.messaging.transactions import TransactionEnded
from wsqueue.postgres.connections import Row

log = logging.getLogger(__name__)

Step = Literal["begin", "call", "commit"]

_LOCAL_REST = 1.0  # seconds, after which claimed messages that have not started are released anyway
_TRACEBACKS = 1000  # of a batch that is deferred, this many messages get the traceback, and the rest its first line


class Outcome(enum.Enum):
    """What becomes of the messages of a call that has failed."""

    FAIL = enum.auto()  # an attempt is counted, and they wait for a retry or become dead letters
    DEFER = enum.auto()  # they come again after a wait, and no attempt is counted
    RELEASE = enum.auto()  # they can be claimed again at once, and no attempt is counted
    SPLIT = enum.auto()  # the parts of the batch are tried next
    SPLIT_BY_TENANT = enum.auto()  # the same, to find out whose quota is spent
    UNPACK = enum.auto()  # the batch is released, and its parts are tried when they are claimed again


class StepFailure(NamedTuple):
    step: Step
    error: BaseException
    message_id: int


def judge(assignment: Assignment, call: Call, failure: StepFailure) -> Outcome:
    error = failure.error
    if isinstance(error, Throttled) and assignment.stopping.is_set():  # the stop has ended its wait
        return Outcome.RELEASE
    if isinstance(error, Throttled) and assignment.batch.has_tenants and len(by_tenant(call)) > 1:
        return Outcome.SPLIT_BY_TENANT
    if failure.step == "begin" or retries.is_blameless(error):
        return Outcome.DEFER
    # If a batch's writes may have been committed, no part of it is tried again: all become dead letters.
    if len(call) == 1 or (isinstance(error, TransactionEnded) and error.escaped):
        return Outcome.FAIL
    # A commit that seemed to fail may have written receipts. Only unpacking shows which messages are left.
    if failure.step == "commit" and assignment.claim.entries:
        return Outcome.UNPACK
    return Outcome.SPLIT


def _parts(call: Call, error: BaseException) -> Sequence[Call]:
    """A batch is halved until the bad message is alone. If it were released, the same batch would form again."""
    if isinstance(error, TransactionEnded):  # it fails every time, so call the culprit only once more
        return list(zip(call))
    return call[: len(call) // 2], call[len(call) // 2 :]


class Reporter:
    """Shared by the workers of one consumer."""

    def __init__(self, settings: ConsumerSettings, events: Events):
        self.counts: Counter[str] = Counter()
        self._counting = threading.Lock()  # guards counts
        self._settings = settings
        self._events = events

    def handled(self, assignment: Assignment, call: Call) -> None:
        duration = time.monotonic() - assignment.started
        for row in call:
            self._emit("message.handled", row, duration=duration)

    def failed(self, assignment: Assignment, call: Call, failure: StepFailure) -> None:
        error = failure.error
        match judge(assignment, call, failure):
            case Outcome.FAIL:
                self._fail(assignment, call, error, blameless=False)
            case Outcome.DEFER:
                self._fail(assignment, call, error, blameless=True)
            case Outcome.RELEASE:
                assignment.release_from(call)
            case Outcome.SPLIT:
                self._announce_split(assignment, call, error)
                assignment.try_next(_parts(call, error))
            case Outcome.SPLIT_BY_TENANT:
                assignment.try_next(by_tenant(call))
            case Outcome.UNPACK:
                self._announce_split(assignment, call, error)
                assignment.release_from(call)

    def timed_out(self, assignment: Assignment, call: Call) -> None:
        assignment.release_calls()
        self._count("timeouts")
        for row in call:
            self._emit("message.timeout", row)
        error = TimeoutError(f"the handler ran for more than handler_timeout, {self._settings.handler_timeout:g} s")
        self._fail(assignment, call, error, blameless=False)

    def _emit(self, name: str, row: Row, **data: object) -> None:
        queue = self._settings.queue
        self._events.emit(name, queue=queue, id=row[ID], type=row[TYPE], attempt=row[ATTEMPTS] + 1, **data)

    def _fail(self, assignment: Assignment, call: Call, error: BaseException, *, blameless: bool) -> None:
        claim, text = assignment.claim, describe(error)
        rests = tenant_of(call) if isinstance(error, Throttled) and assignment.batch.has_tenants else None
        summary = text.partition("\n")[0]
        for index, row in enumerate(call):
            if blameless:
                report = retries.deferral(row, error, text if index < _TRACEBACKS else summary, self._settings)
            else:
                report = retries.failure(row, error, text, self._settings, alone=len(call) == 1)
            if rests is not None:  # stops the messages that are claimed already; the database holds back the others
                assignment.batch.claims.resting[rests] = time.monotonic() + min(report.delay or 0, _LOCAL_REST)
            claim.failures.append(report._replace(rests=rests))
            self._announce(row, error, report.delay)
        assignment.release_behind(call)

    def _announce_split(self, assignment: Assignment, call: Call, error: BaseException) -> None:
        queue, kind = self._settings.queue, type(error).__name__
        log.warning(
            "a batch of %d messages in the queue %r failed with %s, and is tried in parts",
            *(len(call), queue, kind),
            exc_info=None if assignment.split else error,  # the parts may fail in turn, and one traceback is enough
        )
        self._count("batches_split")
        self._events.emit("batch.split", queue=queue, size=len(call), error=kind)

    def _announce(self, row: Row, error: BaseException, delay: float | None) -> None:
        what = f"message {row[ID]} ({row[TYPE]}) in the queue {self._settings.queue!r}, attempt {row[ATTEMPTS] + 1}"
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
