"""The limiter's two statements. Their logic is in ``sql/limiter.sql``."""

from __future__ import annotations

import json
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseUnavailable
from wsqueue.limiter.clock import SECOND
from wsqueue.limiter.windows import Windows
from wsqueue.postgres.connections import TIMEOUT
from wsqueue.postgres.database import Database
from wsqueue.postgres.heartbeat import BEAT_TIMEOUT

#: The database counts in microseconds, and the limiter in nanoseconds.
MICROSECOND = 1000
CONNECTIONS = 2


def encode_limits(windows: Windows, shares: dict[str, Windows]) -> dict[str, Any]:
    """The part of a pool's syncs that never changes."""
    return {
        "windows": _encoded(windows),
        "shares": {queue: _encoded(share) for queue, share in shares.items()},
        # A call starts later than its grant, by the time of the commit and the reply. So grants are dated ahead by
        # this lead, which costs 2% of the rate. Only the grant of a call that starts later still is moved afterwards.
        "lead": min(windows[0].span // 50, SECOND // 20) // MICROSECOND if windows else 0,
    }


def _encoded(windows: Windows) -> list[tuple[int, int]]:
    return [(size, -(-span // MICROSECOND)) for size, span in windows]


class LimiterStore:
    """The connections of one limiter. Nothing else uses them, so it joins no transaction and waits for none."""

    def __init__(self, database: Database):
        self.listener = database.listener
        self._database = database
        self._connections = database.pool(CONNECTIONS)

    def sync(self, pool: str, body: dict[str, Any]) -> dict[str, Any]:
        """One round trip and one transaction. It is also a heartbeat, so it has a heartbeat's timeout."""
        try:
            connection = self._connections.acquire(Deadline(BEAT_TIMEOUT))
        except DatabaseUnavailable:  # its message advises a larger pool_size, which does not apply to this pool
            raise DatabaseUnavailable(f"{self._database.dsn} did not answer in time") from None
        try:
            params = pool, json.dumps(body, ensure_ascii=False)  # a SQL_ASCII database refuses \u escapes
            sql = "SELECT wsqueue.limiter_sync(%s, %s)"
            answer: dict[str, Any] = self._database.query(sql, params, timeout=BEAT_TIMEOUT, via=connection)[0][0]
            return answer
        except DatabaseUnavailable:
            self.close()  # the idle connection may be dead too, and finding that out would take another timeout
            raise
        finally:
            self._connections.release(connection)

    def close(self) -> None:
        self._connections.close()


def quotas(database: Database, *, timeout: float | None = TIMEOUT) -> list[dict[str, Any]]:
    """What is left of each limit of each shared pool. Reads a few rows for each, and takes no lock.

    Each dict has ``pool``, the limit's ``count`` and ``per``, how much of it is ``used`` and ``left``, the seconds
    for which the pool stays ``paused``, and the seconds for which no process has used the limit (``idle``). The
    figures are those of the calls without a key.
    """
    rows = database.query("SELECT * FROM wsqueue.limiter_quotas()", timeout=timeout)
    return [
        {
            "pool": pool,
            "count": size,
            "per": span / 1e6,
            "used": used,
            "left": max(0, size - used),
            "paused": paused / 1e6,
            "idle": idle / 1e6,
        }
        for pool, size, span, used, paused, idle in rows
    ]
