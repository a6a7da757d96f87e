"""Hooks around every publish and every call of a handler. Where there are none, neither path does any more work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from wsqueue.core import checks
from wsqueue.messaging.message import BaseMessage, Delivery, Message, Publishable


class OutgoingMessage(Message):
    """A copy of a message that is being published, with a ``metadata`` dict of its own."""

    __slots__ = ("queue",)

    #: The name of the queue or stream that it goes to.
    queue: str

    def __init__(self, message: Publishable, queue: str):
        if isinstance(message, BaseMessage):
            message = _as_message(message)
        for name in Message.__slots__:
            setattr(self, name, getattr(message, name))
        self.metadata = dict(message.metadata)
        self.queue = queue


def _as_message(stored: BaseMessage) -> Message:
    stored.as_record()  # refuses a preview
    raw = stored.raw
    message = Message.from_json(stored.type, raw) if isinstance(raw, str) else Message(stored.type, raw)
    for name in ("schema_version", "metadata", "key", "priority", "dedupe_id", "tenant"):
        setattr(message, name, getattr(stored, name))
    return message


class Middleware:
    """The base of what ``Broker(middleware=[...])`` takes. Define either method or both. All threads call them."""

    def publishing(self, message: OutgoingMessage) -> None:
        """Called in the publisher's thread before each message is encoded. It may add to ``message.metadata``."""

    def handling(self, messages: list[Delivery]) -> AbstractContextManager[object]:
        """Returns a context manager for one call of a handler. It sees the call's exception, and cannot suppress it."""
        return nullcontext()


@dataclass(frozen=True)
class HostedHandler:
    """A handler that runs in a framework's context, which the middleware is then inside too."""

    handler: Callable[[Any], object]
    context: Callable[[], AbstractContextManager[object]]

    def __call__(self, given: Any) -> object:
        with self.context():
            checks.ran("handler", result := self.handler(given))
            return result


class MiddlewareChain:
    """A broker's middleware. The first is the first to see a message, and so the outermost around a handler."""

    def __init__(self, middleware: Iterable[Middleware] = ()):
        if not isinstance(middleware, (list, tuple)):
            raise TypeError(f"middleware must be a list, not {type(middleware).__name__}")
        for each in middleware:
            if isinstance(each, type):
                raise TypeError(f"middleware must hold instances such as {each.__name__}(), not classes")
            if not _hooks([each], "publishing") and not _hooks([each], "handling"):
                raise TypeError(f"the middleware {type(each).__name__} defines neither publishing nor handling")
        self._publishing = _hooks(middleware, "publishing")
        self._handling = _hooks(middleware, "handling")

    def outgoing(self, messages: Iterable[Publishable], queue: str) -> Iterable[Publishable]:
        """What to store in place of these messages, which their owner may use again."""
        return self._outgoing(messages, queue) if self._publishing else messages

    def _outgoing(self, messages: Iterable[Publishable], queue: str) -> Iterator[Publishable]:
        for message in messages:
            if isinstance(message, (Message, BaseMessage)):  # the encoder refuses anything else
                message = OutgoingMessage(message, queue)
                for hook in self._publishing:
                    checks.ran("publishing", hook(message))
            yield message

    def around(
        self, handler: Callable[[Any], object], finish: Callable[[], object] = lambda: None
    ) -> Callable[[Any], object]:
        """The handler inside the middleware. ``finish`` follows it there, so that its error is seen too."""
        if not self._handling:
            return handler
        if isinstance(handler, HostedHandler):
            return replace(handler, handler=self.around(handler.handler, finish))

        def innermost(given: Any) -> object:
            checks.ran("handler", result := handler(given))
            finish()
            return result

        call: Callable[[Any], object] = innermost
        for hook in reversed(self._handling):
            call = partial(_call_inside, hook, call)
        return call


def _hooks(middleware: Iterable[object], name: str) -> list[Callable[[Any], Any]]:
    """The methods of this name, less those that are only inherited from :class:`Middleware`."""
    return [
        checks.function(name, hook)
        for each in middleware
        if (hook := getattr(each, name, None)) is not None
        and getattr(hook, "__func__", None) is not getattr(Middleware, name)
    ]


def _call_inside(handling: Callable[[Any], Any], call: Callable[[Any], object], given: Any) -> object:
    manager = handling(given.copy() if isinstance(given, list) else [given])
    if not hasattr(manager, "__enter__"):
        raise TypeError(f"handling returned a {type(manager).__name__}, not a context manager; use @contextmanager")
    failures = []
    try:
        with manager:
            try:
                return call(given)
            except BaseException as error:
                failures.append(error)
                raise
        raise failures[0]  # it was suppressed, which would commit half of the handler's work and remove the message
    finally:
        failures.clear()  # the traceback refers to this frame
