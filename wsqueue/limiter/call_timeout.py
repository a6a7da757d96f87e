"""``total_timeout``: a thread cannot be stopped, so the call runs on a helper, and its caller stops waiting for it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from wsqueue.core import scope
from wsqueue.core.service import start_thread
from wsqueue.errors import CallTimeout
from wsqueue.limiter.backend import Permit, QueueState
from wsqueue.limiter.clock import nanoseconds
from wsqueue.limiter.keys import KeyId
from wsqueue.limiter.rules import Units

T = TypeVar("T")


def run_with_timeout(
    fn: Callable[[], T],
    queue: QueueState,
    cost: int,
    units: Units | None,
    key: KeyId,
    max_wait: int | None,
    total_timeout: float,
) -> T:
    """Admit the call, start it, and wait for its end or the timeout. It keeps its slot until it has really ended."""
    backend, clock = queue.backend, queue.backend.clock
    fn = scope.detached(fn)
    start = clock.now()
    until = start + nanoseconds(total_timeout)
    permit = Permit(key) if queue.holds_slots else None
    future: Future[T] = Future()
    lock = threading.RLock()  # makes the check of the future and the wait for it one step
    ended = clock.condition(lock)

    def release() -> None:
        if permit is not None:
            backend.release(permit)

    def work() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            try:
                result = fn()
            finally:
                release()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
        with lock:
            ended.notify()

    try:
        backend.acquire(queue, cost, units, key, max_wait, permit)
        start_thread(f"limiter-{queue.name}", work)
    except BaseException:
        if future.cancel():  # else the helper thread is running the call, and releases the slot
            release()
        raise
    with lock:
        while not future.done() and clock.now() < until:
            ended.wait_until(until)
    if future.done():
        return future.result()
    backend.emit("overdue", queue, units or cost, start)
    raise CallTimeout(f"a call in {queue} has outlasted total_timeout={total_timeout:g} s and runs on", future)
