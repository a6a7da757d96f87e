"""The handle on one schema in one database."""

from __future__ import annotations

import re
import time
import weakref
from functools import partial

from wsqueue.core import checks
from wsqueue.core.deadline import Deadline
from wsqueue.postgres import steps
from wsqueue.postgres.connections import TIMEOUT, Hook, InternalConnection, Params, PinnedConnection, Row, Statement
from wsqueue.postgres.connector import ServerRefused
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.heartbeat import Heartbeat
from wsqueue.postgres.installation import Installation
from wsqueue.postgres.listener import Listener
from wsqueue.postgres.pool import Pool, PoolGroup
from wsqueue.postgres.transaction_connection import TransactionConnection

#: After this many seconds without use, a pooled connection is closed unless it is one of the few that are kept.
IDLE_TIME = 2.0
#: The most connections that an idle worker keeps.
IDLE_CONNECTIONS = 6
# The services open at most one connection in this time, which is about what a new one needs for its first claim.
_SERVICES_PACE = 0.02

#: What a statement goes over: a connection, a pool to borrow one from, or with None the pool for single statements.
Via = InternalConnection | Pool[InternalConnection] | None


def check_schema(schema: str) -> str:
    if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", schema := checks.name("schema", schema)):
        raise ValueError(
            "schema must be at most 63 lower-case letters, digits and underscores,"
            f" and begin with neither a digit nor 'pg_', not {schema!r}"
        )
    return schema


class Database:
    """Connects on first use, and prepares the schema then.

    Users' transactions use the pool ``transactions``, and single statements a pool of their own. Services and upkeep
    use ``services``. That pool has no limit, so that no service waits behind another that is blocked on a lock, and
    each service borrows one connection at a time. ``renewals`` is the heartbeat's connection. Any other user that must
    not wait for these pools gets its own :meth:`connection` or :meth:`pool`.
    """

    def __init__(self, dsn: Dsn, *, schema: str, pool_size: int, migrate: bool, listen_dsn: Dsn | None = None):
        self.dsn = dsn
        self.schema = check_schema(schema)
        checks.integer("pool_size", pool_size)
        group = self._pools = PoolGroup()
        self.installation = Installation(dsn, self.schema, migrate)
        internal = self._new_connection = partial(InternalConnection, dsn, self.installation.raise_if_too_old)
        self.renewals = group.add(Pool(internal, 1, essential=True, group=group))
        self.services = group.add(Pool(internal, None, pace=_SERVICES_PACE, essential=True, group=group))
        self.transactions = self.transaction_pool(pool_size)
        self._statements = self.pool(pool_size)
        self.listener = Listener(listen_dsn or dsn, self.schema)
        self.heartbeat = Heartbeat(weakref.proxy(self))  # no cycle, so that a dropped broker's connections close

    def connection(self) -> InternalConnection:
        """A connection outside the pools, not yet open. The caller closes it."""
        return self._new_connection()

    def pinned_connection(self) -> PinnedConnection:
        """The same for a transaction that takes several round trips."""
        return PinnedConnection(self.dsn, self.installation.raise_if_too_old)

    def pool(self, size: int) -> Pool[InternalConnection]:
        """A pool for one user alone, whose connections close with the others."""
        return self._pools.add(Pool(self._new_connection, size))

    def transaction_pool(self, size: int) -> Pool[TransactionConnection]:
        """The same for transactions. On a full server, the other pools make room for its first connection."""
        return self._pools.add(Pool(partial(TransactionConnection, self.dsn), size, group=self._pools))

    def sql(self, text: str) -> str:
        """SQL that names ``wsqueue.``, for this handle's schema."""
        return steps.qualify(text, self.schema)

    def query(
        self,
        sql: str,
        params: Params = None,
        *,
        timeout: float | None = TIMEOUT,
        via: Via = None,
        sent: Hook = None,
        sending: Hook = None,
    ) -> list[Row]:
        """Run SQL in a transaction of its own, over ``via`` or a pooled connection, and return its last rows.

        Raises ``DatabaseUnavailable`` when trying again may help, and else another ``DatabaseError``.
        ``sending`` is called as the statement goes out, and ``sent`` while the server works. Either is also called
        before any wait for a connection.
        """
        deadline = Deadline(timeout)
        if isinstance(via, InternalConnection):
            pool, connection = None, via
        else:
            pool, connection = self._borrow(via or self._statements, deadline, sent or sending)
        try:
            if not self.installation.ready:
                deadline = self.installation.prepare(connection, deadline)
            return connection.run(Statement(self.sql(sql), params), deadline, sent, sending)
        finally:
            if pool is not None:
                pool.release(connection)

    def _borrow(
        self, pool: Pool[InternalConnection], deadline: Deadline, before_waiting: Hook
    ) -> tuple[Pool[InternalConnection], InternalConnection]:
        """If the pool has no connection and the server refuses it one, borrow from the services instead."""
        may_share = pool is not self.services and pool is not self.renewals
        if not (may_share and pool.refused and self.services.can_serve_caller()):
            try:
                return pool, pool.acquire(deadline, before_waiting)
            except ServerRefused:
                if not (may_share and self.services.can_serve_caller()):
                    raise
        return self.services, self.services.acquire(deadline)

    def prepare(self) -> None:
        """Get the schema ready for a statement that goes over someone else's connection."""
        if not self.installation.ready:
            self.query("SELECT 1")

    def migrate(self) -> None:
        self.installation.migrate()

    def close_unused(self) -> None:
        """Close what a burst of work has left open. Each pool keeps one connection, up to IDLE_CONNECTIONS in all."""
        since = time.monotonic() - IDLE_TIME
        room = IDLE_CONNECTIONS - 3  # the listener's, the heartbeat's, and one for the services
        for pool in self._pools.pools():
            if pool is not self.services and pool is not self.renewals:
                room -= min(room, 1, pool.trim(min(room, 1), since))
        self.services.trim(1 + min(room, 1), since)  # a second one serves a claim that overlaps with the poll

    def close(self) -> None:
        for pool in self._pools.pools():
            pool.close()
