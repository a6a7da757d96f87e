"""Broker: the object through which a program uses the queues of one schema."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Any

from wsqueue.core import checks, frontend
from wsqueue.core.checks import Duration
from wsqueue.events import Events
from wsqueue.messaging import codec
from wsqueue.messaging.admin import Admin, BlockedLine, DeadSelection
from wsqueue.messaging.admin.search import LAST_AFTER, STATES, Search
from wsqueue.messaging.calls import Delay, to_queue
from wsqueue.messaging.consumer import inline
from wsqueue.messaging.consumer.executor import Executor
from wsqueue.messaging.consumer.idle_poll import IdlePoll
from wsqueue.messaging.consumer.settings import ConsumerSettings, MessageHandler
from wsqueue.messaging.encoder import Encoder
from wsqueue.messaging.maintenance import Maintenance
from wsqueue.messaging.message import Key, Message, Publishable, StoredMessage, check_key
from wsqueue.messaging.middleware import Middleware, MiddlewareChain
from wsqueue.messaging.publisher import Publisher
from wsqueue.messaging.settings import BrokerOptions, BrokerSettings
from wsqueue.messaging.stream import Stream
from wsqueue.messaging.transactions import Begin
from wsqueue.messaging.transactions.block import block
from wsqueue.postgres.database import Database
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.local import LocalServer

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Broker(frontend.Displayable):
    """The queues in one PostgreSQL schema. It connects on first use, and is safe to share among threads.

    :param dsn: a libpq string or URL, a SQLAlchemy URL, or a function that is asked for one for each new connection.
        Without it, ``WSQUEUE_DSN`` or libpq's environment.
    :param schema: where wsqueue keeps its tables.
    :param pool_size: the most connections for transactions, and the most for single statements.
    :param migrate: install or upgrade the schema on first use.
    :param notify: wake consumers at a publish. Without it they find messages by polling.
    :param listen_dsn: another way to the server, when ``dsn`` leads through a pooler in transaction mode.
    :param connection: returns the connection for a publish that has no other, or None.
    :param require_transaction: refuse a publish that would commit by itself.
    :param dumps: turns a payload into JSON text.
    :param loads: turns JSON text into a payload.
    :param dedupe_window: for how many seconds a ``dedupe_id`` is remembered.
    :param middleware: a list of :class:`Middleware`, for every publish and every call of a handler.
    """

    def __init__(
        self,
        dsn: Any = None,
        *,
        schema: str = "wsqueue",
        pool_size: int = 10,
        migrate: bool = True,
        notify: bool = True,
        listen_dsn: Any = None,
        connection: Callable[[], Any] | None = None,
        require_transaction: bool = False,
        dumps: Callable[[Any], str | bytes] | None = None,
        loads: Callable[[str], Any] | None = None,
        dedupe_window: Duration = 3600,
        middleware: Sequence[Middleware] = (),
    ):
        settings = BrokerSettings(
            schema=schema,
            pool_size=pool_size,
            listen_dsn=listen_dsn,
            notify=notify,
            connection=connection,
            require_transaction=require_transaction,
            dumps=dumps,
            loads=loads,
            dedupe_window=checks.seconds("dedupe_window", dedupe_window),
            middleware=middleware,
        )
        self.events = Events()
        self.database = Database(
            Dsn.of(os.environ.get("WSQUEUE_DSN", "") if dsn is None else dsn),
            schema=schema,
            pool_size=pool_size,
            migrate=migrate,
            listen_dsn=None if listen_dsn is None else Dsn(listen_dsn, "listen_dsn"),
        )
        self.codec = codec.Codec(dumps, loads)
        self.middleware = MiddlewareChain(middleware)
        self.publisher = Publisher(self.database, Encoder(self.codec), self.events, settings)
        self.admin = Admin(self.database, self.codec.loads, self.publisher)
        self.maintenance = Maintenance(self.database)
        self.idle_poll = IdlePoll(self.database)
        self._server: LocalServer | None = None
        frontend.current.broker_created(self)

    @classmethod
    def local(cls, folder: str | os.PathLike[str], **options: Unpack[BrokerOptions]) -> Self:
        """A broker on a private PostgreSQL that keeps its data in ``folder``. The options are the constructor's."""
        server = LocalServer(folder)
        try:
            broker = cls(server.dsn, **options)
        except BaseException:
            server.close()
            raise
        broker._server = server
        return broker

    @property
    def dsn(self) -> str:
        """The connection string, for opening other connections to the same database."""
        return self.database.dsn.text

    def migrate(self) -> None:
        """Install or upgrade the schema now. Many processes may do so at once."""
        self.database.migrate()

    def close(self) -> None:
        """Close the pooled connections, and leave a local server. Stop the broker's services first."""
        self.database.close()
        if self._server is not None:
            self._server.close()

    def __enter__(self) -> Broker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Broker on {self.database.dsn}, schema {self.database.schema}>"

    # Publishing

    def publish(
        self,
        type: str,
        payload: Any,
        *,
        queue: str = "default",
        conn: Any = None,
        delay: Delay = None,
        name: str | None = None,
        schema_version: int = 1,
        metadata: dict[str, Any] | None = None,
        key: Key | None = None,
        priority: int = 0,
        dedupe_id: Key | None = None,
        tenant: Key | None = None,
    ) -> int | None:
        """Store a message and return its id, or None if it is a duplicate. The options are :class:`Message`'s.

        It joins the transaction of ``conn``, else this thread's :meth:`transaction` or handler, else that of the
        broker's ``connection()``, and else commits by itself. ``delay`` is seconds, a timedelta or an aware datetime.

        :param name: it replaces the queue's message of this name, if that is not due yet. See :meth:`cancel`.
        """
        message = Message(
            type,
            payload,
            schema_version=schema_version,
            metadata=metadata,
            key=key,
            priority=priority,
            dedupe_id=dedupe_id,
            tenant=tenant,
        )
        name = None if name is None else check_key("name", name)
        return self.publisher.publish(to_queue(queue, delay), message, conn, name)

    def publish_many(
        self, messages: Iterable[Publishable], *, queue: str = "default", conn: Any = None, delay: Delay = None
    ) -> int:
        """Store all the messages, in order, or none. Returns how many were no duplicates. An iterator is streamed."""
        return self.publisher.publish_many(to_queue(queue, delay), messages, conn)

    def cancel(self, queue: str, name: str, *, conn: Any = None) -> bool:
        """Delete the message that was published with this ``name``, unless it is due. Returns whether there was one.

        It joins the transaction that a publish would.
        """
        values = {"queue": checks.name("queue", queue), "name": check_key("name", name)}
        return bool(self.publisher.execute(conn, "SELECT wsqueue.cancel(%(queue)s, %(name)s)", values)[0])

    def transaction(self, isolation: str | None = None) -> AbstractContextManager[Any]:
        """Yield a psycopg2 connection whose transaction this thread's publishes join, and commit at the block's end.

        Inside another one, or inside a handler, the block is a savepoint of that transaction.

        :param isolation: ``"read committed"``, ``"repeatable read"`` or ``"serializable"``, if not the default.
        """
        isolation = checks.choice("isolation", isolation, (None, "read committed", "repeatable read", "serializable"))
        return block(self.database, self.publisher.orphans, isolation)

    # Streams

    def stream(self, name: str, *, retain: checks.Duration | None = None, max_bytes: float | None = None) -> Stream:
        """The stream of this name. Its first use creates it or changes the settings that are given.

        :param retain: for how long it keeps a message. 0 keeps nothing. Without it, the stream must exist.
        :param max_bytes: about the most that it keeps on disk. ``math.inf`` removes that bound.
        """
        return Stream(self.database, self.publisher, self.codec.loads, name, retain, max_bytes)

    def streams(self) -> list[str]:
        """The names of the streams."""
        return self.admin.streams()

    # Consuming

    def process(self, queue: str, handler: MessageHandler, *, limit: int = 1, transaction: Begin | None = None) -> int:
        """Deliver up to ``limit`` messages that are due, in this thread, and return how many the handler finished.

        Failures are retried later, as by a :class:`Consumer` with default settings.
        """
        settings = ConsumerSettings(queue, handler, transaction=transaction)
        executor = Executor(self.database, self.codec.loads, settings, self.events, self.middleware)
        checks.integer("limit", limit)
        self.maintenance.run_if_due()
        return inline.process(self.database, executor, limit).handled

    # Inspecting

    def queues(self) -> list[str]:
        """The names of the queues that have messages, or have had a consumer."""
        return self.admin.queues()

    def stats(self, queue: str = "default") -> dict[str, Any]:
        """The queue's counts, over all its consumers."""
        return self.admin.stats(checks.name("queue", queue))

    def peek(self, queue: str | None = None, limit: int = 10, *, preview: int | None = None) -> list[StoredMessage]:
        """The next messages of a queue or of all, without taking them: those that are due, then those that wait.

        With ``preview``, only about that many characters of each payload are fetched, to be read as ``raw``.
        """
        checks.integer("limit", limit)
        checks.optional_integer("preview", preview)
        if queue is not None:
            return self.admin.peek(checks.name("queue", queue), limit, preview)
        everywhere = [message for name in self.queues() for message in self.admin.peek(name, limit, preview)]
        return sorted(everywhere, key=lambda message: message.id)[:limit]

    def get(self, queue: str, id: int) -> StoredMessage | None:
        """The message with this id, in any state. A handled one is found while its consumer's ``keep`` lasts."""
        [id] = _ids([id])
        found = self.admin.find(checks.name("queue", queue), Search().only(id), 1)
        return found[0] if found else None

    def find(
        self,
        queue: str,
        *,
        key: Key | None = None,
        type: str | None = None,
        state: str | None = None,
        error: str | None = None,
        since: datetime | None = None,
        after: int | None = None,
        limit: int = 100,
    ) -> list[StoredMessage]:
        """The messages that meet all the conditions given, in any state and in the order of their ids.

        :param state: ``ready``, ``running``, ``delayed``, ``retry``, ``dead`` or ``handled``.
        :param error: only those with this text in the first line of any of their errors.
        :param since: only those published from this moment on.
        :param after: only those with a higher id. For the next page, give the last id of this one.
        """
        search = Search(
            after=checks.optional_integer("after", after, least=0, most=LAST_AFTER) or 0,
            key=None if key is None else check_key("key", key),
            type=None if type is None else checks.name("type", type),
            state=None if state is None else checks.choice("state", state, STATES),
            error=None if error is None else checks.name("error", error),
            since=checks.optional_moment("since", since),
        )
        return self.admin.find(checks.name("queue", queue), search, checks.integer("limit", limit, most=2**31 - 1))

    def blocked(self, queue: str, limit: int = 100, *, preview: int | None = None) -> list[BlockedLine]:
        """The lines that a failed message holds, longest first. ``preview`` is as for :meth:`peek`."""
        checks.optional_integer("preview", preview)
        return self.admin.blocked(checks.name("queue", queue), checks.integer("limit", limit), preview)

    def dead_letters(self, queue: str, limit: int = 100) -> list[StoredMessage]:
        """The messages that were given up, in the order in which they were."""
        return self.admin.dead_letters(checks.name("queue", queue), checks.integer("limit", limit))

    # Administering

    def redrive(self, queue: str, ids: Iterable[int] | None = None, *, conn: Any = None) -> int:
        """Put these dead letters, or all, back in their places with fresh attempts. Returns how many.

        This, :meth:`retry_now` and :meth:`discard` join the transaction that a publish would, which must be at read
        committed. The queue's consumers claim nothing until it ends.
        """
        return self.admin.act("redrive", checks.name("queue", queue), None if ids is None else _ids(ids), conn)

    def retry_now(self, queue: str, ids: Iterable[int], *, conn: Any = None) -> int:
        """End the wait of these delayed or failed messages. Returns how many were waiting."""
        return self.admin.act("retry_now", checks.name("queue", queue), _ids(ids), conn)

    def discard(self, queue: str, ids: Iterable[int], *, conn: Any = None) -> int:
        """Delete these messages, unless a living consumer has them. Returns how many."""
        return self.admin.act("discard", checks.name("queue", queue), _ids(ids), conn)

    def discard_dead(self, queue: str, *, error: str | None = None) -> int:
        """Delete the dead letters, or those with this text in their error's first line. Returns how many.

        It is one statement, so unlike :meth:`discard` with the ids of a listing, it spares what was redriven meanwhile.
        """
        error = None if error is None else checks.name("error", error)
        return self.admin.discard_dead(DeadSelection(checks.name("queue", queue), error))

    def purge(self, queue: str) -> int:
        """Delete every message that no consumer has, dead letters too. Returns how many."""
        return self.admin.purge(checks.name("queue", queue))

    def pause(self, queue: str) -> None:
        """Keep all consumers from claiming. Publishing goes on."""
        self.admin.set_paused(checks.name("queue", queue), True)

    def resume(self, queue: str) -> None:
        """Undo :meth:`pause`."""
        self.admin.set_paused(checks.name("queue", queue), False)

    # Checkpoints

    def checkpoint(self, name: str) -> Any:
        """The last position that the :class:`Ingest` of this name has stored, or None."""
        return self.admin.checkpoint(checks.name("name", name))

    def set_checkpoint(self, name: str, value: Any) -> None:
        """Set that position to any JSON value. Raises :class:`WSQueueError` while that ingest is running."""
        self.admin.set_checkpoint(checks.name("name", name), value)


def _ids(ids: Iterable[int]) -> list[int]:
    if not isinstance(ids, Iterable):
        raise TypeError(f"ids must be a list of message ids, not {type(ids).__name__}")
    return [checks.integer("each id", each, least=0, most=2**63 - 1) for each in ids]
