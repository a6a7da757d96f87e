"""The transaction of one call of a handler, which also removes that call's messages."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseUnavailable, TransactionError
from wsqueue.messaging import codec, drivers
from wsqueue.messaging.consumer.batch import ClaimedBatch
from wsqueue.messaging.consumer.history import kept_argument
from wsqueue.messaging.row import ID
from wsqueue.messaging.transactions import Begin, ForeignTransaction, PooledTransaction
from wsqueue.messaging.transactions.guard import Guard
from wsqueue.postgres.connections import Row, id_array, literal
from wsqueue.postgres.database import Database

_id_of = itemgetter(ID)
_NEVER = Deadline(None)


class Progress:
    """What a worker has finished in the lines that it has in hand."""

    def __init__(self) -> None:
        self.committed: Row | None = None  # the first message of its latest transaction
        self.done: list[Row] = []  # without a transaction, since then


class Attempt:
    """``rows`` are the messages that the handler gets. No transaction is open until :attr:`conn` is asked for."""

    #: Seconds that do not count toward ``handler_timeout``.
    excused = 0.0
    #: Whether the call has returned or timed out.
    over = False
    tag: int | None = None
    transaction: PooledTransaction | ForeignTransaction | None = None

    def __init__(self, database: Database, batch: ClaimedBatch, rows: Sequence[Row], progress: Progress):
        self.database = database
        self.rows = rows
        self.started = time.monotonic()
        self._claim = batch.claim
        self._claims = batch.claims
        self._progress = progress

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
            connection = self.database.transactions.acquire(_NEVER)
        finally:
            self.excused = time.monotonic() - asked
        self.transaction = PooledTransaction(self.database, connection, opening)

    def _new_tag(self) -> int:
        self.tag = self._claims.lease.new_tag()  # first, so that abandon() either sees it or is seen
        if self.over:
            raise TransactionError("the delivery has ended or timed out, and its connection with it")
        return self.tag

    def commit(self) -> None:
        """Commit the open transaction, together with the removal of the messages.

        If it was never used, or was read-only, :attr:`transaction` becomes None: the messages have yet to be removed.
        """
        if (transaction := self.transaction) is None:
            return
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
        elif (
            transaction.may_skip_commit
            and self.database.query(
                f"SELECT wsqueue.is_unfinished(%s, {self._locate(self.rows[0])})", [self._claims.queue]
            )[0][0]
        ):
            raise TransactionError("transaction= ended without committing; Session.begin commits, for example")

    def _acknowledgement(self, guard: Guard) -> str:
        """The SELECT that removes the messages, as the transaction's last statement."""
        claims, progress, me = self._claims, self._progress, self._claims.consumer_sql
        if len(self.rows) == 1 and not (
            self._claim.entries or progress.done or progress.committed or claims.keep or guard.one_snapshot
        ):
            return f"{claims.ack_sql}'{self.rows[0][ID]}')"
        handled = f"'{id_array(map(_id_of, self.rows))}'"
        before = f"'{id_array(map(_id_of, progress.done))}', {self._locate(progress.committed)}"
        kept = self._kept() if claims.keep else "NULL"
        if not guard.one_snapshot:
            return f"{claims.ack_sql}{handled}, {before}, {self._packed()}, {kept})"
        claims.takes_entries = False
        [(places,)] = self.database.query(f"SELECT wsqueue.locate_for_ack({me}, {handled}, {before}, {kept})")
        return self.database.sql(
            f"SELECT wsqueue.ack_located({me}, {handled}, {literal(places)}, {self._packed()}, {kept})"
        )

    def _kept(self) -> str:
        known, ids = self._claim.results, [row[ID] for row in (*self.rows, *self._progress.done)]
        return literal(kept_argument(self._claims.keep, {each: known[each] for each in ids if each in known}))

    def _locate(self, row: Row | None) -> str:
        """The message's id and that of the entry that it came in, as two arguments."""
        if row is None:
            return "NULL, NULL"
        return f"{row[ID]}, {self._claim.entry_of(row) or 'NULL'}"

    def _packed(self) -> str:
        """The argument of ``wsqueue.write_receipts``. It holds only numbers and two names."""
        if not self._claim.entries:
            return "NULL"
        by_entry: dict[int, list[int]] = {}
        for row in (*self.rows, *self._progress.done):
            if entry := self._claim.entry_of(row):
                by_entry.setdefault(entry, []).append(row[ID])
        receipts = [{"entry": entry, "ids": ids} for entry, ids in sorted(by_entry.items())]
        return f"'{codec.dumps_plain(receipts)}'" if receipts else "NULL"

    def rollback(self, error: BaseException) -> BaseException:
        """Roll back, and return the error by which the call is to be judged."""
        transaction = self.transaction
        if transaction is not None:
            error = transaction.rollback(error)
        if self.tag is not None and (transaction is None or transaction.guard.raw.closed):
            # The connection is lost, and the server may keep the transaction and its locks for hours.
            self._claims.abandoned_tags.append(self.tag)
        return error

    def abandon(self) -> None:
        """End the transaction from another thread."""
        self.over = True
        if self.tag is not None:
            self._claims.abandoned_tags.append(self.tag)
        if self.transaction is not None:
            self.transaction.abandon()
