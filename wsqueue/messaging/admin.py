"""Looking into queues without changing them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.messaging.message import StoredMessage
from wsqueue.messaging.row import DUE, select_list
from wsqueue.postgres.connections import TIMEOUT, Row
from wsqueue.postgres.database import Database


@dataclass(frozen=True)
class BlockedLine:
    """A line that its first message holds."""

    key: str | None  #: None for an ordered queue, which is one line.
    message: StoredMessage  #: The message that holds it.
    reason: str  #: ``retry`` or ``dead``.
    waiting: int  #: How many messages wait behind it.


# Steps from name to name through the two indexes that together cover all messages.
_QUEUES = """
WITH RECURSIVE used (name) AS (
    SELECT '' COLLATE "C"
    UNION ALL
    SELECT least(
        (SELECT queue FROM wsqueue.message WHERE queue > name AND state = 'ready' ORDER BY queue LIMIT 1),
        (SELECT queue FROM wsqueue.message WHERE queue > name AND due IS NOT NULL ORDER BY queue LIMIT 1)
    ) FROM used WHERE name IS NOT NULL
)
SELECT name FROM used WHERE name <> '' UNION SELECT name FROM wsqueue.queue ORDER BY 1
"""

_STATS = """
SET LOCAL jit = off;
SELECT scanned.ready + aside.ready AS ready, aside.delayed,
       (SELECT count(*) FROM wsqueue.message
        WHERE id = ANY (ARRAY(SELECT id FROM wsqueue.claimed WHERE queue = %(queue)s))) AS running,
       aside.dead,
       extract(epoch FROM clock_timestamp() - least(scanned.since, aside.since))::float8 AS oldest_age,
       extract(epoch FROM aside.next_due - now())::float8 AS next_due,
       coalesce(q.paused, false) AS paused, coalesce(q.ordered, false) AS ordered, coalesce(q.handled, 0) AS handled,
       (SELECT count(*) FROM wsqueue.consumer
        WHERE queue = %(queue)s AND NOT wsqueue.lapsed(beat, lease, presence)) AS consumers
FROM (
    SELECT count(*) AS ready, min(queued_at) AS since FROM wsqueue.message
    WHERE queue = %(queue)s AND state = 'ready' AND id NOT IN (SELECT id FROM wsqueue.claimed WHERE queue = %(queue)s)
) scanned, (
    SELECT count(*) FILTER (WHERE state <> 'dead' AND due <= now() OR state = 'parked') AS ready,
           min(CASE state WHEN 'delayed' THEN due ELSE queued_at END)
               FILTER (WHERE state <> 'dead' AND due <= now() OR state = 'parked') AS since,
           count(*) FILTER (WHERE state IN ('delayed', 'retry') AND due > now()) AS delayed,
           min(due) FILTER (WHERE state IN ('delayed', 'retry') AND due > now()) AS next_due,
           count(*) FILTER (WHERE state = 'dead') AS dead
    FROM wsqueue.message
    WHERE queue = %(queue)s AND due IS NOT NULL AND id NOT IN (SELECT id FROM wsqueue.claimed WHERE queue = %(queue)s)
) aside LEFT JOIN wsqueue.queue q ON q.name = %(queue)s
"""
_STAT_NAMES = (
    "ready",
    "delayed",
    "running",
    "dead",
    "oldest_age",
    "next_due",
    "paused",
    "ordered",
    "handled",
    "consumers",
)

_STORED = select_list(
    DUE,
    payload="CASE WHEN %(cut)s IS NULL THEN payload ELSE substr(payload, 1, %(cut)s) END",
    state="""CASE WHEN id IN (SELECT id FROM wsqueue.claimed WHERE queue = %(queue)s) THEN 'running'
                  WHEN state = 'parked' THEN 'ready' ELSE state::text END""",
    due="CASE WHEN state <> 'parked' THEN due END",
)

_PEEK = f"""
SELECT {_STORED} FROM (
    (SELECT * FROM wsqueue.message WHERE queue = %(queue)s AND state = 'ready' ORDER BY priority, seq LIMIT %(limit)s)
    UNION ALL
    (SELECT * FROM wsqueue.message WHERE queue = %(queue)s AND state = 'parked' AND due IS NOT NULL
     ORDER BY due, seq LIMIT %(limit)s)
    UNION ALL
    SELECT later.* FROM unnest('{{retry,delayed}}'::wsqueue.state[]) wanted, LATERAL (
        SELECT * FROM wsqueue.message WHERE queue = %(queue)s AND state = wanted AND due IS NOT NULL
        ORDER BY due, seq LIMIT %(limit)s
    ) later
) m
ORDER BY CASE WHEN m.state IN ('retry', 'delayed') THEN m.due END NULLS FIRST, priority, seq LIMIT %(limit)s
"""

_DEAD_LETTERS = f"""
SELECT {_STORED} FROM wsqueue.message m WHERE queue = %(queue)s AND state = 'dead' AND due IS NOT NULL
ORDER BY m.due, seq LIMIT %(limit)s
"""

# A dead letter holds nothing while a consumer that skips them is at work.
_BLOCKED = f"""
SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
WITH mode AS (
    SELECT EXISTS (SELECT FROM wsqueue.queue WHERE name = %(queue)s AND ordered) AS ordered,
           EXISTS (SELECT FROM wsqueue.consumer WHERE queue = %(queue)s AND skip_dead) AS skip_dead
), holder AS (
    SELECT DISTINCT ON (1) CASE WHEN NOT ordered THEN key END AS line, id AS first, seq AS place
    FROM wsqueue.message, mode
    WHERE queue = %(queue)s AND state IN ('retry', 'dead') AND due IS NOT NULL
      AND (ordered OR key IS NOT NULL) AND NOT (skip_dead AND state = 'dead')
    ORDER BY 1, seq
), counted AS (
    SELECT line, first, place, CASE
        WHEN line IS NULL THEN (SELECT count(*) FROM wsqueue.message
                                WHERE queue = %(queue)s AND state = 'ready' AND seq > place)
        ELSE (SELECT count(*) FROM wsqueue.message
              WHERE queue = %(queue)s AND key = line AND state IN ('ready', 'parked'))
    END AS waiting
    FROM holder ORDER BY waiting DESC, place LIMIT %(limit)s
)
SELECT {_STORED}, line, waiting
FROM counted, LATERAL (SELECT * FROM wsqueue.message WHERE id = first OFFSET 0) m ORDER BY waiting DESC, place
"""


class Admin:
    def __init__(self, database: Database, loads: Callable[[str], Any]):
        self._database = database
        self._loads = loads

    def queues(self, timeout: float = TIMEOUT) -> list[str]:
        return [name for (name,) in self._database.query(_QUEUES, timeout=timeout)]

    def stats(self, queue: str, timeout: float = TIMEOUT) -> dict[str, Any]:
        [row] = self._database.query(_STATS, {"queue": queue}, timeout=timeout)
        return dict(zip(_STAT_NAMES, row, strict=True))

    def all_stats(self, timeout: float) -> dict[str, dict[str, Any]]:
        """The stats of every queue, all within ``timeout``."""
        deadline = Deadline(timeout)
        return {queue: self.stats(queue, deadline.left()) for queue in self.queues(timeout)}

    def peek(self, queue: str | None, limit: int, preview: int | None) -> list[StoredMessage]:
        if queue is None:
            everywhere = [message for name in self.queues() for message in self.peek(name, limit, preview)]
            return sorted(everywhere, key=lambda message: message.id)[:limit]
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
        cut = preview and preview + -preview % 4  # base64 comes in fours
        return self._database.query(sql, {"queue": queue, "limit": limit, "cut": cut})
