"""The items that a Processor has taken from its source, and which of them a worker may have next.

Items with one key stand in one line. A worker holds the lines that its job came from until it is done, so each key
keeps its order and a slow key holds up no other. There is no lock or clock here.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple


class Waiting(NamedTuple):
    item: Any
    size: int
    since: float


class Job(NamedTuple):
    items: list[Any]
    keys: list[Hashable]  # of the lines that it holds


class Backlog:
    def __init__(self) -> None:
        self.count = 0
        self.size = 0
        self.available = 0  # the items that are not behind a running job
        self._lines: dict[Hashable, deque[Waiting]] = {}  # the key None is for items in no order, and is never held
        self._held: set[Hashable] = set()
        self._ready: deque[Hashable] = deque()  # the lines that have items and are not held

    def add(self, key: Hashable, waiting: Waiting) -> None:
        line = self._lines.get(key)
        if line is None:
            line = self._lines[key] = deque()
        if key not in self._held:
            if not line:
                self._ready.append(key)
            self.available += 1
        line.append(waiting)
        self.count += 1
        self.size += waiting.size

    def oldest(self) -> float:
        """Since when the longest-waiting available item has waited. There must be one."""
        return min(self._lines[key][0].since for key in self._ready)

    def take(self, most: int) -> Job:
        job = Job([], [])
        while self._ready and len(job.items) < most:
            key = self._ready.popleft()
            line = self._lines[key]
            for _ in range(min(len(line), most - len(job.items))):
                item, size, _ = line.popleft()
                job.items.append(item)
                self.size -= size
            if key is not None:
                job.keys.append(key)
                self._held.add(key)
                self.available -= len(line)
            elif line:
                self._ready.append(None)
        self.count -= len(job.items)
        self.available -= len(job.items)
        return job

    def finish(self, job: Job) -> None:
        for key in job.keys:
            self._held.remove(key)
            if line := self._lines[key]:
                self._ready.append(key)
                self.available += len(line)
            else:
                del self._lines[key]
