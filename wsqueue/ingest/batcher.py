"""From a feed's items to batches that the database is sure to accept. No item can spoil another."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any

from wsqueue.core import checks
from wsqueue.core.outage import Outage
from wsqueue.errors import DatabaseUnavailable, QueueFull, RateLimitTimeout, SerializationError
from wsqueue.messaging import codec
from wsqueue.messaging.message import Key, Message, check_key, describe
from wsqueue.messaging.publisher import CHUNK_BYTES, Publisher
from wsqueue.messaging.row import Record, make_record, size_of

log = logging.getLogger(__name__)

DEFAULT_TYPE = "websocket.message"

Transform = Callable[[Any], Message | Iterable[Message] | None]


@dataclass
class IngestBatch:
    items: list[Any] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    checkpoint: str | None = None  # JSON
    dead: int = 0


class Batcher:
    def __init__(
        self,
        name: str,
        publisher: Publisher,
        transform: Transform | None,
        key: Callable[[Any], Key | None] | None,
        position: Callable[[Any], Any] | None,
    ):
        self._name = name
        self._publisher = publisher
        self._transform = _retrying(checks.optional_function("transform", transform))
        self._key = _retrying(checks.optional_function("key", key))
        self.position = _retrying(checks.optional_function("position", position))

    def batches(self, chunks: Iterable[tuple[list[Any], str, float]]) -> Iterator[IngestBatch]:
        """Each chunk is the items of whole frames, the id of their connection, and the time of their arrival."""
        batch, size = IngestBatch(), 0
        positions: list[Any] = []
        for items, connection, arrived in chunks:
            arrival = {"received_at": arrived, "connection": connection}
            arrival_json = codec.dumps(arrival)
            for item in items:
                position = None if self.position is None else self._position_of(item, self.position)
                if size >= CHUNK_BYTES and self._may_split(positions[-1], position):
                    yield self._finish(batch, positions)
                    batch, size, positions = IngestBatch(), 0, []
                positions.append(position)
                try:
                    if self._transform is None:
                        records = [self._plain(item, self._key_of(item), arrival_json)]
                    else:
                        records = self._transformed(self._transform(item), item, arrival, arrival_json)
                except Exception as error:
                    log.exception("an item of the ingest %r is a dead letter", self._name)
                    records = [_dead_letter(item, arrival_json, error)]
                    batch.dead += 1
                batch.items.append(item)
                batch.records += records
                for record in records:
                    size += size_of(record)
        yield self._finish(batch, positions)

    def _position_of(self, item: object, position: Callable[[Any], Any]) -> Any:
        try:
            return position(item)
        except Exception:
            log.exception("position failed in the ingest %r; the item is stored without one", self._name)
            return None

    def _may_split(self, before: object, after: object) -> bool:
        """Items that share a position commit together, or a crash between them would lose or double some."""
        return self.position is None or (before is not None and after is not None and before != after)

    def _key_of(self, item: object) -> str | None:
        key = None if self._key is None else self._key(item)
        return None if key is None else check_key("key", key)

    def _plain(self, item: object, key: str | None, metadata: str) -> Record:
        if isinstance(item, str):
            return make_record(_as_json(item), False, DEFAULT_TYPE, key, metadata)
        return make_record(*self._publisher.encode(item), DEFAULT_TYPE, key, metadata)

    def _transformed(self, result: object, item: object, arrival: dict[str, Any], arrival_json: str) -> list[Record]:
        if result is None:
            return []
        messages = result if isinstance(result, (list, tuple, Iterator)) else [result]
        records = []
        for message in messages:
            if not isinstance(message, Message):
                raise TypeError(
                    f"transform must return a Message, a list of them or None, not {type(message).__name__}"
                )
            metadata = codec.dumps(arrival | message.metadata, "the metadata") if message.metadata else arrival_json
            records.append(self._publisher.record(message, message.key or self._key_of(item), metadata))
        return records

    def _finish(self, batch: IngestBatch, positions: list[Any]) -> IngestBatch:
        for position in reversed(positions):
            if position is not None:
                try:
                    value = list(position) if isinstance(position, tuple) else position
                    batch.checkpoint = codec.dumps(value, "the position")
                    break
                except SerializationError as error:
                    log.error("the ingest %r passes over a position: %s", self._name, error)
        return batch


def _retrying(callback: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    """Wrap a callback, so that it is called again while the database or a limiter's slot is unavailable."""
    if callback is None:
        return None

    def call(item: Any) -> Any:
        outage = Outage(
            lambda error: log.warning("an ingest holds its items, and will call its callback again: %s", error)
        )
        while True:
            try:
                result = callback(item)
                return list(result) if isinstance(result, GeneratorType) else result
            except (DatabaseUnavailable, RateLimitTimeout, QueueFull) as error:
                time.sleep(outage.failed(error))

    return call


def _as_json(text: str) -> str:
    """The text itself if it is JSON, and else the JSON string that holds it."""
    try:
        codec.parse(text)
    except SerializationError:
        return codec.dumps(text)
    return text


def _dead_letter(item: object, metadata: str, error: Exception) -> Record:
    """Keep as much of the item as can be kept, whatever it is."""
    try:
        if isinstance(item, (bytes, bytearray)):
            payload, is_bytes = codec.from_bytes(item), True
        else:
            payload, is_bytes = _as_json(item) if isinstance(item, str) else codec.dumps(item), False
    except Exception:
        try:
            text = item if isinstance(item, str) else repr(item)
        except Exception:
            text = f"<{type(item).__name__}>"
        data = text.encode(errors="backslashreplace")[: codec.MAX_BYTES]
        payload, is_bytes = codec.from_bytes(data), True
    return make_record(payload, is_bytes, DEFAULT_TYPE, None, metadata, error=describe(error))
