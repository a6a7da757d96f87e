"""Items that were read together, and the stretch of the feed that they belong to."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from itertools import compress, pairwise
from typing import Any, NamedTuple

from wsqueue.websocket.identity import DUPLICATE

# The bytes of a Chunk object and its lists. That is more than its messages take if it has only one small one.
_OVERHEAD = 300


class Coverage:
    """A stretch of the feed without a hole: one connection, and those that took over from it with an overlap.

    Its times are by ``time.time()``, except for :attr:`heard_at`.
    """

    def __init__(self, opened: float):
        self.opened = opened  # the upgrade
        self.established = time.time()  # the end of on_connect
        self.began: float | None = None  # once every subscription has been sent
        self.ended: float | None = None  # set after its last item is in the buffer
        #: With item_id, and by time.monotonic(): the buffer has had every item until then. Silence alone does not show
        #: that, because the connection may be dead.
        self.heard_at = -math.inf
        self.followed = False  # whether an ingest has begun to store it


class Chunk(NamedTuple):
    items: list[Any]
    connection: str  # unique across processes and restarts
    arrived: float  # by time.time()
    size: int = 0  # the bytes of the messages that the items came from
    # For an Ingest whose source has on_frame: the message beside its first item, and None beside its other items.
    origins: list[Any] | None = None
    coverage: Coverage | None = None
    ids: list[str | None] | None = None  # with item_id: one for each item
    lag: float = 0  # the most seconds for which its messages may have waited to be read

    @property
    def caught_up_at(self) -> float:
        """If the connection ends after these items, what it has missed came no earlier than this."""
        return self.arrived - self.lag

    @property
    def memory(self) -> int:
        return self.size + _OVERHEAD

    def part(self, start: int, stop: int) -> Chunk:
        if stop - start == len(self.items):
            return self
        return self._replace(
            items=self.items[start:stop],
            size=self.size * (stop - start) // len(self.items),
            origins=self.origins and self.origins[start:stop],
            ids=self.ids and self.ids[start:stop],
        )

    def select(self, wanted: Sequence[bool]) -> Chunk:
        """The wanted items. A dead letter names an item by its place in its message, so with ``origins`` a message's
        items stay together, and the unwanted among them get the id DUPLICATE.
        """
        if all(wanted):
            return self
        ids = [id if keep else DUPLICATE for id, keep in zip(self.ids or (), wanted, strict=True)]
        kept = list(wanted)
        if self.origins is not None:
            starts = [index for index, origin in enumerate(self.origins) if origin is not None or not index]
            for start, stop in pairwise([*starts, len(kept)]):
                kept[start:stop] = [any(kept[start:stop])] * (stop - start)
        return self._replace(
            items=list(compress(self.items, kept)),
            size=self.size * sum(kept) // len(kept),
            origins=self.origins and list(compress(self.origins, kept)),
            ids=list(compress(ids, kept)),
        )
