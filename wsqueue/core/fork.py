"""Resetting objects in a forked child, where the parent's threads are gone and its locks may be held."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

log = logging.getLogger(__name__)

_Reset = Callable[[Any], object]

_resets: weakref.WeakKeyDictionary[object, _Reset] = weakref.WeakKeyDictionary()
_pid = os.getpid()  # of the last process that has reset its objects
_lock_kind = threading.Lock  # which gevent and eventlet replace
# The resets that a child has yet to call. By pid, so that no child inherits a lock that is held.
_pending: dict[object, tuple[threading.RLock, list[tuple[object, _Reset]]]] = {}


def register(method: Callable[[], object]) -> None:
    """Call this bound method in every forked child, for as long as its object lives.

    The method replaces locks, forgets threads and disowns sockets. It must not block or take a lock.
    """
    notice()  # or an object made in the child would later be reset as if it were the parent's
    bound = cast(MethodType, method)
    _resets[bound.__self__] = bound.__func__


def notice() -> None:
    """Reset now after a fork that ran no hooks, as uWSGI's. Call this before using state that a fork invalidates.

    It also resets after gevent or eventlet has patched the process. A greenlet that waits for a lock from before that
    stops all the others, the lock's holder too.
    """
    global _pid, _lock_kind
    if _pid == (pid := os.getpid()) and _lock_kind is threading.Lock:
        return
    if _pid == pid and any(_is_working(thread) for thread in threading.enumerate()):
        _lock_kind = threading.Lock
        log.warning("the process was monkey-patched while wsqueue's threads ran, and may hang; patch it first")
        return
    # Other threads wait until all resets are done. A reset that calls notice() itself continues with the same list.
    lock, resets = _pending.setdefault((pid, threading.Lock), (threading.RLock(), list(_resets.items())))
    with lock:
        while resets:
            target, reset = resets.pop()
            try:
                reset(target)
            except Exception:
                log.exception("could not reset an object after a fork")
        _pid, _lock_kind = pid, threading.Lock


def _is_working(thread: threading.Thread) -> bool:
    return thread.name.startswith("wsqueue-") and thread.name != "wsqueue-resolver"


def disown(descriptor: int) -> None:
    """Drop an inherited socket without sending anything on it.

    An orderly close would end the parent's connection, and keeping the socket would keep that connection open after
    the parent's death. The descriptor now leads to the null device, so code that still uses it can do no harm.
    """
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor, inheritable=False)
    os.close(null)


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=notice)
