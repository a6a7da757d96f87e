"""Keeps a thread from waiting for a lock that its own transaction holds.

``rewind``, ``redrive``, ``retry_now`` and ``discard`` keep their queue locked until the caller's transaction ends. An
action that commits by itself, such as ``resume``, waits for that lock on another connection. Called inside that
transaction, it would wait for ever, and PostgreSQL cannot see that deadlock.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import NamedTuple

from wsqueue.errors import DatabaseUnavailable, TransactionError
from wsqueue.postgres.connections import Params, Row
from wsqueue.postgres.database import Database

_LOCK_TIMEOUT = "2s"
_IS_OPEN = "SELECT NOT pg_visible_in_snapshot(%s::xid8, pg_current_snapshot())"


class _Locks(NamedTuple):
    database_id: int
    transaction: str
    queues: frozenset[str]


_latest: ContextVar[_Locks | None] = ContextVar("wsqueue_locks", default=None)


def note(database: Database, transaction: str, queue: str) -> None:
    """Record that this thread has locked the queue in that transaction."""
    latest = _latest.get()
    earlier = latest.queues if latest is not None and latest[:2] == (id(database), transaction) else frozenset()
    _latest.set(_Locks(id(database), transaction, earlier | {queue}))


def locked_queues(database: Database) -> frozenset[str]:
    """Those that this thread has locked in a transaction that is still open."""
    latest = _latest.get()
    if latest is None or latest.database_id != id(database):
        return frozenset()
    if database.query(_IS_OPEN, [latest.transaction])[0][0]:
        return latest.queues
    _latest.set(None)
    return frozenset()


def query(database: Database, sql: str, params: Params) -> list[Row]:
    """Run a statement that commits by itself. It may wait for a lock for any time, unless this thread holds one."""
    if not locked_queues(database):
        return database.query(sql, params, timeout=None)
    try:
        return database.query(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'; {sql}", params, timeout=None)
    except DatabaseUnavailable as error:
        if "lock timeout" not in str(error):
            raise
        raise TransactionError(
            "this commits by itself, and would wait for ever for a lock that a rewind, redrive, retry_now or discard"
            " holds in this thread's open transaction; call it after that has committed"
        ) from None
