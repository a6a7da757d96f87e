"""Which queues there are, and how many messages each has in each state."""

from __future__ import annotations

from dataclasses import dataclass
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
    "ready": "scanned.ready + aside.ready - finished.count",
    "delayed": "aside.delayed",
    "running": "wsqueue.count_unfinished(%(queue)s, ARRAY(TABLE running))",
    "dead": f"(SELECT count(*) FROM wsqueue.message WHERE {SET_ASIDE} AND {IS_DEAD})",
    "oldest_age": "extract(epoch FROM clock_timestamp() - least(scanned.since, aside.since))::float8",
    "next_due": "extract(epoch FROM aside.next_due - now())::float8",
    "paused": "coalesce(q.paused, false)",
    "ordered": ORDERED,
    "handled": "coalesce(q.handled, 0) + (SELECT coalesce(sum(handled), 0)::bigint FROM wsqueue.consumers(%(queue)s))",
    "consumers": "(SELECT count(*) FROM wsqueue.consumers(%(queue)s) WHERE NOT wsqueue.lapsed(beat, lease, presence))",
}
# `finished` is what a dead consumer's handlers had committed of its entries.
_STATS = f"""
SET LOCAL jit = off;
WITH running AS MATERIALIZED ({RUNNING_IDS})
SELECT {", ".join(_STAT_EXPRESSIONS.values())}
FROM (
    SELECT coalesce(sum({MESSAGES}), 0) AS ready, min(queued_at) AS since
    FROM (
        SELECT packed, queued_at FROM wsqueue.message WHERE {IN_SCAN} AND id NOT IN (TABLE running)
        UNION ALL SELECT packed, queued_at FROM wsqueue.owed_entries(%(queue)s)
    ) m
) scanned, (
    SELECT count(*) FILTER (WHERE {IS_READY}) AS ready,
           min(CASE state WHEN 'delayed' THEN due ELSE queued_at END) FILTER (WHERE {IS_READY}) AS since,
           count(*) FILTER (WHERE {IS_DELAYED}) AS delayed,
           min(due) FILTER (WHERE {IS_DELAYED}) AS next_due
    FROM wsqueue.message WHERE {SET_ASIDE} AND state < 'dead' AND id NOT IN (TABLE running)
) aside, (
    SELECT count(DISTINCT id) FROM wsqueue.receipt, unnest(ids) id
    WHERE queue = %(queue)s AND entry NOT IN (TABLE running)
) finished LEFT JOIN wsqueue.queue q ON q.name = %(queue)s
"""

_BLOCKED_COUNT = f"""
SET LOCAL jit = off;
SELECT CASE WHEN {ORDERED} THEN EXISTS (SELECT FROM wsqueue.message WHERE {SET_ASIDE} AND {HOLDS_LINE})::int ELSE (
    SELECT count(*) FROM (
        SELECT DISTINCT key FROM wsqueue.message WHERE queue = %(queue)s AND key IS NOT NULL AND {HOLDS_LINE}
    ) lines
) END
"""

_TENANTS = f"""
SET LOCAL jit = off;
WITH running AS (
    SELECT m.tenant, count(*) FROM ({RUNNING_IDS}) claimed (id),
        LATERAL (SELECT tenant FROM wsqueue.message WHERE id = claimed.id AND queue = %(queue)s OFFSET 0) m
    GROUP BY 1
), busiest AS (
    SELECT tenant, sum(count)::bigint AS count, count(*) OVER () AS tenants FROM (
        SELECT tenant, count(*) FROM wsqueue.message WHERE queue = %(queue)s AND tenant IS NOT NULL AND due IS NULL
        GROUP BY priority, tenant
        UNION ALL
        SELECT tenant, count(*) FROM wsqueue.message WHERE {SET_ASIDE} AND state = 'parked' GROUP BY tenant
    ) parts
    WHERE tenant IS NOT NULL GROUP BY tenant ORDER BY 2 DESC, 1 LIMIT %(limit)s
)
SELECT tenant, b.count - coalesce(r.count, 0), coalesce(r.count, 0), (
    SELECT extract(epoch FROM until - now())::float8 FROM wsqueue.tenant_rest
    WHERE queue = %(queue)s AND tenant = b.tenant AND until > now()
), tenants
FROM busiest b LEFT JOIN running r USING (tenant) ORDER BY b.count DESC, tenant
"""


@dataclass(frozen=True)
class TenantSnapshot:
    queue: str
    name: str
    ready: int
    running: int
    resting: float | None  # for how many more seconds, after it was throttled
    among: int  # how many tenants of the queue have messages ready or running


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

    def busiest_tenants(self, queue: str, limit: int) -> list[TenantSnapshot]:
        if not self._database.query("SELECT wsqueue.has_tenants(%s)", (queue,))[0][0]:
            return []
        return [TenantSnapshot(queue, *row) for row in self._database.query(_TENANTS, {"queue": queue, "limit": limit})]

    def blocked_count(self, queue: str) -> int:
        """How many lines a failed message holds."""
        [(count,)] = self._database.query(_BLOCKED_COUNT, {"queue": queue})
        return int(count)
