"""From a :class:`Message` to the record that is stored. No database is involved."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from wsqueue.messaging import codec
from wsqueue.messaging.message import BaseMessage, Message, Publishable
from wsqueue.messaging.row import METADATA, PAYLOAD, Record, RecordList


class Encoder:
    def __init__(self, payload_codec: codec.Codec):
        self._dumps = payload_codec.dumps

    def record(self, message: Publishable) -> Record:
        """Raises ``SerializationError`` if it cannot be stored."""
        if isinstance(message, Message):
            return message.as_record(self._dumps)
        if isinstance(message, BaseMessage):
            return message.as_record()
        raise TypeError(f"expected a Message, not {type(message).__name__}")

    def records(self, messages: Iterator[Publishable], max_count: int, max_bytes: int) -> RecordList:
        """The records of the next messages, up to the one that reaches a limit. Empty when the iterator has ended.

        Each message is encoded before the next is asked for, because an iterator may reuse one payload for all.
        """
        records = RecordList()
        fields, dumps = records.fields, self._dumps
        for message in islice(messages, max_count):
            record = message.as_record(dumps) if type(message) is Message else self.record(message)
            fields += record
            max_bytes -= len(record[PAYLOAD])
            if record[METADATA]:
                max_bytes -= len(record[METADATA])
            if max_bytes <= 0:
                break
        return records
