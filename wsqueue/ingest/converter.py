"""From one item of a feed to records that the database is sure to accept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from wsqueue.core import checks
from wsqueue.messaging import codec
from wsqueue.messaging.message import Key, Message, check_key
from wsqueue.messaging.row import DEDUPE_ID, PAYLOAD, Record, RecordList, make_record
from wsqueue.websocket.identity import DUPLICATE

DEFAULT_TYPE = "websocket.message"

Records = tuple[Record, ...]  # of one item; unlike a list, it soon leaves the garbage collector's watch
Transform = Callable[[Any], Message | Iterable[Message] | None]


class Arrival:
    """When and on which connection an item came: the metadata that each of its messages gains."""

    def __init__(self, received_at: float, connection: str):
        self.fields = {"received_at": received_at, "connection": connection}
        self.json = codec.dumps(self.fields)


class Converter:
    def __init__(
        self, dumps: Callable[[Any], str], transform: Transform | None, key: Callable[[Any], Key | None] | None
    ):
        self._dumps = dumps
        self._transform = checks.optional_function("transform", transform)
        self._key = checks.optional_function("key", key)
        #: Whether :meth:`convert_named` has met a message with a ``dedupe_id`` of its own.
        self.own_ids = False
        self._has_callbacks = transform is not None or key is not None

    def convert(self, item: object, arrival: Arrival, keys: list[str]) -> Records:
        """The item's records. If it raises, ``keys`` has gained the key of a message that the item gave, if any."""
        if self._transform is None:
            key = None if self._key is None else self.key_of(item)
            if isinstance(item, str):
                return (make_record(as_json(item), False, DEFAULT_TYPE, key, arrival.json),)
            return (make_record(*codec.encode(item, self._dumps), DEFAULT_TYPE, key, arrival.json),)
        result: Any = self._transform(item)
        message = None
        try:
            if type(result) is Message and not (message := result).metadata:  # the usual case, without the loop
                return (message.as_record(self._dumps, message.key or self.key_of(item), arrival.json),)
            if not isinstance(result, (list, tuple, Iterator)):
                result = () if result is None else (result,)
            records = []
            for message in result:
                if not isinstance(message, Message):
                    kind = type(message).__name__
                    raise TypeError(f"transform must return a Message, a list of them or None, not {kind}")
                own = message.metadata
                metadata = codec.dumps(arrival.fields | own, "the metadata") if own else arrival.json
                records.append(message.as_record(self._dumps, message.key or self.key_of(item), metadata))
            return tuple(records)
        except Exception:
            if isinstance(message, Message) and message.key:
                keys.append(message.key)
            raise

    def convert_named(self, item: object, arrival: Arrival, keys: list[str], id: str) -> Records:
        """As :meth:`convert`. The item's id is the default ``dedupe_id``, and ``id#2`` that of its second message."""
        if id == DUPLICATE:
            return ()
        records = list(self.convert(item, arrival, keys))
        for index, record in enumerate(records):
            if record[DEDUPE_ID]:
                self.own_ids = True
            else:
                records[index] = (*record[:DEDUPE_ID], f"{id}#{index + 1}" if index else id, *record[DEDUPE_ID + 1 :])
        return tuple(records)

    def convert_texts(self, items: list[Any], arrival: Arrival, ids: list[str | None] | None) -> RecordList | None:
        """One record for each item, all at once, if no callback has a say and every item is JSON text."""
        if self._has_callbacks or (ids and DUPLICATE in ids):
            return None
        if set(map(type, items)) != {str} or not codec.surely_json(items):
            return None
        model = make_record("", False, DEFAULT_TYPE, None, arrival.json)
        return RecordList.like(model, {PAYLOAD: items, DEDUPE_ID: ids} if ids else {PAYLOAD: items})

    def key_of(self, item: object) -> str | None:
        key = None if self._key is None else self._key(item)
        return None if key is None else check_key("key", key)


def as_json(text: str) -> str:
    """The text itself if it is JSON, and else the JSON string that holds it."""
    return text if codec.is_json(text) else codec.dumps(text)
