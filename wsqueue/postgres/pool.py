"""A bounded set of connections, lent to one thread at a time."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseUnavailable
from wsqueue.postgres.connections import BaseConnection

C = TypeVar("C", bound=BaseConnection)


class PoolTimeout(DatabaseUnavailable):
    """No connection of a pool came free in time."""


class _WaitingThread(Generic[C]):
    def __init__(self) -> None:
        self.served = threading.Event()
        self.connection: C | None = None


class Pool(Generic[C]):
    """Serves waiting threads in turn, so that busy ones cannot keep the connections among themselves."""

    def __init__(self, make: Callable[[], C], size: int):
        self._make = make
        self._size = size
        self._after_fork()
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()  # guards everything below
        self._idle: list[C] = []
        self._lent: dict[C, bool] = {}  # and whether each is to be closed when it comes back
        self._waiters: deque[_WaitingThread[C]] = deque()

    def acquire(self, deadline: Deadline) -> C:
        fork.notice()
        with self._lock:
            if len(self._lent) < self._size:
                connection = self._idle.pop() if self._idle else self._make()
                self._lent[connection] = False
                return connection
            waiter: _WaitingThread[C] = _WaitingThread()
            self._waiters.append(waiter)
        try:
            deadline.wait(waiter.served)
            if waiter.connection is None:
                raise PoolTimeout(f"all {self._size} pooled connections stayed in use; raise pool_size")
            return waiter.connection
        except BaseException:
            self._withdraw(waiter)
            raise

    def _withdraw(self, waiter: _WaitingThread[C]) -> None:
        with self._lock:
            if waiter.connection is None:
                self._waiters.remove(waiter)
                return
        self.release(waiter.connection)

    def release(self, connection: C) -> None:
        with self._lock:
            if connection not in self._lent:  # taken before a fork
                return
            if self._waiters:
                waiter = self._waiters.popleft()
                waiter.connection = connection
                waiter.served.set()
                return
            if not self._lent.pop(connection):
                self._idle.append(connection)
                return
        connection.close()

    def abandon(self, connection: C) -> None:
        """Leave a lent connection to the thread that is stuck with it, and free its place."""
        with self._lock:
            fresh = self._make()
            self._lent[fresh] = self._lent.pop(connection)
        self.release(fresh)

    def close(self) -> None:
        """Close the idle connections now, and the lent ones as they come back. The pool stays usable."""
        fork.notice()
        with self._lock:
            idle, self._idle = self._idle, []
            self._lent = dict.fromkeys(self._lent, True)
        for connection in idle:
            connection.close()
