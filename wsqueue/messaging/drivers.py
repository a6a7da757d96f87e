"""Running a statement in a transaction that belongs to someone else, whichever library holds it."""

from __future__ import annotations

import sys
from typing import Any

import psycopg2.extensions

from wsqueue.postgres import steps
from wsqueue.postgres.connections import Params, Row, quote_long_texts
from wsqueue.postgres.supervised import SupervisedConnection, opening_cursor

_IDLE = 0  # libpq's transaction status
_UNWATCHED = opening_cursor(psycopg2.extensions.cursor)  # for a connection with a supervisor


def unwrap(conn: Any) -> Any:
    """The psycopg2 or psycopg connection inside ``conn``. An ORM is made to begin its transaction first."""
    if type(conn) is psycopg2.extensions.connection:
        return conn
    if hasattr(type(conn), "wsqueue_unwrap"):  # message.conn, or what broker.transaction() yields
        return conn.wsqueue_unwrap()
    raw = conn if _is_bare(conn) else _inside(conn)
    if not _is_bare(raw) and (
        not hasattr(getattr(raw, "info", None), "transaction_status") or hasattr(raw, "__aenter__")
    ):
        raise TypeError(
            "conn must lead to PostgreSQL, as a psycopg2 or psycopg connection or cursor, a SQLAlchemy Session or"
            f" Connection, or Django's connection; this {type(conn).__name__} does not"
        )
    if _in_pipeline(raw):
        with raw.pipeline():  # it syncs, and only then is the state of the transaction known
            pass
    return raw


def _is_bare(conn: Any) -> bool:
    """Whether it is a driver's connection, and neither a subclass nor a proxy. Those take longer to recognise."""
    return type(conn) in (psycopg2.extensions.connection, getattr(sys.modules.get("psycopg"), "Connection", None))


def _inside(conn: Any) -> Any:
    if hasattr(conn, "session") and hasattr(conn, "nested"):  # SQLAlchemy's SessionTransaction
        conn = conn.session
    if hasattr(conn, "get_bind"):  # its Session or scoped_session
        conn = conn.connection()
    if hasattr(conn, "exec_driver_sql"):  # its Connection, whose commit() does nothing unless it has begun
        if not conn.in_transaction():
            conn.begin()
        return conn.connection.dbapi_connection
    if hasattr(conn, "ensure_connection"):  # Django's connection
        return _django_connection(conn)
    return getattr(conn, "connection", None) if hasattr(conn, "fetchone") else conn  # a cursor


def _django_connection(wrapper: Any) -> Any:
    """Check the connection's health, which Django does only as it makes one of its own cursors."""
    wrapper.close_if_health_check_failed()
    if wrapper.connection is not None and wrapper.connection.closed and wrapper.autocommit:  # so not in atomic()
        wrapper.close()
    wrapper.ensure_connection()
    return wrapper.connection


def note_failure(raw: Any) -> None:
    """Tell Django, if the connection is one of its own, to check it at the end of the request."""
    if (django := sys.modules.get("django.db")) is not None and sys.modules["django.conf"].settings.configured:
        for wrapper in django.connections.all(initialized_only=True):
            if wrapper.connection is raw:
                wrapper.errors_occurred = True


def _in_pipeline(raw: Any) -> bool:
    return hasattr(raw, "pgconn") and not raw.closed and raw.pgconn.pipeline_status != 0


def in_transaction(raw: Any) -> bool:
    """Whether the next statement becomes part of a transaction that its owner will end."""
    return not raw.autocommit or raw.info.transaction_status != _IDLE


def is_idle(raw: Any) -> bool:
    """Whether the connection is open and has no transaction on the server."""
    return bool(raw.info.transaction_status == _IDLE)


def text_of(statement: Any, cursor: Any) -> str:
    """The text of a statement that was given to a cursor as bytes, or composed with the driver's ``sql`` module."""
    if isinstance(statement, bytes):
        return statement.decode(errors="replace")
    if hasattr(statement, "as_string"):
        return str(statement.as_string(cursor))
    if hasattr(statement, "interpolations"):  # a template string, which psycopg takes from Python 3.14 on
        return " ? ".join(statement.strings)
    return statement if isinstance(statement, str) else ""  # the driver refuses anything else


def for_long_texts(raw: Any, params: Params) -> Params:
    """The values in the form that this connection sends most quickly, if some of them may be long."""
    is_psycopg2 = isinstance(raw, psycopg2.extensions.connection)
    return quote_long_texts(params) if is_psycopg2 and raw.encoding == "UTF8" else params


def execute(raw: Any, sql: str, params: Params = None) -> Row | None:
    """Run statements and return the first row of the last, as a tuple whatever kind of rows the owner prefers."""
    if type(raw) is psycopg2.extensions.connection:
        cursor = psycopg2.extensions.cursor(raw)
    elif isinstance(raw, SupervisedConnection):
        cursor = _UNWATCHED(raw)
    elif hasattr(raw, "row_factory"):
        return _execute_with_psycopg(raw, sql, params)
    else:
        cursor = raw.cursor(cursor_factory=psycopg2.extensions.cursor)
    cursor.execute(sql, params)
    return cursor.fetchone() if cursor.description else None


def _execute_with_psycopg(raw: Any, sql: str, params: Params) -> Row | None:
    psycopg = sys.modules["psycopg"]
    with psycopg.ClientCursor(raw, row_factory=psycopg.rows.tuple_row) as cursor:
        if _in_pipeline(raw):
            # A pipeline takes one statement at a time, and has results only after the sync that ends a block.
            with raw.pipeline():
                for statement in steps.statements(sql):
                    cursor.execute(statement, params)
        else:
            cursor.execute(sql, params)
            while cursor.nextset():
                pass
        row: Row | None = cursor.fetchone() if cursor.pgresult.nfields else None
        return row


def sqlstate(error: BaseException) -> str | None:
    """The server's code for a driver's error, also inside an ORM's."""
    codes = (getattr(each, name, None) for each in (error, error.__cause__) for name in ("pgcode", "sqlstate"))
    return next(filter(None, codes), None)


def is_conflict(error: BaseException) -> bool:
    """Whether PostgreSQL has failed the transaction because of another: a serialization failure, or a deadlock."""
    return sqlstate(error) in ("40001", "40P01")


def is_operational(error: BaseException) -> bool:
    """Whether it is DB-API's ``OperationalError``, or an ORM's: a conflict, a timeout or a lost connection."""
    return is_conflict(error) or any(kind.__name__ == "OperationalError" for kind in type(error).__mro__)
