"""Starting afresh in a forked child, where the parent's threads are gone and its locks may be held."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from typing import Protocol

log = logging.getLogger(__name__)


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """Replace locks, forget threads and disown sockets. Must not block or take a lock."""


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_pid = os.getpid()  # of the last process that has caught up
_catching_up: dict[int, tuple[threading.RLock, list[ForkAware]]] = {}  # by pid, so that none is inherited locked


def watch(thing: ForkAware) -> None:
    """Have ``thing._after_fork()`` called in every child, for as long as the thing lives."""
    notice()  # or a thing made in the child would later be taken for the parent's
    _watched.add(thing)


def notice() -> None:
    """Catch up with a fork that ran no hooks, as uWSGI's. Call this before using state that a fork spoils."""
    global _pid
    if _pid == (pid := os.getpid()):
        return
    # Other threads wait until all is done. A hook that comes back here carries on with the same list.
    lock, stale = _catching_up.setdefault(pid, (threading.RLock(), list(_watched)))
    with lock:
        while stale:
            try:
                stale.pop()._after_fork()
            except Exception:
                log.exception("could not reset an object after a fork")
        _pid = pid


def disown(descriptor: int) -> None:
    """Let go of an inherited socket without a word on it.

    Closing it properly would say goodbye on the parent's connection, and keeping it would keep that connection
    open after the parent's death. The number stays taken, so whatever still holds it can do no harm.
    """
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor, inheritable=False)
    os.close(null)


os.register_at_fork(after_in_child=notice)
