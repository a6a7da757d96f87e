"""Dead letters by their error: grouping them, and selecting those that an operator wants to redrive or discard.

sql/dead_letters.sql says what a group is.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from wsqueue.messaging.admin.base import IS_DEAD, AdminBase
from wsqueue.postgres.connections import id_array


@dataclass(frozen=True)
class DeadGroup:
    """All the dead letters of a queue whose exception has one type, and was raised in one place."""

    group: int
    count: int
    died: datetime  # the latest
    origin: str
    example: int  # the id of one of them
    error: str  # that one's
    among: int  # how many groups the queue has

    @property
    def code(self) -> str:
        return f"{self.group:012x}"

    @property
    def traceback(self) -> str:
        """The error without its first line, which the traceback repeats."""
        return (self.error.partition("\n\n")[2] or self.error).rstrip()


@dataclass(frozen=True)
class DeadText:
    """Those of a group whose errors have one first line."""

    line: int
    count: int
    died: datetime  # the latest
    text: str
    example: int


@dataclass(frozen=True)
class DeadSelection:
    """The dead letters of a queue that meet all the conditions given."""

    queue: str
    error: str | None = None  # text in the error's first line
    ids: Sequence[int] | None = None
    died_by: datetime | None = None  # excludes what has died, for the first time or again, since it was shown
    group: int | None = None
    line: int | None = None

    def values(self) -> dict[str, Any]:
        """For the placeholders of ``SELECTION``."""
        return vars(self) | {"ids": id_array(self.ids)}


def parse_group(code: str) -> int:
    """The reverse of :attr:`DeadGroup.code`."""
    if not re.fullmatch("[0-9a-f]{12}", code):
        raise ValueError(f"a group is twelve hexadecimal digits, not {code!r}")
    return int(code, 16)


# Counting reads only the index message_dead. Until vacuum has been by, it has to visit the rows too, and the planner
# must then be free to read them in the table's order.
_DEAD = f"wsqueue.message WHERE queue = %(queue)s AND {IS_DEAD}"

_GROUPS = f"""
SET LOCAL jit = off;
SELECT error_group, n, died, wsqueue.error_origin(error), id, error, among FROM (
    SELECT error_group, count(*) AS n, max(due) AS died, count(*) OVER () AS among
    FROM {_DEAD} AND error_group IS NOT NULL AND (%(group)s IS NULL OR error_group = %(group)s)
    GROUP BY error_group ORDER BY n DESC, error_group LIMIT %(limit)s
) g, LATERAL (
    SELECT id, error FROM {_DEAD} AND error_group = g.error_group ORDER BY error_line DESC, due DESC LIMIT 1
) one
ORDER BY n DESC, error_group
"""

# Texts that name an id or an address occur once each, and ranking a million of those would take longer than counting
# them. So only the repeated ones are ranked, and a skip scan finds enough of the others to fill the list.
_TEXTS = f"""
SET LOCAL jit = off;
WITH RECURSIVE repeated AS (
    SELECT error_line, count(*) AS n FROM {_DEAD} AND error_group = %(group)s
    GROUP BY error_line HAVING count(*) > 1 ORDER BY n DESC, error_line LIMIT %(limit)s
), lines (error_line) AS (
    (SELECT error_line FROM {_DEAD} AND error_group = %(group)s ORDER BY error_line LIMIT 1)
    UNION ALL
    SELECT next.* FROM lines, LATERAL (
        SELECT error_line FROM {_DEAD} AND error_group = %(group)s AND error_line > lines.error_line
        ORDER BY error_line LIMIT 1
    ) next
)
SELECT error_line, n, due, split_part(error, chr(10), 1), id FROM (
    TABLE repeated UNION ALL SELECT error_line, 1 FROM lines WHERE error_line NOT IN (SELECT error_line FROM repeated)
    LIMIT %(limit)s
) t, LATERAL (
    SELECT id, due, error FROM {_DEAD} AND error_group = %(group)s AND error_line = t.error_line
    ORDER BY due DESC LIMIT 1
) latest
ORDER BY n DESC, id
"""

SELECTION = "%(queue)s, %(error)s, %(ids)s::bigint[], %(died_by)s, %(group)s, %(line)s"


class DeadLetters(AdminBase):
    def dead_groups(self, queue: str, limit: int, group: int | None = None) -> list[DeadGroup]:
        """The largest groups, or only ``group``."""
        values = {"queue": queue, "limit": limit, "group": group}
        return [DeadGroup(*row) for row in self._database.query(_GROUPS, values)]

    def dead_texts(self, queue: str, group: int, limit: int) -> list[DeadText]:
        """The commonest first lines within a group."""
        values = {"queue": queue, "limit": limit, "group": group}
        return [DeadText(*row) for row in self._database.query(_TEXTS, values)]

    def count_dead(self, selection: DeadSelection) -> tuple[int, DeadSelection]:
        """How many are selected now, and the same selection closed to any that die later."""
        sql = f"SET LOCAL jit = off; SELECT count(*), max(died) FROM wsqueue.dead_letters({SELECTION})"
        [(count, latest)] = self._database.query(sql, selection.values(), timeout=None)
        return count, replace(selection, died_by=latest) if count else replace(selection, ids=())
