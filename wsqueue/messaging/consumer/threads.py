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
        self._short = False  # whether the latest attempt to start a thread failed
        self._warned = False
        self._lock = threading.Lock()  # guards the two below
        self._unstarted = list(reversed(range(len(workers))))  # the numbers of the workers that have no thread
        self._unfinished = 0  # the items in the inbox, and those that threads are working on

    def submit(self, batches: list[ClaimedBatch]) -> None:
        """Have a thread take up each batch for each of its lines, as far as there are workers.

        If the process has no thread to spare, the work waits for those that there are, and the next call tries again.
        """
        if not (batches or self._short):
            return
        items = [batch for batch in batches for _ in range(min(len(batch.lines), len(self._workers)))]
        with self._lock:
            self._unfinished += len(items)
            self._short = False
            # All start before any has work: a start waits for the new thread, and so for the GIL.
            while self._unstarted and self._started < self._unfinished and not self._short:
                self._start_thread()
        for batch in items:
            self._inbox.put(batch)

    def end(self) -> None:
        for _ in self._workers:
            self._inbox.put(None)

    @property
    def _started(self) -> int:
        return len(self._workers) - len(self._unstarted)

    def _start_thread(self) -> None:
        number = self._unstarted[-1]
        try:
            self._spawn(f"worker-{number + 1}", partial(self._serve, number))
        except RuntimeError as error:
            if not self._warned:
                log.warning("a consumer has only %d of its %d threads: %s", self._started, len(self._workers), error)
            self._short = self._warned = True
        else:
            self._unstarted.pop()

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
