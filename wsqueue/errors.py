"""Every exception that wsqueue raises or answers to.

An error's text names the cause and the object. It never holds a password, a header value or a payload.
"""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from wsqueue.core import checks
from wsqueue.core.checks import Duration


class WSQueueError(Exception):
    """The base of all of wsqueue's errors."""


class Fatal(WSQueueError):
    """Raised in a callback of a source, a processor or an ingest to end that service."""


class SourceClosed(WSQueueError):
    """The source has ended, and everything it buffered has been read."""


class ConnectError(WSQueueError):
    """A WebSocket connection could not be opened."""


class HandshakeError(ConnectError):
    """The server refused the upgrade. ``status`` and ``headers`` are those of its response."""

    def __init__(self, text: str, status: int | None = None, headers: Mapping[str, str] | None = None):
        super().__init__(text)
        self.status = status
        self.headers: Mapping[str, str] = headers or {}


class RetriesExhausted(WSQueueError):
    """The source has used up its ``max_retries``."""


class UnfinishedWork(WSQueueError):
    """``wsqueue.run`` has stopped an ingest or a processor that still holds items, which the process's exit loses."""


class DatabaseError(WSQueueError):
    """PostgreSQL refused something, or is not set up as wsqueue needs it."""


class DatabaseUnavailable(DatabaseError):
    """PostgreSQL cannot be reached or cannot write just now. A statement under way may have committed."""


class TransactionError(WSQueueError):
    """A transaction is missing, has failed or ended, or was told to commit when that is not its user's job."""


class SerializationError(WSQueueError, ValueError):
    """A value cannot be stored so that it comes back equal. Like any bad argument, it is also a ``ValueError``."""


class StreamError(WSQueueError, ValueError):
    """A stream does not exist, or cannot be rewound or deleted as asked. Nothing has been changed."""


class OrderConflict(WSQueueError):
    """A living consumer of the queue has the other ``ordered`` setting."""


class Unrouted(WSQueueError):
    """No pattern of the router matches the message's type."""


class Retry(WSQueueError):
    """Raised in a handler to get the message again in ``after`` seconds, without counting an attempt.

    Without ``after``, the consumer's backoff gives the time. An ingest's callback that raises it is called again.
    """

    def __init__(self, after: Duration | None = None):
        super().__init__(after)
        self.after = checks.optional_seconds("after", after, zero=True)


class Reject(WSQueueError):
    """Raised in a handler to make the message a dead letter at once."""


class Throttled(WSQueueError):
    """The limiter did not run the call. ``retry_after`` estimates the seconds until it could."""

    def __init__(self, text: str, retry_after: Duration | None = None):
        super().__init__(text)
        self.retry_after = retry_after.total_seconds() if isinstance(retry_after, timedelta) else retry_after


class RateLimitTimeout(Throttled):
    """No slot came free within the timeout."""


class QueueFull(Throttled):
    """``max_waiting`` calls were waiting already."""


class CallTimeout(WSQueueError):
    """The call started but outlasted ``total_timeout``. It runs on, and ``future`` gets its result."""

    def __init__(self, text: str, future: Future[Any] | None = None):
        super().__init__(text)
        self.future = future
