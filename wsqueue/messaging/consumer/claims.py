"""The messages that one lease holds, and the one call that reports on them and claims more."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeVar

from wsqueue.messaging import codec
from wsqueue.messaging.consumer.fetch import ClaimedEntry, fetch
from wsqueue.messaging.consumer.lease import Lease, array
from wsqueue.messaging.consumer.prefetch import NOTHING, TICK, Demand
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.messaging.row import ID, size_of
from wsqueue.postgres.connections import TIMEOUT, Params, Row
from wsqueue.postgres.database import Database

T = TypeVar("T")

#: A consumer fetches ahead only while its payloads come to less than this.
MAX_BYTES = 32 * 2**20

Phase = Literal["running", "stopping", "leaving"]

_ACK_AND_CLAIM = """
SELECT status, taken, crashes, next_due, stored_turn FROM wsqueue.ack_and_claim(
    %(me)s, %(queue)s, %(turn)s, %(stored_turn)s, %(phase)s, %(quick)s,
    %(keep)s, %(done)s, %(committed)s, %(failures)s, %(settled)s, %(demand)s, %(lookahead)s, %(suspects)s
)
"""


class FailureReport(NamedTuple):
    id: int
    attempts: int
    deferrals: int
    delay: float | None  # None makes it a dead letter
    error: str


class ClaimResult(NamedTuple):
    rows: list[Row]
    entries: list[ClaimedEntry]  # that some of the rows came from
    status: str | None  # see wsqueue.ack_and_claim
    crashes: int  # of the one message, if the status is 'suspect'
    next_due: float | None


class Claims:
    """Any thread may report on a message, by adding it to one of the deques. Only the claim loop calls the methods.

    The database hears of an entry's messages all at once, when the entry is *settled*: once all have an outcome, or a
    tick after the first has. Those that are unfinished then become rows, and are reported like any others.
    """

    def __init__(self, database: Database, lease: Lease, settings: ConsumerSettings):
        self.lease = lease
        self.queue = settings.queue
        #: By id, the size and the time of claim of each message that no report has come for. The oldest is first.
        self.held: dict[int, tuple[int, float]] = {}
        #: Handled without a transaction, and yet to be deleted.
        self.done: deque[int] = deque()
        #: Finished by their handler's transaction.
        self.committed: deque[int] = deque()
        self.failures: deque[FailureReport] = deque()
        self.released: deque[int] = deque()
        #: The tags of handlers' transactions that the server has to end before it hears of their failure.
        self.abandoned_tags: deque[int] = deque()
        #: Whether the database may list other rows for this consumer than it should.
        self.out_of_sync = False
        #: When :meth:`collect_reports` will next settle an entry that is only partly finished.
        self.settle_at = math.inf
        #: False once a handler has used repeatable read or serializable. Such a transaction cannot see rows that are
        #: unpacked after its start, so from then on entries are unpacked before they are claimed.
        self.takes_entries = True
        self._database = database
        self._settings = settings
        self._turns = itertools.count(1)
        self._stored_turn = 0
        self._entries: list[ClaimedEntry] = []  # those that are not settled
        # What has been collected, and what the database has not confirmed.
        self._done: set[int] = set()
        self._committed: set[int] = set()
        self._released: set[int] = set()
        self._failures: dict[int, FailureReport] = {}
        self._settlements: dict[ClaimedEntry, dict[str, Any]] = {}

    def release(self, rows: Iterable[Row]) -> None:
        """Let these messages be claimed again. Any thread may call this."""
        self.released.extend(map(itemgetter(ID), rows))

    @property
    def unsent(self) -> bool:
        """Whether there are outcomes that the database may not have."""
        return bool(self._done or self._committed or self._failures or self._settlements)

    def collect_reports(self, *, settle_all: bool = False) -> None:
        done, committed, released = _drain(self.done), _drain(self.committed), _drain(self.released)
        failures = {failure.id: failure for failure in _drain(self.failures)}
        self._done.update(done)
        self._committed.update(committed)
        self._released.update(released)
        self._failures.update(failures)
        reported = {*done, *committed, *released, *failures}
        deque(map(self.held.pop, reported), maxlen=0)

        now, unsettled = time.monotonic(), []
        for entry in self._entries:
            in_rows = len(reported)
            reported -= entry.ids
            entry.unreported -= in_rows - len(reported)
            if entry.unreported == len(entry.ids):
                entry.untouched_at = now
            if settle_all or not entry.unreported or now >= entry.untouched_at + TICK:
                self._settle(entry)
            else:
                unsettled.append(entry)
        self._entries = unsettled
        begun = (entry.untouched_at for entry in unsettled if entry.unreported < len(entry.ids))
        self.settle_at = min(begun, default=math.inf) + TICK
        self.out_of_sync |= bool(reported)

    def _settle(self, entry: ClaimedEntry) -> None:
        committed = self._committed & entry.ids
        unfinished = entry.ids - self._done - committed
        self._done -= entry.ids
        self._committed -= committed
        self._settlements[entry] = {"entry": entry.id, "unfinished": list(unfinished), "committed": list(committed)}
        self.out_of_sync = True

    def ack_and_claim(
        self,
        demand: Demand = NOTHING,
        *,
        phase: Phase = "running",
        timeout: float = TIMEOUT,
        sent: Callable[[], None] | None = None,
    ) -> ClaimResult:
        """Send the reports, and claim more. After an error it is safe to call again.

        ``sent`` is called while the server works.
        """
        self.collect_reports(settle_all=phase == "leaving")
        self.out_of_sync = True
        while self.abandoned_tags:
            self._query("SELECT wsqueue.end_transactions(%(tag)s, %(tag)s)", {"tag": self.abandoned_tags[0]})
            self.abandoned_tags.popleft()
        packed = set().union(*(entry.ids for entry in self._entries))
        done, committed = self._done - packed, self._committed - packed
        failures = [failure._asdict() for failure in self._failures.values() if failure.id not in packed]
        keep = [] if phase == "leaving" else [*(self.held.keys() - packed), *(entry.id for entry in self._entries)]
        oldest_claim = next(iter(self.held.values()), (0, math.inf))[1]
        free_bytes = MAX_BYTES - sum(map(itemgetter(0), self.held.values()))
        block_limit = demand.block_limit if self.takes_entries else 0
        arguments = {
            "me": self.lease.id,
            "queue": self.queue,
            "turn": next(self._turns),
            "stored_turn": self._stored_turn,
            "phase": phase,
            "quick": demand.quick and time.monotonic() < oldest_claim + 2 * TICK,
            "keep": array(keep),
            "done": array(done),
            "committed": array(committed),
            "failures": codec.dumps_plain(failures) if failures else None,
            "settled": codec.dumps_plain(list(self._settlements.values())) if self._settlements else None,
            "demand": f"({demand.want},{demand.idle},{block_limit},{demand.room},{free_bytes})",
            "lookahead": self._settings.poll_interval,
            "suspects": self.lease.suspects(),
        }
        [(status, taken, crashes, next_due, stored_turn)] = self._database.query(
            _ACK_AND_CLAIM, arguments, via=self.lease.connection, timeout=timeout, sent=sent
        )
        if status == "lost":
            self.lease.mark_lost()
            return ClaimResult([], [], status, 0, None)
        self._stored_turn = stored_turn
        self._done -= done
        self._committed -= committed
        self._released &= packed
        self._failures = {failed: report for failed, report in self._failures.items() if failed in packed}
        self._settlements = {}
        rows, entries = self._fetch(taken) if taken else ([], [])
        self.out_of_sync = bool(taken) and not rows
        return ClaimResult(rows, entries, status, crashes or 0, next_due)

    def clear_blame(self) -> None:
        """After an eviction that this process has survived, take back the crash that it counted for each message."""
        ids = {*self.held, *self._done, *self._released, *self._failures}
        ids.update(*(entry.ids for entry in self._settlements))
        self._query("SELECT wsqueue.clear_blame(%s, %s)", (self.queue, array(ids)))

    def _query(self, sql: str, params: Params) -> list[Row]:
        return self._database.query(sql, params, via=self.lease.connection)

    def _fetch(self, taken: list[int]) -> tuple[list[Row], list[ClaimedEntry]]:
        claim = {"me": self.lease.id, "queue": self.queue, "turn": self._stored_turn}
        rows, singles, entries = fetch(lambda sql, ids: self._query(sql, {**claim, "ids": array(ids)}), taken)
        now = time.monotonic()
        self.held.update({row[ID]: (size_of(row), now) for row in singles})
        for entry in entries:
            self.held.update(dict.fromkeys(entry.ids, (entry.size // len(entry.ids), now)))
            entry.untouched_at = now
        self._entries += entries
        return rows, entries


def _drain(items: deque[T]) -> list[T]:
    """Take what is there, while other threads go on adding."""
    return list(itertools.starmap(items.popleft, itertools.repeat((), len(items))))
