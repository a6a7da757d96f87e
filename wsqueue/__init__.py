"""WebSocket feeds, a durable PostgreSQL queue and rate limits for synchronous Python."""

from typing import TYPE_CHECKING

from wsqueue.backoff import Backoff
from wsqueue.core import lazy as _lazy
from wsqueue.core.service import run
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
    StreamError,
    Throttled,
    TransactionError,
    UnfinishedWork,
    Unrouted,
    WSQueueError,
)
from wsqueue.events import Event
from wsqueue.integrations.notebook import frontend as _notebook

__all__ = [
    "Backoff",
    "BlockedLine",
    "Broker",
    "CallQueue",
    "CallTimeout",
    "ConnectError",
    "Connection",
    "Consumer",
    "DatabaseError",
    "DatabaseUnavailable",
    "Delivery",
    "Event",
    "Fatal",
    "Grant",
    "HandshakeError",
    "Ingest",
    "Limit",
    "Message",
    "Middleware",
    "OrderConflict",
    "OutgoingMessage",
    "Processor",
    "QueueFull",
    "RateLimitTimeout",
    "RateLimiter",
    "RatePool",
    "Reject",
    "RetriesExhausted",
    "Retry",
    "Router",
    "Schedule",
    "Scheduler",
    "SerializationError",
    "SourceClosed",
    "StoredMessage",
    "Stream",
    "StreamError",
    "Throttled",
    "TransactionError",
    "UnfinishedWork",
    "Unrouted",
    "WSQueueError",
    "WebSocketSource",
    "run",
]

# Each part loads on first use, so that a program pays only for those that it needs.
if TYPE_CHECKING:
    from wsqueue.ingest import Ingest
    from wsqueue.limiter import CallQueue, Grant, Limit, RateLimiter, RatePool
    from wsqueue.messaging import (
        BlockedLine,
        Broker,
        Consumer,
        Delivery,
        Message,
        Middleware,
        OutgoingMessage,
        Router,
        Schedule,
        Scheduler,
        StoredMessage,
        Stream,
    )
    from wsqueue.websocket import Connection, Processor, WebSocketSource
else:
    __getattr__, __dir__ = _lazy.attributes(
        globals(),
        {
            **dict.fromkeys(set(__all__) - set(globals()), "wsqueue.messaging"),
            **dict.fromkeys(["CallQueue", "Grant", "Limit", "RateLimiter", "RatePool"], "wsqueue.limiter"),
            **dict.fromkeys(["Connection", "Processor", "WebSocketSource"], "wsqueue.websocket"),
            "Ingest": "wsqueue.ingest",
            **{part: f"wsqueue.{part}" for part in ("ingest", "limiter", "messaging", "websocket")},
        },
    )

_notebook.install()
