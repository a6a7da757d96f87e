"""What a consumer with ``keep`` tells the database about handled messages. sql/history.sql is the other side."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

from wsqueue.messaging import codec, models
from wsqueue.messaging.row import ID
from wsqueue.postgres.connections import Row

log = logging.getLogger(__name__)

#: The most that is kept of what one call returns, counted once for each of its messages.
MAX_RESULT_BYTES = 2**20


def kept_argument(keep: float | None, results: Mapping[int, str]) -> str | None:
    if not keep:
        return None
    return codec.dumps_plain({"seconds": keep, "results": results} if results else {"seconds": keep})


class ResultEncoder:
    """A result that cannot be kept never fails its handler. The log says so once."""

    def __init__(self, queue: str):
        self._queue = queue
        self._warned = False

    def encode(self, result: object, call: Sequence[Row], results: dict[int, str]) -> None:
        try:
            text = codec.dumps(result) if models.is_model(result) else codec.dumps(result, "the result")
            if len(text) * len(call) > MAX_RESULT_BYTES:
                raise ValueError(f"the result is larger than {MAX_RESULT_BYTES >> 20} MiB")
        except Exception as error:
            if not self._warned:
                log.warning("a handled message of the queue %r is kept without its result: %s", self._queue, error)
            self._warned = True
            return
        for row in call:
            results[row[ID]] = text
