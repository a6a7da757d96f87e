"""Reading the messages of a claim, outside the queue's lock."""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat

from wsqueue.messaging import batches
from wsqueue.messaging.row import DEFERRALS, ID, select_list
from wsqueue.postgres.connections import Row

# The test of the turn fails after a failover that lost the claim, when the ids may belong to other messages.
# The subquery keeps the planner from weighing each id.
_CLAIMED = """
m.id = ANY ((SELECT %(ids)s::int8[])::int8[])
AND EXISTS (SELECT FROM wsqueue.consumers(%(queue)s) WHERE id = %(me)s AND turn = %(turn)s)
"""
_ROWS = f"""
SET LOCAL enable_seqscan = off; SELECT {select_list(DEFERRALS, error="NULL")} FROM wsqueue.message m WHERE {_CLAIMED}
"""
_BLOCKS = "SELECT * FROM wsqueue.read_entries(%(me)s, %(queue)s, %(turn)s, %(ids)s)"


class ClaimedEntry:
    """An entry that the consumer has claimed whole."""

    def __init__(self, entry_id: int, ids: frozenset[int], size: int):
        self.id = entry_id
        self.ids = ids  # of its messages
        self.size = size
        self.unreported = len(ids)
        self.untouched_at = 0.0  # the latest time at which none of its messages had an outcome


def fetch(
    query: Callable[[str, list[int]], list[Row]], taken: list[int]
) -> tuple[list[Row], list[Row], list[ClaimedEntry]]:
    """All messages of the claim in its order, those of them that are single rows, and the entries of the others.

    If any is missing, the claim is lost and nothing is returned.
    """
    single_ids, entry_ids = [each for each in taken if each > 0], [each for each in taken if each < 0]
    singles = {row[ID]: row for row in query(_ROWS, single_ids)} if single_ids else {}
    blocks = {block[0]: _unpack(*block) for block in query(_BLOCKS, entry_ids)} if entry_ids else {}
    if len(singles) + len(blocks) < len(taken):
        return [], [], []
    rows: list[Row] = []
    for each in taken:
        if each > 0:
            rows.append(singles[each])
        else:
            rows += blocks[each][0]
    return rows, list(singles.values()), [entry for _, entry in blocks.values()]


def _unpack(
    entry_id: int, size: int, positions: list[int] | None, count: int, ids: list[int] | None, common: str, *columns: str
) -> tuple[list[Row], ClaimedEntry]:
    ids = ids or list(range(-entry_id, count - entry_id))
    rows = list(zip(*batches.from_block(count, common, columns), ids, repeat(0), repeat(0), strict=False))
    if positions is not None:
        rows = [rows[position - 1] for position in positions]
        ids = [row[ID] for row in rows]
    return rows, ClaimedEntry(entry_id, frozenset(ids), size)
