"""Up to what time a connection has delivered all that the feed sent. Pure: it is handed the time.

Only a socket that was found empty shows that. The end of a wait does not, for the process may have stalled in it. So
short waits keep these times recent.
"""

from __future__ import annotations

import math
from typing import NamedTuple

# After more seconds than this without an empty socket, the server may have a backlog of its own. Sending that takes no
# longer than it took to build up, and a server's buffers are small enough to go out in the longest time here.
_BACKLOG_AFTER, _LONGEST_BACKLOG = 1.0, 60.0


class Moment(NamedTuple):
    monotonic: float
    wall: float  # this clock also counts the time that the machine was suspended


class ReadProgress:
    def __init__(self, opened: float):
        #: By time.monotonic(): all messages that had begun by then have been returned, and bytes have come since.
        self.heard_at = -math.inf
        #: By time.time(): the messages that are read now were sent no earlier, but for the feed's usual delay.
        self.caught_up_at = opened
        #: Set by the caller when it has returned a message.
        self.returned = False
        self._drained = self._empty = Moment(-math.inf, opened)  # the latter may be in the middle of a message
        self._backlog_until = -math.inf

    def found_empty(self, now: Moment, *, in_message: bool) -> None:
        if not in_message:
            self._drained = now
        elif self.returned:  # so this message had not begun the time before
            self._drained = self._empty
        if (behind := now.wall - self._empty.wall) > _BACKLOG_AFTER:
            self._backlog_until = max(self._backlog_until, now.monotonic + min(behind, _LONGEST_BACKLOG))
            self.caught_up_at = max(self.caught_up_at, min(self._drained.wall, self._empty.wall - _LONGEST_BACKLOG))
        if now.monotonic >= self._backlog_until:
            self.caught_up_at = self._drained.wall
        self._empty, self.returned = now, False

    def heard(self) -> None:
        """Bytes have come."""
        self.heard_at = self._drained.monotonic
