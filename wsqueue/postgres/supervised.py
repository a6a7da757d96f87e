"""The psycopg2 connection and cursors that a user's transaction runs on."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

from psycopg2 import extensions

_HAS_STATEMENT = re.compile(r"\s*\w")


def takes_prefix(cursor: Any, query: object) -> bool:
    """Whether other statements can go in front of this one, without changing what the cursor gets."""
    return type(query) is str and cursor.name is None and _HAS_STATEMENT.match(query) is not None


def is_stock(kind: Any) -> bool:
    """Whether a cursor class is one of psycopg2's. Any other may do anything with a statement's text."""
    return bool(kind.__module__.startswith("psycopg2."))


def _refusable(name: str) -> Any:
    method = getattr(extensions.connection, name)

    def call(self: SupervisedConnection, *args: Any, **options: Any) -> Any:
        if self.supervisor is not None:
            self.supervisor.refuse(f"{name}()")
        return method(self, *args, **options)

    return call


class SupervisedConnection(extensions.connection):
    """psycopg2's connection. While it has a ``supervisor``, that makes its cursors and refuses commit and the like."""

    supervisor: Any = None
    #: The SQL that begins the transaction, while it waits to share a round trip with the first statement.
    opening: str | None = None

    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options)
        self._sending = threading.Lock()  # guards ``opening``, because a user's threads may share the connection

    def cursor(self, *args: Any, **options: Any) -> Any:
        make = super().cursor if self.supervisor is None else self.supervisor.cursor
        return make(*args, **options)

    def lobject(self, *args: Any, **options: Any) -> Any:
        self.send_opening()
        return super().lobject(*args, **options)

    commit, rollback, close, reset = map(_refusable, ("commit", "rollback", "close", "reset"))
    set_session, set_isolation_level = map(_refusable, ("set_session", "set_isolation_level"))
    set_client_encoding = _refusable("set_client_encoding")  # which rolls back

    def send_opening(self, execute: Callable[[str], object] | None = None) -> bool:
        """Begin the transaction, if that is still to be done. Returns whether this call has."""
        with self._sending:
            if self.opening is None:
                return False
            try:
                (execute or extensions.cursor(self).execute)(self.opening)
            except Exception:
                if execute is None or self._has_begun():
                    raise
                # A syntax error keeps the whole string from running. It has to fail inside the transaction.
                extensions.cursor(self).execute(self.opening)
                return False
            finally:
                if self._has_begun():
                    self.opening = None
            return True

    def _has_begun(self) -> bool:
        return bool(self.get_transaction_status() != extensions.TRANSACTION_STATUS_IDLE)


@functools.lru_cache(maxsize=64)
def opening_cursor(kind: Any) -> Any:
    """A subclass of a psycopg2 cursor class that sends its connection's ``opening`` no later than any statement."""

    def after_opening(method: Any) -> Any:
        def run(self: Any, *args: Any, **options: Any) -> Any:
            self.connection.send_opening()
            return method(self, *args, **options)

        return run

    def execute(self: Any, query: Any, vars: Any = None) -> None:
        if self.connection.opening is not None:
            if not takes_prefix(self, query):
                self.connection.send_opening()
            elif self.connection.send_opening(lambda opening: kind.execute(self, f"{opening}; {query}", vars)):
                return
        kind.execute(self, query, vars)

    names = ("execute", "executemany", "callproc", "copy_expert", "copy_from", "copy_to")
    methods = {name: after_opening(getattr(kind, name)) for name in names}
    if is_stock(kind):
        methods["execute"] = execute
    return type(kind.__name__, (kind,), methods)
