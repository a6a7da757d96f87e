"""The layout of a message as a tuple, on its way to the database and back.

Publishing makes a *record*: the fields that the publisher knows. Reading gives a *row*: the same fields in the same
places, followed by those that the database adds. Plain tuples are several times cheaper to make than named ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import iadd
from typing import Any

Record = tuple[Any, ...]

#: The columns of ``wsqueue.message`` that a record fills.
RECORD_COLUMNS = (
    "payload", "is_bytes", "type", "key", "metadata", "dedupe_id", "priority", "schema_version", "error", "tenant"
)  # fmt: skip
#: The columns of a row. ``published_at`` is a Unix time. Those from ``state`` on are not read for handlers.
COLUMNS = (
    *RECORD_COLUMNS, "id", "attempts", "deferrals", "published_at",
    "state", "queued_at", "due", "errors", "finished_at", "result",
)  # fmt: skip

PAYLOAD, IS_BYTES, TYPE, KEY, METADATA, DEDUPE_ID, PRIORITY, SCHEMA_VERSION, ERROR, TENANT = range(len(RECORD_COLUMNS))
ID, ATTEMPTS, DEFERRALS, PUBLISHED_AT, STATE, QUEUED_AT, DUE, ERRORS, FINISHED_AT, RESULT = range(
    len(RECORD_COLUMNS), len(COLUMNS)
)

_WIDTH = len(RECORD_COLUMNS)
_DEFAULT_EXPRESSIONS = {"published_at": "date_part('epoch', coalesce(published_at, queued_at))"}


def select_list(last: int, **expressions: str) -> str:
    """SQL that reads a row up to the column ``last``, with these expressions in place of the columns they name."""
    expressions = _DEFAULT_EXPRESSIONS | expressions
    return ", ".join(expressions.get(column, column) for column in COLUMNS[: last + 1])


def make_record(
    payload: str,
    is_bytes: bool,
    type: str,
    key: str | None,
    metadata: str | None,
    dedupe_id: str | None = None,
    priority: int = 0,
    schema_version: int = 1,
    error: str | None = None,
    tenant: str | None = None,
) -> Record:
    """A record with an ``error`` is stored as a dead letter."""
    return payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, error, tenant


def size_of(record: Record) -> int:
    """About how many bytes a record or a row holds."""
    return len(record[PAYLOAD]) + len(record[METADATA] or "")


class RecordList:
    """Many records in one flat list. A column is then a slice, and the garbage collector has no tuples to visit."""

    __slots__ = ("fields",)

    def __init__(self, records: Iterable[Record] = ()):
        #: The fields of each record in turn. ``fields += record`` appends a record.
        self.fields: list[Any] = reduce(iadd, records, [])

    @classmethod
    def like(cls, model: Record, columns: dict[int, list[Any]]) -> RecordList:
        """Records that differ from the model only in these columns, which include the payloads."""
        records = cls()
        records.fields = [*model] * len(columns[PAYLOAD])
        for index, values in columns.items():
            records.fields[index::_WIDTH] = values
        return records

    def __len__(self) -> int:
        return len(self.fields) // _WIDTH

    def __iter__(self) -> Iterator[Record]:
        return zip(*[iter(self.fields)] * _WIDTH, strict=True)

    def column(self, index: int, start: int = 0, stop: int | None = None) -> list[Any]:
        """One field of each record from ``start`` up to ``stop``."""
        return self.fields[start * _WIDTH + index : None if stop is None else stop * _WIDTH : _WIDTH]

    def split_off(self, start: int) -> RecordList:
        """Remove the records from this one on, and return them."""
        rest = RecordList()
        rest.fields = self.fields[start * _WIDTH :]
        del self.fields[start * _WIDTH :]
        return rest
