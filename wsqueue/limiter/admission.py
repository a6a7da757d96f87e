"""Which waiting call goes next, and when. Pure: handed the time, and without threads.

Each key of a pool has its own state. Its calls wait by their queue's order and then by arrival. The first one blocks
the rest until it fits, or cheap calls would starve a costly one. But a call that only its queue's share holds back
blocks that queue alone, because the rest of the limit is meant for the others.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from wsqueue.limiter.clock import NEVER, SECOND
from wsqueue.limiter.windows import GrantLog, Windows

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


class WaitLines(Generic[W]):
    """The calls that wait for one key: a FIFO line for each queue, and a heap that merges them."""

    __slots__ = ("lines",)

    def __init__(self) -> None:
        self.lines: dict[str, OrderedDict[W, None]] = {}

    def join(self, waiter: W) -> None:
        self.lines[waiter.queue] = line = self.lines.get(waiter.queue) or OrderedDict()
        line[waiter] = None

    def leave(self, waiter: W) -> bool:
        """Take the waiter out of its line. Returns whether it was in it."""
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


class KeyState(WaitLines[W]):
    """One key's copy of the pool's limits: its grants, its pause, and its running and waiting calls."""

    __slots__ = ("_pool", "log", "paused_until", "running", "shares")

    def __init__(self, pool: PoolState[W]):
        super().__init__()
        self._pool = pool
        self.log = GrantLog(pool.windows)
        self.shares: dict[str, GrantLog] = {}
        self.running = 0  # counted only under a max_concurrency
        self.paused_until = 0

    def share_log(self, queue: str, share: Windows) -> GrantLog:
        if queue not in self.shares:
            self.shares[queue] = GrantLog(share)
        return self.shares[queue]

    def available(self, now: int) -> int:
        """The cost that could start now, before shares and waiting calls are considered."""
        pool = self._pool
        if now < self.paused_until or now < pool.keyless.paused_until or self.running >= pool.max_concurrency:
            return 0
        return self.log.available(now)

    def admits(self, waiter: W, now: int) -> bool:
        """Whether a waiter can start now and still leave enough for each call ahead of it that can start too."""
        available = self.available(now)
        slots = self._pool.max_concurrency - self.running
        shares: dict[str, int] = {}
        for each in self.in_turn():
            if each.share:
                if each.queue not in shares:
                    shares[each.queue] = self.share_log(each.queue, each.share).available(now)
                shares[each.queue] -= each.cost
                if shares[each.queue] < 0:
                    if each.queue == waiter.queue:
                        break
                    continue
            available -= each.cost
            slots -= 1
            if available < 0 or slots < 0:
                break
            if each is waiter:
                return True
        return False

    def next_turn(self, now: int) -> tuple[W | None, int]:
        """The waiter that goes next unless something changes, and when."""
        turn: tuple[W | None, int] = None, NEVER
        if self.running >= self._pool.max_concurrency:
            return turn
        blocked_from = NEVER  # when a waiter of a better rank fits its share, and so blocks the ones behind it
        for head in self.heads():
            in_share = self._share_available_at(head, head.cost, now)
            at = max(in_share, self._available_at(head.cost, now))
            if at < blocked_from:
                turn = head, at
            blocked_from = min(blocked_from, in_share)
        return turn

    def estimate(self, waiter: W, now: int) -> int:
        """About when the waiter's turn would come, after those of the calls ahead."""
        ahead = [each for line in self.lines.values() for each in line if each < waiter]
        own = waiter.cost + sum(each.cost for each in ahead if each.queue == waiter.queue)
        others = sum(each.cost for each in ahead if each.queue != waiter.queue and not each.share)
        return max(self._share_available_at(waiter, own, now), self._available_at(own + others, now))

    def _share_available_at(self, waiter: W, cost: int, now: int) -> int:
        return self.share_log(waiter.queue, waiter.share).available_at(cost, now) if waiter.share else now

    def _available_at(self, cost: int, now: int) -> int:
        return max(self.log.available_at(cost, now), self.paused_until, self._pool.keyless.paused_until)

    def idle(self, now: int) -> bool:
        """Whether a new state would behave just the same."""
        return not self.lines and not self.running and self.paused_until <= now and self.log.expired(now)


class PoolState(Generic[W]):
    """The states of one pool's keys. Each is made when its key is used, and dropped when it has fallen idle."""

    def __init__(self, windows: Windows, max_concurrency: int | None):
        self.windows = windows
        self.max_concurrency = max_concurrency or NEVER
        self.keyless: KeyState[W] = KeyState(self)
        self.keys = {NO_KEY: self.keyless}
        # At this interval a key that was used once is examined five times, however many there are.
        self._sweep_interval = max(windows[-1].span // 4 if windows else 0, SECOND // 20)
        self._sweep_at = 0

    def state(self, key: str, now: int) -> KeyState[W]:
        self.sweep(now)
        state = self.keys.get(key)
        if state is None:
            state = self.keys[key] = KeyState(self)
        return state

    def affected_by(self, key: str, now: int) -> list[KeyState[W]]:
        """The states that a pause of that key holds back."""
        return list(self.keys.values()) if key == NO_KEY else [self.state(key, now)]

    def sweep(self, now: int) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + self._sweep_interval
            # A new dict, because one never shrinks.
            self.keys = {key: state for key, state in self.keys.items() if key == NO_KEY or not state.idle(now)}
