"""The connections over which a limiter syncs. The logic is in ``sql/``."""

from __future__ import annotations

from typing import Any

import msgspec

from wsqueue.errors import DatabaseUnavailable
from wsqueue.postgres.database import Database
from wsqueue.postgres.heartbeat import BEAT_TIMEOUT
from wsqueue.postgres.pool import PoolTimeout

CONNECTIONS = 2


class LimiterStore:
    """The connections of one limiter. Nothing else uses them, so it joins no transaction and waits for none."""

    def __init__(self, database: Database):
        self.listener = database.listener
        self.database = database
        self._connections = database.pool(CONNECTIONS)

    def sync(self, pool: str, body: dict[str, Any]) -> dict[str, Any]:
        """One round trip and one transaction. It is also a heartbeat, so it has a heartbeat's timeout."""
        try:
            params = pool, msgspec.json.encode(body).decode()
            sql = "SELECT wsqueue.limiter_sync(%s, %s)"
            answer: dict[str, Any] = self.database.query(sql, params, timeout=BEAT_TIMEOUT, via=self._connections)[0][0]
            return answer
        except PoolTimeout:  # its message advises a larger pool_size, which does not apply to this pool
            raise DatabaseUnavailable(f"{self.database.dsn} did not answer in time") from None
        except DatabaseUnavailable:
            self.close()  # the idle connection may be dead too, and finding that out would take another timeout
            raise

    def close(self) -> None:
        self._connections.close()
