"""How a queue is to be consumed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from wsqueue.backoff import Backoff, BackoffArgument, RetryDelay, retry_delay
from wsqueue.core import checks
from wsqueue.core.checks import Duration
from wsqueue.messaging.message import Delivery
from wsqueue.messaging.transactions import Begin

MessageHandler = Callable[[Delivery], object]
BatchHandler = Callable[[list[Delivery]], object]
#: Either kind, once ``batch_size`` has been checked against it.
Handler = Callable[[Any], object]
H = TypeVar("H", bound=Handler)

DEFAULT_BACKOFF = Backoff(maximum=3600)
MAX_ATTEMPTS = 25
MAX_CRASHES = 3
LEASE = 15.0


def check_handler(handler: H) -> H:
    checks.function("handler", handler)
    if inspect.isgeneratorfunction(handler) or inspect.isgeneratorfunction(type(handler).__call__):
        raise TypeError("handler must be a plain function: calling a generator would not run it")
    return handler


class HandlerOptions(TypedDict, total=False):
    """The options of :class:`~wsqueue.Consumer` but ``batch_size`` and ``transaction``, as a type for overloads."""

    concurrency: int
    ordered: bool
    batch_timeout: Duration
    backoff: BackoffArgument
    max_attempts: int | None
    max_crashes: int
    skip_dead: bool
    handler_timeout: Duration | None
    poll_interval: Duration
    lease: Duration
    keep: Duration | None
    tenant_concurrency: int | None


class ConsumerOptions(HandlerOptions, total=False):
    transaction: Begin | None


@dataclass(frozen=True)
class ConsumerSettings:
    """The arguments of :class:`~wsqueue.Consumer`, checked. The defaults are those of ``broker.process``."""

    queue: str
    handler: Handler
    concurrency: int = 1
    ordered: bool | None = None  # None follows the queue's consumers
    batch_size: int | None = None
    batch_timeout: float = 0
    backoff: BackoffArgument = DEFAULT_BACKOFF
    max_attempts: int | None = MAX_ATTEMPTS
    max_crashes: int = MAX_CRASHES
    skip_dead: bool = False
    handler_timeout: float | None = None
    transaction: Begin | None = None
    poll_interval: float = 1
    lease: float = LEASE
    keep: float | None = None
    tenant_concurrency: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "queue", checks.name("queue", self.queue))
        check_handler(self.handler)
        checks.integer("concurrency", self.concurrency, most=10_000)
        checks.optional_integer("batch_size", self.batch_size, most=100_000)
        checks.store_seconds(self, "batch_timeout", zero=True)
        if self.batch_timeout and self.batch_size is None:
            raise ValueError("batch_timeout needs batch_size")
        checks.function("backoff", self.retry_delay)
        checks.optional_integer("max_attempts", self.max_attempts)
        checks.integer("max_crashes", self.max_crashes, most=1_000_000)
        checks.store_seconds(self, "handler_timeout", optional=True)
        checks.optional_function("transaction", self.transaction)
        checks.store_seconds(self, "poll_interval")
        checks.store_seconds(self, "lease")
        checks.store_seconds(self, "keep", zero=True, optional=True)
        checks.optional_integer("tenant_concurrency", self.tenant_concurrency, most=1_000_000)

    @functools.cached_property
    def retry_delay(self) -> RetryDelay:
        return retry_delay(self.backoff, DEFAULT_BACKOFF)
