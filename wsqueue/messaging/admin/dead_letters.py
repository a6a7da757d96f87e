"""Dead letters by their error: grouping them, and redriving or discarding those that an operator has selected."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from wsqueue.messaging.admin.base import IS_DEAD, SET_ASIDE, AdminBase, id_array
from wsqueue.postgres.connections import TIMEOUT, Row


@dataclass(frozen=True)
class DeadGroup:
    """The dead letters of a queue that have one error."""

    summary: str
    count: int
    ids: list[int]  # the latest first
    died: datetime  # this field and the following describe the latest dead letter
    type: str
    key: str | None
    error: str
    payload: str  # its beginning, in base64 if it is bytes

    @property
    def traceback(self) -> str:
        """The error without its first line, which the traceback repeats."""
        return (self.error.partition("\n\n")[2] or self.error).rstrip()


@dataclass(frozen=True)
class DeadSelection:
    """The dead letters of a queue that meet all the conditions given."""

    queue: str
    error: str | None = None  # text in the error's first line, as it is or as its group shows it
    ids: Sequence[int] | None = None
    died_by: datetime | None = None  # excludes what has died, for the first time or again, since it was shown


_GROUPS = f"""
SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
SELECT summary, n, ids, due, type, key, error, substr(payload, 1, 1000) FROM (
    SELECT wsqueue.error_summary(error) COLLATE "C" AS summary, count(*) AS n,
           (array_agg(id ORDER BY due DESC, seq DESC))[:%(ids)s] AS ids
    FROM (
        SELECT id, due, seq, error FROM wsqueue.message WHERE {SET_ASIDE} AND {IS_DEAD}
        ORDER BY due DESC, seq DESC LIMIT %(among)s
    ) latest
    GROUP BY summary ORDER BY n DESC, summary LIMIT %(limit)s
) groups, LATERAL (SELECT * FROM wsqueue.message WHERE id = ids[1] AND queue = %(queue)s OFFSET 0) newest
ORDER BY n DESC, summary
"""

_SELECTION = "%(queue)s, %(error)s, %(ids)s::bigint[], %(died_by)s"


class DeadLetters(AdminBase):
    def dead_groups(self, queue: str, *, limit: int, ids: int, among: int | None = None) -> list[DeadGroup]:
        """The ``limit`` largest groups ``among`` that many of the latest dead letters, each with up to ``ids`` ids."""
        values = {"queue": queue, "limit": limit, "ids": ids, "among": among}
        return [DeadGroup(*row) for row in self._database.query(_GROUPS, values, timeout=among and TIMEOUT)]

    def count_dead(self, selection: DeadSelection) -> tuple[int, DeadSelection]:
        """How many are selected now, and the same selection closed to any that die later."""
        sql = f"SET LOCAL jit = off; SELECT count(*), max(died) FROM wsqueue.dead_letters({_SELECTION})"
        count, latest = self._query(sql, selection)
        return count, replace(selection, died_by=latest) if count else replace(selection, ids=())

    def redrive_dead(self, selection: DeadSelection) -> int:
        return int(self._query(f"SELECT wsqueue.redrive(%(queue)s, wsqueue.select_dead({_SELECTION}))", selection)[0])

    def discard_dead(self, selection: DeadSelection) -> int:
        return int(self._query(f"SELECT wsqueue.discard(%(queue)s, wsqueue.select_dead({_SELECTION}))", selection)[0])

    def _query(self, sql: str, selection: DeadSelection) -> Row:
        return self._database.query(sql, vars(selection) | {"ids": id_array(selection.ids)}, timeout=None)[0]
