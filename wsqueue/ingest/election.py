"""Being the one writer of a feed: taking the lead, keeping it, and storing batches that are fenced on it."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError, DatabaseUnavailable
from wsqueue.ingest.checkpoint import CheckpointUpdate
from wsqueue.ingest.settings import IngestSettings
from wsqueue.messaging.row import Record
from wsqueue.postgres import heartbeat
from wsqueue.postgres.connections import TIMEOUT, InternalConnection, SqlError, Statement

#: For how many seconds a frozen leader keeps the lead.
LEASE = 8.0

_LEAD = """
SELECT * FROM wsqueue.lead(%(feed)s, %(me)s, %(name)s, %(queue)s, %(lease)s, %(presence)s, %(suspects)s, %(term)s)
"""
_RENEW = "SET LOCAL synchronous_commit = off; SELECT * FROM wsqueue.renew_lead(%(feed)s, %(me)s, %(presence)s)"
_RESIGN = "SELECT wsqueue.resign(%(feed)s, %(me)s)"
_BATCH = """
SELECT * FROM wsqueue.ingest_batch(
    %(feed)s, %(me)s, %(number)s, %(resumes)s, %(replays)s, %(only_repeats)s,
    %(moves)s, %(new_checkpoint)s, %(shared)s, %(tail)s::text[], %(to_stream)s, {}
)
"""


class LeadershipLost(Exception):
    """Another writer has the lead."""


class BatchesLost(Exception):
    """A failover has lost batches that had committed, so the feed must be read again from the checkpoint."""

    def __init__(self, count: int):
        super().__init__(count)
        self.count = count


class Election:
    """One candidacy for the lead, until it is lost or given up. The heartbeat thread asks for it, and then renews it.

    ``on_change`` is called from that thread when it has got the lead, or when :meth:`check` has something to raise.
    """

    def __init__(self, settings: IngestSettings, on_change: Callable[[], object]):
        #: Set by the heartbeat while redriven dead letters wait for this ingest.
        self.redriven = False
        self._settings = settings
        self._database = settings.broker.database
        self._on_change = on_change
        self._identity = {"feed": settings.name, "me": secrets.randbits(63)}
        self._connection = self._database.connection()
        # Guards _term and the failure detector. It also means that no first request is under way once we lead.
        self._asking = threading.Lock()
        self._term: int | None = None  # once we lead
        self._ending: LeadershipLost | BatchesLost | None = None
        self._prepared = self._confirmed = 0  # the numbers of the latest batches
        self._under_way = False
        self._staged = Statement("")
        self._heartbeat = heartbeat.Heartbeat(
            f"ingest-{settings.name}", self._database.connection(), LEASE, self._renew
        )
        self._heartbeat.start()

    def try_lead(self, connection: InternalConnection | None = None) -> bool:
        """Take the lead if it is to be had."""
        detector = self._heartbeat.detector
        with self._asking:
            for _ in range(2):  # the first answer may show the leader silent for long enough
                if self._term is not None:
                    break
                try:
                    self._term, beats = self._ask(connection or self._connection, suspects=detector.suspects())
                except DatabaseError:
                    detector.interrupt()
                    raise
                detector.observe(beats, time.monotonic())
                if detector.suspects() is None:
                    break
            return self._term is not None

    def _ask(self, connection: InternalConnection, suspects: str | None = None) -> Any:
        details = {"name": heartbeat.holder_name(), "queue": self._settings.queue, "lease": LEASE, "term": self._term}
        return self._query(_LEAD, connection, suspects=suspects, **details)

    def _regain(self, connection: InternalConnection) -> bool:
        """Lead on if a failover has undone our election and nobody has led since, so that what was read is kept."""
        return not self._settings.resumes and self._ask(connection)[0] is not None

    def _renew(self, connection: InternalConnection) -> None:
        if self._term is None:
            if self.try_lead(connection):
                self._on_change()
            return
        confirmed = self._confirmed  # read first: a batch may be confirmed while the renewal's answer is on its way
        last_batch, self.redriven = self._query(_RENEW, connection)
        if last_batch is None and not self._regain(connection):
            self._ending = LeadershipLost()
        elif self._settings.resumes and last_batch < confirmed:
            self._ending = BatchesLost(confirmed - last_batch)
        else:
            return
        self._on_change()

    def check(self) -> None:
        """Raise what the heartbeat has found, if the leader cannot go on."""
        if self._ending is not None:
            raise self._ending

    def _query(self, sql: str, connection: InternalConnection, **values: object) -> Any:
        values.update(self._identity, presence=self._database.listener.presence)
        return self._database.query(sql, values, via=connection, timeout=heartbeat.BEAT_TIMEOUT)[0]

    def prepare(self, records: list[Record], update: CheckpointUpdate, *, only_repeats: bool) -> Statement:
        """The next batch, ready for :meth:`stage`. The one before may still be under way."""
        settings = self._settings
        self._prepared += 1
        to_stream = settings.stream is not None
        arguments, values = settings.broker.publisher.arguments(
            settings.queue, records, brief=True, to_stream=to_stream
        )
        values.update(update._asdict(), tail=list(update.tail), number=self._prepared, only_repeats=only_repeats)
        values.update(self._identity, resumes=settings.resumes, replays=settings.replays, to_stream=to_stream)
        return self._connection.bind(self._database.sql(_BATCH.format(arguments)), values)

    def stage(self, batch: Statement) -> None:
        """Start storing the batch, once the one before is confirmed."""
        self._staged = batch
        with suppress(DatabaseUnavailable):
            self._connection.send(batch, Deadline(TIMEOUT))
            self._under_way = True

    def confirm(self) -> tuple[int, int]:
        """Wait for the batch's commit. Returns how many messages were no duplicates, and how many batches are lost.

        After ``DatabaseUnavailable``, call this again: the batch may be sent any number of times, and is stored once.
        """
        while True:
            under_way, self._under_way = self._under_way, False
            deadline = Deadline(TIMEOUT)
            if not under_way:
                self._connection.send(self._staged, deadline)
            try:
                [(stored, last_batch)] = self._connection.receive(deadline)
            except SqlError as error:
                self._database.raise_if_too_old(error.code)
                raise
            if last_batch is not None:
                break
            if not self._regain(self._connection):
                raise LeadershipLost
        lost = max(0, self._confirmed - last_batch)
        if stored is None:
            raise BatchesLost(lost)
        self._confirmed += 1
        self._staged = Statement("")
        return stored, lost

    def end(self) -> None:
        """Give up the lead, if the database can be reached."""
        self._heartbeat.stop()
        self._connection.close()  # a statement may be under way
        with suppress(DatabaseError):
            self._query(_RESIGN, self._connection)
        self._connection.close()
