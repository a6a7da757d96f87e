"""Connections, and what their failures mean.

wsqueue's own statements use an :class:`InternalConnection`, which drives libpq without blocking in it. That gives each
statement a deadline and lets Ctrl-C through, even when the server is frozen. Users' transactions get the
connection in ``transaction_connection``.
"""

from __future__ import annotations

import re
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import psycopg2
from psycopg2 import extensions

from wsqueue.core import fork, selector
from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.errors import DatabaseError, DatabaseUnavailable
from wsqueue.postgres.connector import Connector
from wsqueue.postgres.dsn import Dsn

Params = Sequence[Any] | dict[str, Any] | None
Row = tuple[Any, ...]
Hook = Callable[[], None] | None

TIMEOUT = 30.0
#: The SQLSTATE of a write on a server that a failover has demoted. Only a new connection leads to the new primary.
READ_ONLY = "25006"
#: See :func:`quote_long_texts`.
LONG_TEXT = 4096

_LONGEST_STATEMENT = 2e6  # seconds: near the most that statement_timeout takes
# The functions rely on a fresh snapshot after each lock, whatever the database's default is.
_READ_COMMITTED = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
_SENDING = (extensions.POLL_WRITE,)
_BUSY = (extensions.POLL_WRITE, extensions.POLL_READ)

# SQLSTATEs that are worth a retry: a broken connection, a read-only server, a deadlock, exhausted resources,
# a lock timeout, a cancelled statement or a shutdown, an I/O error, and an internal error, as poolers report theirs.
_TRANSIENT = ("08", READ_ONLY, "25P03", "40", "53", "55P03", "57", "58", "XX000")


class SqlError(DatabaseError):
    """The server refused a statement. ``code`` is its SQLSTATE."""

    def __init__(self, text: str, code: str = ""):
        super().__init__(text)
        self.code = code


class LockTimeout(DatabaseUnavailable):
    """A statement has waited too long for a lock."""


def translate(error: psycopg2.Error, where: object) -> DatabaseError:
    """wsqueue's error for the driver's. Only the first line is kept, because the details quote data."""
    text = error.diag.message_primary or str(error).strip().partition("\n")[0]
    if error.pgcode is None or error.pgcode.startswith(_TRANSIENT):
        return (LockTimeout if error.pgcode == "55P03" else DatabaseUnavailable)(f"{where} is unavailable: {text}")
    return SqlError(f"{where} refused a statement: {text}", error.pgcode)


def literal(text: str | None) -> str:
    """Text as a constant in SQL. It holds no quote, dot or percent sign, so no later step can misread it."""
    if text is None:
        return "NULL"
    return "E'" + re.sub(r"[^\w\x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text) + "'"


def id_array(ids: Iterable[int] | None) -> str | None:
    """The literal of a ``bigint[]``, which the server reads much faster than a list of parameters."""
    return None if ids is None else "{" + ",".join(map(str, ids)) + "}"


def next_transaction(dsn: Dsn) -> str:
    """SQL by which a query commits its statements so far, and goes on in a new transaction with the usual timeout."""
    opening = f"{_READ_COMMITTED}; {_take_role(dsn)}SET LOCAL statement_timeout = {TIMEOUT * 1000 + 1000:.0f}"
    return f"BEGIN; COMMIT; {opening}"  # a lone COMMIT would log a warning


def _take_role(dsn: Dsn, scope: str = "LOCAL") -> str:
    """SQL that takes the DSN's role, if it has one."""
    return "" if dsn.role is None else f"SET {scope} role = {literal(dsn.role)}; "


def interrupt_until_ended(thread: threading.Thread, interrupt: Callable[[], None]) -> None:
    """Wait up to a second for a thread that was told to end, and keep interrupting its waits for the database."""
    for _ in range(20):  # a single interruption would miss a connection that is just being opened
        interrupt()
        thread.join(0.05)
        if not thread.is_alive():
            return


class _LongText:
    """A value in dollar quotes, which are several times quicker to write than escapes."""

    def __init__(self, text: str):
        self._text = text

    @classmethod
    def of(cls, text: str) -> _LongText | str:
        """The text as it is, if it is short or cannot be quoted in this way."""
        return cls(text) if len(text) > LONG_TEXT and "$" not in text and "\0" not in text else text

    def __conform__(self, protocol: object) -> _LongText:
        return self

    def getquoted(self) -> bytes:
        return b"$$%b$$" % self._text.encode()


def quote_long_texts(params: Params) -> Params:
    """The same values, in a form that a psycopg2 connection in UTF-8 sends more quickly."""
    if isinstance(params, dict):
        return {name: _LongText.of(each) if type(each) is str else each for name, each in params.items()}
    return params and [_LongText.of(each) if type(each) is str else each for each in params]


class Statement:
    """SQL and its values. Quoting depends on the connection, so the values are quoted again for a new one."""

    def __init__(self, sql: str, params: Params = None):
        self._parts = sql, quote_long_texts(params)
        self._text = b""
        self._quoted_for: Any = None

    def text(self, cursor: Any) -> bytes:
        if cursor.connection is not self._quoted_for:
            self._text, self._quoted_for = cursor.mogrify(*self._parts), cursor.connection
        return self._text


class BaseConnection(ABC):
    """A connection that opens when it is needed, and again after it broke. For one thread at a time."""

    def __init__(self, dsn: Dsn):
        self.dsn = dsn
        self.raw: Any = None  # psycopg2's connection, while there is one
        self._connector: Connector | None = None  # while one is being opened
        self._role_sql = _take_role(dsn)
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        connector, self._connector = self._connector, None
        if connector is not None:
            connector.disown()
        raw, self.raw = self.raw, None
        if raw is not None:
            with suppress(psycopg2.Error, OSError):
                fork.disown(raw.fileno())

    @abstractmethod
    def open(self, deadline: Deadline) -> None:
        """Connect now, when there is no connection."""

    def close(self) -> None:
        fork.notice()
        raw, self.raw = self.raw, None
        if raw is not None:
            raw.close()

    def cut(self) -> None:
        """Break the connection from another thread, so that whatever waits on it fails now."""
        if (connector := self._connector) is not None:
            connector.interrupt()
        raw = self.raw
        if raw is not None:
            with suppress(psycopg2.Error, OSError), socket.socket(fileno=socket.dup(raw.fileno())) as twin:
                raw.fileno()  # raises if it was closed meanwhile, when the number may be another socket's
                twin.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        """Raise wsqueue's error for the driver's, and drop the connection unless it is known to be in good order."""
        if not isinstance(error, psycopg2.Error):
            self.close()
            raise error
        translated = translate(error, self.dsn)
        if isinstance(translated, DatabaseUnavailable):
            self.close()
        raise translated from None

    @contextmanager
    def _connecting(self) -> Iterator[Connector]:
        self._connector = Connector(self.dsn)
        try:
            yield self._connector
        finally:
            self._connector = None


class InternalConnection(BaseConnection):
    """A connection for wsqueue's own statements. Each :meth:`query` is one transaction and one round trip.

    :param explain: gets the SQLSTATE of each refusal and the seconds that are left, and may raise a clearer error.
    """

    def __init__(self, dsn: Dsn, explain: Callable[[str, float], None] | None = None):
        super().__init__(dsn)
        self._explain = explain
        self._opening = f"{_READ_COMMITTED}; {self._role_sql}".encode()
        self._cursor: Any = None  # of the statement under way
        self._state: int = extensions.POLL_OK  # what the driver last said about that statement

    def open(self, deadline: Deadline) -> None:
        with self._translating_errors():
            self._connect(deadline)

    def query(self, sql: str, params: Params = None, *, timeout: float | None = TIMEOUT) -> list[Row]:
        """Run the statements, commit, and return the last one's rows."""
        return self.run(Statement(sql, params), Deadline(timeout))

    def run(self, statement: Statement, deadline: Deadline, sent: Hook = None, sending: Hook = None) -> list[Row]:
        """The same. ``sent`` is called while the server works, and ``sending`` is as for :meth:`send`."""
        self.send(statement, deadline, sending)
        if sent is not None:
            try:
                sent()
            except BaseException:
                self.close()  # or its next user would get this statement's answer
                raise
        return self.receive(deadline)

    def bind(self, sql: str, params: Params) -> Statement:
        """Get a large statement ready for :meth:`send`, while the server may still be busy with the one before."""
        statement = Statement(sql, params)
        if self.raw is not None:
            statement.text(self.raw.cursor())
        return statement

    def send(self, statement: Statement, deadline: Deadline, sending: Hook = None) -> None:
        """The first half of :meth:`query`. The caller may do other work while the server does this.

        A thread that ``sending`` wakes gets the GIL just as the statement goes out.
        """
        try:
            if not self._usable():
                self._connect(deadline)
            self._cursor = self.raw.cursor()
            # A server that waits for a lock does not notice that we have given up, so it gets the deadline too.
            milliseconds = int(deadline.left(_LONGEST_STATEMENT) * 1000) + 1000
            timeout = b"SET LOCAL statement_timeout = %d; " % milliseconds
            text = b"".join((self._opening, timeout, statement.text(self._cursor)))
            if sending is not None:
                sending()
            self._cursor.execute(text)
            self._poll_while(_SENDING, self.raw.poll(), deadline)
        except BaseException as error:
            self._fail_statement(error, deadline)

    def receive(self, deadline: Deadline) -> list[Row]:
        try:
            self._poll_while(_BUSY, self._state, deadline)
            cursor, self._cursor = self._cursor, None
            rows: list[Row] = [] if cursor.description is None else cursor.fetchall()
            return rows
        except BaseException as error:
            self._fail_statement(error, deadline)

    def _fail_statement(self, error: BaseException, deadline: Deadline) -> NoReturn:
        try:
            self._fail(error)
        except SqlError as refusal:
            if self._explain is not None:
                self._explain(refusal.code, deadline.left())
            raise

    def run_without_transaction(self, sql: str, deadline: Deadline) -> None:
        """Run one statement that no transaction may hold, such as ``CREATE INDEX CONCURRENTLY``."""
        if self.dsn.role is None:
            return self._run_alone(sql, deadline)
        self._run_alone(_take_role(self.dsn, "SESSION"), deadline)
        try:
            return self._run_alone(sql, deadline)
        finally:
            if self.raw is not None:
                self._run_alone("RESET role", deadline)

    def _run_alone(self, sql: str, deadline: Deadline) -> None:
        with self._translating_errors():
            if not self._usable():
                self._connect(deadline)
            self._cursor = self.raw.cursor()
            self._cursor.execute(sql)
            self._state = self.raw.poll()
        self.receive(deadline)

    def _usable(self) -> bool:
        """Whether the idle connection is still good. A server that has hung up makes its socket readable."""
        fork.notice()
        if self.raw is not None and (self.raw.closed or selector.is_ready(self.raw.fileno(), selector.READ, 0)):
            self.close()
        return self.raw is not None

    def _connect(self, deadline: Deadline) -> None:
        with self._connecting() as connector:
            self.raw = connector.asynchronous(deadline)

    def _poll_while(self, states: Container[int], state: int, deadline: Deadline) -> None:
        while state in states:
            event = selector.READ if state == extensions.POLL_READ else selector.WRITE
            while not selector.is_ready(self.raw.fileno(), event, deadline.left(LONGEST_WAIT)):
                if deadline.passed:
                    raise DatabaseUnavailable(f"{self.dsn} did not answer in time")
            state = self.raw.poll()
        self._state = state


class PinnedConnection(InternalConnection):
    """A connection that does not reconnect, for LISTEN or a transaction of several round trips."""

    _opened = False

    def _usable(self) -> bool:
        if self._opened and self.raw is None:
            raise DatabaseUnavailable(f"the connection to {self.dsn} was lost")
        opened, self._opened = self._opened, True
        return opened

    def notifications(self, timeout: float) -> set[str] | None:
        """Wait for notifications and return their payloads, or None after a silence of ``timeout``."""
        if not self.raw.notifies and not selector.is_ready(self.raw.fileno(), selector.READ, timeout):
            return None
        with self._translating_errors():
            self.raw.poll()
        payloads = {notification.payload for notification in self.raw.notifies}
        self.raw.notifies.clear()
        return payloads
