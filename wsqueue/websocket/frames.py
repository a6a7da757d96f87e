"""The vocabulary of RFC 6455: its opcodes and close codes, and what a server's frames turn into."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
#: The parts of a frame's first byte.
FINAL, COMPRESSED, RESERVED, OPCODE = 0x80, 0x40, 0x30, 0x0F
#: A frame's second byte has this bit, and either the payload's length or one of the two marks for a longer length.
MASKED, LENGTH_16, LENGTH_64 = 0x80, 126, 127

NORMAL, PROTOCOL_ERROR, NO_CODE, ABNORMAL, BAD_DATA, TOO_BIG, INTERNAL_ERROR = 1000, 1002, 1005, 1006, 1007, 1009, 1011
#: For a connection that will be replaced. Some feeds end a resumable login when they see 1000 or 1001.
RECONNECTING = 4000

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
