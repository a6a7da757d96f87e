"""Checking a schema against this version of wsqueue, and running the steps that bring it up to date.

Any number of processes may upgrade a schema at once. Each step holds an advisory lock for its own transaction only, so
it works behind a pooler, and whichever process comes next continues an upgrade that was interrupted. A schema counts as
out of date until the last step has installed the functions, so code of the new version never uses it half upgraded.
"""

from __future__ import annotations

import logging
import time
from contextlib import closing
from dataclasses import dataclass

from wsqueue import version
from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError, DatabaseUnavailable
from wsqueue.postgres import steps
from wsqueue.postgres.connections import TIMEOUT, InternalConnection, PinnedConnection, Row, SqlError

log = logging.getLogger(__name__)

#: The seconds that one step may take, when an upgrade happens on first use.
STEP_TIMEOUT = 3600.0
#: The seconds for which a step is tried again while open transactions keep it from locking a table.
BLOCKED_TIMEOUT = 60.0

_TURN_TIMEOUT = 2  # seconds that a step waits in the server for another session's step; longer waits are by polling
_POLL_INTERVAL = 0.05
_MISSING = ("3F000", "42P01")  # no such schema, no such table
_NOT_PERMITTED = "42501"

_SERVER = "SELECT current_setting('server_version_num')::integer, current_setting('server_encoding')"
# Written so that it also reads the table as it was before migration 8.
_STATE = f"""
{_SERVER}, array_agg(n), max(record ->> 'package_version'), max(record ->> 'oldest_served'), max(record ->> 'digest')
FROM (SELECT n, to_jsonb(m) AS record FROM wsqueue.migration m (n)) migrations
"""
_TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({steps.LOCK})"


class SchemaTooNew(DatabaseError):
    """The schema no longer serves this version of wsqueue."""


@dataclass(frozen=True)
class SchemaState:
    """What ``wsqueue.migration`` says."""

    applied: frozenset[int] = frozenset()
    package_version: str | None = None
    digest: str | None = None

    @property
    def pending(self) -> list[steps.Migration]:
        return [migration for migration in steps.migrations() if migration.number not in self.applied]

    @property
    def current(self) -> bool:
        """Whether this code can use the schema as it is. It uses a later version's functions as they are."""
        return not self.pending and (_later_than_this(self.package_version) or self.digest == steps.digest())


def read_state(connection: InternalConnection, schema: str, timeout: float | None = TIMEOUT) -> SchemaState:
    """One round trip if the schema exists. Raises if the server or the schema cannot serve this version of wsqueue."""
    deadline = Deadline(timeout)
    try:
        [row] = connection.query(steps.qualify(_STATE, schema), timeout=timeout)
    except SqlError as error:
        if error.code not in _MISSING:
            raise
        [row] = connection.query(f"{_SERVER}, NULL, NULL, NULL, NULL", timeout=deadline.left())
    server_version, encoding, applied, package_version, oldest_served, digest = row
    if server_version < 140000:
        raise DatabaseError(f"{connection.dsn} has version {server_version // 10000}; wsqueue needs 14 or later")
    if encoding != "UTF8":
        raise DatabaseError(
            f"{connection.dsn} uses the encoding {encoding}, and wsqueue needs UTF8; use a database that was made with"
            " CREATE DATABASE name ENCODING UTF8 TEMPLATE template0"
        )
    if _later_than_this(oldest_served):
        raise SchemaTooNew(
            f"the schema {schema!r} in {connection.dsn} was upgraded by wsqueue {package_version}, and needs"
            f" {oldest_served} or later; this process runs {version.VERSION}, so upgrade wsqueue and restart it"
        )
    return SchemaState(frozenset(applied or ()), package_version, digest)


def _later_than_this(other: str | None) -> bool:
    return other is not None and [*map(int, other.split("."))] > [*map(int, version.VERSION.split("."))]


class Upgrade:
    """Brings one schema up to date. ``step_timeout`` bounds each step, together with the wait for its turn."""

    def __init__(self, connection: InternalConnection, schema: str, step_timeout: float | None):
        self._connection = connection
        self._schema = schema
        self._step_timeout = step_timeout

    def run(self, state: SchemaState) -> None:
        if state.current:
            return
        started = time.monotonic()
        for migration in state.pending:
            # A new schema has no traffic to protect, and a concurrent build waits for unrelated transactions.
            if migration.transactional or not state.applied:
                self._run_step(steps.migration_step(migration, self._schema, _TURN_TIMEOUT), durable=False)
            else:
                self._run_without_transaction(migration)
        self._run_step(steps.functions_step(self._schema, _TURN_TIMEOUT), durable=True)
        read_state(self._connection, self._schema)  # a later version may have upgraded the schema meanwhile
        log.info("brought the schema %r up to date in %.2f s", self._schema, time.monotonic() - started)

    def _run_step(self, sql: str, *, durable: bool) -> None:
        if not durable:  # the last step's commit flushes those before it
            sql = "SET LOCAL synchronous_commit = off; " + sql
        deadline, blocked = Deadline(self._step_timeout), None
        while True:
            try:
                self._connection.query(sql, timeout=deadline.left())
                return
            except SqlError as error:
                if error.code == steps.UPGRADING:
                    while not self._query(_TRY_LOCK)[0][0]:
                        self._pause(deadline)
                elif error.code != steps.BLOCKED:
                    advice = "; run `wsqueue migrate` as its owner" if error.code == _NOT_PERMITTED else ""
                    raise SqlError(f"cannot upgrade the schema {self._schema!r}: {error}{advice}", error.code) from None
                elif blocked is None:
                    log.warning("the upgrade of the schema %r waits for open transactions to end", self._schema)
                    blocked = Deadline(BLOCKED_TIMEOUT)
                elif blocked.passed:
                    raise DatabaseUnavailable(
                        f"cannot upgrade the schema {self._schema!r} in {self._connection.dsn}: an open transaction or"
                        " a backup keeps one of its tables locked; try again when that has ended"
                    ) from None

    def _run_without_transaction(self, migration: steps.Migration) -> None:
        """A second connection holds the lock in an idle transaction, which has no snapshot for a build to wait for."""
        deadline = Deadline(self._step_timeout)
        with closing(PinnedConnection(self._connection.dsn)) as holder:
            begin = steps.qualify(
                f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = 0; {_TRY_LOCK}", self._schema
            )
            while not holder.query(begin)[0][0]:
                holder.query("ROLLBACK")
                self._pause(deadline)
            if migration in read_state(self._connection, self._schema).pending:
                for name in migration.concurrent_indexes:
                    self._drop_if_invalid(name, deadline)
                for statement in steps.statements(migration.sql):
                    self._connection.run_without_transaction(steps.qualify(statement, self._schema), deadline)
                holder.query(steps.migration_step(steps.Migration(migration.number, ""), self._schema, _TURN_TIMEOUT))
            holder.query("COMMIT")

    def _drop_if_invalid(self, index: str, deadline: Deadline) -> None:
        invalid = steps.invalid_index(index)
        # The server goes on with a build whose client has died.
        while self._query(f"SELECT 1 FROM pg_stat_progress_create_index WHERE index_relid IN ({invalid})"):
            self._pause(deadline)
        if self._query(invalid):
            drop = steps.qualify(f"DROP INDEX CONCURRENTLY wsqueue.{index}", self._schema)
            self._connection.run_without_transaction(drop, deadline)

    def _query(self, sql: str) -> list[Row]:
        return self._connection.query(steps.qualify(sql, self._schema))

    def _pause(self, deadline: Deadline) -> None:
        if deadline.passed:
            raise DatabaseUnavailable(
                f"another session is still upgrading the schema {self._schema!r} in {self._connection.dsn}"
            )
        time.sleep(_POLL_INTERVAL)
