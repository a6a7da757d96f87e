"""Exact sliding windows. Pure: handed the time, and without threads.

A log keeps the time of each grant and the running total of the costs before it. What any window holds, and when it
will have room, are then one binary search each, however large the limit. All limits of a pool read the same log.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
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
    # Rounded first, because 100 * 0.29 is a hair under 29.
    parts = (Window(max(1, math.floor(round(x.count * share, 6))), max(1, nanoseconds(x.per))) for x in limits)
    return tuple(sorted(parts, key=lambda window: window.span))


class Log:
    """The grants that may still be inside a window, oldest first.

    The two arrays change with no call in between, so neither Ctrl-C nor a fork can see one without the other.
    """

    __slots__ = ("_times", "_totals", "_windows")

    def __init__(self, windows: Windows):
        self._windows = windows
        self._times = array("q")
        self._totals = array("q", (0,))  # the cost before each grant, and last the cost of all

    def __len__(self) -> int:
        return len(self._times)

    def room(self, now: int) -> int:
        """The cost that fits in every window now."""
        times, totals = self._times, self._totals
        room = NEVER
        for size, span in self._windows:
            left = size - totals[-1] + totals[bisect_right(times, now - span)]
            if left < room:
                room = left
        return room

    def opening(self, cost: int, now: int) -> int:
        """When that cost fits, from now on. More than a window holds is taken to go as fast as it can."""
        opening = now
        for size, span in self._windows:
            refills, rest = divmod(cost - 1, size)
            leaving = bisect_left(self._totals, self._totals[-1] + rest + 1 - size)
            first = max(now, self._times[leaving - 1] + span) if leaving else now
            opening = max(opening, first + refills * span)
        return opening

    def add(self, now: int, cost: int) -> None:
        if self._windows:
            self._extend(array("q", (now,)), array("q", (self._totals[-1] + cost,)))

    def add_many(self, times: list[int]) -> None:
        """Record grants that cost 1. Their times are sorted, and none is before the last one recorded."""
        if self._windows and times:
            first = self._totals[-1] + 1
            self._extend(array("q", times), array("q", list(range(first, first + len(times)))))

    def _extend(self, times: array[int], totals: array[int]) -> None:
        self._times += times
        self._totals += totals
        # Cutting only once a quarter has expired keeps the cost of moving the rest constant for each grant.
        horizon = times[-1] - self._windows[-1].span
        if self._times[len(self._times) // 4] <= horizon:
            expired = bisect_right(self._times, horizon)
            del self._times[:expired], self._totals[:expired]

    def expired(self, now: int) -> bool:
        return not self._times or self._times[-1] + self._windows[-1].span <= now
