"""One call of a handler, and the transaction that it may begin."""

from __future__ import annotations

import math
import time
from collections import deque
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseUnavailable, TransactionError
from wsqueue.messaging import drivers
from wsqueue.messaging.consumer.claims import Lease, array
from wsqueue.messaging.row import ID
from wsqueue.messaging.transactions import Begin, ForeignTransaction, PooledTransaction
from wsqueue.postgres.connections import Row
from wsqueue.postgres.database import Database

_REMAINS = "SET LOCAL enable_seqscan = off; SELECT 1 FROM wsqueue.message WHERE id = %s"


class Attempt:
    """``rows`` go to the handler, and ``rest`` are the groups that the same worker has in hand for later."""

    __slots__ = ("_database", "excused", "lease", "over", "rest", "rows", "started", "tag", "transaction")

    def __init__(self, database: Database, lease: Lease, rows: list[Row], rest: deque[list[Row]], started: float):
        self._database = database
        self.lease = lease
        self.rows = rows
        self.rest = rest
        self.started = started
        self.excused = 0.0  # seconds that do not count toward handler_timeout
        self.over = False
        self.tag: int | None = None
        self.transaction: PooledTransaction | ForeignTransaction | None = None

    @property
    def conn(self) -> Any:
        if self.transaction is None and not self.over:
            self.begin(None)
        if self.transaction is None or self.over:
            raise TransactionError("the delivery has ended or timed out, and its connection with it")
        return self.transaction.conn

    def begin(self, foreign: Begin | None) -> None:
        self.tag = self.lease.new_tag()
        opening = f"SELECT pg_advisory_xact_lock_shared({self.tag})"
        if foreign is not None:
            self.transaction = ForeignTransaction(self._database, opening, foreign)
        else:
            # Other handlers have the connections. Waiting for them takes what it takes, and is not this one's fault.
            asked, self.excused = time.monotonic(), math.inf
            try:
                session = self._database.transactions.acquire(Deadline(None))
            finally:
                self.excused = time.monotonic() - asked
            self.transaction = PooledTransaction(self._database, session, opening)

    def commit(self, earlier: list[int]) -> None:
        """Commit the open transaction, with the removal of the messages and of the ``earlier`` ones of their lines."""
        assert self.transaction is not None
        if self.over:
            raise TransactionError("the handler timed out")
        handled = array([row[ID] for row in self.rows])
        try:
            self.transaction.commit(f"SELECT wsqueue.finish({self.lease.id}, '{array(earlier)}', '{handled}')")
        except DatabaseUnavailable as error:
            # This counts against the message, for it may be the handler's doing, as by a timeout on idle transactions.
            raise TransactionError(f"the connection was lost before or during the commit: {error}") from None
        except Exception as error:
            if drivers.sqlstate(error) == "WQ001":
                raise DatabaseUnavailable("the lease on the message was lost, so its transaction rolled back") from None
            raise
        # Someone else's context manager can roll back without a word.
        if isinstance(self.transaction, ForeignTransaction) and self._database.query(_REMAINS, (self.rows[0][ID],)):
            raise TransactionError("transaction= ended without committing; Session.begin commits, for example")

    def abandon(self) -> None:
        """End the transaction from another thread."""
        self.over = True
        if self.tag is not None:
            self.lease.abandoned_tags.append(self.tag)
        if self.transaction is not None:
            self.transaction.abandon()
