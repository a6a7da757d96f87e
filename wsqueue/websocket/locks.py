"""Finding out whether a signal handler has interrupted its own thread while that held a lock."""

from __future__ import annotations

import threading


def held_by_this_thread(condition: threading.Condition) -> bool:
    """Whether the calling thread holds the condition's lock, which must be reentrant."""
    try:
        condition.notify(0)  # wakes nobody, and raises unless the caller holds the lock
    except RuntimeError:
        return False
    return True
