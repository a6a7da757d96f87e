"""Notifying a queue's consumers at the commit of one of the broker's own transactions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from wsqueue.postgres import steps
from wsqueue.postgres.connections import literal

#: For this long after a message, its consumer polls every millisecond, so a notification would gain little.
GAP = 0.002
#: Messages that follow each other so closely are still announced this often, well within a consumer's ``LINGER``.
INTERVAL = 0.02


class Announcer:
    """For one queue. A publish cannot know when its transaction will commit, and so has to notify far more often."""

    def __init__(self, schema: str, queue: str):
        self._call = steps.qualify(f"wsqueue.try_announce({literal(queue)}, true)", schema)
        self._announced_at = self._quiet_until = -math.inf  # a race between threads only moves a notification

    def call(self, now: float) -> str | None:
        """The SQL expression for a transaction that is about to commit, unless it need not notify."""
        if due := now >= self._quiet_until:
            self._announced_at = now
        self._quiet_until = min(now + GAP, self._announced_at + INTERVAL)
        return self._call if due else None


def announcers(schema: str) -> Callable[[str], Announcer]:
    """The function that gives a queue's announcer."""
    return functools.lru_cache(maxsize=256)(functools.partial(Announcer, schema))
