"""What an ingest tells operators with each beat. sql/status.sql is the database's side."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from wsqueue.postgres import heartbeat
from wsqueue.websocket.source import WebSocketSource

Stats = Callable[[], dict[str, Any]]


class StatusReports:
    """The reports of one candidacy. Their counts begin when it leads. ``stats`` is :meth:`Ingest.stats`."""

    def __init__(self, source: WebSocketSource, stats: Stats):
        self._source = source
        self._stats = stats
        self._before = self._counts()

    def next(self, leads: bool) -> dict[str, Any]:
        counts, lag = self._counts(), self._stats()["lag"]
        if not leads:
            self._before = counts
        return {
            "process": heartbeat.holder_name(),
            "connected": self._source.connected,
            "lag": lag if lag is not None and math.isfinite(lag) else None,
            **{name: count - self._before[name] for name, count in counts.items()},
        }

    def _counts(self) -> Counter[str]:
        return Counter(reconnects=self._source.stats()["disconnects"], gaps=self._stats()["gaps"])
