"""Keeps a thread from waiting for a lock that its own transaction holds.

``rewind``, ``redrive``, ``retry_now`` and ``discard`` keep their queue locked until the caller's transaction ends. An
action that commits by itself, such as ``resume``, waits for that lock on another connection. Called inside that
transaction, it would wait for ever, and PostgreSQL cannot see that deadlock.
"""

from __future__ import annotations

from contextvars import ContextVar

from wsqueue.errors import TransactionError
from wsqueue.postgres.connections import LockTimeout, Params, Row
from wsqueue.postgres.database import Database

_LOCK_TIMEOUT = "2s"
_STILL_OPEN = (
    "SELECT xid FROM unnest(%s::text[]) xid WHERE NOT pg_visible_in_snapshot(xid::xid8, pg_current_snapshot())"
)
_MOST_TRANSACTIONS = 64  # those that have ended are found only when someone asks, so the earliest are forgotten

# The locked queues, by the id of the Database and the transaction. Contexts share a dict, so it is never changed.
_locks: ContextVar[dict[tuple[int, str], frozenset[str]] | None] = ContextVar("wsqueue_locks", default=None)


def note(database: Database, transaction: str, queue: str) -> None:
    """Record that this thread has locked the queue in that transaction."""
    locks = dict(list((_locks.get() or {}).items())[-_MOST_TRANSACTIONS:])
    holder = id(database), transaction
    locks[holder] = locks.pop(holder, frozenset()) | {queue}
    _locks.set(locks)


def locked_queues(database: Database) -> frozenset[str]:
    """Those that this thread has locked in transactions that are still open."""
    locks = _locks.get() or {}
    transactions = [transaction for database_id, transaction in locks if database_id == id(database)]
    if not transactions:
        return frozenset()
    still_open = [(id(database), transaction) for (transaction,) in database.query(_STILL_OPEN, [transactions])]
    _locks.set(
        {holder: queues for holder, queues in locks.items() if holder[0] != id(database) or holder in still_open}
    )
    return frozenset(queue for holder in still_open for queue in locks[holder])


def query(database: Database, sql: str, params: Params) -> list[Row]:
    """Run a statement that commits by itself. It may wait for a lock for any time, unless this thread holds one."""
    if not locked_queues(database):
        return database.query(sql, params, timeout=None)
    try:
        return database.query(f"SET LOCAL lock_timeout = '{_LOCK_TIMEOUT}'; {sql}", params, timeout=None)
    except LockTimeout:
        raise TransactionError(
            "this commits by itself, and would wait for ever for a lock that a rewind, redrive, retry_now or discard"
            " holds in this thread's open transaction; call it after that has committed"
        ) from None
