"""Listing a queue's messages without taking them."""

from __future__ import annotations

from dataclasses import dataclass

from wsqueue.messaging.admin.base import (
    HOLDS_LINE,
    IN_SCAN,
    IS_DEAD,
    MESSAGES,
    ORDERED,
    RUNNING_IDS,
    SET_ASIDE,
    AdminBase,
    cut_at,
)
from wsqueue.messaging.message import Preview, StoredMessage
from wsqueue.messaging.row import COLUMNS, RESULT, select_list
from wsqueue.postgres.connections import Row


@dataclass(frozen=True)
class BlockedLine:
    """A line that its first message holds."""

    key: str | None  #: None for an ordered queue, which is one line.
    message: StoredMessage  #: The message that holds it.
    reason: str  #: ``retry`` or ``dead``.
    waiting: int  #: How many messages wait behind it.


_PREVIEW = "CASE WHEN %(cut)s IS NULL THEN payload ELSE substr(payload, 1, %(cut)s) END"
_STATE = f"CASE WHEN {{row}} IN ({RUNNING_IDS}) THEN 'running' WHEN state = 'parked' THEN 'ready' ELSE state::text END"
_STORED, _PACKED = (
    select_list(
        RESULT,
        payload=_PREVIEW,
        state=_STATE.format(row=row),
        due="CASE WHEN state <> 'parked' THEN due END",
        errors="wsqueue.errors_of(errors, attempts, error)",
        finished_at="NULL::timestamptz",
        result="NULL",
    )
    for row in ("id", "entry")
)

# Entries are expanded only as far as the limit reaches. An entry may count for nothing: one whose messages all have
# receipts, and the last, if rows that were unpacked from it stand before its other messages.
_PEEK = f"""
SET LOCAL jit = off;
WITH front AS (
    SELECT *, sum(unfinished) OVER (ORDER BY priority, seq) - unfinished AS before
    FROM (
        SELECT m.* FROM generate_series(0, 1) tenants, LATERAL (
            SELECT * FROM wsqueue.message WHERE {IN_SCAN} AND num_nonnulls(tenant) = tenants
            ORDER BY priority, seq
            LIMIT (SELECT %(limit)s + 1::bigint + count(DISTINCT entry) FROM wsqueue.receipt WHERE queue = %(queue)s)
        ) m
        UNION ALL SELECT * FROM wsqueue.owed_entries(%(queue)s)
    ) scan, LATERAL (
        SELECT {MESSAGES} - coalesce(sum(cardinality(ids)), 0) AS unfinished
        FROM wsqueue.receipt r WHERE scan.packed IS NOT NULL AND r.queue = %(queue)s AND r.entry = scan.id
    ) counted
)
SELECT {", ".join(COLUMNS)} FROM (
    SELECT {_STORED}, seq FROM front WHERE packed IS NULL
    UNION ALL
    SELECT {_PACKED}, seq FROM (
        SELECT m.*, e.id AS entry, e.seq + m.id + e.id AS seq, e.attempts, e.deferrals, e.state, e.queued_at, e.due,
               e.errors
        FROM (SELECT * FROM front WHERE packed IS NOT NULL AND before < %(limit)s OFFSET 0) e,
            LATERAL (SELECT * FROM wsqueue.block WHERE id = -e.id OFFSET 0) k, wsqueue.block_messages(k, e.positions) m
        WHERE m.id NOT IN (SELECT unnest(ids) FROM wsqueue.receipt WHERE queue = %(queue)s)
    ) packed
    UNION ALL
    SELECT {_STORED}, seq FROM unnest('{{parked,retry,delayed}}'::wsqueue.state[]) wanted, LATERAL (
        SELECT * FROM wsqueue.message WHERE {SET_ASIDE} AND state = wanted ORDER BY due, seq LIMIT %(limit)s
    ) aside
) m ({", ".join(COLUMNS)}, seq)
ORDER BY due NULLS FIRST, priority, seq LIMIT %(limit)s
"""

_DEAD_LETTERS = f"""
SELECT {_STORED} FROM wsqueue.message m WHERE {SET_ASIDE} AND {IS_DEAD} ORDER BY m.due, seq LIMIT %(limit)s
"""

_HOLDERS = f"""
SET LOCAL jit = off; SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off;
SELECT DISTINCT ON (key) {_STORED} FROM wsqueue.message WHERE queue = %(queue)s AND key IS NOT NULL AND {HOLDS_LINE}
ORDER BY key LIMIT %(limit)s
"""

_BLOCKED = f"""
SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
WITH holder AS (
    SELECT DISTINCT ON (1) CASE WHEN NOT {ORDERED} THEN key END AS line, id AS first, seq AS place
    FROM wsqueue.message WHERE {SET_ASIDE} AND {HOLDS_LINE} AND ({ORDERED} OR key IS NOT NULL)
    ORDER BY 1, seq
), in_entries AS MATERIALIZED (
    SELECT coalesce(jsonb_object_agg(key, count), '{{}}') AS by_key FROM (
        SELECT k.key, count(*) FROM wsqueue.message e, wsqueue.entry_keys(e) k
        WHERE e.queue = %(queue)s AND e.packed IS NOT NULL AND e.keyed AND k.key IN (SELECT line FROM holder)
        GROUP BY k.key
    ) counts
), counted AS (
    SELECT line, first, place, CASE
        WHEN line IS NULL THEN (SELECT coalesce(sum({MESSAGES}), 0) FROM wsqueue.message
                                WHERE {IN_SCAN} AND seq > place)
        ELSE (SELECT count(*) FROM wsqueue.message
              WHERE queue = %(queue)s AND key = line AND state IN ('ready', 'parked'))
             + coalesce(((SELECT by_key FROM in_entries)->line)::bigint, 0)
    END AS waiting
    FROM holder ORDER BY waiting DESC, place LIMIT %(limit)s
)
SELECT {_STORED}, line, waiting
FROM counted, LATERAL (SELECT * FROM wsqueue.message WHERE id = first AND queue = %(queue)s OFFSET 0) m
ORDER BY waiting DESC, place
"""


class Messages(AdminBase):
    def peek(self, queue: str, limit: int, preview: int | None) -> list[StoredMessage]:
        kind = Preview if preview else StoredMessage
        return [kind(row, queue, self._loads) for row in self._rows(_PEEK, queue, limit, preview)]

    def dead_letters(self, queue: str, limit: int) -> list[StoredMessage]:
        return [StoredMessage(row, queue, self._loads) for row in self._rows(_DEAD_LETTERS, queue, limit)]

    def blocked(self, queue: str, limit: int, preview: int | None) -> list[BlockedLine]:
        lines = []
        for row in self._rows(_BLOCKED, queue, limit, preview):
            first = (Preview if preview else StoredMessage)(row, queue, self._loads)
            lines.append(BlockedLine(key=row[-2], message=first, reason=first.state, waiting=row[-1]))
        return lines

    def holders(self, queue: str, limit: int, preview: int) -> list[StoredMessage]:
        """The failed messages that hold the first keys. Unlike :meth:`blocked`, it is quick in a queue of any size."""
        return [Preview(row, queue, self._loads) for row in self._rows(_HOLDERS, queue, limit, preview)]

    def _rows(self, sql: str, queue: str, limit: int, preview: int | None = None) -> list[Row]:
        return self._database.query(sql, {"queue": queue, "limit": limit, "cut": cut_at(preview)})
