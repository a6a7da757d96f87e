"""What a failure means for a message: whether it counts as an attempt, and when the message comes again. Pure."""

from __future__ import annotations

import math

from wsqueue.core import checks
from wsqueue.errors import DatabaseUnavailable, Reject, Retry, Throttled
from wsqueue.messaging import drivers
from wsqueue.messaging.consumer.reports import FailureReport
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.messaging.row import ATTEMPTS, DEFERRALS, ID
from wsqueue.messaging.transactions import TransactionEnded
from wsqueue.postgres.connections import Row

_LEAST_THROTTLE = 0.1  # a full limiter queue must not make a backlog spin


def is_blameless(error: BaseException) -> bool:
    """Whether the error says nothing about the message, and so counts no attempt."""
    return isinstance(error, (Retry, Throttled, DatabaseUnavailable)) or drivers.is_conflict(error)


def deferral(row: Row, error: BaseException, text: str, settings: ConsumerSettings) -> FailureReport:
    """A failure that counts no attempt. Unless the error names a time, such failures in a row back off like others."""
    attempts, deferrals = row[ATTEMPTS], row[DEFERRALS]
    if isinstance(error, Retry) and error.after is not None:
        delay = error.after
    elif isinstance(error, Throttled) and error.retry_after is not None:
        delay = min(max(error.retry_after, _LEAST_THROTTLE), checks.MAX_SECONDS)
    else:
        deferrals += 1
        delay = settings.retry_delay(attempts + deferrals)
    return FailureReport(row[ID], attempts, deferrals, delay, text)


def failure(row: Row, error: BaseException, text: str, settings: ConsumerSettings, *, alone: bool) -> FailureReport:
    """A failed attempt. Only a message that failed ``alone`` is given up, because a batch has no known culprit."""
    attempts = row[ATTEMPTS] + 1
    last = isinstance(error, Reject) or attempts >= (settings.max_attempts or math.inf)
    given_up = last and (alone or isinstance(error, TransactionEnded))  # see Reporter.failed
    return FailureReport(row[ID], attempts, 0, None if given_up else settings.retry_delay(attempts), text)
