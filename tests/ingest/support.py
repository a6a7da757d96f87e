"""What the ingest's tests share."""

import json

from wsqueue import Ingest, WebSocketSource


def ingest_of(broker, url, source=None, **options):
    return Ingest(broker, WebSocketSource(url, backoff=0.01, **(source or {})), "default", name="feed", **options)


def stored(broker):
    return broker.peek("default", 10**6)


def after(connection):
    return int(connection.request.path.rpartition("=")[2])


def resuming(broker, url):
    return lambda: f"{url}/?after={broker.checkpoint('feed') or 0}"


def seq(text):
    return json.loads(text)["seq"]


def events_of(ingest, name):
    """A list that gains the data of each such event."""
    seen = []
    ingest.events.subscribe(lambda event: seen.append(event.data), f"ingest.{name}")
    return seen
