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
from wsqueue.messaging.transactions.guard import Guard
from wsqueue.postgres.connections import Row, literal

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
        if foreign is not None:
            self.transaction = ForeignTransaction(self.database, foreign, self._new_tag)
            return
        # A wait for other handlers to give back the pool's connections is not this handler's fault.
        opening = f"SELECT pg_advisory_xact_lock_shared({self._new_tag()})"
        asked, self.excused = time.monotonic(), math.inf
        try:
            connection = self.database.transactions.acquire(Deadline(None))
        finally:
            self.excused = time.monotonic() - asked
        self.transaction = PooledTransaction(self.database, connection, opening)

    def _new_tag(self) -> int:
        self.tag = self.assignment.claims.lease.new_tag()  # first, so that abandon() either sees it or is seen
        if self.over:
            raise TransactionError("the delivery has ended or timed out, and its connection with it")
        return self.tag

    def commit(self) -> None:
        """Commit the open transaction, together with the removal of the messages.

        If it was never used, or was read-only, :attr:`transaction` becomes None: the messages have yet to be removed.
        """
        transaction = self.transaction
        assert transaction is not None
        if self.over:
            raise TransactionError("the handler timed out")
        try:
            acknowledged = transaction.commit(self._acknowledgement)
        except DatabaseUnavailable as error:
            if not (transaction.guard.raw and transaction.guard.raw.closed):
                raise
            # This counts against the message, for it may be the handler's doing, as by a timeout on idle transactions.
            raise TransactionError(f"the connection was lost before or during the commit: {error}") from None
        except Exception as error:
            if drivers.sqlstate(error) == "WQ001":
                raise DatabaseUnavailable("the lease on the message was lost, so its transaction rolled back") from None
            raise
        if not acknowledged:
            self.transaction = None
        elif transaction.may_skip_commit and self.database.query(_REMAINS, (self.rows[0][ID],)):
            raise TransactionError("transaction= ended without committing; Session.begin commits, for example")

    def _acknowledgement(self, guard: Guard) -> str:
        """The SELECT that removes the messages, as the transaction's last statement."""
        assignment = self.assignment
        me, handled = assignment.claims.lease.id, array([row[ID] for row in self.rows])
        earlier, previous = (array([row[ID] for row in rows]) for rows in (assignment.done, assignment.committed[:1]))
        arguments = f"{me}, '{handled}', '{earlier}', '{previous}'"
        if not guard.one_snapshot:
            return str(self.database.sql(f"SELECT wsqueue.ack_in_transaction({arguments})"))
        [(places,)] = self.database.query(f"SELECT wsqueue.locate_for_ack({arguments})")
        return str(self.database.sql(f"SELECT wsqueue.ack_located({me}, '{handled}', {literal(places)})"))

    def rollback(self, error: BaseException) -> BaseException:
        """Roll back, and return the error by which the call is to be judged."""
        transaction = self.transaction
        if transaction is not None:
            error = transaction.rollback(error)
        if self.tag is not None and (transaction is None or transaction.guard.raw.closed):
            # The connection is lost, and the server may keep the transaction and its locks for hours.
            self.assignment.claims.abandoned_tags.append(self.tag)
        return error

    def abandon(self) -> None:
        """End the transaction from another thread."""
        self.over = True
        if self.tag is not None:
            self.assignment.claims.abandoned_tags.append(self.tag)
        if self.transaction is not None:
            self.transaction.abandon()
