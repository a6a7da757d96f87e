"""One claim's messages, as the workers share them out."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from operator import itemgetter

from wsqueue.messaging.consumer.claims import Claims
from wsqueue.messaging.consumer.reports import OpenClaim
from wsqueue.messaging.row import ID, KEY, TENANT
from wsqueue.postgres.connections import Row


def line_of(row: Row) -> object:
    """A value that is equal for the messages that must keep their order, unless the whole queue is ordered."""
    return row[KEY] or row[ID]


def _by_key(rows: list[Row]) -> Iterable[Sequence[Row]]:
    keys = list(filter(None, map(itemgetter(KEY), rows)))
    if len(set(keys)) == len(keys):
        return zip(rows)
    lines: defaultdict[object, list[Row]] = defaultdict(list)
    for row in rows:
        lines[row[KEY] or row[ID]].append(row)
    return lines.values()


class ClaimedBatch:
    """Every worker takes whole lines from it, so a slow message holds up only its own line.

    Messages that have not started by ``fresh_until`` are released. ``crashes`` is above 0 if the batch is one message
    that is suspected of crashing its process. With ``in_order`` it is one line although the queue is not ordered.
    """

    __slots__ = ("claim", "claims", "crashes", "fresh_until", "has_tenants", "lines", "one_line")

    def __init__(
        self, claims: Claims, claim: OpenClaim, crashes: int, ordered: bool | None, fresh_until: float, in_order: bool
    ):
        self.one_line = ordered or in_order
        self.lines: deque[Sequence[Row]] = deque([claim.rows] if self.one_line else _by_key(claim.rows))
        self.claims = claims
        self.claim = claim
        self.fresh_until = fresh_until
        self.crashes = crashes
        #: Whether tenants take turns at it. Packed messages have none, and an ordered queue is one line.
        self.has_tenants = not (ordered or claim.entries) and any(map(itemgetter(TENANT), claim.rows))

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
            self.claim.release(rows)
