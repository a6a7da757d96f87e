"""What has become of claimed messages, on its way from the workers to the database. Pure: it is handed the time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from wsqueue.messaging.consumer.prefetch import TICK
from wsqueue.messaging.row import ID
from wsqueue.postgres.connections import Row

_id_of = itemgetter(ID)


class FailureReport(NamedTuple):
    id: int
    attempts: int
    deferrals: int
    delay: float | None  # None makes it a dead letter
    error: str
    rests: str | None = None  # the tenant that gets no further message until this one is due


@dataclass
class Unsent:
    """The outcomes that the database has not confirmed."""

    done: list[int] = field(default_factory=list)
    committed: list[int] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    failures: list[FailureReport] = field(default_factory=list)
    settled: list[dict[str, Any]] = field(default_factory=list)  # see wsqueue.settlements
    settled_ids: list[Sequence[int]] = field(default_factory=list)  # the messages of each of those entries
    results: dict[int, str] = field(default_factory=dict)


class OpenClaim:
    """The messages of one claim, until each has an outcome. Any thread may add an outcome to one of the four lists.

    The database hears of the messages of entries all at once, when the claim is *settled*: once all have an outcome, or
    a tick after the first has. Those that are unfinished then become rows, and are reported like any others. A claim
    that is finished within that time costs no work for each message.
    """

    def __init__(self, rows: list[Row], entries: dict[int, Sequence[int]], size: int, now: float):
        self.rows = rows
        #: The ids of the messages that came in each entry.
        self.entries = entries
        self.claimed_at = now
        self.done: list[Row] = []  # handled without a transaction, and yet to be deleted
        self.committed: list[Row] = []  # finished by their handler's transaction
        self.released: list[Row] = []
        self.failures: list[FailureReport] = []
        #: With ``keep``, the JSON that handlers returned, by id. It is added before the outcome.
        self.results: dict[int, str] = {}
        self._size = size
        self._untouched_at = now  # the latest time at which no message had an outcome
        #: The messages that have no outcome yet, or None until the claim is settled.
        self._open: set[int] | None = None if entries else set(map(_id_of, rows))
        self._entry_by_id: dict[int, int] | None = None

    def release(self, rows: Iterable[Row]) -> None:
        """Let these messages be claimed again."""
        self.released += list(rows)

    def entry_of(self, row: Row) -> int | None:
        if self._entry_by_id is None:
            self._entry_by_id = {each: entry for entry, ids in self.entries.items() for each in ids}
        return self._entry_by_id.get(row[ID])

    @property
    def count(self) -> int:
        """How many messages the consumer still holds."""
        return len(self.rows if self._open is None else self._open)

    @property
    def size(self) -> int:
        """About how many bytes those are."""
        return self._size * self.count // len(self.rows)

    @property
    def settle_at(self) -> float:
        return self._untouched_at + TICK if self._open is None and self._outcomes() else math.inf

    def row_ids(self) -> Iterable[int]:
        """The rows that the database has to keep for this claim."""
        return [*self.entries, *self._single_ids()] if self._open is None else self._open

    def message_ids(self) -> Iterable[int]:
        return map(_id_of, self.rows) if self._open is None else self._open

    def collect(self, unsent: Unsent, now: float, *, settle: bool) -> bool:
        """Move the outcomes that are ready to be reported. Returns whether there were any."""
        if self._open is None:
            outcomes = self._outcomes()
            if not outcomes:
                self._untouched_at = now
            if len(self.done) == len(self.rows):
                unsent.settled += [{"entry": entry, "unfinished": [], "committed": []} for entry in self.entries]
                unsent.settled_ids += self.entries.values()
                unsent.done += self._single_ids()
                unsent.results |= self.results
                self._open = set()
                return True
            if not settle and outcomes < len(self.rows) and now < self._untouched_at + TICK:
                return False
        elif not self._outcomes():
            return False

        done, committed, released = (
            set(map(_id_of, _take(each))) for each in (self.done, self.committed, self.released)
        )
        failures = _take(self.failures)
        if self.results:
            unsent.results |= {each: self.results[each] for each in done if each in self.results}
        settling = self._open is None
        self._open = set(self.message_ids()) if self._open is None else self._open
        self._open.difference_update(done, committed, released, [failure.id for failure in failures])
        for entry, ids in self.entries.items() if settling else ():
            unfinished = set(ids).difference(done, committed)
            unsent.settled.append({"entry": entry, "unfinished": [*unfinished], "committed": [*committed & {*ids}]})
            unsent.settled_ids.append(ids)
            done.difference_update(ids)
            committed.difference_update(ids)
        unsent.done += done
        unsent.committed += committed
        unsent.released += released
        unsent.failures += failures
        return True

    def _outcomes(self) -> int:
        return len(self.done) + len(self.committed) + len(self.released) + len(self.failures)

    def _single_ids(self) -> set[int]:
        if sum(map(len, self.entries.values())) == len(self.rows):
            return set()
        return set(map(_id_of, self.rows)).difference(*self.entries.values())


def _take(items: list[Any]) -> list[Any]:
    """Remove what is there, while other threads go on appending."""
    taken = items[:]
    del items[: len(taken)]
    return taken
