"""A leader's view of a feed that cannot resume: whether each connection continues the one before.

Where one does not, the lead is first offered to a connected standby (sql/standby.sql). If none takes it, that is a gap.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.ingest.backlog import Backlog, LoggedIds
from wsqueue.ingest.election import Election
from wsqueue.ingest.report import IngestReporter
from wsqueue.ingest.settings import IngestSettings
from wsqueue.websocket.buffer import BufferReader
from wsqueue.websocket.chunk import Coverage

#: For how long a leader that has connected again leaves its offer open.
OFFER_TIME = 2.0
_FIRST_CONNECT_TIME = 1.0  # a leader that has had no connection for this long offers the lead
_DECLINED_FOR = 10.0  # for this long after nobody took an offer, a leader that is behind does not wait for the next

_PREDECESSOR = """
SELECT coalesce(last_arrival, date_part('epoch', last_item_at)), date_part('epoch', clock_timestamp() - covered_until),
       id_scope IS NOT NULL OR stored = 0
FROM wsqueue.ingest WHERE name = %s
"""


class Continuity:
    """Apart from :meth:`report_gap`, the leader calls it only when all earlier items have committed."""

    def __init__(self, settings: IngestSettings, election: Election, reader: BufferReader, report: IngestReporter):
        self.coverage: Coverage | None = None  # of the items that are being stored
        self.last_arrival: float | None = None  # of the last item that was stored, also by an earlier leader
        self._settings = settings
        self._election = election
        self._reader = reader
        self._report = report
        self._began = time.time()
        self._covered_until: float | None = None  # by the leader before
        self._was_logged: bool | None = None  # whether that one logged its ids, once the database has been asked
        self._gap: tuple[float, float] | None = None  # not reported yet: its start, and the earliest that it ends
        self._after_gap = False  # until ids have been logged since
        self._offered_at: float | None = None
        self._declined = Deadline(0)

    def take_over(self, backlog: Backlog, log: list[LoggedIds]) -> None:
        """Put the items that the leader before has not stored at the front of the source's buffer."""
        self._ask_about_predecessor()
        chunks, self.coverage = backlog.take_over(
            log if self._was_logged else None, self._covered_until or 0, self._reader.coverage, time.time()
        )
        if self.coverage is not None:
            self.coverage.followed = True
        self._reader.put_back(chunks)

    def follow(self, coverage: Coverage, first_arrival: float, retrying: Callable[[Callable[[], Any]], Any]) -> None:
        """Go on to another coverage. Raises LeadershipLost if a standby fills the hole."""
        retrying(self._ask_about_predecessor)
        before = self.coverage
        if self._settings.logs_ids and (before is not None or self._offered_at is not None):
            if self._settings.source.running:  # in a stop, what has been read is stored
                self._offer_again(retrying)
            retrying(lambda: self._election.offer(None))
            self._offered_at = None
        if not coverage.followed:  # if it was, these items are what a fatal error has left in the buffer
            self._after_gap = True
            since = self._gap[0] if self._gap else self.last_arrival or (before.established if before else None)
            if (since := since or self._covered_until) is not None and self._settings.reports_gaps:
                self._gap = since, first_arrival
        self.coverage, coverage.followed = coverage, True
        self.report_gap()  # now, because once a later item is stored, a successor could not find this gap

    def _offer_again(self, retrying: Callable[[Callable[[], Any]], Any]) -> None:
        cut_at = (self.coverage and self.coverage.ended) or self._offered_at or time.time()
        retrying(lambda: self._election.offer("reconnected", time.time() - cut_at))
        self._offered_at = self._offered_at or time.time()
        if self._settings.connected_standby:
            since = self._offered_at if self._declined.passed else cut_at
            deadline = Deadline(min(OFFER_TIME, since + OFFER_TIME - time.time()))
            while not deadline.passed:
                self._election.check()
                time.sleep(deadline.left(0.02))
            self._declined = Deadline(_DECLINED_FOR)

    def idle(self) -> None:
        """Notice a connection that has ended, or one that has no items yet. Raises DatabaseUnavailable."""
        current = self._reader.coverage
        cut_at = current.ended if current is not None else self._began + _FIRST_CONNECT_TIME
        if not self._reader.empty:  # asked last, because a coverage's items are added before it ends
            return
        if current is not None and current is not self.coverage:
            self.follow(current, 0, lambda attempt: attempt())
        elif cut_at is not None and cut_at <= time.time() and self._offered_at is None and self._settings.logs_ids:
            self._election.offer("cut", time.time() - cut_at)
            self._offered_at = time.time()

    def report_gap(self, *, ending: bool = False) -> None:
        """A gap lasts until the new connection has sent its last subscription."""
        if self._gap is not None and self.coverage is not None and (self.coverage.began or ending):
            (since, first_arrival), self._gap = self._gap, None
            self._report.gap(since, max(self.coverage.began or time.time(), first_arrival))

    def take_after_gap(self) -> bool:
        """Whether events may have been missed just before the ids that are logged now."""
        after_gap, self._after_gap = self._after_gap, self.coverage is not None and self.coverage.began is None
        return after_gap

    def _ask_about_predecessor(self) -> None:
        if self._was_logged is None:
            rows = self._settings.broker.database.query(_PREDECESSOR, [self._settings.name])
            self.last_arrival, ago, self._was_logged = rows[0] if rows else (None, None, True)
            self._covered_until = None if ago is None else time.time() - ago
