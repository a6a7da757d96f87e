"""The limiter as users see it: it checks each call, has its pool's backend admit it, and runs it."""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, ParamSpec, Protocol, TypeVar
from uuid import UUID

from wsqueue.core import checks, frontend
from wsqueue.core.service import start_thread
from wsqueue.events import Events
from wsqueue.limiter.admission import NO_KEY
from wsqueue.limiter.backend import Backend, Permit, QueueState
from wsqueue.limiter.call_timeout import run_with_timeout
from wsqueue.limiter.clock import SECOND, Clock, nanoseconds
from wsqueue.limiter.memory import MemoryBackend
from wsqueue.limiter.postgres.backend import PostgresBackend
from wsqueue.limiter.postgres.store import LimiterStore
from wsqueue.limiter.settings import CallQueue, RatePool, amount
from wsqueue.postgres.database import Database

P = ParamSpec("P")
T = TypeVar("T")
Key = str | bytes | int | UUID | None


class HasDatabase(Protocol):
    """All that the limiter needs of a ``Broker``."""

    @property
    def database(self) -> Database: ...


class Default(enum.Enum):
    TIMEOUT = enum.auto()

    def __repr__(self) -> str:
        return "<the queue's>"


_QUEUES = Default.TIMEOUT
_DIGEST = hashlib.blake2b(digest_size=16)  # quicker to copy than to make
_ONE = 1  # tested with `is`, which is quick and leaves True and 1.0 to the full checks


class RateLimiter(frontend.Displayable):
    """Keeps calls under the limits of their pools, and lets the most urgent go first.

    :param pools: The :class:`RatePool` of each name.
    :param queues: The :class:`CallQueue` of each name.
    :param broker: Makes the limits hold across all processes on its database. Without it, every process has its own
        allowance.
    :param clock: A ``wsqueue.testing.FakeClock``, for tests without a broker.
    """

    def __init__(
        self,
        pools: Mapping[str, RatePool],
        queues: Mapping[str, CallQueue],
        *,
        broker: HasDatabase | None = None,
        clock: Clock | None = None,
    ):
        self.pools = _named("pools", pools, RatePool)
        self.queues = _named("queues", queues, CallQueue)
        self.events = Events()
        self._backends: dict[str, Backend]
        if broker is None:
            clock = Clock() if clock is None else checks.instance("clock", clock, Clock)
            self._backends = {name: MemoryBackend(name, pool, clock, self.events) for name, pool in self.pools.items()}
        else:
            if not isinstance(getattr(broker, "database", None), Database):
                raise TypeError(f"broker must be a Broker, not {type(broker).__name__}")
            if clock is not None:
                raise ValueError("clock cannot be used with broker: shared limits go by the database's clock")
            store = LimiterStore(broker.database)
            self._backends = {
                name: PostgresBackend(name, pool, store, self.events) for name, pool in self.pools.items()
            }
        self._queue_states = {
            name: QueueState(
                name, queue, self._backends[checks.choice(f"the pool of {name!r}", queue.pool, self.pools)]
            )
            for name, queue in self.queues.items()
        }
        self._blocks = {  # what slot() returns without options
            name: _Block(state, 1, NO_KEY, state.max_wait)
            for name, state in self._queue_states.items()
            if not state.holds_slots
        }

    def run(
        self,
        fn: Callable[[], T],
        queue: str,
        *,
        cost: int = _ONE,
        key: Key = None,
        timeout: float | Default | None = _QUEUES,
    ) -> T:
        """Wait for a slot in the queue, then call ``fn()`` and return its result.

        :param cost: How much of each limit the call uses.
        :param key: A tenant or a token. Each has its own copy of the pool's limits.
        :param timeout: The longest wait, instead of the queue's. ``None`` is no bound, and 0 does not wait.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, such as lambda: api.get(), not {type(fn).__name__}")
        try:
            state = self._queue_states[queue]
        except (KeyError, TypeError):
            state = None
        if state is not None and key is None and cost is _ONE and timeout is _QUEUES:  # nothing is left to check
            hashed, max_wait = NO_KEY, state.max_wait
        else:
            state, cost, hashed, max_wait = self._checked(queue, cost, key, timeout)
        if state.total_timeout is not None:
            return run_with_timeout(fn, state, cost, hashed, max_wait, state.total_timeout)
        if not state.holds_slots:
            state.backend.acquire(state, cost, hashed, max_wait, None)
            return fn()
        permit = Permit(hashed)
        try:
            state.backend.acquire(state, cost, hashed, max_wait, permit)
            return fn()
        finally:
            try:
                state.backend.release(permit)
            except BaseException:  # Ctrl-C
                state.backend.release(permit)
                raise

    def slot(
        self, queue: str, *, cost: int = _ONE, key: Key = None, timeout: float | Default | None = _QUEUES
    ) -> AbstractContextManager[None]:
        """Like :meth:`run`, for a ``with`` block. A ``total_timeout`` bounds only the wait: a block cannot be left."""
        if key is None and cost is _ONE and timeout is _QUEUES and isinstance(queue, str) and queue in self._blocks:
            return self._blocks[queue]
        state, cost, hashed, max_wait = self._checked(queue, cost, key, timeout)
        return (_BlockWithSlot if state.holds_slots else _Block)(state, cost, hashed, max_wait)

    def limited(
        self,
        queue: str,
        *,
        cost: int | Callable[..., int] = 1,
        key: Key | Callable[..., Key] = None,
        timeout: float | Default | None = _QUEUES,
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Make every call of the decorated function go through :meth:`run`.

        ``cost`` and ``key`` may be functions, which get each call's arguments.
        """
        self._checked(queue, 1 if callable(cost) else cost, None if callable(key) else key, timeout)

        def decorate(fn: Callable[P, T]) -> Callable[P, T]:
            checks.function("what is decorated", fn)
            if inspect.isgeneratorfunction(fn):
                raise TypeError(f"the body of {fn!r} would run after its slot had ended; use slot() inside it")

            @functools.wraps(fn)
            def limited(*args: P.args, **kwargs: P.kwargs) -> T:
                return self.run(
                    lambda: fn(*args, **kwargs),
                    queue,
                    cost=cost(*args, **kwargs) if callable(cost) else cost,
                    key=key(*args, **kwargs) if callable(key) else key,
                    timeout=timeout,
                )

            return limited

        return decorate

    def pause(self, pool: str, seconds: float, key: Key = None) -> None:
        """Start no call for that long: of one key, or else of the whole pool. Never shortens a pause."""
        self._backend(pool).pause(_hashed(key), nanoseconds(checks.seconds("seconds", seconds, zero=True)))
        self.events.emit("limiter.pool.paused", pool=pool, seconds=seconds, keyed=key is not None)

    def resume(self, pool: str, key: Key = None) -> None:
        """End the pause that :meth:`pause` began with the same ``pool`` and ``key``."""
        self._backend(pool).pause(_hashed(key), None)
        self.events.emit("limiter.pool.resumed", pool=pool, keyed=key is not None)

    def stats(self) -> dict[str, Any]:
        """This process's figures, as a flat dict: the totals, ``pools.<name>.*`` and ``queues.<name>.*``."""
        parts: dict[str, Mapping[str, float]] = {f"pools.{name}": each.stats() for name, each in self._backends.items()}
        for name, state in self._queue_states.items():
            parts[f"queues.{name}"] = {
                "waiting": state.waiting,
                "granted": state.granted,
                "timeouts": state.timeouts,
                "rejected": state.rejected,
                "wait_time": state.waited / SECOND,
            }
        stats: dict[str, float] = {}
        for part, counters in parts.items():
            for counter, value in counters.items():
                stats[counter] = stats.get(counter, 0) + value
                stats[f"{part}.{counter}"] = value
        return stats

    def close(self) -> None:
        """Raise ``Throttled`` in the calls that wait and in all later ones. Those that run go on."""
        for backend in self._backends.values():
            backend.close()

    def __enter__(self) -> RateLimiter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RateLimiter pools={list(self.pools)} queues={list(self.queues)}>"

    def _backend(self, pool: str) -> Backend:
        return self._backends[checks.choice("pool", checks.instance("pool", pool, str), self._backends)]

    def _checked(
        self, queue: str, cost: int, key: Key, timeout: float | Default | None
    ) -> tuple[QueueState, int, str, int | None]:
        """A call's arguments as the backends take them."""
        if not isinstance(queue, str) or queue not in self._queue_states:
            checks.choice("queue", checks.instance("queue", queue, str), self._queue_states)
        state = self._queue_states[queue]
        if cost is not _ONE and (cost := amount("cost", cost)) > state.max_cost:
            raise ValueError(f"a cost of {cost} can never fit {state}, which takes costs from 1 to {state.max_cost}")
        if timeout is _QUEUES:
            return state, cost, _hashed(key), state.max_wait
        return state, cost, _hashed(key), state.max_wait_for(checks.optional_seconds("timeout", timeout, zero=True))


class _Block:
    """The context manager for calls with one set of arguments. Any number of threads may use it, again and again."""

    def __init__(self, queue: QueueState, cost: int, key: str, max_wait: int | None):
        self._queue = queue
        self._cost = cost
        self._key = key
        self._max_wait = max_wait

    def __enter__(self) -> None:
        self._queue.backend.acquire(self._queue, self._cost, self._key, self._max_wait, None)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


class _BlockWithSlot(_Block):
    """The same under a ``max_concurrency``."""

    def __init__(self, queue: QueueState, cost: int, key: str, max_wait: int | None):
        self._permits: list[Permit] = []  # all alike, so it does not matter which one a block releases
        super().__init__(queue, cost, key, max_wait)

    def __enter__(self) -> None:
        permit = Permit(self._key)
        try:
            self._queue.backend.acquire(self._queue, self._cost, self._key, self._max_wait, permit)
        except BaseException:
            self._queue.backend.release(permit)
            raise
        self._permits += (permit,)  # not append(): Python raises KeyboardInterrupt after calls

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        permit = self._permits[-1]  # not pop(), for the same reason
        del self._permits[-1]
        try:
            self._queue.backend.release(permit)
        except BaseException:  # Ctrl-C
            self._queue.backend.release(permit)
            raise

    def __del__(self) -> None:
        """Release what is left if Ctrl-C came as ``__exit__`` began, before any of its code could run."""
        for permit in getattr(self, "_permits", ()):
            if not sys.is_finalizing():  # on another thread, because this one may be holding the backend's lock
                start_thread("limiter-release", functools.partial(self._queue.backend.release, permit))


def _named(argument: str, given: Mapping[str, T], kind: type[T]) -> Mapping[str, T]:
    """A checked copy that cannot be changed."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict of names to {kind.__name__}, not {type(given).__name__}")
    if not given:
        raise ValueError(f"{argument} must have at least one {kind.__name__}")
    for name, value in given.items():
        checks.instance(f"{argument}[{checks.name(f'each name in {argument}', name)!r}]", value, kind)
    return MappingProxyType(dict(given))


def _hashed(key: Key) -> str:
    """Keys may be secrets, and may be long. Their text alone counts, so ``7`` and ``"7"`` are one tenant."""
    if key is None:
        return NO_KEY
    if isinstance(key, str):
        key = key.encode("utf-8", "surrogatepass")
    elif isinstance(key, (int, UUID)):
        key = str(key).encode()
    elif not isinstance(key, bytes):
        raise TypeError(f"key must be a str, bytes, int or UUID, not {type(key).__name__}")
    digest = _DIGEST.copy()
    digest.update(key)
    return digest.hexdigest()
