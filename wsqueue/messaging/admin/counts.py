"""Which queues there are, and how many messages each has in each state."""

from __future__ import annotations

from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.messaging.admin.base import (
    HOLDS_LINE,
    IN_SCAN,
    IS_DEAD,
    IS_DELAYED,
    IS_READY,
    MESSAGES,
    ORDERED,
    RUNNING_IDS,
    SET_ASIDE,
    AdminBase,
)
from wsqueue.postgres.connections import TIMEOUT

# A skip scan: it steps from one queue's name to the next, in the two indexes that together cover all messages.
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

_STAT_EXPRESSIONS = {
    "ready": "scanned.ready + aside.ready",
    "delayed": "aside.delayed",
    "running": f"wsqueue.count_unfinished(%(queue)s, ARRAY({RUNNING_IDS}))",
    "dead": "aside.dead",
    "oldest_age": "extract(epoch FROM clock_timestamp() - least(scanned.since, aside.since))::float8",
    "next_due": "extract(epoch FROM aside.next_due - now())::float8",
    "paused": "coalesce(q.paused, false)",
    "ordered": ORDERED,
    "handled": "coalesce(q.handled, 0) + (SELECT coalesce(sum(handled), 0)::bigint FROM wsqueue.consumers(%(queue)s))",
    "consumers": "(SELECT count(*) FROM wsqueue.consumers(%(queue)s) WHERE NOT wsqueue.lapsed(beat, lease, presence))",
}
_STATS = f"""
SET LOCAL jit = off;
SELECT {", ".join(_STAT_EXPRESSIONS.values())}
FROM (
    SELECT coalesce(sum({MESSAGES}), 0) AS ready, min(queued_at) AS since
    FROM (
        SELECT packed, queued_at FROM wsqueue.message WHERE {IN_SCAN} AND id NOT IN ({RUNNING_IDS})
        UNION ALL SELECT packed, queued_at FROM wsqueue.owed_entries(%(queue)s)
    ) m
) scanned, (
    SELECT count(*) FILTER (WHERE {IS_READY}) AS ready,
           min(CASE state WHEN 'delayed' THEN due ELSE queued_at END) FILTER (WHERE {IS_READY}) AS since,
           count(*) FILTER (WHERE {IS_DELAYED}) AS delayed,
           min(due) FILTER (WHERE {IS_DELAYED}) AS next_due,
           count(*) FILTER (WHERE {IS_DEAD}) AS dead
    FROM wsqueue.message WHERE {SET_ASIDE} AND id NOT IN ({RUNNING_IDS})
) aside LEFT JOIN wsqueue.queue q ON q.name = %(queue)s
"""

_BLOCKED_COUNT = f"""
SET LOCAL jit = off;
SELECT CASE WHEN {ORDERED} THEN EXISTS (SELECT FROM wsqueue.message WHERE {SET_ASIDE} AND {HOLDS_LINE})::int ELSE (
    SELECT count(*) FROM (
        SELECT DISTINCT key FROM wsqueue.message WHERE queue = %(queue)s AND key IS NOT NULL AND {HOLDS_LINE}
    ) lines
) END
"""


class Counts(AdminBase):
    def queues(self, timeout: float = TIMEOUT) -> list[str]:
        return [name for (name,) in self._database.query(_QUEUES, timeout=timeout)]

    def stats(self, queue: str, timeout: float = TIMEOUT) -> dict[str, Any]:
        [row] = self._database.query(_STATS, {"queue": queue}, timeout=timeout)
        return dict(zip(_STAT_EXPRESSIONS, row, strict=True))

    def all_stats(self, timeout: float) -> dict[str, dict[str, Any]]:
        """The stats of every queue, all within ``timeout``."""
        deadline = Deadline(timeout)
        return {queue: self.stats(queue, deadline.left()) for queue in self.queues(timeout)}

    def blocked_count(self, queue: str) -> int:
        """How many lines a failed message holds."""
        [(count,)] = self._database.query(_BLOCKED_COUNT, {"queue": queue})
        return int(count)
