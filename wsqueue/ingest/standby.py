"""A connected standby: it reads the feed into a backlog, and watches for an offer of the lead (sql/standby.sql)."""

from __future__ import annotations

import queue
import sys
import threading
import time
from contextlib import suppress

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseUnavailable, SourceClosed
from wsqueue.ingest.backlog import Backlog
from wsqueue.ingest.report import IngestReporter
from wsqueue.ingest.settings import IngestSettings
from wsqueue.postgres import heartbeat
from wsqueue.websocket.reader import BufferReader

#: The timeout for stopping a source that is no longer read.
SOURCE_STOP = 5.0
_POLL_INTERVAL = 0.25
_READ_WAIT = 0.02  # how soon a wake-up is noticed on a quiet feed
# A standby that has only just connected waits this long before it asks for the lead, so that one with more items wins.
_HEAD_START = 0.25
_POLL = "SET LOCAL synchronous_commit = off; SELECT * FROM wsqueue.stand_by(%s, %s, %s, %s)"


class ConnectedStandby:
    """The ingest's thread makes all calls."""

    def __init__(self, settings: IngestSettings, report: IngestReporter, wakeup: threading.Event):
        self._settings = settings
        self.backlog = self._empty_backlog()
        self._report = report
        self._wakeup = wakeup
        self._reader: BufferReader | None = None  # while it runs the source
        self._staying_away = False
        self._warm_up = Deadline(0)  # passes once it has read for as long as the source's overlap

    def wait(self) -> None:
        """Read the feed until there is reason to ask for the lead, or to stop."""
        while not self._wakeup.is_set():
            with suppress(DatabaseUnavailable):
                if self._poll():
                    return
            next_poll = Deadline(_POLL_INTERVAL)
            while not next_poll.passed and not self._wakeup.is_set():
                if not self._read():
                    self._wakeup.wait(next_poll.left())
        if not self._warm_up.passed:
            time.sleep(_HEAD_START)

    def _read(self) -> bool:
        """Move what the source has read to the backlog. Returns False if the source is not running."""
        if self._reader is None:
            return False
        try:
            self.backlog.add(self._reader.get(sys.maxsize, sys.maxsize, _READ_WAIT))
            self._reader.done()
        except queue.Empty:
            pass
        except SourceClosed:
            return False
        return True

    def _poll(self) -> bool:
        """Look for an offer, and connect or disconnect as the database says. Returns whether it accepted the lead."""
        coverage, now = self._reader and self._reader.coverage, time.time()
        ages: list[float | None] = [None, None, None]
        if coverage:
            since = None if coverage.ended else self.backlog.complete_since(coverage)
            ages = [now - coverage.opened, now - coverage.established, None if since is None else now - since]
        database = self._settings.broker.database
        values = [self._settings.name, *ages]
        [(accepted, may_connect, alone_for)] = database.query(
            _POLL, values, via=database.services, timeout=heartbeat.BEAT_TIMEOUT
        )
        if accepted:
            return True
        if alone_for and not self._staying_away:
            self.close()
            self._report.staying_away(alone_for)
        self._staying_away = bool(alone_for)
        if may_connect and not alone_for and self._reader is None:
            self._reader = self._settings.source.attach_reader(settle_before_connect=False, for_ingest=True)
            self._reader.standing_by = True
            self._settings.source.start()
            self._warm_up = Deadline(self._settings.source.overlap)
        return False

    def promote(self) -> BufferReader | None:
        """Give up the running source, if there is one, to the leader."""
        self._read()
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.standing_by = False
        return reader

    def close(self) -> None:
        """Stop the source, and drop what was read."""
        reader, self._reader = self._reader, None
        self.backlog = self._empty_backlog()
        if reader is not None:
            stop_source(self._settings, reader)
            reader.discard()

    def _empty_backlog(self) -> Backlog:
        return Backlog(self._settings.source.hold_limits, self._settings.source.overlap)


def stop_source(settings: IngestSettings, reader: BufferReader) -> None:
    reader.stop_source(Deadline(SOURCE_STOP))  # first, or the detached source would connect again
    reader.close()
    settings.source.stop(SOURCE_STOP)
