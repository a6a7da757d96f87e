"""Publishing: from messages to records, and the transaction in which those are stored."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any

from wsqueue.core import scope
from wsqueue.core.deadline import Deadline
from wsqueue.errors import TransactionError
from wsqueue.events import Events
from wsqueue.messaging import drivers, lock_guard
from wsqueue.messaging.calls import Calls, Destination, Sql
from wsqueue.messaging.encoder import Encoder
from wsqueue.messaging.message import Message, Publishable
from wsqueue.messaging.middleware import MiddlewareChain
from wsqueue.messaging.row import PAYLOAD, RecordList
from wsqueue.messaging.settings import BrokerSettings
from wsqueue.messaging.transactions import guard
from wsqueue.messaging.transactions.announcer import MAX_ANNOUNCERS, Announcer
from wsqueue.messaging.transactions.block import savepoint
from wsqueue.messaging.transactions.joining import scope_of
from wsqueue.messaging.transactions.orphans import Orphans
from wsqueue.postgres.connections import LONG_TEXT, TIMEOUT, Params, Row, SqlError, Statement
from wsqueue.postgres.database import Database
from wsqueue.postgres.supervised import SupervisedConnection

CHUNK_MESSAGES = 2000
CHUNK_BYTES = 2 * 2**20

#: A new session spends as long on loading PL/pgSQL and compiling a function as the function saves in about this many
#: publishes. Many live for only one web request, so an application's connection sends its first ones as plain INSERTs.
PLAIN_INSERTS = 16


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
        self._notify = bool(settings.notify)
        self._calls = Calls(self._notify, self.dedupe_window)
        self._silent_calls = Calls(False, self.dedupe_window)
        self._announcer_of = functools.lru_cache(maxsize=256)(functools.partial(Announcer, database.schema))
        self._connection = settings.connection
        self._require_transaction = settings.require_transaction
        self.orphans = Orphans(database)
        self._encoder = encoder
        self._middleware = MiddlewareChain(settings.middleware)
        self._publishes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by connection
        self.record = encoder.record
        self.arguments = self._calls.arguments

    def publish(self, to: Destination, message: Message, conn: Any, name: str | None = None) -> int | None:
        """Store one message. Returns its id, or None if it is a duplicate."""
        [outgoing] = self._middleware.outgoing((message,), to.name)
        record = self._encoder.record(outgoing)
        raw, brief = self._join(conn)
        short = len(record[PAYLOAD]) <= LONG_TEXT
        if raw is None:
            [row] = self._database.query(*self._calls.one(to, record, brief, name))
        elif (announcers := self._announcers(raw, to)) is not None:
            row = self._run_on(raw, *self._silent_calls.one(to, record, brief, name), short=short)
            announcers.add(self._announcer_of(to.name))
        else:
            insert = self._calls.plain_insert(to, record, brief, name) if self._is_new(raw) else None
            sql, values = insert or self._calls.one(to, record, brief, name)
            row = self._run_on(raw, sql, values, short=short)
        message_id: int | None = row[0]
        if self._events.subscribers:
            self._events.emit("message.published", **{to.kind: to.name}, count=int(message_id is not None))
        return message_id

    def publish_many(self, to: Destination, messages: Iterable[Publishable], conn: Any) -> int:
        """Store all of the messages or none. Returns how many were no duplicates."""
        chunks, several = _look_ahead(_chunks(self._encoder, self._middleware.outgoing(messages, to.name)))
        raw, brief = self._join(conn)
        announcers = self._announcers(raw, to)
        calls = self._calls if announcers is None else self._silent_calls
        statements = (calls.many(to, chunk, brief and not several) for chunk in chunks)
        if not several:
            rows = [self._database.query(*each)[0] if raw is None else self._run_on(raw, *each) for each in statements]
        elif raw is None:
            rows = self._run_in_own_transaction(statements)
        else:
            rows = self._run_atomically_on(raw, statements)
        if announcers is not None:
            announcers.add(self._announcer_of(to.name))
        stored: int = sum(row[0] for row in rows)
        self._events.emit("message.published", **{to.kind: to.name}, count=stored)
        return stored

    def execute(self, conn: Any, select: str, values: dict[str, Any]) -> Row:
        """Run one SELECT, for however long it takes, in the transaction that a publish would join. Returns its row."""
        if (raw := self._joined(conn)) is None:
            return lock_guard.query(self._database, select, values)[0]
        return self._run_on(raw, select, values)

    def _join(self, conn: Any) -> tuple[Any, bool]:
        """The connection for a publish, if it has to use one, and whether the publish commits by itself."""
        self.orphans.end()
        raw = self._joined(conn)
        alone = raw is None or not drivers.in_transaction(raw)
        if alone and self._require_transaction:
            raise TransactionError(
                "this publish would commit by itself, and require_transaction=True;"
                " pass conn= with an open transaction, or use broker.transaction()"
            )
        return raw, alone

    def _joined(self, conn: Any) -> Any:
        """The connection whose transaction a publish joins, or None."""
        if conn is None and (joined := scope_of(self._database)) is not None:
            conn = joined.conn
        if conn is None and self._connection is not None:
            # On a limiter's helper thread, the function cannot find the caller's transaction: `conn` then raises.
            inside = scope.innermost()
            conn = inside.conn if inside is not None and inside.detached else self._connection()
        return None if conn is None else drivers.unwrap(conn)

    def _announcers(self, raw: Any, to: Destination) -> set[Announcer] | None:
        """Those of the transaction, if it is a broker's own and so can leave the notification to its commit."""
        supervisor = raw.supervisor if type(raw) is SupervisedConnection else None
        if supervisor is None or not self._notify or to.kind != "queue":
            return None
        return supervisor.announcers if len(supervisor.announcers) < MAX_ANNOUNCERS else None

    def _is_new(self, raw: Any) -> bool:
        """Counts a publish, and returns whether it is among the first on an application's connection."""
        try:
            count = self._publishes.get(raw, 0)
        except TypeError:  # a proxy that has no weak references or no hash, such as Werkzeug's
            return False
        if count >= PLAIN_INSERTS:
            return False
        self._publishes[raw] = count + 1
        return guard.guard_of(raw) is None  # a guard takes only SELECTs, and its connection lives long

    def _run_on(self, raw: Any, sql: str, values: Params, *, short: bool = False) -> Row:
        self._database.prepare()
        if not short:
            values = drivers.for_long_texts(raw, values)
        try:
            return guard.execute(raw, self._database.sql(sql), values) or ()
        except Exception as error:
            drivers.note_failure(raw)
            self._database.installation.raise_if_too_old(drivers.sqlstate(error))
            raise

    def _run_atomically_on(self, raw: Any, statements: Iterator[Sql]) -> list[Row]:
        self._database.prepare()  # before the transaction begins, because an upgrade waits for open ones
        try:
            with (savepoint if drivers.in_transaction(raw) else _transaction)(raw):
                return [self._run_on(raw, *each) for each in statements]
        except Exception:
            drivers.note_failure(raw)
            raise

    def _run_in_own_transaction(self, statements: Iterator[Sql]) -> list[Row]:
        """Each chunk is encoded while the server stores the one before. Closing without a COMMIT undoes them all."""
        self._database.prepare()
        connection = self._database.pinned_connection()
        tag, opening = self.orphans.opening()
        try:
            rows = []
            connection.send(Statement(f"BEGIN; {opening}"), Deadline(TIMEOUT))
            for sql, values in statements:
                statement = connection.bind(self._database.sql(sql), values)
                rows += connection.receive(Deadline(TIMEOUT))
                connection.send(statement, Deadline(TIMEOUT))
            rows += connection.receive(Deadline(TIMEOUT))
            connection.query("COMMIT")
            return rows[1:]  # the first is the opening's
        except SqlError:
            raise  # the server has answered, so it will hear of the close
        except Exception:
            connection.close()
            self.orphans.add(tag)  # closing ends the transaction only if the server hears of it
            raise
        finally:
            connection.close()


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
