"""Being the one writer of a feed: taking the lead, keeping it, and storing batches that are fenced on it."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError, DatabaseUnavailable
from wsqueue.messaging.publisher import Publisher
from wsqueue.messaging.row import Record
from wsqueue.postgres import heartbeat
from wsqueue.postgres.connections import TIMEOUT, InternalConnection, SqlError, Statement
from wsqueue.postgres.database import Database

#: For how many seconds a frozen leader keeps the lead.
LEASE = 8.0

_LEAD = "SELECT wsqueue.lead(%(feed)s, %(me)s, %(name)s, %(queue)s, %(lease)s, %(presence)s, %(may_depose)s)"
_RENEW = """
SET LOCAL synchronous_commit = off; SELECT wsqueue.forget_expired();
UPDATE wsqueue.ingest SET beat = clock_timestamp(), presence = %(presence)s WHERE name = %(feed)s AND leader = %(me)s
RETURNING 1
"""
_RESIGN = """
UPDATE wsqueue.ingest SET leader = NULL, leader_name = NULL WHERE name = %(feed)s AND leader = %(me)s;
SELECT wsqueue.notify('ingest:' || %(feed)s)
"""


class LeadershipLost(Exception):
    """Another writer has the lead."""


class Election:
    """One candidacy for the lead, until it is lost or given up. The heartbeat thread asks for it, and then renews it.

    ``on_change`` is called from that thread when ``leading`` or ``deposed`` has been set.
    """

    def __init__(
        self, database: Database, publisher: Publisher, feed: str, queue: str, on_change: Callable[[], object]
    ):
        self.leading = False
        self.deposed = False
        self._database = database
        self._publisher = publisher
        self._queue = queue
        self._on_change = on_change
        self._identity = {"feed": feed, "me": secrets.randbits(63)}
        self._connection = database.connection()
        self._batches = 0
        self._under_way = False
        self._staged = Statement("")
        self._asking = (
            threading.Lock()
        )  # guards `leading`, so that no request for the lead is under way once we have it
        self._heartbeat = heartbeat.Heartbeat(f"ingest-{feed}", database.connection(), LEASE, self._renew)
        self._heartbeat.start()

    def try_lead(self, connection: InternalConnection | None = None) -> bool:
        """Take the lead if it is to be had."""
        with self._asking:
            if not self.leading:
                details = {"name": heartbeat.holder_name(), "queue": self._queue, "lease": LEASE}
                [(self.leading,)] = self._query(
                    _LEAD, connection or self._connection, may_depose=self._heartbeat.steady, **details
                )
            return self.leading

    def _renew(self, connection: InternalConnection) -> None:
        if not self.leading:
            if self.try_lead(connection):
                self._on_change()
        elif not self._query(_RENEW, connection):
            self.deposed = True
            self._on_change()

    def _query(self, sql: str, connection: InternalConnection, **values: object) -> list[Any]:
        values.update(self._identity, presence=self._database.listener.presence)
        return self._database.query(sql, values, via=connection, timeout=heartbeat.BEAT_TIMEOUT)

    def prepare(self, records: list[Record], checkpoint: str | None) -> Statement:
        """The next batch, ready for :meth:`stage`. The one before may still be under way."""
        self._batches += 1
        arguments, values = self._publisher.arguments(self._queue, records, brief=True)
        sql = f"SELECT wsqueue.ingest_batch(%(feed)s, %(me)s, {self._batches}, %(checkpoint)s, {arguments})"
        return self._connection.bind(self._database.sql(sql), {**values, **self._identity, "checkpoint": checkpoint})

    def stage(self, batch: Statement) -> None:
        """Start storing the batch, once the one before is confirmed."""
        self._staged = batch
        with suppress(DatabaseUnavailable):
            self._connection.send(batch, Deadline(TIMEOUT))
            self._under_way = True

    def confirm(self) -> int:
        """Wait for the batch's commit, and return how many messages were no duplicates.

        After an error, call this again: the batch may be sent any number of times, and is stored once.
        """
        under_way, self._under_way = self._under_way, False
        deadline = Deadline(TIMEOUT)
        if not under_way:
            self._connection.send(self._staged, deadline)
        try:
            [(stored,)] = self._connection.receive(deadline)
        except SqlError as error:
            self._database.raise_if_too_old(error.code)
            raise
        if stored is None:
            raise LeadershipLost
        self._staged = Statement("")
        return int(stored)

    def end(self) -> None:
        """Give up the lead, if the database can be reached."""
        self._heartbeat.stop()
        self._connection.close()  # a statement may be under way
        with suppress(DatabaseError):
            self._query(_RESIGN, self._connection)
        self._connection.close()
