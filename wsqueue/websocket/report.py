"""What a source tells the outside: its counts, events and log."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from datetime import datetime, timezone

from wsqueue.events import Events

log = logging.getLogger(__name__)


@dataclass
class SourceCounters:
    upgrades: int = 0
    connections: int = 0  # the upgrades that got through on_connect
    failures: int = 0
    disconnects: int = 0
    timeouts: int = 0
    rotations: int = 0
    failed_rotations: int = 0
    gaps: int = 0
    messages: int = 0
    bad_messages: int = 0
    last_message: float | None = None  # by time.monotonic()


def gap_times(since: float, until: float) -> dict[str, datetime]:
    """The data of a gap's event. Connections that overlapped too briefly give the two times in the other order."""
    first, last = (datetime.fromtimestamp(moment, timezone.utc) for moment in sorted((since, until)))
    return {"since": first, "until": last}


class SourceReporter:
    def __init__(self, name: str, counters: SourceCounters, events: Events):
        self.counters = counters
        self._name = name
        self._events = events

    def connected(self, url: str) -> None:
        log.info("%s is connected to %s", self._name, url)
        self._emit("success", url=url)
        self._emit("status", value=1)

    def disconnected(self, reason: str, code: int) -> None:
        self.counters.disconnects += 1
        self._emit("disconnected", reason=reason, code=code)
        self._emit("status", value=0)

    def failed(self, reason: str, code: int | None, status: int | None) -> None:
        self.counters.failures += 1
        self._emit("failure", reason=reason, code=code, status=status)

    def timed_out(self, reason: str, setting: str) -> None:
        self.counters.timeouts += 1
        self._emit("timeout", reason=reason, setting=setting)

    def rotated(self, url: str) -> None:
        self.counters.rotations += 1
        log.info("%s has changed to a new connection to %s", self._name, url)
        self._emit("rotated", url=url)

    def rotation_failed(self, reason: str, cause: BaseException | None) -> None:
        self.counters.failed_rotations += 1
        log.warning("%s keeps its connection, because the new one failed: %s", self._name, reason, exc_info=cause)
        self._emit("rotation_failed", reason=reason)

    def gap(self, since: float, until: float) -> None:
        self.counters.gaps += 1
        times = gap_times(since, until)
        log.warning("%s has a gap: events from %s to %s may be missing", self._name, *times.values())
        self._emit("gap", **times)

    def bad_message(self, error: Exception, reason: str) -> None:
        self.counters.bad_messages += 1
        log.error("%s got a bad message: %s", self._name, reason, exc_info=error if error.__traceback__ else None)
        self._events.emit(f"{self._name}.message.failed", error=type(error).__name__)

    def _emit(self, event: str, **data: object) -> None:
        self._events.emit(f"{self._name}.connection.{event}", **data)
