"""The memory that a connection reads its socket into, again and again.

It is an anonymous map rather than a bytearray: a slice of it is ``bytes``, and a page costs nothing until it is used.
"""

from __future__ import annotations

import mmap
import os

from wsqueue.websocket.frames import MessageBatch

_USUAL_SIZE = 512 * 1024
# The sizes of the batches that are worth a pin, and how far above the latest message the pin may stay.
_PINNED_SIZES, _PINNED_SPAN = range(128 * 1024, 4 * 2**20), 32 * 2**20
_ACCESS = mmap.ACCESS_COPY if hasattr(os, "fork") else mmap.ACCESS_WRITE  # a forked child must not share it


class ReadBuffer:
    """``data[start:end]`` has been read and not parsed. ``view`` is the same memory, for slices without a copy."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        """Drop the unparsed bytes and the memory, without waiting for the garbage collector."""
        self.start = self.end = 0
        self.data: mmap.mmap | bytes = b""
        self.view = memoryview(self.data)
        self._copy: bytes | None = None
        self._pinned: object = None

    @property
    def enlarged(self) -> bool:
        return len(self.data) > _USUAL_SIZE

    @property
    def can_shrink(self) -> bool:
        return self._pinned is not None or self.enlarged

    def pin(self, batch: MessageBatch) -> None:
        """Until :meth:`shrink`, keep alive the recent message with the highest address.

        glibc gives the top of its heap back to the kernel whenever a batch there is freed. Getting those pages again
        for the next batch takes as long as reading and decoding it.
        """
        last = batch.messages[-1]
        if batch.size in _PINNED_SIZES and not (self._pinned and 0 < id(self._pinned) - id(last) < _PINNED_SPAN):
            self._pinned = last

    def for_slicing(self) -> bytes | mmap.mmap:
        """The same as ``data`` up to ``end``. Many short slices of ``bytes`` are quicker, which pays for a copy."""
        if self.enlarged:
            return self.data
        if self._copy is None:
            self._copy = self.data[: self.end]
        return self._copy

    def space(self, size: int) -> memoryview:
        """That many bytes from ``end`` on. This may move the unparsed bytes, and so invalidates earlier views."""
        unparsed, self._copy = self.end - self.start, None
        if unparsed + size >= len(self.data):
            self._replace(max(_USUAL_SIZE, 1 << (unparsed + size).bit_length()))
        elif self.start:
            self.view[:unparsed] = self.view[self.start : self.end]
            self.start, self.end = 0, unparsed
        return self.view[unparsed : unparsed + size]

    def shrink(self) -> None:
        """Give back the memory that large messages took, unless it is still in use."""
        self._pinned = None
        if self.enlarged and self.end - self.start <= _USUAL_SIZE:
            self._replace(_USUAL_SIZE)

    def _replace(self, size: int) -> None:
        unparsed = self.view[self.start : self.end]
        self.data = mmap.mmap(-1, size, access=_ACCESS)
        self.view = memoryview(self.data)
        self.start, self.end, self._copy = 0, len(unparsed), None
        self.view[: self.end] = unparsed
