"""What users tell the limiter: limits, the pools that they guard, and the queues in which calls wait."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from wsqueue.core import checks

#: Leaves room for the running totals, which are 64-bit integers.
MAX_COUNT = 10**12


def amount(argument: str, value: object) -> int:
    """Accept a whole number of units, also one written as ``1e6``."""
    if isinstance(value, float):
        if not value.is_integer():
            raise ValueError(f"{argument} must be a whole number from 1 to {MAX_COUNT:,}, not {value!r}")
        value = int(value)
    return checks.integer(argument, value, most=MAX_COUNT)


@dataclass(frozen=True)
class Limit:
    """No span of ``per`` seconds holds more than ``count`` calls, or units of ``cost``."""

    count: int
    per: float = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", amount("count", self.count))
        checks.store_seconds(self, "per")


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
    timeout: float | None = None
    total_timeout: float | None = None
    share: float = 1
    max_waiting: int | None = None

    def __post_init__(self) -> None:
        checks.name("pool", self.pool)
        checks.integer("order", self.order, least=-(2**31), most=2**31 - 1)
        checks.store_seconds(self, "timeout", zero=True, optional=True)
        checks.store_seconds(self, "total_timeout", optional=True)
        checks.optional_integer("max_waiting", self.max_waiting, least=0)
        if isinstance(self.share, bool) or not isinstance(self.share, (int, float)):
            raise TypeError(f"share must be a number, not {type(self.share).__name__}")
        if not 0 < self.share <= 1:
            raise ValueError(f"share must be more than 0 and at most 1, not {self.share!r}")
