"""Processor: a pool of threads that handles a source's items in memory."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wsqueue.core import checks, fork
from wsqueue.core.checks import Duration
from wsqueue.core.service import STOP_TIMEOUT, Run, Service
from wsqueue.errors import Fatal, SourceClosed
from wsqueue.websocket.chunk import Chunk
from wsqueue.websocket.keyed_queue import HandlerCall, KeyedQueue, QueuedItem
from wsqueue.websocket.source import WebSocketSource

log = logging.getLogger(__name__)

# How far to read ahead of the workers, to find other keys behind a slow one.
_AHEAD = 1000
_AHEAD_BYTES = 1024 * 1024
# How often the feeder, while it waits for the source, checks whether the run should quit.
_POLL_INTERVAL = 0.5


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
        self._settings = _ProcessorSettings(
            handler=checks.function("handler", handler),
            concurrency=checks.integer("concurrency", concurrency),
            batch_size=checks.optional_integer("batch_size", batch_size),
            batch_timeout=checks.seconds("batch_timeout", batch_timeout, zero=True),
            key=checks.optional_function("key", key),
            on_error=checks.optional_function("on_error", on_error),
        )
        self._state = _ProcessorState()
        super().__init__()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._state = _ProcessorState()

    def _new_run(self) -> Run:
        return _ProcessorRun(self, self._settings, self._state)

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
        state = self._state
        return {
            "handled": state.handled,
            "failed": state.failed,
            "running": state.running,
            "waiting": state.queued.count + self.source.stats()["buffered"],
        }


@dataclass(frozen=True)
class _ProcessorSettings:
    handler: Callable[[Any], object]
    concurrency: int
    batch_size: int | None
    batch_timeout: float
    key: Callable[[Any], Hashable] | None
    on_error: Callable[[Exception, Any], object] | None


class _ProcessorState:
    """What outlasts a run, so that a restart loses no item and keeps each key's order."""

    def __init__(self) -> None:
        lock = threading.RLock()  # guards all of this. Reentrant, since a signal handler may call stop()
        self.for_workers = threading.Condition(lock)
        self.for_feeder = threading.Condition(lock)
        self.queued = KeyedQueue()
        self.handled = self.failed = self.running = 0
        self.calls = 0  # handler calls in progress, including those of an earlier run
        self.feeding = threading.Lock()  # keeps a run's items behind those that an earlier one is still enqueuing


class _ProcessorRun(Run):
    """The feeder thread moves items from the source to the keyed queue, and the workers take them from there."""

    def __init__(self, processor: Processor, settings: _ProcessorSettings, state: _ProcessorState):
        super().__init__(processor.name)
        self._processor = processor
        self._settings = settings
        self._state = state
        self._call_size = settings.batch_size or 1
        self._enough = settings.concurrency * self._call_size
        # drop_oldest cannot drop what was read ahead, so with it read no more than the workers need.
        self._ahead = self._enough if processor.source.overflow == "drop_oldest" else max(self._enough, _AHEAD)
        self._source_ended = False  # and all of its items are in the keyed queue
        self._halted = False  # by a handler's Fatal, or by a stop's deadline
        self._reader = processor.source.attach_reader(settle_before_connect=False)
        self._source_run = processor.source.start().latest_run

    def wake(self) -> None:
        if self._source_run is not None:
            self._source_run.ask_to_stop(self.deadline)
        self._notify_all()

    def _notify_all(self) -> None:
        with self._state.for_workers:
            self._state.for_workers.notify_all()
            self._state.for_feeder.notify_all()

    def left(self) -> str:
        stats = self._processor.stats()
        return f"{stats['running']} items are being handled and {stats['waiting']} are waiting"

    def unfinished(self) -> str | None:
        return self.left() if self._state.running or self._state.queued.count or not self._reader.drained else None

    def _should_quit(self) -> bool:
        if self.stopping.is_set() and (self.deadline.passed or self._processor.latest_run is not self):
            self._halted = True  # for good: a later stop's deadline brings no worker back
        return self._halted

    def work(self) -> None:
        state = self._state
        try:
            for number in range(self._settings.concurrency):
                self.spawn(f"worker-{number + 1}", self._run_worker)
            with state.feeding, suppress(SourceClosed):
                self._feed()
        finally:  # the source's fatal error, too, waits until its items are handled
            self._source_ended = True
            self._notify_all()
            with state.for_feeder:
                while (state.queued.count or state.running) and not self._should_quit():
                    state.for_feeder.wait(self.deadline.left())
            self._reader.close()
            if self._source_run is not None and self._source_run.stopping.is_set():
                self._source_run.join(self.deadline)

    def _feed(self) -> None:
        state = self._state
        while True:
            with state.for_feeder:
                while not self._needs_items() and not self._should_quit():
                    state.for_feeder.wait(self.deadline.left())
                if self._should_quit():
                    return
                wanted = self._ahead - state.queued.count
            try:
                chunks = self._reader.get(wanted, _AHEAD_BYTES, _POLL_INTERVAL)
            except queue.Empty:
                continue
            self._enqueue(chunks)

    def _needs_items(self) -> bool:
        queued = self._state.queued
        return queued.count < self._enough or (queued.count <= self._ahead // 2 and queued.size < _AHEAD_BYTES)

    def _enqueue(self, chunks: list[Chunk]) -> None:
        # A single worker handles all items in order, so it needs no keys.
        key = self._settings.key if self._settings.concurrency > 1 else None
        now = time.monotonic()
        keyed = []
        for chunk in chunks:
            size = chunk.size // len(chunk.items)
            for item in chunk.items:
                try:
                    hash(item_key := key(item) if key else None)
                except BaseException as error:
                    with self._state.for_workers:
                        self._state.failed += 1
                    self._report("key", error, item)
                else:
                    keyed.append((item_key, QueuedItem(item, size, now)))
        with self._state.for_workers:
            for item_key, waiting in keyed:
                self._state.queued.add(item_key, waiting)
            self._state.for_workers.notify()

    def _run_worker(self) -> None:
        settings, state = self._settings, self._state
        self._reader.threads.add(threading.current_thread())
        while call := self._next_call():
            argument = call.items if settings.batch_size else call.items[0]
            count, succeeded = len(call.items), False
            try:
                checks.ran("handler", settings.handler(argument))
                succeeded = True
            except BaseException as error:
                self._report("the handler", error, argument)
            with state.for_workers:
                state.queued.finish(call)
                state.running -= count
                state.calls -= 1
                if succeeded:
                    state.handled += count
                else:
                    state.failed += count
                if self._source_ended:
                    self._notify_all()

    def _next_call(self) -> HandlerCall | None:
        state, queued = self._state, self._state.queued
        with state.for_workers:
            while not self._should_quit() and (queued.count or not self._source_ended):
                wait = self.deadline.left()
                free = state.calls < self._settings.concurrency
                if free and queued.available and (wait := min(wait, self._batch_wait())) <= 0:
                    call = queued.take(self._call_size)
                    state.running += len(call.items)
                    state.calls += 1
                    if queued.available:
                        state.for_workers.notify()
                    if self._needs_items():
                        state.for_feeder.notify_all()
                    return call
                state.for_workers.wait(wait)
            self._notify_all()  # a later run's worker may be waiting for a key that this one has freed
            return None

    def _batch_wait(self) -> float:
        """How much longer the available items wait for more to join them."""
        queued = self._state.queued
        if (
            queued.available >= self._call_size
            or self._source_ended
            or self.stopping.is_set()
            or not self._needs_items()
        ):
            return 0
        return queued.oldest() + self._settings.batch_timeout - time.monotonic()

    def _report(self, callback: str, error: BaseException, item: object) -> None:
        self._processor.events.emit(f"{self.name}.failed", error=type(error).__name__)
        try:
            if isinstance(error, Fatal) or not isinstance(error, Exception):
                self._halt(error)
            elif self._settings.on_error is None:
                log.error("%s: %s raised %s", self.name, callback, type(error).__name__, exc_info=error)
            else:
                self._settings.on_error(error, item)
        except Fatal as fatal:
            self._halt(fatal)
        except Exception:
            log.exception("%s: on_error failed", self.name)
        except BaseException as fatal:  # such as sys.exit()
            self._halt(fatal)

    def _halt(self, error: BaseException) -> None:
        self._halted = True
        self.fail(error)
        self._notify_all()
