"""A message that is suspected of crashing its process runs alone, so that another crash proves it guilty.

The database blames a message for a death only if its consumer had marked it as *isolated*. This module keeps that mark
true for the whole process, over all queues: it is set only while no other handler runs, and cleared before one starts.

A suspect on its last chance only waits briefly for the process to fall idle, and loses its mark to the next handler
that wants to start. If it has been through ``max_crashes`` deaths and there is still no proof, it *demands* the
process: other handlers wait. That is for a limited time, which doubles with each further death.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError

#: For how long a suspect on its last chance waits for the process to fall idle.
IDLE_WAIT = 1.0
#: For how long one that demands the process waits for it, and then keeps it.
DEMAND_TIME = 30.0

_POLL = 0.05


class Suspect:
    """A message that asks to be isolated. ``mark(on)`` sets or clears its mark in the database."""

    def __init__(self, crashes: int, max_crashes: int, mark: Callable[[bool], object]):
        self.demands = crashes >= max_crashes
        self.time = DEMAND_TIME * 2 ** min(crashes - max_crashes, 16) if self.demands else IDLE_WAIT
        self.exclusive_until = Deadline(self.time if self.demands else 0)
        self._mark = mark
        self._marking = threading.Lock()  # guards the two below, and keeps the statements in order
        self._marked = self._revoked = False

    def mark(self) -> None:
        with self._marking:
            if not self._revoked:
                self._marked = True  # first, because a statement that fails may still have committed
                self._mark(True)

    def revoke(self) -> None:
        with self._marking:
            self._revoked = True
            if self._marked:
                self._mark(False)
                self._marked = False


class Quarantine:
    """Every thread that runs handlers passes through :meth:`admit`. There is one for the process."""

    def __init__(self) -> None:
        self._after_fork()
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._changed = threading.Condition()  # guards everything below
        self._running: set[int] = set()  # the threads that are admitted
        self._isolated: Suspect | None = None  # whose mark may be set
        self._waiting: list[Suspect] = []

    @property
    def demanded(self) -> bool:
        """Whether a suspect keeps other handlers from starting, so that it is pointless to claim."""
        return any(each and not each.exclusive_until.passed for each in (self._isolated, *self._waiting))

    @contextmanager
    def admit(self, suspect: Suspect | None, cancelled: Callable[[], bool]) -> Iterator[bool]:
        """Yield whether this thread may run handlers, or this suspect. ``cancelled()`` ends any wait with a no."""
        thread = threading.get_ident()
        if thread in self._running:  # a handler calls broker.process, and answers for what that runs
            yield True
            return
        try:
            try:
                admitted = (suspect and self._isolate(thread, suspect, cancelled)) or self._join(thread, cancelled)
            except DatabaseError:
                admitted = False
            yield admitted
        finally:
            if suspect is not None:
                suspect.exclusive_until = Deadline(0)
                with suppress(DatabaseError):  # the report of its outcome clears the mark too
                    suspect.revoke()
            with self._changed:
                if self._isolated is suspect:
                    self._isolated = None
                self._running.discard(thread)
                self._changed.notify_all()

    def _isolate(self, thread: int, suspect: Suspect, cancelled: Callable[[], bool]) -> bool:
        """Wait for an idle process, and set the mark. Returns False if the process stays busy."""
        deadline = Deadline(suspect.time)
        with self._changed:
            self._waiting.append(suspect)
            try:
                while self._running or self._isolated:
                    if deadline.passed or cancelled():
                        return False
                    self._changed.wait(_POLL)
                self._running.add(thread)
                self._isolated = suspect
                suspect.exclusive_until = Deadline(suspect.time if suspect.demands else 0)
            finally:
                self._waiting.remove(suspect)
        suspect.mark()
        return True

    def _join(self, thread: int, cancelled: Callable[[], bool]) -> bool:
        """Run beside the others, which ends the isolation of any suspect."""
        with self._changed:
            while (self._isolated or self._waiting) and self.demanded:
                if cancelled():
                    return False
                self._changed.wait(_POLL)
            self._running.add(thread)
            isolated = self._isolated
        if isolated is not None:
            isolated.revoke()
        return True


quarantine = Quarantine()
