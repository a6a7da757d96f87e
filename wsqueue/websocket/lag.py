"""Deciding when a source has fallen so far behind its server that it must read ahead. Pure: it is handed the time.

The server's pings wait in the stream behind its data. A server hangs up when they go unanswered, and what it had yet to
send is then lost. So a source that has lagged for a while reads past its buffer's limit to reach them.

The lag grows with time spent on anything but waiting for the server, and shrinks with time spent waiting for it. That
makes a slow reader lag just as a stalled one does, although it frees a little room now and then.
"""

from __future__ import annotations

import math

#: How many bytes of messages a lagging source reads ahead.
READ_AHEAD = 8 * 1024 * 1024
#: The lag in seconds at which it does, unless half of ping_interval is less.
MAX_LAG = 10.0


class Lag:
    def __init__(self, ping_interval: float | None, now: float):
        self._limit = min(MAX_LAG, (ping_interval or math.inf) / 2)
        self._since = now  # the lag is the time since then
        self._window_start = now
        self._window_bytes = 0

    def until_read_ahead(self, now: float) -> float:
        """The seconds until the source must read ahead, unless it catches up. 0 if it must now."""
        return max(0.0, self._since + self._limit - now)

    def waited(self, seconds: float, now: float) -> None:
        """Report a wait for the server that has just ended."""
        before = min(now - seconds - self._since, 2 * self._limit)  # capped, so that a long lag is soon forgotten
        self._since = now - max(0.0, before - seconds)

    def received(self, size: int, now: float) -> None:
        """Report messages. A reader that takes them this quickly reaches the pings in time without reading ahead."""
        if now - self._window_start > self._limit:
            self._window_start, self._window_bytes = now, 0
        self._window_bytes += size
        if self._window_bytes >= 2 * READ_AHEAD:
            self._since, self._window_start, self._window_bytes = now, now, 0
