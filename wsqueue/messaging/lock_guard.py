"""A rewind keeps its stream and its queue locked until the caller's transaction ends.

An action that commits by itself, such as ``resume``, waits for those locks. Called inside that transaction, it would
wait for ever, and PostgreSQL cannot see that deadlock.
"""

from __future__ import annotations

from contextvars import ContextVar

from wsqueue.errors import DatabaseUnavailable, TransactionError
from wsqueue.postgres.connections import Params, Row
from wsqueue.postgres.database import Database

_LOCK_TIMEOUT = "2s"
_IS_OPEN = "SELECT NOT pg_visible_in_snapshot(%s::xid8, pg_current_snapshot())"

_latest: ContextVar[tuple[int, str] | None] = ContextVar("wsqueue_rewind", default=None)


def rewound_in(database: Database, transaction: str) -> None:
    """Note the transaction of this thread's latest rewind."""
    _latest.set((id(database), transaction))


def query(database: Database, sql: str, params: Params) -> list[Row]:
    """Run a statement that may wait for a lock for any time, unless this thread has a rewind open."""
    latest = _latest.get()
    if latest is None or latest[0] != id(database) or not database.query(_IS_OPEN, latest[1:])[0][0]:
        return database.query(sql, params, timeout=None)
    try:
        return database.query(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'; {sql}", params, timeout=None)
    except DatabaseUnavailable as error:
        if "lock timeout" not in str(error):
            raise
        raise TransactionError(
            "this commits by itself, and would wait for ever for the rewind in this thread's open transaction;"
            " call it after that has committed"
        ) from None
