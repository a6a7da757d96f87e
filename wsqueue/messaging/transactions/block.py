"""``broker.transaction()``: a transaction, or inside another one a savepoint."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from wsqueue.core import scope
from wsqueue.core.deadline import Deadline
from wsqueue.errors import TransactionError
from wsqueue.messaging import drivers
from wsqueue.messaging.transactions.guard import execute_command, ignored_error
from wsqueue.messaging.transactions.joining import scope_of
from wsqueue.messaging.transactions.orphans import Orphans
from wsqueue.messaging.transactions.pooled import PooledTransaction
from wsqueue.postgres.connections import TIMEOUT
from wsqueue.postgres.database import Database


class BlockScope(scope.Scope):
    def __init__(self, database: Database, transaction: PooledTransaction):
        self.database = database
        self._transaction = transaction

    @property
    def conn(self) -> Any:
        return self._transaction.conn


@contextmanager
def block(database: Database, orphans: Orphans, isolation: str | None) -> Iterator[Any]:
    if (outer := scope_of(database)) is not None:
        if isolation is not None:
            raise TransactionError("isolation cannot be chosen inside another transaction or a handler")
        with savepoint(drivers.unwrap(outer.conn)):
            yield outer.conn
        return
    database.prepare()
    orphans.end()
    tag, opening = orphans.opening()
    if isolation is not None:
        opening = f"SET TRANSACTION ISOLATION LEVEL {isolation}; {opening}"
    connection = database.transactions.acquire(Deadline(TIMEOUT))
    transaction = PooledTransaction(database, connection, opening, may_defer=isolation is None)
    try:
        with scope.entered(BlockScope(database, transaction)):
            yield transaction.conn
        transaction.commit()
    except BaseException as error:
        transaction.rollback(error)
        if transaction.guard.raw.closed and isinstance(error, Exception):
            orphans.add(tag)
        raise


@contextmanager
def savepoint(raw: Any) -> Iterator[None]:
    """If the block raises, undo its work and leave the rest of the transaction intact."""
    execute_command(raw, "SAVEPOINT wsqueue")
    try:
        yield
        try:
            execute_command(raw, "RELEASE wsqueue")
        except Exception as error:
            raise ignored_error(error) from None
    except BaseException:
        with suppress(Exception):  # the block's error is the one to show
            execute_command(raw, "ROLLBACK TO wsqueue; RELEASE wsqueue")
        raise
