"""Which of a source's connections delivers. Every change of that is in this file.

Each connection has its own thread. There is always one CURRENT attempt, whose thread is the one that connects again::

    CANDIDATE --the overlap is over, or the current one ends--> CURRENT --a candidate takes over--> RETIRED
        '---------------------------------------it fails---------------------------------------------^

Only the current attempt's thread starts or promotes a candidate, so an attempt that is current stays so until its own
thread changes that. ``overlap`` has the theory of the change itself.
"""

from __future__ import annotations

import enum
import math
import threading
import time
from collections.abc import Callable

from wsqueue.backoff import Backoff
from wsqueue.core.selector import Waker
from wsqueue.core.service import Run
from wsqueue.websocket.buffer import ItemBuffer
from wsqueue.websocket.chunk import Chunk, Coverage
from wsqueue.websocket.connection import Connection
from wsqueue.websocket.driver import ProtocolDriver
from wsqueue.websocket.identity import DUPLICATE, RecentIds
from wsqueue.websocket.overlap import Overlap
from wsqueue.websocket.report import SourceReporter
from wsqueue.websocket.settings import SourceSettings

#: The seconds between a connection's checks on a rotation that is under way.
TICK = 0.05
_RETRY = Backoff(2, maximum=300)
_ID_AGE = 3600.0  # for how long a source remembers an id


class Role(enum.Enum):
    CURRENT = enum.auto()
    CANDIDATE = enum.auto()
    RETIRED = enum.auto()


class ConnectAttempt:
    """One attempt to connect, and the connection that it becomes."""

    def __init__(self, role: Role, waker: Waker):
        self.role = role
        self.waker = waker
        self.thread: threading.Thread | None = None
        self.ws: Connection | None = None  # from the upgrade until the close
        self.driver: ProtocolDriver | None = None  # from the upgrade until after the close
        self.coverage: Coverage | None = None  # once on_connect has finished
        self.url = ""  # without its secrets
        self.announced = False  # whether the source has reported being connected through it
        self.rotate_at = math.inf  # by time.monotonic()
        self.rotation_requested = False
        self.failed_rotations = 0

    @property
    def established(self) -> Connection | None:
        return self.ws if self.coverage is not None else None


class Rotator:
    """Without ``item_id`` there is never a candidate, and items do not pass through here."""

    def __init__(
        self,
        run: Run,
        settings: SourceSettings,
        buffer: ItemBuffer,
        report: SourceReporter,
        start: Callable[[ConnectAttempt], object],
    ):
        self.current = ConnectAttempt(Role.CURRENT, Waker())
        self.candidate: ConnectAttempt | None = None
        self.on_frame_lock = threading.Lock()  # keeps the connections' calls of on_frame apart
        self._run = run
        self._settings = settings
        self._buffer = buffer
        self._report = report
        self._start = start
        # Guards the roles and all below, and orders the connections' additions to the buffer. No callback runs in it.
        self._lock = threading.Lock()
        self._overlap: Overlap | None = None  # while there is a candidate
        # An Ingest drops duplicates itself, and it needs to see them: to acknowledge them, and for its checkpoint.
        self._for_ingest = buffer.reader is not None and buffer.reader.for_ingest
        self._recent = RecentIds(settings.hold_limits.ids, _ID_AGE, indexed=not self._for_ingest)
        self._caught_up_at: float | None = None  # of the latest chunk
        # Their count when the latest rotation began, or None if the old connection had not sent them all.
        self._subscription_changes: int | None = 0
        self._gap_since: float | None = None  # the start of a gap that is reported once its end is known

    # The life of an attempt. Its own thread calls these.

    def renew(self) -> ConnectAttempt:
        """Replace the current attempt, which has ended."""
        self.current = ConnectAttempt(Role.CURRENT, self.current.waker)
        return self.current

    def establish(self, attempt: ConnectAttempt, coverage: Coverage) -> None:
        if self._settings.rotate_after is not None:
            attempt.rotate_at = time.monotonic() + self._settings.rotate_after - (time.time() - coverage.opened)
        with self._lock:
            attempt.coverage = coverage
            if attempt.role is Role.CURRENT:
                self._buffer.coverage = coverage

    def subscribed(self, attempt: ConnectAttempt) -> None:
        """The attempt has sent all of its subscriptions for the first time."""
        with self._lock:
            if attempt.coverage is not None and attempt.coverage.began is None:
                attempt.coverage.began = time.time()
            if attempt is self.candidate and self._overlap is not None:
                self._overlap.subscribed(time.monotonic())

    def withdraw(self, attempt: ConnectAttempt, delay: float = 0) -> bool:
        """Give up a candidate, and try no other for ``delay``. Returns False if the attempt is no candidate."""
        with self._lock:
            if attempt.role is not Role.CANDIDATE:
                return False
            attempt.role, current = Role.RETIRED, self.current
            current.failed_rotations += 1
            current.rotation_requested = False
            current.rotate_at = max(current.rotate_at, time.monotonic() + max(delay, _RETRY(current.failed_rotations)))
            if (driver := current.driver) is not None:
                driver.writer.resume_subscribing()
            self._end_rotation()
        return True

    def finish(self, attempt: ConnectAttempt, *, may_promote: bool) -> None:
        """The current attempt has ended. A candidate takes over as it is, even one that is still connecting."""
        heard_at = self.note_heard(attempt)
        with self._lock:
            if may_promote and self._overlap is not None:
                self._promote(seamless=self._overlap.seamless_if_cut(heard_at))
            else:
                self._end_coverage(attempt)

    def note_heard(self, attempt: ConnectAttempt) -> float:
        """Tell the coverage up to when the attempt has delivered everything, and return that time."""
        heard_at = -math.inf if attempt.driver is None else attempt.driver.progress.heard_at
        if attempt.role is Role.CURRENT and attempt.coverage is not None:
            attempt.coverage.heard_at = heard_at
        return heard_at

    # While an attempt is up, and only with item_id.

    def add(self, attempt: ConnectAttempt, chunk: Chunk) -> None:
        with self._lock:
            if attempt.role is Role.CURRENT:
                if self._overlap is not None:
                    self._overlap.delivered(chunk.ids or ())
                self._deliver(chunk, attempt)
            elif attempt.role is Role.CANDIDATE and self._overlap is not None:
                self._overlap.hold(chunk)

    def room(self) -> tuple[int, int] | None:
        """The items and bytes that the candidate may add."""
        with self._lock:
            return None if self._overlap is None else self._overlap.room()

    def tick(self, attempt: ConnectAttempt) -> float:
        """Do what is due for this attempt. Returns the seconds until the next call."""
        if attempt.role is not Role.CURRENT:
            return TICK
        self.announce(attempt)
        self.note_heard(attempt)
        coverage, now = attempt.coverage, time.monotonic()
        if coverage is None or coverage.began is None or self._run.stopping.is_set():
            return TICK
        if self._gap_since is not None:
            since, self._gap_since = self._gap_since, None
            self._report.gap(since, coverage.began)
        if self.candidate is not None:
            return 0 if self._change_if_ready(attempt, now) else TICK
        if attempt.rotation_requested or now >= attempt.rotate_at:
            self._begin_rotation(attempt)
            return TICK
        return attempt.rotate_at - now

    def announce(self, attempt: ConnectAttempt) -> None:
        if attempt.role is Role.CURRENT and attempt.coverage is not None and not attempt.announced:
            attempt.announced = True
            self._report.connected(attempt.url)

    def _begin_rotation(self, attempt: ConnectAttempt) -> None:
        """From now on only the candidate subscribes. If it were the first of the two to do so, it alone would get
        the earliest events, and those would follow the later ones of the old connection.
        """
        assert attempt.driver is not None
        candidate, changes = ConnectAttempt(Role.CANDIDATE, Waker()), self._settings.subscriptions.changes
        self._subscription_changes = None if attempt.driver.writer.pause_subscribing() else changes
        with self._lock:
            self._recent.set_indexed(True)
            self._overlap = Overlap(self._recent, self._settings.overlap, self._settings.hold_limits)
            self.candidate = candidate
        self._start(candidate)

    def _change_if_ready(self, attempt: ConnectAttempt, now: float) -> bool:
        with self._lock:
            candidate, driver = self.candidate, attempt.driver
            if candidate is None or self._overlap is None or driver is None:
                return False
            if self._overlap.has_failed(now) and (new_driver := candidate.driver) is not None:
                new_driver.request_reconnect("it got no events, while the old one did")
                return False
            if self._overlap.ping_due(now, driver.progress.heard_at):
                driver.ping()
            resubscribed = self._settings.subscriptions.changes != self._subscription_changes
            seamless = self._overlap.verdict(now, driver.idle_time, driver.progress.heard_at, resubscribed=resubscribed)
            if seamless is None:
                return False
            candidate.announced = True
            self._promote(seamless=seamless)
        driver.request_reconnect()
        self._report.rotated(candidate.url)
        return True

    # Called with the lock held.

    def _promote(self, *, seamless: bool) -> None:
        old, new, overlap = self.current, self.candidate, self._overlap
        assert new is not None and overlap is not None
        if seamless and old.coverage is not None:
            new.coverage = old.coverage
        else:
            self._end_coverage(old)
        if new.coverage is not None:
            self._buffer.coverage = new.coverage
        for chunk in overlap.release():
            self._deliver(chunk, new)
        old.role, new.role, self.current = Role.RETIRED, Role.CURRENT, new
        self._end_rotation()
        new.waker.wake()

    def _end_rotation(self) -> None:
        self.candidate = self._overlap = None
        self._recent.set_indexed(not self._for_ingest)

    def _end_coverage(self, attempt: ConnectAttempt) -> None:
        if (coverage := attempt.coverage) is not None:
            coverage.ended = time.time()
            if self._gap_since is None and not self._for_ingest:
                self._gap_since = self._caught_up_at or coverage.established

    def _deliver(self, chunk: Chunk, attempt: ConnectAttempt) -> None:
        ids = chunk.ids or []
        if self._for_ingest:
            self._recent.add(ids, time.monotonic())
        elif (marked := self._recent.mark_duplicates(ids, time.monotonic())) is not ids:
            chunk = chunk.select([id != DUPLICATE for id in marked])
        if chunk.items:
            self._caught_up_at = chunk.caught_up_at
            self._buffer.add(self._run, chunk._replace(coverage=attempt.coverage))
