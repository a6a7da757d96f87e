"""Tracking whether the database is away, for everything that outlasts its absence."""

from __future__ import annotations

from collections.abc import Callable

from wsqueue.backoff import Backoff

#: The waits between attempts to reach the database.
RECONNECT = Backoff(initial=0.05, maximum=1)


class Outage:
    """Counts failures in a row. ``on_begin(error)`` is called at the first, and ``on_end()`` at the next success.

    One thread reports the outcomes, and any may read :attr:`active`.
    """

    def __init__(self, on_begin: Callable[[Exception], object], on_end: Callable[[], object] = lambda: None):
        self._on_begin = on_begin
        self._on_end = on_end
        self._failures = 0

    @property
    def active(self) -> bool:
        """Whether the latest attempt failed."""
        return self._failures > 0

    def failed(self, error: Exception) -> float:
        """Record a failure, and return the seconds to wait before the next attempt."""
        self._failures += 1
        if self._failures == 1:
            self._on_begin(error)
        return RECONNECT(self._failures)

    def succeeded(self) -> None:
        if self._failures:
            self._failures = 0
            self._on_end()
