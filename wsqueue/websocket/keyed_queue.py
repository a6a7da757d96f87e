"""The items that a Processor has taken from its source, and which of them a worker may have next.

Each key has its own FIFO queue. A key is busy while a handler call has any of its items, so each key keeps its order
and a slow key holds up no other. There is no lock or clock here.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple


class QueuedItem(NamedTuple):
    item: Any
    size: int
    since: float


class HandlerCall(NamedTuple):
    items: list[Any]
    keys: list[Hashable]  # busy until this call is finished


class KeyedQueue:
    def __init__(self) -> None:
        self.count = 0
        self.size = 0
        self.available = 0  # the items that are not behind a running call
        self._by_key: dict[Hashable, deque[QueuedItem]] = {}  # the key None is for items in no order, and is never busy
        self._busy: set[Hashable] = set()
        self._ready: deque[Hashable] = deque()  # the keys that have items and are not busy

    def add(self, key: Hashable, queued: QueuedItem) -> None:
        items = self._by_key.get(key)
        if items is None:
            items = self._by_key[key] = deque()
        if key not in self._busy:
            if not items:
                self._ready.append(key)
            self.available += 1
        items.append(queued)
        self.count += 1
        self.size += queued.size

    def oldest(self) -> float:
        """When the oldest available item was added. There must be one."""
        return min(self._by_key[key][0].since for key in self._ready)

    def take(self, limit: int) -> HandlerCall:
        call = HandlerCall([], [])
        while self._ready and len(call.items) < limit:
            key = self._ready.popleft()
            items = self._by_key[key]
            for _ in range(min(len(items), limit - len(call.items))):
                item, size, _ = items.popleft()
                call.items.append(item)
                self.size -= size
            if key is not None:
                call.keys.append(key)
                self._busy.add(key)
                self.available -= len(items)
            elif items:
                self._ready.append(None)
        self.count -= len(call.items)
        self.available -= len(call.items)
        return call

    def finish(self, call: HandlerCall) -> None:
        for key in call.keys:
            self._busy.remove(key)
            if items := self._by_key[key]:
                self._ready.append(key)
                self.available += len(items)
            else:
                del self._by_key[key]
