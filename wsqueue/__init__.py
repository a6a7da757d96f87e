"""WebSocket feeds, a durable PostgreSQL queue and rate limits for synchronous Python."""

from wsqueue.backoff import Backoff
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
from wsqueue.ingest import Ingest
from wsqueue.integrations.notebook import frontend as _notebook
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

_notebook.install()
