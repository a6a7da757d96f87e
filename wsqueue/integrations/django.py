"""Django: publishing inside ``atomic()``, and handlers whose ORM writes commit with the message."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, Error, connections, transaction
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.signals import connection_created
from psycopg2.extensions import make_dsn

from wsqueue.core import checks
from wsqueue.core.service import Service
from wsqueue.errors import TransactionError
from wsqueue.integrations.host import Host, Site
from wsqueue.messaging import Broker

__all__ = ["WSQueue"]

_DRIVER_OPTIONS = {"autocommit", "context", "cursor_factory", "connection_factory", "prepare_threshold", "row_factory"}


class WSQueue(Host):
    """The queues in the database ``using``. The options are :class:`~wsqueue.Broker`'s.

    The settings are read at each use, so under Django's test runner it follows to the test database.
    """

    def __init__(self, using: str = DEFAULT_DB_ALIAS, **options: Any):
        super().__init__()
        self._using = checks.name("using", using)
        self._options = {**options, "connection": lambda: connections[using]}
        if "dsn" in options or "connection" in options:
            raise TypeError("WSQueue takes no dsn= or connection=: the database is the one that using= names")
        Broker("", **self._options)  # checks the options now, and connects to nothing
        self._sites: dict[str, Site] = {}
        connection_created.connect(self._make_way)

    def services(self) -> list[Service]:
        """The declared services. They are made once, and not started."""
        return self._services()

    def _site(self) -> Site:
        dsn = _dsn(connections[self._using])
        return self._sites.get(dsn) or self._sites.setdefault(dsn, Site(Broker(dsn, **self._options), self._atomic))

    def _make_way(self, connection: Any, **_: object) -> None:
        """Django opens this connection to copy or drop a test database, which our idle ones would prevent."""
        if connection.alias == NO_DB_ALIAS:
            for site in list(self._sites.values()):
                site.broker.close()

    @contextmanager
    def _atomic(self) -> Iterator[Any]:
        """A delivery is to Django's connections what a request is."""
        connection = connections[self._using]
        if connection.in_atomic_block:
            raise TransactionError("messages cannot be handled inside atomic(); in tests, use TransactionTestCase")
        _retire_connections()
        try:
            with transaction.atomic(self._using):
                yield connection
                # atomic() would roll back without a word, and the message would count as handled.
                if connection.needs_rollback:
                    raise TransactionError(
                        "the handler returned, but its transaction is marked for rollback;"
                        " put a query whose error is caught in an atomic() of its own"
                    )
        finally:
            _retire_connections()


def _dsn(connection: Any) -> str:
    if connection.vendor != "postgresql":
        raise ImproperlyConfigured(
            f"wsqueue needs PostgreSQL, and the database {connection.alias!r} is {connection.display_name}"
        )
    options = {name: value for name, value in connection.get_connection_params().items() if name not in _DRIVER_OPTIONS}
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        options["options"] = f"{options.get('options', '')} -c role={escaped}"
    return make_dsn(None, **options)


def _retire_connections() -> None:
    """Close this thread's connections that are broken or past ``CONN_MAX_AGE``, and the others when it ends."""
    if not hasattr(_thread, "kept"):
        _thread.kept = _Kept()
    for connection in connections.all(initialized_only=True):
        _thread.kept.connections.add(connection)
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


class _Kept:
    """Dies with its thread. Django leaves a dead thread's connections open until the garbage collector comes by."""

    def __init__(self) -> None:
        self.connections: set[Any] = set()
        weakref.finalize(self, _close, self.connections).atexit = False


def _close(kept: set[Any]) -> None:
    for connection in kept:
        # A forked child comes here for its parent's threads. Django refuses to close another thread's connection.
        with suppress(Error):
            connection.close()


_thread = threading.local()
