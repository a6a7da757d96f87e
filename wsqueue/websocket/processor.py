"""Processor: a pool of threads that handles a source's items in memory."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import Any

from wsqueue.core import checks, fork
from wsqueue.core.checks import Duration
from wsqueue.core.service import STOP_TIMEOUT, Run, Service
from wsqueue.websocket.processor_run import ProcessorRun, ProcessorSettings, ProcessorState
from wsqueue.websocket.source import WebSocketSource

log = logging.getLogger(__name__)


class Processor(Service):
    """Hands a source's items to a pool of threads, without a database. It starts and stops the source.

    :param handler: Called with each item, or with a list of them if there is a ``batch_size``.
    :param concurrency: How many calls may run at once. With 1, items are handled in the order they came.
    :param batch_size: The most items in a list.
    :param batch_timeout: How long an item waits for its list to fill.
    :param key: Items with the same ``key(item)`` are handled one call at a time, in order. None means no order.
    :param on_error: Called as ``on_error(error, item)`` when the handler or ``key`` raises, with the list in place
        of the item if the handler had one. Without it the error is logged. Either way the work goes on, unless the
        error is :class:`Fatal` or ``on_error`` raises that.
    """

    def __init__(
        self,
        source: WebSocketSource,
        handler: Callable[[Any], object],
        *,
        concurrency: int = 1,
        batch_size: int | None = None,
        batch_timeout: Duration = 1,
        key: Callable[[Any], Hashable] | None = None,
        on_error: Callable[[Exception, Any], object] | None = None,
    ):
        self.source = checks.instance("source", source, WebSocketSource)
        self.name = f"{source.name}.processor"
        self._settings = ProcessorSettings(
            name=self.name,
            handler=checks.function("handler", handler),
            concurrency=checks.integer("concurrency", concurrency),
            batch_size=checks.optional_integer("batch_size", batch_size),
            batch_timeout=checks.seconds("batch_timeout", batch_timeout, zero=True),
            key=checks.optional_function("key", key),
            on_error=checks.optional_function("on_error", on_error),
        )
        self._state = ProcessorState(self._settings.concurrency)
        super().__init__()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._state = ProcessorState(self._settings.concurrency)

    def _new_run(self) -> Run:
        return ProcessorRun(self, self.source, self._settings, self._state)

    def __repr__(self) -> str:
        return f"<Processor of {self.source!r}>"

    def stop(self, timeout: Duration | None = STOP_TIMEOUT) -> bool:
        """Stop the source, handle all that it has read, and stop.

        Returns False if items are left: no call begins after ``timeout``, and they wait for the next start.
        """
        if not super().stop(timeout):
            return False
        if self.latest_run is None or not self.stats()["waiting"]:
            return True
        log.warning("%s stopped with work left: %s", self.name, self.latest_run.left())
        return False

    def stats(self) -> dict[str, Any]:
        """The processor's statistics, in items, as a flat dict."""
        fork.notice()
        counts = self._state.counts()
        counts["waiting"] += self.source.stats()["buffered"]
        return counts
