"""A connection's timers: when to ping, and when to give the server up.

Their clock runs only while we listen to the server. Time with a full buffer or inside a callback says nothing about
the server, so the driver does not report it.
"""

from __future__ import annotations

import math
from typing import NamedTuple


class ExpiredTimer(NamedTuple):
    setting: str
    reason: str


class Keepalive:
    def __init__(self, ping_interval: float | None, ping_timeout: float | None, idle_timeout: float | None):
        self._ping_interval = ping_interval or math.inf
        self._ping_timeout = ping_timeout or math.inf
        self._idle_timeout = idle_timeout or math.inf
        self._now = 0.0
        self._ping_at = self._ping_interval
        self._silent_at = math.inf  # when an unanswered ping times out
        self._idle_at = self._idle_timeout
        self._stuck_at = math.inf  # when a write that makes no progress times out

    def advance(self, seconds: float) -> None:
        self._now += seconds

    def received_bytes(self) -> None:
        """Any byte counts as the answer to a ping, because the pong may be queued behind data."""
        self._ping_at = self._now + self._ping_interval
        self._silent_at = math.inf

    def received_data(self) -> None:
        self._idle_at = self._now + self._idle_timeout

    def wrote(self, *, some: bool, everything: bool) -> None:
        if some and self._stuck_at < math.inf:
            self.received_bytes()  # the server is reading, and our ping may be queued behind a long upload
        if everything:
            self._stuck_at = math.inf
        elif some or self._stuck_at == math.inf:
            self._stuck_at = self._now + self._ping_timeout

    def ping_due(self) -> bool:
        """Whether to send a ping now. True also starts ping_timeout."""
        if self._now < self._ping_at:
            return False
        self._ping_at = self._now + self._ping_interval
        self._silent_at = min(self._silent_at, self._now + self._ping_timeout)
        return True

    def expired(self) -> ExpiredTimer | None:
        if self._now >= self._silent_at:
            return ExpiredTimer("ping_timeout", f"no answer to a ping within ping_timeout ({self._ping_timeout:g} s)")
        if self._now >= self._stuck_at:
            return ExpiredTimer("ping_timeout", f"the server read nothing for ping_timeout ({self._ping_timeout:g} s)")
        if self._now >= self._idle_at:
            return ExpiredTimer("idle_timeout", f"no data within idle_timeout ({self._idle_timeout:g} s)")
        return None

    def next_timer(self) -> float:
        """How long we can listen before there is something to do."""
        return min(self._ping_at, self._silent_at, self._idle_at, self._stuck_at) - self._now
