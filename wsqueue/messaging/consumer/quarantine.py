"""A message on its last chance runs alone, so that if the process dies again there is one suspect."""

from __future__ import annotations

import threading

from wsqueue.core import fork
from wsqueue.postgres.connections import Row


class _Room:
    """There is one in a process, for the last chances of all its consumers."""

    def __init__(self) -> None:
        self._after_fork()
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self.lock = threading.Lock()


_room = _Room()


class Solitude:
    """One consumer's way through it: it claims the message, finishes all else, enters, tells the database, and runs it.

    It leaves once the database has heard the outcome.
    """

    def __init__(self) -> None:
        self.waiting: list[Row] = []  # the message, until it starts
        self.inside = False

    def __bool__(self) -> bool:
        return self.inside or bool(self.waiting)

    def may_start(self, held: int) -> bool:
        """Enter if the waiting message is all that the consumer holds, and the room is free."""
        if not self.waiting or held > 1:
            return False
        self.inside = self.inside or _room.lock.acquire(blocking=False)
        return self.inside

    def pop(self) -> list[Row]:
        rows, self.waiting = self.waiting, []
        return rows

    def leave(self) -> None:
        if self.inside:
            self.inside = False
            _room.lock.release()
