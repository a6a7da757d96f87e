"""Reading the result of the SQL function ``read_claim``."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from wsqueue.messaging import batches, codec
from wsqueue.messaging.consumer.reports import OpenClaim
from wsqueue.messaging.row import ERROR, ID, METADATA, PAYLOAD, size_of
from wsqueue.postgres.connections import Row


class ClaimAnswer(NamedTuple):
    """See ``wsqueue.ack_and_claim``."""

    status: str | None
    taken: list[int] | None
    crashes: int | None
    next_due: float | None
    stored_turn: int


def read_claim(result: list[Row]) -> tuple[ClaimAnswer, OpenClaim | None]:
    """There is no claim if nothing was taken, or if any of it is missing because the consumer has been evicted."""
    answer = ClaimAnswer(**codec.loads(result[0][PAYLOAD]))
    found = {row[ID]: row for row in result[1:]}
    if not answer.taken or len(found) < len(answer.taken):
        return answer, None
    rows: list[Row] = []
    entries: dict[int, Sequence[int]] = {}
    for each in answer.taken:
        if each > 0:
            rows.append(found[each])
        else:
            packed, entries[each] = batches.from_block(_client_block(found[each]))
            rows += packed
    return answer, OpenClaim(rows, entries, sum(map(size_of, found.values())), time.monotonic())


def _client_block(entry: Row) -> Row:
    fields = codec.loads(entry[ERROR]) | {"payloads": entry[PAYLOAD], "metadata": entry[METADATA]}
    return tuple(fields.values())
