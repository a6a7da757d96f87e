"""Who goes next, and when. Pure: handed the time, and without threads.

Each key of a pool has a gate. Calls stand before it by order and then by arrival. The first one holds up the rest
until it fits, or cheap calls would starve a costly one. But a call that only its queue's share keeps back holds up
that queue alone, because the rest of the limit is meant for the others.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from wsqueue.limiter.clock import NEVER, SECOND
from wsqueue.limiter.windows import Log, Windows

#: The key of calls that name none. Pausing it pauses every key.
NO_KEY = ""


class Waiter:
    """A call, as far as its turn depends on it. ``share`` is empty if its queue may use all of each limit."""

    __slots__ = ("cost", "queue", "rank", "share")

    def __init__(self, queue: str, share: Windows, cost: int, rank: tuple[int, int]):
        self.queue = queue
        self.share = share
        self.cost = cost
        self.rank = rank  # the queue's order, and the number of the arrival

    def __lt__(self, other: Waiter) -> bool:
        return self.rank < other.rank


W = TypeVar("W", bound=Waiter)


class Lines(Generic[W]):
    """The calls that wait for one key: a line for each queue, and a heap that merges them."""

    __slots__ = ("lines",)

    def __init__(self) -> None:
        self.lines: dict[str, OrderedDict[W, None]] = {}

    def join(self, waiter: W) -> None:
        self.lines[waiter.queue] = line = self.lines.get(waiter.queue) or OrderedDict()
        line[waiter] = None

    def leave(self, waiter: W) -> bool:
        """Take it out of its line. Returns whether it stood there."""
        line = self.lines.get(waiter.queue)
        if line is None or waiter not in line:
            return False
        del line[waiter]
        if not line:
            del self.lines[waiter.queue]
        return True

    def heads(self) -> list[W]:
        return sorted(next(iter(line)) for line in self.lines.values())

    def in_turn(self) -> Iterator[W]:
        return iter(heapq.merge(*self.lines.values()))


class Gate(Lines[W]):
    """One key's copy of the pool's limits."""

    __slots__ = ("_pool", "log", "paused_until", "running", "shares")

    def __init__(self, pool: Gates[W]):
        super().__init__()
        self._pool = pool
        self.log = Log(pool.windows)
        self.shares: dict[str, Log] = {}
        self.running = 0  # counted only under a max_concurrency
        self.paused_until = 0

    def share_log(self, queue: str, share: Windows) -> Log:
        if queue not in self.shares:
            self.shares[queue] = Log(share)
        return self.shares[queue]

    def room(self, now: int) -> int:
        """The cost that could start now, shares aside."""
        pool = self._pool
        if now < self.paused_until or now < pool.keyless.paused_until or self.running >= pool.max_concurrency:
            return 0
        return self.log.room(now)

    def admits(self, waiter: W, now: int) -> bool:
        """Whether it can start now and still leave enough for each call ahead that is about to."""
        room = self.room(now)
        if not self.lines and not waiter.share:
            return waiter.cost <= room
        slots = self._pool.max_concurrency - self.running
        shares: dict[str, int] = {}
        for each in self.in_turn() if self.lines else (waiter,):
            if each.share:
                if each.queue not in shares:
                    shares[each.queue] = self.share_log(each.queue, each.share).room(now)
                shares[each.queue] -= each.cost
                if shares[each.queue] < 0:
                    if each.queue == waiter.queue:
                        break
                    continue
            room -= each.cost
            slots -= 1
            if room < 0 or slots < 0:
                break
            if each is waiter:
                return True
        return False

    def next_turn(self, now: int) -> tuple[W | None, int]:
        """The waiter that goes next unless something changes, and when."""
        turn: tuple[W | None, int] = None, NEVER
        if self.running >= self._pool.max_concurrency:
            return turn
        held_up = NEVER  # from when a better call stands in the way
        for head in self.heads():
            in_share = self._in_share(head, head.cost, now)
            at = max(in_share, self._opening(head.cost, now))
            if at < held_up:
                turn = head, at
            held_up = min(held_up, in_share)
        return turn

    def estimate(self, waiter: W, now: int) -> int:
        """About when the waiter's turn would come, after those of the calls ahead."""
        ahead = [each for line in self.lines.values() for each in line if each < waiter]
        own = waiter.cost + sum(each.cost for each in ahead if each.queue == waiter.queue)
        others = sum(each.cost for each in ahead if each.queue != waiter.queue and not each.share)
        return max(self._in_share(waiter, own, now), self._opening(own + others, now))

    def _in_share(self, waiter: W, cost: int, now: int) -> int:
        return self.share_log(waiter.queue, waiter.share).opening(cost, now) if waiter.share else now

    def _opening(self, cost: int, now: int) -> int:
        return max(self.log.opening(cost, now), self.paused_until, self._pool.keyless.paused_until)

    def charge(self, waiter: W, now: int) -> None:
        self.log.add(now, waiter.cost)
        if waiter.share:
            self.share_log(waiter.queue, waiter.share).add(now, waiter.cost)

    def idle(self, now: int) -> bool:
        """Whether a new gate would do just the same."""
        return not self.lines and not self.running and self.paused_until <= now and self.log.expired(now)


class Gates(Generic[W]):
    """The gates of one pool. Each is made when its key is used, and forgotten when it has fallen idle."""

    def __init__(self, windows: Windows, max_concurrency: int | None):
        self.windows = windows
        self.max_concurrency = max_concurrency or NEVER
        self.keyless: Gate[W] = Gate(self)
        self.keyed: dict[str, Gate[W]] = {}
        # At this pace a key that was used once is looked at five times, however many there are.
        self._sweep_interval = max(windows[-1].span // 4 if windows else 0, SECOND // 20)
        self._sweep_at = 0

    def __iter__(self) -> Iterator[Gate[W]]:
        yield self.keyless
        yield from self.keyed.values()

    def gate(self, key: str, now: int) -> Gate[W]:
        self.sweep(now)
        if key == NO_KEY:
            return self.keyless
        gate = self.keyed.get(key)
        if gate is None:
            gate = self.keyed[key] = Gate(self)
        return gate

    def sweep(self, now: int) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + self._sweep_interval
            # A new dict, because one never shrinks.
            self.keyed = {key: gate for key, gate in self.keyed.items() if not gate.idle(now)}
