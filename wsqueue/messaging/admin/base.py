"""What the operator's queries share: the rules by which a row's state is reported, each written once.

The rules are SQL conditions on a row of ``wsqueue.message``, in the queue ``%(queue)s``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from wsqueue.postgres.database import Database

#: The ids of the running rows. A claim does not change a message's row: it lists the id in the consumer's.
RUNNING_IDS = "SELECT unnest(wsqueue.running_ids(%(queue)s))"
#: How many messages a row stands for.
MESSAGES = "coalesce(packed, 1)"

# Every message meets exactly one of these two, and each is the condition of an index.
IN_SCAN = "queue = %(queue)s AND state = 'ready'"
SET_ASIDE = "queue = %(queue)s AND due IS NOT NULL"

# A message that is set aside, and not running, is counted as one of these three.
IS_READY = "(state = 'parked' OR state IN ('delayed', 'retry') AND due <= now())"
IS_DELAYED = "(state IN ('delayed', 'retry') AND due > now())"
IS_DEAD = "state = 'dead'"

#: Whether the whole queue is one line.
ORDERED = "EXISTS (SELECT FROM wsqueue.queue WHERE name = %(queue)s AND ordered)"
#: A failed message holds its line, except that a dead letter does not while a consumer that skips them is at work.
HOLDS_LINE = """state IN ('retry', 'dead') AND (
    state = 'retry' OR NOT EXISTS (SELECT FROM wsqueue.consumers(%(queue)s) WHERE skip_dead)
)"""


class AdminBase:
    def __init__(self, database: Database, loads: Callable[[str], Any]):
        self._database = database
        self._loads = loads


def cut_at(preview: int | None) -> int | None:
    """How many characters of a payload to fetch. Base64 can be decoded only in groups of four."""
    return preview and preview + -preview % 4
