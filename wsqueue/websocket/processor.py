"""Processor: a pool of threads that works off a source in memory."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from wsqueue.core import checks, fork
from wsqueue.core.service import STOP_TIMEOUT, Run, Service
from wsqueue.errors import Fatal, SourceClosed
from wsqueue.websocket.backlog import Backlog, Job, Waiting
from wsqueue.websocket.buffer import Parcel
from wsqueue.websocket.source import WebSocketSource

log = logging.getLogger(__name__)

# How far to read ahead of the workers, to find other keys behind a slow one.
_AHEAD = 1000
_AHEAD_BYTES = 1024 * 1024
# How often a wait for the source looks up to see whether the run has given up.
_LOOK_UP = 0.5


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
        batch_timeout: float = 1,
        key: Callable[[Any], Hashable] | None = None,
        on_error: Callable[[Exception, Any], object] | None = None,
    ):
        self.source = checks.instance("source", source, WebSocketSource)
        self.name = f"{source.name}.processor"
        self._handler = checks.function("handler", handler)
        self._concurrency = checks.integer("concurrency", concurrency)
        self._batch_size = checks.optional_integer("batch_size", batch_size)
        self._batch_timeout = checks.seconds("batch_timeout", batch_timeout, zero=True)
        self._key = checks.optional_function("key", key)
        self._on_error = checks.optional_function("on_error", on_error)
        self._shared = _Shared()
        super().__init__()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._shared = _Shared()

    def _new_run(self) -> Run:
        return _Pool(self)

    def __repr__(self) -> str:
        return f"<Processor of {self.source!r}>"

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> bool:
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
        """The processor's figures, in items, as a flat dict."""
        fork.notice()
        shared = self._shared
        return {
            "handled": shared.handled,
            "failed": shared.failed,
            "running": shared.running,
            "waiting": shared.backlog.count + self.source.stats()["buffered"],
        }


class _Shared:
    """What outlasts a run, so that a restart loses no item and keeps each key's order."""

    def __init__(self) -> None:
        lock = threading.RLock()  # guards all of this. Reentrant, since a signal handler may call stop()
        self.for_workers = threading.Condition(lock)
        self.for_feeder = threading.Condition(lock)
        self.backlog = Backlog()
        self.handled = self.failed = self.running = 0
        self.calls = 0  # of the handler, an earlier run's included
        self.feeding = threading.Lock()  # keeps a run's items behind those that an earlier one is still lining up


class _Pool(Run):
    """One thread feeds the backlog from the source, and the others take jobs from it."""

    def __init__(self, processor: Processor):
        super().__init__(processor.name)
        self._processor = processor
        self._shared = processor._shared
        self._job_size = processor._batch_size or 1
        self._enough = processor._concurrency * self._job_size
        # What is read ahead can no longer be dropped, and a live view wants the newest.
        self._ahead = self._enough if processor.source.overflow == "drop_oldest" else max(self._enough, _AHEAD)
        self._fed = False  # the source has ended and everything is in the backlog
        self._halted = False  # by a handler's Fatal, or by a stop's deadline
        self._reader = processor.source._reader(settle_before_connect=False)
        self._source_run = processor.source.start().latest_run

    def wake(self) -> None:
        if self._source_run is not None:
            self._source_run.ask_to_stop(self.deadline)
        self._notify_all()

    def _notify_all(self) -> None:
        with self._shared.for_workers:
            self._shared.for_workers.notify_all()
            self._shared.for_feeder.notify_all()

    def left(self) -> str:
        stats = self._processor.stats()
        return f"{stats['running']} items are being handled and {stats['waiting']} are waiting"

    def _given_up(self) -> bool:
        if self.stopping.is_set() and (self.deadline.passed or self._processor.latest_run is not self):
            self._halted = True  # for good: a later stop's deadline brings no worker back
        return self._halted

    def work(self) -> None:
        shared = self._shared
        try:
            for number in range(self._processor._concurrency):
                self.spawn(f"worker-{number + 1}", self._work_off)
            with shared.feeding, suppress(SourceClosed):
                self._feed()
        finally:  # the source's fatal error, too, waits until its items are handled
            self._fed = True
            self._notify_all()
            with shared.for_feeder:
                while (shared.backlog.count or shared.running) and not self._given_up():
                    shared.for_feeder.wait(self.deadline.left())
            self._reader.close()
            if self._source_run is not None and self._source_run.stopping.is_set():
                self._source_run.join(self.deadline)

    def _feed(self) -> None:
        shared = self._shared
        while True:
            with shared.for_feeder:
                while not self._hungry() and not self._given_up():
                    shared.for_feeder.wait(self.deadline.left())
                if self._given_up():
                    return
                wanted = self._ahead - shared.backlog.count
            try:
                parcels = self._reader.get(wanted, _AHEAD_BYTES, _LOOK_UP)
            except queue.Empty:
                continue
            self._line_up(parcels)

    def _hungry(self) -> bool:
        backlog = self._shared.backlog
        return backlog.count < self._enough or (backlog.count <= self._ahead // 2 and backlog.size < _AHEAD_BYTES)

    def _line_up(self, parcels: list[Parcel]) -> None:
        # One worker keeps every order there is.
        key = self._processor._key if self._processor._concurrency > 1 else None
        now = time.monotonic()
        keyed = []
        for parcel in parcels:
            size = parcel.size // len(parcel.items)
            for item in parcel.items:
                try:
                    hash(line := key(item) if key else None)
                except BaseException as error:
                    with self._shared.for_workers:
                        self._shared.failed += 1
                    self._report("key", error, item)
                else:
                    keyed.append((line, Waiting(item, size, now)))
        with self._shared.for_workers:
            for line, waiting in keyed:
                self._shared.backlog.add(line, waiting)
            self._shared.for_workers.notify()

    def _work_off(self) -> None:
        processor, shared = self._processor, self._shared
        self._reader.threads.add(threading.current_thread())
        while job := self._next_job():
            argument = job.items if processor._batch_size else job.items[0]
            count, succeeded = len(job.items), False
            try:
                checks.ran("handler", processor._handler(argument))
                succeeded = True
            except BaseException as error:
                self._report("the handler", error, argument)
            with shared.for_workers:
                shared.backlog.finish(job)
                shared.running -= count
                shared.calls -= 1
                if succeeded:
                    shared.handled += count
                else:
                    shared.failed += count
                if self._fed:
                    self._notify_all()

    def _next_job(self) -> Job | None:
        shared, backlog = self._shared, self._shared.backlog
        with shared.for_workers:
            while not self._given_up() and (backlog.count or not self._fed):
                wait = self.deadline.left()
                free = shared.calls < self._processor._concurrency
                if free and backlog.available and (wait := min(wait, self._batch_wait())) <= 0:
                    job = backlog.take(self._job_size)
                    shared.running += len(job.items)
                    shared.calls += 1
                    if backlog.available:
                        shared.for_workers.notify()
                    if self._hungry():
                        shared.for_feeder.notify_all()
                    return job
                shared.for_workers.wait(wait)
            self._notify_all()  # a line that this worker has freed may be for a later run's
            return None

    def _batch_wait(self) -> float:
        """How much longer the available items wait for more to join them."""
        backlog = self._shared.backlog
        if backlog.available >= self._job_size or self._fed or self.stopping.is_set() or not self._hungry():
            return 0
        return backlog.oldest() + self._processor._batch_timeout - time.monotonic()

    def _report(self, culprit: str, error: BaseException, item: object) -> None:
        processor = self._processor
        processor.events.emit(f"{self.name}.failed", error=type(error).__name__)
        try:
            if isinstance(error, Fatal) or not isinstance(error, Exception):
                self._halt(error)
            elif processor._on_error is None:
                log.error("%s: %s raised %s", self.name, culprit, type(error).__name__, exc_info=error)
            else:
                processor._on_error(error, item)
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
