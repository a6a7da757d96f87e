"""Reading the messages of a claim, outside the queue's lock."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from wsqueue.messaging import batches
from wsqueue.messaging.consumer.reports import OpenClaim
from wsqueue.messaging.row import ID, PUBLISHED_AT, select_list, size_of
from wsqueue.postgres.connections import Row

# The subquery keeps the planner from weighing each id.
_CLAIMED = """
m.id = ANY ((SELECT %(ids)s::int8[])::int8[]) AND m.queue = %(queue)s
AND wsqueue.is_at_turn(%(me)s, %(queue)s, %(turn)s)
"""
_ROWS = f"""
SET LOCAL enable_seqscan = off; SELECT {select_list(PUBLISHED_AT, error="NULL")} FROM wsqueue.message m WHERE {_CLAIMED}
"""
_BLOCKS = "SELECT * FROM wsqueue.read_entries(%(me)s, %(queue)s, %(turn)s, %(ids)s)"


def fetch(query: Callable[[str, list[int]], list[Row]], taken: list[int]) -> OpenClaim | None:
    """The claim's messages in its order, or None if any is missing, which means that the claim is lost."""
    single_ids, entry_ids = [each for each in taken if each > 0], [each for each in taken if each < 0]
    singles = {row[ID]: row for row in query(_ROWS, single_ids)} if single_ids else {}
    blocks = {-block[0]: block for block in query(_BLOCKS, entry_ids)} if entry_ids else {}
    if len(singles) + len(blocks) < len(taken):
        return None
    rows: list[Row] = []
    entries: dict[int, Sequence[int]] = {}
    size = sum(map(size_of, singles.values()))
    for each in taken:
        if each > 0:
            rows.append(singles[each])
            continue
        packed, entries[each] = batches.from_block(blocks[each])
        rows += packed
        size += blocks[each][1]
    return OpenClaim(rows, entries, size, time.monotonic())
