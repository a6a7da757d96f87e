"""A clock for ``RateLimiter(..., clock=)`` that moves only when the test says so."""

from __future__ import annotations

import threading
from datetime import datetime, timezone

from wsqueue.core import checks
from wsqueue.core.checks import Duration
from wsqueue.limiter.clock import NEVER, SECOND, Clock, ClockCondition, nanoseconds

_NOTIFIED = -1  # in place of a sleeper's time, so that it counts as due


class _Timeline:
    """The state that a fake clock shares with its conditions."""

    def __init__(self) -> None:
        self.changed = threading.Condition()  # guards everything below
        self.time = 0
        self.sleepers: dict[_FakeCondition, int] = {}  # and until when each sleeps
        self.busy_locks: set[threading.RLock] = set()  # those that a woken thread may still hold while it decides

    def wait_until_awake(self, sleeper: _FakeCondition) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.sleepers.get(sleeper, NEVER) > self.time)


class FakeClock(Clock):
    """Starts at 0. Limits, pauses and timeouts all go by it, so a call that has to wait needs a thread of its own.

    :param start: The moment that 0 stands for, which matters to limits with ``resets``.
    """

    def __init__(self, start: datetime = datetime(1970, 1, 1, tzinfo=timezone.utc)) -> None:
        if checks.instance("start", start, datetime).utcoffset() is None:
            raise ValueError("start is a naive datetime; give it a time zone")
        self._start = round(start.timestamp() * 10**6) * 1000
        timeline = self._timeline = _Timeline()
        self.now = lambda: timeline.time

    def time(self) -> float:
        """The seconds that have passed."""
        return self._timeline.time / SECOND

    @property
    def waiting(self) -> int:
        """How many calls are waiting for the time to pass or for their turn."""
        with self._timeline.changed:
            return sum(until > self._timeline.time for until in self._timeline.sleepers.values())

    def wait_for_calls(self, count: int, timeout: Duration = 10) -> None:
        """Block until at least that many calls are waiting. Raises ``TimeoutError`` after ``timeout`` real seconds."""
        checks.integer("count", count)
        with self._timeline.changed:
            if not self._timeline.changed.wait_for(lambda: self.waiting >= count, checks.seconds("timeout", timeout)):
                raise TimeoutError(f"{self.waiting} calls are waiting after {timeout:g} s, not {count}")

    def advance(self, seconds: checks.Duration) -> None:
        """Move the time on, stopping at each moment that a call waits for.

        When it returns, each call whose turn or timeout has come has been granted or refused, at its proper time.
        The calls' functions run in their own threads, and may not have begun yet.
        """
        timeline = self._timeline
        end = timeline.time + nanoseconds(checks.seconds("seconds", seconds, zero=True))
        while True:
            with timeline.changed:
                busy_locks, timeline.busy_locks = timeline.busy_locks, set()
                due = [sleeper for sleeper, until in timeline.sleepers.items() if until <= timeline.time]
                if not busy_locks and not due:
                    if timeline.time >= end:
                        return
                    timeline.time = min([end, *timeline.sleepers.values()])
            for lock in busy_locks:
                with lock:
                    pass
            for sleeper in due:
                with sleeper.lock:
                    sleeper.notify()
                timeline.wait_until_awake(sleeper)

    def unix_offset(self) -> int:
        return self._start

    def condition(self, lock: threading.RLock) -> ClockCondition:
        return _FakeCondition(self._timeline, lock)


class _FakeCondition(ClockCondition):
    def __init__(self, timeline: _Timeline, lock: threading.RLock):
        super().__init__(lock)
        self.lock = lock
        self._timeline = timeline

    def wait_until(self, until: int) -> None:
        timeline = self._timeline
        try:
            with timeline.changed:
                if until <= timeline.time:
                    return
                timeline.sleepers[self] = until
                timeline.changed.notify_all()
            self._condition.wait()
        finally:
            with timeline.changed:
                timeline.sleepers.pop(self, None)
                timeline.busy_locks.add(self.lock)
                timeline.changed.notify_all()

    def notify(self) -> None:
        with self._timeline.changed:
            if self in self._timeline.sleepers:
                self._timeline.sleepers[self] = _NOTIFIED
        super().notify()
