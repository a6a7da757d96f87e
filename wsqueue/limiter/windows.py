"""Exact windows. Pure: handed the time, and without threads.

A log keeps the time of each grant and the running total of the costs before it. What any window holds, and when it
will fit a cost, are then one binary search each, however large the limit. All limits of one unit read the same log.
"""

from __future__ import annotations

import itertools
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from struct import pack
from typing import NamedTuple

from wsqueue.limiter.clock import NEVER
from wsqueue.limiter.periods import Calendar
from wsqueue.limiter.rules import Rules, Windows

#: How many calls of one cost fit under a new ceiling at most. Renewing it moves the pending grants to compact arrays.
CEILING_CALLS = 512
#: How many observations a log holds. Beyond that, two become one that is as strict as both.
MAX_OBSERVATIONS = 8

#: A place in a key's history: a time, and the total of its plain log, which orders the grants of one time.
Mark = tuple[int, int]


class Observation(NamedTuple):
    """What a service reported at ``since``: until that time, the log's total may not pass ``most``."""

    until: int
    most: int
    since: Mark

    def implies(self, other: Observation) -> bool:
        # An older one implies nothing, because a refund for a grant between the two would loosen it alone.
        return self.until >= other.until and self.most <= other.most and self.since >= other.since


class GrantLog:
    """The grants of one unit that may still be inside a window, oldest first.

    Two caches keep a grant far from the limit cheap. ``total``, the cost of all grants so far, may rise to ``ceiling``
    without a search: what fits only grows with time, so an earlier result of :meth:`available` stays a lower bound.
    ``pending`` holds the time and the total of each new grant, until a search needs them in the arrays.

    Fields that belong together change with no call in between, so neither Ctrl-C nor a fork sees half of a change.
    """

    __slots__ = ("_calendar", "_observations", "_rules", "_times", "_totals", "_windows", "ceiling", "pending", "total")

    def __init__(self, windows: Windows, rules: Rules, calendar: Calendar):
        self._windows = windows
        self._rules = rules  # for how much history to keep
        self._calendar = calendar
        self._times = array("q")
        self._totals = array("q", (0,))  # the cost before each grant, and last the cost of all
        self._observations: tuple[Observation, ...] = ()
        self.total = self.ceiling = 0
        self.pending: list[int] = []

    def __len__(self) -> int:
        return len(self._times) + len(self.pending) // 2

    def set_windows(self, windows: Windows, rules: Rules) -> None:
        self.ceiling, self._windows, self._rules = 0, windows, rules

    def fits(self, cost: int, now: int) -> bool:
        if self.total + cost <= self.ceiling and cost:  # a ceiling of 0 is no proof, even for a cost of 0
            return True
        available = self.available(now)
        self.ceiling = self.total + min(available, max(cost, 1) * CEILING_CALLS)
        return cost <= available

    def available(self, now: int) -> int:
        """The cost that fits in every window now. It is negative while more is owed."""
        if self.pending:
            self._flush(now)
        times, totals = self._times, self._totals
        available = NEVER
        for size, span, resets in self._windows:
            before = now - span if resets is None else self._calendar.current(resets, now)[0] - 1
            left = size - totals[-1] + totals[bisect_right(times, before)]
            if left < available:
                available = left
        for until, most, _ in self._observations:
            if now < until:
                available = min(available, most - self.total)
        return available

    def available_at(self, cost: int, now: int) -> int:
        """When that cost fits, from now on. A cost larger than a window is taken to fill it as often as it can."""
        if self.pending:
            self._flush(now)
        at = now
        for size, span, resets in self._windows:
            refills = (cost - 1) // size if cost else 0
            expiring = bisect_left(self._totals, self.total + cost - (refills + 1) * size)
            if resets is None:
                first = max(now, self._times[expiring - 1] + span) if expiring else now
            else:
                start, end = self._calendar.current(resets, now)
                first, span = end if expiring and self._times[expiring - 1] >= start else now, end - start
            at = max(at, first + refills * span)
        for until, most, _ in self._observations:
            if self.total + cost > most:
                at = max(at, until)
        return at

    def add(self, now: int, cost: int) -> None:
        """Record a grant. Its time is not before the last one's."""
        self.total += cost
        self.pending += now, self.total

    def refund(self, mark: Mark, cost: int, now: int) -> None:
        """Lower the cost of an earlier grant. That takes a step for each grant since."""
        if self.pending:
            self._flush(now)
        totals = self._totals
        first, after = bisect_left(self._times, mark[0]), bisect_right(self._times, mark[0])
        refunded = min(cost, totals[after] - totals[first])  # none if the grant has been dropped
        # Grants of one time expire together, so it does not matter which of them is lowered.
        lowered = array("q", (min(total, totals[after] - refunded) for total in totals[first:after]))
        lowered.extend(total - refunded for total in totals[after:])
        # What a service said after the grant has already counted what the call really cost.
        observations = tuple(
            each._replace(most=each.most - refunded + (cost if each.since < mark else 0)) for each in self._observations
        )
        totals[first:], self.total, self.ceiling, self._observations = lowered, lowered[-1], 0, observations

    def total_at(self, time: int, now: int, skip: int = 0) -> int:
        """The total after the grants up to that time, but for the last ``skip`` of those at that very time."""
        if self.pending:
            self._flush(now)
        return self._totals[max(bisect_left(self._times, time), bisect_right(self._times, time) - skip)]

    def observe(self, new: Observation, now: int) -> None:
        live = [each for each in self._observations if each.until > now]
        if not any(each.implies(new) for each in live):
            live = sorted([new, *(each for each in live if not new.implies(each))])
        if len(live) > MAX_OBSERVATIONS:
            index = min(range(len(live) - 1), key=lambda index: live[index + 1].until - live[index].until)
            one, other = live[index : index + 2]
            live[index : index + 2] = [Observation(other.until, min(one.most, other.most), max(one.since, other.since))]
        self.ceiling, self._observations = 0, tuple(live)

    def forget_observations(self) -> None:
        self._observations = ()

    def grants(self, now: int) -> Iterator[tuple[int, int]]:
        """The time and the cost of each."""
        if self.pending:
            self._flush(now)
        return zip(self._times, (after - before for before, after in itertools.pairwise(self._totals)), strict=True)

    def _horizon(self, now: int) -> int:
        """The latest time whose grants no limit needs."""
        horizon = now - self._rules.span
        for resets in self._rules.resets:
            horizon = min(horizon, self._calendar.current(resets, now)[0] - 1)
        return horizon

    def _flush(self, now: int) -> None:
        """Move the pending grants to the arrays, and drop the expired ones."""
        # Packing is several times as fast as array's own conversion of each number.
        pending = array("q", pack(f"{len(self.pending)}q", *self.pending))
        self._times += pending[::2]
        self._totals += pending[1::2]
        self.pending = []
        # Dropping only once a quarter has expired keeps the cost of moving the rest constant for each grant.
        horizon = self._horizon(now)
        if self._times[len(self._times) // 4] <= horizon:
            expired = bisect_right(self._times, horizon)
            del self._times[:expired], self._totals[:expired]

    def expired(self, now: int) -> bool:
        """Whether neither a grant nor an observation still counts."""
        if self._observations and self._observations[-1].until > now:
            return False
        if self.pending:
            return self.pending[-2] <= self._horizon(now)
        return not self._times or self._times[-1] <= self._horizon(now)
