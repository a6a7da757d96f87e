"""One call of a handler, and the transaction that it may begin."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.core.scope import Scope
from wsqueue.errors import DatabaseUnavailable, TransactionError
from wsqueue.messaging import drivers
from wsqueue.messaging.consumer.claims import Claims
from wsqueue.messaging.consumer.lease import array
from wsqueue.messaging.row import ID
from wsqueue.messaging.transactions import Begin, ForeignTransaction, PooledTransaction
from wsqueue.postgres.connections import Row

_REMAINS = "SET LOCAL enable_seqscan = off; SELECT 1 FROM wsqueue.message WHERE id = %s"


class Assignment:
    """The lines that one worker has taken, split into the handler's calls, and how far it has come with them."""

    __slots__ = ("calls", "claims", "committed", "done", "fresh_until", "split")

    def __init__(self, claims: Claims, calls: deque[Sequence[Row]], fresh_until: float):
        self.claims = claims
        self.calls = calls  # those that have not started
        self.fresh_until = fresh_until
        self.split = False  # whether a batch has been halved
        self.committed: Sequence[Row] = ()  # by its latest transaction
        self.done: list[Row] = []  # without a transaction, since then


class Attempt(Scope):
    """The scope of one call. ``rows`` are the messages that the handler gets."""

    #: Seconds that do not count toward ``handler_timeout``.
    excused = 0.0
    #: Whether the call has returned or timed out.
    over = False
    tag: int | None = None
    transaction: PooledTransaction | ForeignTransaction | None = None

    def __init__(self, database: Any, assignment: Assignment, rows: Sequence[Row], started: float):
        self.database = database
        self.assignment = assignment
        self.rows = rows
        self.started = started

    @property
    def conn(self) -> Any:
        if self.transaction is None and not self.over:
            self.begin(None)
        if self.transaction is None or self.over:
            raise TransactionError("the delivery has ended or timed out, and its connection with it")
        return self.transaction.conn

    def begin(self, foreign: Begin | None) -> None:
        self.tag = self.assignment.claims.lease.new_tag()
        opening = f"SELECT pg_advisory_xact_lock_shared({self.tag})"
        if foreign is not None:
            self.transaction = ForeignTransaction(self.database, opening, foreign)
        else:
            # A wait for other handlers to give back the pool's connections is not this handler's fault.
            asked, self.excused = time.monotonic(), math.inf
            try:
                connection = self.database.transactions.acquire(Deadline(None))
            finally:
                self.excused = time.monotonic() - asked
            self.transaction = PooledTransaction(self.database, connection, opening)

    def commit(self) -> None:
        """Commit the open transaction, together with the removal of the messages."""
        assert self.transaction is not None
        if self.over:
            raise TransactionError("the handler timed out")
        assignment = self.assignment
        lists = (array(row[ID] for row in rows) for rows in (self.rows, assignment.done, assignment.committed[:1]))
        try:
            self.transaction.commit(
                "SELECT wsqueue.ack_in_transaction({}, '{}', '{}', '{}')".format(assignment.claims.lease.id, *lists)
            )
        except DatabaseUnavailable as error:
            # This counts against the message, for it may be the handler's doing, as by a timeout on idle transactions.
            raise TransactionError(f"the connection was lost before or during the commit: {error}") from None
        except Exception as error:
            if drivers.sqlstate(error) == "WQ001":
                raise DatabaseUnavailable("the lease on the message was lost, so its transaction rolled back") from None
            raise
        # Someone else's context manager can roll back without raising.
        if isinstance(self.transaction, ForeignTransaction) and self.database.query(_REMAINS, (self.rows[0][ID],)):
            raise TransactionError("transaction= ended without committing; Session.begin commits, for example")

    def rollback(self, error: BaseException) -> None:
        if self.transaction is not None:
            self.transaction.rollback(error)

    def abandon(self) -> None:
        """End the transaction from another thread."""
        self.over = True
        if self.tag is not None:
            self.assignment.claims.abandoned_tags.append(self.tag)
        if self.transaction is not None:
            self.transaction.abandon()
