"""Changing from one connection to another without a gap, a duplicate or a change of order. Pure: no thread or clock.

Two connections carry the same events, but each has its own delay, and may interleave the symbols in its own way. Only
each symbol's order is common to both. So their items are never mixed. The old connection delivers, and the new one's
items are held. At the change, the held items that the old one has not delivered follow, and then the rest of the new.

That is complete if, for every symbol, the old connection has come as far as the new one's first event. Symbols are not
known here, so the old connection stays until it has had every event that the new one had at the end of the overlap. If
it ends first, :class:`Seam` judges by the ids that both have seen. Without any events, the old connection must answer a
ping, because a dead one is just as silent as a quiet feed. So is a stalled feed or network, and a stall brings the old
connection no further. The second half of the overlap therefore waits for a sign of life.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from wsqueue.websocket.chunk import Chunk
from wsqueue.websocket.identity import RecentIds

#: Without a common event, two connections must have been up together for this long, with the feed quiet.
QUIET_OVERLAP = 1.0
#: Common events must span this many seconds, before the first that only the new connection has.
LEAST_OVERLAP = 0.25
#: After the overlap, the old connection gets at least this many seconds to catch up with the new one.
CATCH_UP_TIME = 3.0
_PING_INTERVAL = 0.5
_STALL_FACTOR = 10  # a stall is waited out for this many times as long as a connection that lags
_LONGEST_STEP = 0.05  # a longer silence between two events may be a stall, in which neither connection got further


class HoldLimits(NamedTuple):
    """The bounds on what a rotation or a standby holds back."""

    items: int
    bytes: int

    @property
    def ids(self) -> int:
        """How many ids to remember: enough for all that can be held, and for a connection as far behind again."""
        return max(100_000, 2 * min(self.items, self.bytes // 128))


class Seam:
    """Judges whether a new connection continues an old one that has ended, by the new one's first events."""

    def __init__(self) -> None:
        self._first = self._latest = math.inf  # times of arrival
        self._steady_time = 0.0
        self._early = 0  # how many events came within LEAST_OVERLAP of the first
        self._needed = 0  # the same, if no silence counts for more than _LONGEST_STEP

    def add(self, events: int, arrived: float) -> None:
        self._steady_time += min(max(arrived - self._latest, 0), _LONGEST_STEP)
        self._first, self._latest = min(self._first, arrived), arrived
        if arrived < self._first + LEAST_OVERLAP:
            self._early += events
        if self._steady_time < LEAST_OVERLAP:
            self._needed += events

    def joins(self, common: int, last_known: int | None, *, kept_up: bool) -> bool:
        """The old connection had the first ``common`` events, and last the one with the index ``last_known``.

        Between the two, the interleavings differ. The common events must outnumber those, and span LEAST_OVERLAP, or a
        symbol that was slow on the old connection may not have reached the start of the new. A sparse feed has too few
        events for that, so there the old connection must have ``kept_up`` for QUIET_OVERLAP.
        """
        long_enough = common > self._needed or (kept_up and common >= self._early)
        return last_known is not None and long_enough and common > last_known - common


class Overlap:
    """The new connection's items during one rotation. ``recent`` has the ids that the old connection has delivered."""

    def __init__(self, recent: RecentIds, seconds: float, limits: HoldLimits):
        self._recent = recent
        self._seconds = seconds
        self._catch_up_time = max(seconds, CATCH_UP_TIME)
        self._limits = limits
        self._held: list[Chunk] = []
        self._count = self._size = 0
        self._stale = 0  # how many of the held items the old connection has delivered since
        self._events = 0  # how many the new connection has had
        self._unknown: dict[str, int] = {}  # the index of each of them that the old connection has not delivered
        self._seam = Seam()
        self._last_known: int | None = None  # the highest index that the old connection has delivered
        self._caught_up_to = -1  # the highest index that the old connection reached later than the new
        self._began = math.inf  # when the new connection had sent its subscriptions
        self._had_event = False  # whether :meth:`verdict` has seen that it has had an event
        self._halfway = math.inf  # when the first half of the overlap ends
        self._events_by_halfway = 0
        self._second_half: float | None = None  # when it began, with the first sign of life after _halfway
        self._old_had_event = False  # since the overlap began
        self._old_is_busy = False  # whether the old connection has had an event since half of the overlap had passed
        self._half_over = False
        self._next_ping = -math.inf
        self._end: tuple[int, float] | None = None  # at the end of the overlap: _events, and the old one's idle time

    def room(self) -> tuple[int, int] | None:
        """The items and bytes that may still be held."""
        if self._stale * 8 > self._count:
            self._drop_delivered()
        items, size = self._limits.items - self._count, self._limits.bytes - self._size
        return (items, size) if items > 0 and size > 0 else None

    def hold(self, chunk: Chunk) -> None:
        wanted, before = [], self._events
        for id in chunk.ids or ():
            wanted.append(not id or not (id in self._recent or id in self._unknown))
            if id:
                if wanted[-1]:
                    self._unknown[id] = self._events
                elif id in self._recent:
                    self._last_known = self._events
                self._events += 1
        if self._events > before:
            self._seam.add(self._events - before, chunk.arrived)
        if (chunk := chunk.select(wanted)).items:
            self._held.append(chunk)
            self._count += len(chunk.items)
            self._size += chunk.memory

    def delivered(self, ids: Iterable[str | None]) -> None:
        """Report events of the old connection."""
        for id in ids:
            if not id:
                continue
            self._old_had_event, self._old_is_busy = self._began < math.inf, self._half_over
            if (index := self._unknown.pop(id, None)) is not None:
                self._stale += 1
                self._caught_up_to = max(self._caught_up_to, index)
                self._last_known = max(self._last_known or 0, index)

    def subscribed(self, now: float) -> None:
        """Report that the new connection has sent its subscriptions, which starts the overlap."""
        self._began, self._halfway = now, now + self._seconds / 2

    def ping_due(self, now: float, heard_at: float) -> bool:
        """Whether to ping the old connection now. ``heard_at`` is when it was last known to be alive."""
        if now < self._next_ping or not (heard_at < self._quiet_until <= now or heard_at < self._halfway <= now):
            return False
        self._next_ping = now + max(_PING_INTERVAL, now - self._halfway)  # or after a stall, many would arrive at once
        return True

    def verdict(self, now: float, idle: float, heard_at: float, *, resubscribed: bool = False) -> bool | None:
        """None while the old connection must stay, and then whether the change is seamless.

        ``idle`` is for how long the old connection has waited for its server, in all. While that stands still, it has
        unread messages. ``resubscribed`` says that the two connections' subscriptions may differ.
        """
        if now < self._began:
            return None
        self._half_over = now >= self._began + self._seconds / 2
        if not self._is_over(now, heard_at) or self._is_silent():
            return None
        self._end = events, idle_before = self._end or (self._events, idle)
        has_all = next(iter(self._unknown.values()), events) >= events
        has_read_enough = idle > idle_before or self._caught_up_to >= max(events - 1, 0)
        if self._second_half is None:
            return None if idle - idle_before < _STALL_FACTOR * self._catch_up_time else False
        if has_all and has_read_enough and self._old_was_alive(heard_at):
            return True
        if idle - idle_before < self._catch_up_time:
            return None
        works = self._old_is_busy or heard_at >= self._halfway
        if resubscribed and works and (self._last_known is not None or not self._old_had_event):
            return True  # what it lacks is taken to be of the new subscriptions
        if self._last_known is None:
            return False
        # If it has had later events, a symbol lags by more than the overlap. If not, it was cut and its socket is open.
        return self._last_known < events and self.seamless_if_cut(heard_at)

    def has_failed(self, now: float) -> bool:
        """Whether the new connection has stayed without events for too long, as when its subscriptions were refused."""
        return now >= self._began + self._seconds + self._catch_up_time and self._is_silent()

    def seamless_if_cut(self, heard_at: float) -> bool:
        """Whether nothing is missed if the old connection ends now."""
        if not self._old_was_alive(heard_at):
            return False
        if not self._events:
            return not self._old_had_event
        common = next(iter(self._unknown.values()), self._events)
        return self._seam.joins(common, self._last_known, kept_up=heard_at >= self._quiet_until)

    def release(self) -> list[Chunk]:
        """What to deliver at the change."""
        self._drop_delivered()
        return self._held

    def _is_over(self, now: float, heard_at: float) -> bool:
        """Whether the overlap's time has passed. A late sign of life prolongs it."""
        half = self._seconds / 2
        if self._events and not self._had_event:  # the server may have acted on the subscriptions only now
            self._had_event, self._events_by_halfway = True, self._events
            self._halfway, self._second_half, self._end = now + half, None, None
        if now < self._halfway:
            self._events_by_halfway = self._events
        elif self._second_half is None and (
            heard_at >= self._halfway or self._events > self._events_by_halfway or self.room() is None
        ):  # without room, the new connection is not read, and a reader that lags keeps the old from being heard
            self._second_half, self._end = now, None
        return now >= (self._second_half or self._halfway) + half

    @property
    def _quiet_until(self) -> float:
        return self._began + min(self._seconds, QUIET_OVERLAP)

    def _old_was_alive(self, heard_at: float) -> bool:
        """Whether the old connection still worked when the new one began to."""
        return heard_at >= self._quiet_until or (self._old_had_event and self._last_known is not None)

    def _is_silent(self) -> bool:
        return self._old_is_busy and not self._events

    def _drop_delivered(self) -> None:
        unknown = self._unknown = dict(self._unknown)  # the copy is compact
        held = (chunk.select([id is None or id in unknown for id in chunk.ids or ()]) for chunk in self._held)
        self._held = [chunk for chunk in held if chunk.items]
        self._count = sum(len(chunk.items) for chunk in self._held)
        self._size = sum(chunk.memory for chunk in self._held)
        self._stale = 0
