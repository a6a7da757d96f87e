"""Leases: renewing one's own, and deciding that someone else's holder is dead.

A holder renews its lease by writing the time into its row, its *beat*. That time cannot show a death, because the
database may have been unreachable for everyone, or its clock may have stepped. So a lease is taken away only by a
process that has itself watched the beat stand still: by its own monotonic clock, while its own statements got through.
:class:`FailureDetector` measures that silence, and the SQL function ``wsqueue.is_dead`` weighs it against the lease.
"""

from __future__ import annotations

import json
import logging
import os
import socket
import threading
from collections.abc import Callable, Mapping

from wsqueue.core.outage import Outage
from wsqueue.core.service import start_thread
from wsqueue.errors import DatabaseError
from wsqueue.postgres.connections import InternalConnection

log = logging.getLogger(__name__)

#: The least silence after which a holder can be taken for dead, unless its lease is shorter still.
GRACE = 2.0
#: The timeout of a renewal.
BEAT_TIMEOUT = 3.0
#: After an outage a living holder may first have to time out on a dead connection. It has renewed within this time.
RECOVERY = BEAT_TIMEOUT + 1
#: Observations that are further apart than this may have had an outage between them.
MAX_OBSERVATION_GAP = 1.5


def certain_for(lease: float) -> float:
    """For how long after a renewal nobody can take the lease away."""
    return min(lease, GRACE)


def holder_name() -> str:
    """What operators see of a holder."""
    return f"{socket.gethostname()}:{os.getpid()}"


class FailureDetector:
    """Measures for how long other holders have been silent. Pure: it is handed the time.

    Call :meth:`observe` about twice a second. One thread may do so while others call :meth:`suspects`.
    """

    def __init__(self) -> None:
        self._watching_since = 0.0
        self._observed_at: float | None = None
        self._beats: dict[str, tuple[str, float]] = {}  # by holder: its beat, and when that was first seen
        self._suspects: str | None = None

    def observe(self, beats: Mapping[str, str] | None, now: float) -> None:
        """Record the holders' beats, as ``json_object_agg(holder, beat)`` has just returned them."""
        if self._observed_at is None or now - self._observed_at > MAX_OBSERVATION_GAP:
            self._watching_since, self._beats = now, {}
        self._observed_at = now
        known = self._beats
        self._beats = {
            holder: known[holder] if holder in known and known[holder][0] == beat else (beat, now)
            for holder, beat in (beats or {}).items()
        }
        silent = {holder: (beat, now - since) for holder, (beat, since) in self._beats.items() if since < now}
        self._suspects = json.dumps(silent) if silent and now - self._watching_since >= RECOVERY else None

    def interrupt(self) -> None:
        """One of our own statements has failed. Whatever caused that may have kept the others away too."""
        self._observed_at = self._suspects = None

    def suspects(self) -> str | None:
        """The argument for ``wsqueue.is_dead``: JSON with each silent holder's beat and silence. None if none is."""
        return self._suspects


class Heartbeat:
    """Calls ``renew(connection)`` often enough, on a thread and a connection that do nothing else.

    ``renew`` may feed :attr:`detector`, which is interrupted whenever it fails.
    """

    def __init__(
        self, name: str, connection: InternalConnection, lease: float, renew: Callable[[InternalConnection], object]
    ):
        self.connection = connection
        self.detector = FailureDetector()
        self.outage = Outage(self._warn)
        self._name = name
        self._interval = certain_for(lease) / 4
        self._renew = renew
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = start_thread(f"{self._name}-heartbeat", self._work)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self.connection.cut_until_ended(self._thread)
        else:
            self.connection.close()

    def _work(self) -> None:
        delay = self._interval
        try:
            while not self._stopping.wait(delay):
                try:
                    self._renew(self.connection)
                except DatabaseError as error:
                    self.detector.interrupt()
                    delay = min(self._interval, self.outage.failed(error))
                else:
                    self.outage.succeeded()
                    delay = self._interval
        finally:
            self.connection.close()

    def _warn(self, error: Exception) -> None:
        if not self._stopping.is_set():
            log.warning("%s cannot renew its lease: %s", self._name, error)
