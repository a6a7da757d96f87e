"""The messages that one lease holds, and the one call that reports on them and claims more."""

from __future__ import annotations

import itertools
import json
from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeVar

from wsqueue.messaging.consumer.lease import Lease, array
from wsqueue.messaging.row import DEFERRALS, ID, select_list, size_of
from wsqueue.postgres.connections import TIMEOUT, Params, Row
from wsqueue.postgres.database import Database

T = TypeVar("T")

#: A consumer fetches ahead only while its payloads come to less than this.
MAX_BYTES = 32 * 2**20

Phase = Literal["running", "stopping", "leaving"]

_ACK_AND_CLAIM = """
SELECT status, taken, crashes, next_due, stored_turn FROM wsqueue.ack_and_claim(
    me => %(me)s, of_queue => %(queue)s, this_turn => %(turn)s, last_stored_turn => %(stored_turn)s, phase => %(phase)s,
    keep => %(keep)s, done => %(done)s, committed => %(committed)s, failures => %(failures)s,
    want => %(want)s, idle => %(idle)s, max_bytes => %(max_bytes)s, suspects => %(suspects)s
)
"""
# The test of the turn fails after a failover that lost the claim, when the ids may belong to other messages.
# The subquery keeps the planner from weighing each id.
_READ = f"""
SET LOCAL enable_seqscan = off;
SELECT {select_list(DEFERRALS, error="NULL")} FROM wsqueue.message WHERE id = ANY ((SELECT %s::int8[])::int8[])
AND EXISTS (SELECT FROM wsqueue.consumer WHERE id = %s AND turn = %s)
"""


class FailureReport(NamedTuple):
    id: int
    attempts: int
    deferrals: int
    delay: float | None  # None makes it a dead letter
    error: str


class ClaimResult(NamedTuple):
    rows: list[Row]
    status: str | None  # see wsqueue.ack_and_claim
    crashes: int  # of the one message, if the status is 'suspect'
    next_due: float | None


class Claims:
    """Any thread may report on a message, by adding it to one of the deques. Only the claim loop calls the methods."""

    def __init__(self, database: Database, lease: Lease, queue: str):
        self.lease = lease
        #: The size of each message that no report has come for, by id.
        self.held: dict[int, int] = {}
        #: Handled without a transaction, and yet to be deleted.
        self.done: deque[int] = deque()
        #: Deleted by their handler's transaction.
        self.committed: deque[int] = deque()
        self.failures: deque[FailureReport] = deque()
        self.released: deque[int] = deque()
        #: The tags of handlers' transactions that the server has to end before it hears of their failure.
        self.abandoned_tags: deque[int] = deque()
        #: Whether the database may list other messages for this consumer than :attr:`held` does.
        self.out_of_sync = False
        self._database = database
        self._queue = queue
        self._turns = itertools.count(1)
        self._stored_turn = 0
        self._unsent_done: list[int] = []
        self._unsent_committed: list[int] = []
        self._unsent_failures: list[FailureReport] = []
        self._unsent_released: list[int] = []

    def release(self, rows: Iterable[Row]) -> None:
        """Let these messages be claimed again. Any thread may call this."""
        self.released.extend(row[ID] for row in rows)

    @property
    def unsent(self) -> bool:
        """Whether there are outcomes that the database may not have."""
        return bool(self._unsent_done or self._unsent_committed or self._unsent_failures)

    def collect_reports(self) -> None:
        done, committed, failures, released = (
            _drain(self.done),
            _drain(self.committed),
            _drain(self.failures),
            _drain(self.released),
        )
        self._unsent_done += done
        self._unsent_committed += committed
        self._unsent_failures += failures
        self._unsent_released += released
        for message_id in (*done, *committed, *(failure.id for failure in failures), *released):
            del self.held[message_id]
            self.out_of_sync = True

    def ack_and_claim(
        self,
        want: int = 0,
        idle: int = 0,
        *,
        phase: Phase = "running",
        timeout: float = TIMEOUT,
        sent: Callable[[], None] | None = None,
    ) -> ClaimResult:
        """Send the reports, and claim up to ``want`` messages of which ``idle`` could start at once.

        After an error it is safe to call again. ``sent`` is called while the server works.
        """
        self.collect_reports()
        self.out_of_sync = True
        while self.abandoned_tags:
            self._query("SELECT wsqueue.end_transactions(%(tag)s, %(tag)s)", {"tag": self.abandoned_tags[0]})
            self.abandoned_tags.popleft()
        failures = [failure._asdict() for failure in self._unsent_failures]
        arguments = {
            "me": self.lease.id,
            "queue": self._queue,
            "turn": next(self._turns),
            "stored_turn": self._stored_turn,
            "phase": phase,
            "keep": array(() if phase == "leaving" else self.held),
            "done": array(self._unsent_done),
            "committed": array(self._unsent_committed),
            "failures": json.dumps(failures, ensure_ascii=False) if failures else None,
            "want": want,
            "idle": idle,
            "max_bytes": MAX_BYTES - sum(self.held.values()),
            "suspects": self.lease.suspects(),
        }
        [(status, taken, crashes, next_due, stored_turn)] = self._database.query(
            _ACK_AND_CLAIM, arguments, via=self.lease.connection, timeout=timeout, sent=sent
        )
        if status == "lost":
            self.lease.mark_lost()
            return ClaimResult([], status, 0, None)
        self._stored_turn = stored_turn
        self._unsent_done, self._unsent_committed, self._unsent_failures, self._unsent_released = [], [], [], []
        rows = self._read(taken) if taken else []
        self.out_of_sync = len(rows) < len(taken or ())
        return ClaimResult(rows, status, crashes, next_due)

    def clear_blame(self) -> None:
        """After an eviction that this process has survived, take back the crash that it counted for each message."""
        failed = (failure.id for failure in self._unsent_failures)
        ids = array((*self.held, *self._unsent_done, *failed, *self._unsent_released))
        self._query("SELECT wsqueue.clear_blame(%s, %s)", (self._queue, ids))

    def _query(self, sql: str, params: Params) -> list[Row]:
        return self._database.query(sql, params, via=self.lease.connection)

    def _read(self, ids: list[int]) -> list[Row]:
        found = {row[ID]: row for row in self._query(_READ, (array(ids), self.lease.id, self._stored_turn))}
        rows = [found[message_id] for message_id in ids if message_id in found]
        self.held.update({row[ID]: size_of(row) for row in rows})
        return rows


def _drain(items: deque[T]) -> list[T]:
    return [items.popleft() for _ in range(len(items))]
