"""One worker's way through a claimed batch: which call of the handler comes next, and which is running."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from wsqueue.core.scope import Cancellation, FirstWait, Scope
from wsqueue.errors import TransactionError
from wsqueue.messaging.consumer.attempt import Attempt, Progress
from wsqueue.messaging.consumer.batch import ClaimedBatch, line_of
from wsqueue.messaging.row import ATTEMPTS, KEY, TENANT
from wsqueue.postgres.connections import Row
from wsqueue.postgres.database import Database

Call = Sequence[Row]

#: A tenant's handler waits no longer than this for its first call in a limiter, so that a spent quota holds no threads.
TENANT_FIRST_WAIT = 1.0


def tenant_of(call: Call) -> str | None:
    """The tenant that all the messages have, if they have one."""
    tenant: str | None = call[0][TENANT]
    return tenant if all(row[TENANT] == tenant for row in call) else None


def by_tenant(call: Call) -> list[list[Row]]:
    """Few calls with one tenant each. Made one after the other, they keep the order of every key."""
    parts: list[list[Row]] = []
    part_of_tenant: dict[str | None, int] = {}
    part_of_key: dict[str | None, int] = {}
    for row in call:
        if (part := part_of_tenant.get(row[TENANT], -1)) < part_of_key.get(row[KEY], 0):
            part = part_of_tenant[row[TENANT]] = len(parts)
            parts.append([])
        parts[part].append(row)
        if row[KEY] is not None:
            part_of_key[row[KEY]] = part
    return parts


class Assignment(Scope):
    """Iterating over it takes lines from the batch, and yields the messages of each call.

    It is the scope of all those calls, so that one which opens no transaction needs no object of its own.
    """

    stopping: Cancellation

    def __init__(self, database: Database, batch: ClaimedBatch, batch_size: int | None, stopping: Cancellation):
        self.database = database
        self.stopping = stopping
        self.batch = batch
        self.claim = batch.claim
        #: The calls that this worker has taken and not started.
        self.calls: deque[Call] = deque()
        #: The call that is running, when it started, and its attempt if it has needed one.
        self.call: Call | None = None
        self.started = 0.0
        self.attempt: Attempt | None = None
        self.progress = Progress()
        #: Whether the calls in hand are parts of one that failed. They do not go stale.
        self.split = False
        self._batch_size = batch_size
        self.first_wait = FirstWait() if batch.has_tenants else None

    def __iter__(self) -> Iterator[Call]:
        batch, calls, lease, stopped = self.batch, self.calls, self.batch.claims.lease, self.stopping.is_set
        lines, fresh_until, clock, one_by_one = batch.lines, batch.fresh_until, time.monotonic, self._batch_size is None
        first_wait, resting = self.first_wait if batch.has_tenants else None, batch.claims.resting
        while True:
            try:
                if calls:
                    call = calls.popleft()
                elif not one_by_one:
                    self._take_batches()
                    call = calls.popleft()
                elif len(call := lines.popleft()) > 1:
                    calls.extend(zip(call))
                    continue
            except IndexError:
                return
            self.started = now = clock()
            if (
                stopped()
                or (now >= fresh_until and not self.split)
                or (now >= lease.valid_until and not lease.await_renewal())
            ):
                self.release_from(call)
                batch.release()
                return
            if first_wait is not None:
                if resting and any(now < resting.get(row[TENANT], 0) for row in call):
                    self.release_from(call)
                    continue
                first_wait.seconds = TENANT_FIRST_WAIT if any(row[TENANT] for row in call) else None
            yield call

    def _take_batches(self) -> None:
        """Take enough lines to fill a call. A message that has failed before is kept out of batches."""
        size, self.split = self._batch_size or 1, False
        for failed_before, stretch in groupby(self.batch.take(size), lambda row: row[ATTEMPTS] > 0):
            alike, step = list(stretch), 1 if failed_before else size
            self.calls.extend(alike[start : start + step] for start in range(0, len(alike), step))

    def try_next(self, parts: Sequence[Call]) -> None:
        """Put the parts of a call that failed in front of the other calls."""
        self.calls.extendleft(reversed(parts))
        self.split = True

    def release_from(self, call: Call) -> None:
        """Release this call, and those that have not started."""
        self.calls.appendleft(call)
        self.release_calls()

    def release_calls(self) -> None:
        """Release the calls that have not started. Any thread may: the last goes first, so none is passed over."""
        with suppress(IndexError):
            while True:
                self.claim.release(self.calls.pop())

    def release_behind(self, failed: Call) -> None:
        """Release the later messages of the lines that these failed ones hold."""
        if self.batch.one_line:
            self.release_calls()
            return
        held_up = set(map(line_of, failed))
        for _ in range(len(self.calls)):
            rows = self.calls.popleft()
            self.claim.release(row for row in rows if line_of(row) in held_up)
            if free := [row for row in rows if line_of(row) not in held_up]:
                self.calls.append(free)

    def attempt_of(self, call: Call | None) -> Attempt:
        if call is None or call is not self.call:
            raise TransactionError("the delivery has ended or timed out, and its connection with it")
        if self.attempt is None:
            self.attempt = Attempt(self.database, self.batch, call, self.progress)
        return self.attempt

    def conn_of(self, call: Call | None) -> Any:
        return self.attempt_of(call).conn

    @property
    def conn(self) -> Any:
        return self.conn_of(self.call)
