"""The items that a Processor has taken from its source, and which of them a worker may have next.

Each key has its own FIFO queue. A key is busy during a worker's turn with its items, so each key keeps its order and a
slow key holds up no other. The key None is for items in no order, and is never busy.

There is no lock or clock here. The caller locks every method, but a worker runs over the iterator of its turn without
that lock. What it has taken from there leaves the totals at ``finish`` or ``recount``.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice
from operator import length_hint
from typing import Any

from wsqueue.websocket import sharing


class Turn:
    """Handler calls for one worker. It must make the first, and may stop after any."""

    __slots__ = ("arguments", "items_per_call", "keys")

    def __init__(self, arguments: Iterable[Any], items_per_call: int, keys: Iterable[Hashable]):
        self.arguments = arguments
        self.items_per_call = items_per_call
        self.keys = keys


class _Segment:
    """Items of one key that were added together."""

    __slots__ = ("count", "item_size", "rest", "since")

    def __init__(self, items: list[Any], item_size: int, since: float):
        self.rest: Iterator[Any] = sharing.over(items)
        self.count = len(items)  # what was left at the last look
        self.item_size = item_size
        self.since = since


class _KeyQueue:
    __slots__ = ("busy", "count", "key", "segments")

    def __init__(self, key: Hashable):
        self.key = key
        self.segments: deque[_Segment] = deque()
        self.count = 0
        self.busy = False


class KeyedQueue:
    def __init__(self) -> None:
        self.count = 0
        self.size = 0
        self.available = 0  # the items whose key is not busy
        self._by_key: dict[Hashable, _KeyQueue] = {}
        self._ready: deque[_KeyQueue] = deque()  # those that are not busy. Only that of None can be empty

    def add(self, key: Hashable, items: list[Any], item_size: int, now: float) -> None:
        queue = self._by_key.get(key)
        if queue is None:
            queue = self._by_key[key] = _KeyQueue(key)
            self._ready.append(queue)
        count = len(items)
        queue.segments.append(_Segment(items, item_size, now))
        queue.count += count
        self.count += count
        self.size += count * item_size
        if not queue.busy:
            self.available += count

    def oldest(self) -> float:
        """When the oldest available item was added. There must be one."""
        return min(queue.segments[0].since for queue in self._ready if queue.count)

    def take_singly(self) -> Turn | None:
        """A turn with the next items of one key, one for each call. Several turns may share the items of None."""
        while self._ready:
            queue = self._ready.popleft()
            while queue.count:
                rest = queue.segments[0].rest
                for first in rest:
                    self._recount(queue)
                    self._begin_turn(queue)
                    return Turn(chain((first,), rest), 1, (queue.key,))
                self._recount(queue)
            del self._by_key[queue.key]
        return None

    def take_batch(self, limit: int) -> Turn | None:
        """A turn of one call, with a list of up to ``limit`` items."""
        items: list[Any] = []
        keys = []
        while self.available and len(items) < limit:
            queue = self._ready.popleft()
            while queue.count and len(items) < limit:
                items += islice(queue.segments[0].rest, limit - len(items))
                self._recount(queue)
            self._begin_turn(queue)
            keys.append(queue.key)
        return Turn([items], len(items), keys) if items else None

    def finish(self, turn: Turn) -> None:
        self.recount(turn)
        for key in turn.keys:
            if key is not None:
                queue = self._by_key[key]
                if queue.count:
                    queue.busy = False
                    self._ready.append(queue)
                    self.available += queue.count
                else:
                    del self._by_key[key]

    def recount(self, turn: Turn) -> None:
        """Subtract the items that the turn has taken so far."""
        for key in turn.keys:
            if (queue := self._by_key.get(key)) is not None and queue.count:
                self._recount(queue)

    def _begin_turn(self, queue: _KeyQueue) -> None:
        if queue.key is not None:
            queue.busy = True
            self.available -= queue.count
        elif queue.count:
            self._ready.append(queue)
        else:
            del self._by_key[None]

    def _recount(self, queue: _KeyQueue) -> None:
        """Items are only ever taken from a key's first segment."""
        segment = queue.segments[0]
        taken = segment.count - length_hint(segment.rest)
        segment.count -= taken
        queue.count -= taken
        self.count -= taken
        self.size -= taken * segment.item_size
        if not queue.busy:
            self.available -= taken
        if not segment.count:
            queue.segments.popleft()
