"""A clock for ``RateLimiter(..., clock=)`` that moves only when the test says so."""

from __future__ import annotations

import threading
from functools import partial

from wsqueue.core import checks
from wsqueue.limiter.clock import NEVER, SECOND, Alarm, Clock, nanoseconds

_RUNG = -1


class FakeClock(Clock):
    """Starts at 0. Limits, pauses and timeouts all go by it, so a call that has to wait needs a thread of its own."""

    def __init__(self) -> None:
        self.now = lambda: self._time
        self._changed = threading.Condition()  # guards everything below
        self._time = 0
        self._asleep: dict[_FakeAlarm, int] = {}  # and until when
        self._stirring: set[threading.RLock] = set()  # locks under which a thread that woke may still be deciding

    def time(self) -> float:
        """The seconds that have passed."""
        return self._time / SECOND

    @property
    def waiting(self) -> int:
        """How many calls are waiting for the time to pass or for their turn."""
        with self._changed:
            return sum(until > self._time for until in self._asleep.values())

    def wait_for_calls(self, count: int, timeout: float = 10) -> None:
        """Block until at least that many calls are waiting. Raises ``TimeoutError`` after ``timeout`` real seconds."""
        checks.integer("count", count)
        with self._changed:
            if not self._changed.wait_for(lambda: self.waiting >= count, checks.seconds("timeout", timeout)):
                raise TimeoutError(f"{self.waiting} calls are waiting after {timeout:g} s, not {count}")

    def advance(self, seconds: float) -> None:
        """Move the time on, stopping at each moment that a call waits for.

        When it returns, each call whose turn or timeout has come has been granted or refused, at its proper time.
        The calls' functions run in their own threads, and may not have begun yet.
        """
        end = self._time + nanoseconds(checks.seconds("seconds", seconds, zero=True))
        while True:
            with self._changed:
                stirring, self._stirring = self._stirring, set()
                due = [alarm for alarm, until in self._asleep.items() if until <= self._time]
                if not stirring and not due:
                    if self._time >= end:
                        return
                    self._time = min([end, *self._asleep.values()])
            for lock in stirring:
                with lock:
                    pass
            for alarm in due:
                with alarm.lock:
                    alarm.ring()
                with self._changed:
                    self._changed.wait_for(partial(self._has_woken, alarm))

    def _has_woken(self, alarm: _FakeAlarm) -> bool:
        return self._asleep.get(alarm, NEVER) > self._time

    def alarm(self, lock: threading.RLock) -> Alarm:
        return _FakeAlarm(self, lock)


class _FakeAlarm(Alarm):
    def __init__(self, clock: FakeClock, lock: threading.RLock):
        super().__init__(lock)
        self.lock = lock
        self._clock = clock

    def sleep(self, until: int) -> None:
        clock = self._clock
        try:
            with clock._changed:
                if until <= clock._time:
                    return
                clock._asleep[self] = until
                clock._changed.notify_all()
            self._condition.wait()
        finally:
            with clock._changed:
                clock._asleep.pop(self, None)
                clock._stirring.add(self.lock)
                clock._changed.notify_all()

    def ring(self) -> None:
        with self._clock._changed:
            if self in self._clock._asleep:
                self._clock._asleep[self] = _RUNG
        super().ring()
