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
from wsqueue.websocket.overlap import LEAST_OVERLAP, QUIET_OVERLAP, HoldLimits, joins


class LoggedIds(NamedTuple):
    """The item ids of one stored batch."""

    ids: list[str]
    after_gap: bool  # whether its leader may have missed events just before it


class Takeover(NamedTuple):
    chunks: list[Chunk]  # to store first
    continued: Coverage | None  # the standby's coverage that continues what is stored, or None after a gap


class Backlog:
    def __init__(self, limits: HoldLimits, overlap: float):
        self.count = 0
        self.size = 0
        self._limits = limits
        self._overlap = overlap
        self._chunks: deque[Chunk] = deque()
        self._dropped: Chunk | None = None  # the latest that had to go, without its items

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
        """The time from which it holds all of this coverage."""
        return self._dropped.arrived if self._dropped and self._dropped.coverage is coverage else coverage.began

    def take_over(
        self, log: Sequence[LoggedIds] | None, covered_until: float, current: Coverage | None, now: float
    ) -> Takeover:
        """``log`` is None if the leader kept none. ``covered_until`` is when it was last known to read the feed."""
        if log is None:
            return Takeover([chunk for chunk in self._chunks if chunk.arrived > covered_until + self._overlap], None)
        known = set(chain.from_iterable(batch.ids for batch in log))
        known_at = {id: chunk.arrived for chunk in self._chunks for id in chunk.ids or () if id and id in known}
        last_known_at = max(known_at.values(), default=-math.inf)
        cutoff = self._missed_before(log, known_at, last_known_at)
        nameless_after = max(last_known_at, covered_until)  # of the items without an id, the leader had its own

        def is_new(id: str | None, arrived: float) -> bool:
            return arrived > nameless_after if id is None else bool(id) and id not in known and arrived >= cutoff

        chunks = [chunk.select([is_new(id, chunk.arrived) for id in chunk.ids or ()]) for chunk in self._chunks]
        chunks = [chunk for chunk in chunks if chunk.items]
        coverage = next((chunk.coverage for chunk in chunks if any(chunk.ids or ())), current)
        start = next((index for index, chunk in enumerate(chunks) if chunk.coverage is coverage), len(chunks))
        if coverage is None or coverage.began is None:
            return Takeover(chunks[start:], None)

        events = [(id in known, at) for id, at in self._events(coverage) if id in known or at >= cutoff]
        first_unknown = next((place for place, (is_known, _) in enumerate(events) if not is_known), None)
        last_known = max((place for place, (is_known, _) in enumerate(events) if is_known), default=None)
        first_unknown_at = now if first_unknown is None else events[first_unknown][1]
        if last_known is not None:
            long_enough = first_unknown is None or first_unknown_at - events[0][1] >= LEAST_OVERLAP
            # An event that the leader lacked for longer than the overlap is of a subscription that it did not have.
            other_subscription = events[last_known][1] - first_unknown_at > self._overlap
            seamless = (long_enough and joins(first_unknown, last_known)) or other_subscription
        else:
            whole = self.complete_since(coverage) == coverage.began
            seamless = whole and coverage.began < min(covered_until, first_unknown_at - QUIET_OVERLAP)
        return Takeover(chunks[start:], coverage if seamless else None)

    def _missed_before(self, log: Sequence[LoggedIds], known_at: dict[str, float], last_known_at: float) -> float:
        """Unknown events that arrived before this time fell into a gap of the leader's, and would now be out of order.

        Those of a slow symbol come a little after the leader's first event, and those that it had yet to get come a
        little before its last. The time returned lies between the two.
        """
        for index in reversed(range(len(log))):
            if (log[index].after_gap or not index) and (times := [*filter(None, map(known_at.get, log[index].ids))]):
                resumed = min(times)
                return resumed + min((last_known_at - resumed) / 2, self._overlap)
        return -math.inf

    def _events(self, coverage: Coverage) -> Iterator[tuple[str, float]]:
        for chunk in self._chunks:
            if chunk.coverage is coverage:
                yield from ((id, chunk.arrived) for id in chunk.ids or () if id)
