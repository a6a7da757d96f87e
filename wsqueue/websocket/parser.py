"""Parsing what a server sends (RFC 6455), with no socket, thread or clock.

A busy feed mostly sends runs of whole messages under 64 KiB, which one tight loop slices out. Anything else goes
through the general path, which can take a frame in as many pieces as it arrives in. The size limit is checked against a
frame's header, without waiting for its payload.
"""

from __future__ import annotations

import struct
import zlib
from contextlib import suppress
from itertools import repeat
from operator import add
from typing import Any

from wsqueue.websocket.assembler import (
    DEFLATE_TAIL,
    INFLATE_STEP,
    Inflater,
    MessageAssembler,
    TolerantAssembler,
    not_utf8,
)
from wsqueue.websocket.frames import (
    BAD_DATA,
    BINARY,
    CLOSE,
    COMPRESSED,
    CONTINUATION,
    FINAL,
    LENGTH_16,
    MASKED,
    NO_CODE,
    OPCODE,
    PING,
    PONG,
    RESERVED,
    TEXT,
    BadMessage,
    Close,
    Data,
    MessageBatch,
    Ping,
    ProtocolError,
)
from wsqueue.websocket.read_buffer import ReadBuffer

_HEAD = struct.Struct("!HH")
# The first byte of a frame that is a whole message.
_PLAIN = FINAL | TEXT, FINAL | BINARY
_DEFLATED = FINAL | COMPRESSED | TEXT, FINAL | COMPRESSED | BINARY
_SHORT = 1024
_FRAGMENT_RUN = 4096  # bounds the memory for a flood of empty fragments
# A plain message of these sizes stays in the read buffer until all of it is there, so that it is copied only once.
_COLLECTED = range(4 * 1024, 32 * 1024 * 1024 + 1)


class Parser:
    """Turns the bytes that a server sent into messages, pings and its close.

    RFC 6455 fails the connection for text that is not UTF-8 and for an oversized message. A ``tolerant`` parser
    returns a :class:`BadMessage` for each of them instead, and goes on.
    """

    def __init__(self, max_message_size: int, *, deflate: bool = False, tolerant: bool = False):
        #: Grows whenever any part of a message is parsed, and never for a control frame.
        self.progress = 0
        self.buffer = ReadBuffer()
        self._limit = max_message_size
        self._assembler = TolerantAssembler if tolerant else MessageAssembler
        self._inflater = Inflater() if deflate else None
        self._begun = False  # whether any byte of a frame has come
        self._awaited = 0  # what is still to come of a frame that is collected in the buffer
        self._message: MessageAssembler | None = None  # begun and not finished
        self._missing: int | None = None  # what is still to come of a frame that is taken in pieces
        self._final = False  # whether that frame is its message's last
        self._error: ProtocolError | None = None

    @property
    def in_message(self) -> bool:
        """Once :meth:`parse` has returned None: whether a part of a message, or of any frame, is here."""
        return self._message is not None or self.buffer.start < self.buffer.end

    def space(self, size: int) -> memoryview:
        """Where to read to: room for the rest of a message that is being collected, and ``size`` bytes more."""
        return self.buffer.space(self._awaited + size)

    def filled(self, count: int) -> None:
        """Report how many bytes were read into :meth:`space`."""
        buffer = self.buffer
        buffer.end += count
        if self._awaited and count:
            self._awaited = max(0, self._awaited - count)
            self.progress += 1
        if not self._begun:  # some servers send a blank line after the upgrade, and no valid frame begins like one
            buffer.start = buffer.end - len(buffer.data[buffer.start : buffer.end].lstrip(b"\r\n"))
            self._begun = buffer.start < buffer.end

    def parse(self, limit: int, limit_bytes: int) -> MessageBatch | Ping | Close | None:
        """What comes next, or None if that needs more bytes.

        A batch ends at ``limit`` messages, or once it takes ``limit_bytes`` bytes. A ProtocolError is raised only after
        all the messages before it have been returned, and from then on.
        """
        buffer = self.buffer
        messages: list[Any] = []
        size = 0
        bad = False
        while self._error is None and not self._awaited and buffer.start < buffer.end:
            found: list[Any] = []
            before = buffer.start
            first = buffer.data[before]
            try:
                if self._missing is not None or not first & 0x08:
                    self._take_data(found, first, limit - len(messages), limit_bytes - size)
                elif not messages and (control := self._take_control()):
                    return control
            except ProtocolError as error:
                self._error = error
            except UnicodeDecodeError:
                self._error = not_utf8()
            except zlib.error:
                self._error = ProtocolError("a compressed message that does not inflate", BAD_DATA)
            if found:
                messages += found
                kind: Any = type(found[0])
                size += sum(map(kind.__sizeof__, found[:-1])) + found[-1].__sizeof__()
                bad = bad or type(found[-1]) is BadMessage
            if buffer.start == before or len(messages) >= limit or size >= limit_bytes:
                break
        if messages:
            return MessageBatch(messages, size, bad)
        if self._error is not None:
            raise self._error
        return None

    def _take_data(self, found: list[Any], first: int, limit: int, limit_bytes: int) -> None:
        """Add the next messages to ``found``, even if an error follows. All have one type, but the last may be bad."""
        if self._message is None:
            if first in _PLAIN:
                run, self.buffer.start = self._slice_run(first, limit, limit_bytes)
                found += run
            elif first in _DEFLATED and self._inflater is not None and not self._inflater.restarted:
                self._inflate_run(found, first, limit, limit_bytes, self._inflater)
            self.progress += len(found)
        if not found and (message := self._take_pieces()) is not None:
            found.append(message)

    def _slice_run(self, first: int, limit: int, limit_bytes: int) -> tuple[list[Any], int]:
        """The payloads of the next whole frames that begin with the byte ``first``, and where they end.

        Plain text is decoded. It stops before any other frame, and leaves bad text to the general path.
        """
        payloads: list[Any] = []
        buffer, at, unpack = self.buffer, self.buffer.start, _HEAD.unpack_from
        end = min(buffer.end, at + limit_bytes, at + self._limit)
        header = self._header()
        data = buffer.for_slicing() if header and header[1] < _SHORT else buffer.data
        is_text = first == FINAL | TEXT
        empty = first << 8  # the first two bytes of a frame with no payload
        medium = empty + LENGTH_16  # and of one whose length is in the next two
        with suppress(struct.error, UnicodeDecodeError):
            for _ in repeat(None, limit):
                head, length = unpack(data, at)  # if this reads stale bytes, stop is beyond the end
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
                payloads.append(data[start:stop].decode() if is_text else data[start:stop])
                at = stop
        return payloads, at

    def _inflate_run(self, found: list[Any], first: int, limit: int, limit_bytes: int, inflater: Inflater) -> None:
        """Take a run of compressed messages. An unusual one is finished by an assembler, and ends the run."""
        payloads, end = self._slice_run(first, limit, limit_bytes)
        stream, is_text, left = inflater.stream, first & OPCODE == TEXT, min(limit_bytes, self._limit)
        for plain in map(stream.decompress, map(add, payloads, repeat(DEFLATE_TAIL)), repeat(INFLATE_STEP)):
            length = len(plain)
            left -= length
            if left < 0 or length == INFLATE_STEP or stream.eof:
                break
            try:
                found.append(plain.decode() if is_text else plain)
            except UnicodeDecodeError:
                break
        else:
            self.buffer.start = end
            return
        self.buffer.start = self._slice_run(first, len(found) + 1, limit_bytes)[1]
        message = self._assembler(is_text, self._limit, None)
        found.append(message.finish(inflater.resume(plain, True, message)))

    def _header(self) -> tuple[int, int] | None:
        """Where the next frame's payload starts and how long it is, once the whole header is here."""
        data, at, end = self.buffer.data, self.buffer.start, self.buffer.end
        if at + 2 > end:
            return None
        length = data[at + 1]
        if data[at] & RESERVED:
            raise ProtocolError("a frame with a reserved bit set")
        if length & MASKED:
            raise ProtocolError("a masked frame")
        if length < LENGTH_16:
            return at + 2, length
        start = at + (4 if length == LENGTH_16 else 10)
        return (start, int.from_bytes(data[at + 2 : start], "big")) if start <= end else None

    def _take_control(self) -> Ping | Close | None:
        """Take a control frame if it is whole. A pong is skipped: any byte counts as a sign of life."""
        if (header := self._header()) is None:
            return None
        buffer, (start, length) = self.buffer, header
        first = buffer.data[buffer.start]
        opcode = first & OPCODE
        if opcode not in (CLOSE, PING, PONG):
            raise ProtocolError(f"a frame with the unknown opcode {opcode}")
        if first != FINAL | opcode or length > 125:
            raise ProtocolError("a control frame that is fragmented, compressed or over 125 bytes")
        if start + length > buffer.end:
            return None
        buffer.start = start + length
        payload = buffer.data[start : buffer.start]
        if opcode == CLOSE:
            return _close(payload)
        return Ping(payload) if opcode == PING else None

    def _take_pieces(self) -> Data | BadMessage | None:
        """Take one message's frames, as far as they are here and no control frame comes between them."""
        buffer = self.buffer
        while True:
            before = buffer.start
            message = None if self._take_fragments() else self._take_piece()
            if message is not None or buffer.start in (before, buffer.end) or buffer.data[buffer.start] & 0x08:
                return message

    def _take_fragments(self) -> bool:
        """Take a run of whole frames from the middle of a message as one piece. Returns whether there was any."""
        if self._message is None or self._missing is not None or self.buffer.data[self.buffer.start] != CONTINUATION:
            return False
        run, self.buffer.start = self._slice_run(CONTINUATION, _FRAGMENT_RUN, self._limit)
        if run:
            self.progress += 1
            self._message.expect(len(piece := b"".join(run)))
            self._message.add(piece)
        return bool(run)

    def _take_piece(self) -> Data | BadMessage | None:
        """The general path: take as much of one data frame as is here. Returns the message that this completes."""
        buffer = self.buffer
        if self._missing is None:
            if (header := self._header()) is None:
                return None
            first, (start, length) = buffer.data[buffer.start], header
            plain = self._message is None and first in _PLAIN
            if plain and start + length > buffer.end and length in _COLLECTED and length <= self._limit:
                self._awaited = start + length - buffer.end
                self.progress += 1
                return None
            self._begin_frame(first, length)
            buffer.start, self._missing = header
        assert self._message is not None
        piece = buffer.view[buffer.start : min(buffer.start + self._missing, buffer.end)]
        buffer.start += len(piece)
        self._missing = self._missing - len(piece) or None
        self.progress += 1
        if self._missing or not self._final:
            self._message.add(piece)
            return None
        message, self._message = self._message, None
        return message.finish(piece)

    def _begin_frame(self, first: int, length: int) -> None:
        opcode = first & OPCODE
        if opcode not in (CONTINUATION, TEXT, BINARY):
            raise ProtocolError(f"a frame with the unknown opcode {opcode}")
        if first & COMPRESSED and (self._inflater is None or opcode == CONTINUATION):
            raise ProtocolError("a frame that is wrongly marked as compressed")
        if self._message is None:
            if opcode == CONTINUATION:
                raise ProtocolError("a continuation frame with nothing to continue")
            self._message = self._assembler(opcode == TEXT, self._limit, self._inflater if first & COMPRESSED else None)
        elif opcode != CONTINUATION:
            raise ProtocolError("a new message in the middle of another")
        self._message.expect(length)
        self._final = bool(first & FINAL)


def _close(payload: bytes) -> Close:
    if not payload:
        return Close(NO_CODE, "")
    code = int.from_bytes(payload[:2], "big")
    if not (1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999):
        raise ProtocolError(f"the invalid close code {code}")
    return Close(code, payload[2:].decode())
