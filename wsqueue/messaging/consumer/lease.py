"""A consumer's row in the database, and the heartbeat that shows that the consumer is alive."""

from __future__ import annotations

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing

from wsqueue.errors import OrderConflict
from wsqueue.messaging.consumer.settings import ConsumerSettings
from wsqueue.postgres import heartbeat
from wsqueue.postgres.connections import InternalConnection
from wsqueue.postgres.database import Database
from wsqueue.postgres.heartbeat import BEAT_TIMEOUT, FailureDetector, Heartbeat

_TAGS = 2**20  # for each consumer
_WATCH_INTERVAL = 0.25


def array(ids: Iterable[int]) -> str:
    """The ids as a literal of the type ``bigint[]``."""
    return "{" + ",".join(map(str, ids)) + "}"


def evict_lapsed(database: Database, queue: str, me: int = 0) -> None:
    """Watch the queue's other consumers that look dead, until each has either renewed its lease or been evicted."""
    detector = FailureDetector()
    with closing(database.connection()) as connection:
        while beats := database.query(
            "SELECT wsqueue.watch_lapsed(%s, %s, %s)", (queue, me, detector.suspects()), via=connection
        )[0][0]:
            detector.observe(beats, time.monotonic())
            time.sleep(_WATCH_INTERVAL)


class Lease:
    """One registration of a consumer. Once it is lost, the consumer needs a new one.

    ``wakeup`` is called when the claim loop should run: the lease is lost or safe again, or a peer seems dead.
    """

    def __init__(self, database: Database, settings: ConsumerSettings, wakeup: Callable[[], object]):
        self.id = (secrets.randbits(42) + 1) * _TAGS
        self.lost = False
        #: Nobody can evict this consumer before this time, by ``time.monotonic()``.
        self.valid_until = 0.0
        #: Whether a renewal has failed since the last that succeeded. The process was then alive, but cut off.
        self.cut_off = False
        #: For the claim loop's statements.
        self.connection = database.connection()
        self._database = database
        self._settings = settings
        self._wakeup = wakeup
        self._tags = itertools.count()
        self._renewed = threading.Condition()  # guards lost and valid_until
        self._heartbeat = Heartbeat(f"consumer-{settings.queue}", database.connection(), settings.lease, self._renew)

    def register(self, *, long_lived: bool) -> None:
        """Insert the consumer's row, and start renewing it."""
        try:
            if long_lived:  # so that a server without a connection to spare refuses the start
                self._database.query("SELECT 1", via=self._heartbeat.connection)
            registered, peers_lapsed = self._insert_row()
            if peers_lapsed and not registered:
                evict_lapsed(self._database, self._settings.queue, self.id)
                registered, peers_lapsed = self._insert_row()
            if not registered:
                queue, ordered = self._settings.queue, self._settings.ordered
                raise OrderConflict(
                    f"a living consumer of the queue {queue!r} has ordered={not ordered}; stop it, or agree with it"
                )
            self._heartbeat.start()
            if peers_lapsed and not long_lived:  # it would end before its heartbeat had watched them for long enough
                evict_lapsed(self._database, self._settings.queue, self.id)
        except BaseException:
            self.close()
            raise

    def _insert_row(self) -> tuple[bool, bool]:
        s, sent = self._settings, time.monotonic()
        [(registered, peers_lapsed)] = self._database.query(
            "SELECT * FROM wsqueue.register_consumer(%s, %s, %s, %s, %s, %s, %s, %s, %s)",
            (
                *(self.id, s.queue, heartbeat.holder_name(), s.concurrency, s.ordered, s.skip_dead),
                *(s.max_crashes, s.lease, self._database.listener.presence),
            ),
            via=self.connection,
        )
        self.valid_until = sent + heartbeat.certain_for(s.lease)
        return registered, peers_lapsed

    def suspects(self) -> str | None:
        """The queue's other consumers that have gone silent, for ``wsqueue.evict_dead``."""
        return self._heartbeat.detector.suspects()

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
        return self._heartbeat.outage.active and not self.lost and time.monotonic() >= self.valid_until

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
        self._heartbeat.stop()
        self.connection.close()

    def _renew(self, connection: InternalConnection) -> None:
        sent, was_in_doubt = time.monotonic(), self.in_doubt
        self.cut_off |= self._heartbeat.outage.active
        [(renewed, beats)] = self._database.query(
            "SELECT * FROM wsqueue.renew_consumer(%s, %s, %s)",
            (self.id, self._settings.queue, self._database.listener.presence),
            via=connection,
            timeout=BEAT_TIMEOUT,
        )
        if not renewed:
            self.mark_lost()
            return
        with self._renewed:
            if not self.lost:
                self.valid_until, self.cut_off = sent + heartbeat.certain_for(self._settings.lease), False
            self._renewed.notify_all()
        self._heartbeat.detector.observe(beats, time.monotonic())
        if was_in_doubt or self.suspects():
            self._wakeup()
