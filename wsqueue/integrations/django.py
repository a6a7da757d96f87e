"""Django: publishing inside ``atomic()``, and handlers whose ORM writes commit with the message."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, Error, connections, transaction
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.signals import connection_created
from psycopg2.extensions import make_dsn

from wsqueue.core import checks, selector
from wsqueue.core.service import Service
from wsqueue.errors import TransactionError
from wsqueue.integrations.declared_streams import ApplicationBroker
from wsqueue.integrations.framework import Deployment, FrameworkIntegration
from wsqueue.messaging.settings import BrokerOptions, BrokerSettings
from wsqueue.messaging.transactions import LazyBegin
from wsqueue.messaging.transactions.foreign_guard import ForeignGuard
from wsqueue.postgres.dsn import Dsn

if TYPE_CHECKING:
    from typing_extensions import Unpack
__all__ = ["WSQueue"]

_ATOMIC_STATE = ("in_atomic_block", "atomic_blocks", "savepoint_ids", "needs_rollback", "run_on_commit")
_PLACE_OPTIONS = ("service", "host", "hostaddr", "port", "dbname", "options", "assume_role")
_DRIVER_OPTIONS = {"autocommit", "context", "cursor_factory", "connection_factory", "prepare_threshold", "row_factory"}


class WSQueue(FrameworkIntegration):
    """The queues in the database ``using``. The options are :class:`~wsqueue.Broker`'s.

    The settings are read at each use, so under Django's test runner it follows to the test database.
    """

    def __init__(self, using: str = DEFAULT_DB_ALIAS, **options: Unpack[BrokerOptions]):
        super().__init__()
        self._using = checks.name("using", using)
        self._options: dict[str, Any] = {**options, "connection": lambda: connections[using]}
        if "dsn" in options or "connection" in options:
            raise TypeError("WSQueue takes no dsn= or connection=: the database is the one that using= names")
        BrokerSettings(**self._options)  # checks the options now
        self._deployments: dict[object, Deployment] = {}
        connection_created.connect(self._close_for_test_database)

    def services(self) -> list[Service]:
        """The declared services. They are made once, and not started."""
        return self._services()

    def _deployment(self) -> Deployment:
        connection = connections[self._using]
        place = _place(connection)
        return self._deployments.get(place) or self._deployments.setdefault(
            place,
            Deployment(
                ApplicationBroker(_dsn(connection), **self._options),
                self.stream_declarations,
                self._checked_connection,
                transaction=LazyBegin(self._atomic),
            ),
        )

    def _close_for_test_database(self, connection: Any, **_: object) -> None:
        """Django connects without a database to copy or drop a test database, which our idle connections prevent."""
        if connection.alias == NO_DB_ALIAS:
            for deployment in list(self._deployments.values()):
                deployment.broker.close()

    @contextmanager
    def _checked_connection(self) -> Iterator[Any]:
        """Connections are checked before and after a handler, as Django does around a request."""
        connection = connections[self._using]
        if connection.in_atomic_block:
            raise TransactionError("messages cannot be handled inside atomic(); in tests, use TransactionTestCase")
        _reuse_caches()
        _retire_connections()
        try:
            connection.close_if_health_check_failed()
            if connection.connection is not None and _has_hung_up(connection):
                connection.close()
            yield connection
        finally:
            _retire_connections()

    @contextmanager
    def _atomic(self, guard: ForeignGuard) -> Iterator[Any]:
        """A handler's transaction."""
        with self._checked_connection() as connection, _lazy_atomic(connection, guard):
            yield connection
            # atomic() would roll back silently, and the message would count as handled.
            if connection.needs_rollback:
                raise TransactionError(
                    "the handler returned, but its transaction is marked for rollback;"
                    " put a query whose error is caught in an atomic() of its own"
                )


@contextmanager
def _lazy_atomic(connection: Any, guard: ForeignGuard) -> Iterator[None]:
    """``atomic()``, but a closed connection stays closed until it is used.

    Django's own ``atomic()`` connects as it is entered. So until its first use, the connection is only marked as being
    in one, which makes inner blocks savepoints and defers ``on_commit``. On an open connection it sends nothing.
    """
    atomic = transaction.atomic(connection.alias)
    with ExitStack() as entered:

        def connect() -> None:
            pending = {name: getattr(connection, name) for name in _ATOMIC_STATE}
            del connection.connect
            try:
                connection.connect()  # which forgets that state
                entered.enter_context(atomic)
            except BaseException:
                type(connection).close(connection)  # the guard has replaced the object's own close()
                connection.connect, guard.failed_to_open = connect, True
                raise
            finally:
                vars(connection).update(pending)
            guard.attach(connection.connection)

        if connection.connection is not None:
            entered.enter_context(atomic)
            guard.attach(connection.connection)
            yield
            return
        outside = {"in_atomic_block": False, "atomic_blocks": [], "needs_rollback": False, "run_on_commit": []}
        inside = {**outside, "in_atomic_block": True, "atomic_blocks": [atomic], "run_on_commit": []}
        vars(connection).update(inside, closed_in_transaction=False, connect=connect)
        try:
            yield
        finally:
            if vars(connection).pop("connect", None) is not None:  # it never connected
                vars(connection).update(outside)


def _has_hung_up(connection: Any) -> bool:
    """A server that has closed an idle connection makes its socket readable, so this rarely costs a round trip."""
    raw = connection.connection
    return bool(raw.closed or (selector.ready({raw.fileno(): selector.READ}, 0) and not connection.is_usable()))


def _place(connection: Any) -> tuple[object, ...]:
    """The settings that say which database it is. Credentials are not among them, because they may rotate."""
    settings = connection.settings_dict
    options = (settings["OPTIONS"].get(name) for name in _PLACE_OPTIONS)
    return settings["NAME"], settings["HOST"], settings["PORT"], *options


def _dsn(connection: Any) -> Dsn:
    """It has Django work out the parameters for each new connection, as for its own."""
    if connection.vendor != "postgresql":
        raise ImproperlyConfigured(
            f"wsqueue needs PostgreSQL, and the database {connection.alias!r} is {connection.display_name}"
        )
    alias, place = connection.alias, _place(connection)
    settings = {**connection.settings_dict, "OPTIONS": {**connection.settings_dict["OPTIONS"]}}
    original = type(connections[alias])(settings, alias)

    def ask() -> str:
        # If the settings have moved on, as to a test database, this broker stays where it is.
        source = connections[alias] if _place(connections[alias]) == place else original
        options = {name: value for name, value in source.get_connection_params().items() if name not in _DRIVER_OPTIONS}
        return make_dsn(None, **options)

    # The first answer is asked for here, so that a wrong setting raises its own error and is not taken for an outage.
    return Dsn(ask, role=settings["OPTIONS"].get("assume_role") or None, example=ask())


def _reuse_caches() -> None:
    """Django keeps its cache clients in a ContextVar, so each delivery would make its own, and connect again."""
    thread = _local(threading.local)
    if getattr(thread, "cache_settings", None) is not caches.settings:  # tests override them
        thread.caches, thread.cache_settings = {alias: caches[alias] for alias in caches}, caches.settings
    for alias, cache in thread.caches.items():
        caches[alias] = cache


def _retire_connections() -> None:
    """Close this thread's connections that are broken or past ``CONN_MAX_AGE``, and the others when it ends."""
    thread = _local(threading.local)
    if not hasattr(thread, "opened"):
        thread.opened = _ThreadConnections()
    for connection in connections.all(initialized_only=True):
        thread.opened.connections.add(connection)
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


class _ThreadConnections:
    """Closes a thread's connections when it ends. Django leaves them open until the next garbage collection."""

    def __init__(self) -> None:
        self.connections: set[Any] = set()
        weakref.finalize(self, _close, self.connections).atexit = False


def _close(opened: set[Any]) -> None:
    for connection in opened:
        # In a forked child this runs for the parent's threads, whose connections Django refuses to close.
        with suppress(Error):
            connection.close()


@functools.cache
def _local(kind: type[threading.local]) -> threading.local:
    """One for each class, because gevent may replace that after this import, and only its own tells greenlets apart."""
    return kind()
