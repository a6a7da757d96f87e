"""From a feed's items to batches. An item that cannot become messages is a dead letter, and spoils no other."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

from wsqueue.errors import Fatal
from wsqueue.ingest.checkpoint import POSITION, RECORDS, REPEAT, STARTS_FRAME, CheckpointTracker, Mark, check_position
from wsqueue.ingest.converter import Arrival, Converter
from wsqueue.ingest.letters import ItemOrigin, make_letter
from wsqueue.messaging.publisher import CHUNK_BYTES
from wsqueue.messaging.row import METADATA, PAYLOAD, Record, RecordList
from wsqueue.websocket.callbacks import retry_delay
from wsqueue.websocket.chunk import Chunk
from wsqueue.websocket.frames import BadMessage

log = logging.getLogger(__name__)

#: The ingest ends when ``position`` has failed for this many items without giving a position in between.
MAX_POSITION_FAILURES = 100


@dataclass
class IngestBatch:
    items: list[Any] = field(default_factory=list)
    records: RecordList = field(default_factory=RecordList)
    marks: list[Mark] = field(default_factory=list)  # with ``position``, one for each item
    next_position: Any = None  # of the frame behind it, if an interruption has ended it
    size: int = 0  # about how many bytes the records hold

    def split_off_frame(self) -> IngestBatch:
        """Remove the items of the last frame, and return them as a batch."""
        start = max((index for index, mark in enumerate(self.marks) if mark[STARTS_FRAME]), default=0)
        kept = len(self.records) - sum(len(mark[RECORDS]) for mark in self.marks[start:] if not mark[REPEAT])
        frame = IngestBatch(self.items[start:], self.records.split_off(kept), self.marks[start:])
        del self.items[start:], self.marks[start:]
        return frame


class Interruption(NamedTuple):
    """A callback has raised an error that is not the item's fault."""

    error: BaseException
    delay: float | None  # until it is called again, or None if the error ends the ingest
    failures: int  # for this item


class _PositionKeepsFailing(Exception):
    """Its cause ends the ingest."""


class Batcher:
    def __init__(self, name: str, converter: Converter, position: Callable[[Any], Any] | None):
        self._name = name
        self._converter = converter
        self._position = position
        self._position_failures = 0

    def batches(
        self, chunks: Iterable[Chunk], tracker: CheckpointTracker | None
    ) -> Iterator[IngestBatch | Interruption]:
        """The chunks' items in batches. The items before an interruption are yielded before it."""
        batch = IngestBatch()
        for chunk in chunks:
            arrival = Arrival(chunk.arrived, chunk.connection)
            texts = self._converter.convert_texts(chunk.items, arrival, chunk.ids) if tracker is None else None
            if texts is None:
                batch = yield from self._add_one_by_one(batch, chunk, arrival, tracker)
                continue
            if batch.size >= CHUNK_BYTES:
                yield batch
                batch = IngestBatch()
            batch.items += chunk.items
            batch.records.fields += texts.fields
            batch.size += sum(map(len, chunk.items)) + len(arrival.json) * len(texts)
        yield batch

    def _add_one_by_one(
        self, batch: IngestBatch, chunk: Chunk, arrival: Arrival, tracker: CheckpointTracker | None
    ) -> Generator[IngestBatch | Interruption, None, IngestBatch]:
        """Run the callbacks on each item. Yields the batches that end on the way, and returns the one still open."""
        convert, ids = self._converter.convert, chunk.ids
        keys: list[str] = []
        for index, (item, origin) in enumerate(zip(chunk.items, chunk.origins or repeat(True), strict=False)):
            failures = 0
            while True:
                position = position_error = None
                try:
                    if tracker is not None:
                        position, position_error = self._position_of(item)
                    try:
                        dead = type(item) is BadMessage
                        if ids and (id := ids[index]) is not None:
                            records = self._converter.convert_named(item, arrival, keys, id)
                        else:
                            records = [self._bad_message(item, arrival)] if dead else convert(item, arrival, keys)
                    except Exception as error:
                        records, dead = [self._dead_letter(chunk, index, arrival, keys, error)], True
                    repeated = tracker.is_repeat(item, position, records) if tracker and tracker.repeats else False
                    if position_error is not None and not dead and not repeated:
                        self._position_failed(position_error)
                    break
                except BaseException as error:
                    failures += 1
                    interruption = _interruption(error, failures)
                within_frame = tracker is not None and origin is None
                batch = yield from _interrupt(batch, interruption, position, within_frame)
            if batch.size >= CHUNK_BYTES and (tracker is None or _may_split(batch.marks[-1][POSITION], position)):
                yield batch
                batch = IngestBatch()
            batch.items.append(item)
            if tracker is not None:
                failed = position is None and (dead or position_error is not None)
                batch.marks.append((item, position, origin is not None, records, failed, repeated))
            if not repeated:
                for record in records:
                    batch.records.fields += record
                    batch.size += len(record[PAYLOAD]) + len(record[METADATA])
        return batch

    def _position_of(self, item: object) -> tuple[Any, Exception | None]:
        if self._position is None or type(item) is BadMessage:
            return None, None
        try:
            if (position := self._position(item)) is not None:
                position = check_position(position)
                self._position_failures = 0
            return position, None
        except Exception as error:
            _raise_unless_items_fault(error)
            return None, error

    def _position_failed(self, error: Exception) -> None:
        self._position_failures += 1
        if self._position_failures >= MAX_POSITION_FAILURES:
            raise _PositionKeepsFailing from error
        log.error("position failed in the ingest %r; the item is stored without one", self._name, exc_info=error)

    def _bad_message(self, message: BadMessage, arrival: Arrival) -> Record:
        """The source has logged the error. There is no item to ask for a key."""
        return make_letter(self._name, message, None, None, arrival, message.error)

    def _dead_letter(self, chunk: Chunk, index: int, arrival: Arrival, keys: list[str], error: Exception) -> Record:
        item = chunk.items[index]
        key = keys.pop() if keys else None
        _raise_unless_items_fault(error)
        try:
            key = key or self._converter.key_of(item)
        except Exception as key_error:
            _raise_unless_items_fault(key_error)
        log.error("an item of the ingest %r is a dead letter", self._name, exc_info=error)
        return make_letter(self._name, item, _origin(chunk, index), key, arrival, error)


def _raise_unless_items_fault(error: Exception) -> None:
    if isinstance(error, Fatal) or retry_delay(error, 1) is not None:
        raise error


def _interruption(error: BaseException, failures: int) -> Interruption:
    if isinstance(error, _PositionKeepsFailing) and error.__cause__ is not None:
        return Interruption(error.__cause__, None, failures)
    return Interruption(error, retry_delay(error, failures), failures)


def _interrupt(
    batch: IngestBatch, interruption: Interruption, position: object, within_frame: bool
) -> Generator[IngestBatch | Interruption, None, IngestBatch]:
    """Yields what may commit before the interruption, and then that. Returns the batch to go on with."""
    # With a checkpoint, the items of one frame commit together.
    rest = batch.split_off_frame() if within_frame else IngestBatch()
    batch.next_position = rest.marks[0][POSITION] if rest.marks else position
    # Even with no item, the checkpoint must hear of a frame that shares its position.
    if batch.items or (interruption.failures == 1 and batch.next_position is not None):
        yield batch
    yield interruption
    return rest


def _may_split(before: object, after: object) -> bool:
    """Items that share a position commit together, or a crash between them would lose or double some."""
    return before is not None and after is not None and before != after


def _origin(chunk: Chunk, index: int) -> ItemOrigin | None:
    if chunk.origins is not None:
        for first in range(index, -1, -1):
            if chunk.origins[first] is not None:
                return ItemOrigin(chunk.origins[first], index - first)
    return None
