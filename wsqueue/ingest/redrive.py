"""Running redriven dead letters through the ingest's callbacks again. sql/redrive.sql is the database's side."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

from wsqueue.core.deadline import Deadline
from wsqueue.errors import Fatal, WSQueueError
from wsqueue.ingest.letters import OpenedLetter, open_letter
from wsqueue.ingest.settings import IngestSettings
from wsqueue.messaging.message import describe
from wsqueue.messaging.row import RecordList
from wsqueue.websocket.callbacks import retry_delay
from wsqueue.websocket.connection import RedriveConnection
from wsqueue.websocket.identity import Identifier
from wsqueue.websocket.reader import BufferReader

log = logging.getLogger(__name__)

_NEXT = """
SELECT r.id, m.queue, m.payload, m.is_bytes, m.metadata
FROM (SELECT id FROM wsqueue.ingest_redrive WHERE name = %s ORDER BY id LIMIT 1) r
LEFT JOIN LATERAL (SELECT * FROM wsqueue.message WHERE id = r.id OFFSET 0) m ON true
"""
_DROP = "DELETE FROM wsqueue.ingest_redrive WHERE id = %s"
_FAIL = "SELECT wsqueue.fail_redrive(%s, %s, %s)"


class RedriveResult(NamedTuple):
    stored: int = 0
    duplicates: int = 0
    dead: int = 0


class Redriver:
    def __init__(self, settings: IngestSettings, reader: BufferReader):
        self._settings = settings
        self._database = settings.broker.database
        self._reader = reader
        self._failures = 0  # how many redrives in a row have raised an error that is retried
        self._not_before = Deadline(0)

    def redrive_next(self) -> RedriveResult | None:
        """Deal with the oldest redriven letter. None if there is none, or it has to wait while the feed goes on."""
        if not self._not_before.passed:
            return None
        try:
            rows = self._database.query(_NEXT, [self._settings.name])
            result = self._redrive(*rows[0]) if rows else None
        except Exception as error:
            if (delay := retry_delay(error, self._failures + 1)) is None:
                raise
            self._failures += 1
            self._not_before = Deadline(delay)
            return None
        self._failures = 0
        return result

    def _redrive(self, id: int, queue: str | None, payload: str, is_bytes: bool, metadata: str) -> RedriveResult:
        if queue is None:  # it was discarded meanwhile
            self._database.query(_DROP, [id])
            return RedriveResult()
        try:
            records = self._convert(open_letter(payload, is_bytes, metadata))
        except Exception as error:
            if isinstance(error, Fatal) or retry_delay(error, 1) is not None:
                raise
            log.exception("the redriven message %d of the ingest %r is a dead letter again", id, self._settings.name)
            self._database.query(_FAIL, [queue, id, describe(error)])
            return RedriveResult(dead=1)
        arguments, values = self._settings.broker.publisher.arguments(queue, records, brief=True, may_pack=False)
        to_stream = self._settings.stream is not None and queue == self._settings.queue
        [(stored,)] = self._database.query(f"SELECT wsqueue.replace_letter({id}, {to_stream}, {arguments})", values)
        return RedriveResult() if stored is None else RedriveResult(stored, len(records) - stored)

    def _convert(self, letter: OpenedLetter) -> RecordList:
        if letter.holds == "excerpt":
            raise WSQueueError("it cannot be redriven, because only an excerpt of it could be kept; discard it")
        items = [letter.content]
        if letter.holds == "message":
            items = self._reader.call_on_frame(letter.content, RedriveConnection())
            if (index := letter.index_in_message) is not None:
                if index >= len(items):
                    raise WSQueueError(f"it is item {index + 1} of its message, and on_frame now gives {len(items)}")
                items = [items[index]]
        converter, arrival = self._settings.converter, letter.arrival
        converted = (
            converter.convert(item, arrival, []) if id is None else converter.convert_named(item, arrival, [], id)
            for item, id in zip(items, self._ids(items, letter), strict=True)
        )
        return RecordList(record for records in converted for record in records)

    def _ids(self, items: list[Any], letter: OpenedLetter) -> list[str | None]:
        """The default dedupe ids, for the feed may have sent the same events again."""
        source = self._settings.source
        if source.item_id is None or letter.id_logged:  # the log has then kept the repeats out
            return [None] * len(items)
        ids, fatal = Identifier(source.name, source.item_id).identify(items)
        if fatal is not None:
            raise fatal
        return ids
