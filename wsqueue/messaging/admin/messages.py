"""Listing a queue's messages without taking them."""

from __future__ import annotations

from dataclasses import dataclass

from wsqueue.messaging.admin.base import HOLDS_LINE, IN_SCAN, IS_DEAD, ORDERED, RUNNING_IDS, SET_ASIDE, AdminBase
from wsqueue.messaging.message import StoredMessage
from wsqueue.messaging.row import DUE, select_list
from wsqueue.postgres.connections import Row


@dataclass(frozen=True)
class BlockedLine:
    """A line that its first message holds."""

    key: str | None  #: None for an ordered queue, which is one line.
    message: StoredMessage  #: The message that holds it.
    reason: str  #: ``retry`` or ``dead``.
    waiting: int  #: How many messages wait behind it.


_STORED = select_list(
    DUE,
    payload="CASE WHEN %(cut)s IS NULL THEN payload ELSE substr(payload, 1, %(cut)s) END",
    state=f"CASE WHEN id IN ({RUNNING_IDS}) THEN 'running' WHEN state = 'parked' THEN 'ready' ELSE state::text END",
    due="CASE WHEN state <> 'parked' THEN due END",
)

_PEEK = f"""
SELECT {_STORED} FROM (
    (SELECT * FROM wsqueue.message WHERE {IN_SCAN} ORDER BY priority, seq LIMIT %(limit)s)
    UNION ALL
    SELECT aside.* FROM unnest('{{parked,retry,delayed}}'::wsqueue.state[]) wanted, LATERAL (
        SELECT * FROM wsqueue.message WHERE {SET_ASIDE} AND state = wanted ORDER BY due, seq LIMIT %(limit)s
    ) aside
) m
ORDER BY CASE WHEN m.state IN ('retry', 'delayed') THEN m.due END NULLS FIRST, priority, seq LIMIT %(limit)s
"""

_DEAD_LETTERS = f"""
SELECT {_STORED} FROM wsqueue.message m WHERE {SET_ASIDE} AND {IS_DEAD} ORDER BY m.due, seq LIMIT %(limit)s
"""

_BLOCKED = f"""
SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
WITH holder AS (
    SELECT DISTINCT ON (1) CASE WHEN NOT {ORDERED} THEN key END AS line, id AS first, seq AS place
    FROM wsqueue.message WHERE {SET_ASIDE} AND {HOLDS_LINE} AND ({ORDERED} OR key IS NOT NULL)
    ORDER BY 1, seq
), counted AS (
    SELECT line, first, place, CASE
        WHEN line IS NULL THEN (SELECT count(*) FROM wsqueue.message WHERE {IN_SCAN} AND seq > place)
        ELSE (SELECT count(*) FROM wsqueue.message
              WHERE queue = %(queue)s AND key = line AND state IN ('ready', 'parked'))
    END AS waiting
    FROM holder ORDER BY waiting DESC, place LIMIT %(limit)s
)
SELECT {_STORED}, line, waiting
FROM counted, LATERAL (SELECT * FROM wsqueue.message WHERE id = first OFFSET 0) m ORDER BY waiting DESC, place
"""


class Messages(AdminBase):
    def peek(self, queue: str, limit: int, preview: int | None) -> list[StoredMessage]:
        return [StoredMessage(row, queue, self._loads) for row in self._rows(_PEEK, queue, limit, preview)]

    def dead_letters(self, queue: str, limit: int) -> list[StoredMessage]:
        return [StoredMessage(row, queue, self._loads) for row in self._rows(_DEAD_LETTERS, queue, limit)]

    def blocked(self, queue: str, limit: int, preview: int | None) -> list[BlockedLine]:
        lines = []
        for row in self._rows(_BLOCKED, queue, limit, preview):
            first = StoredMessage(row, queue, self._loads)
            lines.append(BlockedLine(key=row[-2], message=first, reason=first.state, waiting=row[-1]))
        return lines

    def _rows(self, sql: str, queue: str, limit: int, preview: int | None = None) -> list[Row]:
        cut = preview and preview + -preview % 4  # base64 can be decoded only in groups of four characters
        return self._database.query(sql, {"queue": queue, "limit": limit, "cut": cut})
