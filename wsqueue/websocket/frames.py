"""The wire format of RFC 6455 and RFC 7692, with no socket, thread or clock.

The parser has two paths. Runs of whole, small, uncompressed messages, which is what a busy feed mostly sends, are
sliced out by one tight loop. Anything else goes through the general path, which takes a frame in as many pieces as
it arrives in, so a size limit or bad UTF-8 is noticed without waiting for the rest.
"""

from __future__ import annotations

import codecs
import io
import json
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from websocket import ABNF

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
_FINAL, _COMPRESSED, _RESERVED, _OPCODE, _MASKED = 0x80, 0x40, 0x30, 0x0F, 0x80

NORMAL, PROTOCOL_ERROR, NO_CODE, ABNORMAL, BAD_DATA, TOO_BIG, INTERNAL_ERROR = 1000, 1002, 1005, 1006, 1007, 1009, 1011
#: For a connection that will be replaced. Some feeds end a resumable login when they see 1000 or 1001.
RECONNECTING = 4000

_HEAD = struct.Struct("!HH")
_DEFLATE_TAIL = b"\x00\x00\xff\xff"  # senders leave this off every compressed message
_INFLATE_STEP = 256 * 1024

#: How much of an oversized message a tolerant parser keeps.
KEPT_OF_OVERSIZED = 64 * 1024

Data = str | bytes


@dataclass(frozen=True)
class BadMessage:
    """Takes the place of a message that could not be used, so that an Ingest can store it as a dead letter."""

    data: Data
    error: Exception
    truncated: bool = False

    def __sizeof__(self) -> int:
        return self.data.__sizeof__()


class MessageBatch(NamedTuple):
    """Consecutive messages, and the bytes of memory they take."""

    messages: list[Any]  # each is Data, or from a tolerant parser possibly a BadMessage
    size: int
    bad: bool = False  # whether any is a BadMessage


class Ping(NamedTuple):
    payload: bytes


class Close(NamedTuple):
    code: int
    reason: str


class ProtocolError(Exception):
    """The server broke the protocol or a limit. ``code`` is the close code to answer with."""

    def __init__(self, what: str, code: int = PROTOCOL_ERROR):
        super().__init__(f"the server sent {what}")
        self.code = code


def encode(opcode: int, payload: bytes) -> bytes:
    return ABNF.create_frame(payload, opcode).format()


def encode_close(code: int) -> bytes:
    return encode(CLOSE, b"" if code == NO_CODE else code.to_bytes(2, "big"))


def encode_message(data: object) -> bytes:
    """A frame of text for a str, a binary one for bytes, and one of JSON text for any other value."""
    message = as_message(data)
    if isinstance(message, bytes):
        return encode(BINARY, message)
    try:
        return encode(TEXT, message.encode())
    except UnicodeEncodeError:
        raise ValueError("text with a lone surrogate cannot be sent") from None


def as_message(data: object) -> Data:
    if isinstance(data, (bytes, bytearray, memoryview)):
        return bytes(data)
    return data if isinstance(data, str) else json.dumps(data, separators=(",", ":"), allow_nan=False)


class Parser:
    """Turns the blocks that a server sent into messages, pings and its close.

    RFC 6455 fails the connection for text that is not UTF-8 and for an oversized message. A ``tolerant`` parser
    returns a :class:`BadMessage` for each of them instead, and goes on.
    """

    def __init__(self, max_message_size: int, *, deflate: bool = False, tolerant: bool = False):
        #: Grows whenever any part of a message is parsed, and never for a control frame.
        self.progress = 0
        self._limit = max_message_size
        self._assembler = _TolerantAssembler if tolerant else _MessageAssembler
        self._inflater = _Inflater() if deflate else None
        self._data = b""
        self._at = 0
        self._message: _MessageAssembler | None = None  # begun and not finished
        self._missing: int | None = None  # what is still to come of the current frame, or None between frames
        self._final = False  # whether the current frame is its message's last
        self._error: ProtocolError | None = None

    def feed(self, block: bytes) -> None:
        self._data = self._data[self._at :] + block
        self._at = 0

    def parse(self, limit: int, limit_bytes: int) -> MessageBatch | Ping | Close | None:
        """What comes next, or None if that needs more bytes.

        A batch ends at ``limit`` messages, or once it takes ``limit_bytes`` bytes. A ProtocolError is raised only after
        all the messages before it have been returned, and from then on.
        """
        messages: list[Any] = []
        size = 0
        bad = False
        try:
            while self._error is None and len(messages) < limit and size < limit_bytes and self._at < len(self._data):
                before = self._at
                first = self._data[before]
                if self._missing is None and first & 0x08:
                    if messages:
                        break
                    if control := self._control():
                        return control
                elif self._message is None and (run := self._run(first, limit - len(messages), limit_bytes - size)):
                    messages += run
                    size += sum(map(type(run[0]).__sizeof__, run))
                elif (message := self._piece()) is not None:
                    messages.append(message)
                    size += message.__sizeof__()
                    bad = bad or type(message) is BadMessage
                if self._at == before:
                    break
        except ProtocolError as error:
            self._error = error
        except UnicodeDecodeError:
            self._error = ProtocolError("text that is not UTF-8", BAD_DATA)
        except zlib.error:
            self._error = ProtocolError("a compressed message that does not inflate", BAD_DATA)
        if messages:
            return MessageBatch(messages, size, bad)
        if self._error is not None:
            raise self._error
        return None

    def _run(self, first: int, limit: int, limit_bytes: int) -> list[Data]:
        """The fast path: the whole, plain messages of one kind that come next. It stops before anything else."""
        messages: list[Data] = []
        is_text = first == _FINAL | TEXT
        if not is_text and first != _FINAL | BINARY:
            return messages
        data, at, unpack = self._data, self._at, _HEAD.unpack_from
        end = min(len(data), at + limit_bytes, at + self._limit)
        empty = first << 8  # the first two bytes of a frame with no payload
        medium = empty + 126  # and of one whose length is in the next two
        with suppress(struct.error, UnicodeDecodeError):
            for _ in repeat(None, limit):
                head, length = unpack(data, at)
                if head == medium:
                    start = at + 4
                    stop = start + length
                elif empty <= head < medium:
                    start = at + 2
                    stop = start + (head - empty)
                else:
                    break
                if stop > end:
                    break
                messages.append(data[start:stop].decode() if is_text else data[start:stop])
                at = stop
        self.progress += len(messages)
        self._at = at
        return messages

    def _header(self) -> tuple[int, int] | None:
        """Where the next frame's payload starts and how long it is, once the whole header is here."""
        data, at = self._data, self._at
        if at + 2 > len(data):
            return None
        length = data[at + 1]
        if data[at] & _RESERVED:
            raise ProtocolError("a frame with a reserved bit set")
        if length & _MASKED:
            raise ProtocolError("a masked frame")
        if length < 126:
            return at + 2, length
        start = at + (4 if length == 126 else 10)
        return (start, int.from_bytes(data[at + 2 : start], "big")) if start <= len(data) else None

    def _control(self) -> Ping | Close | None:
        """Take a control frame if it is whole. A pong is skipped: any byte counts as a sign of life."""
        if (header := self._header()) is None:
            return None
        start, length = header
        first = self._data[self._at]
        opcode = first & _OPCODE
        if opcode not in (CLOSE, PING, PONG):
            raise ProtocolError(f"a frame with the unknown opcode {opcode}")
        if first != _FINAL | opcode or length > 125:
            raise ProtocolError("a control frame that is fragmented, compressed or over 125 bytes")
        if start + length > len(self._data):
            return None
        self._at = start + length
        payload = self._data[start : self._at]
        if opcode == CLOSE:
            return _close(payload)
        return Ping(payload) if opcode == PING else None

    def _piece(self) -> Data | BadMessage | None:
        """The general path: take as much of one data frame as is here. Returns the message that this completes."""
        if self._missing is None:
            if (header := self._header()) is None:
                return None
            self._begin_frame(self._data[self._at], header[1])
            self._at, self._missing = header
        assert self._message is not None
        piece = self._data[self._at : self._at + self._missing]
        self._at += len(piece)
        self._missing = self._missing - len(piece) or None
        self.progress += 1
        if self._missing or not self._final:
            self._message.add(piece)
            return None
        message, self._message = self._message, None
        return message.finish(piece)

    def _begin_frame(self, first: int, length: int) -> None:
        opcode = first & _OPCODE
        if opcode not in (CONTINUATION, TEXT, BINARY):
            raise ProtocolError(f"a frame with the unknown opcode {opcode}")
        if first & _COMPRESSED and (self._inflater is None or opcode == CONTINUATION):
            raise ProtocolError("a frame that is wrongly marked as compressed")
        if self._message is None:
            if opcode == CONTINUATION:
                raise ProtocolError("a continuation frame with nothing to continue")
            self._message = self._assembler(
                opcode == TEXT, self._limit, self._inflater if first & _COMPRESSED else None
            )
        elif opcode != CONTINUATION:
            raise ProtocolError("a new message in the middle of another")
        self._message.expect(length)
        self._final = bool(first & _FINAL)


def _close(payload: bytes) -> Close:
    if not payload:
        return Close(NO_CODE, "")
    code = int.from_bytes(payload[:2], "big")
    if not (1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999):
        raise ProtocolError(f"the invalid close code {code}")
    return Close(code, payload[2:].decode())


class _Inflater:
    """One connection's permessage-deflate stream.

    The largest window, kept from message to message, reads whatever parameters the server has chosen.
    """

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(-zlib.MAX_WBITS)

    def inflate(self, piece: bytes, last: bool, message: _MessageAssembler) -> bytes:
        """Inflate in steps, each checked against the size limit. The last is returned, and the others stored."""
        stream = self._stream
        step = stream.decompress(piece + _DEFLATE_TAIL if last else piece, _INFLATE_STEP)
        while len(step) == _INFLATE_STEP and not stream.eof:
            message.store(step)
            step = stream.decompress(stream.unconsumed_tail, _INFLATE_STEP)
        if stream.eof:
            # A sender may end the stream with a message. Only a byte of padding can follow, and a new stream begins.
            if len(stream.unused_data) > 1 + len(_DEFLATE_TAIL):
                raise zlib.error
            if last:
                self._stream = zlib.decompressobj(-zlib.MAX_WBITS)
        return step


class _MessageAssembler:
    """A message that is put together from pieces, in time and memory linear in its size."""

    __slots__ = ("_cut", "_inflater", "_is_text", "_limit", "_parts", "_size")

    def __init__(self, is_text: bool, limit: int, inflater: _Inflater | None):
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

    def add(self, piece: bytes) -> None:
        self.store(piece if self._inflater is None else self._inflater.inflate(piece, False, self))

    def finish(self, piece: bytes) -> Data | BadMessage:
        if self._inflater is not None:
            piece = self._inflater.inflate(piece, True, self)
        if self._parts is None:
            self._check(len(piece))
            return piece.decode() if self._is_text else piece
        self.store(piece)
        self._cut.decode()  # raises if the text ends inside a character
        return self._parts.getvalue()

    def store(self, plain: bytes) -> None:
        self._size += len(plain)
        self._check(self._size)
        if self._parts is None:
            self._parts = io.StringIO() if self._is_text else io.BytesIO()
        if isinstance(self._parts, io.BytesIO):
            self._parts.write(plain)
        else:
            plain = self._cut + plain
            text, used = codecs.utf_8_decode(plain, "strict", False)
            self._cut = plain[used:]
            self._parts.write(text)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise self._too_big()

    def _too_big(self) -> ProtocolError:
        return ProtocolError(f"a message larger than max_message_size ({self._limit:,} bytes)", TOO_BIG)


class _TolerantAssembler(_MessageAssembler):
    """Reads every message to its end, and keeps only the start of one that is too large."""

    __slots__ = ("_bytes", "_oversized")

    def __init__(self, is_text: bool, limit: int, inflater: _Inflater | None):
        super().__init__(is_text, limit, inflater)
        self._bytes = bytearray()
        self._oversized = False

    def expect(self, length: int) -> None:
        self._oversized = self._oversized or (self._inflater is None and self._size + length > self._limit)

    def store(self, plain: bytes) -> None:
        self._size += len(plain)
        self._oversized = self._oversized or self._size > self._limit
        self._bytes += plain
        if self._oversized:
            del self._bytes[min(KEPT_OF_OVERSIZED, self._limit) :]

    def finish(self, piece: bytes) -> Data | BadMessage:
        if self._inflater is not None:
            piece = self._inflater.inflate(piece, True, self)
        whole: bytes | bytearray = piece
        if self._size or len(piece) > self._limit:
            self.store(piece)
            whole = self._bytes
        if self._oversized:
            return BadMessage(bytes(whole), self._too_big(), truncated=True)
        try:
            return whole.decode() if self._is_text else bytes(whole)
        except UnicodeDecodeError:
            return BadMessage(bytes(whole), ProtocolError("text that is not UTF-8", BAD_DATA))
