"""The memory that a connection reads its socket into, again and again.

It is an anonymous map rather than a bytearray: a slice of it is ``bytes``, and a page costs nothing until it is used.
"""

from __future__ import annotations

import mmap
import os

_USUAL_SIZE = 512 * 1024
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

    @property
    def enlarged(self) -> bool:
        return len(self.data) > _USUAL_SIZE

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
        """Give back the memory that a large message took, unless it is still in use."""
        if self.enlarged and self.end - self.start <= _USUAL_SIZE:
            self._replace(_USUAL_SIZE)

    def _replace(self, size: int) -> None:
        unparsed = self.view[self.start : self.end]
        self.data = mmap.mmap(-1, size, access=_ACCESS)
        self.view = memoryview(self.data)
        self.start, self.end, self._copy = 0, len(unparsed), None
        self.view[: self.end] = unparsed
