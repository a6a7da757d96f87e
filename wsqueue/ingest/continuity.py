"""A leader's view of a feed that cannot resume: whether each connection continues the one before.

Where one does not, the lead is first offered to a connected standby (sql/standby.sql). If none takes it, that is a gap.
A gap is reported once its end is known. Until then its start is in the database, for a successor to report.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseUnavailable
from wsqueue.ingest.backlog import Backlog, LoggedIds, Predecessor
from wsqueue.ingest.election import Election, LeadershipLost
from wsqueue.ingest.report import IngestReporter
from wsqueue.ingest.settings import IngestSettings
from wsqueue.websocket.chunk import Coverage
from wsqueue.websocket.reader import BufferReader

#: For how long a leader that has connected again leaves its offer open.
OFFER_TIME = 2.0
_FIRST_CONNECT_TIME = 1.0  # a leader that has had no connection for this long offers the lead
# For this long after nobody took an offer, OFFER_TIME counts from the cut, so that many cuts' waits do not add up.
_DECLINED_FOR = 10.0
_RECORD_INTERVAL = 1.0  # the least time between an idle leader's records of how far it has stored the feed

_PREDECESSOR = """
SELECT coalesce(caught_up_at, date_part('epoch', last_item_at)), gap_since, id_scope IS NOT NULL OR stored = 0,
       date_part('epoch', clock_timestamp() - covered_until), date_part('epoch', clock_timestamp() - stored_until)
FROM wsqueue.ingest WHERE name = %s
"""

#: Calls a function, and may do so again while the database is unavailable.
Retrying = Callable[[Callable[[], Any]], Any]


class _OpenGap(NamedTuple):
    since: float
    earliest_end: float


class Continuity:
    """Apart from :meth:`take_after_gap`, the leader calls its methods only when all earlier items have committed."""

    def __init__(self, settings: IngestSettings, election: Election, reader: BufferReader, report: IngestReporter):
        self.coverage: Coverage | None = None  # of the items that are being stored
        self.caught_up_at: float | None = None  # of the last chunk that was stored, also by an earlier leader
        self._settings = settings
        self._election = election
        self._reader = reader
        self._report = report
        self._began = time.time()
        self._predecessor: Predecessor | None = None  # with an empty log, if it kept one
        self._gap: _OpenGap | None = None  # not reported yet
        self._after_gap = False  # until ids have been logged since
        self._recorded_gap: float | None = None  # the database's gap_since
        self._recorded_heard_at = -math.inf
        self._next_record = Deadline(0)
        self._offered_at: float | None = None
        self._declined = Deadline(0)

    def take_over(self, backlog: Backlog, log: list[LoggedIds], retrying: Retrying) -> None:
        """Put the items that the leader before has not stored at the front of the source's buffer."""
        before: Predecessor = retrying(self._load_predecessor)
        if before.log is not None:
            before = before._replace(log=log)
        chunks, self.coverage, skipped = backlog.take_over(before, self._reader.coverage, time.time())
        if self.coverage is not None:
            self.coverage.followed = True
        if skipped is not None:
            self._open_gap(*skipped)
        self._reader.put_back(chunks)
        self.settle_gap(retrying)

    def follow(self, coverage: Coverage, first_arrival: float, retrying: Retrying) -> None:
        """Go on to another coverage. Raises LeadershipLost if a standby fills the hole."""
        predecessor: Predecessor = retrying(self._load_predecessor)
        before = self.coverage
        if self._settings.logs_ids and (before is not None or self._offered_at is not None):
            if self._settings.source.running:  # in a stop, what has been read is stored
                self._offer_again(retrying)
            retrying(lambda: self._election.offer(None))
            self._offered_at = None
        if not coverage.followed:  # if it was, these items are what a fatal error has left in the buffer
            self._after_gap = True
            if since := self.caught_up_at or (before.established if before else predecessor.read_until):
                self._open_gap(since, first_arrival)
        self.coverage, coverage.followed = coverage, True
        self.settle_gap(retrying)

    def idle(self) -> None:
        """Notice a connection that has ended, or one that has no items yet. Raises DatabaseUnavailable."""
        current = self._reader.coverage
        cut_at = current.ended if current is not None else self._began + _FIRST_CONNECT_TIME
        heard_at = self._heard_at()
        if not self._reader.empty:  # asked last, because a coverage's items are added before its times change
            return
        if current is not None and current is not self.coverage:
            self.follow(current, 0, lambda attempt: attempt())
        elif cut_at is not None and cut_at <= time.time() and self._offered_at is None and self._settings.logs_ids:
            self._record(heard_at)
            self._election.offer("cut", time.time() - cut_at)
            self._offered_at = time.time()
        elif self._next_record.passed:
            self._record(heard_at)

    def finish(self) -> None:
        """The source has closed its connection, and all its items are stored."""
        with suppress(DatabaseUnavailable, LeadershipLost):
            self._record(self._heard_at())

    @property
    def gap_has_ended(self) -> bool:
        """A gap lasts until the new connection has sent its last subscription."""
        return self._gap is not None and self.coverage is not None and self.coverage.began is not None

    def settle_gap(self, retrying: Retrying) -> None:
        """Report the gap if it has ended, or else record it: once a later item is stored, nobody else can find it."""
        if self._gap is not None and self.coverage is not None and (began := self.coverage.began) is not None:
            gap, self._gap = self._gap, None
            self._report.gap(gap.since, max(began, gap.earliest_end))
        retrying(self._record)

    def take_after_gap(self) -> bool:
        """Whether events may have been missed just before the ids that are logged now."""
        after_gap, self._after_gap = self._after_gap, self.coverage is not None and self.coverage.began is None
        return after_gap

    def _open_gap(self, since: float, earliest_end: float) -> None:
        if self._gap is not None:
            since, earliest_end = min(since, self._gap.since), max(earliest_end, self._gap.earliest_end)
        if self._settings.reports_gaps:
            self._gap = _OpenGap(since, earliest_end)

    def _offer_again(self, retrying: Retrying) -> None:
        """Offer the lead as one that has a connection again, and give a standby time to accept."""
        cut_at = (self.coverage and self.coverage.ended) or self._offered_at or time.time()
        retrying(lambda: self._record(self._heard_at()))
        retrying(lambda: self._election.offer("reconnected", time.time() - cut_at))
        self._offered_at = self._offered_at or time.time()
        if self._settings.connected_standby:
            since = self._offered_at if self._declined.passed else cut_at
            deadline = Deadline(min(OFFER_TIME, since + OFFER_TIME - time.time()))
            while not deadline.passed:
                self._election.check()
                time.sleep(deadline.left(0.02))
            self._declined = Deadline(_DECLINED_FOR)

    def _heard_at(self) -> float:
        return self.coverage.heard_at if self.coverage is not None and self._settings.logs_ids else -math.inf

    def _record(self, heard_at: float = -math.inf) -> None:
        """Record the open gap, and that all items until ``heard_at`` are stored, if either is news."""
        gap_since = None if self._gap is None else self._gap.since
        stored_ago = time.monotonic() - heard_at if heard_at > self._recorded_heard_at else None
        if stored_ago is not None or gap_since != self._recorded_gap:
            self._election.record_coverage(gap_since, stored_ago)
            self._recorded_gap, self._recorded_heard_at = gap_since, max(heard_at, self._recorded_heard_at)
            self._next_record = Deadline(_RECORD_INTERVAL)

    def _load_predecessor(self) -> Predecessor:
        if self._predecessor is None:
            rows = self._settings.broker.database.query(_PREDECESSOR, [self._settings.name])
            self.caught_up_at, self._recorded_gap, logged, *ages = rows[0] if rows else (None, None, True, None, None)
            read_until, stored_until = (0 if age is None else time.time() - age for age in ages)
            self._predecessor = Predecessor([] if logged else None, read_until, stored_until)
            if self._recorded_gap is not None:
                self._open_gap(self._recorded_gap, time.time())
        return self._predecessor
