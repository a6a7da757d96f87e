"""The handler call or transaction block that the current thread is inside.

A publish looks here for the transaction to join, and the limiter for how long it may wait.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.errors import TransactionError

T = TypeVar("T")


class Cancellation(threading.Event):
    """An event that can also wake threads which wait for something else."""

    def __init__(self) -> None:
        super().__init__()
        self._callbacks: dict[object, Callable[[], object]] = {}  # changed and copied in single dict operations

    def set(self) -> None:
        super().set()
        for callback in self._callbacks.copy().values():
            callback()

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """During the block, :meth:`set` also calls ``callback()``. Test :meth:`is_set` inside it before waiting."""
        handle = object()
        try:
            self._callbacks[handle] = callback
            yield
        finally:
            self._callbacks.pop(handle, None)


class FirstWait:
    """The longest that a handler's first call of a limiter may wait. A limiter clears it when it grants a call.

    Later calls wait as usual, because refusing one would make the handler repeat those before it.
    """

    seconds: float | None = None


class Scope:
    """One handler call or transaction block. Scopes nest, for example when two databases are in use."""

    #: The scope around this one.
    outer: Scope | None = None
    #: The ``Database`` that the scope's transaction is in.
    database: Any = None
    #: The thread that has entered it. Under gevent this is the greenlet.
    thread: int | None = None
    #: Whether this stands for the scopes of a caller on another thread.
    detached = False
    #: When the handler's time is up, under ``handler_timeout``.
    deadline: Deadline | None = None
    #: Set when the handler's consumer is told to stop.
    stopping: Cancellation | None = None
    #: For the handler of a tenant's message.
    first_wait: FirstWait | None = None

    @property
    def conn(self) -> Any:
        """The connection of the scope's transaction, which this may begin."""
        raise NotImplementedError

    def nest_in(self, outer: Scope | None) -> None:
        self.outer, self.thread = outer, threading.get_ident()
        if outer is not None:
            self.deadline, self.stopping = self.deadline or outer.deadline, self.stopping or outer.stopping
            self.first_wait = self.first_wait or outer.first_wait


class _ForkGuard:
    def reset(self) -> None:
        current.set(None)  # the transaction is the parent's


#: The innermost scope. Each thread and each greenlet has its own.
current: ContextVar[Scope | None] = ContextVar("wsqueue_scope", default=None)

_fork_guard = _ForkGuard()
fork.register(_fork_guard.reset)


def innermost() -> Scope | None:
    """The scope whose transaction this thread may join. Another thread's, in a copied context, is not."""
    fork.notice()
    scope = current.get()
    return scope if scope is not None and scope.thread == threading.get_ident() else None


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    scope.nest_in(current.get())
    current.set(scope)
    try:
        yield
    finally:
        current.set(scope.outer)


@contextmanager
def without_transaction() -> Iterator[None]:
    """A publish in the block joins no outer transaction. The handler's deadline and cancellation still apply."""
    outer, inner = current.get(), Scope()
    inner.nest_in(outer)
    inner.outer = None
    current.set(inner)
    try:
        yield
    finally:
        current.set(outer)


class _DetachedScope(Scope):
    detached = True

    def __init__(self, original: Scope):
        self.database, self.deadline, self.stopping = original.database, original.deadline, original.stopping
        self.first_wait = original.first_wait
        self.nest_in(original.outer and _DetachedScope(original.outer))

    @property
    def conn(self) -> Any:
        raise TransactionError(
            "a call under total_timeout runs on another thread, and cannot join its caller's transaction;"
            " return the result, and publish or write it in the caller"
        )


def detached(function: Callable[[], T]) -> Callable[[], T]:
    """Wrap a function for another thread, where using the caller's transactions is an error."""
    original = innermost() or Scope()  # even outside any scope, the caller may be in a framework's transaction

    @functools.wraps(function, assigned=(), updated=())
    def call() -> T:
        current.set(_DetachedScope(original))
        return function()

    return call
