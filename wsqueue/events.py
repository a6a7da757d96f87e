"""Notices of what a part is doing, for whoever wants them."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from wsqueue.core import checks
from wsqueue.core.patterns import Pattern

log = logging.getLogger(__name__)


class Event(NamedTuple):
    """Something that happened: a dot-separated ``name`` and a dict of details."""

    name: str
    data: dict[str, Any]


class Events:
    """The subscribers of one object. Callbacks run in the thread where the event happens."""

    def __init__(self) -> None:
        # Changed and copied in single dict operations, so no lock is needed, and none is inherited by a fork.
        # A hot path tests this before it composes an event.
        self.subscribers: dict[object, tuple[Pattern, Callable[[Event], object]]] = {}

    def subscribe(self, callback: Callable[[Event], object], pattern: str = "#") -> Callable[[], None]:
        """Call ``callback(event)`` for each event whose name matches. Returns the function that unsubscribes."""
        token = object()
        self.subscribers[token] = (Pattern(pattern), checks.function("callback", callback))

        def unsubscribe() -> None:
            self.subscribers.pop(token, None)

        return unsubscribe

    def emit(self, name: str, /, **data: Any) -> None:
        if not self.subscribers:
            return
        for pattern, callback in self.subscribers.copy().values():
            if pattern.matches(name):
                try:
                    callback(Event(name, dict(data)))
                except Exception:
                    log.exception("a subscriber of %s failed", name)
