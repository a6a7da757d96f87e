"""The free path: room that is known to be there, set aside so that a call can take it without a lock.

Room only grows with time, so what fits now may be handed out at any later moment. A call draws a pass, notes the
time and runs. Whoever needs the true state first recalls the passes, which enters the used ones in the log. So a pass
books nothing: while anyone waits or the pool is paused, there are none.
"""

from __future__ import annotations

from itertools import repeat

#: Enough to make the cost of issuing them vanish, and few enough to recall in about a microsecond.
MOST = 512


class Passes:
    """``next(passes.left, False)`` is one step for the interpreter, so each pass goes to exactly one thread."""

    __slots__ = ("_out", "left", "times")

    def __init__(self, count: int):
        self._out = count
        self.left = repeat(True, count)
        self.times: list[int] = []

    def recall(self) -> tuple[list[int], int]:
        """Withdraw the rest. Returns the times of the used ones, and how many more have yet to note theirs."""
        self._out -= len(list(self.left))
        times = self.times.copy()
        return times, self._out - len(times)


NONE = Passes(0)
