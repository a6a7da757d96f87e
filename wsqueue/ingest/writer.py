"""An ingest's thread: it stands by, leads, and if it loses the lead stands by again."""

from __future__ import annotations

import threading
from contextlib import suppress

from wsqueue.core.service import Run
from wsqueue.errors import DatabaseUnavailable
from wsqueue.ingest.election import BatchesLost, Election, LeadershipLost
from wsqueue.ingest.leader import Leader
from wsqueue.ingest.report import IngestReporter
from wsqueue.ingest.settings import IngestSettings
from wsqueue.ingest.standby import ConnectedStandby, stop_source
from wsqueue.ingest.status import Stats, StatusReports


class Writer(Run):
    def __init__(self, settings: IngestSettings, report: IngestReporter, stats: Stats):
        super().__init__(f"ingest-{settings.name}")
        self.report = report
        self.leader: Leader | None = None  # while it leads
        self.standby: ConnectedStandby | None = None  # while it stands by, with standby="connected"
        self._settings = settings
        self._stats = stats
        self._dropped_in_stop = 0
        self._wakeup = threading.Event()
        database = settings.broker.database
        database.prepare()  # so that a wrong DSN refuses the start
        self._unsubscribe = database.listener.subscribe(f"ingest:{settings.name}", self._wakeup.set)

    def wake(self) -> None:
        self._wakeup.set()
        if leader := self.leader:
            leader.reader.stop_source(self.deadline)

    def left(self) -> str:
        return f"{self._unstored()}. It goes on trying for as long as this process lives"

    def unfinished(self) -> str | None:
        if self._dropped_in_stop:
            return f"it lost the lead, and dropped {self._dropped_in_stop} items"
        leader = self.leader
        if leader is None:  # an earlier run may have left items in the source's buffer
            return self._unstored() if self._settings.source.stats()["buffered"] else None
        return self._unstored() if leader.pending or not leader.reader.drained else None

    def _unstored(self) -> str:
        leader = self.leader
        count = (leader.pending if leader else 0) + self._settings.source.stats()["buffered"]
        return f"{count} items are not stored yet" if count else "a callback is still at work"

    def work(self) -> None:
        leave_maintenance = self._settings.broker.maintenance.join()
        try:
            while not self.stopping.is_set():
                election = Election(self._settings, self._wakeup.set, StatusReports(self._settings.source, self._stats))
                try:
                    if self._stand_by(election) and self._lead(election):
                        return
                finally:
                    election.end()
                    if standby := self.standby:
                        standby.close()
                        self.standby = None
        finally:
            self._unsubscribe()
            leave_maintenance()

    def _stand_by(self, election: Election) -> bool:
        """Wait for the lead. Returns False if the stop came first."""
        announced = False
        if self._settings.connected_standby:
            self.standby = ConnectedStandby(self._settings, self.report, self._wakeup)
        while not self.stopping.is_set():
            with suppress(DatabaseUnavailable):
                if election.try_lead():
                    return True
                if not announced:
                    announced = True
                    self.report.standby()
            (self.standby or self._wakeup).wait()
            self._wakeup.clear()
        return False

    def _lead(self, election: Election) -> bool:
        """Run the source and store its items. Returns True at the source's end, and False if the lead has ended."""
        settings = self._settings
        running = self.standby.promote() if self.standby else None
        reader = running or settings.source.attach_reader(settle_before_connect=settings.resumes, for_ingest=True)
        leader = Leader(settings, election, reader, self.report, self._wakeup)
        try:
            settings.source.start()
            self.leader = leader
            self.report.leader()
            if self.stopping.is_set():
                self.wake()
            if running and self.standby:
                leader.take_over(self.standby.backlog)
            self.standby = None
            leader.run()
        except LeadershipLost:
            self.report.deposed(self._step_down(leader, discard=True))
            return False
        except BatchesLost as lost:
            self._step_down(leader, discard=True)
            self.report.batches_lost(lost.count)
            return False
        except BaseException:
            # The next start() must store these items first, unless the feed will send them again.
            self._step_down(leader, discard=settings.resumes)
            self.report.left_unstored()
            raise
        self._step_down(leader, discard=False)
        leader.finish()
        return True

    def _step_down(self, leader: Leader, *, discard: bool) -> int:
        """Stop the source, and leave the unstored items in its buffer or discard them. Returns the number discarded."""
        self.leader = None
        leader.put_back()
        stop_source(self._settings, leader.reader)
        dropped = leader.reader.discard() if discard else 0
        if self.stopping.is_set():
            self._dropped_in_stop = dropped
        return dropped
