"""Leases: renewing one's own, and deciding that someone else's holder is dead.

A holder renews its lease by writing the time into its row, its *beat*. That time cannot show a death, because the
database may have been unreachable for everyone, or its clock may have stepped. So a lease is taken away only by a
process that has itself watched the beat stand still: by its own monotonic clock, while its own statements got through.
:class:`FailureDetector` measures that silence, and the SQL function ``wsqueue.is_dead`` weighs it against the lease.

One :class:`Heartbeat` renews all the leases of a broker, in one statement that waits for nobody. Each kind of holder
has an SQL function for that. It takes a JSON array of requests and the listener's ``presence``, and returns an array
with an answer to each. The answer is null if anything is out of the ordinary, as when the holder's row is locked or
gone, and the whole array is null if its table is locked. Such a holder then renews *alone*, on another thread and
connection, where it may wait.
"""

from __future__ import annotations

import json
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import Outage
from wsqueue.core.service import start_thread
from wsqueue.errors import DatabaseError, DatabaseUnavailable
from wsqueue.postgres import green
from wsqueue.postgres.shared_loop import SharedLoop

if TYPE_CHECKING:
    from wsqueue.postgres.database import Database

log = logging.getLogger(__name__)

#: The least silence after which a holder can be taken for dead, unless its lease is shorter still.
GRACE = 2.0
#: The timeout of a renewal.
BEAT_TIMEOUT = 3.0
#: After an outage a living holder may first have to time out on a dead connection. It has renewed within this time.
RECOVERY = BEAT_TIMEOUT + 1
#: Observations that are further apart than this may have had an outage between them.
MAX_OBSERVATION_GAP = 1.5
#: The most leases in one statement, which keeps their rows locked until it ends.
MAX_RENEWALS = 100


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
        #: The longest silence of any suspect.
        self.longest_silence = 0.0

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
        self.longest_silence = max(silence for _, silence in silent.values()) if self._suspects else 0.0

    def interrupt(self) -> None:
        """One of our own statements has failed. Whatever caused that may have kept the others away too."""
        self._observed_at = self._suspects = None
        self.longest_silence = 0.0

    def suspects(self) -> str | None:
        """The argument for ``wsqueue.is_dead``: JSON with each silent holder's beat and silence. None if none is."""
        return self._suspects


class RenewalRequest(NamedTuple):
    """A holder's part in the heartbeat's statement. ``accept(answer)`` runs in its thread, and must not block."""

    function: str
    arguments: dict[str, Any]
    accept: Callable[[Any], object]


class Renewal:
    """The renewing of one lease, from :meth:`start` to :meth:`stop`.

    ``request()`` gives the holder's part in the next statement. ``renew_alone()`` runs its own statements, through
    ``database.services``, and the heartbeat goes on trying meanwhile. A failure of either interrupts :attr:`detector`.
    """

    def __init__(
        self,
        name: str,
        database: Database,
        lease: float,
        request: Callable[[], RenewalRequest],
        renew_alone: Callable[[], object],
    ):
        self.detector = FailureDetector()
        self.outage = Outage(lambda error: log.warning("%s cannot renew its lease: %s", name, error))
        self.interval = certain_for(lease) / 4
        self.request = request
        self._name = name
        self._database = database
        self._renew_alone = renew_alone
        self._leave: Callable[[], None] | None = None
        self._lock = threading.Lock()  # guards the two below, and changes to the detector and the outage
        self._stopped = False
        self._alone: threading.Thread | None = None

    def connect(self) -> None:
        """Open the heartbeat's connection now, so that a server without one to spare refuses the holder's start."""
        database = self._database
        if database.renewals.empty:
            database.query("SELECT 1", via=database.services)  # this has time for a slow server, and for an upgrade
            database.renewals.release(database.renewals.acquire(Deadline(BEAT_TIMEOUT)))

    def start(self) -> None:
        green.cooperate()
        self._leave = self._database.heartbeat.join(self)

    def stop(self) -> None:
        """Once this returns, ``renew_alone`` is not running, and will not run again."""
        with self._lock:
            self._stopped = True
        if self._leave is not None:
            self._leave()
        elif not self._database.heartbeat.running:
            self._database.renewals.close()
        if self._alone is not None:
            self._database.services.interrupt_until_ended(self._alone)

    def observe(self, beats: Mapping[str, str] | None) -> None:
        """Feed the detector, from any thread."""
        with self._lock:
            self.detector.observe(beats, time.monotonic())

    def interrupt(self) -> None:
        """Interrupt the detector, from any thread."""
        with self._lock:
            self.detector.interrupt()

    def succeeded(self) -> None:
        with self._lock:
            self.outage.succeeded()

    def failed(self, error: DatabaseError) -> float:
        """Returns the seconds after which to try again."""
        with self._lock:
            self.detector.interrupt()
            return math.inf if self._stopped else self.outage.failed(error)

    def start_alone(self) -> None:
        with self._lock:
            if not self._stopped and not (self._alone and self._alone.is_alive()):
                self._alone = start_thread(f"{self._name}-renewal", self._work_alone)

    def _work_alone(self) -> None:
        try:
            self._renew_alone()
        except DatabaseError as error:
            self.failed(error)
        else:
            self.succeeded()


class Heartbeat(SharedLoop[Renewal]):
    """Renews a broker's leases, on a thread and a connection that do nothing else."""

    def __init__(self, database: Database):
        super().__init__("heartbeat", database.renewals)
        self._database = database

    def join(self, renewal: Renewal) -> Callable[[], None]:
        return self._join(renewal, renewal.interval)

    def _ended(self) -> None:
        self._pool.close()

    def _tick(self, members: list[Renewal]) -> float:
        unanswered: list[Renewal] = []
        again_after = math.inf
        for start in range(0, len(members), MAX_RENEWALS):
            some = members[start : start + MAX_RENEWALS]
            try:
                unanswered += self._renew(some)
            except DatabaseUnavailable as error:
                again_after = min([each.failed(error) for each in members[start:]])
                break
            except DatabaseError:  # which may concern only one of them
                unanswered += some
        for each in unanswered:
            each.start_alone()
        return again_after

    def _renew(self, members: list[Renewal]) -> list[Renewal]:
        """Returns those that got no answer."""
        kinds: dict[str, dict[Renewal, RenewalRequest]] = {}
        for each in members:
            request = each.request()
            kinds.setdefault(request.function, {})[each] = request
        values: dict[str, object] = {"presence": self._database.listener.presence}
        for function, requests in kinds.items():
            values[function] = json.dumps([request.arguments for request in requests.values()], ensure_ascii=False)
        calls = ", ".join(f"wsqueue.{function}(%({function})s, %(presence)s)" for function in kinds)
        [row] = self._database.query(
            f"SET LOCAL synchronous_commit = off; SELECT {calls}", values, via=self._pool, timeout=BEAT_TIMEOUT
        )
        unanswered = []
        for requests, answers in zip(kinds.values(), row, strict=True):
            for (each, request), answer in zip(requests.items(), answers or [None] * len(requests), strict=True):
                if answer is None:
                    unanswered.append(each)
                else:
                    request.accept(answer)
                    each.succeeded()
        return unanswered
