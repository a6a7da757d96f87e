"""The threads of a Processor.

The feeder thread moves items from the source to a keyed queue, and the workers take turns from there. A turn is as many
handler calls as fit into a millisecond, so a quick handler does not pay for a lock with every item.
"""

from __future__ import annotations

import logging
import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wsqueue.core import checks
from wsqueue.core.service import Run, Service
from wsqueue.errors import Fatal, SourceClosed
from wsqueue.websocket.chunk import Chunk
from wsqueue.websocket.keyed_queue import KeyedQueue, Turn
from wsqueue.websocket.source import WebSocketSource

log = logging.getLogger("wsqueue.websocket.processor")

# How far to read ahead of the workers, to find other keys behind a slow one.
_AHEAD = 1000
_AHEAD_BYTES = 1024 * 1024
# drop_oldest cannot drop what was read ahead, so with it that is only what the workers handle in this many seconds.
_LIVE_AHEAD_TIME = 0.01
_TURN_TIME = 0.001
_LOCK_RETRY = 0.0001
# How often the feeder, while it waits for the source, checks whether the run should quit.
_POLL_INTERVAL = 0.5
# How often the feeder, while it has read enough, counts again. A turn may take many items and then block in a call.
_RECOUNT_INTERVAL = 0.05


@dataclass(frozen=True)
class ProcessorSettings:
    name: str
    handler: Callable[[Any], object]
    concurrency: int
    batch_size: int | None
    batch_timeout: float
    key: Callable[[Any], Hashable] | None
    on_error: Callable[[Exception, Any], object] | None


class _Slot:
    """One unit of ``concurrency``. A worker holds it for a turn, and counts that turn's items here without a lock."""

    def __init__(self) -> None:
        self.turn: Turn | None = None
        self.until = 0.0  # by time.monotonic(). The turn begins no further call from then on
        self.begun = self.handled = self.failed = 0


class ProcessorState:
    """What outlasts a run, so that a restart loses no item, keeps each key's order and respects ``concurrency``."""

    def __init__(self, concurrency: int):
        self.lock = threading.RLock()  # guards the queue and the slots. Reentrant: a signal handler may call stop()
        self.for_workers = threading.Condition(self.lock)
        self.for_feeder = threading.Condition(self.lock)
        self.queued = KeyedQueue()
        self.slots = [_Slot() for _ in range(concurrency)]
        self.free_slots = self.slots.copy()
        self.feeding = threading.Lock()  # keeps a run's items behind those that an earlier one is still enqueuing
        self.added = self.failed_keys = 0

    @property
    def unfinished(self) -> bool:
        return self.queued.count > 0 or len(self.free_slots) < len(self.slots)

    @property
    def finished(self) -> int:
        return sum(slot.handled + slot.failed for slot in self.slots)

    def counts(self) -> dict[str, int]:
        """This takes no lock, which a signal handler's stop() would wait for."""
        each = [(slot.handled, slot.failed, slot.begun) for slot in self.slots]
        handled, failed, begun = map(sum, zip(*each, strict=True))
        return {
            "handled": handled,
            "failed": failed + self.failed_keys,
            "running": begun - handled - failed,
            "waiting": self.added - begun,
        }


class ProcessorRun(Run):
    def __init__(self, processor: Service, source: WebSocketSource, settings: ProcessorSettings, state: ProcessorState):
        super().__init__(settings.name)
        self._processor = processor
        self._settings = settings
        self._state = state
        self._reader = source.attach_reader(settle_before_connect=False)
        self._enough = settings.concurrency * (settings.batch_size or 1)
        self._drops_oldest = source.overflow == "drop_oldest"
        self._ahead = self._enough if self._drops_oldest else max(self._enough, _AHEAD)
        self._paced_at, self._finished_then = time.monotonic(), state.finished
        self._source_ended = False  # and all of its items are in the keyed queue
        self._feeder_waits = False  # for the workers to make room
        self._halted = False  # by a handler's Fatal, or by a stop's deadline
        self._source_run = source.start().latest_run

    def wake(self) -> None:
        if self._source_run is not None:
            self._source_run.ask_to_stop(self.deadline)
        self._end_turns()

    def _end_turns(self) -> None:
        """Make every thread ask :meth:`_should_quit` before its next call."""
        with self._state.lock:
            for slot in self._state.slots:
                slot.until = 0
            self._notify_all()

    def _notify_all(self) -> None:
        with self._state.lock:
            self._state.for_workers.notify_all()
            self._state.for_feeder.notify_all()

    def left(self) -> str:
        stats = self._processor.stats()
        return f"{stats['running']} items are being handled and {stats['waiting']} are waiting"

    def unfinished(self) -> str | None:
        return self.left() if self._state.unfinished or not self._reader.drained else None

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
            with state.lock:
                while state.unfinished and not self._should_quit():
                    state.for_feeder.wait(self.deadline.left())
            self._reader.close()
            if self._halted:  # a handler's Fatal halts the run a moment before it asks for the stop
                self.stopping.wait()
                self.wake()
            if self._source_run is not None and self._source_run.stopping.is_set():
                self._source_run.join(self.deadline)

    # The feeder

    def _feed(self) -> None:
        state = self._state
        while True:
            with state.lock:
                while not self._should_quit():
                    for slot in state.slots:
                        if slot.turn is not None:
                            state.queued.recount(slot.turn)
                    if self._drops_oldest:
                        self._pace()
                    if self._needs_items():
                        break
                    self._feeder_waits = True
                    state.for_feeder.wait(self.deadline.left(_RECOUNT_INTERVAL))
                else:
                    return
                wanted = self._ahead - state.queued.count
            try:
                chunks = self._reader.get(wanted, _AHEAD_BYTES, _POLL_INTERVAL)
            except queue.Empty:
                continue
            self._enqueue(chunks)

    def _pace(self) -> None:
        """Fit the reading ahead to the workers' latest speed."""
        now = time.monotonic()
        if (elapsed := now - self._paced_at) >= _LIVE_AHEAD_TIME:
            finished = self._state.finished
            ahead = int((finished - self._finished_then) * _LIVE_AHEAD_TIME / elapsed)
            self._ahead = max(self._enough, min(ahead, _AHEAD, self._reader.capacity // 10))
            self._paced_at, self._finished_then = now, finished

    def _needs_items(self) -> bool:
        queued = self._state.queued
        return queued.count < self._enough or (queued.count <= self._ahead // 2 and queued.size < _AHEAD_BYTES)

    def _enqueue(self, chunks: list[Chunk]) -> None:
        state, now = self._state, time.monotonic()
        grouped = [(self._by_key(chunk.items), chunk.size // len(chunk.items)) for chunk in chunks]
        with state.lock:
            for groups, item_size in grouped:
                for key, items in groups.items():
                    state.queued.add(key, items, item_size, now)
                    state.added += len(items)
            state.for_workers.notify()

    def _by_key(self, items: list[Any]) -> Mapping[Hashable, list[Any]]:
        key = self._settings.key
        if key is None or self._settings.concurrency == 1:  # a single worker handles all items in order anyway
            return {None: items}
        groups = defaultdict(list)
        for item in items:
            try:
                groups[key(item)].append(item)
            except BaseException as error:
                self._state.failed_keys += 1
                self._report("key", error, item)
        return groups

    # The workers

    def _run_worker(self) -> None:
        state, handler, clock = self._state, self._settings.handler, time.monotonic
        self._reader.threads.add(threading.current_thread())
        checked: type = type(None)  # the type of the handler's latest result, which need not be checked again
        with state.lock:
            slot = self._begin_turn()
        while slot is not None and (turn := slot.turn) is not None:
            count = turn.items_per_call
            for argument in turn.arguments:
                slot.begun += count
                try:
                    if type(result := handler(argument)) is not checked:
                        checks.ran("handler", result)
                        checked = type(result)
                except BaseException as error:
                    self._report("the handler", error, argument)
                    slot.failed += count
                else:
                    slot.handled += count
                if clock() >= slot.until:
                    break
            # A thread that blocks on a lock gets it before it has the GIL, so the running one has to block next.
            # With short turns, that convoy would never end.
            while not state.lock.acquire(blocking=False):
                time.sleep(_LOCK_RETRY)
            try:
                state.queued.finish(turn)
                slot.turn = None
                state.free_slots.append(slot)
                if self._source_ended:
                    self._notify_all()
                slot = self._begin_turn()
            finally:
                state.lock.release()

    def _begin_turn(self) -> _Slot | None:
        """With the lock held, wait for a turn, and return the slot that has it. None means that the worker is done."""
        state, queued, batch_size = self._state, self._state.queued, self._settings.batch_size
        while not self._should_quit() and (queued.count or not self._source_ended):
            turn, wait = None, math.inf
            if state.free_slots and queued.available:
                if batch_size is None:
                    turn = queued.take_singly()
                elif (wait := self._batch_wait(batch_size)) <= 0:
                    turn = queued.take_batch(batch_size)
            if self._feeder_waits and self._needs_items():
                self._feeder_waits = False
                state.for_feeder.notify_all()
            if turn is not None:
                slot = state.free_slots.pop()
                slot.turn, slot.until = turn, min(time.monotonic() + _TURN_TIME, self.deadline.at)
                if queued.available and state.free_slots:
                    state.for_workers.notify()
                return slot
            if queued.count or not self._source_ended:  # take_singly() may have found that other turns took the rest
                state.for_workers.wait(min(wait, self.deadline.left()))
        self._notify_all()  # a later run's worker may be waiting for a key that this one has freed
        return None

    def _batch_wait(self, batch_size: int) -> float:
        """How much longer the available items wait for more to join them."""
        queued = self._state.queued
        if queued.available >= batch_size or self._source_ended or self.stopping.is_set() or not self._needs_items():
            return 0
        return queued.oldest() + self._settings.batch_timeout - time.monotonic()

    # Errors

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
        self._end_turns()
        self.fail(error)
