"""What differs between the objects that ``transaction=`` can yield: how each connects, and how it can be ended."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from wsqueue.messaging import drivers
from wsqueue.messaging.transactions.foreign_guard import ForeignGuard

_ENDINGS = ("commit", "rollback", "close")


class Orm:
    """No ORM at all: a driver's connection or cursor."""

    #: Set while the context manager commits or rolls back, as it may.
    exiting = False
    #: Called if the transaction's first statement comes only during the commit, as from a ``before_commit`` listener.
    on_late_begin: Callable[[], None] | None = None

    def __init__(self, conn: Any, guard: ForeignGuard):
        self._conn = conn
        self._guard = guard

    def watch(self) -> None:
        """Called before the handler, and connects to nothing."""

    def unwatch(self) -> None:
        """Called after the transaction has ended."""

    def connect(self) -> None:
        """Take the connection now, and attach the guard."""
        self._guard.attach(drivers.unwrap(self._conn), handed_over=True)

    def hand_out(self) -> None:
        """Called when the handler asks for ``message.conn``."""

    def check(self) -> None:
        """Raise if the ORM shows that the handler has ended the transaction."""

    def flush(self) -> None:
        """Send what the ORM has pending, after the handler has returned."""

    def failed_to_connect(self, error: BaseException) -> bool:
        """Whether the handler's error is the ORM's failure to get a connection."""
        return False


class DjangoConnection(Orm):
    def watch(self) -> None:
        connection = self._conn
        set_rollback = functools.partial(self._set_rollback, connection.set_rollback)
        self._guard.replace(connection, {**self._guard.refusals(_ENDINGS), "set_rollback": set_rollback})

    def _set_rollback(self, original: Callable[[bool], None], rollback: bool) -> None:
        if rollback and len(self._conn.savepoint_ids) == 0:  # an inner atomic() may roll back its savepoint
            self._guard.refuse("set_rollback(True)")
        original(rollback)

    def connect(self) -> None:
        self._guard.attach(drivers.unwrap(self._conn))

    def hand_out(self) -> None:
        self._conn.ensure_connection()  # the handler may go straight to its `connection` attribute

    def check(self) -> None:
        if self._conn.closed_in_transaction:
            self._guard.refuse("close()")

    def flush(self) -> None:
        self.check()
        if self._conn.run_on_commit:  # on_commit callbacks must follow the message's removal, so it needs a transaction
            self._conn.ensure_connection()
            self._guard.open()


class SqlAlchemyConnection(Orm):
    def watch(self) -> None:
        self._guard.replace(self._conn, self._guard.refusals(_ENDINGS))

    def connect(self) -> None:
        drivers.unwrap(self._conn)  # which makes it begin
        self._attach(self._conn)
        self._root = self._conn.get_transaction()

    def check(self) -> None:
        if self._conn.get_transaction() is not self._root:
            self._guard.refuse("rollback()")

    def flush(self) -> None:
        self.check()

    def _attach(self, connection: Any) -> None:
        """The transaction objects and a failed flush end the transaction through the pool's proxy of the connection.

        Its methods are replaced, because adding and removing SQLAlchemy's event listeners takes longer than an INSERT.
        """
        guard, proxy = self._guard, connection.connection
        raw = drivers.unwrap(proxy.dbapi_connection)

        def rollback() -> None:
            guard.before_rollback()  # the connection may go back to its pool now
            raw.rollback()

        def commit() -> None:
            rollback()  # SQLAlchemy takes a failed commit for the end, and would return it to the pool still open
            guard.refuse("commit()")

        guard.attach(raw)
        guard.replace(proxy, {"rollback": rollback, "commit": commit})


class SqlAlchemySession(SqlAlchemyConnection):
    def watch(self) -> None:
        session = self._conn
        self._root = session.get_transaction() or session.begin()
        self._guard.replace(session, self._guard.refusals((*_ENDINGS, "reset", "invalidate")))
        _listen_to_sessions()
        _sessions[id(session)] = self

    def unwatch(self) -> None:
        _sessions.pop(id(self._conn), None)

    def connect(self) -> None:
        connection = self._conn.connection()
        if self._guard.raw is None:  # it was connected before it was yielded
            self._attach(connection)

    def flush(self) -> None:
        self.check()
        self._conn.flush()

    def failed_to_connect(self, error: BaseException) -> bool:
        from sqlalchemy import exc

        return isinstance(error, exc.TimeoutError) or (isinstance(error, exc.DBAPIError) and error.statement is None)

    def on_begin(self, session: Any, transaction: Any, connection: Any) -> None:
        if transaction.nested:
            return
        if transaction is not self._root:
            if not self.exiting:  # else it is a later one, as of a teardown function
                self._guard.refuse("rollback()")
        elif self._guard.raw is None and connection.engine is session.get_bind().engine:
            self._attach(connection)
            if self.on_late_begin is not None:
                self.on_late_begin()
                self._guard.release()


_sessions: dict[int, SqlAlchemySession] = {}  # those of running handlers, by id; changed in single dict operations


@functools.cache
def _listen_to_sessions() -> None:
    """One listener for all sessions, because adding and removing one for each takes longer than an INSERT."""
    from sqlalchemy import event, orm

    event.listen(orm.Session, "after_begin", _after_begin)


def _after_begin(session: Any, transaction: Any, connection: Any) -> None:
    if (watched := _sessions.get(id(session))) is not None:
        watched.on_begin(session, transaction, connection)


def adapter(conn: Any, guard: ForeignGuard) -> Orm:
    if hasattr(conn, "session") and hasattr(conn, "nested"):  # SQLAlchemy's SessionTransaction
        conn = conn.session
    if hasattr(conn, "get_bind"):
        return SqlAlchemySession(conn() if hasattr(conn, "registry") else conn, guard)  # a scoped_session has one
    if hasattr(conn, "exec_driver_sql"):
        return SqlAlchemyConnection(conn, guard)
    if hasattr(conn, "ensure_connection"):  # django.db.connection is a proxy, and a bound method shows the real one
        return DjangoConnection(conn.ensure_connection.__self__, guard)
    return Orm(conn, guard)
