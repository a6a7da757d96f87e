"""Records as the SQL type ``wsqueue.batch``, column by column, and back. Large runs of them become blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise, repeat
from operator import truediv
from typing import Any

from wsqueue.messaging import codec
from wsqueue.messaging.row import (
    DEDUPE_ID,
    ERROR,
    ID,
    KEY,
    METADATA,
    PAYLOAD,
    PRIORITY,
    RECORD_COLUMNS,
    TENANT,
    Record,
    RecordList,
)
from wsqueue.postgres.connections import Row

#: Fewer messages than this are cheaper as rows.
MIN_BLOCK = 16
#: The same for a stream, whose upkeep can merge a small block only if no queue has an entry for it.
MIN_SHARED_BLOCK = 64
#: A block has at most this many messages, and about this many bytes.
BLOCK_MESSAGES = 500
BLOCK_BYTES = 2**20

Run = tuple[int, int, bool]  # where some records start and stop, and whether to pack them

_SEPARATOR = "\x1e"
_LONG = 512  # ``split`` reads each character, so for longer payloads than this a loop of ``find`` is quicker
_JOINED = (PAYLOAD, METADATA)  # long and full of quotes, so JSON arrays of them would be slow on both sides


def to_sql(records: RecordList, *, may_pack: bool, shared: bool = False) -> tuple[str, dict[str, Any]]:
    """An expression of the type ``wsqueue.batch[]``, and the values for its named placeholders."""
    if any(records.column(DEDUPE_ID)):
        records = _first_of_each_id(records)
    count, least = len(records), MIN_SHARED_BLOCK if shared else MIN_BLOCK
    values: dict[str, Any] = {}

    def placeholder(text: str | None) -> str:
        if text is None:
            return "NULL"
        values[name := f"field{len(values)}"] = text
        return f"%({name})s"

    rows = [
        f"ROW({stop - start}, {pack}, NULL, NULL,"
        f" {', '.join(map(placeholder, _fields(records, start, stop, pack)))})::wsqueue.batch"
        for start, stop, pack in (_split(records, least) if may_pack and count >= least else [(0, count, False)])
        if stop > start
    ]
    return f"ARRAY[{', '.join(rows)}]::wsqueue.batch[]", values


def from_block(block: Row, *more: object) -> tuple[Iterable[Row], Sequence[int]]:
    """The rows of a ``wsqueue.client_block``, each with ``more`` at its end, and their ids."""
    first_id, _, positions, count, id_list, published_at, times, common, *columns = block
    shared = codec.loads(common)
    values: list[Iterable[Any]] = []
    for index, (name, text) in enumerate(zip(RECORD_COLUMNS, columns, strict=True)):
        if text is None:
            values.append(repeat(shared.get(name)))
        else:
            values.append(_parts(text, count) if index in _JOINED else codec.loads(text))
    ids = range(first_id, first_id + count) if id_list is None else codec.loads(id_list)
    moments = repeat(published_at) if times is None else map(truediv, codec.loads(times), repeat(1e6))
    rows = zip(*values, ids, repeat(0), repeat(0), moments, *map(repeat, more), strict=False)
    if positions is None:
        return rows, ids
    whole = list(rows)
    wanted = [whole[position - 1] for position in codec.loads(positions)]
    return wanted, [row[ID] for row in wanted]


def _parts(joined: str, count: int) -> list[str]:
    if len(joined) < _LONG * count:
        return joined.split(_SEPARATOR)
    parts, start = [], 0
    while (stop := joined.find(_SEPARATOR, start)) >= 0:
        parts.append(joined[start:stop])
        start = stop + 1
    return [*parts, joined[start:]]


def _first_of_each_id(records: RecordList) -> RecordList:
    ids = list(filter(None, records.column(DEDUPE_ID)))
    if len(set(ids)) == len(ids):
        return records
    firsts: dict[object, Record] = {}
    for place, record in enumerate(records):
        firsts.setdefault(record[DEDUPE_ID] or place, record)
    return RecordList(firsts.values())


def _split(records: RecordList, least: int) -> Iterator[Run]:
    """A block has one priority, no error and no tenant."""
    _, errors, tenants = deciding = [records.column(index) for index in (PRIORITY, ERROR, TENANT)]
    lengths: Iterable[int] = [len(records)]
    if not all(map(_is_uniform, deciding)):
        lengths = (len(list(group)) for _, group in groupby(zip(*deciding, strict=True)))
    loose = 0  # where the records begin that are in no block
    for start, stop in pairwise(accumulate(lengths, initial=0)):
        if stop - start >= least and errors[start] is None and tenants[start] is None:
            yield loose, start, False
            yield from _blocks(records, start, stop)
            loose = stop
    yield loose, len(records), False


def _blocks(records: RecordList, start: int, stop: int) -> Iterator[Run]:
    parts = math.ceil((stop - start) / BLOCK_MESSAGES)
    if parts == 1:
        size = sum([_length(records.column(index, start, stop)) for index in _JOINED])
        parts = max(1, math.ceil(size / BLOCK_BYTES))
    step = math.ceil((stop - start) / parts)
    if parts == 1 or step < MIN_BLOCK:
        yield start, stop, step >= MIN_BLOCK
        return
    for first in range(start, stop, step):
        yield from _blocks(records, first, min(first + step, stop))  # again, because the sizes may be uneven


def _length(texts: list[str | None]) -> int:
    return len(texts[0] or "") * len(texts) if _is_uniform(texts) else sum(map(len, filter(None, texts)))


def _is_uniform(column: Sequence[Any]) -> bool:
    return column[0] == column[-1] and column.count(column[0]) == len(column)


def _fields(records: RecordList, start: int, stop: int, pack: bool) -> list[str | None]:
    """The fields of one ``wsqueue.batch``, from ``common`` on."""
    common: dict[str, Any] = {}
    fields: list[str | None] = []
    for index, name in enumerate(RECORD_COLUMNS):
        column = records.column(index, start, stop)
        first = column[0]
        shareable = index != PAYLOAD and (first is None or not (index == DEDUPE_ID or (index == KEY and pack)))
        if shareable and _is_uniform(column):
            if first is not None:
                common[name] = first
            fields.append(None)
        elif index == PAYLOAD:
            fields.append(_SEPARATOR.join(column))
        elif index == METADATA:
            fields.append(_SEPARATOR.join([text or "" for text in column]))
        else:
            fields.append(codec.dumps_plain(column))
    return [codec.dumps_plain(common), *fields]
