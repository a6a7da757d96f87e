"""Ingest: the service that stores a feed in a queue or a stream."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal

from wsqueue.core import checks
from wsqueue.core.service import Service
from wsqueue.ingest.converter import Converter, Transform
from wsqueue.ingest.report import IngestReporter
from wsqueue.ingest.settings import IngestSettings
from wsqueue.ingest.writer import Writer
from wsqueue.messaging.broker import Broker
from wsqueue.messaging.message import Key
from wsqueue.messaging.stream import Stream
from wsqueue.websocket.source import WebSocketSource


class Ingest(Service):
    """Writes the items of ``source`` to a queue or a :class:`Stream`, in order. It starts and stops the source.

    :param name: names the feed's checkpoint. Of all ingests with one name one writes, and the others stand by.
    :param transform: turns an item into a :class:`Message`, a list of them, or None.
    :param key: gives an item's key, for the messages that have none of their own.
    :param position: gives an item's cursor in the feed, or None. Each batch saves the checkpoint.
    :param on_stored: is called with each item after its batch has committed.
    :param standby: ``"connected"`` has a standby read the feed too, so that a takeover leaves no gap. The source needs
        ``item_id``.
    :param event_time: gives the moment or Unix time of an item's event, or None, for the ``lag`` in :meth:`stats`.
    """

    latest_run: Writer | None

    def __init__(
        self,
        broker: Broker,
        source: WebSocketSource,
        queue: str | Stream,
        *,
        name: str,
        transform: Transform | None = None,
        key: Callable[[Any], Key | None] | None = None,
        position: Callable[[Any], Any] | None = None,
        on_stored: Callable[[Any], object] | None = None,
        standby: Literal["idle", "connected"] = "idle",
        event_time: Callable[[Any], datetime | float | None] | None = None,
    ):
        super().__init__()
        self.broker = checks.instance("broker", broker, Broker)
        self.source = checks.instance("source", source, WebSocketSource)
        self.stream = queue.resolve() if isinstance(queue, Stream) else None
        self.queue = queue.name if isinstance(queue, Stream) else checks.name("queue", queue)
        if self.stream is not None and self.stream.database is not broker.database:
            raise ValueError("the stream comes from another broker; make it with this one's stream()")
        self.name = checks.name("name", name)
        if position is not None and source.overflow != "block":
            raise ValueError("with position, the source needs overflow='block', or the checkpoint would pass its drops")
        if checks.choice("standby", standby, ("idle", "connected")) == "connected" and source.item_id is None:
            raise ValueError("standby='connected' needs a source with item_id, to recognise what the leader has stored")
        if standby == "connected" and source.overflow != "block":
            raise ValueError(
                "with standby='connected', the source needs overflow='block', or it would drop the backlog"
            )
        event_time = checks.optional_function("event_time", event_time)
        converter = Converter(broker.codec.dumps, transform, key)
        position = checks.optional_function("position", position)
        on_stored = checks.optional_function("on_stored", on_stored)
        self._settings = IngestSettings(
            broker, source, self.queue, self.name, converter, position, on_stored, self.stream, standby, event_time
        )
        self._counts = Counter(stored=0, duplicates=0, dead=0, batches=0, gaps=0)

    def _new_run(self) -> Writer:
        if self.stream is not None:
            self.stream.declare()
        return Writer(self._settings, IngestReporter(self._settings, self._counts, self.events), self.stats)

    def stats(self) -> dict[str, Any]:
        """What this ingest has done, and what it is doing."""
        run = self.latest_run
        leader = run.leader if run else None
        return {
            **self._counts,
            "pending": leader.pending if leader else 0,
            "held": standby.backlog.count if run and (standby := run.standby) else 0,
            "lag": leader.lag if leader else None,
            "leader": leader is not None,
            "connected": bool(run and not run.report.outage.active and not run.ended.is_set()),
            "last_item_age": time.time() - run.report.last_item_at if run and run.report.last_item_at else None,
        }

    def __repr__(self) -> str:
        return f"<Ingest {self.name!r} into {self.queue!r}, {'running' if self.running else 'stopped'}>"
