"""Changing from one connection to another without a gap, a duplicate or a change of order. Pure: no thread or clock.

Two connections carry the same events, but each has its own delay, and may interleave the symbols in its own way. Only
each symbol's order is common to both. So their items are never mixed. The old connection delivers, and the new one's
items are held. At the change, the held items that the old one has not delivered follow, and then the rest of the new.

That is complete if, for every symbol, the old connection has come as far as the new one's first event. Symbols are not
known here, so :func:`joins` judges it by the ids that both have seen.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from wsqueue.websocket.chunk import Chunk
from wsqueue.websocket.identity import RecentIds

#: Without a common event, two connections must have been up together for this long, with the feed quiet.
QUIET_OVERLAP = 1.0
#: With common events, those must span this many seconds before the first that only the new connection has.
LEAST_OVERLAP = 0.25
#: After the overlap, the least time for which an old connection that lacks events of the new one is listened to.
PATIENCE = 3.0


class HoldLimits(NamedTuple):
    """The bounds on what a rotation or a standby holds back."""

    items: int
    bytes: int

    @property
    def ids(self) -> int:
        """How many ids to remember: enough for all that can be held, and for a connection as far behind again."""
        return max(100_000, 2 * min(self.items, self.bytes // 128))


def joins(first_unknown: int | None, last_known: int | None) -> bool:
    """Whether a new connection continues an old one, given where its events are that the old one did and did not have.

    The places count the new connection's events. Between the two, the interleavings differ. The events before must
    outnumber those, or a symbol that was slow on the old connection may not have reached the start of the new.
    """
    if last_known is None:
        return False
    return first_unknown is None or first_unknown > last_known - first_unknown


class Overlap:
    """The new connection's items during one rotation. ``recent`` has the ids that the old connection has delivered."""

    def __init__(self, recent: RecentIds, seconds: float, limits: HoldLimits):
        self._recent = recent
        self._seconds = seconds
        self._limits = limits
        self._held: list[Chunk] = []
        self._count = self._size = 0
        self._stale = 0  # how many of the held items the old connection has delivered since
        self._events = 0  # how many the new connection has had
        self._unknown: dict[str, int] = {}  # the place of each that the old connection has not delivered
        self._first_arrival: float | None = None  # of the first of them all
        self._last_known: int | None = None
        self._caught_up_to = -1  # the last place that the old connection reached later than the new
        self._began: float | None = None
        self._old_is_busy = False  # whether the old connection has had an event since half of the overlap had passed
        self._half_over = False
        self._end: tuple[int, float] | None = None  # at the end of the overlap: _events, and the old one's idle time

    def room(self) -> tuple[int, int] | None:
        """The items and bytes that may still be held."""
        if self._stale * 8 > self._count:
            self._drop_delivered()
        items, size = self._limits.items - self._count, self._limits.bytes - self._size
        return (items, size) if items > 0 and size > 0 else None

    def hold(self, chunk: Chunk) -> None:
        wanted = []
        for id in chunk.ids or ():
            wanted.append(not id or not (id in self._recent or id in self._unknown))
            if id:
                if wanted[-1]:
                    self._unknown[id] = self._events
                elif id in self._recent:
                    self._last_known = self._events
                self._events += 1
        if self._events and self._first_arrival is None:
            self._first_arrival = chunk.arrived
        if (chunk := chunk.select(wanted)).items:
            self._held.append(chunk)
            self._count += len(chunk.items)
            self._size += chunk.memory

    def delivered(self, ids: Iterable[str | None]) -> None:
        """Report events of the old connection."""
        for id in ids:
            if id and self._half_over:
                self._old_is_busy = True
            if id and (place := self._unknown.pop(id, None)) is not None:
                self._stale += 1
                self._caught_up_to = max(self._caught_up_to, place)
                self._last_known = max(self._last_known or 0, place)

    def subscribed(self, now: float) -> None:
        """Report that the new connection has sent its subscriptions, which starts the overlap."""
        self._began = now

    def verdict(self, now: float, idle: float) -> bool | None:
        """None while the old connection must stay, and then whether the change is seamless.

        ``idle`` is for how long the old connection has waited for its server, in all. While that stands still, it has
        unread messages.
        """
        if self._began is None:
            return None
        self._half_over = now >= self._began + self._seconds / 2
        if now < self._began + self._seconds or self._is_silent():
            return None
        self._end = events, idle_before = self._end or (self._events, idle)
        reached_end = not self._unknown or (self._joined() and (self._last_known or 0) >= events - 1)
        if reached_end and (idle > idle_before or self._caught_up_to >= max(events - 1, 0)):
            return True
        if idle - idle_before >= max(self._seconds, PATIENCE):  # the unknown events will never come on the old one
            # If it fell silent early, that was a cut, although its socket is still open.
            return self._last_known is not None and (self._old_is_busy or self.seamless_if_cut(now))
        return None

    def has_failed(self, now: float) -> bool:
        """Whether the new connection has stayed without events for too long, as when its subscriptions were refused."""
        limit = self._seconds + max(self._seconds, PATIENCE)
        return self._began is not None and now >= self._began + limit and self._is_silent()

    def _is_silent(self) -> bool:
        return self._old_is_busy and not self._events

    def seamless_if_cut(self, now: float) -> bool:
        """Whether nothing is missed if the old connection ends now."""
        if self._began is None:
            return False
        if self._first_arrival is None:
            return now - self._began >= QUIET_OVERLAP and not self._is_silent()
        unknown = (chunk.arrived for chunk in self._held if any(id in self._unknown for id in chunk.ids or ()))
        return self._joined() and next(unknown, math.inf) - self._first_arrival >= LEAST_OVERLAP

    def release(self) -> list[Chunk]:
        """What to deliver at the change."""
        self._drop_delivered()
        return self._held

    def _joined(self) -> bool:
        return joins(next(iter(self._unknown.values()), None), self._last_known)

    def _drop_delivered(self) -> None:
        unknown = self._unknown = dict(self._unknown)  # the copy is compact
        held = (chunk.select([id is None or id in unknown for id in chunk.ids or ()]) for chunk in self._held)
        self._held = [chunk for chunk in held if chunk.items]
        self._count = sum(len(chunk.items) for chunk in self._held)
        self._size = sum(chunk.memory for chunk in self._held)
        self._stale = 0
