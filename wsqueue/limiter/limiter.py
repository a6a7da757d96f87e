"""The limiter as users see it: it checks each call, takes it to its pool's desk, and runs it."""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, ParamSpec, Protocol, TypeVar
from uuid import UUID

from wsqueue.core import checks, frontend, scope
from wsqueue.errors import CallTimeout, QueueFull, RateLimitTimeout
from wsqueue.events import Events
from wsqueue.limiter.aside import run_aside
from wsqueue.limiter.clock import NEVER, SECOND, Clock, nanoseconds
from wsqueue.limiter.desk import Call, Desk, Lane
from wsqueue.limiter.gates import NO_KEY
from wsqueue.limiter.local import LocalDesk
from wsqueue.limiter.settings import CallQueue, RatePool, amount
from wsqueue.limiter.shared import SharedDesk
from wsqueue.limiter.store import Store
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
        self._subscribers = self.events.subscribers
        self._clock = Clock() if clock is None else checks.instance("clock", clock, Clock)
        self._now = self._clock.now
        self._desks: dict[str, Desk]
        if broker is None:
            self._desks = {name: LocalDesk(name, pool, self._clock) for name, pool in self.pools.items()}
        else:
            if not isinstance(getattr(broker, "database", None), Database):
                raise TypeError(f"broker must be a Broker, not {type(broker).__name__}")
            if clock is not None:
                raise ValueError("clock cannot be used with broker: shared limits go by the database's clock")
            store = Store(broker.database)
            self._desks = {name: SharedDesk(name, pool, store, self.events) for name, pool in self.pools.items()}
        self._lanes = {
            name: Lane(name, queue, self._desks[checks.choice(f"the pool of {name!r}", queue.pool, self.pools)])
            for name, queue in self.queues.items()
        }
        self._slots = {name: _Slot(self, lane, 1, NO_KEY, lane.patience) for name, lane in self._lanes.items()}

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
        # The free path, spelled out because one more function call would add a fifth to its cost.
        if key is None and cost is _ONE and timeout is _QUEUES and not self._subscribers and callable(fn):
            try:
                passes = self._lanes[queue].passes
            except (KeyError, TypeError):
                pass  # reported below
            else:
                if next(passes.left, False):
                    passes.times.append(self._now())
                    return fn()
        if not callable(fn):
            raise TypeError(f"fn must be callable, such as lambda: api.get(), not {type(fn).__name__}")
        lane, cost, hashed, patience = self._checked(queue, cost, key, timeout)
        if lane.settings.total_timeout is not None:
            return self._run_within(lane.settings.total_timeout, fn, self._call(lane, cost, hashed, patience))
        if key is not None and not self._subscribers and lane.desk.admit_at_once(lane, cost, hashed):
            return fn()
        call = self._call(lane, cost, hashed, patience)
        try:
            self._admit(call)
            return fn()
        finally:
            lane.desk.finish(call)

    def slot(
        self, queue: str, *, cost: int = _ONE, key: Key = None, timeout: float | Default | None = _QUEUES
    ) -> AbstractContextManager[None]:
        """Like :meth:`run`, for a ``with`` block. A ``total_timeout`` bounds only the wait: a block cannot be left."""
        if key is None and cost is _ONE and timeout is _QUEUES and isinstance(queue, str) and queue in self._slots:
            return self._slots[queue]
        return _Slot(self, *self._checked(queue, cost, key, timeout))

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
        self._desk(pool).pause(_hashed(key), nanoseconds(checks.seconds("seconds", seconds, zero=True)))
        self.events.emit("limiter.pool.paused", pool=pool, seconds=seconds, keyed=key is not None)

    def resume(self, pool: str, key: Key = None) -> None:
        """End the pause that :meth:`pause` began with the same ``pool`` and ``key``."""
        self._desk(pool).pause(_hashed(key), None)
        self.events.emit("limiter.pool.resumed", pool=pool, keyed=key is not None)

    def stats(self) -> dict[str, Any]:
        """This process's figures, as a flat dict: the totals, ``pools.<name>.*`` and ``queues.<name>.*``."""
        parts: dict[str, Mapping[str, float]] = {f"pools.{name}": desk.stats() for name, desk in self._desks.items()}
        for name, lane in self._lanes.items():
            parts[f"queues.{name}"] = {
                "waiting": lane.waiting,
                "granted": lane.granted,
                "timeouts": lane.timeouts,
                "rejected": lane.rejected,
                "wait_time": lane.waited / SECOND,
            }
        stats: dict[str, float] = {}
        for part, figures in parts.items():
            for figure, value in figures.items():
                stats[figure] = stats.get(figure, 0) + value
                stats[f"{part}.{figure}"] = value
        return stats

    def close(self) -> None:
        """Raise ``Throttled`` in the calls that wait and in all later ones. Those that run go on."""
        for desk in self._desks.values():
            desk.close()

    def __enter__(self) -> RateLimiter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RateLimiter pools={list(self.pools)} queues={list(self.queues)}>"

    def _desk(self, pool: str) -> Desk:
        return self._desks[checks.choice("pool", checks.instance("pool", pool, str), self._desks)]

    def _checked(
        self, queue: str, cost: int, key: Key, timeout: float | Default | None
    ) -> tuple[Lane, int, str, int | None]:
        """A call's arguments as the desks take them."""
        if not isinstance(queue, str) or queue not in self._lanes:
            checks.choice("queue", checks.instance("queue", queue, str), self._lanes)
        lane = self._lanes[queue]
        if cost is not _ONE and (cost := amount("cost", cost)) > lane.max_cost:
            raise ValueError(f"a cost of {cost} can never fit {lane}, which takes costs from 1 to {lane.max_cost}")
        if timeout is _QUEUES:
            return lane, cost, _hashed(key), lane.patience
        return lane, cost, _hashed(key), lane.patience_for(checks.optional_seconds("timeout", timeout, zero=True))

    def _call(self, lane: Lane, cost: int, key: str, patience: int | None) -> Call:
        """A call that arrives now."""
        # A handler that timed out while it waited here would be blamed for it. The other half is for the call.
        if (inside := scope.current.get()) is not None and (handler := inside.deadline) is not None:
            patience = min(nanoseconds(handler.left() / 2), NEVER if patience is None else patience)
        return Call(lane, cost, key, self._now(), patience)

    def _run_within(self, total_timeout: float, fn: Callable[[], T], call: Call) -> T:
        future = run_aside(fn, call, self._admit, self._clock, call.start + nanoseconds(total_timeout))
        if future.done():
            return future.result()
        self._emit("overdue", call)
        raise CallTimeout(f"a call in {call.lane} has outlasted total_timeout={total_timeout:g} s and runs on", future)

    def _admit(self, call: Call) -> None:
        try:
            call.lane.desk.admit(call)
        except RateLimitTimeout as error:
            self._emit("timeout", call, retry_after=error.retry_after)
            raise
        except QueueFull as error:
            self._emit("rejected", call, retry_after=error.retry_after)
            raise
        if self._subscribers:
            self._emit("granted", call)

    def _emit(self, what: str, call: Call, **data: Any) -> None:
        elapsed = (self._now() - call.start) / SECOND
        pool = call.lane.desk.name
        self.events.emit(f"limiter.call.{what}", queue=call.queue, pool=pool, cost=call.cost, elapsed=elapsed, **data)


class _Slot:
    """The context manager for calls with one set of arguments. Any number of threads may use it, again and again."""

    def __init__(self, limiter: RateLimiter, lane: Lane, cost: int, key: str, patience: int | None):
        self._limiter = limiter
        self._lane = lane
        self._arguments = lane, cost, key, patience
        self._plain = cost == 1 and key == NO_KEY
        self._holders: list[Call] = []  # all alike, so it does not matter whose is given back

    def __enter__(self) -> None:
        limiter, passes = self._limiter, self._lane.passes
        if self._plain and not limiter._subscribers and next(passes.left, False):
            passes.times.append(limiter._now())
            return
        call = limiter._call(*self._arguments)
        try:
            limiter._admit(call)
        except BaseException:
            self._lane.desk.finish(call)
            raise
        if call.holding:
            self._holders.append(call)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._holders:
            self._lane.desk.finish(self._holders.pop())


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
