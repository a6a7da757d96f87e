"""WebSocket feeds, a durable PostgreSQL queue and rate limits for synchronous Python."""

from wsqueue.backoff import Backoff
from wsqueue.errors import (
    CallTimeout,
    ConnectError,
    DatabaseError,
    DatabaseUnavailable,
    Fatal,
    HandshakeError,
    OrderConflict,
    QueueFull,
    RateLimitTimeout,
    Reject,
    RetriesExhausted,
    Retry,
    SerializationError,
    SourceClosed,
    Throttled,
    TransactionError,
    Unrouted,
    WSQueueError,
)
from wsqueue.events import Event
from wsqueue.service import run

__all__ = [
    "Backoff",
    "CallTimeout",
    "ConnectError",
    "DatabaseError",
    "DatabaseUnavailable",
    "Event",
    "Fatal",
    "HandshakeError",
    "OrderConflict",
    "QueueFull",
    "RateLimitTimeout",
    "Reject",
    "RetriesExhausted",
    "Retry",
    "SerializationError",
    "SourceClosed",
    "Throttled",
    "TransactionError",
    "Unrouted",
    "WSQueueError",
    "run",
]
