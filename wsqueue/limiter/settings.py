"""What users tell the limiter: limits, the pools that they guard, and the queues in which calls wait."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass

from wsqueue.core import checks
from wsqueue.core.checks import Duration
from wsqueue.core.cron import Cron

#: Leaves room for the running totals, which are 64-bit integers.
MAX_COUNT = 10**12

_DEFAULT_TZ = "tz='UTC'"


def amount(argument: str, value: object, least: int = 1) -> int:
    """Accept a whole number of units, also one written as ``1e6``."""
    if isinstance(value, float):
        if not value.is_integer():
            raise ValueError(f"{argument} must be a whole number from {least} to {MAX_COUNT:,}, not {value!r}")
        value = int(value)
    return checks.integer(argument, value, least=least, most=MAX_COUNT)


@dataclass(frozen=True, init=False, repr=False)
class Limit:
    """No span of ``per`` seconds, by default 1, holds more than ``count`` calls, or that much ``cost``.

    :param unit: What is counted instead of calls, such as ``"tokens"``. Calls then give ``cost={"tokens": 2000}``.
    :param all_keys: Makes it one allowance for all keys together. Otherwise each key has its own.
    :param resets: Instead of ``per``, a cron expression at whose times the count starts afresh.
    :param tz: The time zone of ``resets``.
    """

    count: int
    per: float | None
    unit: str | None
    all_keys: bool
    resets: str | None
    tz: str

    def __init__(
        self,
        count: int,
        per: Duration | None = None,
        *,
        unit: str | None = None,
        all_keys: bool = False,
        resets: str | None = None,
        tz: str = "UTC",
    ):
        if resets is None:
            per = checks.seconds("per", 1 if per is None else per)
            if tz != "UTC":
                raise ValueError("tz is the time zone of resets, and cannot be given without it")
        elif per is None:
            resets = " ".join(Cron.checked("resets", resets, tz).expression.split())
        else:
            raise ValueError("a Limit takes either per or resets, not both")
        vars(self).update(  # the class is frozen
            count=amount("count", count),
            per=per,
            unit=None if unit is None else checks.name("unit", unit),
            all_keys=checks.instance("all_keys", all_keys, bool),
            resets=resets,
            tz=tz,
        )

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in vars(self).items() if name != "count" and value)
        return f"Limit({self.count}, {', '.join(option for option in options if option != _DEFAULT_TZ)})"


def units_of(limits: Iterable[Limit]) -> tuple[str, ...]:
    return tuple(sorted({limit.unit for limit in limits if limit.unit is not None}))


def check_unit(pool: str, unit: object, units: Collection[str]) -> str:
    if not isinstance(unit, str) or unit not in units:
        known = f"its units are {', '.join(map(repr, units))}" if units else "none of its limits has a unit"
        raise ValueError(f"the pool {pool!r} does not count {unit!r}: {known}")
    return checks.plain(unit)


def check_replacement(pool: str, units: Collection[str], limits: Collection[Limit], *, keyed: bool) -> None:
    """Limits that replace a pool's keep to its units, because those are what its callers give a cost for."""
    if not limits:
        raise ValueError("set_limits needs at least one Limit; reset_limits brings back the pool's own")
    for limit in limits:
        if checks.instance("each limit", limit, Limit).unit is not None:
            check_unit(pool, limit.unit, units)
        if keyed and limit.all_keys:
            raise ValueError("a limit over all keys belongs to the pool, and cannot be set for one key")


@dataclass(frozen=True, init=False)
class RatePool:
    """One allowance: all of its ``limits`` hold at once, and at most ``max_concurrency`` calls run together."""

    limits: tuple[Limit, ...]
    max_concurrency: int | None

    def __init__(self, *limits: Limit, max_concurrency: int | None = None):
        for limit in limits:
            checks.instance("each limit of a RatePool", limit, Limit)
        if checks.optional_integer("max_concurrency", max_concurrency, most=MAX_COUNT) is None and not limits:
            raise ValueError("a RatePool needs a Limit or max_concurrency")
        object.__setattr__(self, "limits", limits)
        object.__setattr__(self, "max_concurrency", max_concurrency)


@dataclass(frozen=True)
class CallQueue:
    """One kind of call on a pool.

    :param pool: The name of the pool that the calls draw on.
    :param order: Waiting calls with a lower order go first.
    :param timeout: The longest wait for a slot, after which ``RateLimitTimeout`` is raised.
    :param total_timeout: The longest time for the wait and the call together. The call then runs on a helper thread.
    :param share: The part of each limit that this queue may use, rounded down but at least one call.
    :param max_waiting: How many calls may wait in this process. The next gets ``QueueFull``.
    """

    pool: str
    _: KW_ONLY
    order: int = 1
    timeout: Duration | None = None
    total_timeout: Duration | None = None
    share: float = 1
    max_waiting: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "pool", checks.name("pool", self.pool))
        checks.integer("order", self.order, least=-(2**31), most=2**31 - 1)
        checks.store_seconds(self, "timeout", zero=True, optional=True)
        checks.store_seconds(self, "total_timeout", optional=True)
        checks.optional_integer("max_waiting", self.max_waiting, least=0)
        if isinstance(self.share, bool) or not isinstance(self.share, (int, float)):
            raise TypeError(f"share must be a number, not {type(self.share).__name__}")
        if not 0 < self.share <= 1:
            raise ValueError(f"share must be more than 0 and at most 1, not {self.share!r}")
