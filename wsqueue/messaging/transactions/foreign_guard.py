"""The guard for a connection that belongs to the application."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from psycopg2 import extensions

from wsqueue.errors import TransactionError
from wsqueue.messaging import drivers
from wsqueue.messaging.transactions import forecast
from wsqueue.messaging.transactions.guard import Guard, TransactionEnded, untraced, watched
from wsqueue.messaging.transactions.session import STATE, SessionChanges, SessionState
from wsqueue.messaging.transactions.statements import Traits
from wsqueue.postgres.database import Database
from wsqueue.postgres.transaction_connection import SERVER_READ_ONLY

# psycopg2's commit() is in C, and cannot be replaced. So the server refuses it: PostgreSQL runs a cursor WITH HOLD at
# COMMIT, and this one then fails. An open cursor pins a snapshot, so it is declared only before the first write,
# from when the transaction holds back vacuum anyway.
_REFUSAL = "this transaction is committed by wsqueue, when the handler returns"
_ARM = f"DECLARE wsqueue_guard NO SCROLL CURSOR WITH HOLD FOR SELECT current_setting('{_REFUSAL}')"
_IS_ARMED = "SELECT EXISTS (SELECT FROM pg_cursors WHERE name = 'wsqueue_guard')"
_DISARM = "CLOSE wsqueue_guard"

# Either of these tells a transaction from the next, whatever the session's settings. The second needs no result of the
# opening, but RESET ALL clears it. The tag's lock is then the sure sign, though slow to look up.
_STARTED_AT = "extract(epoch FROM now())::text"
_TAG = "current_setting('wsqueue_transaction.tag', true)"
_HAS_LOCK = """SELECT %s IN (
    SELECT classid::int8 << 32 | objid::int8 FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
)"""
# The name of a table cannot even be looked up without the privilege to use its schema.
_MAY_ACKNOWLEDGE = """CASE WHEN has_schema_privilege((parse_ident('wsqueue.message'))[1], 'USAGE')
    THEN has_table_privilege('wsqueue.message'::text, 'DELETE') ELSE false END"""

Methods = dict[str, Callable[..., object]]
_Replaced = tuple[dict[str, Any], Methods, Methods]  # an object's __dict__, what was put there, and what it had


def _replace(target: object, methods: Methods) -> _Replaced:
    attributes = vars(target)
    own = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    return attributes, methods, own


def _restore(replaced: list[_Replaced]) -> None:
    while replaced:
        attributes, methods, own = replaced.pop()
        for name in methods:
            attributes.pop(name, None)
        attributes.update(own)


class ForeignGuard(Guard):
    """It opens the transaction on the server, by taking the tag's lock, no sooner than the first statement."""

    failed_to_open = False

    _changes: SessionChanges | None = None  # from the opening on
    _armed: bool | None = False  # None after a ROLLBACK TO, which drops the cursor if it came after the savepoint
    _handed_over = False
    _sign: tuple[str, str]  # from the opening on: an expression, and its value in this transaction alone
    _state: SessionState | None = None  # as the opening found it, unless the application had run SQL before

    def __init__(self, database: Database, new_tag: Callable[[], int]):
        self._database = database
        self.new_tag: Callable[[], int] | None = new_tag  # None once the transaction has ended
        # A handler's threads may share the connection. Each has this while it opens or arms the transaction.
        self._preparing = threading.RLock()
        self._replaced: list[_Replaced] = []  # methods of the ORM's objects
        self._replaced_in_driver: list[_Replaced] = []  # and of the driver's connection, which are restored earlier

    def attach(self, raw: Any, *, handed_over: bool = False) -> None:
        """``handed_over`` says that the handler gets the driver's own object, and can make cursors of any class."""
        raw = untraced(raw)
        super().attach(raw)
        self._handed_over = handed_over
        self._needs_arming = isinstance(raw, extensions.connection)
        self.unopened = self._needs_arming and not handed_over and self._changes is None
        self._cursor_factory = raw.cursor_factory
        kind: Any = raw.cursor_factory or type(raw.cursor())
        raw.cursor_factory = watched(kind)
        if not self._needs_arming:
            names = ("commit", "rollback", "close") if handed_over else ("commit", "rollback")
            self._replaced_in_driver.append(_replace(raw, self.refusals(names)))

    def detach(self) -> None:
        if self.attached:
            super().detach()
            self.raw.cursor_factory = self._cursor_factory
            _restore(self._replaced_in_driver)

    def release(self) -> None:
        """Undo everything, so that the transaction can be ended."""
        self.detach()
        _restore(self._replaced)

    def replace(self, target: object, methods: Methods) -> None:
        """Replace methods of one object until :meth:`release`."""
        self._replaced.append(_replace(target, methods))

    def refusals(self, names: Iterable[str]) -> Methods:
        """Replacements for methods that would end the transaction."""
        refuse = self.refuse
        return {name: partial(refuse, name + "()") for name in names}

    @property
    def used(self) -> bool:
        """Whether there is a transaction on the server."""
        return self._changes is not None or (self.attached and not drivers.is_idle(self.raw) and not self.raw.closed)

    def open(self, *, arm: bool = False, restarted: bool = False) -> None:
        """``restarted`` says that the transaction has begun on the server, but has run nothing."""
        if self._changes is not None:
            return
        assert self.new_tag is not None
        raw, tag, self.unopened = self.raw, self.new_tag(), False
        self.failed_to_open = not self.used
        if not drivers.in_transaction(raw):
            raise TransactionError("transaction= yielded a connection in autocommit mode, outside a transaction")
        fresh = restarted or drivers.is_idle(raw)  # else the application has run SQL, perhaps SET LOCAL ROLE
        arm = self._needs_arming and (arm or self._handed_over)
        privileged = "'true'" if fresh else f"({self._database.sql(_MAY_ACKNOWLEDGE)})::text"
        # One array, because a driver takes longer to describe a column than to read it.
        sql = f"SELECT ARRAY[{_STARTED_AT}, {STATE}, {privileged}, pg_advisory_xact_lock_shared({tag})::text]"
        [found] = drivers.execute(raw, f"{_ARM}; {sql}" if arm else sql) or ()
        started_at, *values, privileged, _ = found
        state = SessionState(*values)
        if state.read_only == "on":
            [self.server_read_only] = drivers.execute(raw, f"SELECT {SERVER_READ_ONLY}") or ()
        self._opened(tag, state, arm, fresh=fresh, privileged=privileged == "true")
        self._sign, self.failed_to_open = (_STARTED_AT, started_at), False

    def open_with(self, traits: Traits, send: Callable[[str], object]) -> bool:
        """The opening's result cannot come back with the statement's, so this needs a session whose state is known."""
        with self._preparing:
            return self.unopened and self._open_as_forecast(traits, send)

    def _open_as_forecast(self, traits: Traits, send: Callable[[str], object]) -> bool:
        raw = self.raw
        if traits.affects_session or (state := forecast.state_of(raw)) is None or not drivers.is_idle(raw):
            return False
        super().before(traits)
        assert self.new_tag is not None
        tag, self.unopened = self.new_tag(), False
        opening = self._database.sql(forecast.opening(tag, state))
        self._sign = _TAG, str(tag)
        self._opened(tag, state, traits.writes)
        prefix = f"{_ARM}; {opening};\n" if traits.writes else f"{opening};\n"
        try:
            send(prefix)
        except BaseException as error:
            if raw.status == extensions.STATUS_READY:  # the driver has refused the parameters, or its BEGIN has failed
                self._changes, self.failed_to_open = None, bool(raw.closed)
                raise
            if not forecast.has_failed(raw, error, prefix):
                raise
            self._changes = None
            forecast.restart(raw)
            self.open(arm=traits.writes, restarted=True)
            return False
        return True

    def _opened(
        self, tag: int, state: SessionState, armed: bool, *, fresh: bool = True, privileged: bool = True
    ) -> None:
        self.one_snapshot = not state.isolation.startswith("read ")
        self.identity = state.user, state.role if privileged else None
        self._may_be_read_only |= state.read_only == "on"
        self._role_may_differ |= not fresh or self._handed_over
        self._changes = SessionChanges(self.raw, tag, state.restored if fresh else None)
        self._armed, self._state = armed, state if fresh else None

    def committed(self) -> None:
        """The session is as the transaction found it, and likely to stay so until the next one."""
        if self._state is not None and self._needs_arming and not self._handed_over:
            forecast.note(self.raw, self._state)

    def check(self) -> None:
        if self._changes is not None and self.attached:
            if self._handed_over and self._needs_arming and self.raw.closed == 1:  # a lost connection has 2
                self.ended = self.ended or TransactionEnded("close() was called")
            super().check()
        elif self.ended is not None:
            raise self.ended

    def before(self, traits: Traits, params: object = None) -> None:
        with self._preparing:
            super().before(traits, params)
            self.open(arm=traits.writes)
            assert self._changes is not None
            if traits.writes and self._needs_arming and not self._is_armed():
                drivers.execute(self.raw, _ARM)
                self._armed = True
            if traits.to_savepoint and self._armed and not self._handed_over:
                self._armed = None
            if not traits.plain:
                self._changes.before(traits, params)

    def _is_armed(self) -> bool:
        if self._armed is None:
            [self._armed] = drivers.execute(self.raw, _IS_ARMED) or ()
        return bool(self._armed)

    def close(self, acknowledge: Callable[[Guard], str]) -> bool:
        """Make the transaction ready for its commit. Returns whether the message's removal is part of it."""
        if not self.attached:  # SQLAlchemy has rolled back after a failed flush
            raise TransactionError("an SQL error was caught and ignored, so the transaction cannot commit")
        self.open()
        assert self._changes is not None
        # Deferred constraints are checked first, under the handler's own role and settings.
        closing = [*[_DISARM] * self._is_armed(), "SET CONSTRAINTS ALL IMMEDIATE", *self._changes.undo()]
        acknowledging = not self.has_only_read()
        last = f"{acknowledge(self) if acknowledging else 'SELECT NULL'}, {self._sign[0]}"
        if acknowledging and self._role_may_differ:
            last = self._with_own_role(last)
        try:
            _, sign, *_ = drivers.execute(self.raw, "; ".join([*closing, last])) or ()
        except Exception as error:
            if drivers.sqlstate(error) != "34000":  # the guard's cursor has gone
                raise
            self._escaped()
        self._check_same(sign)
        return acknowledging

    def check_on_server(self, error: BaseException) -> None:
        """After a handler's failure, raise if it had ended the transaction by a route that the guard does not see."""
        if _REFUSAL in str(error) and drivers.sqlstate(error) is not None:
            self.ended = self.ended or TransactionEnded("commit() was called")
        self.check()
        if self._changes is not None and self.attached:
            self._check_same((drivers.execute(self.raw, f"SELECT {self._sign[0]}") or ())[0])

    def _check_same(self, found: object) -> None:
        sql, expected = self._sign
        if found != expected and not (sql == _TAG and (drivers.execute(self.raw, _HAS_LOCK, [expected]) or ())[0]):
            self._escaped()

    def _escaped(self) -> NoReturn:
        self.ended = TransactionEnded("the transaction was ended early", escaped=True)
        raise self.ended

    def before_rollback(self) -> None:
        """Remove what a rollback would leave in the session, and detach."""
        if self.attached and self._changes is not None and self._changes.undo_objects:
            with suppress(Exception):  # AND CHAIN keeps a pooler from switching to another server connection
                drivers.execute(self.raw, "; ".join(["ROLLBACK AND CHAIN", *self._changes.undo_objects]))
        self.detach()
