"""A consumer's worker threads, which start when there is work for them, and end when there has long been none."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable
from functools import partial

from wsqueue.messaging.consumer.batch import ClaimedBatch
from wsqueue.messaging.consumer.executor import Worker

log = logging.getLogger(__name__)

#: A thread ends after this many seconds without work.
IDLE_TIME = 60.0

Spawn = Callable[[str, Callable[[], object]], None]


class WorkerThreads:
    """Each thread calls ``work(worker, batch)`` with a worker of its own. Only the claim loop calls the methods."""

    def __init__(self, workers: list[Worker], spawn: Spawn, work: Callable[[Worker, ClaimedBatch], None]):
        self._workers = workers
        self._spawn = spawn
        self._work = work
        self._inbox: queue.Queue[ClaimedBatch | None] = queue.Queue()
        self._warned = False
        self._lock = threading.Lock()  # guards the two below
        self._unstarted = list(reversed(range(len(workers))))  # the numbers of the workers that have no thread
        self._unfinished = 0  # the items in the inbox, and those that threads are working on

    def submit(self, batch: ClaimedBatch) -> None:
        """Have a thread take up the batch for each of its lines, as far as there are workers."""
        count = min(len(batch.lines), len(self._workers))
        with self._lock:
            self._unfinished += count
            # All start before any has work: a start waits for the new thread, and so for the GIL.
            while self._unstarted and self._started < self._unfinished and self._start_thread():
                self._unstarted.pop()
        for _ in range(count):
            self._inbox.put(batch)

    def end(self) -> None:
        for _ in self._workers:
            self._inbox.put(None)

    @property
    def _started(self) -> int:
        return len(self._workers) - len(self._unstarted)

    def _start_thread(self) -> bool:
        number = self._unstarted[-1]
        try:
            self._spawn(f"worker-{number + 1}", partial(self._serve, number))
        except RuntimeError as error:  # the process may have no more threads
            if not self._started:
                raise
            if not self._warned:
                self._warned = True
                log.warning(
                    "a consumer goes on with %d of its %d threads: %s", self._started, len(self._workers), error
                )
            return False
        return True

    def _serve(self, number: int) -> None:
        while self._serve_next(number):
            pass

    def _serve_next(self, number: int) -> bool:
        """Returns False when the thread is to end."""
        try:
            batch = self._inbox.get(timeout=IDLE_TIME)
        except queue.Empty:
            with self._lock:
                if self._started <= self._unfinished:  # submit() counts on this thread
                    return True
                self._unstarted.append(number)
                return False
        if batch is None:
            return False
        try:
            self._work(self._workers[number], batch)
        finally:
            with self._lock:
                self._unfinished -= 1
        return True
