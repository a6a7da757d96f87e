"""The Flask extension: publishing in Flask-SQLAlchemy's transaction, and handlers that run in an app context."""

from __future__ import annotations

import inspect
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flask import Flask, current_app, g, has_app_context, request_started

from wsqueue.core import checks, fork
from wsqueue.core.deadline import Deadline
from wsqueue.core.service import Service
from wsqueue.errors import WSQueueError
from wsqueue.integrations.declared_streams import ApplicationBroker
from wsqueue.integrations.framework import Deployment, FrameworkIntegration
from wsqueue.messaging import Broker
from wsqueue.messaging.transactions import LazyBegin

__all__ = ["WSQueue"]

log = logging.getLogger(__name__)

_BROKER_SETTINGS = inspect.signature(Broker).parameters.keys() - {"connection"}
_SETTINGS = {f"WSQUEUE_{name.upper()}" for name in (*_BROKER_SETTINGS, "local", "join_session", "start_on_request")}
# A start that finds no database holds up its request, so it is not tried again on every one.
_START_AGAIN_AFTER = 2.0


class WSQueue(FrameworkIntegration):
    """The extension. One instance serves any number of apps, each with a broker of its own."""

    def __init__(self, app: Flask | None = None):
        super().__init__()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Read the ``WSQUEUE_*`` settings of ``app.config``. Nothing connects, and nothing starts."""
        if "wsqueue" in checks.instance("app", app, Flask).extensions:
            raise RuntimeError("this app has a WSQueue already; import that one instead of making another")
        app.extensions["wsqueue"] = _AppState(self, app)
        self._declared.clear()

    def services(self, app: Flask | None = None) -> list[Service]:
        """The declared services of this app or the current one. They are made once, and not started."""
        with (current_app if app is None else app).app_context():
            return self._services()

    def _deployment(self) -> Deployment:
        state: _AppState | None = current_app.extensions.get("wsqueue")
        if state is None or state.extension is not self:
            raise RuntimeError("the current app is not registered with this WSQueue; call init_app(app)")
        return state.deployment()


class _AppState:
    """The extension's state for one app."""

    def __init__(self, extension: WSQueue, app: Flask):
        self.extension = extension
        self._app = app
        for key in app.config:
            if key.startswith("WSQUEUE_") and key not in _SETTINGS:
                raise ValueError(f"{key} is not a setting; they are {', '.join(sorted(_SETTINGS))}")
        self._options = {name: v for name, v in app.config.get_namespace("WSQUEUE_").items() if v is not None}
        self._folder = self._options.pop("local", None)
        self._join = self._flag("join_session")
        if self._folder is not None and "dsn" in self._options:
            raise ValueError("set WSQUEUE_DSN or WSQUEUE_LOCAL, not both")
        self._deployment: Deployment | None = None
        self._reset()
        fork.register(self._after_fork)
        if self._flag("start_on_request"):
            # Only a request shows that a process serves: the reloader's watcher and a preloading master get none.
            request_started.connect(self._start, app)

    def _flag(self, name: str) -> bool | None:
        value = self._options.pop(name, None)
        return None if value is None else checks.instance(f"WSQUEUE_{name.upper()}", value, bool)

    def _reset(self) -> None:
        self._making = threading.Lock()  # guards _deployment
        self._starting = threading.Lock()  # guards the next two
        self._unstarted: list[Service] | None = None
        self._next_start = Deadline(0)

    def _after_fork(self) -> None:
        self._reset()
        if self._db is not None:
            # Otherwise a preloaded app's workers would all run their transactions over the master's pooled connection.
            with self._app.app_context():
                for engine in self._db.engines.values():
                    engine.dispose(close=False)

    @property
    def _db(self) -> Any:
        return self._app.extensions.get("sqlalchemy")

    def deployment(self) -> Deployment:
        """Made on first use, so that the order in which the extensions are initialised does not matter."""
        fork.notice()
        with self._making:
            if self._deployment is None:
                self._deployment = self._make_deployment()
            return self._deployment

    def _make_deployment(self) -> Deployment:
        engine = None if self._db is None else self._db.engines.get(None)
        url = engine.url if engine is not None and engine.dialect.name == "postgresql" else None
        streams, options = self.extension.stream_declarations, {"dsn": url, **self._options}
        if self._joins(url):
            broker = ApplicationBroker(**options, connection=self._session)
            # Teardown functions run in reverse, so this precedes Flask-SQLAlchemy's. It is appended directly,
            # because app.teardown_appcontext() raises once the app has served a request.
            self._app.teardown_appcontext_funcs.append(self._warn_of_lost_publishes)
            return Deployment(broker, streams, self._app.app_context, transaction=LazyBegin(self._transaction))
        if self._folder is not None:
            broker = ApplicationBroker.local(self._folder, **self._options)
        else:
            broker = ApplicationBroker(**options)
        return Deployment(broker, streams, self._app.app_context, committing=self._committing_context)

    def _joins(self, url: object) -> bool:
        """Whether the queue is in the session's database. Either wrong guess would lose messages, so none is made."""
        if url is None or self._folder is not None:
            if self._join:
                raise ValueError("WSQUEUE_JOIN_SESSION needs Flask-SQLAlchemy on PostgreSQL, and no WSQUEUE_LOCAL")
            return False
        if self._join is not None:
            return self._join
        if self._options.get("dsn", url) in (url, self._app.config.get("SQLALCHEMY_DATABASE_URI")):
            return True
        raise ValueError(
            "WSQUEUE_DSN differs from SQLALCHEMY_DATABASE_URI: set WSQUEUE_JOIN_SESSION to True if both lead to"
            " one database, and to False if they do not"
        )

    # Publishing

    def _session(self) -> Any:
        """The session that a publish joins, which is none outside this app's contexts."""
        if not has_app_context() or current_app.extensions.get("wsqueue") is not self:
            return None
        session = self._db.session()
        g.wsqueue_published_in = session.get_transaction() or session.begin()
        return session

    def _warn_of_lost_publishes(self, error: BaseException | None) -> None:
        transaction = g.pop("wsqueue_published_in", None)
        if error is None and transaction is not None and transaction.is_active:
            log.warning("messages were published but are not stored, because db.session.commit() did not follow")

    # Handling

    @contextmanager
    def _transaction(self, guard: object) -> Iterator[Any]:
        """The session takes a connection at its first statement, and the guard follows the session."""
        with self._app.app_context(), (session := self._db.session()).begin():
            yield session

    @contextmanager
    def _committing_context(self) -> Iterator[None]:
        """For a queue outside the session's database: the session commits before the message is removed."""
        with self._app.app_context():
            yield
            if self._db is not None:
                self._db.session.commit()

    # Starting

    def _start(self, app: Flask, **_: object) -> None:
        """Start each service once in this process."""
        fork.notice()
        if self._unstarted == [] or not self._next_start.passed or not self._starting.acquire(blocking=False):
            return
        try:
            if self._unstarted is None:
                self._unstarted = self.extension.services(app)
            while self._unstarted:
                self._unstarted[0].start()
                del self._unstarted[0]
        except WSQueueError as error:
            log.error("could not start the services, and a later request will try again: %s", error)
            self._next_start = Deadline(_START_AGAIN_AFTER)
        finally:
            self._starting.release()
