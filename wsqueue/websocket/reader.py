"""How an Ingest or a Processor reads the source that it owns."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.websocket.buffer import ItemBuffer
from wsqueue.websocket.callbacks import ITEM_SOURCES, wrong_result
from wsqueue.websocket.chunk import Chunk, Coverage


class BufferReader:
    """Takes items in chunks, and reports when they have been dealt with.

    While a reader is attached, a stopping source keeps its connection open for sending until the reader is done or
    the stop's deadline is near. With ``settle_before_connect`` it also waits for that before each attempt. With
    ``for_ingest``, a message that cannot be used becomes a ``BadMessage`` among the items.
    """

    def __init__(
        self,
        buffer: ItemBuffer,
        stop: Callable[[Deadline], None],
        on_frame: Callable[[Any, Any], object] | None,
        *,
        settle_before_connect: bool,
        for_ingest: bool,
    ):
        self.settle_before_connect = settle_before_connect
        self.for_ingest = for_ingest
        #: While set, no failure to connect ends the source, and it leaves the feed time between its attempts.
        self.standing_by = False
        self.on_frame_lock = threading.Lock()  # keeps the source's calls of on_frame apart from a redrive's
        self._on_frame = on_frame
        self.busy = False  # whether get() has returned anything since the last done()
        #: The threads that a stopping source waits for, and that therefore must not wait for it.
        self.threads: set[threading.Thread] = set()
        #: Asks the source to stop by a deadline, without blocking.
        self.stop_source = stop
        self._buffer = buffer
        buffer.attach(self)

    def get(self, limit: int, limit_bytes: int, timeout: float | None) -> list[Chunk]:
        """At most ``limit`` items of about ``limit_bytes``, once there is any. Raises as the source's ``get``."""
        self.threads.add(threading.current_thread())
        return self._buffer.take_chunks(self, max(limit, 1), limit_bytes, Deadline(timeout))

    def done(self) -> None:
        """Say that everything got so far has been dealt with."""
        self._buffer.release(self, detach=False)

    def put_back(self, chunks: Iterable[Chunk]) -> None:
        """Leave items that were got, and not dealt with, for the next reader."""
        self._buffer.put_back(chunks)

    def discard(self) -> int:
        """Drop what a stopped source has read, even if it is still adding. Returns how many items were buffered."""
        return self._buffer.discard()

    @property
    def attached(self) -> bool:
        return self._buffer.reader is self

    @property
    def capacity(self) -> int:
        """The source's ``buffer_size``."""
        return self._buffer.max_items

    @property
    def coverage(self) -> Coverage | None:
        return self._buffer.coverage

    @property
    def empty(self) -> bool:
        return not self._buffer.fill()[0]

    @property
    def drained(self) -> bool:
        """Whether the buffer is empty, and the source holds no message that it has yet to add."""
        return not self._buffer.producing and not self._buffer.fill()[0]

    def call_on_frame(self, message: object, ws: object) -> list[Any]:
        """The items of one message, from any thread."""
        if self._on_frame is None:
            return [message]
        with self.on_frame_lock:
            made = self._on_frame(message, ws)
            if made is not None and not isinstance(made, ITEM_SOURCES):
                raise wrong_result(made)
            return list(made or ())

    def close(self) -> None:
        self._buffer.release(self, detach=True)
