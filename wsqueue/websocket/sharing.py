"""Iterators that several threads can share. Without the GIL, a list's and a chain's can give an item twice."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

#: A process that has the GIL now keeps it.
HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()


def over(items: list[Any]) -> Iterator[Any]:
    """The items, each once. ``length_hint`` says how many are left."""
    return iter(items) if HAS_GIL else _Popping(items)


def chained(more: Callable[[], Iterator[Any] | None]) -> Iterator[Any]:
    """The items of each iterator that ``more()`` gives, until it gives None."""
    return chain.from_iterable(iter(more, None)) if HAS_GIL else _Chained(more)


class _Popping(Iterator[Any]):
    def __init__(self, items: list[Any]):
        self._items = deque(items)

    def __next__(self) -> Any:
        try:
            return self._items.popleft()
        except IndexError:
            raise StopIteration from None

    def __length_hint__(self) -> int:
        return len(self._items)


class _Chained(Iterator[Any]):
    def __init__(self, more: Callable[[], Iterator[Any] | None]):
        self._more = more
        self._current: Iterator[Any] | None = iter(())

    def __next__(self) -> Any:
        while (current := self._current) is not None:
            for item in current:
                return item
            self._current = self._more()
        raise StopIteration
