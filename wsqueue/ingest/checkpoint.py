"""Deciding where a feed resumes. Pure: there is no database, thread or clock here.

The checkpoint is normally the position of the last item. A feed resumes *after* it, so that is right only if no more
frames with that position can come. Once a feed has sent two frames with one position, the checkpoint is therefore the
position before the last.

Items that were stored after the checkpoint are the *tail*: those with the last position, and those whose position could
not be read. A resumed feed sends them again. So their fingerprints are saved with the checkpoint, and the next
connection skips one item for each. Messages with a ``dedupe_id`` need no fingerprint.

A replayed item never moves the checkpoint back. Whether an item is replayed shows in its dedupe ids.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from wsqueue.ingest.converter import Records
from wsqueue.messaging import codec
from wsqueue.messaging.row import DEDUPE_ID, ERROR, KEY, PAYLOAD, TYPE
from wsqueue.websocket.frames import BadMessage

_NUMBERS = (int, float)
_MOST_FAILED = 1000  # bounds the memory for a long run of items without a position
_HAS_STABLE_REPR = (str, bytes, int, float, dict, list, tuple)


class Mark(msgspec.Struct, gc=False):  # thousands are alive at a time, and would keep the garbage collector busy
    """What a batch knows of one item."""

    item: Any
    position: Any
    starts_frame: bool
    records: Records
    failed: bool = False  # it gave no position because of an error
    repeat: bool = False  # it was skipped


class CheckpointUpdate(NamedTuple):
    """What a batch saves beside its messages."""

    moves: bool = False  # whether the checkpoint changes, which also forgets the saved tail
    new_checkpoint: str | None = None  # JSON
    shared: bool = False  # whether frames share positions
    tail: Sequence[str] = ()  # fingerprints to add


def check_position(position: Any) -> Any:
    """The position as the JSON value that is saved. Raises ``SerializationError`` if there is none."""
    if isinstance(position, tuple):
        position = list(position)
    if not (all(map(is_scalar, position)) if type(position) is list else is_scalar(position)):
        codec.dumps(position, "the position")
    return position


def is_scalar(value: Any) -> bool:
    """Whether the value is surely a position as it is."""
    kind = type(value)
    return (
        (kind is int and value.bit_length() < 256)
        or (kind is str and value.isascii())
        or (kind is float and math.isfinite(value))
    )


class CheckpointTracker:
    """Follows the positions of one connection, from what was saved when it began."""

    def __init__(self, saved: str | None, shared: bool, tail: Collection[str]):
        #: The fingerprints of the items that are still to be skipped.
        self.repeats = Counter(tail)
        self._shared = bool(shared)
        self._saved = None if saved is None else codec.loads(saved)
        self._last = self._previous = self._saved  # the last position, and the different one before it
        self._last_mark: Mark | None = None  # of the latest item with that position on this connection
        self._new_frame = False  # whether a frame has begun since that item
        self._replaying = False  # whether the latest item with dedupe ids was a duplicate
        # Items of earlier batches that join the tail if the checkpoint becomes the previous position:
        self._earlier: list[Mark] = []  # those since that position
        self._failed: list[Mark] = []  # those without a position since the last one, for when that becomes the previous

    def is_repeat(self, item: object, position: object, records: Records) -> bool:
        """Whether an earlier connection stored this item after the checkpoint. Each fingerprint matches once."""
        if not _needs_fingerprint(records) or not self.repeats[found := _fingerprint(item, position, records)]:
            return False
        self.repeats[found] -= 1
        return True

    def advance(
        self, marks: list[Mark], next_position: object, known: Callable[[list[str]], Collection[str]]
    ) -> CheckpointUpdate:
        """Take in a batch. ``known(ids)`` gives those dedupe ids that the queue has seen before it.

        ``next_position`` is that of the frame behind the batch, if an error in its callbacks has ended the batch.
        """
        was_shared = self._shared
        group_start, last_positioned = self._follow(marks, self._duplicates(marks, known))
        if next_position is not None and self._last_mark is not None and next_position == self._last:
            self._shared = True
        start = group_start or 0
        while start and marks[start - 1].position is None:
            start -= 1
        if group_start is not None:
            self._earlier = self._failed if start == 0 else []
        group = list(_resumable(marks[_frame_start(marks, start) :]))
        failed = [mark for mark in marks[last_positioned + 1 :] if mark.failed]
        self._failed = (failed if last_positioned >= 0 else self._failed + failed)[-_MOST_FAILED:]

        checkpoint = self._previous if self._shared else self._last
        if moves := checkpoint != self._saved:
            self._saved = checkpoint
            # After a repair of ``position``, the checkpoint moves through the tail, whose rest is still to come.
            within_tail = last_positioned >= 0 and marks[last_positioned].repeat
            self.repeats = +self.repeats if within_tail else Counter()
        if self._shared:
            tail = self._earlier + group if moves or not was_shared else group
            self._earlier = []
        else:
            tail = failed
            self._earlier += [mark for mark in group if not mark.failed or len(self._earlier) < _MOST_FAILED]
        fingerprints = [
            _fingerprint(mark.item, mark.position, mark.records)
            for mark in tail
            if _needs_fingerprint(mark.records) and (moves or not mark.repeat)
        ]
        if moves:
            fingerprints += self.repeats.elements()
        text = codec.dumps(checkpoint, "the position") if moves and checkpoint is not None else None
        return CheckpointUpdate(moves, text, self._shared, fingerprints)

    def _follow(self, marks: list[Mark], duplicates: Collection[int] | None) -> tuple[int | None, int]:
        """Returns the index of the item at which the position last changed, and of the last item with that position."""
        group_start, last_positioned = None, -1
        for index, mark in enumerate(marks):
            if mark.starts_frame:
                self._new_frame = True
            if (position := mark.position) is None:
                continue
            if duplicates is not None and self._is_stale(mark, index in duplicates):
                continue
            if position != self._last:
                self._previous, self._last, group_start = self._last, position, index
            elif self._new_frame and self._last_mark is not None and not self._shared:
                ids = _ids(mark)
                self._shared = not ids or ids != _ids(self._last_mark)
            self._last_mark, self._new_frame, last_positioned = mark, False, index
        return group_start, last_positioned

    def _is_stale(self, mark: Mark, duplicate: bool) -> bool:
        """Whether the feed had passed the item's position before. Only numbers are taken to have an order."""
        records = mark.records
        if _ids(mark):
            self._replaying = duplicate
        if not duplicate and records and records[0][ERROR] is None:
            return False  # a new message: the cursor is where the feed says, even if that is a step back
        if type(mark.position) in _NUMBERS and type(self._last) in _NUMBERS:
            return bool(mark.position < self._last)
        return self._replaying

    def _duplicates(self, marks: list[Mark], known: Callable[[list[str]], Collection[str]]) -> set[int] | None:
        """The indexes of the items whose messages are all duplicates, or None if no position can be stale."""
        positions = [mark.position for mark in marks if mark.position is not None]
        if self._last is not None:
            positions.insert(0, self._last)
        if set(map(type, positions)).issubset(_NUMBERS) and positions == sorted(positions):
            self._replaying = False
            return None
        deciding = [each for mark in _deciding(marks) for each in _ids(mark)]
        if not deciding:
            return set()
        everything = [each for mark in marks for each in _ids(mark)]
        if len(set(everything)) == len(everything) and not known(deciding):
            return set()
        seen, duplicates = set(known(everything)), set()
        for index, mark in enumerate(marks):
            if (ids := _ids(mark)) and len(ids) == len(mark.records) and seen.issuperset(ids):
                duplicates.add(index)
            seen.update(ids)
        return duplicates


def _deciding(marks: list[Mark]) -> Iterator[Mark]:
    """The last item with dedupe ids, and the last such with another position. If both are new, no other matters."""
    last = None
    for mark in reversed(marks):
        if mark.position is not None and _ids(mark) and mark.position != last:
            yield mark
            if last is not None:
                return
            last = mark.position


def _ids(mark: Mark) -> list[str]:
    return [record[DEDUPE_ID] for record in mark.records if record[DEDUPE_ID]]


def _frame_start(marks: list[Mark], index: int) -> int:
    while index and not marks[index].starts_frame:
        index -= 1
    return index


def _resumable(marks: list[Mark]) -> Iterator[Mark]:
    """The items of the frames that a resumed feed sends again, which leaves out its greetings and heartbeats."""
    starts = [index for index, mark in enumerate(marks) if mark.starts_frame or not index]
    for start, stop in pairwise([*starts, len(marks)]):
        if any(mark.position is not None or mark.failed for mark in marks[start:stop]):
            yield from marks[start:stop]


def _needs_fingerprint(records: Records) -> bool:
    return any(record[DEDUPE_ID] is None for record in records)


def _fingerprint(item: object, position: object, records: Records) -> str:
    """Of the item itself where that is possible, because a transform may add the time or a random id."""
    content = item.data if isinstance(item, BadMessage) else item
    text = ascii(content) if isinstance(content, _HAS_STABLE_REPR) else " at 0x"
    if not isinstance(content, (str, bytes)) and " at 0x" in text:  # the default repr, which shows an address
        text = ascii([position, *((record[TYPE], record[KEY], record[PAYLOAD]) for record in records)])
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
