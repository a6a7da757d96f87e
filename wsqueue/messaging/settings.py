"""A broker's options, checked without making a broker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from wsqueue.core import checks
from wsqueue.core.checks import Duration
from wsqueue.messaging.middleware import Middleware, MiddlewareChain
from wsqueue.postgres.database import check_schema
from wsqueue.postgres.dsn import Dsn


class BrokerOptions(TypedDict, total=False):
    """The options of :class:`~wsqueue.Broker`, as a type for the functions that pass them on."""

    schema: str
    pool_size: int
    migrate: bool
    notify: bool
    listen_dsn: Any
    connection: Callable[[], Any] | None
    require_transaction: bool
    dumps: Callable[[Any], str | bytes] | None
    loads: Callable[[str], Any] | None
    dedupe_window: Duration
    middleware: Sequence[Middleware]


@dataclass(frozen=True, repr=False)
class BrokerSettings:
    """The keyword arguments of :class:`~wsqueue.Broker`."""

    schema: str = "wsqueue"
    pool_size: int = 10
    migrate: bool = True
    notify: bool = True
    listen_dsn: Any = None
    connection: Callable[[], Any] | None = None
    require_transaction: bool = False
    dumps: Callable[[Any], str | bytes] | None = None
    loads: Callable[[str], Any] | None = None
    dedupe_window: float = 3600
    middleware: Sequence[Middleware] = ()

    def __post_init__(self) -> None:
        check_schema(self.schema)
        checks.integer("pool_size", self.pool_size)
        if self.listen_dsn is not None:
            Dsn(self.listen_dsn, "listen_dsn")
        for name in ("connection", "dumps", "loads"):
            checks.optional_function(name, getattr(self, name))
        checks.store_seconds(self, "dedupe_window")
        MiddlewareChain(self.middleware)
