"""Records as the SQL type ``wsqueue.batch``, column by column, and back. Large runs of them become blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat
from operator import itemgetter, truediv
from typing import Any

from wsqueue.messaging import codec
from wsqueue.messaging.row import DEDUPE_ID, ERROR, ID, KEY, METADATA, PAYLOAD, PRIORITY, RECORD_COLUMNS, TENANT, Record
from wsqueue.postgres.connections import Row

#: Fewer messages than this are cheaper as rows.
MIN_BLOCK = 16
#: The same for a stream, whose upkeep can merge a small block only if no queue has an entry for it.
MIN_SHARED_BLOCK = 64
#: A block has at most this many messages, and about this many bytes.
BLOCK_MESSAGES = 500
BLOCK_BYTES = 2**20

_SEPARATOR = "\x1e"
_JOINED = (PAYLOAD, METADATA)  # long and full of quotes, so JSON arrays of them would be slow on both sides


def to_sql(records: list[Record], *, may_pack: bool, shared: bool = False) -> tuple[str, dict[str, Any]]:
    """An expression of the type ``wsqueue.batch[]``, and the values for its named placeholders."""
    if any(map(itemgetter(DEDUPE_ID), records)):
        records = _first_of_each_id(records)
    values: dict[str, Any] = {}

    def placeholder(text: str | None) -> str:
        if text is None:
            return "NULL"
        values[name := f"field{len(values)}"] = text
        return f"%({name})s"

    rows = [
        f"ROW({len(run)}, {pack}, NULL, NULL, {', '.join(map(placeholder, _fields(run, pack)))})::wsqueue.batch"
        for run, pack in (
            _split(records, MIN_SHARED_BLOCK if shared else MIN_BLOCK) if may_pack else [(records, False)]
        )
        if run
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
            values.append(text.split(_SEPARATOR) if index in _JOINED else codec.loads(text))
    ids = range(first_id, first_id + count) if id_list is None else codec.loads(id_list)
    moments = repeat(published_at) if times is None else map(truediv, codec.loads(times), repeat(1e6))
    rows = zip(*values, ids, repeat(0), repeat(0), moments, *map(repeat, more), strict=False)
    if positions is None:
        return rows, ids
    whole = list(rows)
    wanted = [whole[position - 1] for position in codec.loads(positions)]
    return wanted, [row[ID] for row in wanted]


def _first_of_each_id(records: list[Record]) -> list[Record]:
    firsts: dict[object, Record] = {}
    for place, record in enumerate(records):
        firsts.setdefault(record[DEDUPE_ID] or place, record)
    return list(firsts.values())


def _split(records: list[Record], least: int) -> Iterator[tuple[list[Record], bool]]:
    """Runs of the records, and whether to pack each. A block has one priority, no error and no tenant."""
    if len(records) < least:
        yield records, False
        return
    loose: list[Record] = []
    for (_, error, tenant), group in groupby(records, itemgetter(PRIORITY, ERROR, TENANT)):
        run = list(group)
        if error is not None or tenant is not None or len(run) < least:
            loose += run
            continue
        yield loose, False
        loose = []
        yield from _blocks(run)
    yield loose, False


def _blocks(run: list[Record]) -> Iterator[tuple[list[Record], bool]]:
    size = sum(map(len, map(itemgetter(PAYLOAD), run))) + sum(map(len, filter(None, map(itemgetter(METADATA), run))))
    parts = math.ceil(max(len(run) / BLOCK_MESSAGES, size / BLOCK_BYTES))
    step = math.ceil(len(run) / parts)
    if parts == 1 or step < MIN_BLOCK:
        yield run, step >= MIN_BLOCK
        return
    for start in range(0, len(run), step):
        yield from _blocks(run[start : start + step])  # again, because the sizes may be uneven


def _fields(records: list[Record], pack: bool) -> list[str | None]:
    """The fields of one ``wsqueue.batch``, from ``common`` on."""
    common: dict[str, Any] = {}
    columns: list[str | None] = []
    for index, column in enumerate(zip(*records, strict=True)):
        first = column[0]
        shareable = index != PAYLOAD and (first is None or not (index == DEDUPE_ID or (index == KEY and pack)))
        if shareable and column.count(first) == len(column):
            if first is not None:
                common[RECORD_COLUMNS[index]] = first
            columns.append(None)
        elif index == PAYLOAD:
            columns.append(_SEPARATOR.join(column))
        elif index == METADATA:
            columns.append(_SEPARATOR.join([text or "" for text in column]))
        else:
            columns.append(codec.dumps_plain(column))
    return [codec.dumps_plain(common), *columns]
