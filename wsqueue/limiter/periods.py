"""The periods of quotas that reset: the time from one tick of a cron expression to the next, in nanoseconds."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timezone

from wsqueue.core.cron import Cron
from wsqueue.limiter.clock import SECOND

#: A clock that is set back by less does not reopen the period before. Two readings of the offset differ a little, too.
_TOLERANCE = 60 * SECOND


def period(cron: Cron, unix_time: int) -> tuple[int, int]:
    """The start and the end of the period that holds the time."""
    moment = datetime.fromtimestamp(unix_time // SECOND, timezone.utc)
    return int(cron.latest(moment).timestamp()) * SECOND, int(cron.after(moment).timestamp()) * SECOND


class Calendar:
    """Gives periods in the times of a monotonic clock. ``offset()`` is what turns those into Unix times."""

    def __init__(self, offset: Callable[[], int]):
        self._offset = offset
        self._periods: dict[Cron, tuple[int, int, int, int]] = {}  # its Unix start and end, its start, its last use

    def current(self, cron: Cron, now: int) -> tuple[int, int]:
        offset = self._offset()
        unix_start, unix_end, start, used = self._periods.get(cron) or (0, 0, 0, None)
        if used is None or not unix_start - _TOLERANCE <= now + offset < unix_end:
            follows = now + offset >= unix_end
            unix_start, unix_end = period(cron, now + offset)
            start = unix_start - offset
            if follows and used is not None:  # a machine that slept through the tick has fewer hours behind it
                start = min(max(start, used + 1), now)
        self._periods[cron] = unix_start, unix_end, start, now
        return start, unix_end - offset
