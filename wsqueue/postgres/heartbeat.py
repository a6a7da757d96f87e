"""Leases, as their holders see them. The database's side is the SQL function ``wsqueue.lapsed``."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections.abc import Callable

from wsqueue.core.service import start_thread
from wsqueue.errors import DatabaseError
from wsqueue.postgres.connections import InternalConnection

log = logging.getLogger(__name__)

#: The least silence after which a holder can be taken for dead, unless its lease is shorter still.
GRACE = 2.0
BEAT_TIMEOUT = 3.0


def certain_for(lease: float) -> float:
    """For how long after a renewal nobody can take the lease away."""
    return min(lease, GRACE)


def holder_name() -> str:
    """What operators see of a holder."""
    return f"{socket.gethostname()}:{os.getpid()}"


class Heartbeat:
    """Calls ``renew(connection)`` often enough, on a thread and a connection that do nothing else."""

    def __init__(
        self, name: str, connection: InternalConnection, lease: float, renew: Callable[[InternalConnection], object]
    ):
        self._name = name
        self.connection = connection
        self._interval = certain_for(lease) / 4
        self._renew = renew
        self.failing = False
        self._steady_from = 0.0
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def steady(self) -> bool:
        """Whether others' silence is their own. What kept us from the database may have kept them too."""
        return time.monotonic() >= self._steady_from

    def start(self) -> None:
        self._thread = start_thread(f"{self._name}-lease", self._work)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self.connection.cut_until_ended(self._thread)
        else:
            self.connection.close()

    def _work(self) -> None:
        try:
            while not self._stopping.wait(self._interval):
                try:
                    self._renew(self.connection)
                except DatabaseError as error:
                    self._steady_from = time.monotonic() + BEAT_TIMEOUT + GRACE
                    if not self.failing and not self._stopping.is_set():
                        log.warning("%s cannot renew its lease: %s", self._name, error)
                    self.failing = True
                else:
                    self.failing = False
        finally:
            self.connection.close()
