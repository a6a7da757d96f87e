"""The one lifecycle of everything that runs in the background.

A :class:`Service` is the object that users hold: settings, counters and events. Each ``start()`` makes a new
:class:`Run`, which owns the threads and their state. So a run that outlives its ``stop()`` cannot disturb the next.
"""

from __future__ import annotations

import atexit
import logging
import os
import queue
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from wsqueue.core import checks, fork, frontend
from wsqueue.core.checks import Duration
from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.errors import UnfinishedWork
from wsqueue.events import Events

log = logging.getLogger("wsqueue.service")

STOP_TIMEOUT = 30.0
EXIT_TIMEOUT = 5.0
# The last is Ctrl-Break, by which one process asks another to stop on Windows.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]

S = TypeVar("S", bound="Service")


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a named daemon thread. All of wsqueue's threads are started here."""
    thread = threading.Thread(target=frontend.current.for_thread(target), name=f"wsqueue-{name}", daemon=True)
    thread.start()
    return thread


class Run(ABC):
    """A service from one start to its end, which comes when all of its threads have ended."""

    def __init__(self, name: str):
        self.name = name
        self.stopping = threading.Event()
        self.deadline = Deadline(None)  # of the latest request to stop
        self.ended = threading.Event()
        self.error: BaseException | None = None
        self.error_seen = False
        self.watchers: list[Callable[[], object]] = []  # called at a fatal error and at the end
        self._lock = threading.Lock()  # guards error and _threads
        self._threads: set[threading.Thread] = set()
        self._finished: list[threading.Thread] = []

    @property
    def live(self) -> bool:
        """Whether it has threads in this process. A forked child has none of its parent's."""
        return _live.get(self) == os.getpid()

    @abstractmethod
    def work(self) -> None:
        """The run's first thread. It finishes the work in hand once ``stopping`` is set."""

    @abstractmethod
    def wake(self) -> None:
        """Make the threads notice ``stopping``. Must not block, and may be called at any time."""

    @abstractmethod
    def left(self) -> str:
        """What is unfinished, for the log of a stop that ran out of time."""

    def unfinished(self) -> str | None:
        """After a stop, a description of the items that the process's exit would lose, or None."""
        return None

    def spawn(self, role: str, target: Callable[[], object]) -> None:
        """Start one of the run's threads. An exception that escapes it is the run's fatal error."""

        def body() -> None:
            with self._lock:
                self._threads.add(threading.current_thread())  # in case Ctrl-C interrupted spawn() before it did
            try:
                target()
            except BaseException as error:
                self.fail(error)
            finally:
                self._retire()

        with self._lock:
            self._threads.add(start_thread(f"{self.name}-{role}", body))

    def _retire(self) -> None:
        with self._lock:
            self._threads.remove(threading.current_thread())
            self._finished = [*filter(threading.Thread.is_alive, self._finished), threading.current_thread()]
            if self._threads:
                return
        _live.pop(self, None)
        self.ended.set()
        self._tell_watchers()

    def _tell_watchers(self) -> None:
        for watcher in self.watchers.copy():
            watcher()

    def fail(self, error: BaseException) -> None:
        """End the run with a fatal error. The first one is kept."""
        with self._lock:
            if self.error is not None:
                return
            self.error = error
        log.error("%s failed: %s: %s", self.name, type(error).__name__, error)
        if not self.stopping.is_set():
            self.ask_to_stop(Deadline(STOP_TIMEOUT))
        self._tell_watchers()

    def ask_to_stop(self, deadline: Deadline) -> None:
        self.deadline = deadline
        self.stopping.set()
        self.wake()

    def join(self, deadline: Deadline) -> bool:
        """Wait for the end. One of the run's own threads would wait for itself, and gets False at once."""
        if threading.current_thread() in self._threads or not deadline.wait(self.ended):
            return False
        for thread in self._finished:
            thread.join(1)  # all that it still has to do is return
        return True

    def raise_error(self) -> None:
        if self.error is not None:
            self.error_seen = True
            raise self.error


class Service(frontend.Displayable, ABC):
    """Something that works in the background between :meth:`start` and :meth:`stop`."""

    def __init__(self) -> None:
        self.events = Events()
        self.latest_run: Run | None = None
        self._starting = threading.RLock()  # lets one of several callers of start() make the run
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self.latest_run = None
        self._starting = threading.RLock()

    @abstractmethod
    def _new_run(self) -> Run:
        """Prepare a run, in the thread that called :meth:`start`. An exception refuses the start."""

    @abstractmethod
    def stats(self) -> dict[str, Any]:
        """The service's counters and state, as a flat dict."""

    @property
    def running(self) -> bool:
        """Whether it has been started, and has neither ended nor been told to stop."""
        fork.notice()
        run = self.latest_run
        return run is not None and not run.stopping.is_set() and not run.ended.is_set()

    def start(self: S) -> S:
        """Start, unless it is running already, and return the service."""
        fork.notice()
        with self._starting, frontend.current.starting(self):
            if not self.running:
                run = self._new_run()
                try:
                    self.latest_run, _live[run] = run, os.getpid()
                    run.spawn("main", run.work)
                except BaseException:  # Ctrl-C, or no more threads: stop what has begun, and stay stopped
                    self.latest_run = None
                    _live.pop(run, None)
                    run.ask_to_stop(Deadline(STOP_TIMEOUT))
                    raise
        return self

    def stop(self, timeout: Duration | None = STOP_TIMEOUT) -> bool:
        """Finish the work in hand and stop. Returns False if that takes more than ``timeout`` seconds."""
        deadline = Deadline(checks.optional_seconds("timeout", timeout, zero=True))
        fork.notice()
        run = self.latest_run
        return run is None or stop_runs([run], deadline)

    def wait(self, timeout: Duration | None = None) -> bool:
        """Block until the service ends, and raise its fatal error. Returns False after ``timeout`` seconds."""
        deadline = Deadline(checks.optional_seconds("timeout", timeout, zero=True))
        fork.notice()
        run = self.latest_run
        if run is None:
            return True
        if not run.join(deadline):
            return False
        run.raise_error()
        return True

    def __enter__(self: S) -> S:
        return self.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop()
        if kind is None and self.latest_run is not None and not self.latest_run.error_seen:
            self.latest_run.raise_error()


def run(*services: Service) -> None:
    """Start the services, and block until SIGINT, SIGTERM, a fatal error or the end of them all.

    Then stop them all, and raise the fatal error if there was one, or :class:`UnfinishedWork` if an ingest or a
    processor still holds items. A second Ctrl-C cuts the stop short.
    """
    if not services:
        raise TypeError("run() needs at least one service")
    for service in services:
        if not isinstance(service, Service):
            raise TypeError(f"run() takes services such as Consumer and Ingest, not {type(service).__name__}")
    runs: list[Run] = []
    changes: queue.Queue[None] = queue.Queue()
    failed: list[Run] = []
    try:
        with suppress(KeyboardInterrupt), ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                for number in _STOP_SIGNALS:
                    previous = signal.signal(number, signal.default_int_handler)
                    handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
            for service in services:
                if started := service.start().latest_run:
                    runs.append(started)
                    started.watchers.append(lambda: changes.put(None))
            while not (failed := [r for r in runs if r.error]) and not all(r.ended.is_set() for r in runs):
                with suppress(queue.Empty):
                    changes.get(timeout=LONGEST_WAIT)
    finally:
        stop_runs(runs, Deadline(STOP_TIMEOUT))
    for each in failed + runs:
        each.raise_error()
    if lost := [f"{each.name} stopped with work left: {left}" for each in runs if (left := each.unfinished())]:
        raise UnfinishedWork("; ".join(lost))


def stop_runs(runs: Iterable[Run], deadline: Deadline) -> bool:
    """Stop the runs side by side."""
    runs = list(runs)
    for each in runs:
        each.ask_to_stop(deadline)
    late = [each for each in runs if not each.join(deadline)]
    for each in late:
        if deadline.passed:
            log.warning("%s did not stop in time: %s", each.name, each.left())
    return not late


_live: dict[Run, int] = {}  # each with the id of the process that started it


@atexit.register
def _stop_at_exit() -> None:
    fork.notice()
    stop_runs([each for each in _live.copy() if each.live], Deadline(EXIT_TIMEOUT))
