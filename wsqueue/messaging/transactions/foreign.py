"""A handler's transaction on an application's connection: one from ``transaction=``, Flask-SQLAlchemy or Django."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from wsqueue.errors import DatabaseUnavailable
from wsqueue.messaging.transactions import orms
from wsqueue.messaging.transactions.foreign_guard import ForeignGuard
from wsqueue.messaging.transactions.guard import Guard, caused, ignored_error
from wsqueue.postgres.database import Database


class LazyBegin:
    """A framework's ``transaction=``, which takes no connection until the handler uses the database.

    Its context manager gets the guard. Unless it yields a SQLAlchemy session, it attaches the guard when it connects.
    """

    def __init__(self, begin: Callable[[ForeignGuard], AbstractContextManager[Any]]):
        self._begin = begin

    def __call__(self, guard: ForeignGuard) -> AbstractContextManager[Any]:
        return self._begin(guard)


Begin = Callable[[], AbstractContextManager[Any]] | LazyBegin


class ForeignTransaction:
    """Enters the context manager that ``begin`` makes. ``new_tag`` is called as the transaction reaches the server."""

    def __init__(self, database: Database, begin: Begin, new_tag: Callable[[], int]):
        self.guard = guard = ForeignGuard(database, new_tag)
        lazy = isinstance(begin, LazyBegin)
        #: Whether the context manager is the user's, which may roll back without raising.
        self.may_skip_commit = not lazy
        manager = begin(guard) if isinstance(begin, LazyBegin) else begin()
        self._conn = manager.__enter__()
        self._manager: AbstractContextManager[Any] | None = manager
        self._orm = orms.Orm(self._conn, guard)
        try:
            self._orm = orms.adapter(self._conn, guard)
            self._orm.watch()
            if not lazy:
                self._orm.connect()
                guard.open()
        except BaseException as error:
            self.rollback(error)
            raise

    @property
    def conn(self) -> Any:
        self._orm.hand_out()
        return self._conn

    def flush(self) -> None:
        self._orm.flush()

    def commit(self, acknowledge: Callable[[Guard], str]) -> bool:
        """Commit, with the SELECT that ``acknowledge`` gives. Returns whether that ran. After an error, roll back."""
        guard, acknowledged = self.guard, False

        def close() -> None:
            nonlocal acknowledged
            try:
                acknowledged = guard.close(acknowledge)
            except Exception as error:
                raise ignored_error(error) from None

        self._orm.flush()
        guard.check()
        if guard.used:
            close()
        else:
            self._orm.on_late_begin = close
        guard.release()
        self._exit(None)
        guard.committed()
        return acknowledged

    def rollback(self, error: BaseException) -> BaseException:
        """Returns the error by which the handler is to be judged."""
        guard = self.guard
        with suppress(Exception):  # here and below, the handler's error is the one to keep
            if self._manager is not None:
                self._orm.check()
                guard.check_on_server(error)
        guard.before_rollback()
        guard.release()
        with suppress(Exception):
            self._exit(error)
        if guard.ended is None and (guard.failed_to_open or (not guard.used and self._orm.failed_to_connect(error))):
            return caused(
                DatabaseUnavailable(f"the handler's transaction could not begin: {type(error).__name__}"), error
            )
        return guard.explain(error)

    def abandon(self) -> None:
        """Nothing to do here: the connection is not ours to cut, and the server ends the transaction by its tag."""

    def _exit(self, error: BaseException | None) -> None:
        manager, self._manager = self._manager, None
        if manager is not None:
            self._orm.exiting = True
            try:
                manager.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]
            finally:
                self._orm.unwatch()
                # Both refer back to this object, and the cycle would keep the session and the messages alive.
                self._orm.on_late_begin = self.guard.new_tag = None
