"""The SQL that publishes records. No database is involved.

Throughout, ``brief`` says that the transaction commits at once.
"""

from __future__ import annotations

import functools
import time
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any, NamedTuple

from wsqueue.core import checks
from wsqueue.messaging import batches
from wsqueue.messaging.row import (
    DEDUPE_ID,
    IS_BYTES,
    KEY,
    METADATA,
    PAYLOAD,
    PRIORITY,
    SCHEMA_VERSION,
    TENANT,
    TYPE,
    Record,
    RecordList,
)
from wsqueue.postgres.connections import Params

Delay = float | timedelta | datetime | None
Sql = tuple[str, Params]  # and its values

_AT_ONCE = "NULL"
_FEW = 4  # up to this many messages are stored sooner one by one, in one statement, than as a batch
_options = itemgetter(IS_BYTES, KEY, METADATA, DEDUPE_ID, PRIORITY, SCHEMA_VERSION, TENANT)
_NO_OPTIONS = (False, None, None, None, 0, 1, None)
_texts = itemgetter(PAYLOAD, TYPE, KEY, METADATA, DEDUPE_ID, TENANT)


class Destination(NamedTuple):
    """A queue or a stream. Make one with :func:`to_queue` or :func:`to_stream`."""

    kind: str
    name: str
    due: str = _AT_ONCE  # for a queue: SQL for the moment at which the messages are due
    created_in: str = ""  # for a stream: the id of the transaction that created it


def to_queue(name: str, delay: Delay) -> Destination:
    if delay is None and type(name) is str:
        return _undelayed(name)
    return Destination("queue", checks.name("queue", name), _due(delay))


def to_stream(name: str, created_in: str) -> Destination:
    return Destination("stream", name, created_in=created_in)


@functools.lru_cache(maxsize=256)
def _undelayed(name: str) -> Destination:
    return Destination("queue", checks.name("queue", name))


def _due(delay: Delay) -> str:
    if isinstance(delay, datetime):
        checks.optional_moment("delay", delay)
        if (ahead := delay.timestamp() - time.time()) > 0:
            checks.seconds("delay", ahead)
        return f"to_timestamp({delay.timestamp():f})"
    seconds = checks.optional_seconds("delay", delay, zero=True)
    return f"clock_timestamp() + interval '{seconds:f} seconds'" if seconds else _AT_ONCE


class Calls:
    """Calls of the SQL functions, with one broker's settings."""

    def __init__(self, notify: bool, dedupe_window: float):
        self._notify = notify
        self._dedupe_window = dedupe_window

    def one(self, to: Destination, record: Record, brief: bool, name: str | None) -> Sql:
        """Its row is the message's id, or NULL for a duplicate."""
        call, values = self._call_for_one(to, record, brief, name)
        return "SELECT " + call, values

    def _call_for_one(
        self, to: Destination, record: Record, brief: bool, name: str | None
    ) -> tuple[str, tuple[Any, ...]]:
        if to.kind == "queue" and to.due == _AT_ONCE and name is None and _options(record) == _NO_OPTIONS:
            return f"wsqueue.store_plain(%s, %s, %s, {self._notify}, {brief})", (to.name, record[PAYLOAD], record[TYPE])
        fields, values = _fields(to, record)
        window = "NULL" if record[DEDUPE_ID] is None else self._dedupe_window
        arguments = f"{fields}, {window}, {self._notify}, {brief}"
        if to.kind == "stream":
            return f"wsqueue.append_one({arguments}, '{to.created_in}')", values
        return f"wsqueue.store_one({arguments}, {to.due}, %s, NULL, NULL)", (*values, name)

    def plain_insert(self, to: Destination, record: Record, brief: bool, name: str | None) -> Sql | None:
        """What :meth:`one` does, without PL/pgSQL. None if the message needs more than an INSERT."""
        if to.kind != "queue" or to.due != _AT_ONCE or name is not None or record[DEDUPE_ID] is not None:
            return None
        fields, values = _fields(to, record)
        drawn = "currval('wsqueue.message_seq')"  # reading the column needs a privilege that publishers may lack
        sql = (
            "INSERT INTO wsqueue.message (id, seq, queued_at, state,"
            " queue, payload, is_bytes, type, key, metadata, dedupe_id, priority, schema_version, tenant) VALUES"
            f" (wsqueue.draw_id(), {drawn}, clock_timestamp(), 'ready', {fields}) RETURNING {drawn}"
        )
        if self._notify:
            return f"{sql}, wsqueue.try_announce(%s, {brief})", (*values, to.name)
        return sql, values

    def many(self, to: Destination, records: RecordList, brief: bool) -> Sql:
        """Its row is the number of messages that were no duplicates."""
        # Two publishers could deadlock over dedupe ids, unless those are taken all at once.
        if len(records) == 1 or (len(records) <= _FEW and to.kind == "queue" and not any(records.column(DEDUPE_ID))):
            calls, each_values = zip(*(self._call_for_one(to, record, brief, None) for record in records), strict=True)
            return f"SELECT num_nonnulls({', '.join(calls)})", sum(each_values, ())
        if to.kind == "stream":
            arguments, values = self.arguments(to.name, records, brief=brief, to_stream=True)
            return f"SELECT (wsqueue.append({arguments}, '{to.created_in}')).stored", values
        arguments, values = self.arguments(to.name, records, brief=brief, may_pack=to.due == _AT_ONCE)
        return f"SELECT (wsqueue.store({arguments}, {to.due})).stored", values

    def arguments(
        self, name: str, records: RecordList, *, brief: bool, may_pack: bool = True, to_stream: bool = False
    ) -> tuple[str, dict[str, Any]]:
        """The first five arguments of ``wsqueue.store`` or ``wsqueue.append``, and their values."""
        expression, values = batches.to_sql(records, may_pack=may_pack, shared=to_stream)
        values["destination"] = name
        return f"%(destination)s, {expression}, {self._dedupe_window!r}, {self._notify}, {brief}", values


def _fields(to: Destination, record: Record) -> tuple[str, tuple[Any, ...]]:
    """The destination and the message, in the order in which ``wsqueue.store_one`` takes them."""
    sql = f"%s, %s, {record[IS_BYTES]}, %s, %s, %s, %s, {record[PRIORITY]:d}, {record[SCHEMA_VERSION]:d}, %s"
    return sql, (to.name, *_texts(record))
