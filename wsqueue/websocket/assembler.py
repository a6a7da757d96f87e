"""Putting one message together from its pieces: inflating (RFC 7692), the size limit and UTF-8."""

from __future__ import annotations

import codecs
import io
import zlib

from wsqueue.websocket.frames import BAD_DATA, TOO_BIG, BadMessage, Data, ProtocolError

DEFLATE_TAIL = b"\x00\x00\xff\xff"  # senders leave this off every compressed message
#: The most that is inflated before the size limit is checked.
INFLATE_STEP = 256 * 1024
#: How much of an oversized message a tolerant parser keeps.
KEPT_OF_OVERSIZED = 64 * 1024

Piece = bytes | memoryview  # a view is valid only during the call


def not_utf8() -> ProtocolError:
    return ProtocolError("text that is not UTF-8", BAD_DATA)


class Inflater:
    """One connection's permessage-deflate stream.

    The largest window, kept from message to message, reads whatever parameters the server has chosen.
    """

    def __init__(self) -> None:
        self.stream = zlib.decompressobj(-zlib.MAX_WBITS)
        self.restarted = False  # whether the sender has ever ended the stream, which some do with every message

    def inflate(self, piece: Piece, last: bool, message: MessageAssembler) -> bytes:
        """Inflate in steps, each checked against the size limit. The last is returned, and the others stored."""
        step = self.stream.decompress(bytes(piece) + DEFLATE_TAIL if last else piece, INFLATE_STEP)
        return self.resume(step, last, message)

    def resume(self, step: bytes, last: bool, message: MessageAssembler) -> bytes:
        """The rest of :meth:`inflate`, after its first step."""
        stream = self.stream
        while len(step) == INFLATE_STEP and not stream.eof:
            message.store(step)
            step = stream.decompress(stream.unconsumed_tail, INFLATE_STEP)
        if stream.eof:
            # A sender may end the stream with a message. Only a byte of padding can follow, and a new stream begins.
            if len(stream.unused_data) > 1 + len(DEFLATE_TAIL):
                raise zlib.error
            if last:
                self.stream, self.restarted = zlib.decompressobj(-zlib.MAX_WBITS), True
        return step


class MessageAssembler:
    """A message that is put together from pieces, in time and memory linear in its size."""

    __slots__ = ("_cut", "_inflater", "_is_text", "_limit", "_parts", "_size")

    def __init__(self, is_text: bool, limit: int, inflater: Inflater | None):
        self._is_text = is_text
        self._limit = limit
        self._inflater = inflater
        self._size = 0
        self._parts: io.StringIO | io.BytesIO | None = None
        self._cut = b""  # the start of a character that the next piece completes

    def expect(self, length: int) -> None:
        """Refuse a frame by its declared length alone."""
        # Data that does not compress comes out a little longer than it is.
        self._check(self._size + length if self._inflater is None else length // 2 - 64)

    def add(self, piece: Piece) -> None:
        self.store(piece if self._inflater is None else self._inflater.inflate(piece, False, self))

    def finish(self, piece: Piece) -> Data | BadMessage:
        if self._inflater is not None:
            piece = self._inflater.inflate(piece, True, self)
        if self._parts is None:
            self._check(len(piece))
            return str(piece, "utf-8") if self._is_text else bytes(piece)
        self.store(piece)
        self._cut.decode()  # raises if the text ends inside a character
        return self._parts.getvalue()

    def store(self, plain: Piece) -> None:
        self._size += len(plain)
        self._check(self._size)
        if self._parts is None:
            self._parts = io.StringIO() if self._is_text else io.BytesIO()
        if isinstance(self._parts, io.BytesIO):
            self._parts.write(plain)
        else:
            if self._cut:
                plain = self._cut + plain
            text, used = codecs.utf_8_decode(plain, "strict", False)
            self._cut = bytes(plain[used:])
            self._parts.write(text)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise self._too_big()

    def _too_big(self) -> ProtocolError:
        return ProtocolError(f"a message larger than max_message_size ({self._limit:,} bytes)", TOO_BIG)


class TolerantAssembler(MessageAssembler):
    """Reads every message to its end, and keeps only the start of one that is too large."""

    __slots__ = ("_bytes", "_oversized")

    def __init__(self, is_text: bool, limit: int, inflater: Inflater | None):
        super().__init__(is_text, limit, inflater)
        self._bytes = bytearray()
        self._oversized = False

    def expect(self, length: int) -> None:
        self._oversized = self._oversized or (self._inflater is None and self._size + length > self._limit)

    def store(self, plain: Piece) -> None:
        self._size += len(plain)
        self._oversized = self._oversized or self._size > self._limit
        self._bytes += plain
        if self._oversized:
            del self._bytes[min(KEPT_OF_OVERSIZED, self._limit) :]

    def finish(self, piece: Piece) -> Data | BadMessage:
        if self._inflater is not None:
            piece = self._inflater.inflate(piece, True, self)
        whole: Piece | bytearray = piece
        if self._size or len(piece) > self._limit:
            self.store(piece)
            whole = self._bytes
        if self._oversized:
            return BadMessage(bytes(whole), self._too_big(), truncated=True)
        try:
            return str(whole, "utf-8") if self._is_text else bytes(whole)
        except UnicodeDecodeError:
            return BadMessage(bytes(whole), not_utf8())
