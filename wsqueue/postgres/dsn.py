"""Where a database is and how to log in, as users say it: once, or through a function."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from psycopg2.extensions import make_dsn

from wsqueue.core import checks
from wsqueue.core.deadline import Deadline
from wsqueue.core.service import start_thread
from wsqueue.errors import DatabaseUnavailable
from wsqueue.postgres import dsn_syntax
from wsqueue.postgres.addresses import CHECK_INTERVAL
from wsqueue.postgres.dsn_syntax import Options

#: The most seconds that a connection waits for a dsn function.
FUNCTION_TIMEOUT = 30.0
_NEVER = Deadline(None)

# A peer that vanished is noticed within half a minute, also in the middle of a statement.
_DEFAULTS = {
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "fallback_application_name": "wsqueue",
}


class Login(NamedTuple):
    """What one new connection needs."""

    text: str
    options: Options  # libpq's, with our defaults
    connect_timeout: float


class _FunctionCall:
    """A user's function cannot be interrupted, so it runs on a thread that can be left behind."""

    def __init__(self, function: Callable[[], object]):
        self.deadline = Deadline(FUNCTION_TIMEOUT)
        self.answer: Future[object] = Future()
        self.pid = os.getpid()  # a forked child does not have the thread
        context = contextvars.copy_context()

        def work() -> None:
            try:
                self.answer.set_result(context.run(function))
            except BaseException as error:
                self.answer.set_exception(error)

        try:
            start_thread("resolver", work)
        except RuntimeError:  # no thread starts while the interpreter exits
            work()

    @property
    def under_way(self) -> bool:
        return self.pid == os.getpid() and not self.answer.done() and not self.deadline.passed


class Dsn:
    """A checked DSN, or a function that gives one. ``str()`` names the server and the database, and is safe to log.

    :param role: the role that every transaction takes. A pooler refuses one among the start-up options.
    :param example: an answer of the function, by which ``str()`` names the server until the first connection.
    """

    def __init__(self, dsn: Any, argument: str = "dsn", *, role: str | None = None, example: str | None = None):
        self.role = role
        #: The host, address and port that last gave a connection. They are tried first.
        self.last_reached: object = None
        self._argument = argument
        self._function = checks.function(argument, dsn) if callable(dsn) else None
        self._overdue: _FunctionCall | None = None  # the latest call that someone has given up waiting for
        self._latest = None
        if not callable(dsn) or example is not None:
            self._latest = _login(example if callable(dsn) else dsn, argument)

    @classmethod
    def of(cls, dsn: Any, argument: str = "dsn") -> Dsn:
        return dsn if isinstance(dsn, Dsn) else cls(dsn, argument)

    def login(self, deadline: Deadline = _NEVER, check: Callable[[], None] = lambda: None) -> Login:
        """Asks the function, if there is one. Its failure counts as an outage, so that services try again.

        ``check()`` is called while that takes time, and may raise.
        """
        if self._function is None:
            assert self._latest is not None
            return self._latest
        call = self._overdue
        if call is None or not call.under_way:  # else a function that hangs would get a thread at every attempt
            call = _FunctionCall(self._function)
        while not wait([call.answer], deadline.left(CHECK_INTERVAL)).done:
            check()
            if deadline.passed or call.deadline.passed:
                self._overdue = call
                raise DatabaseUnavailable(f"the {self._argument} function did not return in time")
        try:
            answer = call.answer.result()
        except Exception as error:
            raise DatabaseUnavailable(f"the {self._argument} function raised {type(error).__name__}") from error
        try:
            self._latest = login = _login(answer, f"what the {self._argument} function returned")
        except (TypeError, ValueError) as error:
            raise DatabaseUnavailable(str(error)) from None
        return login

    @property
    def text(self) -> str:
        """A string for another client to connect with now."""
        login = self.login()
        if self.role is None:
            return login.text
        escaped = self.role.replace("\\", "\\\\").replace(" ", "\\ ")
        return make_dsn(login.text, options=f"{login.options.get('options', '')} -c role={escaped}")

    @property
    def identity(self) -> str | Dsn:
        """DSNs with the same identity lead to the same database. A dsn function is not called for this."""
        return self.text if self._function is None else self

    def __str__(self) -> str:
        options = {} if self._latest is None else self._latest.options
        where = " ".join(f"{part}={options[part]}" for part in ("host", "port", "dbname") if part in options)
        return f"PostgreSQL ({where})" if where else "PostgreSQL"


def _login(dsn: object, argument: str) -> Login:
    text, given = dsn_syntax.read(dsn, argument)
    options = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
    if options.get("port", "").strip("0123456789, "):  # in a URL without its @host, this is the password
        raise ValueError(f"the port in {argument} must be a number")
    if "," in options.get("host", ""):
        options.setdefault("target_session_attrs", "read-write")
    try:
        timeout = max(0, int(options["connect_timeout"])) or checks.MAX_SECONDS
    except ValueError:
        timeout = None  # the error quotes the value
    if timeout is None:
        raise ValueError(f"connect_timeout in {argument} must be a whole number of seconds")
    return Login(text, options, timeout)
