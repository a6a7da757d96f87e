"""Being the one writer of a feed: taking the lead, keeping it, and storing batches that are fenced on it."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError, DatabaseUnavailable
from wsqueue.ingest.checkpoint import CheckpointUpdate
from wsqueue.ingest.id_log import IdLogEntry
from wsqueue.ingest.settings import IngestSettings
from wsqueue.ingest.status import StatusReports
from wsqueue.messaging.row import RecordList
from wsqueue.postgres import heartbeat
from wsqueue.postgres.connections import TIMEOUT, InternalConnection, Statement

#: For how many seconds a frozen leader keeps the lead.
LEASE = 8.0

_LEAD = """
SELECT * FROM wsqueue.lead(%(feed)s, %(me)s, %(name)s, %(queue)s, %(lease)s, %(presence)s, %(suspects)s, %(term)s)
"""
_RENEW = "SET LOCAL synchronous_commit = off; SELECT * FROM wsqueue.renew_lead(%(feed)s, %(me)s, %(presence)s)"
_OFFER = "SELECT wsqueue.offer_lead(%(feed)s, %(me)s, %(offer)s, %(cut_ago)s)"
_COVERAGE = "SELECT wsqueue.record_coverage(%(feed)s, %(me)s, %(gap_since)s, %(stored_ago)s)"
_RESIGN = "SELECT wsqueue.resign(%(feed)s, %(me)s)"
_BATCH = """
SELECT * FROM wsqueue.ingest_batch(
    %(feed)s, %(me)s, %(number)s, %(resumes)s, %(replays)s, %(only_repeats)s,
    %(moves)s, %(new_checkpoint)s, %(shared)s, %(tail)s::text[], %(to_stream)s, %(caught_up)s,
    %(item_ids)s, %(id_count)s, %(ids_kept)s, %(after_gap)s, %(own_ids)s, {}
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
    """One candidacy for the lead, until it is lost or given up. The heartbeat asks for it, and then renews it.

    ``on_change`` is called, from any thread, when it has got the lead, or when :meth:`check` has something to raise.
    """

    def __init__(self, settings: IngestSettings, on_change: Callable[[], object], status: StatusReports):
        #: Set by the heartbeat while redriven dead letters wait for this ingest.
        self.redriven = False
        self._settings = settings
        self._database = settings.broker.database
        self._on_change = on_change
        self._status = status
        self._identity = {"feed": settings.name, "me": secrets.randbits(63)}
        # Guards _term, and is held while asking for the lead, so that nobody is still asking once we lead.
        self._asking = threading.Lock()
        self._term: int | None = None  # once we lead
        self._ending: LeadershipLost | BatchesLost | None = None
        self._prepared = self._confirmed = 0  # the numbers of the latest batches
        self._under_way: InternalConnection | None = None  # the connection on which the staged batch awaits its answer
        self._staged = Statement("")
        self._renewal = heartbeat.Renewal(f"ingest-{settings.name}", self._database, LEASE, self._request, self._renew)
        self._renewal.start()

    def try_lead(self) -> bool:
        """Take the lead if it is to be had."""
        detector = self._renewal.detector
        with self._asking:
            for _ in range(2):  # the first answer may show the leader silent for long enough
                if self._term is not None:
                    break
                try:
                    self._term, beats = self._ask(suspects=detector.suspects())
                except DatabaseError:
                    self._renewal.interrupt()
                    raise
                self._renewal.observe(beats)
                if detector.suspects() is None:
                    break
            return self._term is not None

    def _ask(self, suspects: str | None = None) -> Any:
        details = {"name": heartbeat.holder_name(), "queue": self._settings.queue, "lease": LEASE, "term": self._term}
        return self._query(_LEAD, suspects=suspects, **details)

    def _regain(self) -> bool:
        """Take the lead again if a failover has undone our election and nobody has led since. What was read is kept."""
        return not self._settings.resumes and self._ask()[0] is not None

    def _request(self) -> heartbeat.RenewalRequest:
        leads = self._term is not None
        arguments = {**self._identity, "leads": leads, "status": self._status.next(leads)}
        # The count is read first: a batch may be confirmed while the renewal's answer is on its way.
        accept = partial(self._renewed, self._confirmed) if leads else self._watched
        return heartbeat.RenewalRequest("renew_leads", arguments, lambda answer: accept(**answer))

    def _watched(self, beats: dict[str, str]) -> None:
        self._renewal.observe(beats)
        if self._renewal.detector.longest_silence > heartbeat.certain_for(LEASE):  # it may be dead by now
            self._renewal.start_alone()

    def _renewed(self, confirmed: int, last_batch: int, redriven: bool) -> None:
        self.redriven = redriven
        if self._settings.resumes and last_batch < confirmed:
            self._ending = BatchesLost(confirmed - last_batch)
            self._on_change()

    def _renew(self) -> None:
        if self._term is None:
            if self.try_lead():
                self._on_change()
            return
        confirmed = self._confirmed
        last_batch, redriven = self._query(_RENEW)
        if last_batch is not None:
            self._renewed(confirmed, last_batch, redriven)
        elif not self._regain():
            self._ending = LeadershipLost()
            self._on_change()

    def check(self) -> None:
        """Raise what the heartbeat has found, if the leader cannot go on."""
        if self._ending is not None:
            raise self._ending

    def offer(self, offer: str | None, cut_ago: float = 0) -> None:
        """Offer the lead to a connected standby, or with None withdraw that. Raises LeadershipLost if one has it."""
        self._as_leader(_OFFER, offer=offer, cut_ago=cut_ago)

    def record_coverage(self, gap_since: float | None, stored_ago: float | None) -> None:
        """Tell a successor of an unreported gap, and up to when everything is stored. Raises LeadershipLost."""
        self._as_leader(_COVERAGE, gap_since=gap_since, stored_ago=stored_ago)

    def _as_leader(self, sql: str, **values: object) -> None:
        while not self._query(sql, **values)[0]:
            if not self._regain():
                raise LeadershipLost

    def _query(self, sql: str, **values: object) -> Any:
        values.update(self._identity, presence=self._database.listener.presence)
        return self._database.query(sql, values, via=self._database.services, timeout=heartbeat.BEAT_TIMEOUT)[0]

    def prepare(
        self, records: RecordList, update: CheckpointUpdate, entry: IdLogEntry, caught_up: float, *, only_repeats: bool
    ) -> Statement:
        """The next batch, ready for :meth:`stage`. The one before may still be under way."""
        settings = self._settings
        self._prepared += 1
        to_stream = settings.stream is not None
        arguments, values = settings.broker.publisher.arguments(
            settings.queue, records, brief=True, to_stream=to_stream
        )
        values.update(update._asdict(), tail=list(update.tail), number=self._prepared, only_repeats=only_repeats)
        values.update(self._identity, resumes=settings.resumes, replays=settings.replays, to_stream=to_stream)
        values.update(entry._asdict(), caught_up=caught_up)
        sql = self._database.sql(_BATCH.format(arguments))
        # The next batch is likely to get the same connection.
        return Statement(sql, values) if self._under_way is None else self._under_way.bind(sql, values)

    def stage(self, batch: Statement) -> None:
        """Start storing the batch, once the one before is confirmed."""
        self._staged = batch
        with suppress(DatabaseUnavailable):
            self._under_way = self._send(Deadline(TIMEOUT))

    def _send(self, deadline: Deadline) -> InternalConnection:
        connection = self._database.services.acquire(deadline)
        try:
            connection.send(self._staged, deadline)
        except BaseException:
            self._database.services.release(connection)
            raise
        return connection

    def confirm(self) -> tuple[int, int]:
        """Wait for the batch's commit. Returns how many messages were no duplicates, and how many batches are lost.

        After ``DatabaseUnavailable``, call this again: the batch may be sent any number of times, and is stored once.
        """
        while True:
            deadline = Deadline(TIMEOUT)
            connection, self._under_way = self._under_way or self._send(deadline), None
            try:
                [(stored, last_batch)] = connection.receive(deadline)
            finally:
                self._database.services.release(connection)
            if last_batch is not None:
                break
            if not self._regain():
                raise LeadershipLost
        lost = max(0, self._confirmed - last_batch)
        if stored is None:
            raise BatchesLost(lost)
        self._confirmed += 1
        self._staged = Statement("")
        return stored, lost

    def end(self) -> None:
        """Give up the lead, if the database can be reached."""
        self._renewal.stop()
        connection, self._under_way = self._under_way, None
        if connection is not None:
            connection.close()
            self._database.services.release(connection)
        with suppress(DatabaseError):
            self._query(_RESIGN)
