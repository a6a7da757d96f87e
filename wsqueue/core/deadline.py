"""One time limit, carried through every step of a job."""

from __future__ import annotations

import math
import threading
import time

#: The longest that a user's thread sleeps at a stretch. Python handles a signal that went to another thread, or that
#: came just before the sleep, only once the main thread wakes.
LONGEST_WAIT = 0.5


class Deadline:
    """The moment ``timeout`` seconds from now, or never for ``None``."""

    __slots__ = ("at",)

    def __init__(self, timeout: float | None):
        self.at = math.inf if timeout is None else time.monotonic() + timeout

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self.at

    def left(self, most: float = threading.TIMEOUT_MAX) -> float:
        """The seconds that remain, from 0 to ``most``: always a valid timeout for a lock."""
        return max(0.0, min(self.at - time.monotonic(), most))

    def wait(self, event: threading.Event) -> bool:
        """Wait for the event, and return False if the deadline comes first. Yields to Ctrl-C."""
        while not event.wait(self.left(LONGEST_WAIT)):
            if self.passed:
                return event.is_set()
        return True
