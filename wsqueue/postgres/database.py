"""The handle on one schema in one database."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from functools import partial

from wsqueue.core import checks
from wsqueue.core.deadline import Deadline
from wsqueue.postgres import migrate as migrations
from wsqueue.postgres.connections import TIMEOUT, InternalConnection, Params, Row, TransactionConnection
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.listener import Listener
from wsqueue.postgres.pool import Pool


class Database:
    """Connects on first use, and prepares the schema then.

    Users' transactions draw on ``transactions``, and single statements on a pool of their own. Whatever must not wait
    for either brings its own :meth:`connection` or :meth:`pool`.
    """

    def __init__(self, dsn: Dsn, *, schema: str, pool_size: int, migrate: bool, listen_dsn: Dsn | None = None):
        if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", checks.name("schema", schema)):
            raise ValueError(
                "schema must be at most 63 lower-case letters, digits and underscores,"
                f" and begin with neither a digit nor 'pg_', not {schema!r}"
            )
        self.dsn = dsn
        self.schema = schema
        self.transactions = Pool(lambda: TransactionConnection(dsn), checks.integer("pool_size", pool_size))
        self.listener = Listener(listen_dsn or dsn, schema)
        self._pools: weakref.WeakSet[Pool[InternalConnection]] = weakref.WeakSet()
        self._statements = self.pool(pool_size)
        self._may_migrate = migrate
        self._prepared = False

    def connection(self) -> InternalConnection:
        """A connection outside the pools, not yet open. The caller closes it."""
        return InternalConnection(self.dsn)

    def pool(self, size: int) -> Pool[InternalConnection]:
        """A pool for one user alone, whose connections close with the others."""
        pool = Pool(partial(InternalConnection, self.dsn), size)
        self._pools.add(pool)
        return pool

    def sql(self, text: str) -> str:
        """SQL that names ``wsqueue.``, for this handle's schema."""
        return migrations.qualify(text, self.schema)

    def query(
        self,
        sql: str,
        params: Params = None,
        *,
        timeout: float | None = TIMEOUT,
        via: InternalConnection | None = None,
        sent: Callable[[], None] | None = None,
    ) -> list[Row]:
        """Run SQL in a transaction of its own, over ``via`` or a pooled connection, and return its last rows.

        Raises ``DatabaseUnavailable`` when trying again may help, and else another ``DatabaseError``.
        """
        deadline = Deadline(timeout)
        connection = via or self._statements.acquire(deadline)
        try:
            if not self._prepared:
                self._prepare(connection, deadline, self._may_migrate)
            return connection.query(self.sql(sql), params, timeout=deadline.left(), sent=sent)
        finally:
            if via is None:
                self._statements.release(connection)

    def prepare(self) -> None:
        """Get the schema ready for a statement that goes over someone else's connection."""
        if not self._prepared:
            self.query("SELECT 1")

    def migrate(self) -> None:
        connection = self.connection()
        try:
            self._prepare(connection, Deadline(None), True)
        finally:
            connection.close()

    def _prepare(self, connection: InternalConnection, deadline: Deadline, migrate: bool) -> None:
        # Threads that get here together need no lock: the database has one.
        migrations.prepare(connection, self.schema, deadline, migrate=migrate)
        self._prepared = True

    def close(self) -> None:
        self.transactions.close()
        for pool in list(self._pools):
            pool.close()
