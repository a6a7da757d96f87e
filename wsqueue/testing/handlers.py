"""Running handlers in a test's own thread, so that their failures are the test's."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from wsqueue.core import checks
from wsqueue.core.service import Service
from wsqueue.errors import TransactionError, WSQueueError
from wsqueue.events import Event
from wsqueue.messaging import Broker, Consumer, Delivery
from wsqueue.messaging.codec import Codec
from wsqueue.messaging.consumer import inline
from wsqueue.messaging.consumer.executor import Executor
from wsqueue.messaging.consumer.settings import BatchHandler, ConsumerOptions, MessageHandler, check_handler
from wsqueue.messaging.encoder import Encoder
from wsqueue.messaging.message import Publishable
from wsqueue.messaging.middleware import Middleware, MiddlewareChain

if TYPE_CHECKING:
    from typing_extensions import Unpack
#: The type that a call was handling, and the latest message id before and after it.
Published = tuple[str, int, int]

_ROUNDS = 100
_ROUND_SIZE = 1000


@overload
def drain(*services: Service, limit: int | None = None) -> int: ...


@overload
def drain(
    broker: Broker,
    queue: str,
    handler: MessageHandler,
    /,
    *,
    limit: int | None = None,
    batch_size: None = None,
    **options: Unpack[ConsumerOptions],
) -> int: ...


@overload
def drain(
    broker: Broker,
    queue: str,
    handler: BatchHandler,
    /,
    *,
    limit: int | None = None,
    batch_size: int,
    **options: Unpack[ConsumerOptions],
) -> int: ...


def drain(*what: Any, limit: int | None = None, **options: Any) -> int:
    """Handle every message now, in this thread, and return how many there were.

    Call it as ``drain(broker, queue, handler)``, with any of :class:`~wsqueue.Consumer`'s options, or as
    ``drain(consumer, ...)`` with consumers that are not running. Delays are ignored, and what the handlers publish
    to these queues is handled too, unless a handler reschedules itself: a delayed message of the type and queue that
    it was handling waits for the next call. The first failure is recorded as usual and then raised.

    :param limit: stop after this many messages, and until then follow a handler that reschedules itself.
    """
    checks.optional_integer("limit", limit)
    consumers = _consumers(what, options)
    rescheduled: dict[Consumer, list[Published]] = {consumer: [] for consumer in consumers}
    handled = rounds = 0
    while limit is not None or rounds < _ROUNDS:
        rounds += 1
        before = handled
        waiting: dict[Consumer, dict[str, Any]] = {}  # counted before the last look, which a newcomer may miss
        # Time moves on only when nothing else is left to do.
        for skip_ahead in (False, True):
            for consumer in consumers:
                if skip_ahead:
                    consumer.broker.admin.skip_ahead(consumer.queue, rescheduled[consumer] if limit is None else ())
                    waiting[consumer] = consumer.broker.stats(consumer.queue)
                handled += _process(consumer, _ROUND_SIZE if limit is None else limit - handled, rescheduled[consumer])
                if handled == limit:
                    return handled
            if handled > before:
                break
        else:
            _check_empty(waiting)
            return handled
    raise WSQueueError(
        f"messages still come after {handled:,} were handled: if a handler keeps publishing, pass limit="
    )


def _consumers(what: tuple[Any, ...], options: dict[str, Any]) -> list[Consumer]:
    if len(what) == 3 and isinstance(what[0], Broker):
        return [Consumer(*what, **options)]
    consumers = [each for each in what if isinstance(each, Consumer)]
    if not consumers or options or not all(isinstance(each, Service) for each in what):
        raise TypeError("call it as drain(broker, queue, handler, **options) or as drain(consumer, ...)")
    if any(each.running for each in consumers):
        raise ValueError("a running consumer would take the messages itself; stop it, or do not start it")
    return consumers


def _process(consumer: Consumer, limit: int, published: list[Published]) -> int:
    broker = consumer.broker
    settings = replace(consumer.settings, handler_timeout=None)
    executor = Executor(broker.database, broker.codec.loads, settings, broker.events, broker.middleware)
    latest = broker.admin.latest_id()

    def note(event: Event) -> None:
        nonlocal latest
        if event.data["queue"] == consumer.queue and threading.current_thread() is thread:
            before, latest = latest, broker.admin.latest_id()
            if latest > before:
                published.append((event.data["type"], before, latest))

    thread, unsubscribe = threading.current_thread(), broker.events.subscribe(note, "message.handled")
    try:
        worker = inline.process(broker.database, executor, limit, stepwise=True)
    finally:
        unsubscribe()
    if (failure := worker.failure) is None:
        return worker.handled
    if failure.step == "call":
        raise failure.error
    cause = f"{type(failure.error).__name__}: {failure.error}"
    raise TransactionError(f"the transaction of message {failure.message_id} failed: {cause}") from failure.error


def _check_empty(waiting: dict[Consumer, dict[str, Any]]) -> None:
    for consumer, stats in waiting.items():
        if stats["ready"]:
            why = "it is paused" if stats["paused"] else "a dead letter or another consumer holds their lines"
            raise WSQueueError(f"{stats['ready']} messages of the queue {consumer.queue!r} cannot be handled: {why}")


def deliver(
    handler: MessageHandler | BatchHandler,
    *messages: Publishable,
    queue: str = "default",
    attempt: int = 1,
    batch: bool = False,
    conn: Any = None,
    dumps: Callable[[Any], str | bytes] | None = None,
    loads: Callable[[str], Any] | None = None,
    middleware: Sequence[Middleware] = (),
) -> None:
    """Call the handler with each message as a :class:`~wsqueue.Delivery`, without a database.

    Payloads make the same round trip through JSON as in a broker with this ``dumps``, ``loads`` and ``middleware``.
    Whatever the handler raises passes through.

    :param batch: make one call, with the list of them all.
    :param conn: what ``message.conn`` is.
    """
    check_handler(handler)
    queue = checks.name("queue", queue)
    failed = checks.integer("attempt", attempt) - 1
    if not messages:
        raise TypeError("deliver() needs at least one Message")
    codec, chain = Codec(dumps, loads), MiddlewareChain(middleware)
    deliveries = []
    for number, record in enumerate(map(Encoder(codec).record, chain.outgoing(messages, queue)), 1):
        row = (*record, number, failed, 0, time.time())
        deliveries.append(Delivery(row, queue, codec.loads, _GivenConnection(conn), None))
    given: Any
    for given in [deliveries] if batch else deliveries:
        checks.ran("handler", copy_context().run(chain.around(handler), given))


class _GivenConnection:
    def __init__(self, conn: Any):
        self._conn = conn

    def conn_of(self, call: object) -> Any:
        if self._conn is None:
            raise TransactionError("deliver() has no database: pass it conn=, or publish the message and use drain()")
        return self._conn
