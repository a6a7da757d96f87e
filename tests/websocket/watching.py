"""Watching a source from a test."""

import queue
import time

from tests.support.feeds import PATIENCE
from wsqueue import WebSocketSource


class Watched(WebSocketSource):
    """A source that keeps its events, and reconnects at once. It sends no pings, which would hide a lost wake-up."""

    def __init__(self, url, **options):
        super().__init__(url, **{"backoff": 0.01, "ping_interval": None, **options})
        self.seen = []
        self._news = queue.SimpleQueue()
        self.events.subscribe(self.seen.append)
        self.events.subscribe(self._news.put)

    def event(self, kind):
        """The data of the next event of this kind."""
        while (event := self._news.get(timeout=PATIENCE)).name != f"{self.name}.connection.{kind}":
            pass
        return event.data

    def kinds(self):
        return [event.name.rpartition(".")[2] for event in self.seen]


def until(condition):
    """Wait for something that has no event."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
