"""The points at which an interactive front end, such as a notebook, takes part. By default they do nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Frontend:
    def starting(self, service: Any) -> AbstractContextManager[object]:
        """Surrounds each ``start()`` of a service."""
        return nullcontext()

    def for_thread(self, target: Callable[[], object]) -> Callable[[], object]:
        """What a new thread runs for this target. Called in the thread that starts it."""
        return target

    def broker_created(self, broker: Any) -> None:
        """Follows each ``Broker(...)``."""

    def waiting_for_items(self, count: Callable[[], int], total: int) -> AbstractContextManager[object]:
        """Surrounds a wait for ``total`` items, of which ``count()`` have come."""
        return nullcontext()

    def html(self, shown: object) -> str | None:
        """A service, broker, stream or limiter as HTML."""
        return None


#: Replaced by ``wsqueue.integrations.notebook``.
current = Frontend()


class Displayable:
    """An object that the front end can show."""

    def _repr_html_(self) -> str | None:
        return current.html(self)
