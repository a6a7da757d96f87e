"""For how long a consumer claims only whole batches. Pure: it is handed the time. See ``whole_batches.sql``."""

from __future__ import annotations

import math

from wsqueue.messaging.consumer.prefetch import Demand


class BatchTimer:
    """Runs from the first claim that leaves the start of a batch in the queue."""

    def __init__(self, batch_size: int, timeout: float):
        self._batch_size = batch_size
        self._timeout = timeout
        #: When the next claim takes whatever there is.
        self.expires_at = math.inf
        #: The least time between claims that find the batch unfilled. Each reads all of it, with the queue locked.
        self.pause = 0.01 + 2e-5 * batch_size

    def restrict(self, demand: Demand, now: float) -> Demand:
        if now >= self.expires_at:
            return demand
        return demand._replace(want=demand.want - demand.want % self._batch_size, multiple_of=self._batch_size)

    def answered(self, now: float, demand: Demand, messages: int, status: str | None) -> None:
        if not demand.want or status == "again" or (status == "busy" and not messages):
            return
        if status != "filling":
            self.expires_at = math.inf
        elif messages or self.expires_at == math.inf:  # a batch was taken, so the wait for the next starts now
            self.expires_at = now + self._timeout
