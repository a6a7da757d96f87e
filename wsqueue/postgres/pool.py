"""Sets of connections, each of which is lent to one thread at a time."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from wsqueue.core import fork
from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.errors import DatabaseUnavailable
from wsqueue.postgres.connections import BaseConnection, interrupt_until_ended
from wsqueue.postgres.connector import ServerRefused

C = TypeVar("C", bound=BaseConnection)

#: After the server has refused a new connection, a pool waits this long before it tries to open another.
RETRY_INTERVAL = 1.0
#: A pool ignores its ``pace`` once a thread has waited this long and no connection has been returned meanwhile.
STUCK_AFTER = 0.1
#: The server counts a connection that we have closed until its process has ended, which takes at most about this long.
_EXIT_TIME = 0.25


class PoolTimeout(DatabaseUnavailable):
    """No connection of a pool came free in time."""


class _Loan(Generic[C]):
    """One thread's request for a connection, until it gives that back."""

    connection: C | None = None
    served: threading.Event  # only if it has to wait
    closing = False  # the connection is closed when it comes back
    interrupted = False

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.since = time.monotonic()


class Pool(Generic[C]):
    """Serves waiting threads in turn, so that a few busy threads cannot starve the others.

    If the server refuses a further connection, threads wait for those that the pool has.

    :param size: the most connections, or None for no limit.
    :param pace: the seconds between two new connections, so that a burst of short statements shares a few.
    :param essential: it keeps its last connection when another pool needs room on a full server.
    :param group: the pools to ask for room, when the server is full and this one has no connection at all.
    """

    def __init__(
        self,
        make: Callable[[], C],
        size: int | None,
        *,
        pace: float = 0,
        essential: bool = False,
        group: PoolGroup | None = None,
    ):
        self._make = make
        self._size = math.inf if size is None else size
        self._pace = pace
        self._essential = essential
        self._group = group
        self._after_fork()
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()  # guards everything below
        self._idle: list[tuple[C, float]] = []  # all open, each with the time of its return, the latest last
        self._lent: dict[C, _Loan[C]] = {}  # with those that are being opened
        self._waiters: deque[_Loan[C]] = deque()  # only while no connection is idle
        self._grow_at = self._returned_at = 0.0
        self._refusal: str | None = None  # why the server refused a connection, until it next accepts one
        self._owed_until = 0.0  # until then, a connection that comes back is closed to make room for another pool

    @property
    def empty(self) -> bool:
        """Whether it has no connection, neither idle nor lent."""
        return not (self._idle or self._lent)

    @property
    def refused(self) -> bool:
        """Whether it has no connection, and the server had no room for one a moment ago."""
        return self.empty and self._refusal is not None and time.monotonic() < self._grow_at

    def can_serve_caller(self) -> bool:
        """Whether it has connections, and none of them is lent to this thread, which might then wait for itself."""
        with self._lock:
            return not self.empty and all(loan.thread is not threading.current_thread() for loan in self._lent.values())

    def acquire(self, deadline: Deadline, before_waiting: Callable[[], object] | None = None) -> C:
        """Lend an open connection. ``before_waiting`` is called if none is at hand."""
        fork.notice()
        loan: _Loan[C] = _Loan()
        with self._lock:
            if self._idle:
                connection, _ = self._idle.pop()
                self._lent[connection] = loan
                return connection
            loan.served = threading.Event()
            self._waiters.append(loan)
        try:
            if before_waiting is not None:
                before_waiting()
            while True:
                connection = self._await_turn(loan, deadline)
                if connection.raw is not None or self._open(connection, loan, deadline):
                    return connection
        except BaseException:
            self._withdraw(loan)
            raise

    def _await_turn(self, loan: _Loan[C], deadline: Deadline) -> C:
        while True:
            with self._lock:
                self._serve()
                if loan.interrupted:
                    raise DatabaseUnavailable("the wait for a connection was interrupted")
                if loan.connection is not None:
                    return loan.connection
                if deadline.passed:
                    raise self._timeout()
                until_growth = self._grow_at - time.monotonic() if len(self._lent) < self._size else math.inf
            loan.served.wait(deadline.left(min(until_growth, LONGEST_WAIT)))

    def _timeout(self) -> PoolTimeout:
        if self._refusal is not None and len(self._lent) < self._size:
            return PoolTimeout(f"no connection came free in time; {self._refusal}")
        if self._essential:
            return PoolTimeout("no connection came free in time")
        return PoolTimeout(f"all {self._size} pooled connections stayed in use; raise pool_size")

    def _serve(self) -> None:
        """Give the first waiters an idle connection each, or a new one to open. Needs the lock."""
        while self._waiters:
            now = time.monotonic()
            if self._idle:
                connection, _ = self._idle.pop()
            elif self._may_grow(now):
                connection = self._make()
                self._grow_at = now + (self._pace if self._refusal is None else RETRY_INTERVAL)
            else:
                return
            self._hand_over(connection)

    def _may_grow(self, now: float) -> bool:
        stuck = self._refusal is None and now > max(self._returned_at, self._waiters[0].since) + STUCK_AFTER
        return len(self._lent) < self._size and (not self._lent or now >= self._grow_at or stuck)

    def _hand_over(self, connection: C) -> _Loan[C]:
        loan = self._lent[connection] = self._waiters.popleft()
        loan.connection = connection
        loan.served.set()
        return loan

    def _open(self, connection: C, loan: _Loan[C], deadline: Deadline) -> bool:
        """Returns False if the server refuses, and the thread is the first to wait for an existing connection."""
        while True:
            try:
                connection.open(deadline)
            except ServerRefused as error:
                with self._lock:
                    self._refusal, self._grow_at = str(error), time.monotonic() + RETRY_INTERVAL
                    if self._idle or len(self._lent) > 1:
                        del self._lent[connection]
                        loan.connection = None
                        loan.served.clear()
                        self._waiters.appendleft(loan)
                        return False
                if not (error.full and self._group and self._group.make_room()):
                    raise
                time.sleep(deadline.left(_EXIT_TIME / 5))
                if deadline.passed or loan.interrupted:
                    raise
            except DatabaseUnavailable:
                if deadline.passed and self._refusal is not None:  # the time ran out while it asked once more
                    raise self._timeout() from None
                raise
            else:
                with self._lock:
                    if self._refusal is not None:
                        self._refusal, self._grow_at = None, 0.0
                        self._serve()
                return True

    def _withdraw(self, loan: _Loan[C]) -> None:
        with self._lock:
            if loan.connection is None:
                self._waiters.remove(loan)
                return
        self.release(loan.connection)

    def release(self, connection: C) -> None:
        with self._lock:
            if (loan := self._lent.pop(connection, None)) is None:  # taken before a fork
                return
            now = self._returned_at = time.monotonic()
            broken = connection.raw is None
            if now < self._owed_until and self._open_count():
                self._owed_until = 0
            elif self._waiters and not broken:
                self._hand_over(connection).closing = loan.closing
                return
            elif not (broken or loan.closing):
                self._idle.append((connection, now))
                return
            self._serve()
        connection.close()
        if broken and self._essential:  # those idle since before may be dead too, and each would cost a timeout
            self.trim(keep=0, idle_since=loan.since)

    def _open_count(self) -> int:
        return len(self._idle) + sum(connection.raw is not None for connection in self._lent)

    def abandon(self, connection: C) -> None:
        """Leave a lent connection to the thread that is stuck with it, and free its place."""
        with self._lock:
            del self._lent[connection]
            self._serve()

    def interrupt_until_ended(self, thread: threading.Thread) -> None:
        """Wait up to a second for a thread that was told to end, and do not let it wait for this pool or the server."""

        def interrupt() -> None:
            with self._lock:
                for connection, loan in self._lent.items():
                    if loan.thread is thread:
                        loan.interrupted = True
                        connection.cut()
                for loan in self._waiters:
                    if loan.thread is thread:
                        loan.interrupted = True
                        loan.served.set()

        interrupt_until_ended(thread, interrupt)

    def trim(self, keep: int, idle_since: float) -> int:
        """Close connections that have been idle since that time, until ``keep`` are left. Returns how many are."""
        fork.notice()
        with self._lock:
            count = len(self._idle) + len(self._lent)
            stale = [connection for connection, since in self._idle[: max(0, count - keep)] if since <= idle_since]
            del self._idle[: len(stale)]
        for connection in stale:
            connection.close()
        return count - len(stale)

    def give_up_one(self, *, lent: bool) -> bool:
        """Close an idle connection, or with ``lent`` the next to come back. Returns False if none can be spared."""
        with self._lock:
            keep = 1 if lent or self._essential else 0
            if self._open_count() <= keep or not (lent or self._idle):
                return False
            now = time.monotonic()
            self._refusal, self._grow_at = "the server has no room for more", now + RETRY_INTERVAL
            if not self._idle:
                self._owed_until = now + RETRY_INTERVAL
                return True
            connection, _ = self._idle.pop(0)
        connection.close()
        return True

    def close(self) -> None:
        """Close the idle connections now, and the lent ones as they come back. The pool stays usable."""
        fork.notice()
        with self._lock:
            idle, self._idle = self._idle, []
            for loan in self._lent.values():
                loan.closing = True
        for connection, _ in idle:
            connection.close()


class PoolGroup:
    """The pools that draw on one server. It does not keep them alive."""

    def __init__(self) -> None:
        self._pools: list[weakref.ref[Pool[Any]]] = []
        self._making_room = Deadline(0)

    def add(self, pool: Pool[C]) -> Pool[C]:
        self._pools.append(weakref.ref(pool, self._pools.remove))
        return pool

    def pools(self) -> list[Pool[Any]]:
        """In the order in which they were added."""
        return [pool for reference in self._pools.copy() if (pool := reference()) is not None]

    def make_room(self) -> bool:
        """Have some pool give up a connection. Returns whether it is worth asking the server again in a moment."""
        if self._making_room.passed:
            if not any(pool.give_up_one(lent=lent) for lent in (False, True) for pool in reversed(self.pools())):
                return False
            self._making_room = Deadline(_EXIT_TIME)
        return True
