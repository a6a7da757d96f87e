"""A source's arguments, once they are checked."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from wsqueue.backoff import RetryDelay
from wsqueue.websocket.address import Address
from wsqueue.websocket.overlap import HoldLimits
from wsqueue.websocket.subscriptions import Subscriptions


@dataclass(repr=False)
class SourceSettings:
    name: str
    url: Address | Callable[[], object]
    headers: list[tuple[str, str]] | Callable[[], object]
    on_connect: Callable[[Any], object] | None
    on_frame: Callable[[Any, Any], Iterable[Any] | None] | None
    heartbeat: Callable[[], object] | None
    heartbeat_interval: float
    ping_interval: float | None
    ping_timeout: float | None
    idle_timeout: float | None
    connect_timeout: float
    backoff: RetryDelay
    max_retries: int | None
    max_message_size: int
    ssl_context: ssl.SSLContext | None
    subprotocols: tuple[str, ...]
    proxy: Address | bool  # True for the environment's
    compression: bool
    send_interval: float
    item_id: Callable[[Any], object] | None
    rotate_after: float | None
    overlap: float
    hold_limits: HoldLimits
    subscriptions: Subscriptions

    def tls(self) -> ssl.SSLContext:
        """The default is made at the first wss:// connection, because loading the system's certificates is slow."""
        if self.ssl_context is None:
            self.ssl_context = ssl.create_default_context()
        return self.ssl_context
