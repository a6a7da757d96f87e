"""``total_timeout``: a thread cannot be stopped, so the call runs on a helper, and its caller stops waiting for it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from wsqueue.core.service import start_thread
from wsqueue.limiter.clock import Clock
from wsqueue.limiter.desk import Call

T = TypeVar("T")


def run_aside(fn: Callable[[], T], call: Call, admit: Callable[[Call], None], clock: Clock, until: int) -> Future[T]:
    """Admit the call, start it, and wait for its end or that time. It keeps its slot until it has really ended."""
    future: Future[T] = Future()
    lock = threading.RLock()
    alarm = clock.alarm(lock)

    def work() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            try:
                result = fn()
            finally:
                call.lane.desk.finish(call)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
        with lock:
            alarm.ring()

    try:
        admit(call)
        start_thread(f"limiter-{call.queue}", work)
    except BaseException:
        if future.cancel():  # else the helper has it
            call.lane.desk.finish(call)
        raise
    with lock:
        while not future.done() and clock.now() < until:
            alarm.sleep(until)
    return future
