"""What the Flask and Django integrations share: services that are declared at import, and made when asked for.

At import a framework does not yet know its database, nor whether this process will serve, migrate or watch files.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar, overload

from wsqueue.core import checks
from wsqueue.core.service import Service
from wsqueue.messaging import Broker, Consumer
from wsqueue.messaging.consumer.settings import BatchHandler, ConsumerSettings, Handler, HandlerOptions, MessageHandler
from wsqueue.messaging.message import Key, Publishable
from wsqueue.messaging.middleware import HostedHandler
from wsqueue.messaging.publisher import Delay
from wsqueue.messaging.transactions import Begin

if TYPE_CHECKING:
    from typing_extensions import Unpack
HandlerContext = Callable[[], AbstractContextManager[object]]
M = TypeVar("M", bound=MessageHandler)
B = TypeVar("B", bound=BatchHandler)
F = TypeVar("F", bound=Callable[[], Service])


class Deployment:
    """An application on one database: its broker, and the services that have been made for it."""

    def __init__(self, broker: Broker, transaction: Begin | None, context: HandlerContext | None = None):
        self.broker = broker
        self.transaction = transaction
        self.context = context
        self.services: dict[object, Service] = {}


class FrameworkIntegration(ABC):
    def __init__(self) -> None:
        self._handlers: dict[str, tuple[Handler, dict[str, Any]]] = {}
        self._factories: dict[object, Callable[[], Service]] = {}
        self._sources: list[object] = []  # of the factories. Not all can be hashed, so each is known by its index here
        self._declared: Counter[int] = Counter()  # how often each factory was declared since the last init_app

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

    @overload
    def handler(
        self, queue: str, *, batch_size: None = None, **options: Unpack[HandlerOptions]
    ) -> Callable[[M], M]: ...

    @overload
    def handler(self, queue: str, *, batch_size: int, **options: Unpack[HandlerOptions]) -> Callable[[B], B]: ...

    def handler(self, queue: str, **options: Any) -> Callable[[Any], Any]:
        """A decorator that declares the queue's handler. The options are :class:`~wsqueue.Consumer`'s."""
        if callable(queue):
            raise TypeError('handler needs the name of a queue, as in handler("orders")')
        if "transaction" in options:
            raise TypeError("handler takes no transaction=: the framework's transaction is used")

        def declare(handler: Handler) -> Handler:
            ConsumerSettings(queue, handler, **options)  # checks the arguments now
            if queue in self._handlers and _source(self._handlers[queue][0]) != _source(handler):
                raise ValueError(f"the queue {queue!r} has a handler already; give it one Router that holds both")
            self._handlers[queue] = handler, options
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
        for queue, (handler, options) in self._handlers.items():
            if queue not in deployment.services:
                hosted: Handler = handler if deployment.context is None else HostedHandler(handler, deployment.context)
                consumer = Consumer(deployment.broker, queue, hosted, transaction=deployment.transaction, **options)
                deployment.services.setdefault(queue, consumer)
        for source, factory in self._factories.items():
            if source not in deployment.services:
                if not isinstance(made := factory(), Service):
                    raise TypeError(f"{factory!r} must return a service such as an Ingest, not {type(made).__name__}")
                deployment.services.setdefault(source, made)
        return list(deployment.services.values())


def _source(function: object) -> object:
    """A function's identity, which stays the same when an application factory defines it again."""
    return getattr(function, "__code__", function)
