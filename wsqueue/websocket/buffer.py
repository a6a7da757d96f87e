"""The items between the source's thread and whoever reads them.

They cross a ``queue.Queue`` in parcels, and each parcel has one iterator that all readers share. A ``for`` loop runs
over that iterator at the speed of a list's, and what it leaves is still there for the next reader. A parcel stays at
the head of the queue until it is used up, and the totals follow from the head alone. So readers keep no counts, and
an interrupt can neither lose an item nor spoil one.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterator
from itertools import chain, islice
from operator import length_hint
from typing import Any, NamedTuple

from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.core.service import Run
from wsqueue.errors import SourceClosed, WSQueueError

# Reading resumes at this fill, not at the first free place, or parcels would shrink to single items.
_RESUME_AT = 7 / 8


class Parcel(NamedTuple):
    """Items that were read together."""

    items: list[Any]
    connection: str  # unique across processes and restarts
    arrived: float  # by time.time()
    size: int = 0  # the bytes of the messages that the items came from


class _Entry(NamedTuple):
    parcel: Parcel
    rest: Iterator[Any]
    items_through: int  # all items ever added, up to this parcel's last
    bytes_before: int  # all bytes ever added before this parcel


class Buffer(queue.Queue[_Entry]):
    def __init__(self, name: str, max_items: int, max_bytes: int, *, drop_oldest: bool):
        super().__init__()
        # Reentrant, for a signal handler that stops the source while its thread is in the middle of a read.
        self.mutex = threading.RLock()  # type: ignore[assignment]
        self.not_empty = threading.Condition(self.mutex)
        self.name = name
        self.max_items = max_items
        self.max_bytes = max_bytes
        self.drop_oldest = drop_oldest
        self.added = 0
        self.dropped = 0
        self.reader: Reader | None = None
        # The queue's mutex guards all of the state.
        self._added_bytes = 0
        self._run: Run | None = None  # the latest to fill the buffer
        self._ended = False
        self._filler: Run | None = None  # has had a connection and may still add, even if a later run has begun
        self._wanted: dict[object, int] = {}  # what each take() waits for, which may be more than the limits
        self._sleeper: Run | None = None  # waits for the buffer to empty or to have room

    # The source's side.

    def begin(self, run: Run) -> None:
        with self.mutex:
            self._run, self._ended = run, False

    def vacant(self, run: Run) -> bool:
        """Whether no earlier run may still add items. After False, the run is woken when that has changed."""
        with self.mutex:
            if self._filler in (None, run):
                return True
            self._sleep(run)
            return False

    def occupy(self, run: Run) -> bool:
        """Become the one that adds items, unless a later run has begun."""
        with self.mutex:
            if self._run is run:
                self._filler = run
            return self._run is run

    def end(self, run: Run) -> None:
        """Say that the run will add nothing more."""
        with self.mutex:
            if self._filler is run:
                self._filler = None
                self._wake()
            if self._run is run:
                self._ended = True
                self.not_empty.notify_all()

    def room(self, run: Run) -> tuple[int, int] | None:
        """The items and bytes that may be added. After None, the run is woken when there is room."""
        if self.drop_oldest:
            return self.max_items, self.max_bytes
        with self.mutex:
            count, size = self._fill()
            if count < self.max_items and size < self.max_bytes:
                return self.max_items - count, self.max_bytes - size
            if (short := self._most_wanted() - count) > 0:
                return short, self.max_bytes
            self._sleep(run)
            return None

    def add(self, parcel: Parcel) -> None:
        with self.mutex:
            self.added += len(parcel.items)
            self._put(_Entry(parcel, iter(parcel.items), self.added, self._added_bytes))
            self._added_bytes += parcel.size
            if self.drop_oldest:
                self._drop()
            self.not_empty.notify_all()

    def settled(self, run: Run) -> bool:
        """Whether the attached reader has dealt with everything. After False, the run is woken when it may have."""
        with self.mutex:
            if self.reader is None or not (self._fill()[0] or self.reader.owes):
                return True
            self._sleep(run)
            return False

    def _drop(self) -> None:
        wanted = self._most_wanted()
        while True:
            count, size = self._fill()
            excess = count - max(self.max_items, wanted)
            if size > self.max_bytes and len(self.queue) > 1:
                excess = count - wanted
            if excess <= 0:
                return
            self.dropped += len(list(islice(self.queue[0].rest, excess)))

    # The readers' side.

    def fill(self) -> tuple[int, int]:
        """How many items there are, and their bytes."""
        with self.mutex:
            return self._fill()

    def next_items(self, deadline: Deadline) -> Iterator[Any]:
        """The iterator of the oldest parcel. Another reader may empty it first."""
        with self.mutex:
            self._await(1, deadline)
            head: _Entry = self.queue[0]
            return head.rest

    def take(self, least: int, most: int, deadline: Deadline) -> list[Any]:
        """Up to ``most`` items, once there are ``least`` or no more can be waited for."""
        token = object()
        with self.mutex:
            try:
                self._wanted[token] = least
                while True:
                    self._await(least, deadline)
                    if items := list(islice(chain.from_iterable(entry.rest for entry in self.queue), most)):
                        self._wake_if_room()
                        return items
            finally:
                self._wanted.pop(token, None)

    def take_parcels(self, reader: Reader, most: int, most_bytes: int, deadline: Deadline) -> list[Parcel]:
        parcels: list[Parcel] = []
        with self.mutex:
            while not parcels:
                self._await(1, deadline, reader)
                for whole, rest, _, _ in self.queue:
                    if items := list(islice(rest, most)):
                        size = whole.size * len(items) // len(whole.items)
                        parcels.append(Parcel(items, whole.connection, whole.arrived, size))
                        most -= len(items)
                        most_bytes -= size
                    if most <= 0 or most_bytes <= 0:
                        break
            reader.owes = True
            self._wake_if_room()
        return parcels

    def clear(self) -> int:
        with self.mutex:
            count = sum(len(list(entry.rest)) for entry in self.queue)
            self._wake_if_room()
            return count

    def attach(self, reader: Reader) -> None:
        with self.mutex:
            self.reader = reader
            self.not_empty.notify_all()

    def release(self, reader: Reader, *, detach: bool) -> None:
        with self.mutex:
            reader.owes = False
            if detach and self.reader is reader:
                self.reader = None
                self.not_empty.notify_all()
            self._wake()

    # With the mutex held.

    def _fill(self) -> tuple[int, int]:
        while self.queue:
            head: _Entry = self.queue[0]
            if left := length_hint(head.rest):
                return self.added - head.items_through + left, self._added_bytes - head.bytes_before
            self._get()
        return 0, 0

    def _most_wanted(self) -> int:
        return max(self._wanted.values(), default=0)

    def _await(self, least: int, deadline: Deadline, reader: Reader | None = None) -> None:
        """Wait for ``least`` items. At the deadline or the end any will do, and with none this raises."""
        while True:
            if reader is not None and reader is not self.reader:
                raise SourceClosed(f"this reader of {self.name} is closed")
            self._wake_if_room()
            count, _ = self._fill()
            if count >= least or (count and (self._ended or deadline.passed)):
                return
            if self._run is None:
                raise WSQueueError(f"{self.name} has not been started in this process: call start() or use `with`")
            if self._ended:
                self._run.raise_error()
                raise SourceClosed(f"{self.name} has ended")
            if deadline.passed:
                raise queue.Empty
            self.not_empty.wait(deadline.left(LONGEST_WAIT))

    def _sleep(self, run: Run) -> None:
        if run is self._run:  # an older run that is still ending goes by its deadline
            self._sleeper = run

    def _wake_if_room(self) -> None:
        count, size = self._fill()
        if self._sleeper is not None and (
            (count <= self.max_items * _RESUME_AT and size <= self.max_bytes * _RESUME_AT)
            or count < self._most_wanted()
        ):
            self._wake()

    def _wake(self) -> None:
        if self._sleeper is not None:
            self._sleeper.wake()
            self._sleeper = None


class Reader:
    """How a service that owns a source reads it: in parcels, and saying when it has dealt with them.

    While a reader is attached, a stopping source keeps its connection open for sending until the reader is done or
    the stop's deadline is near. With ``settle_before_connect`` it also waits for that before each attempt.
    """

    def __init__(self, buffer: Buffer, stop: Callable[[Deadline], None], *, settle_before_connect: bool):
        self.settle_before_connect = settle_before_connect
        self.owes = False  # whether it has got anything since done()
        #: The threads that a stopping source waits for, and that therefore must not wait for it.
        self.threads: set[threading.Thread] = set()
        #: Asks the source to stop by a deadline, without blocking.
        self.stop_source = stop
        self._buffer = buffer
        buffer.attach(self)

    def get(self, limit: int, limit_bytes: int, timeout: float | None) -> list[Parcel]:
        """At most ``limit`` items of about ``limit_bytes``, once there is any. Raises as the source's ``get``."""
        self.threads.add(threading.current_thread())
        return self._buffer.take_parcels(self, max(limit, 1), limit_bytes, Deadline(timeout))

    def done(self) -> None:
        """Say that everything got so far has been dealt with."""
        self._buffer.release(self, detach=False)

    def discard(self) -> int:
        """Empty the buffer, and return how many items it held."""
        return self._buffer.clear()

    def close(self) -> None:
        self._buffer.release(self, detach=True)
