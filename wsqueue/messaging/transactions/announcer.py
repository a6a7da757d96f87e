"""Notifying a queue's consumers at the commit of one of the broker's own transactions."""

from __future__ import annotations

import math

from wsqueue.postgres import steps
from wsqueue.postgres.connections import literal

#: For this long after a message, its consumer polls every millisecond, so a notification would gain little.
GAP = 0.002
#: Messages that follow each other so closely are still announced this often, well within a consumer's ``LINGER``.
INTERVAL = 0.02
#: Each announcer takes a lock and a column at the commit. Past this many, a transaction notifies as it publishes.
MAX_ANNOUNCERS = 32


class Announcer:
    """For one queue. A publish cannot know when its transaction will commit, and so has to notify far more often."""

    def __init__(self, schema: str, queue: str):
        #: The SQL expression that notifies.
        self.call = steps.qualify(f"wsqueue.try_announce({literal(queue)}, true)", schema)
        #: A commit that begins before this time need not notify.
        self.quiet_until = -math.inf
        self._announced_at = -math.inf  # a race between threads only brings a notification forward

    def committed(self, announced: bool, began: float, now: float) -> bool:
        """Returns whether the commit took so long that it has to be announced after all."""
        if announced:
            self._announced_at = now
        self.quiet_until = min(began + GAP, self._announced_at + INTERVAL)
        return now > self._announced_at + 2 * INTERVAL
