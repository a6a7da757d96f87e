"""Searching queues, their history and streams. sql/find.sql is the database's side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from wsqueue.core.deadline import Deadline
from wsqueue.messaging.admin.base import AdminBase, cut_at
from wsqueue.messaging.message import Preview, StoredMessage
from wsqueue.messaging.row import RESULT, select_list

STATES = ("ready", "running", "delayed", "retry", "dead", "handled")
#: The state of a message in a stream.
KEPT = "kept"
#: A range in SQL needs room for two ids above ``after``.
LAST_AFTER = 2**63 - 3

#: About how many messages one step of a search looks at, in each queue or stream.
STEP = 30_000


@dataclass(frozen=True)
class Search:
    """The messages with an id above ``after`` and up to ``through`` that meet each other condition that is not None."""

    after: int = 0
    through: int = 2**63 - 1
    key: str | None = None
    type: str | None = None
    state: str | None = None
    since: datetime | None = None
    error: str | None = None  # text in the first line of any of its errors
    group: int | None = None  # this and ``line`` are as in a DeadSelection, and need the state dead
    line: int | None = None

    def only(self, id: int) -> Search:
        return replace(self, after=min(max(0, id - 1), LAST_AFTER), through=id)


class SearchPage(NamedTuple):
    messages: list[StoredMessage]
    after: int | None  # for the next page, or None if the search has reached its end
    timed_out: bool = False  # the page is not full, but there may be more


_SEARCH = """ROW(
    %(queue)s, %(after)s, %(through)s, %(key)s, %(type)s, %(state)s, %(since)s, %(limit)s,
    %(error)s, %(group)s, %(line)s, %(cut)s, %(candidates)s
)::wsqueue.search"""
_FIND = f"SELECT {select_list(RESULT)} FROM wsqueue.find({_SEARCH})"
_HORIZON = f"SELECT wsqueue.search_horizon({_SEARCH}, %(step)s)"


class Searching(AdminBase):
    def find(
        self, queue: str, search: Search, limit: int, preview: int | None = None, candidates: int | None = None
    ) -> list[StoredMessage]:
        """With the state ``kept``, ``queue`` names a stream. It uses no index that gives ``candidates`` or more."""
        values = vars(search) | {"queue": queue, "limit": limit, "cut": cut_at(preview), "candidates": candidates}
        kind = Preview if preview else StoredMessage
        return [kind(row, queue, self._loads) for row in self._database.query(_FIND, values)]

    def search(
        self,
        queues: Sequence[str],
        streams: Sequence[str],
        search: Search,
        limit: int,
        preview: int | None = None,
        seconds: float | None = None,
    ) -> SearchPage:
        """A page in the order of ids. It exceeds ``limit`` rather than part the copies of one message.

        The search goes in short steps, and starts no further one after ``seconds``.
        """
        places = [] if search.state == KEPT else [(name, search) for name in queues]
        if search.state in (None, KEPT) and search.error is None:
            places += [(name, replace(search, state=KEPT)) for name in streams]
        deadline, after = Deadline(seconds), search.after
        found: list[StoredMessage] = []
        while True:
            through = search.through
            if through - after > 1:
                through = min([through, *filter(None, (self._horizon(name, each, after) for name, each in places))])
            for name, each in places:
                found += self.find(name, replace(each, after=after, through=through), limit + 1, preview, STEP)
            found.sort(key=lambda message: message.id)
            ended = through == search.through
            if len(found) > limit:
                last = found[limit - 1].id
                page = [message for message in found if message.id <= last]
                return SearchPage(page, None if ended and len(page) == len(found) else last)
            if ended or deadline.passed:
                return SearchPage(found, None if ended else through, timed_out=not ended)
            after = through

    def _horizon(self, name: str, search: Search, after: int) -> int | None:
        values = {"queue": name, "after": after, "limit": None, "cut": None, "candidates": STEP, "step": STEP}
        horizon: int | None = self._database.query(_HORIZON, vars(search) | values)[0][0]
        return horizon
