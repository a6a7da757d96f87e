"""What the Flask and Django integrations share: services that are declared at import, and made when asked for.

At import a framework does not yet know its database, nor whether this process will serve, migrate or watch files.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, overload

from wsqueue.core import checks, scope
from wsqueue.core.checks import Duration
from wsqueue.core.patterns import Pattern
from wsqueue.core.service import Service
from wsqueue.integrations.declared_streams import ApplicationBroker, DeclaredStream, StreamDeclaration
from wsqueue.messaging import Broker, Consumer, Message, Schedule, Scheduler, Stream, applications
from wsqueue.messaging.calls import Delay
from wsqueue.messaging.consumer.settings import BatchHandler, ConsumerSettings, Handler, HandlerOptions, MessageHandler
from wsqueue.messaging.message import Key, Publishable
from wsqueue.messaging.middleware import HostedHandler
from wsqueue.messaging.transactions import Begin

if TYPE_CHECKING:
    from typing_extensions import Unpack

HandlerContext = Callable[[], AbstractContextManager[object]]
M = TypeVar("M", bound=MessageHandler)
B = TypeVar("B", bound=BatchHandler)
F = TypeVar("F", bound=Callable[[], Service])


class Deployment:
    """An application on one database: its broker, and the services that have been made for it.

    An atomic handler runs in ``transaction`` or else in ``committing``, and any other in ``non_atomic``.
    """

    def __init__(
        self,
        broker: ApplicationBroker,
        streams: Mapping[str, StreamDeclaration],
        non_atomic: HandlerContext,
        *,
        transaction: Begin | None = None,
        committing: HandlerContext | None = None,
    ):
        broker.follow(streams)
        applications.locations.add((broker.database.dsn.identity, broker.database.schema))
        self.broker = broker
        self.services: dict[object, Service] = {}
        self.scheduled: set[str] = set()  # the names of the schedules that those run
        self._transaction, self._committing, self._non_atomic = transaction, committing, non_atomic

    def consumer(self, queue: str, handler: Handler, atomic: bool, options: dict[str, Any]) -> Consumer:
        context = self._committing if atomic else self._own_transactions
        hosted: Handler = handler if context is None else HostedHandler(handler, context)
        return Consumer(self.broker, queue, hosted, transaction=self._transaction if atomic else None, **options)

    @contextmanager
    def _own_transactions(self) -> Iterator[None]:
        with scope.without_transaction(), self._non_atomic():
            yield


class FrameworkOptions(HandlerOptions, total=False):
    """The options of ``handler`` but ``batch_size``, as a type for its overloads."""

    stream: Stream | str | None
    types: str | Sequence[str] | None
    atomic: bool


class FrameworkIntegration(ABC):
    def __init__(self) -> None:
        self.stream_declarations: dict[str, StreamDeclaration] = {}
        self._handlers: dict[str, tuple[Handler, bool, dict[str, Any]]] = {}
        self._schedules: dict[str, Schedule] = {}
        self._factories: dict[object, Callable[[], Service]] = {}
        self._sources: list[object] = []  # of the factories. Not all can be hashed, so each is known by its index here
        # How often each factory, and each schedule's name, was declared since the last init_app.
        self._declared: Counter[int | str] = Counter()

    @abstractmethod
    def _deployment(self) -> Deployment:
        """The deployment for the calling code."""

    @property
    def broker(self) -> Broker:
        """The :class:`~wsqueue.Broker`. Ask for it where it is used, and not at import."""
        return self._deployment().broker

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
        """:meth:`Broker.publish <wsqueue.Broker.publish>`, in the framework's transaction."""
        return self.broker.publish(
            type,
            payload,
            queue=queue,
            conn=conn,
            delay=delay,
            name=name,
            schema_version=schema_version,
            metadata=metadata,
            key=key,
            priority=priority,
            dedupe_id=dedupe_id,
            tenant=tenant,
        )

    def publish_many(
        self, messages: Iterable[Publishable], *, queue: str = "default", conn: Any = None, delay: Delay = None
    ) -> int:
        """:meth:`Broker.publish_many <wsqueue.Broker.publish_many>`, in the framework's transaction."""
        return self.broker.publish_many(messages, queue=queue, conn=conn, delay=delay)

    def stream(self, name: str, *, retain: Duration | None = None, max_bytes: float | None = None) -> Stream:
        """Declare a stream, with the arguments of :meth:`Broker.stream <wsqueue.Broker.stream>`. Nothing connects.

        The result may be kept from import on. It publishes in the framework's transaction.
        """
        earlier = self.stream_declarations.get(name := checks.name("name", name), StreamDeclaration())
        retain = checks.optional_seconds("retain", retain, zero=True)
        checks.optional_integer("max_bytes", None if max_bytes == math.inf else max_bytes)
        self._declare(
            name, retain=earlier.retain if retain is None else retain, max_bytes=max_bytes or earlier.max_bytes
        )
        return DeclaredStream(name, lambda: self.broker)

    def _declare(self, stream: str, **changes: Any) -> None:
        earlier = self.stream_declarations.get(stream)
        if (declaration := replace(earlier or StreamDeclaration(), **changes)) != earlier:
            self.stream_declarations[stream] = declaration

    def schedule(
        self,
        name: str,
        when: str | Duration,
        message: Message,
        *,
        queue: str | Stream = "default",
        tz: str = "UTC",
        catch_up: int = 1,
    ) -> Schedule:
        """Declare a :class:`~wsqueue.Schedule`. The services then include a scheduler."""
        schedule = Schedule(name, when, message, queue=queue, tz=tz, catch_up=catch_up)
        if self._declared[name] and self._schedules[name] != schedule:
            raise ValueError(f"two schedules have the name {name!r}")
        self._declared[name] += 1
        self._schedules[name] = schedule
        return schedule

    def cancel(self, queue: str, name: str, *, conn: Any = None) -> bool:
        """:meth:`Broker.cancel <wsqueue.Broker.cancel>`, in the framework's transaction."""
        return self.broker.cancel(queue, name, conn=conn)

    @overload
    def handler(
        self, queue: str, *, batch_size: None = None, **options: Unpack[FrameworkOptions]
    ) -> Callable[[M], M]: ...

    @overload
    def handler(self, queue: str, *, batch_size: int, **options: Unpack[FrameworkOptions]) -> Callable[[B], B]: ...

    def handler(
        self,
        queue: str,
        *,
        stream: Stream | str | None = None,
        types: str | Sequence[str] | None = None,
        atomic: bool = True,
        **options: Any,
    ) -> Callable[[Any], Any]:
        """A decorator that declares the queue's handler. The other options are :class:`~wsqueue.Consumer`'s.

        :param stream: a stream, or its name, to which the queue subscribes.
        :param types: the pattern or patterns of that subscription. Without them it takes everything.
        :param atomic: run in one transaction with the message's removal. With False the handler commits by itself.
        """
        if callable(queue):
            raise TypeError('handler needs the name of a queue, as in handler("orders")')
        if "transaction" in options:
            raise TypeError("handler takes no transaction=: the framework's transaction is used")
        checks.instance("atomic", atomic, bool)
        followed = (
            None if stream is None else checks.name("stream", stream.name if isinstance(stream, Stream) else stream)
        )
        patterns = _patterns(types, stream)

        def declare(handler: Handler) -> Handler:
            ConsumerSettings(queue, handler, **options)  # checks the arguments now
            if queue in self._handlers and _source(self._handlers[queue][0]) != _source(handler):
                raise ValueError(
                    f"the queue {queue!r} has a handler already. For both to get each message and be retried apart,"
                    " publish to a stream and give each a queue of its own: handler(queue, stream=...)."
                    " To choose a handler by the message's type, declare one Router that holds both"
                )
            self._handlers[queue] = handler, atomic, options
            if followed is not None:
                others = self.stream_declarations.get(followed, StreamDeclaration()).patterns
                self._declare(followed, patterns={**others, queue: patterns})
            return handler

        return declare

    def service(self, factory: F) -> F:
        """A decorator that declares a function which returns another service, such as an :class:`~wsqueue.Ingest`."""
        source = _source(checks.function("service", factory))
        if source not in self._sources:
            self._sources.append(source)
        index = self._sources.index(source)
        self._declared[index] += 1  # a function that a loop declares several times makes as many services
        self._factories[index, self._declared[index]] = factory
        return factory

    def _services(self) -> list[Service]:
        deployment = self._deployment()
        for name, declaration in list(self.stream_declarations.items()):
            if declaration.patterns:
                deployment.broker.stream(name)  # which subscribes, for the publishers in other programs
        for queue, declared in self._handlers.items():
            if queue not in deployment.services:
                deployment.services.setdefault(queue, deployment.consumer(queue, *declared))
        if names := tuple(name for name in self._schedules if name not in deployment.scheduled):
            deployment.services.setdefault(
                names, Scheduler(deployment.broker, *map(self._schedules.__getitem__, names))
            )
            deployment.scheduled.update(names)
        for source, factory in self._factories.items():
            if source not in deployment.services:
                if not isinstance(made := factory(), Service):
                    raise TypeError(f"{factory!r} must return a service such as an Ingest, not {type(made).__name__}")
                deployment.services.setdefault(source, made)
        return list(deployment.services.values())


def _patterns(types: str | Sequence[str] | None, stream: object) -> tuple[str, ...]:
    if types is None:
        return ()
    if stream is None:
        raise TypeError(
            "types= chooses among the messages of a stream, and so needs stream=; within a queue, use a Router"
        )
    patterns = (types,) if isinstance(types, str) else tuple(types)
    if not patterns:
        raise ValueError("types must have a pattern; leave it out to take every message")
    for pattern in patterns:
        Pattern(pattern)  # checks it now
    return patterns


def _source(function: object) -> object:
    """A function's identity, which stays the same when an application factory defines it again."""
    return getattr(function, "__code__", function)
