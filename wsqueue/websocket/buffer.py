"""The items between the source's thread and whoever reads them.

Items are added in chunks, and each chunk has one iterator that all readers share. A ``for`` loop runs over that
iterator at the speed of a list's, and what it leaves is still there for the next reader. A chunk stays at the head of
the buffer until it is used up, and the totals follow from the head alone. So readers keep no counts, and Ctrl-C in a
reader neither loses a chunk nor corrupts a count.

That rules out ``queue.Queue``: its head cannot be read in place, and Ctrl-C inside its ``get()`` can drop the item or
leave the queue locked.
"""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice
from operator import attrgetter, length_hint
from typing import TYPE_CHECKING, Any, NamedTuple

from wsqueue.core.deadline import LONGEST_WAIT, Deadline
from wsqueue.core.service import Run
from wsqueue.errors import SourceClosed, WSQueueError
from wsqueue.websocket import sharing
from wsqueue.websocket.chunk import Chunk, Coverage
from wsqueue.websocket.lag import READ_AHEAD
from wsqueue.websocket.locks import held_by_this_thread

if TYPE_CHECKING:
    from wsqueue.websocket.reader import BufferReader

# A full buffer must drain to this share of its limits before the source reads on. Resuming as soon as one item had
# been taken would shrink the chunks to single items.
_RESUME_AT = 7 / 8
_NOTHING: Iterator[Any] = iter(())
_REST = attrgetter("rest")


class _BufferedChunk(NamedTuple):
    chunk: Chunk
    rest: Iterator[Any]
    items_through: int  # all items ever added, up to this chunk's last
    bytes_before: int  # all bytes ever added before this chunk


class ItemBuffer:
    def __init__(self, name: str, max_items: int, max_bytes: int, *, drop_oldest: bool):
        self.name = name
        self.max_items = max_items
        self.max_bytes = max_bytes
        self.drop_oldest = drop_oldest
        self.added = 0
        self.dropped = 0
        self.reader: BufferReader | None = None
        self.coverage: Coverage | None = None  # of the latest connection that has delivered, or is about to
        #: The oldest chunk's iterator once :meth:`next_items` has returned it, or an empty one. It needs no lock.
        self.head: Iterator[Any] = _NOTHING
        # Guards all of the buffer's state. Reentrant, because a signal handler may stop the source during a read.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)  # notified when there are items, or none will come
        self._chunks: deque[_BufferedChunk] = deque()
        self._added_bytes = 0
        self._run: Run | None = None  # the latest run of the source
        self._ended = False
        self._producer: Run | None = None  # the run that may still add items, even if a later one has begun
        self._wanted: dict[object, int] = {}  # what each take() waits for, which may be more than the limits
        self._waiting_run: Run | None = None  # the run to wake when the buffer is empty or has room
        self._resume_bytes = -1  # the size at which that run can read ahead again
        self._size_when_full: int | None = None  # while it is full, the size at which it became so
        self._discarded: Run | None = None  # a run whose items are no longer wanted

    def locked_by_this_thread(self) -> bool:
        return held_by_this_thread(self._changed)

    # The source's side.

    def begin(self, run: Run) -> None:
        with self._lock:
            self._run, self._ended, self.coverage = run, False, None

    def may_produce(self, run: Run) -> bool:
        """Whether no earlier run may still add items. After False, the run is woken when that has changed."""
        with self._lock:
            if self._producer in (None, run):
                return True
            self._wake_later(run)
            return False

    def become_producer(self, run: Run) -> bool:
        """Make this run the producer, unless a later run has begun."""
        with self._lock:
            if self._run is run:
                self._producer = run
            return self._run is run

    def end(self, run: Run) -> None:
        """Say that the run will add nothing more."""
        with self._lock:
            if self._producer is run:
                self._producer = None
                self._wake()
            if self._run is run:
                self._ended = True
                self._changed.notify_all()

    def room(self, run: Run) -> tuple[int, int] | None:
        """The items and bytes that may be added. After None, the run is woken when there is room."""
        if self.drop_oldest:
            return self.max_items, self.max_bytes
        with self._lock:
            count, size = self._fill()
            if count < self.max_items and size < self.max_bytes:
                self._size_when_full = None
                return self.max_items - count, self.max_bytes - size
            if (short := self._most_wanted() - count) > 0:
                return short, self.max_bytes
            if self._size_when_full is None:
                self._size_when_full = size
            self._wake_later(run)
            return None

    def read_ahead_room(self, run: Run, *, for_reply: bool) -> int:
        """The bytes that a lagging source may read beyond ``max_items``. After 0, more room wakes the run."""
        with self._lock:
            size = self._fill()[1]
            limit = min(self.max_bytes, (size if self._size_when_full is None else self._size_when_full) + READ_AHEAD)
            if for_reply:
                limit = self.max_bytes
            if size < limit:
                return limit - size
            self._wake_later(run, resume_bytes=int(limit * _RESUME_AT))
            return 0

    def add(self, run: Run, chunk: Chunk) -> None:
        with self._lock:
            if run is self._discarded:
                return
            self.added += len(chunk.items)
            self._chunks.append(_BufferedChunk(chunk, sharing.over(chunk.items), self.added, self._added_bytes))
            self._added_bytes += chunk.size
            if self.drop_oldest:
                self._drop()
            self._changed.notify_all()

    def settled(self, run: Run) -> bool:
        """Whether the attached reader has dealt with everything. After False, the run is woken when it may have."""
        with self._lock:
            if self.reader is None or not (self._fill()[0] or self.reader.busy):
                return True
            self._wake_later(run)
            return False

    def _drop(self) -> None:
        wanted = self._most_wanted()
        while True:
            count, size = self._fill()
            excess = count - max(self.max_items, wanted)
            if size > self.max_bytes and len(self._chunks) > 1:
                excess = count - wanted
            if excess <= 0:
                return
            self.dropped += len(list(islice(self._chunks[0].rest, excess)))

    # The readers' side.

    def fill(self) -> tuple[int, int]:
        """How many items there are, and their bytes."""
        with self._lock:
            return self._fill()

    def next_items(self, deadline: Deadline) -> Iterator[Any]:
        """The iterator of the oldest chunk. Another reader may empty it first."""
        with self._lock:
            self._await(1, deadline)
            self.head = rest = self._chunks[0].rest
            return rest

    def take(self, least: int, limit: int, deadline: Deadline, waiting: AbstractContextManager[object]) -> list[Any]:
        """Up to ``limit`` items, once there are ``least`` or no more can be waited for. It runs inside ``waiting``."""
        token = object()
        items: list[Any] = []
        try:
            with waiting, self._lock:
                try:
                    self._wanted[token] = least
                    while not items:
                        self._await(least, deadline)
                        # No Python code runs inside this call, so Ctrl-C cannot lose an item on its way into the list.
                        items.extend(islice(chain.from_iterable(map(_REST, self._chunks)), limit))
                    self._wake_if_room()
                finally:
                    self._wanted.pop(token, None)
            return items
        except BaseException:
            if items:
                self.put_back([Chunk(items, "", time.time())])
            raise

    def take_chunks(self, reader: BufferReader, limit: int, limit_bytes: int, deadline: Deadline) -> list[Chunk]:
        chunks: list[Chunk] = []
        with self._lock:
            while not chunks:
                self._await(1, deadline, reader)
                for whole, rest, _, _ in self._chunks:
                    start = len(whole.items) - length_hint(rest)
                    if count := len(list(islice(rest, limit))):
                        chunks.append(whole.part(start, start + count))
                        limit -= count
                        limit_bytes -= chunks[-1].size
                    if limit <= 0 or limit_bytes <= 0:
                        break
            reader.busy = True
            self._wake_if_room()
        return chunks

    def put_back(self, chunks: Iterable[Chunk]) -> None:
        """Return chunks that were taken to the front of the buffer."""
        with self._lock:
            self.head = _NOTHING
            for chunk in reversed(list(chunks)):
                count, size = self._fill()
                bytes_before = self._added_bytes - size - chunk.size
                self._chunks.appendleft(
                    _BufferedChunk(chunk, sharing.over(chunk.items), self.added - count, bytes_before)
                )
            self._changed.notify_all()

    def discard(self) -> int:
        """Empty the buffer, and ignore whatever the current producer still adds. Returns how many items it held."""
        with self._lock:
            self._discarded = self._producer
            return sum(len(list(entry.rest)) for entry in self._chunks)

    @property
    def producing(self) -> bool:
        """Whether the source may still add items that it has read."""
        return self._producer is not None

    def attach(self, reader: BufferReader) -> None:
        with self._lock:
            self.reader = reader
            self._changed.notify_all()

    def release(self, reader: BufferReader, *, detach: bool) -> None:
        with self._lock:
            reader.busy = False
            if detach and self.reader is reader:
                self.reader = None
                self._changed.notify_all()
            self._wake()

    # Called with the lock held.

    def _fill(self) -> tuple[int, int]:
        while self._chunks:
            head = self._chunks[0]
            if left := length_hint(head.rest):
                return self.added - head.items_through + left, self._added_bytes - head.bytes_before
            self._chunks.popleft()
            self.head = _NOTHING
        return 0, 0

    def _most_wanted(self) -> int:
        return max(self._wanted.values(), default=0)

    def _await(self, least: int, deadline: Deadline, reader: BufferReader | None = None) -> None:
        """Wait for ``least`` items. At the deadline or the source's end, one is enough, and none raises."""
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
            self._changed.wait(deadline.left(LONGEST_WAIT))

    def _wake_later(self, run: Run, resume_bytes: int = -1) -> None:
        if run is self._run:  # an earlier run that is still ending is woken by its stop deadline
            self._waiting_run, self._resume_bytes = run, resume_bytes

    def _wake_if_room(self) -> None:
        count, size = self._fill()
        if self._waiting_run is not None and (
            (count <= self.max_items * _RESUME_AT and size <= self.max_bytes * _RESUME_AT)
            or size <= self._resume_bytes
            or count < self._most_wanted()
        ):
            self._wake()

    def _wake(self) -> None:
        if self._waiting_run is not None:
            self._waiting_run.wake()
            self._waiting_run = None
