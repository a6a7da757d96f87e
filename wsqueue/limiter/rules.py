"""Limits as both backends apply them: windows in the clock's units, by queue and unit. Pure."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from wsqueue.core.cron import Cron
from wsqueue.limiter.clock import SECOND, nanoseconds
from wsqueue.limiter.settings import Limit

#: The unit of the limits that name none. It counts calls, or a ``cost`` that is a number.
PLAIN = ""
#: In place of a queue's name: the calls of all queues.
WHOLE = ""
#: How long grants are kept where no limit needs them, so that an answer can still be placed among them.
LEAST_HISTORY = 10 * SECOND

#: An amount for each unit that has a name.
Units = Mapping[str, int]
#: The same, with ``PLAIN`` among the units.
Cost = Mapping[str, int]


class Window(NamedTuple):
    """A grant at ``t`` counts until just before ``t + span``, or with ``resets`` until the next of its times."""

    size: int
    span: int
    resets: Cron | None = None


Windows = tuple[Window, ...]


def windows(limits: Iterable[Limit], share: float = 1) -> Windows:
    """The share of each limit."""
    return tuple(
        Window(
            max(1, math.floor(round(limit.count * share, 6))),  # rounded first, because 100 * 0.29 is under 29
            0 if limit.per is None else max(1, nanoseconds(limit.per)),
            None if limit.resets is None else Cron(limit.resets, limit.tz),
        )
        for limit in limits
    )


class Rules:
    """The limits of one key, or those over all keys.

    :param shares: The share of each queue that may not use all of a limit.
    :param declared: The limits that these stand in for. History is kept for them too, because they may come back.
    """

    def __init__(self, limits: Iterable[Limit], shares: Mapping[str, float], declared: Iterable[Limit] = ()):
        self.limits = limits = tuple(limits)
        self.shares = shares
        self.windows = {
            (queue, unit or PLAIN): windows([limit for limit in limits if limit.unit == unit], share)
            for queue, share in {WHOLE: 1, **shares}.items()
            for unit in dict.fromkeys(limit.unit for limit in limits)
        }
        kept = windows([*limits, *declared])
        #: History is kept for this long, and for the current period of each of ``resets``.
        self.span = max((window.span for window in kept), default=LEAST_HISTORY)
        self.resets = {window.resets for window in kept if window.resets}
        self._most = {meter: min(window.size for window in each) for meter, each in self.windows.items()}

    def too_costly(self, queue: str, cost: Cost) -> str | None:
        """Why that cost can never fit, or None if it can."""
        for unit, amount in cost.items():
            if amount > (most := self._most.get((queue if queue in self.shares else WHOLE, unit), amount)):
                suffix = unit and f" {unit}"
                return f"a cost of {amount}{suffix} can never fit, because the limits allow from 1 to {most}{suffix}"
        return None


def own(limits: Iterable[Limit]) -> list[Limit]:
    """The limits of which each key has a copy."""
    return [limit for limit in limits if not limit.all_keys]


def common(limits: Iterable[Limit]) -> list[Limit]:
    """The limits over all keys."""
    return [limit for limit in limits if limit.all_keys]


def plus(cost: Cost, more: Cost) -> Cost:
    return {**cost, **{unit: cost.get(unit, 0) + amount for unit, amount in more.items()}}
