"""Transactions that wsqueue ends and users write in: ``broker.transaction()``, and a handler's."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NoReturn

import psycopg2
from psycopg2 import extensions

from wsqueue.core import fork
from wsqueue.core.scope import Scope
from wsqueue.errors import TransactionError
from wsqueue.messaging import drivers
from wsqueue.postgres.connections import READ_ONLY, SqlError, TransactionConnection
from wsqueue.postgres.database import Database

Begin = Callable[[], AbstractContextManager[Any]]

# The server itself refuses any commit but ours, however it is asked for: see wsqueue.refuse_commit.
_GUARD = "DECLARE wsqueue_guard NO SCROLL CURSOR WITH HOLD FOR SELECT wsqueue.refuse_commit()"
_UNGUARD = "CLOSE wsqueue_guard"
# Begins a transaction in which every statement fails, and which nobody can commit.
_DOOM = "BEGIN; DO $$ BEGIN RAISE 'the transaction was ended early; leave commit and rollback to wsqueue'; END $$"


def _end(run: Callable[[str], object], sql: str) -> None:
    """Run the last statements of a transaction, and say why if they are refused."""
    try:
        run(sql)
    except Exception as error:
        match drivers.sqlstate(error):
            case "25P02":
                raise TransactionError(
                    "an SQL error was caught and ignored, so the transaction cannot commit"
                ) from None
            case "34000":
                raise TransactionError(
                    "the transaction was ended early; leave commit and rollback to wsqueue"
                ) from None
        raise


@contextmanager
def savepoint(raw: Any) -> Iterator[None]:
    """Undo the block's work, and no more, if it raises."""
    drivers.execute(raw, "SAVEPOINT wsqueue")
    try:
        yield
        _end(functools.partial(drivers.execute, raw), "RELEASE wsqueue")
    except BaseException:
        with suppress(Exception):  # the block's error is the one to show
            drivers.execute(raw, "ROLLBACK TO wsqueue; RELEASE wsqueue")
        raise


@functools.lru_cache(maxsize=32)
def _watchful(kind: Any) -> Any:
    """A cursor class that notices when SQL has ended the transaction, after which each statement would commit."""

    def execute(self: Any, *args: Any, **options: Any) -> Any:
        try:
            return kind.execute(self, *args, **options)
        finally:
            if not self.closed and self.connection.get_transaction_status() == extensions.TRANSACTION_STATUS_IDLE:
                self.connection.cursor().execute(_DOOM)

    return type(kind.__name__, (kind,), {"execute": execute})


class GuardedConnection:
    """A psycopg2 connection that cannot end its transaction, and that is dead with its cursors once that has ended."""

    __slots__ = ("__weakref__", "_cursors", "_raw")

    def __init__(self, raw: Any):
        self._raw = raw
        self._cursors: set[weakref.ref[Any]] = set()  # much cheaper than a WeakSet

    def __getattr__(self, name: str) -> Any:
        if self._raw is None and not name.startswith("__"):
            raise TransactionError("this connection's transaction has ended, and the connection with it")
        return getattr(self._raw, name)

    def cursor(self, name: str | None = None, cursor_factory: Any = None, **options: Any) -> Any:
        make = self.__getattr__("cursor")
        cursor = make(name, _watchful(cursor_factory or self._raw.cursor_factory or extensions.cursor), **options)
        self._cursors.add(weakref.ref(cursor, self._cursors.discard))
        return cursor

    @property
    def closed(self) -> int:
        return 1 if self._raw is None else int(self._raw.closed)

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise TransactionError(
            "wsqueue ends this transaction: return to commit it, or raise to roll it back."
            " Its connection refuses commit, rollback, close and `with`"
        )

    commit = rollback = close = reset = set_session = set_isolation_level = __enter__ = __exit__ = _refuse

    def invalidate(self) -> None:
        self._raw = None
        for reference in self._cursors.copy():
            if (cursor := reference()) is not None:
                with suppress(psycopg2.Error):
                    cursor.close()


class PooledTransaction(Scope):
    """A transaction on a pooled session, which it gives back. ``opening`` is SQL to run at its start."""

    def __init__(self, database: Database, session: TransactionConnection, opening: str):
        self.database = self._database = database
        self._session = session
        self._lock = threading.Lock()  # guards _ours: the session goes back to the pool or is written off, not both
        self._ours = True
        try:
            self._session.begin(database.sql(f"{opening}; {_GUARD}"))
        except BaseException as error:
            self._session.close()
            self._give_back()
            if isinstance(error, SqlError):
                database.raise_if_too_old(error.code)
            raise
        self._raw = self._session.raw
        self._conn = GuardedConnection(self._raw)

    @property
    def conn(self) -> GuardedConnection:
        return self._conn

    def commit(self, closing: str = "") -> None:
        """Run ``closing`` and commit. After an error, call :meth:`rollback`."""
        fork.notice()
        if self._session.raw is not self._raw:
            raise TransactionError("a transaction cannot be carried into a forked child")
        self.conn.invalidate()
        _end(self._session.commit, self._database.sql(f"{_UNGUARD}; {closing}"))
        self._give_back()

    def rollback(self, error: BaseException) -> None:
        fork.notice()
        try:
            self.conn.invalidate()
            if drivers.sqlstate(error) == READ_ONLY:
                self._session.close()
            self._session.rollback()
        finally:
            self._give_back()

    def abandon(self) -> None:
        """End it from another thread, while its own is stuck."""
        with self._lock:
            if self._ours:
                self._ours = False
                self._session.cut()
                self._database.transactions.abandon(self._session)

    def _give_back(self) -> None:
        with self._lock:
            ours, self._ours = self._ours, False
        if ours:
            self._database.transactions.release(self._session)
        else:
            self._session.close()


class ForeignTransaction:
    """A transaction that a consumer's ``transaction=`` begins and ends."""

    def __init__(self, database: Database, opening: str, begin: Begin):
        self._database = database
        self._manager: AbstractContextManager[Any] | None = begin()
        self.conn = self._manager.__enter__()
        try:
            raw = drivers.unwrap(self.conn)
            if not drivers.in_transaction(raw):
                raise TransactionError("transaction= yielded a connection in autocommit mode, outside a transaction")
            drivers.execute(raw, database.sql(f"{opening}; {_GUARD}"))
        except BaseException as error:
            self.rollback(error)
            raise

    def commit(self, closing: str = "") -> None:
        # Unwrapped anew, because a session whose handler ended its transaction has let go of the first connection.
        raw = drivers.unwrap(self.conn)
        _end(functools.partial(drivers.execute, raw), self._database.sql(f"{_UNGUARD}; {closing}"))
        self._exit(None)

    def rollback(self, error: BaseException) -> None:
        with suppress(Exception):  # the handler's error is the one to keep
            self._exit(error)

    def abandon(self) -> None:
        """Nothing to do here: the connection is not ours to cut, and the server ends the transaction by its tag."""

    def _exit(self, error: BaseException | None) -> None:
        manager, self._manager = self._manager, None
        if manager is not None:
            manager.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]
