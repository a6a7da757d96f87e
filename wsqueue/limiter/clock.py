"""The limiter's only way to read the time and to sleep, so that a test can replace both.

Times are whole nanoseconds, which keeps the edge of a window exact.
"""

from __future__ import annotations

import sys
import threading
import time

from wsqueue.core.deadline import LONGEST_WAIT

SECOND = 10**9
NEVER = 2**63 - 1

# On Windows before Python 3.13 the monotonic clock moves in steps of 16 ms, by which a window could end early.
_now = time.perf_counter_ns if sys.platform == "win32" else time.monotonic_ns


def nanoseconds(seconds: float) -> int:
    return round(seconds * SECOND)


class ClockCondition:
    """A condition variable whose timeout is a time of the clock. Each thread has its own, so only that one is woken.

    Both methods are called with the lock held.
    """

    def __init__(self, lock: threading.RLock):
        self._condition = threading.Condition(lock)

    def wait_until(self, until: int) -> None:
        """Release the lock until that time or a notification. May return early."""
        longest = LONGEST_WAIT if threading.current_thread() is threading.main_thread() else 3600
        self._condition.wait(min((until - _now()) / SECOND, longest))

    def notify(self) -> None:
        self._condition.notify()


class Clock:
    """Real time."""

    def __init__(self) -> None:
        self.now = _now  # not a method, which would double the cost of reading it

    def unix_offset(self) -> int:
        """What turns a time of this clock into a Unix time. It changes when the system's clock is set."""
        return time.time_ns() - _now()

    def condition(self, lock: threading.RLock) -> ClockCondition:
        return ClockCondition(lock)
