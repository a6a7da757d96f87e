"""A consumer's row in the database, and the heartbeat that shows that the consumer is alive."""

from __future__ import annotations

import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping

from wsqueue.errors import OrderConflict
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.postgres import heartbeat
from wsqueue.postgres.connections import literal
from wsqueue.postgres.database import Database
from wsqueue.postgres.heartbeat import BEAT_TIMEOUT, FailureDetector, Renewal, RenewalRequest

_TAGS = 2**20  # for each consumer
_WATCH_INTERVAL = 0.25


def evict_lapsed(database: Database, queue: str, me: int = 0) -> None:
    """Watch the queue's other consumers that look dead, until each has either renewed its lease or been evicted."""
    detector = FailureDetector()
    while beats := database.query(
        "SELECT wsqueue.watch_lapsed(%s, %s, %s)", (queue, me, detector.suspects()), via=database.services
    )[0][0]:
        detector.observe(beats, time.monotonic())
        time.sleep(_WATCH_INTERVAL)


class Lease:
    """One registration of a consumer. Once it is lost, the consumer needs a new one.

    ``wakeup`` is called when the claim loop should run: the lease is lost or safe again, or a peer seems dead.
    Each renewal records what ``longest_call`` gives, for operators.
    """

    def __init__(
        self,
        database: Database,
        settings: ConsumerSettings,
        wakeup: Callable[[], object],
        longest_call: Callable[[], tuple[float | None, int | None]],
    ):
        self.id = (secrets.randbits(42) + 1) * _TAGS
        self.lost = False
        #: Nobody can evict this consumer before this time, by ``time.monotonic()``.
        self.valid_until = 0.0
        #: Whether a renewal has failed since the last that succeeded. The process was then alive, but cut off.
        self.cut_off = False
        self._database = database
        self._settings = settings
        self._wakeup = wakeup
        self._longest_call = longest_call
        self._registered_at = math.inf
        self._renewing = False
        self._tags = itertools.count()
        self._renewed = threading.Condition()  # guards lost and valid_until
        self._renewal = Renewal(f"consumer-{settings.queue}", database, settings.lease, self._request, self._renew)

    def register(self, *, long_lived: bool) -> None:
        """Insert the consumer's row, and start renewing it."""
        try:
            if long_lived:
                self._renewal.connect()
            sent, registered, peers_lapsed = self._insert_row()
            if peers_lapsed and not registered:
                evict_lapsed(self._database, self._settings.queue, self.id)
                sent, registered, peers_lapsed = self._insert_row()
            if not registered:
                queue, ordered = self._settings.queue, self._settings.ordered
                raise OrderConflict(
                    f"a living consumer of the queue {queue!r} has ordered={not ordered}; stop it, or agree with it"
                )
            self.confirm(sent)
            if peers_lapsed and not long_lived:  # it would end before its heartbeat could tell that they are dead
                evict_lapsed(self._database, self._settings.queue, self.id)
        except BaseException:
            self.close()
            raise

    def _insert_row(self) -> tuple[float, bool, bool]:
        sent = time.monotonic()
        [(registered, peers_lapsed)] = self._database.query(
            f"SELECT * FROM {self.registration()}", via=self._database.services
        )
        return sent, registered, peers_lapsed

    def registration(self) -> str:
        """The call of the SQL function that inserts the consumer's row."""
        s, presence = self._settings, self._database.listener.presence
        return (
            f"wsqueue.register_consumer({self.id}, {literal(s.queue)}, {literal(heartbeat.holder_name())},"
            f" {s.concurrency}, {'NULL' if s.ordered is None else s.ordered}, {s.skip_dead}, {s.max_crashes},"
            f" '{s.lease}', {presence or 'NULL'})"
        )

    @property
    def registered(self) -> bool:
        return self._registered_at < math.inf

    def confirm(self, sent: float) -> None:
        """The row has been inserted, by a statement that was sent at this time."""
        self._registered_at, self.valid_until = time.monotonic(), sent + heartbeat.certain_for(self._settings.lease)
        self.start_renewing()

    def start_renewing(self) -> None:
        """It may have to start a thread, which is best done while the server inserts the row."""
        if not self._renewing:
            self._renewal.start()
            self._renewing = True

    def suspects(self) -> str | None:
        """The queue's other consumers that have gone silent, for ``wsqueue.evict_dead``."""
        return self._renewal.detector.suspects()

    def new_tag(self) -> int:
        """An advisory lock for one handler's transaction, by which that can be found and ended."""
        return self.id + next(self._tags) % _TAGS

    def await_renewal(self) -> bool:
        """Once ``valid_until`` has passed, wait a moment for the next renewal. Returns whether one came."""
        with self._renewed:
            self._renewed.wait_for(lambda: self.lost or time.monotonic() < self.valid_until, timeout=1)
        return time.monotonic() < self.valid_until

    @property
    def in_doubt(self) -> bool:
        """Whether renewals have been failing for so long that no claimed message could be started."""
        return self._renewal.outage.active and not self.lost and time.monotonic() >= self.valid_until

    def set_isolated(self, message_id: int | None) -> None:
        """Record that this message is the only one that the process runs, or with None that there is no such one."""
        self._database.query("SELECT wsqueue.set_isolated(%s, %s)", (self.id, message_id), timeout=BEAT_TIMEOUT)

    def mark_lost(self) -> None:
        with self._renewed:
            self.lost = True
            self.valid_until = 0
            self._renewed.notify_all()
        self._wakeup()

    def close(self) -> None:
        """Stop renewing. If the row is still there, it is evicted like a dead consumer's."""
        self._renewal.stop()

    def _request(self) -> RenewalRequest:
        sent = self._begin_renewal()
        call_age, call_id = self._longest_call()
        arguments = {"me": self.id, "queue": self._settings.queue, "call_age": call_age, "call_id": call_id}
        return RenewalRequest("renew_consumers", arguments, lambda answer: self._accept(sent, **answer))

    def _renew(self) -> None:
        sent = self._begin_renewal()
        [(renewed, beats)] = self._database.query(
            "SELECT * FROM wsqueue.renew_consumer(%s, %s, %s, %s, %s)",
            (self.id, self._settings.queue, self._database.listener.presence, *self._longest_call()),
            via=self._database.services,
            timeout=BEAT_TIMEOUT,
        )
        self._accept(sent, renewed, beats)

    def _begin_renewal(self) -> float:
        if self._renewal.outage.active:
            self.cut_off = True
        return time.monotonic()

    def _accept(self, sent: float, renewed: bool, beats: Mapping[str, str] | None) -> None:
        if not renewed:
            if sent >= self._registered_at:  # an earlier renewal may have come before the row
                self.mark_lost()
            return
        was_in_doubt, certain_for = self.in_doubt, heartbeat.certain_for(self._settings.lease)
        with self._renewed:
            if not self.lost:
                self.valid_until, self.cut_off = max(self.valid_until, sent + certain_for), False
            self._renewed.notify_all()
        self._renewal.observe(beats)
        # Two heartbeats drift past each other, so a living peer is now and then seen to miss one beat.
        if was_in_doubt or self._renewal.detector.longest_silence > certain_for / 3:
            self._wakeup()
