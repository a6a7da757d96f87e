"""Keeping a user's code from ending a transaction that wsqueue has to end.

For the length of the transaction, a :class:`Guard` replaces the methods that would end it, and gives the connection a
cursor class that shows it each statement before that is sent. All this is in the client, so it holds no snapshot and
no transaction id on the server, and it stops ``"ROLLBACK; INSERT ..."`` before anything has run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from wsqueue.errors import DatabaseUnavailable, Reject, TransactionError
from wsqueue.messaging import drivers
from wsqueue.messaging.transactions.statements import Traits, examine
from wsqueue.postgres import green
from wsqueue.postgres.connections import READ_ONLY, Params, Row, literal
from wsqueue.postgres.supervised import is_stock, takes_prefix

_ONLY_READ = "SELECT current_setting('transaction_read_only')::bool, pg_current_xact_id_if_assigned() IS NULL"
_INVALID_TERMINATION = "2D000"
_COPY = ("copy_expert", "copy_from", "copy_to")  # psycopg2's

_guards: dict[int, Guard] = {}  # by the id of the driver's connection; changed in single dict operations


class TransactionEnded(TransactionError, Reject):
    """User code has ended wsqueue's transaction, or tried to. Another attempt would do the same, so there is none."""

    def __init__(self, how: str, *, escaped: bool = False):
        super().__init__(
            f"{how}, but wsqueue ends this transaction: return to commit it, or raise to roll it back. To recover from"
            " an error, use a savepoint: broker.transaction(), begin_nested() or atomic()"
        )
        #: Whether something may have been committed without the message's removal.
        self.escaped = escaped


class Guard:
    """Watches one transaction, from :meth:`attach` until :meth:`detach`."""

    raw: Any = None  # the driver's connection
    ended: TransactionEnded | None = None  # once set, the transaction can only be rolled back
    server_read_only = False
    one_snapshot = False
    #: The session's user and role under which wsqueue's own statements run.
    identity: tuple[str, str | None] = ("", None)

    #: Whether :meth:`open_with` is worth a try.
    unopened = False

    _role_may_differ = False
    _may_be_read_only = False

    def attach(self, raw: Any) -> None:
        self.raw = raw
        _guards[id(raw)] = self

    @property
    def attached(self) -> bool:
        return _guards.get(id(self.raw)) is self

    def detach(self) -> None:
        """Stop watching the driver's connection."""
        if _guards.get(id(self.raw)) is self:
            del _guards[id(self.raw)]

    def refuse(self, what: str, /, *_: object, **__: object) -> NoReturn:
        self.ended = self.ended or TransactionEnded(f"{what} was called")
        raise self.ended

    def check(self) -> None:
        """Raise if the transaction has been ended."""
        if self.ended is None and drivers.is_idle(self.raw):
            self.ended = TransactionEnded("the transaction was ended early", escaped=True)
        if self.ended is not None:
            raise self.ended

    def before(self, traits: Traits, params: object = None) -> None:
        """Called before each of the user's statements."""
        if traits.ends:
            self.ended = self.ended or TransactionEnded("COMMIT or ROLLBACK was sent as SQL")
        self.check()
        if not traits.plain:
            self._role_may_differ = True
            self._may_be_read_only |= traits.read_only

    def open_with(self, traits: Traits, send: Callable[[str], object]) -> bool:
        """In place of :meth:`before`, have ``send(prefix)`` run the user's statement. Returns False if it has not."""
        return False

    def execute(self, select: str, params: Params = None) -> Row | None:
        """Run one of wsqueue's own SELECTs, which may write, with its own privileges whatever role the user took."""
        self.before(_OWN_STATEMENT)
        if not self._role_may_differ:
            return drivers.execute(self.raw, select, params)
        row = drivers.execute(self.raw, self._with_own_role(select), params)
        return row and row[:-2]

    def _with_own_role(self, select: str) -> str:
        """Privileges are checked as a statement is parsed, so the role is changed by an earlier one."""
        user, role = map(literal, self.identity)
        saved_user, saved_role = (f"current_setting('wsqueue_transaction.{name}')" for name in ("login", "acting_as"))
        return (
            "SELECT set_config('wsqueue_transaction.login', session_user, true),"
            f" set_config('wsqueue_transaction.acting_as', current_setting('role'), true), {_become(user, role)};"
            f" SELECT own.*, {_become(saved_user, saved_role)} FROM ({select} OFFSET 0) own"
        )

    def has_only_read(self) -> bool:
        """Whether the user made the transaction read-only, so that no message can be removed in it."""
        if not self._may_be_read_only:
            return False
        read_only, unwritten = drivers.execute(self.raw, _ONLY_READ) or ()
        if read_only and not unwritten:
            raise TransactionError("the handler wrote and then made its transaction read-only, so it cannot commit")
        return bool(read_only)

    def explain(self, error: BaseException) -> BaseException:
        """The error by which a failed handler is judged."""
        if self.ended is None and drivers.sqlstate(error) == _INVALID_TERMINATION:
            self.ended = TransactionEnded("a procedure or DO block ran COMMIT or ROLLBACK")
        if self.ended is not None:
            # A rollback() that is refused inside `except` must not hide a conflict or an outage, which pass.
            earlier = self.ended.__context__
            if earlier is not None and not self.ended.escaped and drivers.is_operational(earlier):
                return earlier
            if earlier is None and error is not self.ended and error.__context__ is not self.ended:
                self.ended.__context__ = error  # for the dead letter's traceback
            return self.ended
        if self.server_read_only and drivers.sqlstate(error) == READ_ONLY:
            return caused(DatabaseUnavailable("the server is read-only, as after a failover"), error)
        return error


_OWN_STATEMENT = Traits(writes=True)


def _become(user: str, role: str) -> str:
    return (
        f"CASE WHEN session_user <> {user} THEN set_config('session_authorization', {user}, true) END,"
        f" set_config('role', {role}, true)"
    )


def caused(error: Exception, cause: BaseException) -> Exception:
    error.__cause__ = cause
    return error


def untraced(raw: Any) -> Any:
    """The connection inside a tracing library's proxy, which is the one that its cursors know."""
    return getattr(raw, "__wrapped__", raw)


def guard_of(raw: Any) -> Guard | None:
    return _guards.get(id(untraced(raw)))


def execute(raw: Any, select: str, params: Params = None) -> Row | None:
    """Run one of wsqueue's own SELECTs on any connection, guarded or not."""
    guard = guard_of(raw)
    return drivers.execute(raw, select, params) if guard is None else guard.execute(select, params)


def execute_command(raw: Any, sql: str) -> None:
    """Run a statement that needs no privilege, such as SAVEPOINT, as if the user had."""
    if (guard := guard_of(raw)) is not None:
        guard.before(examine(sql))
    drivers.execute(raw, sql)


@functools.lru_cache(maxsize=64)
def watched(kind: Any) -> Any:
    """A subclass of a psycopg2 or psycopg cursor class that shows each statement to its connection's guard."""
    if getattr(kind, "wsqueue_watched", False):
        return kind
    prefixable = kind.execute if is_stock(kind) else None

    def watching(method: Any) -> Any:
        def run(self: Any, *args: Any, **options: Any) -> Any:
            if (guard := _guards.get(id(self.connection))) is not None:
                sql = args[0] if args else options.get("query", options.get("sql", options.get("statement")))
                params = args[1] if len(args) > 1 else options.get("vars", options.get("params"))
                traits = examine(sql if type(sql) is str else drivers.text_of(sql, self))
                shares_trip = guard.unopened and method is prefixable and takes_prefix(self, sql)
                if shares_trip and guard.open_with(traits, lambda prefix: method(self, f"{prefix}{sql}", params)):
                    return None
                guard.before(traits, params)
            return method(self, *args, **options)

        return run

    names = ("execute", "executemany", "copy_expert", "copy", "stream")
    methods = {name: watching(getattr(kind, name)) for name in names if hasattr(kind, name)}
    methods |= {name: _unseen(getattr(kind, name)) for name in ("callproc", "copy_from") if hasattr(kind, name)}
    methods |= {
        name: green.blocking()(methods.get(name) or getattr(kind, name)) for name in _COPY if hasattr(kind, name)
    }
    return type(kind.__name__, (kind,), {**methods, "wsqueue_watched": True})


def _unseen(method: Any) -> Any:
    """For the methods in which psycopg2 composes the statement itself."""

    def run(self: Any, *args: Any, **options: Any) -> Any:
        if (guard := _guards.get(id(self.connection))) is not None:
            guard.before(Traits(writes=True, plain=False))
        return method(self, *args, **options)

    return run


def ignored_error(error: BaseException) -> BaseException:
    """A clearer error for the one with which PostgreSQL refuses to go on in a failed transaction."""
    if drivers.sqlstate(error) == "25P02":
        return TransactionError("an SQL error was caught and ignored, so the transaction cannot commit")
    return error
