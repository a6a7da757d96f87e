"""An ingest's arguments, once they are checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wsqueue.ingest.converter import Converter
from wsqueue.messaging.broker import Broker
from wsqueue.messaging.stream import Stream
from wsqueue.websocket.source import WebSocketSource


@dataclass(frozen=True)
class IngestSettings:
    broker: Broker
    source: WebSocketSource
    queue: str
    name: str
    converter: Converter
    position: Callable[[Any], Any] | None
    on_stored: Callable[[Any], object] | None
    stream: Stream | None = None  # then ``queue`` is its name, and that queue gets the dead letters
    standby: str = "idle"
    event_time: Callable[[Any], object] | None = None

    @property
    def resumes(self) -> bool:
        """Whether the feed sends again whatever comes after the checkpoint."""
        return self.position is not None

    @property
    def replays(self) -> bool:
        """Whether the feed may send stored items again, after a stop of any length."""
        return self.position is not None or self.on_stored is not None

    @property
    def logs_ids(self) -> bool:
        """Whether each batch logs its item ids, so that a connected standby can take over."""
        return self.source.item_id is not None and not self.resumes

    @property
    def connected_standby(self) -> bool:
        """Whether a standby reads the feed. A feed that resumes has no gap, and must be read from the checkpoint."""
        return self.standby == "connected" and not self.resumes

    @property
    def reports_gaps(self) -> bool:
        return self.connected_standby or not self.replays
