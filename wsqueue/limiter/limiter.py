"""The limiter as users see it: it checks each call, has its pool's backend admit it, and runs it."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

from wsqueue.core import checks, frontend
from wsqueue.core.checks import Duration
from wsqueue.events import Events
from wsqueue.limiter.backend import Backend, Permit, QueueState
from wsqueue.limiter.call_timeout import run_with_timeout
from wsqueue.limiter.clock import SECOND, Clock, nanoseconds
from wsqueue.limiter.grant import Block, BlockWithSlot, Grant, checked_report
from wsqueue.limiter.keys import NO_KEY, Key
from wsqueue.limiter.memory import MemoryBackend
from wsqueue.limiter.rules import Units
from wsqueue.limiter.settings import MAX_COUNT, CallQueue, Limit, RatePool, check_replacement

if TYPE_CHECKING:
    from wsqueue.postgres.database import Database

P = ParamSpec("P")
T = TypeVar("T")


class HasDatabase(Protocol):
    """All that the limiter needs of a ``Broker``."""

    @property
    def database(self) -> Database: ...


class Default(enum.Enum):
    TIMEOUT = enum.auto()

    def __repr__(self) -> str:
        return "<the queue's>"


_QUEUES = Default.TIMEOUT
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
        shares: dict[str, dict[str, float]] = {name: {} for name in self.pools}
        for name, queue in self.queues.items():
            shares[checks.choice(f"the pool of {name!r}", queue.pool, self.pools)][name] = queue.share
        self._backends: dict[str, Backend[Any]]
        if broker is None:
            clock = Clock() if clock is None else checks.instance("clock", clock, Clock)
            self._backends = {
                name: MemoryBackend(name, pool, shares[name], clock, self.events) for name, pool in self.pools.items()
            }
        else:
            # Imported here, so that a limiter without a broker loads no database driver.
            from wsqueue.limiter.postgres.backend import PostgresBackend
            from wsqueue.limiter.postgres.store import LimiterStore
            from wsqueue.postgres.database import Database

            if not isinstance(getattr(broker, "database", None), Database):
                raise TypeError(f"broker must be a Broker, not {type(broker).__name__}")
            if clock is not None:
                raise ValueError("clock cannot be used with broker: shared limits go by the database's clock")
            store = LimiterStore(broker.database)
            self._backends = {
                name: PostgresBackend(name, pool, shares[name], store, self.events) for name, pool in self.pools.items()
            }
        self._queue_states = {
            name: QueueState(name, queue, self._backends[queue.pool]) for name, queue in self.queues.items()
        }
        self._blocks = {  # what slot() returns without options
            name: Block(state, 1, None, NO_KEY, state.max_wait)
            for name, state in self._queue_states.items()
            if not state.holds_slots and not state.units
        }

    def run(
        self,
        fn: Callable[[], T],
        queue: str,
        *,
        cost: int | Units = _ONE,
        key: Key = None,
        timeout: Duration | Default | None = _QUEUES,
    ) -> T:
        """Wait for a slot in the queue, then call ``fn()`` and return its result.

        :param cost: How much of each limit the call uses. If limits have units, a dict with an amount for each unit;
            the other limits are then charged 1.
        :param key: A tenant or a token. Each has its own copy of the pool's limits.
        :param timeout: The longest wait, instead of the queue's. ``None`` is no bound, and 0 does not wait.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, such as lambda: api.get(), not {type(fn).__name__}")
        # Written for speed: the usual arguments are checked here, and only others by further calls.
        try:
            state = self._queue_states[queue]
        except (KeyError, TypeError):
            state = self._queue(queue)
        units: Units | None
        if type(cost) is int and (cost is _ONE or 0 < cost <= MAX_COUNT) and not state.units:
            units = None
        elif type(cost) is dict and len(cost) == len(state.units) and cost:  # the backend checks the rest
            units = cost
            cost = 1
        else:
            cost, units = state.checked_cost(cost)
        hashed = NO_KEY if key is None else state.key_id(key)
        max_wait = state.max_wait if timeout is _QUEUES else state.max_wait_for(timeout)
        if state.total_timeout is not None:
            return run_with_timeout(fn, state, cost, units, hashed, max_wait, state.total_timeout)
        if not state.holds_slots:
            state.backend.acquire(state, cost, units, hashed, max_wait, None)
            return fn()
        permit = Permit(hashed)
        try:
            state.backend.acquire(state, cost, units, hashed, max_wait, permit)
            return fn()
        finally:
            try:
                state.backend.release(permit)
            except BaseException:  # Ctrl-C
                state.backend.release(permit)
                raise

    def slot(
        self, queue: str, *, cost: int | Units = _ONE, key: Key = None, timeout: Duration | Default | None = _QUEUES
    ) -> AbstractContextManager[Grant]:
        """Like :meth:`run`, for a ``with`` block, which gets a :class:`Grant`.

        A ``total_timeout`` bounds only the wait, because a block cannot be left.
        """
        if key is None and cost is _ONE and timeout is _QUEUES and isinstance(queue, str) and queue in self._blocks:
            return self._blocks[queue]
        state = self._queue(queue)
        max_wait = state.max_wait if timeout is _QUEUES else state.max_wait_for(timeout)
        block = BlockWithSlot if state.holds_slots else Block
        return block(state, *state.checked_cost(cost), state.key_id(key), max_wait)

    def limited(
        self,
        queue: str,
        *,
        cost: int | Units | Callable[..., int | Units] = 1,
        key: Key | Callable[..., Key] = None,
        timeout: Duration | Default | None = _QUEUES,
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Make every call of the decorated function go through :meth:`run`.

        ``cost`` and ``key`` may be functions, which get each call's arguments.
        """
        any_cost: int | Units = dict.fromkeys(self._queue(queue).units, 0) or 1
        # Only for its checks: a slot that is not entered costs nothing.
        self.slot(queue, cost=any_cost if callable(cost) else cost, key=None if callable(key) else key, timeout=timeout)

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

    def pause(self, pool: str, seconds: Duration, key: Key = None) -> None:
        """Start no call for that long: of one key, or else of the whole pool. Never shortens a pause."""
        backend, seconds = self._backend(pool), checks.seconds("seconds", seconds, zero=True)
        backend.pause(backend.key_id(key), nanoseconds(seconds))
        self.events.emit("limiter.pool.paused", pool=backend.name, seconds=seconds, keyed=key is not None)

    def resume(self, pool: str, key: Key = None) -> None:
        """End the pause that :meth:`pause` began with the same ``pool`` and ``key``, and lift :meth:`observe`."""
        backend = self._backend(pool)
        backend.pause(backend.key_id(key), None)
        self.events.emit("limiter.pool.resumed", pool=backend.name, keyed=key is not None)

    def observe(
        self, pool: str, remaining: int, reset_in: Duration, *, key: Key = None, unit: str | None = None
    ) -> None:
        """Take a service's word that at most ``remaining`` more may start within ``reset_in``. This only tightens.

        :param key: Whose allowance it is. ``None`` stands for the calls without a key.
        :param unit: What ``remaining`` counts, if not calls.
        """
        backend = self._backend(pool)
        backend.observe(backend.key_id(key), [checked_report(backend, remaining, reset_in, unit)])

    def set_limits(self, pool: str, *limits: Limit, key: Key = None) -> None:
        """Replace the limits of the pool, or of one key, until :meth:`reset_limits`. Earlier grants keep counting.

        With a broker this holds for every process and through restarts, or else raises ``DatabaseError``.
        """
        backend = self._backend(pool)
        check_replacement(pool, backend.units, limits, keyed=key is not None)
        backend.set_limits(backend.key_id(key), limits)
        self.events.emit("limiter.limits.set", pool=backend.name, limits=[*map(repr, limits)], keyed=key is not None)

    def reset_limits(self, pool: str, key: Key = None) -> None:
        """Undo the :meth:`set_limits` that had the same ``pool`` and ``key``."""
        backend = self._backend(pool)
        backend.set_limits(backend.key_id(key), None)
        self.events.emit("limiter.limits.reset", pool=backend.name, keyed=key is not None)

    def stats(self) -> dict[str, Any]:
        """This process's counters, as a flat dict: the totals, ``pools.<name>.*`` and ``queues.<name>.*``."""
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

    def _backend(self, pool: str) -> Backend[Any]:
        return self._backends[checks.choice("pool", checks.instance("pool", pool, str), self._backends)]

    def _queue(self, queue: str) -> QueueState:
        if not isinstance(queue, str) or queue not in self._queue_states:
            checks.choice("queue", checks.instance("queue", queue, str), self._queue_states)
        return self._queue_states[queue]


def _named(argument: str, given: Mapping[str, T], kind: type[T]) -> Mapping[str, T]:
    """A checked copy that cannot be changed."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict of names to {kind.__name__}, not {type(given).__name__}")
    if not given:
        raise ValueError(f"{argument} must have at least one {kind.__name__}")
    for name, value in given.items():
        checks.instance(f"{argument}[{checks.name(f'each name in {argument}', name)!r}]", value, kind)
    return MappingProxyType({checks.plain(name): value for name, value in given.items()})
