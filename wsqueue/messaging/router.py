"""A handler made of handlers, chosen by the message's type."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from types import BuiltinMethodType, MethodType
from typing import Any, TypeVar

from wsqueue.core import checks
from wsqueue.core.patterns import Pattern
from wsqueue.errors import Unrouted
from wsqueue.messaging.consumer.settings import BatchHandler, Handler, MessageHandler, check_handler
from wsqueue.messaging.message import Delivery

H = TypeVar("H", bound=MessageHandler | BatchHandler)

_REMEMBERED_TYPES = 1000


def _identity(handler: Handler) -> object:
    """Equal for two registrations of one handler. It may be unhashable, or a bound method that is made anew."""
    return handler if isinstance(handler, (MethodType, BuiltinMethodType)) else id(handler)


class Router:
    """Calls every handler whose pattern matches, in the order of their registration and in one transaction.

    If one fails, all are retried together. To retry them apart, give each a queue that subscribes to a :class:`Stream`.

    :param unmatched: ``"fail"`` retries a message that matches nothing, so that a consumer which knows its type can
        still get it. ``"drop"`` acknowledges it.
    """

    def __init__(self, unmatched: str = "fail"):
        self._drop = checks.choice("unmatched", unmatched, ("fail", "drop")) == "drop"
        self._routes: list[tuple[list[Pattern], Handler]] = []
        self._by_type: dict[str, list[Handler]] = {}

    def on(self, *patterns: str) -> Callable[[H], H]:
        """A decorator that registers a handler. In a pattern ``*`` is one word and ``#`` is any number of words."""
        if not patterns:
            raise ValueError('on() needs a pattern; "#" matches every type')
        compiled = [Pattern(pattern) for pattern in patterns]

        def register(handler: H) -> H:
            self._routes.append((compiled, check_handler(handler)))
            self._by_type = {}
            return handler

        return register

    def __call__(self, given: Delivery | list[Delivery]) -> None:
        """Handle a message, or a batch: each stretch of it with the same handlers goes to those as a list."""
        calls: list[tuple[list[Handler], Any]]
        if isinstance(given, list):
            calls = [(handlers, list(stretch)) for handlers, stretch in groupby(given, self._handlers)]
        else:
            calls = [(self._handlers(given), given)]
        for handlers, argument in calls:
            for handler in handlers:
                checks.ran("handler", handler(argument))

    def _handlers(self, message: Delivery) -> list[Handler]:
        known, type_ = self._by_type, message.type
        handlers = known.get(type_)
        if handlers is None:
            matching = (handler for patterns, handler in self._routes if any(p.matches(type_) for p in patterns))
            handlers = list({_identity(handler): handler for handler in matching}.values())
            if len(known) < _REMEMBERED_TYPES:
                known[type_] = handlers
        if not handlers and not self._drop:
            raise Unrouted(f"no handler matches the type {type_!r} in the queue {message.queue!r}")
        return handlers
