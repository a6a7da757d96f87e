"""The one loop that does a schema's upkeep, in any process that runs a consumer or an ingest."""

from __future__ import annotations

import logging
from collections.abc import Callable
from datetime import datetime

from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import Outage
from wsqueue.errors import DatabaseError
from wsqueue.postgres.database import Database, Via
from wsqueue.postgres.shared_loop import SharedLoop

log = logging.getLogger(__name__)

INTERVAL = 2.0
#: This often a pass starts from the beginning, for the rows that were locked or uncommitted when it came by.
FULL_PASS_INTERVAL = 600.0

_STEP = """
SELECT reached, true = ANY (ARRAY[more, wsqueue.expire_records(), wsqueue.keep_streams()])
FROM wsqueue.expire_dedupe_ids(%s)
"""
_SOON = 0.05


class Maintenance(SharedLoop[None]):
    """Runs a thread for as long as any service has joined. It also closes the connections that are not in use."""

    def __init__(self, database: Database):
        super().__init__("maintenance", database.services)
        self._database = database
        self._expired_up_to: datetime | None = None
        self._next_pass = self._next_full_pass = Deadline(0)
        self._outage = Outage(lambda error: log.warning("upkeep waits for the database: %s", error))

    def join(self) -> Callable[[], None]:
        """Keep the loop running until the returned function is called."""
        return self._join(None, INTERVAL, first_after=_SOON)

    def run_if_due(self) -> None:
        """One step in the caller's thread, for a program that has no running service."""
        if not self.running and self._next_pass.passed:
            self._database.close_unused()
            self._next_pass = Deadline(0 if self._step(self._pool) else INTERVAL)

    def _tick(self, members: list[None]) -> float:
        self._database.close_unused()
        try:
            more = self._step(self._pool)
        except DatabaseError as error:
            if self.running:
                self._outage.failed(error)
            return INTERVAL
        self._outage.succeeded()
        return _SOON if more else INTERVAL

    def _ended(self) -> None:
        self._pool.close()

    def _step(self, connection: Via) -> bool:
        """Do a bounded amount of upkeep, and return whether more is waiting."""
        if self._next_full_pass.passed:
            self._expired_up_to, self._next_full_pass = None, Deadline(FULL_PASS_INTERVAL)
        [(self._expired_up_to, more)] = self._database.query(
            _STEP,
            (self._expired_up_to,),
            via=connection,
        )
        return bool(more)
