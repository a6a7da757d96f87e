"""One claim's messages, as the workers share them out."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from wsqueue.messaging.consumer.claims import Claims
from wsqueue.messaging.row import ID, KEY
from wsqueue.postgres.connections import Row


def line_of(row: Row, ordered: bool | None) -> object:
    """A value that is equal for the messages that must keep their order, and for no others."""
    return None if ordered else row[KEY] or row[ID]


class ClaimedBatch:
    """Every worker takes whole lines from it, so a slow message holds up only its own line.

    Messages that have not started by ``fresh_until`` are released. ``crashes`` is above 0 if the batch is one message
    that is suspected of crashing its process.
    """

    __slots__ = ("claims", "crashes", "fresh_until", "lines")

    def __init__(self, claims: Claims, rows: list[Row], ordered: bool | None, fresh_until: float, crashes: int):
        lines: dict[object, list[Row]] = {}
        for row in rows:
            lines.setdefault(line_of(row, ordered), []).append(row)
        self.lines: deque[Sequence[Row]] = deque(lines.values())
        self.claims = claims
        self.fresh_until = fresh_until
        self.crashes = crashes

    def take(self, least: int) -> list[Row]:
        """Whole lines, until they come to ``least`` messages or none is left."""
        rows: list[Row] = []
        try:
            while len(rows) < least:
                rows += self.lines.popleft()
        except IndexError:
            pass
        return rows

    def release(self) -> None:
        """Release the lines that no worker has taken."""
        while rows := self.take(1):
            self.claims.release(rows)
