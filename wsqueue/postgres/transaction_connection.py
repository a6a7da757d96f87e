"""The pooled connection on which a user's transaction runs, and its reset for the next user."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import psycopg2
from psycopg2 import extensions

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError
from wsqueue.postgres.connections import BaseConnection, literal, translate

#: Whether the server can only read, as after a failover. A user's SET TRANSACTION READ ONLY does not change this.
SERVER_READ_ONLY = "pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool"
#: Whether the whole transaction reads from one snapshot: it is repeatable read or serializable.
ONE_SNAPSHOT = "current_setting('transaction_isolation') NOT LIKE 'read %'"

# What the driver and a pooler have set on a new connection. RESET ALL would undo that too.
_INITIAL_STATE = f"""
SELECT session_user::text, current_setting('role'), {ONE_SNAPSHOT}, ARRAY(
    SELECT ARRAY[name, current_setting(name)] FROM pg_settings WHERE source = 'session' AND name !~ '^transaction_'
)
"""

# The reset is DISCARD ALL, less DISCARD PLANS. It travels with the COMMIT, so it costs no round trip, and a pooler
# cannot give the server's connection to someone else first. The part that could fail comes before the COMMIT, and after
# the deferred triggers, which must run with the user's role and temporary tables.
_BEFORE_COMMIT = (
    "SET CONSTRAINTS ALL IMMEDIATE; CLOSE ALL; DISCARD TEMP; DISCARD SEQUENCES; DEALLOCATE ALL; UNLISTEN *;"
    " RESET SESSION AUTHORIZATION; SET role = {role}"
)
_AFTER_COMMIT = "RESET ALL; {settings} SELECT pg_advisory_unlock_all()"
_ROLLBACK = "ROLLBACK; DISCARD SEQUENCES; DEALLOCATE ALL; SELECT pg_advisory_unlock_all()"  # it undoes the rest


def _supervised(name: str) -> Any:
    method = getattr(extensions.connection, name)

    def call(self: SupervisedConnection, *args: Any, **options: Any) -> Any:
        if self.supervisor is not None:
            self.supervisor.refuse(f"{name}()")
        return method(self, *args, **options)

    return call


class SupervisedConnection(extensions.connection):
    """psycopg2's connection. While it has a ``supervisor``, that makes its cursors and refuses commit and the like."""

    supervisor: Any = None

    def cursor(self, *args: Any, **options: Any) -> Any:
        make = super().cursor if self.supervisor is None else self.supervisor.cursor
        return make(*args, **options)

    commit, rollback, close, reset = map(_supervised, ("commit", "rollback", "close", "reset"))
    set_session, set_isolation_level = map(_supervised, ("set_session", "set_isolation_level"))
    set_client_encoding = _supervised("set_client_encoding")  # which rolls back


class TransactionConnection(BaseConnection):
    """A connection for a user's transaction: an ordinary psycopg2 one, on which everything works as they know it.

    Transactions begin and end in SQL, so that ``BEGIN`` and ``COMMIT`` share a round trip with the statements beside
    them. psycopg2 believes all along that it is inside one transaction, and so sends no ``BEGIN`` of its own.
    """

    #: The session's user and role, as every transaction finds them.
    identity = ("", "none")
    #: Whether the default isolation level is repeatable read or serializable.
    one_snapshot = False

    def open(self, deadline: Deadline) -> None:
        """It blocks in the driver, so the DSN's ``connect_timeout`` applies and the deadline does not."""
        with self._translating_errors():
            self._connect()

    def begin(self, sql: str) -> None:
        fork.notice()
        if self.raw is not None:
            promptly = Deadline(1)
            try:
                self._cursor.execute("BEGIN; " + sql)
                return
            except psycopg2.Error as error:
                self.close()
                if promptly.passed:  # one that died while idle fails at once, and is worth replacing
                    raise translate(error, self.dsn) from None
        with self._translating_errors():
            self._connect()
            self._cursor.execute("BEGIN; " + sql)

    def _connect(self) -> None:
        try:
            self.raw = psycopg2.connect(self.dsn.conninfo, connection_factory=SupervisedConnection)
        except psycopg2.Error as error:
            raise self._unreachable(error) from None
        self._cursor = self.raw.cursor()
        self._cursor.execute(_INITIAL_STATE)
        user, role, self.one_snapshot, settings = self._cursor.fetchone()
        self._cursor.execute("COMMIT")
        self.identity = user, role
        self._before_commit = _BEFORE_COMMIT.format(role=literal(role))
        again = "".join(f"SELECT set_config({literal(name)}, {literal(value)}, false);" for name, value in settings)
        self._after_commit = _AFTER_COMMIT.format(settings=again)

    def commit(self, sql: str) -> None:
        """Run ``sql`` under the initial role, commit, and reset the session.

        What the server refuses is the user's doing, and stays the driver's own error.
        """
        try:
            self._cursor.execute(f"{self._before_commit}; {sql}; COMMIT; {self._after_commit}")
        except psycopg2.Error as error:
            if self.raw.closed:
                self.close()
                raise translate(error, self.dsn) from None
            raise

    def server_is_read_only(self) -> bool:
        """Roll back, and ask the same server. If it does not answer, it cannot write either."""
        if self.raw is not None:
            with suppress(DatabaseError), self._translating_errors():
                self._cursor.execute(f"ROLLBACK; BEGIN; SELECT {SERVER_READ_ONLY}")
                return bool(self._cursor.fetchone()[0])
        return True

    def rollback(self) -> None:
        if self.raw is not None:
            with suppress(DatabaseError), self._translating_errors():
                self._cursor.execute(_ROLLBACK)
