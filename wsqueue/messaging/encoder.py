"""From a :class:`Message` to the record that is stored. No database is involved."""

from __future__ import annotations

from wsqueue.messaging import codec
from wsqueue.messaging.message import Message
from wsqueue.messaging.row import Record, make_record


class Encoder:
    def __init__(self, payload_codec: codec.Codec):
        self._codec = payload_codec

    def encode(self, payload: object) -> tuple[str, bool]:
        """The payload as it is stored, and whether it is bytes."""
        if isinstance(payload, (bytes, bytearray)):
            return codec.from_bytes(payload), True
        return self._codec.dumps(payload), False

    def record(self, message: Message, key: str | None = None, metadata: str | None = None) -> Record:
        """Raises ``SerializationError`` if it cannot be stored. ``key`` and ``metadata`` replace the message's."""
        if not isinstance(message, Message):
            raise TypeError(f"expected a Message, not {type(message).__name__}")
        if metadata is None and message.metadata:
            metadata = codec.dumps(message.metadata, "the metadata")
        payload, is_bytes = self.encode(message.payload) if message.json_text is None else (message.json_text, False)
        return make_record(
            payload, is_bytes, message.type, key or message.key, metadata,
            message.dedupe_id, message.priority, message.schema_version,
        )  # fmt: skip
