"""psycopg2 under gevent and eventlet, where a call that blocks in libpq stops every thread, the heartbeat too."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import psycopg2
from psycopg2 import extensions

from wsqueue.core import selector
from wsqueue.core.deadline import LONGEST_WAIT


def _library() -> Any:
    """gevent or eventlet, if it has patched this process."""
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("select"):
        return sys.modules["gevent"]
    if (patcher := sys.modules.get("eventlet.patcher")) and patcher.is_monkey_patched("select"):
        return sys.modules["eventlet"]
    return None


def cooperate() -> None:
    """In a patched process, have all of psycopg2's connections yield while they wait, unless they do already."""
    if _library() is not None and extensions.get_wait_callback() is None:
        extensions.set_wait_callback(_wait)


def _wait(raw: Any) -> None:
    while (state := raw.poll()) != extensions.POLL_OK:
        event = selector.READ if state == extensions.POLL_READ else selector.WRITE
        while not selector.is_ready(raw.fileno(), event, LONGEST_WAIT):
            pass


def connect_timeout(seconds: float) -> AbstractContextManager[object]:
    """libpq ignores its own when the connection yields."""
    if (library := _library()) is None:
        return nullcontext()
    timeout: AbstractContextManager[object] = library.Timeout(seconds, psycopg2.OperationalError("timeout expired"))
    return timeout


@contextmanager
def blocking() -> Iterator[None]:
    """For COPY, which psycopg2 refuses while connections yield."""
    if _library() is None or (callback := extensions.get_wait_callback()) is None:
        yield
        return
    extensions.set_wait_callback(None)
    try:
        yield
    finally:
        extensions.set_wait_callback(callback)
