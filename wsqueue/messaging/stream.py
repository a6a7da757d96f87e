"""Stream: a record of messages, which keeps them for a time and hands each to every queue that subscribes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, Literal

from wsqueue.core import checks, frontend
from wsqueue.core.deadline import Deadline
from wsqueue.core.patterns import Pattern, to_regex
from wsqueue.errors import StreamError
from wsqueue.messaging import dataframe, lock_guard
from wsqueue.messaging.admin.streams import Streams, StreamSnapshot
from wsqueue.messaging.calls import to_stream
from wsqueue.messaging.consumer.lease import evict_lapsed
from wsqueue.messaging.message import Key, Message, Publishable, StoredMessage, check_key
from wsqueue.messaging.publisher import Publisher
from wsqueue.messaging.refusals import refusals
from wsqueue.messaging.stream_reader import StreamReader
from wsqueue.postgres.connections import Row
from wsqueue.postgres.database import Database

Since = datetime | Literal["earliest"]

#: For how many seconds a rewind waits for the queue's running handlers.
REWIND_WAIT = 60.0

_STATS = ("messages", "bytes", "oldest", "newest", "subscribers", "retain", "max_bytes", "upkeep_age")


class Stream(frontend.Displayable):
    """Made by :meth:`Broker.stream`. It is safe to share among threads."""

    def __init__(
        self,
        database: Database,
        publisher: Publisher,
        loads: Callable[[str], Any],
        name: str,
        retain: checks.Duration | None,
        max_bytes: float | None,
    ):
        self.name = checks.name("name", name)
        self.database = database
        self._publisher = publisher
        self._loads = loads
        self._retain = checks.optional_seconds("retain", retain, zero=True)
        self._max_bytes = (
            0 if max_bytes == math.inf else checks.optional_integer("max_bytes", max_bytes, most=2**63 - 1)
        )
        self._created_in: str | None = None

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}>"

    def resolve(self) -> Stream:
        """Itself. A service keeps this, because a framework's stream finds its database only in an app's context.

        :meta private:
        """
        return self

    def declare(self) -> str:
        """Create the stream or change its settings, unless this object has done so. Any first use does that.

        Returns the id of the transaction that created it.

        :meta private:
        """
        if self._created_in is None:
            with refusals():
                [(self._created_in,)] = self.database.query(
                    "SELECT wsqueue.declare_stream(%s, make_interval(secs => %s), %s)::text",
                    (self.name, self._retain, self._max_bytes),
                )
        return str(self._created_in)

    # Publishing

    def publish(
        self,
        type: str,
        payload: Any,
        *,
        conn: Any = None,
        schema_version: int = 1,
        metadata: dict[str, Any] | None = None,
        key: Key | None = None,
        priority: int = 0,
        dedupe_id: Key | None = None,
        tenant: Key | None = None,
    ) -> int | None:
        """Store a message in the stream and in all its subscribers, as :meth:`Broker.publish` does in one queue."""
        message = Message(
            type, payload, schema_version=schema_version, metadata=metadata, key=key, priority=priority,
            dedupe_id=dedupe_id, tenant=tenant,
        )  # fmt: skip
        with refusals():
            return self._publisher.publish(to_stream(self.name, self.declare()), message, conn)

    def publish_many(self, messages: Iterable[Publishable], *, conn: Any = None) -> int:
        """Store all the messages, in order, or none. Returns how many were no duplicates."""
        with refusals():
            return self._publisher.publish_many(to_stream(self.name, self.declare()), messages, conn)

    # Subscribing

    def subscribe(self, queue: str, *patterns: str, since: Since | None = None) -> None:
        """Hand the queue every later message whose type matches a pattern, or all. This commits by itself.

        It is safe to repeat: the patterns replace the earlier ones.

        :param since: begin with the kept messages from this moment on, or the ``"earliest"``. It counts only the first
            time.
        """
        values = (checks.name("queue", queue), list(patterns), _regex(patterns), _since(since))
        self._query("SELECT wsqueue.subscribe(%s, %s, %s::text[], %s, %s)", *values)

    def unsubscribe(self, queue: str) -> bool:
        """Hand the queue nothing more. It keeps what it has. Returns whether it was a subscriber."""
        return bool(self._query("SELECT wsqueue.unsubscribe(%s, %s)", checks.name("queue", queue))[0])

    def subscriptions(self) -> dict[str, list[str]]:
        """The patterns of each subscribing queue."""
        self.declare()
        sql = "SELECT queue, patterns FROM wsqueue.subscription WHERE stream = %s ORDER BY queue"
        return dict(self.database.query(sql, [self.name]))

    def rewind(self, queue: str, since: Since, *, conn: Any = None) -> int:
        """Make a subscriber hold every kept message since that moment, once and in order. Returns how many those are.

        The queue must be paused or have no consumers. This waits for its running handlers, and joins the transaction
        that a publish would. So call it before you delete what the handlers have derived.
        """
        if since is None:
            raise TypeError('since must be a datetime or "earliest", not None')
        values = {"stream": self.name, "queue": checks.name("queue", queue), "since": _since(since)}
        self.declare()
        deadline = Deadline(REWIND_WAIT)
        while True:
            select = "SELECT *, pg_current_xact_id()::text FROM wsqueue.rewind(%(stream)s, %(queue)s, %(since)s)"
            replayed, refusal, transaction = self._publisher.execute(conn, select, values)
            if replayed is not None and refusal is None:
                lock_guard.note(self.database, transaction, queue)
                return int(replayed)
            if refusal is not None or deadline.passed:
                raise StreamError(refusal or f"handlers of the queue {queue!r} still run after {REWIND_WAIT:g} s")
            if queue not in lock_guard.locked_queues(self.database):
                evict_lapsed(self.database, queue)
            time.sleep(0.02)

    # Reading

    def read(
        self,
        *patterns: str,
        since: Since | None = None,
        until: datetime | None = None,
        key: Key | None = None,
        limit: int | None = None,
    ) -> Iterator[StoredMessage]:
        """The kept messages in publish order, from ``since`` up to but not including ``until``. It takes none away."""
        checks.optional_integer("limit", limit, least=0)
        return self._reader(patterns, key, since, until).read(limit)

    def follow(self, *patterns: str, since: Since | None = None, key: Key | None = None) -> Iterator[StoredMessage]:
        """Like :meth:`read`, from ``since`` or else from now, but it never ends: it waits for new messages.

        So that it misses none and keeps their order, it also waits for the transactions that are publishing.
        """
        return self._reader(patterns, key, since, None).follow()

    def to_pandas(
        self,
        *patterns: str,
        since: Since | None = None,
        until: datetime | None = None,
        key: Key | None = None,
        limit: int | None = None,
    ) -> Any:
        """What :meth:`read` gives, as a DataFrame: id, published_at, type, key, and the payload's fields."""
        return dataframe.to_pandas(self.read(*patterns, since=since, until=until, key=key, limit=limit))

    def _reader(self, patterns: tuple[str, ...], key: Key | None, since: Since | None, until: object) -> StreamReader:
        key = None if key is None else check_key("key", key)
        reader = StreamReader(
            self.database,
            self._loads,
            self.name,
            _regex(patterns),
            key,
            _since(since),
            checks.optional_moment("until", until),
        )
        self.declare()
        return reader

    # Administering

    def stats(self) -> dict[str, Any]:
        """What the stream keeps, its settings, and the names of its subscribers."""
        row = self._query(f"SELECT {', '.join(_STATS)} FROM wsqueue.stream_stats(%s)")
        return dict(zip(_STATS, row, strict=True))

    def snapshot(self, timeout: float) -> StreamSnapshot | None:
        """Its snapshot for display, without creating it.

        :meta private:
        """
        return next(iter(Streams(self.database, self._loads).stream_snapshots(self.name, timeout)), None)

    def delete(self) -> None:
        """Delete the stream and what it keeps. It must have no subscribers. Queues keep what they have got."""
        self._query("SELECT wsqueue.delete_stream(%s)")
        self._created_in = None

    def _query(self, sql: str, *values: object) -> Row:
        self.declare()
        with refusals():
            return lock_guard.query(self.database, sql, (self.name, *values))[0]


def _since(since: object) -> datetime | str | None:
    if isinstance(since, str):
        checks.choice("since, if it is no datetime,", since, ["earliest"])
        return "-infinity"
    return checks.optional_moment("since", since)


def _regex(patterns: tuple[str, ...]) -> str | None:
    return to_regex(map(Pattern, patterns)) if patterns else None
