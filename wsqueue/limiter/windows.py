"""Exact sliding windows. Pure: handed the time, and without threads.

A log keeps the time of each grant and the running total of the costs before it. What any window holds, and when it
will fit a cost, are then one binary search each, however large the limit. All limits of a pool read the same log.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from struct import pack
from typing import NamedTuple

from wsqueue.limiter.clock import NEVER, nanoseconds
from wsqueue.limiter.settings import Limit


class Window(NamedTuple):
    """A limit in the clock's units. A grant at ``t`` counts from then until just before ``t + span``."""

    size: int
    span: int


Windows = tuple[Window, ...]


def windows(limits: Iterable[Limit], share: float = 1) -> Windows:
    """The share of each limit, with the longest span last."""
    # Rounded first, because 100 * 0.29 is slightly under 29.
    parts = (Window(max(1, math.floor(round(x.count * share, 6))), max(1, nanoseconds(x.per))) for x in limits)
    return tuple(sorted(parts, key=lambda window: window.span))


class GrantLog:
    """The grants that may still be inside a window, oldest first.

    Two caches keep a grant far from the limit cheap. ``total``, the cost of all grants so far, may rise to ``ceiling``
    without a search: what fits only grows with time, so an earlier result of :meth:`available` stays a lower bound.
    ``pending`` holds the time and the total of each new grant, until a search needs them in the arrays.

    Fields that belong together change with no call in between, so neither Ctrl-C nor a fork sees half of a change.
    """

    __slots__ = ("_times", "_totals", "_windows", "ceiling", "pending", "total")

    def __init__(self, windows: Windows):
        self._windows = windows
        self._times = array("q")
        self._totals = array("q", (0,))  # the cost before each grant, and last the cost of all
        self.total = self.ceiling = 0
        self.pending: list[int] = []

    def __len__(self) -> int:
        return len(self._times) + len(self.pending) // 2

    def available(self, now: int) -> int:
        """The cost that fits in every window now."""
        if self.pending:
            self._flush()
        times, totals = self._times, self._totals
        available = NEVER
        for size, span in self._windows:
            left = size - totals[-1] + totals[bisect_right(times, now - span)]
            if left < available:
                available = left
        return available

    def available_at(self, cost: int, now: int) -> int:
        """When that cost fits, from now on. A cost larger than a window is taken to fill it as often as it can."""
        if self.pending:
            self._flush()
        at = now
        for size, span in self._windows:
            refills, rest = divmod(cost - 1, size)
            expiring = bisect_left(self._totals, self._totals[-1] + rest + 1 - size)
            first = max(now, self._times[expiring - 1] + span) if expiring else now
            at = max(at, first + refills * span)
        return at

    def add(self, now: int, cost: int) -> None:
        """Record a grant. Its time is not before the last one's."""
        self.total += cost
        self.pending += now, self.total

    def _flush(self) -> None:
        """Move the pending grants to the arrays, and drop the expired ones."""
        if not self._windows:
            self.pending = []
            return
        # Packing is several times as fast as array's own conversion of each number.
        pending = array("q", pack(f"{len(self.pending)}q", *self.pending))
        self._times += pending[::2]
        self._totals += pending[1::2]
        self.pending = []
        # Dropping only once a quarter has expired keeps the cost of moving the rest constant for each grant.
        horizon = pending[-2] - self._windows[-1].span
        if self._times[len(self._times) // 4] <= horizon:
            expired = bisect_right(self._times, horizon)
            del self._times[:expired], self._totals[:expired]

    def expired(self, now: int) -> bool:
        """Whether no window holds a grant."""
        if not self._windows:
            return True
        if self.pending:
            return self.pending[-2] + self._windows[-1].span <= now
        return not self._times or self._times[-1] + self._windows[-1].span <= now
