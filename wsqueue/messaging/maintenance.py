"""The one loop that does a schema's upkeep, in any process that runs a consumer or an ingest."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from datetime import datetime

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import Outage
from wsqueue.core.service import start_thread
from wsqueue.errors import DatabaseError
from wsqueue.postgres.connections import InternalConnection
from wsqueue.postgres.database import Database

log = logging.getLogger(__name__)

INTERVAL = 2.0
#: This often a pass starts from the beginning, for the rows that were locked or uncommitted when it came by.
FULL_PASS_INTERVAL = 600.0


class Maintenance:
    """Runs a thread for as long as any service has joined."""

    def __init__(self, database: Database):
        self._database = database
        self._expired_up_to: datetime | None = None
        self._next_pass = self._next_full_pass = Deadline(0)
        self._after_fork()
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()  # guards the two below
        self._members: set[object] = set()
        self._end_thread: Callable[[], None] | None = None

    def join(self) -> Callable[[], None]:
        """Keep the loop running until the returned function is called."""
        fork.notice()
        member = object()
        with self._lock:
            self._members.add(member)
            self._end_thread = self._end_thread or self._start_thread()

        def leave() -> None:
            with self._lock:
                self._members.discard(member)
                if self._members or (end := self._end_thread) is None:
                    return
                self._end_thread = None
            end()

        return leave

    def run_if_due(self) -> None:
        """One step in the caller's thread, for a program that has no running service."""
        if self._end_thread is None and self._next_pass.passed:
            self._next_pass = Deadline(0 if self._step(None) else INTERVAL)

    def _start_thread(self) -> Callable[[], None]:
        ending, connection = threading.Event(), self._database.connection()
        thread = start_thread("maintenance", lambda: self._work(ending, connection))

        def end() -> None:
            ending.set()
            connection.cut_until_ended(thread)

        return end

    def _work(self, ending: threading.Event, connection: InternalConnection) -> None:
        outage = Outage(lambda error: log.warning("upkeep waits for the database: %s", error))
        more = True
        try:
            while not ending.wait(0.05 if more else INTERVAL):
                try:
                    more = self._step(connection)
                except DatabaseError as error:
                    more = False
                    if not ending.is_set():
                        outage.failed(error)
                else:
                    outage.succeeded()
        finally:
            connection.close()

    def _step(self, connection: InternalConnection | None) -> bool:
        """Do a bounded amount of upkeep, and return whether more is waiting."""
        if self._next_full_pass.passed:
            self._expired_up_to, self._next_full_pass = None, Deadline(FULL_PASS_INTERVAL)
        [(self._expired_up_to, more)] = self._database.query(
            "SELECT reached, wsqueue.keep_streams() OR more FROM wsqueue.expire_dedupe_ids(%s)",
            (self._expired_up_to,),
            via=connection,
        )
        return bool(more)
