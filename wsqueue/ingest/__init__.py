"""Storing a WebSocket feed in a queue."""

from wsqueue.ingest.service import Ingest

__all__ = ["Ingest"]
