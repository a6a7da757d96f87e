"""The ids of events: asking ``item_id`` for them, and remembering the latest. There is no thread or clock here."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any
from uuid import UUID

from wsqueue.errors import Fatal
from wsqueue.websocket.frames import BadMessage

log = logging.getLogger(__name__)

#: Stands in for the id of an item that is a duplicate, but that stays in its chunk. No real id is empty.
DUPLICATE = ""
MAX_ID = 200
_BLOCK_IDS = 1024


def id_text(value: object) -> str:
    """What ``item_id`` gave, as a text that can also be a message's ``dedupe_id``."""
    parts = value if isinstance(value, (tuple, list)) else [value]
    for part in parts:
        if isinstance(part, bool) or not isinstance(part, (str, int, UUID)):
            raise TypeError(f"item_id must give a str, an int, a UUID or a tuple of them, not {type(part).__name__}")
    text = ":".join([part if isinstance(part, str) else str(part) for part in parts])
    if not 0 < len(text) <= MAX_ID or not text.isprintable():
        raise ValueError(f"item_id must give 1 to {MAX_ID} printable characters")
    return text


class Identifier:
    """Gives the items of one connection their ids. An item whose ``item_id`` fails has none."""

    def __init__(self, name: str, item_id: Callable[[Any], object]):
        self._name = name
        self._item_id = item_id
        self._logged: set[type] = set()

    def identify(self, items: list[Any]) -> tuple[list[str | None], Fatal | None]:
        """The ids. With a Fatal, only those of the items before it."""
        values: list[Any] = []
        rest = iter(items)
        ask = self._ask if BadMessage in map(type, items) else self._item_id
        while len(values) < len(items):
            try:
                values.extend(map(ask, rest))
                if len(values) < len(items):  # extend() took a StopIteration from item_id for the end
                    raise StopIteration
            except Fatal as fatal:
                return self._texts(values), fatal
            except Exception as error:
                self._failed(error)
                values.append(None)
        return self._texts(values), None

    def _ask(self, item: object) -> object:
        return None if type(item) is BadMessage else self._item_id(item)

    def _texts(self, values: list[Any]) -> list[str | None]:
        kinds = set(map(type, values))
        if kinds == {int} and max(values).bit_length() < 256 and min(values).bit_length() < 256:
            return list(map(str, values))
        if kinds == {str} and all(values) and max(map(len, values)) <= MAX_ID and "".join(values).isprintable():
            return values
        return list(map(self._text, values))

    def _text(self, value: object) -> str | None:
        try:
            return None if value is None else id_text(value)
        except (TypeError, ValueError) as error:
            self._failed(error)
            return None

    def _failed(self, error: Exception) -> None:
        if type(error) not in self._logged:
            self._logged.add(type(error))
            message = "%s: item_id raised %s, so such items pass without an id; return None for those that have none"
            log.error(message, self._name, type(error).__name__, exc_info=error)


class RecentIds:
    """At least the last ``limit`` ids, unless they are older than ``max_age``.

    Without an index the ids cannot be looked up, but keeping them is several times cheaper.
    """

    def __init__(self, limit: int, max_age: float = math.inf, *, indexed: bool = True):
        self._limit = limit
        self._max_age = max_age
        self._block_age = max_age / 100
        self._blocks: deque[tuple[float, list[str]]] = deque()  # each with the time at which it was begun
        self._count = 0
        self._index: set[str] = set()
        self._indexed = indexed

    def __len__(self) -> int:
        return self._count

    def __contains__(self, id: object) -> bool:
        return id in self._index

    def set_indexed(self, indexed: bool) -> None:
        if indexed != self._indexed:
            self._indexed = indexed
            self._index = set(chain.from_iterable(ids for _, ids in self._blocks)) if indexed else set()

    def add(self, ids: Iterable[str | None], now: float) -> None:
        real = list(filter(None, ids))
        if self._indexed:
            self._index.update(real)
        self._keep(real, now)

    def mark_duplicates(self, ids: list[str | None], now: float) -> list[str | None]:
        """Remember the ids, and return them with DUPLICATE for each repeat. With no repeat, it is the same list."""
        self._forget(now)
        index = self._index
        real = list(filter(None, ids))
        if index.isdisjoint(real):
            expected = len(index) + len(real)
            index.update(real)
            if len(index) == expected:
                self._keep(real, now)
                return ids
            index.difference_update(real)
        marked, new = [], []
        for id in ids:
            if id in index:
                id = DUPLICATE
            elif id:
                index.add(id)
                new.append(id)
            marked.append(id)
        self._keep(new, now)
        return marked

    def _keep(self, ids: list[str], now: float) -> None:
        blocks = self._blocks
        if blocks and len(blocks[-1][1]) < _BLOCK_IDS and now - blocks[-1][0] < self._block_age:
            blocks[-1][1].extend(ids)
        elif ids:
            blocks.append((now, ids))
        self._count += len(ids)
        self._forget(now)

    def _forget(self, now: float) -> None:
        blocks, expired = self._blocks, now - self._max_age - self._block_age
        while blocks and (self._count - len(blocks[0][1]) >= self._limit or blocks[0][0] < expired):
            ids = blocks.popleft()[1]
            self._count -= len(ids)
            if self._indexed:
                self._index.difference_update(ids)
