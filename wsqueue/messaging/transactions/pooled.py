"""A transaction on a connection from the broker's pool."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psycopg2
from psycopg2 import extensions

from wsqueue.core import fork
from wsqueue.errors import DatabaseError, TransactionError
from wsqueue.messaging import drivers
from wsqueue.messaging.transactions.announcer import Announcer
from wsqueue.messaging.transactions.guard import Guard, ignored_error, watched
from wsqueue.postgres.connections import READ_ONLY
from wsqueue.postgres.database import Database
from wsqueue.postgres.supervised import opening_cursor
from wsqueue.postgres.transaction_connection import TransactionConnection

_IDLE = extensions.TRANSACTION_STATUS_IDLE
_make_cursor = extensions.connection.cursor
_CURSOR = watched(opening_cursor(extensions.cursor))


class GuardedConnection:
    """A psycopg2 connection that cannot end its transaction, and that is dead with its cursors once that has ended."""

    __slots__ = ("__weakref__", "_guard")

    def __init__(self, guard: PooledGuard):
        self._guard = guard

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._guard.live(), name)

    def cursor(self, name: str | None = None, cursor_factory: Any = None, **options: Any) -> Any:
        return self._guard.cursor(name, cursor_factory, **options)

    def wsqueue_unwrap(self) -> Any:
        return self._guard.live()

    @property
    def closed(self) -> int:
        return int(self._guard.raw.closed) if self._guard.attached else 1

    def __enter__(self) -> NoReturn:
        self._guard.live()
        self._guard.refuse("`with conn`")

    def __exit__(self, *_: object) -> None:
        """Never reached, but Python looks for it first."""


class PooledGuard(Guard):
    """The pool's connections ask their ``supervisor`` for cursors, and before they end a transaction."""

    def __init__(self, raw: Any):
        #: Those of the queues that the transaction has published to.
        self.announcers: set[Announcer] = set()
        self._cursors: set[weakref.ref[Any]] = set()  # much cheaper than a WeakSet
        self.attach(raw)
        raw.supervisor = self

    def check(self) -> None:
        raw = self.raw
        if self.ended is not None or (raw.opening is None and raw.get_transaction_status() == _IDLE):
            super().check()

    def live(self) -> Any:
        if self.raw.supervisor is not self:
            raise TransactionError("this connection's transaction has ended, and the connection with it")
        return self.raw

    def cursor(self, name: str | None = None, cursor_factory: Any = None, **options: Any) -> Any:
        kind = _CURSOR if cursor_factory is None else watched(opening_cursor(cursor_factory))
        cursor = _make_cursor(self.live(), name, kind, **options)
        self._cursors.add(weakref.ref(cursor, self._cursors.discard))
        return cursor

    def release(self) -> None:
        if self.raw.supervisor is self:
            self.detach()
            self.raw.supervisor = None
            for reference in self._cursors.copy():
                if (cursor := reference()) is not None:
                    with suppress(psycopg2.Error):
                        cursor.close()


class PooledTransaction:
    """Begins on a connection that was taken from the pool, and gives that back. ``opening`` is SQL to run first."""

    may_skip_commit = False

    def __init__(self, database: Database, connection: TransactionConnection, opening: str, *, may_defer: bool = True):
        self._database = database
        self._connection = connection
        self._lock = threading.Lock()  # guards _ours: the connection is returned to the pool or abandoned, not both
        self._ours = True
        try:
            connection.begin(opening, may_defer=may_defer)
        except BaseException:
            connection.close()
            self._give_back()
            raise
        self.guard = PooledGuard(connection.raw)
        self.guard.identity, self.guard.one_snapshot = connection.identity, connection.one_snapshot
        self.conn = GuardedConnection(self.guard)

    def commit(self, acknowledge: Callable[[Guard], str] | None = None) -> bool:
        """Commit, with the SELECT that ``acknowledge`` gives. Returns whether that ran. After an error, roll back."""
        fork.notice()
        guard = self.guard
        if self._connection.raw is not guard.raw:
            raise TransactionError("a transaction cannot be carried into a forked child")
        guard.check()
        try:
            unused = guard.raw.opening is not None
            closing = "" if acknowledge is None or unused or guard.has_only_read() else acknowledge(guard)
            guard.release()
            if guard.announcers:
                self._commit_and_announce(closing, tuple(guard.announcers))
            else:
                self._connection.commit(closing)
        except psycopg2.Error as error:
            raise ignored_error(error) from None
        self._give_back()
        return bool(closing)

    def _commit_and_announce(self, closing: str, announcers: tuple[Announcer, ...]) -> None:
        connection, began = self._connection, time.monotonic()
        due = [each.call for each in announcers if began >= each.quiet_until]
        connection.commit(f"{closing}; SELECT {', '.join(due)}" if due else closing)
        now = time.monotonic()
        if late := [each.call for each in announcers if each.committed(each.call in due, began, now)]:
            try:
                connection.begin(f"SELECT {', '.join(late)}")
                connection.commit("")
            except (psycopg2.Error, DatabaseError):  # the transaction has committed, and a poll finds its messages
                connection.close()

    def rollback(self, error: BaseException) -> BaseException:
        """Returns the error by which a handler is to be judged."""
        fork.notice()
        try:
            self.guard.release()
            if drivers.sqlstate(error) == READ_ONLY and self._connection.server_is_read_only():
                self.guard.server_read_only = True
                self._connection.close()  # only a new connection leads to the new primary
            self._connection.rollback()
        finally:
            self._give_back()
        return self.guard.explain(error)

    def abandon(self) -> None:
        """End the transaction from another thread, while the thread that runs it is stuck."""
        with self._lock:
            if self._ours:
                self._ours = False
                self._connection.cut()
                self._database.transactions.abandon(self._connection)

    def _give_back(self) -> None:
        with self._lock:
            ours, self._ours = self._ours, False
        if ours:
            self._database.transactions.release(self._connection)
        else:
            self._connection.close()
