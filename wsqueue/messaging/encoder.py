"""From a :class:`Message` to the record that is stored. No database is involved."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from wsqueue.messaging import codec
from wsqueue.messaging.message import BaseMessage, Message, Publishable
from wsqueue.messaging.row import Record, size_of

_BYTES = (bytes, bytearray)


class Encoder:
    def __init__(self, payload_codec: codec.Codec):
        self._dumps = payload_codec.dumps

    def encode(self, payload: object) -> tuple[str, bool]:
        """The payload as it is stored, and whether it is bytes."""
        if isinstance(payload, _BYTES):
            return codec.from_bytes(payload), True
        return self._dumps(payload), False

    def record(self, message: Publishable, key: str | None = None, metadata: str | None = None) -> Record:
        """Raises ``SerializationError`` if it cannot be stored. ``key`` and ``metadata`` replace the message's."""
        if not isinstance(message, Message):
            if isinstance(message, BaseMessage):
                return message.as_record()
            raise TypeError(f"expected a Message, not {type(message).__name__}")
        if metadata is None and message.metadata:
            metadata = codec.dumps(message.metadata, "the metadata")
        text, is_bytes = None if message.json_text is None else message.unedited_text(), False
        if text is None:
            payload = message.payload
            text, is_bytes = (self._dumps(payload), False) if type(payload) is dict else self.encode(payload)
        return (
            text, is_bytes, message.type, key or message.key, metadata,
            message.dedupe_id, message.priority, message.schema_version, None, message.tenant,
        )  # fmt: skip

    def records(self, messages: Iterator[Publishable], max_count: int, max_bytes: int) -> list[Record]:
        """The records of the next messages, up to the one that reaches a limit. Empty when the iterator has ended.

        Each message is encoded before the next is asked for, because an iterator may reuse one payload for all.
        """
        records: list[Record] = []
        dumps = self._dumps
        for message in islice(messages, max_count):
            # The usual message takes no call but that of dumps, which saves a quarter of the time.
            if (
                type(message) is Message
                and message.json_text is None
                and not message.metadata
                and type(payload := message.payload) is dict
            ):
                text = dumps(payload)
                max_bytes -= len(text)
                record: Record = (
                    text, False, message.type, message.key, None,
                    message.dedupe_id, message.priority, message.schema_version, None, message.tenant,
                )  # fmt: skip
            else:
                record = self.record(message)
                max_bytes -= size_of(record)
            records.append(record)
            if max_bytes <= 0:
                break
        return records
