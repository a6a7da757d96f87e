"""Reading a stream page by page, each in a transaction of its own. sql/stream_reading.sql is the database's side."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, pairwise, repeat
from operator import itemgetter
from typing import Any

from wsqueue.messaging import batches
from wsqueue.messaging.message import StoredMessage
from wsqueue.messaging.refusals import refusals
from wsqueue.messaging.row import ID, RESULT, STATE
from wsqueue.postgres.connections import Params, Row
from wsqueue.postgres.database import Database

PAGE_MESSAGES = 4000
FOLLOW_INTERVAL = 0.1

_NOT_IN_STREAMS = [None] * (RESULT - STATE)
_WINDOW = "SELECT after, through, start::text FROM wsqueue.stream_window(%s, %s, %s)"
_FOLLOW_START = "SELECT wsqueue.follow_start(%s, %s)::text"
_PAGE = "SELECT * FROM wsqueue.stream_page(%s, %s, %s, %s, %s, %s, %s, %s)"
# The end is read first. A transaction that has drawn an id below it and has not committed is then among the publishers.
_FRONTIER = """
SELECT through, wsqueue.stream_publishers(%(stream)s) FROM wsqueue.stream_window(%(stream)s, NULL, NULL)
"""


@dataclass(frozen=True)
class StreamReader:
    """The messages of a stream that meet each condition that is not None."""

    database: Database
    loads: Callable[[str], Any]
    stream: str
    regex: str | None
    key: str | None
    since: datetime | str | None
    until: datetime | None = None

    def read(self, limit: int | None) -> Iterator[StoredMessage]:
        """Those that are kept now. Errors about the stream are raised here, and not at the first message."""
        [(after, through, start)] = self._query(_WINDOW, (self.stream, self.since, self.until))
        return self._messages(self._pages(after, through, start, limit))

    def follow(self) -> Iterator[StoredMessage]:
        """Those from ``since`` or else from now on, and all that come later."""
        [(start,)] = self._query(_FOLLOW_START, (self.stream, self.since))
        return self._messages(self._follow(start))

    def _follow(self, start: str) -> Iterator[list[Row]]:
        through = self._settled_end(0)  # first, because a publish that is open may hold the earliest message
        after = min(through, self._query(_WINDOW, (self.stream, start, None))[0][0])
        while True:
            if through > after:
                yield from self._pages(after, through, start, None)
                after = through
            else:
                time.sleep(FOLLOW_INTERVAL)
            through = self._settled_end(after)

    def _settled_end(self, after: int) -> int:
        """The stream's last id. If that is above ``after``, this waits until no transaction can add a lower one."""
        through, publishers = self._frontier()
        waiting_for, pause = set(publishers), FOLLOW_INTERVAL / 20
        while waiting_for and through > after:
            time.sleep(pause)
            pause = min(2 * pause, FOLLOW_INTERVAL)
            waiting_for = {*waiting_for, ""}.intersection(self._frontier()[1])  # one may have been prepared
        return int(through)

    def _frontier(self) -> Row:
        return self._query(_FRONTIER, {"stream": self.stream})[0]

    def _query(self, sql: str, params: Params) -> list[Row]:
        with refusals():
            return self.database.query(sql, params)

    def _messages(self, pages: Iterator[list[Row]]) -> Iterator[StoredMessage]:
        return map(StoredMessage, chain.from_iterable(pages), repeat(self.stream), repeat(self.loads))

    def _pages(self, after: int, through: int, start: str | None, limit: int | None) -> Iterator[list[Row]]:
        while after < through and limit != 0:
            most = min(limit or PAGE_MESSAGES, PAGE_MESSAGES)
            *blocks, (reached, *_) = self.database.query(
                _PAGE, (self.stream, after, through, start, self.until, self.regex, self.key, most)
            )
            parts = [batches.from_block(block, "kept", *_NOT_IN_STREAMS) for block in blocks]
            rows = list(chain.from_iterable(rows for rows, _ in parts))
            bounds = [after + 1, *(edge for _, ids in parts for edge in (ids[0], ids[-1])), reached]
            if any(earlier > later for earlier, later in pairwise(bounds)):  # blocks overlap, or reach beyond the page
                rows = sorted((row for row in rows if after < row[ID] <= reached), key=itemgetter(ID))
            after = reached
            if limit is not None:
                del rows[limit:]
                limit -= len(rows)
            yield rows
