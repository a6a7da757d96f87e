"""The limiter's only way to read the time and to sleep, so that a test can replace both.

Times are whole nanoseconds, which keeps the edge of a window exact.
"""

from __future__ import annotations

import threading
import time

from wsqueue.core.deadline import LONGEST_WAIT

SECOND = 10**9
NEVER = 2**63 - 1


def nanoseconds(seconds: float) -> int:
    return round(seconds * SECOND)


class Alarm:
    """Where one thread sleeps. Each has its own condition variable, so that ringing it wakes nobody else.

    Both methods are called with the lock held.
    """

    def __init__(self, lock: threading.RLock):
        self._condition = threading.Condition(lock)

    def sleep(self, until: int) -> None:
        """Let go of the lock until that time or a ring. May return early."""
        longest = LONGEST_WAIT if threading.current_thread() is threading.main_thread() else 3600
        self._condition.wait(min((until - time.monotonic_ns()) / SECOND, longest))

    def ring(self) -> None:
        self._condition.notify()


class Clock:
    """Real time."""

    def __init__(self) -> None:
        self.now = time.monotonic_ns  # not a method, which would double the cost of reading it

    def alarm(self, lock: threading.RLock) -> Alarm:
        return Alarm(lock)
