"""Running the handler on claimed messages, and deciding what becomes of each."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from itertools import chain, groupby
from typing import Any

from wsqueue.core import checks, deadline
from wsqueue.errors import DatabaseUnavailable, Reject, Retry, Throttled
from wsqueue.events import Events
from wsqueue.messaging import drivers
from wsqueue.messaging.consumer.attempt import Attempt
from wsqueue.messaging.consumer.claims import Failure, Lease
from wsqueue.messaging.consumer.settings import Settings
from wsqueue.messaging.message import Delivery, describe
from wsqueue.messaging.publisher import Publisher
from wsqueue.messaging.row import ATTEMPTS, ID, KEY, TYPE
from wsqueue.postgres.connections import READ_ONLY, Row
from wsqueue.postgres.database import Database

log = logging.getLogger(__name__)

_LEAST_THROTTLE = 0.1  # a full limiter queue must not make a backlog spin


class _NotStarted(Exception):
    """The transaction for a handler could not be begun, which is no fault of the message."""


class Worker:
    """One thread's share of the work. Only that thread writes the figures."""

    __slots__ = ("busy_time", "handled", "seen")

    def __init__(self) -> None:
        self.handled = 0
        self.seen = 0
        self.busy_time = 0.0


class Handling:
    """What all the workers of one consumer share. ``stopping`` keeps them from starting anything more."""

    def __init__(
        self,
        database: Database,
        publisher: Publisher,
        loads: Callable[[str], Any],
        settings: Settings,
        events: Events,
        stopping: threading.Event,
    ):
        self._database = database
        self._publisher = publisher
        self._loads = loads
        self._settings = settings
        self._events = events
        self._stopping = stopping
        self._counting = threading.Lock()  # guards counts
        self.counts: Counter[str] = Counter()
        # Whoever removes an attempt from here reports on its messages: its worker, or the one who times it out.
        self.running: dict[Attempt, bool] = {}
        self.timed_out: set[Attempt] = set()  # those whose threads have not come back

    def line_of(self, row: Row) -> object:
        """Something that is equal for the messages that must keep their order, and for no others."""
        return None if self._settings.ordered else row[KEY] or row[ID]

    def work(self, worker: Worker, lease: Lease, rows: list[Row], fresh_until: float) -> None:
        """Handle the rows in order. What cannot start before ``fresh_until`` is given back, for a new choice."""
        groups = self._groups(rows)
        earlier: list[int] = []
        now = time.monotonic()
        while groups:
            if now >= fresh_until or self._stopping.is_set() or not lease.certain(now):
                lease.give_back(chain.from_iterable(groups))
                return
            attempt = Attempt(self._database, lease, groups.popleft(), groups, now)
            self.running[attempt] = True
            error = self._call(attempt, earlier)
            now = time.monotonic()
            if not self.running.pop(attempt, False):
                self.timed_out.discard(attempt)
                return
            worker.seen += len(attempt.rows)
            worker.busy_time += now - attempt.started
            if error is None:
                ids = [row[ID] for row in attempt.rows]
                lease.done.extend(ids)
                worker.handled += len(ids)
                if attempt.transaction is None:
                    earlier += ids
                else:
                    earlier = []
                if self._events.subscribers:
                    for row in attempt.rows:
                        self._emit("message.handled", row, duration=now - attempt.started)
            elif len(attempt.rows) > 1 and self._counts(error):
                # Halve the batch until the bad message is alone. Given back, it would only form the same batch again.
                half = len(attempt.rows) // 2
                groups.extendleft((attempt.rows[half:], attempt.rows[:half]))
                fresh_until = math.inf
            else:
                self._fail(attempt, error)

    def _groups(self, rows: list[Row]) -> deque[list[Row]]:
        """Split the rows into the handler's calls. A message that has failed before is kept out of batches."""
        size = self._settings.batch_size
        if size is None:
            return deque([[row] for row in rows])
        groups: deque[list[Row]] = deque()
        for failed_before, stretch in groupby(rows, lambda row: row[ATTEMPTS] > 0):
            alike, step = list(stretch), 1 if failed_before else size
            groups.extend(alike[start : start + step] for start in range(0, len(alike), step))
        return groups

    def _call(self, attempt: Attempt, earlier: list[int]) -> BaseException | None:
        settings, ambient = self._settings, self._publisher.ambient
        outer, ambient.scope = ambient.scope, attempt
        if settings.handler_timeout is not None:
            deadline.ambient.set(deadline.Deadline(settings.handler_timeout))
        try:
            if settings.transaction is not None:
                try:
                    attempt.begin(settings.transaction)
                except Exception as error:
                    raise _NotStarted(f"transaction= failed with {type(error).__name__}") from error
            if settings.batch_size is None:
                result = settings.handler(Delivery(attempt.rows[0], settings.queue, self._loads, attempt))
            else:
                result = settings.handler([Delivery(row, settings.queue, self._loads, attempt) for row in attempt.rows])
            if result is not None:
                checks.ran("handler", result)
            if attempt.transaction is not None:
                attempt.commit(earlier)
        except BaseException as error:
            if attempt.transaction is not None:
                attempt.transaction.rollback(error)
            if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
                raise
            return error
        finally:
            attempt.over = True
            ambient.scope = outer
        return None

    def time_out(self, now: float) -> None:
        """Fail the attempts that have run for longer than ``handler_timeout``."""
        timeout = self._settings.handler_timeout
        for attempt in self.running.copy():
            if timeout is None or now - attempt.started - attempt.excused <= timeout:
                continue
            self.timed_out.add(attempt)  # first, for its worker may come back at any moment
            if not self.running.pop(attempt, False):
                self.timed_out.discard(attempt)
                continue
            attempt.abandon()
            attempt.lease.give_back(chain.from_iterable(attempt.rest))
            attempt.rest.clear()
            self._count("timeouts")
            for row in attempt.rows:
                self._emit("message.timeout", row)
            self._fail(attempt, TimeoutError(f"the handler ran for more than handler_timeout, {timeout:g} s"))

    @staticmethod
    def _counts(error: BaseException) -> bool:
        """Whether the error counts against the message."""
        blameless = (Retry, Throttled, DatabaseUnavailable, _NotStarted)
        return not isinstance(error, blameless) and drivers.sqlstate(error) != READ_ONLY

    def _fail(self, attempt: Attempt, error: BaseException) -> None:
        lease, text = attempt.lease, describe(error)
        for row in attempt.rows:
            attempts = row[ATTEMPTS] + self._counts(error)
            delay = self._delay(error, row[ATTEMPTS] + 1, alone=len(attempt.rows) == 1)
            lease.failures.append(Failure(row[ID], attempts, delay, text))
            self._announce(row, error, delay)
        # What comes later in the same lines has to wait for these.
        held_up = {self.line_of(row) for row in attempt.rows}
        for _ in range(len(attempt.rest)):
            group = attempt.rest.popleft()
            lease.give_back(row for row in group if self.line_of(row) in held_up)
            if free := [row for row in group if self.line_of(row) not in held_up]:
                attempt.rest.append(free)

    def _delay(self, error: BaseException, attempt: int, *, alone: bool) -> float | None:
        """The seconds until the next attempt, or None to give up. A batch has no known culprit to give up on."""
        if isinstance(error, Retry) and error.after is not None:
            return error.after
        if isinstance(error, Throttled) and error.retry_after is not None:
            return min(max(error.retry_after, _LEAST_THROTTLE), checks.MAX_SECONDS)
        last = isinstance(error, Reject) or attempt >= (self._settings.max_attempts or math.inf)
        return None if last and alone and self._counts(error) else self._settings.backoff(attempt)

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

    def _emit(self, name: str, row: Row, **data: object) -> None:
        self._events.emit(
            name, queue=self._settings.queue, id=row[ID], type=row[TYPE], attempt=row[ATTEMPTS] + 1, **data
        )
