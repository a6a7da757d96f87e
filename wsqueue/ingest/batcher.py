"""From a feed's items to batches. An item that cannot become messages is a dead letter, and spoils no other."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wsqueue.errors import Fatal
from wsqueue.ingest.checkpoint import CheckpointTracker, Mark, check_position, is_scalar
from wsqueue.ingest.converter import Arrival, Converter, Records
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

    def extend(self, other: IngestBatch) -> None:
        self.items += other.items
        self.records.fields += other.records.fields
        self.marks += other.marks
        self.size += other.size

    def split_off_frame(self) -> IngestBatch:
        """Remove the items of the last frame, and return them as a batch."""
        start = max((index for index, mark in enumerate(self.marks) if mark.starts_frame), default=0)
        kept = len(self.records) - sum(len(mark.records) for mark in self.marks[start:] if not mark.repeat)
        frame = IngestBatch(self.items[start:], self.records.split_off(kept), self.marks[start:])
        del self.items[start:], self.marks[start:]
        return frame


class _Run(IngestBatch):
    """Items that were converted one after the other."""

    error: BaseException | None = None  # that interrupted the item behind them


class Interruption(NamedTuple):
    """A callback has raised an error that is not the item's fault."""

    error: BaseException
    delay: float | None  # until it is called again, or None if the error ends the ingest
    failures: int  # for this item


class _PositionKeepsFailing(Exception):
    """Its cause ends the ingest."""


class Batcher:
    def __init__(self, name: str, converter: Converter, position: Callable[[Any], Any] | None, logs_ids: bool = False):
        self._name = name
        self._converter = converter
        self._position = position
        self._logs_ids = logs_ids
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
            batch.extend(
                IngestBatch(chunk.items, texts, size=sum(map(len, chunk.items)) + len(arrival.json) * len(texts))
            )
        yield batch

    def _add_one_by_one(
        self, batch: IngestBatch, chunk: Chunk, arrival: Arrival, tracker: CheckpointTracker | None
    ) -> Generator[IngestBatch | Interruption, None, IngestBatch]:
        """Yields the batches that end on the way, and returns the one still open."""
        start = failures = 0
        while start < len(chunk.items):
            run = self._convert(chunk, start, arrival, tracker, CHUNK_BYTES - batch.size)
            if run.items:
                if batch.size >= CHUNK_BYTES and (tracker is None or _may_split(batch.marks[-1], run.marks[0])):
                    yield batch
                    batch = IngestBatch()
                batch.extend(run)
                start, failures = start + len(run.items), 0
            if run.error is not None:
                failures += 1
                within_frame = tracker is not None and chunk.origins is not None and chunk.origins[start] is None
                batch = yield from _interrupt(
                    batch, _interruption(run.error, failures), run.next_position, within_frame
                )
        return batch

    def _convert(
        self, chunk: Chunk, start: int, arrival: Arrival, tracker: CheckpointTracker | None, room: int
    ) -> _Run:
        """Run the callbacks on the items from ``start`` on, until their records fill the room or an error interrupts.

        This loop runs for every item, so it looks up and calls as little as it can.
        """
        run, keys = _Run(), list[str]()
        convert, ids, origins, fields = self._converter.convert, chunk.ids, chunk.origins, run.records.fields
        position_of = None if tracker is None else self._position
        repeats = tracker if tracker is not None and tracker.repeats else None
        size, index = 0, start
        try:
            for item in map(chunk.items.__getitem__, range(start, len(chunk.items))):
                position = position_error = None
                dead = type(item) is BadMessage
                if position_of is not None and not dead:
                    try:
                        if (found := position_of(item)) is not None:
                            position = found if is_scalar(found) else check_position(found)
                            self._position_failures = 0
                    except Exception as error:
                        _raise_unless_items_fault(position_error := error)
                try:
                    if ids and (id := ids[index]) is not None:
                        records = self._converter.convert_named(item, arrival, keys, id)
                    else:
                        records = (self._bad_message(item, arrival),) if dead else convert(item, arrival, keys)
                except Exception as error:
                    records, dead = (self._dead_letter(chunk, index, arrival, keys, error),), True
                if tracker is not None:
                    mark = Mark(item, position, origins is None or origins[index] is not None, records)
                    if position is None or repeats is not None:
                        records = self._complete(mark, repeats, dead, position_error)
                    run.marks.append(mark)
                index += 1
                for record in records:
                    fields += record
                    size += len(record[PAYLOAD]) + len(record[METADATA])
                if size >= room:
                    break
        except BaseException as error:
            run.error, run.next_position = error, position
        run.items, run.size = chunk.items[start:index], size
        return run

    def _complete(
        self, mark: Mark, repeats: CheckpointTracker | None, dead: bool, position_error: Exception | None
    ) -> Records:
        """Mark an item that has no position, or that may have been stored before. Returns the records to store."""
        mark.failed = mark.position is None and (dead or position_error is not None)
        mark.repeat = repeats is not None and repeats.is_repeat(mark.item, mark.position, mark.records)
        if position_error is not None and not dead and not mark.repeat:
            self._position_failures += 1
            if self._position_failures >= MAX_POSITION_FAILURES:
                raise _PositionKeepsFailing from position_error
            text = "position failed in the ingest %r; the item is stored without one"
            log.error(text, self._name, exc_info=position_error)
        return () if mark.repeat else mark.records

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
        id_logged = self._logs_ids and chunk.ids is not None and bool(chunk.ids[index])
        return make_letter(self._name, item, _origin(chunk, index), key, arrival, error, id_logged)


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
    batch.next_position = rest.marks[0].position if rest.marks else position
    # Even with no item, the checkpoint must hear of a frame that shares its position.
    if batch.items or (interruption.failures == 1 and batch.next_position is not None):
        yield batch
    yield interruption
    return rest


def _may_split(before: Mark, after: Mark) -> bool:
    """Items that share a position commit together, or a crash between them would lose or double some."""
    return before.position is not None and after.position is not None and before.position != after.position


def _origin(chunk: Chunk, index: int) -> ItemOrigin | None:
    if chunk.origins is not None:
        for first in range(index, -1, -1):
            if chunk.origins[first] is not None:
                return ItemOrigin(chunk.origins[first], index - first)
    return None
