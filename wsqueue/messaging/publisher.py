"""From messages to calls of the SQL function ``wsqueue.store``, and the transaction that each call joins."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime, timedelta
from itertools import chain, islice
from typing import Any

from wsqueue.core import checks, scope
from wsqueue.core.deadline import Deadline
from wsqueue.errors import TransactionError
from wsqueue.events import Events
from wsqueue.messaging import batches, drivers
from wsqueue.messaging.encoder import Encoder
from wsqueue.messaging.message import Publishable
from wsqueue.messaging.middleware import MiddlewareChain
from wsqueue.messaging.row import RecordList
from wsqueue.messaging.settings import BrokerSettings
from wsqueue.messaging.transactions import guard
from wsqueue.messaging.transactions.block import savepoint
from wsqueue.messaging.transactions.joining import scope_of
from wsqueue.messaging.transactions.orphans import Orphans
from wsqueue.postgres.connections import TIMEOUT, PinnedConnection, SqlError, Statement
from wsqueue.postgres.database import Database

Delay = float | timedelta | datetime | None

CHUNK_MESSAGES = 2000
CHUNK_BYTES = 2 * 2**20

Sql = tuple[str, dict[str, Any]]  # and its values


def _due(delay: Delay) -> Sql:
    """SQL for the moment at which the messages are due."""
    if delay is None:
        return "NULL", {}
    if isinstance(delay, datetime):
        checks.optional_moment("delay", delay)
        if (ahead := delay.timestamp() - time.time()) > 0:
            checks.seconds("delay", ahead)
        return "to_timestamp(%(due)s)", {"due": delay.timestamp()}
    seconds = checks.seconds("delay", delay, zero=True)
    if not seconds:
        return "NULL", {}
    return "clock_timestamp() + make_interval(secs => %(due)s)", {"due": seconds}


def _chunks(encoder: Encoder, messages: Iterable[Publishable]) -> Iterator[RecordList]:
    remaining = chain(messages)  # never asks an iterator again once it has ended
    while chunk := encoder.records(remaining, CHUNK_MESSAGES, CHUNK_BYTES):
        yield chunk


def _look_ahead(chunks: Iterator[RecordList]) -> tuple[Iterator[RecordList], bool]:
    """The same chunks, and whether there are several."""
    first = list(islice(chunks, 2))
    return chain(iter(first), chunks), len(first) > 1  # a spent iterator lets go of its list


class Publisher:
    def __init__(self, database: Database, encoder: Encoder, events: Events, settings: BrokerSettings):
        self._database = database
        self._events = events
        self.dedupe_window = float(settings.dedupe_window)
        self._settings = {"notify": bool(settings.notify), "dedupe_window": self.dedupe_window}
        self._connection = settings.connection
        self._require_transaction = settings.require_transaction
        self.orphans = Orphans(database)
        self._encoder = encoder
        self._middleware = MiddlewareChain(settings.middleware)
        self.record = encoder.record

    def arguments(
        self, name: str, records: RecordList, *, brief: bool, may_pack: bool = True, to_stream: bool = False
    ) -> Sql:
        """Five arguments for ``wsqueue.store`` or ``wsqueue.append``. ``brief`` says that it commits at once."""
        expression, fields = batches.to_sql(records, may_pack=may_pack, shared=to_stream)
        values = {"destination": name, "brief": brief, **self._settings, **fields}
        return f"%(destination)s, {expression}, %(dedupe_window)s, %(notify)s, %(brief)s", values

    def publish(
        self,
        messages: Iterable[Publishable],
        queue: str,
        conn: Any,
        delay: Delay,
        declared_in: str | None = None,
        name: str | None = None,
    ) -> tuple[int, int | None]:
        """Store all of the messages or none. Returns how many were no duplicates, and the id of the last of those.

        With ``declared_in``, which is what ``wsqueue.declare_stream`` returned, ``queue`` names a stream. ``name`` is
        that of a single message.
        """
        queue = checks.name("queue", queue)
        due, due_values = _due(delay)
        messages = self._middleware.outgoing(messages, queue)
        chunks, several = _look_ahead(_chunks(self._encoder, messages))
        self.orphans.end()
        raw = self.joined(conn)
        if self._require_transaction and (raw is None or not drivers.in_transaction(raw)):
            raise TransactionError(
                "this publish would commit by itself, and require_transaction=True;"
                " pass conn= with an open transaction, or use broker.transaction()"
            )
        brief = not several and (raw is None or not drivers.in_transaction(raw))

        def statement(chunk: RecordList) -> Sql:
            arguments, values = self.arguments(
                queue, chunk, brief=brief, may_pack=not due_values, to_stream=bool(declared_in)
            )
            if declared_in:
                return f"SELECT * FROM wsqueue.append({arguments}, '{declared_in}')", values
            if name is not None:
                return f"SELECT * FROM wsqueue.store_named({arguments}, {due}, %(name)s)", values | due_values | {
                    "name": name
                }
            return f"SELECT * FROM wsqueue.store({arguments}, {due})", values | due_values

        statements = map(statement, chunks)
        if raw is not None:
            results = self._in_their_transaction(raw, statements, several)
        elif several:
            results = self._in_own_transaction(statements)
        else:
            results = [self._database.query(*each)[0] for each in statements]
        stored = sum(count for count, _ in results)
        self._events.emit("message.published", **{"stream" if declared_in else "queue": queue}, count=stored)
        return stored, results[-1][1] if results else None

    def execute(self, conn: Any, select: str, values: dict[str, Any]) -> Any:
        """Run one SELECT, for however long it takes, in the transaction that a publish would join. Returns its row."""
        if (raw := self.joined(conn)) is None:
            return self._database.query(select, values, timeout=None)[0]
        return self._in_their_transaction(raw, [(select, values)], several=False)[0]

    def joined(self, conn: Any) -> Any:
        """The connection whose transaction a publish joins, or None."""
        if conn is None and (joined := scope_of(self._database)) is not None:
            conn = joined.conn
        if conn is None and self._connection is not None:
            # On a limiter's helper thread, the function cannot find the caller's transaction: `conn` then raises.
            inside = scope.innermost()
            conn = inside.conn if inside is not None and inside.detached else self._connection()
        return None if conn is None else drivers.unwrap(conn)

    def _in_their_transaction(self, raw: Any, statements: Iterable[Sql], several: bool) -> list[Any]:
        self._database.prepare()
        atomic = savepoint if drivers.in_transaction(raw) else _transaction
        try:
            with atomic(raw) if several else nullcontext():
                return [guard.execute(raw, self._database.sql(sql), values) for sql, values in statements]
        except Exception as error:
            drivers.note_failure(raw)
            self._database.raise_if_too_old(drivers.sqlstate(error))
            raise

    def _in_own_transaction(self, statements: Iterator[Sql]) -> list[Any]:
        """Each chunk is encoded while the server stores the one before. Closing the link without COMMIT undoes all."""
        self._database.prepare()
        link = PinnedConnection(self._database.dsn)
        tag, opening = self.orphans.opening()
        try:
            results = []
            link.send(Statement(f"BEGIN; {opening}"), Deadline(TIMEOUT))
            for sql, values in statements:
                statement = link.bind(self._database.sql(sql), values)
                results += link.receive(Deadline(TIMEOUT))
                link.send(statement, Deadline(TIMEOUT))
            results += link.receive(Deadline(TIMEOUT))
            link.query("COMMIT")
            return results[1:]  # the first is the opening's
        except SqlError as error:
            self._database.raise_if_too_old(error.code)
            raise
        except Exception:
            link.close()
            self.orphans.add(tag)  # closing ends the transaction only if the server hears of it
            raise
        finally:
            link.close()


@contextmanager
def _transaction(raw: Any) -> Iterator[None]:
    """A transaction on a connection in autocommit mode."""
    drivers.execute(raw, "BEGIN")
    try:
        yield
    except BaseException:
        with suppress(Exception):
            drivers.execute(raw, "ROLLBACK")
        raise
    drivers.execute(raw, "COMMIT")
