"""Dropping duplicates by ``item_id`` without a row for each message.

There is one writer, so it can keep the latest ids in memory. Each batch logs its ids as one row, for the next leader
and for other publishers to the queue.
"""

from __future__ import annotations

import time
from typing import NamedTuple

from wsqueue.ingest.backlog import LoggedIds
from wsqueue.ingest.settings import IngestSettings
from wsqueue.messaging import codec
from wsqueue.websocket.chunk import Chunk
from wsqueue.websocket.identity import RecentIds

_LOAD = """
SELECT l.ids, l.after_gap, l.expires - i.dedupe_clock
FROM wsqueue.ingest i JOIN wsqueue.ingest_id_log l USING (name) WHERE name = %s ORDER BY l.through
"""


class IdLogEntry(NamedTuple):
    """The arguments of ``wsqueue.ingest_batch`` that concern item ids."""

    item_ids: str | None = None  # a JSON array, or None if the ingest logs none
    id_count: int = 0
    ids_kept: int = 0
    after_gap: bool = False
    own_ids: bool = False  # whether a message may have a dedupe_id that its transform gave it


class IdLog:
    def __init__(self, settings: IngestSettings):
        self._settings = settings
        self._window = settings.broker.publisher.dedupe_window
        self._recent: RecentIds | None = None

    @property
    def loaded(self) -> bool:
        return self._recent is not None

    def load(self) -> list[LoggedIds]:
        rows = self._settings.broker.database.query(_LOAD, [self._settings.name])
        log = [LoggedIds(codec.loads(ids), after_gap) for ids, after_gap, _ in rows]
        self._recent, now = RecentIds(self._settings.source.hold_limits.ids, self._window), time.monotonic()
        for batch, (*_, left) in zip(log, rows, strict=True):
            if left > 0:
                self._recent.add(batch.ids, now - max(0, self._window - left))
        return log

    def mark_duplicates(self, chunk: Chunk) -> Chunk:
        assert self._recent is not None
        if chunk.ids is None or (ids := self._recent.mark_duplicates(chunk.ids, time.monotonic())) is chunk.ids:
            return chunk
        return chunk._replace(ids=ids)
