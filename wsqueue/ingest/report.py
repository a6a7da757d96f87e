"""What one run of an ingest tells the outside: its counts, events and log."""

from __future__ import annotations

import logging
from collections import Counter

from wsqueue.core.outage import Outage
from wsqueue.events import Events
from wsqueue.ingest.settings import IngestSettings
from wsqueue.websocket.report import gap_times

log = logging.getLogger(__name__)


class IngestReporter:
    def __init__(self, settings: IngestSettings, counts: Counter[str], events: Events):
        self.outage = Outage(self._disconnected, self._reconnected)
        self.last_item_at = 0.0  # by time.time(), when the latest item that was no duplicate arrived
        self._settings = settings
        self._name = settings.name
        self._counts = counts
        self._events = events

    def standby(self) -> None:
        how = "and reads the feed too" if self._settings.connected_standby else "unconnected"
        log.warning("the ingest %r stands by, %s: another of that name writes", self._name, how)
        self._emit("standby")

    def staying_away(self, seconds: float) -> None:
        reason = "its feed seems to close one connection when a second opens"
        log.warning("the ingest %r stands by unconnected for %.0f s: %s", self._name, seconds, reason)
        self._emit("standby_unconnected", seconds=seconds)

    def gap(self, since: float, until: float) -> None:
        self._counts["gaps"] += 1
        times = gap_times(since, until)
        log.warning("the ingest %r has a gap: events from %s to %s may be missing", self._name, *times.values())
        self._emit("gap", **times)

    def leader(self) -> None:
        log.info("the ingest %r leads", self._name)
        self._emit("leader")

    def deposed(self, dropped: int) -> None:
        log.warning("the ingest %r was deposed, and drops %d items that it had read", self._name, dropped)
        self._emit("deposed", dropped=dropped)

    def stored(self, count: int, duplicates: int, dead: int) -> None:
        self._counts.update(stored=count, duplicates=duplicates, dead=dead, batches=1)
        self._emit("stored", count=count, dead=dead)

    def held_up(self, error: BaseException) -> None:
        kind = type(error).__name__
        log.warning("the ingest %r holds its items, and will call its callback again: it raised %s", self._name, kind)

    def left_unstored(self) -> None:
        if count := self._settings.source.stats()["buffered"]:
            log.error(
                "the ingest %r ends with %d items unstored, which only its next start() stores", self._name, count
            )

    def batches_lost(self, batches: int) -> None:
        outcome = "it resumes from the checkpoint" if self._settings.resumes else "their messages are gone"
        log.warning("the database has lost %d committed batches of the ingest %r: %s", batches, self._name, outcome)
        self._emit("rolled_back", batches=batches)

    def _disconnected(self, error: Exception) -> None:
        log.warning("the ingest %r holds its items until the database is back: %s", self._name, error)
        self._emit("disconnected", reason=str(error))

    def _reconnected(self) -> None:
        log.info("the ingest %r has the database again", self._name)
        self._emit("reconnected")

    def _emit(self, event: str, **data: object) -> None:
        self._events.emit(f"ingest.{event}", name=self._name, queue=self._settings.queue, **data)
