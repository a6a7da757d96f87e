"""Whether a connection is still alive, judged on a clock that runs only while we listen.

Time with a full buffer or inside a callback is our own doing and says nothing about the server, so the link never
adds it.
"""

from __future__ import annotations

import math
from typing import NamedTuple


class Timeout(NamedTuple):
    setting: str
    reason: str


class Liveness:
    def __init__(self, ping_interval: float | None, ping_timeout: float | None, idle_timeout: float | None):
        self._ping_interval = ping_interval or math.inf
        self._ping_timeout = ping_timeout or math.inf
        self._idle_timeout = idle_timeout or math.inf
        self._now = 0.0
        self._ping_at = self._ping_interval
        self._silent_at = math.inf
        self._idle_at = self._idle_timeout
        self._stuck_at = math.inf

    def listened(self, seconds: float) -> None:
        self._now += seconds

    def heard(self) -> None:
        """Any byte is a sign of life, so a pong that queues behind data is never late."""
        self._ping_at = self._now + self._ping_interval
        self._silent_at = math.inf

    def got_data(self) -> None:
        self._idle_at = self._now + self._idle_timeout

    def wrote(self, *, some: bool, everything: bool) -> None:
        if some and self._stuck_at < math.inf:
            self.heard()  # only a living server makes room, and our ping may be queued behind a long upload
        if everything:
            self._stuck_at = math.inf
        elif some or self._stuck_at == math.inf:
            self._stuck_at = self._now + self._ping_timeout

    def wants_ping(self) -> bool:
        """Whether to send a ping now. A yes starts the wait for the answer."""
        if self._now < self._ping_at:
            return False
        self._ping_at = self._now + self._ping_interval
        self._silent_at = min(self._silent_at, self._now + self._ping_timeout)
        return True

    def timeout(self) -> Timeout | None:
        if self._now >= self._silent_at:
            return Timeout("ping_timeout", f"no answer to a ping within ping_timeout ({self._ping_timeout:g} s)")
        if self._now >= self._stuck_at:
            return Timeout("ping_timeout", f"the server read nothing for ping_timeout ({self._ping_timeout:g} s)")
        if self._now >= self._idle_at:
            return Timeout("idle_timeout", f"no data within idle_timeout ({self._idle_timeout:g} s)")
        return None

    def quiet_for(self) -> float:
        """How long we can listen before there is something to do."""
        return min(self._ping_at, self._silent_at, self._idle_at, self._stuck_at) - self._now
