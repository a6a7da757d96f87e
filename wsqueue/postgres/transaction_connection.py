"""The pooled connection on which a user's transaction runs, and its reset for the next user."""

from __future__ import annotations

import math
import time
from contextlib import suppress

import psycopg2

from wsqueue.core import selector
from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError
from wsqueue.postgres.connections import BaseConnection, literal, translate
from wsqueue.postgres.supervised import SupervisedConnection

#: Whether the server can only read, as after a failover. A user's SET TRANSACTION READ ONLY does not change this.
SERVER_READ_ONLY = "pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool"

# What the driver and a pooler have set on a new connection. RESET ALL would undo that too.
_INITIAL_STATE = """
SELECT session_user::text, current_setting('role'), current_setting('transaction_isolation') NOT LIKE 'read %', ARRAY(
    SELECT ARRAY[name, current_setting(name)] FROM pg_settings WHERE source = 'session' AND name !~ '^transaction_'
)
"""

# The reset is DISCARD ALL, less DISCARD PLANS. It travels with the COMMIT, so it costs no round trip, and a pooler
# cannot give the server's connection to someone else first. The part that could fail comes before the COMMIT, and after
# the deferred triggers, which must run with the user's role and temporary tables.
_BEFORE_COMMIT = (
    "SET CONSTRAINTS ALL IMMEDIATE; CLOSE ALL; DISCARD TEMP; DEALLOCATE ALL; UNLISTEN *;"
    " RESET SESSION AUTHORIZATION; SET role = {role}"
)
# The SELECT is not last, or the driver would spend time on describing its result.
_AFTER_COMMIT = "RESET ALL; {settings} SELECT pg_advisory_unlock_all(); DISCARD SEQUENCES"
_ROLLBACK = "ROLLBACK; DISCARD SEQUENCES; DEALLOCATE ALL; SELECT pg_advisory_unlock_all()"  # it undoes the rest

# For this many seconds after its last commit, a connection is taken to be alive without a check. That is shorter than a
# transaction, during which it can die unnoticed anyway.
_TRUSTED_FOR = 0.001
# And for this many, if its socket shows no hang-up.
_TRUSTED_IF_SILENT_FOR = 1.0


class TransactionConnection(BaseConnection):
    """A connection for a user's transaction: an ordinary psycopg2 one, on which everything works as they know it.

    Transactions begin and end in SQL, so that ``BEGIN`` and ``COMMIT`` share a round trip with the statements beside
    them. psycopg2 believes all along that it is inside one transaction, and so sends no ``BEGIN`` of its own.
    """

    #: The session's user and role, as every transaction finds them.
    identity = ("", "none")
    #: Whether the default isolation level is repeatable read or serializable.
    one_snapshot = False

    _committed_at = -math.inf

    def open(self, deadline: Deadline) -> None:
        """It blocks in the driver, so the DSN's ``connect_timeout`` applies and the deadline does not."""
        with self._translating_errors():
            self._connect()

    def begin(self, sql: str, *, may_defer: bool = False) -> None:
        """Begin a transaction with ``sql``. With ``may_defer``, that can wait for the first statement.

        It is sent at once if the connection may be dead, because that can be replaced only before the user has it, and
        if ``sql`` takes the snapshot of the whole transaction.
        """
        if self.raw is not None:
            if may_defer and not self.one_snapshot and self._seems_alive():
                self.raw.opening = self._begin + sql
                return
            promptly = Deadline(1)
            try:
                self._cursor.execute(self._begin + sql)
                return
            except psycopg2.Error as error:
                self.close()
                if promptly.passed:  # one that died while idle fails at once, and is worth replacing
                    raise translate(error, self.dsn) from None
        with self._translating_errors():
            self._connect()
            self._cursor.execute(self._begin + sql)

    def _seems_alive(self) -> bool:
        idle = time.monotonic() - self._committed_at
        if self.raw.closed or idle > _TRUSTED_IF_SILENT_FOR:
            return False
        return idle < _TRUSTED_FOR or not selector.ready({self.raw.fileno(): selector.READ}, 0)

    def _connect(self) -> None:
        with self._connecting() as connector:
            self.raw = connector.blocking(SupervisedConnection)
        self._cursor = self.raw.cursor()
        self._cursor.execute(_INITIAL_STATE)
        user, role, self.one_snapshot, settings = self._cursor.fetchone()
        self._cursor.execute("COMMIT")
        self.identity = user, self.dsn.role or role
        self._begin = f"BEGIN; {self._role_sql}"
        self._before_commit = f"{_BEFORE_COMMIT.format(role=literal(role))}; {self._role_sql}".rstrip("; ")
        again = "".join(f"SELECT set_config({literal(name)}, {literal(value)}, false);" for name, value in settings)
        self._after_commit = _AFTER_COMMIT.format(settings=again)

    def commit(self, sql: str) -> None:
        """Run ``sql`` under the initial role, commit, and reset the session.

        What the server refuses is the user's doing, and stays the driver's own error.
        """
        if self._cancel_opening():
            return
        try:
            self._cursor.execute(f"{self._before_commit}; {sql}; COMMIT; {self._after_commit}")
            self._committed_at = time.monotonic()
        except psycopg2.Error as error:
            if self.raw.closed:
                self.close()
                raise translate(error, self.dsn) from None
            raise

    def server_is_read_only(self) -> bool:
        """Roll back, and ask the same server. If it does not answer, it cannot write either."""
        if self.raw is not None:
            self._cancel_opening()
            with suppress(DatabaseError), self._translating_errors():
                self._cursor.execute(f"ROLLBACK; BEGIN; SELECT {SERVER_READ_ONLY}")
                return bool(self._cursor.fetchone()[0])
        return True

    def _cancel_opening(self) -> bool:
        """Returns whether the transaction never reached the server."""
        opening, self.raw.opening = self.raw.opening, None
        return opening is not None

    def rollback(self) -> None:
        if self.raw is not None and not self._cancel_opening():
            with suppress(DatabaseError), self._translating_errors():
                self._cursor.execute(_ROLLBACK)
