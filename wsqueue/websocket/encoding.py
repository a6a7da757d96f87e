"""Turning what a client sends into masked frames."""

from __future__ import annotations

import json
import os
import struct
from functools import cache

from wsqueue.core import fork
from wsqueue.websocket.frames import BINARY, CLOSE, FINAL, LENGTH_16, LENGTH_64, MASKED, NO_CODE, TEXT, Data

_HEADER_7, _HEADER_16, _HEADER_64 = (struct.Struct(layout).pack for layout in ("!BB", "!BBH", "!BBQ"))
_KEYS = struct.Struct("256I")
# Below this many bytes, one XOR of two big integers is the fastest mask in Python. From it on, translate() is.
_TRANSLATE_FROM = 1536
_from_bytes = int.from_bytes
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class _MaskingKeys:
    """Random keys, drawn many at a time: a system call for each would also hand the GIL to another thread."""

    def __init__(self) -> None:
        self.unused: list[int] = []
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self.unused = []

    def refill(self) -> int:
        """Draw more, and return one of them."""
        drawn: tuple[int, ...] = _KEYS.unpack(os.urandom(_KEYS.size))
        self.unused += drawn[1:]
        return drawn[0]


_keys = _MaskingKeys()


def as_message(data: object) -> Data:
    """A str or bytes as it is, and any other value as JSON text."""
    if isinstance(data, str):
        return data
    return bytes(data) if isinstance(data, (bytes, bytearray, memoryview)) else _to_json(data)


def encode_message(data: object) -> bytes:
    message = data if type(data) is str else as_message(data)
    if not isinstance(message, str):
        return encode(BINARY, message)
    try:
        return encode(TEXT, message.encode())
    except UnicodeEncodeError:
        raise ValueError("text with a lone surrogate cannot be sent") from None


def encode_close(code: int) -> bytes:
    return encode(CLOSE, b"" if code == NO_CODE else code.to_bytes(2, "big"))


def encode(opcode: int, payload: bytes) -> bytes:
    try:
        key = _keys.unused.pop()
    except IndexError:
        key = _keys.refill()
    length = len(payload)
    if length < LENGTH_16:
        header = _HEADER_7(FINAL | opcode, MASKED | length)
    elif length < 1 << 16:
        header = _HEADER_16(FINAL | opcode, MASKED | LENGTH_16, length)
    else:
        header = _HEADER_64(FINAL | opcode, MASKED | LENGTH_64, length)
    if length < _TRANSLATE_FROM:
        # The shift puts four zero bytes before the payload, which the XOR turns into the key.
        masked = _from_bytes(payload, "little") << 32 ^ key * _repeater(length >> 2)
        return header + masked.to_bytes(length + 8, "little")[:-4]
    key_bytes, body = key.to_bytes(4, "little"), bytearray(payload)
    for offset, byte in enumerate(key_bytes):
        body[offset::4] = body[offset::4].translate(_xor_table(byte))
    return header + key_bytes + body


@cache
def _repeater(words: int) -> int:
    """The factor that repeats a key: for itself, for that many whole 32-bit words, and for the bytes left over."""
    return _from_bytes(b"\1\0\0\0" * (words + 2), "little")


@cache
def _xor_table(key: int) -> bytes:
    return bytes(byte ^ key for byte in range(256))
