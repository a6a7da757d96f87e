"""The handle on one schema in one database."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from functools import partial

from wsqueue import checks
from wsqueue.deadline import Deadline
from wsqueue.postgres import migrate as migrations
from wsqueue.postgres.connections import TIMEOUT, Link, Params, Row, Session
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.listener import Listener
from wsqueue.postgres.pool import Pool


class Database:
    """Connects on first use, and prepares the schema then.

    Users' transactions draw on ``sessions``, and single statements on a pool of their own. Whatever must not wait
    for either brings its own :meth:`link` or :meth:`links`.
    """

    def __init__(self, dsn: Dsn, *, schema: str, pool_size: int, migrate: bool, listen_dsn: Dsn | None = None):
        if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", checks.name("schema", schema)):
            raise ValueError(
                "schema must be at most 63 lower-case letters, digits and underscores,"
                f" and begin with neither a digit nor 'pg_', not {schema!r}"
            )
        self.dsn = dsn
        self.schema = schema
        self.sessions = Pool(lambda: Session(dsn), checks.integer("pool_size", pool_size))
        self.listener = Listener(listen_dsn or dsn, schema)
        self._link_pools: weakref.WeakSet[Pool[Link]] = weakref.WeakSet()
        self._links = self.links(pool_size)
        self._may_migrate = migrate
        self._prepared = False

    def link(self) -> Link:
        """A connection outside the pools, not yet open. The caller closes it."""
        return Link(self.dsn)

    def links(self, size: int) -> Pool[Link]:
        """A pool for one user alone, whose connections close with the others."""
        pool = Pool(partial(Link, self.dsn), size)
        self._link_pools.add(pool)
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
        via: Link | None = None,
        sent: Callable[[], None] | None = None,
    ) -> list[Row]:
        """Run SQL in a transaction of its own, over ``via`` or a pooled link, and return the last statement's rows.

        Raises ``DatabaseUnavailable`` when trying again may help, and else another ``DatabaseError``.
        """
        deadline = Deadline(timeout)
        link = via or self._links.take(deadline)
        try:
            if not self._prepared:
                self._prepare(link, deadline, self._may_migrate)
            return link.query(self.sql(sql), params, timeout=deadline.left(), sent=sent)
        finally:
            if via is None:
                self._links.give(link)

    def prepare(self) -> None:
        """Get the schema ready for a statement that goes over someone else's connection."""
        if not self._prepared:
            self.query("SELECT 1")

    def migrate(self) -> None:
        link = self.link()
        try:
            self._prepare(link, Deadline(None), True)
        finally:
            link.close()

    def _prepare(self, link: Link, deadline: Deadline, migrate: bool) -> None:
        # Threads that get here together need no lock: the database has one.
        migrations.prepare(link, self.schema, deadline, migrate=migrate)
        self._prepared = True

    def close(self) -> None:
        self.sessions.close()
        for pool in list(self._link_pools):
            pool.close()
