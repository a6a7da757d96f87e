"""What a connected standby holds, and which of it to store when it takes over. Pure: no database, thread or clock.

The standby keeps the feed's latest items without knowing which of them the leader has stored. At the takeover it is
given the ids of the leader's last batches, and stores the other events, in the order of its own connection. For each
symbol the leader has stored everything up to some event, so what is left continues each symbol in order.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from wsqueue.websocket.chunk import Chunk, Coverage
from wsqueue.websocket.overlap import QUIET_OVERLAP, HoldLimits, Seam


class LoggedIds(NamedTuple):
    """The item ids of one stored batch."""

    ids: list[str]
    after_gap: bool  # whether its leader may have missed events just before it


class Predecessor(NamedTuple):
    """What is known of the leaders before. The times are by this machine's ``time.time()``."""

    log: Sequence[LoggedIds] | None  # None if they kept none
    read_until: float  # they read nothing later
    stored_until: float  # they have stored all that came before


class Takeover(NamedTuple):
    chunks: list[Chunk]  # to store first
    continued: Coverage | None  # the standby's coverage that continues what is stored, or None after a gap
    skipped: tuple[float, float] | None = None  # the times of dropped events that may lie outside the leader's gap


class Backlog:
    def __init__(self, limits: HoldLimits, overlap: float):
        self.count = 0
        self.size = 0
        self._limits = limits
        self._overlap = overlap
        self._chunks: deque[Chunk] = deque()
        self._dropped: Chunk | None = None  # the latest chunk that exceeded the limits, without its items

    def add(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._chunks.append(chunk)
            self.count += len(chunk.items)
            self.size += chunk.memory
        while self.count > self._limits.items or self.size > self._limits.bytes:
            oldest = self._chunks.popleft()
            self.count -= len(oldest.items)
            self.size -= oldest.memory
            self._dropped = Chunk([], oldest.connection, oldest.arrived, coverage=oldest.coverage)

    def complete_since(self, coverage: Coverage) -> float | None:
        """The time since which the backlog has every item of this coverage, or None while that is still subscribing."""
        return self._dropped.arrived if self._dropped and self._dropped.coverage is coverage else coverage.began

    def take_over(self, before: Predecessor, current: Coverage | None, now: float) -> Takeover:
        if before.log is None:
            return Takeover([each for each in self._chunks if each.arrived > before.read_until + self._overlap], None)
        known = set(chain.from_iterable(batch.ids for batch in before.log))
        events = list(self._events())
        late, skipped = self._in_leaders_gap(before.log, events, known)
        last_known_at = max((at for id, at in events if id in known), default=-math.inf)
        anonymous_after = max(last_known_at, before.read_until)  # the leader had its own items without an id

        def is_new(id: str | None, arrived: float) -> bool:
            return arrived > anonymous_after if id is None else bool(id) and id not in known and id not in late

        chunks = [chunk.select([is_new(id, chunk.arrived) for id in chunk.ids or ()]) for chunk in self._chunks]
        chunks = [chunk for chunk in chunks if chunk.items]
        coverage = next((chunk.coverage for chunk in chunks if any(chunk.ids or ())), current)
        start = next((index for index, chunk in enumerate(chunks) if chunk.coverage is coverage), len(chunks))
        if coverage is not None:
            own = [(id in known, at) for id, at in self._events(coverage) if id not in late]
            if self._continues(coverage, own, before.stored_until, now):
                return Takeover(chunks[start:], coverage, skipped)
        return Takeover(chunks[start:], None, skipped)

    def _continues(self, coverage: Coverage, events: list[tuple[bool, float]], stored_until: float, now: float) -> bool:
        """Whether the coverage continues what is stored. ``events`` says of each if it is stored, and when it came."""
        if (since := self.complete_since(coverage)) is None or coverage.began is None:
            return False
        common = next((index for index, (is_known, _) in enumerate(events) if not is_known), len(events))
        last_known = max((index for index, (is_known, _) in enumerate(events) if is_known), default=None)
        kept_up = since + QUIET_OVERLAP <= stored_until
        if last_known is None:
            return kept_up and since == coverage.began and since + QUIET_OVERLAP <= (events[0][1] if events else now)
        seam = Seam()
        for _, at in events:
            seam.add(1, at)
        return seam.joins(common, last_known, kept_up=kept_up)

    def _in_leaders_gap(
        self, log: Sequence[LoggedIds], events: list[tuple[str, float]], known: set[str]
    ) -> tuple[set[str], tuple[float, float] | None]:
        """The unknown events that fell into the leader's last gap, and would now be out of order. Also the times of
        those among them that may instead have come after that gap, on a slow symbol.

        On a slow symbol, events from the gap arrive a little after the leader's first event. Those that the leader had
        yet to get arrive a little before its last. The line is drawn between the two.
        """
        places = {id: place for place, (id, _) in enumerate(events) if id in known}
        resumptions = (batch.ids for index, batch in reversed(list(enumerate(log))) if batch.after_gap or not index)
        first = next(filter(None, ([places[id] for id in ids if id in places] for ids in resumptions)), None)
        if first is None:
            return set(), None
        resumed, last, times = min(first), max(places.values()), [at for _, at in events]
        interval = (times[-1] - times[0]) / len(times)

        # A stall distorts times, and a burst distorts counts. So both of these go by either.
        def near(earlier: int, later: int) -> bool:
            return min(times[later] - times[earlier], (later - earlier) * interval) < self._overlap

        def in_first_half(place: int) -> bool:
            return 2 * place < resumed + last or 2 * times[place] < times[resumed] + times[last]

        unknown = (place for place, (id, _) in enumerate(events) if id not in known)
        late = [place for place in unknown if in_first_half(place) and near(resumed, place)]
        doubtful = [times[place] for place in late if near(place, last)]
        return {events[place][0] for place in late}, (doubtful[0], doubtful[-1]) if doubtful else None

    def _events(self, coverage: Coverage | None = None) -> Iterator[tuple[str, float]]:
        """The ids and their times of arrival, of one coverage or of all."""
        for chunk in self._chunks:
            if coverage in (None, chunk.coverage):
                yield from ((id, chunk.arrived) for id in chunk.ids or () if id)
