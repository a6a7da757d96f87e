"""Which waiting call goes next, and when. Pure: handed the time, and without threads.

Each key of a pool has its own state. Its calls wait by their queue's order and then by arrival. A call has up to four
tests to pass, and the first that it fails says whom it blocks, so that cheap calls cannot starve a costly one:

1. Its queue's share of the key's limits. It blocks only that queue of its key: the rest is meant for the others.
2. The key's limits, pause and slots. It blocks its key.
3. Its queue's share of the limits over all keys. It blocks that queue of every key.
4. The limits over all keys. It blocks every call.

Under limits over all keys, the keys take turns within an order: a call counts as having come no earlier than the last
grant of its key.
"""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from wsqueue.limiter.accounts import Account
from wsqueue.limiter.clock import NEVER, SECOND
from wsqueue.limiter.keys import NO_KEY, KeyId
from wsqueue.limiter.periods import Calendar
from wsqueue.limiter.rules import WHOLE, Cost, Rules, common, own, plus
from wsqueue.limiter.settings import Limit, RatePool, units_of
from wsqueue.limiter.windows import Mark

_arrivals = itertools.count()


class Waiter:
    """A call, as far as its turn depends on it."""

    __slots__ = ("cost", "queue", "rank")

    def __init__(self, queue: str, order: int, cost: Cost):
        self.queue = queue
        self.cost = cost
        self.rank = order, next(_arrivals)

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

    def in_turn(self) -> Iterator[W]:
        return iter(heapq.merge(*self.lines.values()))


class KeyState(WaitLines[W]):
    """One key's copy of the pool's limits: its grants, its pause, and its running and waiting calls."""

    __slots__ = ("account", "log", "paused_until", "running", "served")

    def __init__(self, account: Account):
        super().__init__()
        self.account = account
        self.log = account.log  # its ceiling is 0 whenever anything but the key's own logs could hold a call back
        self.running = 0  # counted only under a max_concurrency
        self.paused_until = 0
        self.served = -1  # the place of its last grant among the arrivals, if keys take turns

    def idle(self, now: int) -> bool:
        """Whether a new state would behave just the same."""
        return not self.lines and not self.running and self.paused_until <= now and self.account.expired(now)


class PoolState(Generic[W]):
    """The states of one pool's keys. Each is made when its key is used, and dropped when it has fallen idle."""

    def __init__(self, settings: RatePool, shares: Mapping[str, float], calendar: Calendar):
        self.max_concurrency = settings.max_concurrency or NEVER
        self._declared = settings.limits
        self._units = units_of(settings.limits)
        self._shares = shares = {queue: share for queue, share in shares.items() if share < 1}
        self._calendar = calendar
        self._rules = Rules(own(settings.limits), shares)
        self._key_rules: dict[KeyId, Rules] = {}  # of the keys that have limits of their own
        self.keyless: KeyState[W] = KeyState(Account(self._rules, self._units, calendar))
        self.keys: dict[KeyId, KeyState[W]] = {NO_KEY: self.keyless}
        self.waiting: dict[KeyState[W], None] = {}  # every key that has a waiting call
        self.all_keys: Account | None = None  # from when the pool first has a limit over all keys
        self._set_common(settings.limits, 0)
        self._sweep_at = 0

    def state(self, key: KeyId, now: int) -> KeyState[W]:
        self.sweep(now)
        state = self.keys.get(key)
        if state is None:
            account = Account(self._key_rules.get(key, self._rules), self._units, self._calendar)
            state = self.keys[key] = KeyState(account)
        return state

    def affected_by(self, key: KeyId, now: int) -> list[KeyState[W]]:
        """The states that a pause of that key holds back."""
        return list(self.keys.values()) if key == NO_KEY else [self.state(key, now)]

    def sweep(self, now: int) -> None:
        if now >= self._sweep_at:
            # At this interval a key that was used once is examined five times, however many there are.
            self._sweep_at = now + max(self._rules.span // 4, 60 * SECOND if self._rules.resets else SECOND // 20)
            # A new dict, because one never shrinks.
            self.keys = {key: state for key, state in self.keys.items() if key == NO_KEY or not state.idle(now)}

    def set_limits(self, key: KeyId, limits: Sequence[Limit] | None, now: int) -> None:
        """Replace the limits of a key or of the pool, or with None bring back those that were replaced."""
        if key == NO_KEY:
            self._rules = Rules(own(limits or self._declared), self._shares, own(self._declared))
            self._set_common(limits or self._declared, now)
            self._sweep_at = 0
        elif limits is None:
            self._key_rules.pop(key, None)
        else:
            self._key_rules[key] = Rules(limits, self._shares, [*own(self._declared), *self._rules.limits])
        for each in self.keys if key == NO_KEY else [key]:
            if (state := self.keys.get(each)) is not None:
                state.account.set_rules(self._key_rules.get(each, self._rules))

    def _set_common(self, limits: Sequence[Limit], now: int) -> None:
        rules = Rules(common(limits), self._shares, self._declared)
        if self.all_keys is not None:
            self.all_keys.set_rules(rules)
        elif rules.limits:
            account = Account(rules, self._units, self._calendar)
            account.adopt([state.account for state in self.keys.values()], now)
            self.all_keys = account

    def too_costly(self, state: KeyState[W], queue: str, cost: Cost) -> str | None:
        reason = state.account.rules.too_costly(queue, cost)
        return reason if reason or self.all_keys is None else self.all_keys.rules.too_costly(queue, cost)

    # Charging.

    def add_to_share_and_common(self, state: KeyState[W], queue: str, cost: Cost, now: int) -> None:
        """Record a grant in its queue's share and in the account of all keys. The caller charges the key's own logs."""
        if queue in self._shares:
            state.account.add_to(queue, cost, now)
        if self.all_keys is not None:
            self.all_keys.add(queue, cost, now)
            state.served = next(_arrivals)

    def add_debt(self, state: KeyState[W], queue: str, cost: Cost, now: int) -> Mark:
        for account in self._accounts(state):
            account.add(queue, cost, now)
        return now, state.log.total

    def refund(self, state: KeyState[W], queue: str, mark: Mark, cost: Cost, now: int) -> None:
        for account in self._accounts(state):
            account.refund(queue, mark, cost, now)

    def _accounts(self, state: KeyState[W]) -> list[Account]:
        return [state.account] if self.all_keys is None else [state.account, self.all_keys]

    # Waiting.

    def join(self, state: KeyState[W], waiter: W) -> None:
        state.log.ceiling = 0
        self.waiting[state] = None
        state.join(waiter)

    def leave(self, state: KeyState[W], waiter: W) -> None:
        state.leave(waiter)
        if not state.lines:
            self.waiting.pop(state, None)

    @property
    def takes_turns(self) -> bool:
        """Whether the keys' calls form one line."""
        return self.all_keys is not None and bool(self.all_keys.rules.limits)

    def is_free(self, state: KeyState[W], queue: str, cost: Cost, now: int) -> bool:
        """Whether a new call fits and has nobody to wait behind. This renews the ceilings of the key's logs."""
        if state.lines or now < state.paused_until or now < self.keyless.paused_until:
            return False
        if state.running >= self.max_concurrency:
            return False
        if self.all_keys is None:
            return state.account.fits(queue, cost, now)
        try:
            fits = state.account.fits(queue, cost, now)
        finally:
            state.log.ceiling = 0
        return fits and not self.waiting and self.all_keys.fits(queue, cost, now)

    def next_turn(self, state: KeyState[W], now: int) -> tuple[W | None, int]:
        """Of the calls in one line with that key's, the one that goes next unless something changes, and when."""
        heads = sorted(
            (_turn(head := next(iter(line)), each.served), head, each)
            for each in self._rivals(state)
            for line in each.lines.values()
        )
        passes: dict[W, tuple[int, ...]] = {}
        at = now
        while at < NEVER:
            blocks = _Blocks()
            changes = NEVER  # when the first of the tests that have failed so far will pass
            for _, head, each in heads:
                if head not in passes:
                    passes[head] = self._passes_at(each, head.queue, [head.cost] * 4, 1, now)
                if (retry_at := blocks.test(each, head.queue, passes[head], at)) is None:
                    return head, at
                changes = min(changes, retry_at)
                if blocks.everybody:
                    break
            at = changes
        return None, NEVER

    def admits(self, state: KeyState[W], waiter: W, now: int) -> bool:
        """Whether a waiter can start now and still leave enough for each call ahead of it that can start too."""
        if max(self._passes_at(state, waiter.queue, [waiter.cost] * 4, 1, now)) > now:
            return False
        lines = [(each, iter(line)) for each in self._rivals(state) for line in each.lines.values()]
        heads = [(_turn(head := next(line), each.served), head, each, line) for each, line in lines]
        heapq.heapify(heads)
        blocks = _Blocks()
        served: dict[KeyState[W], int] = {}
        starting: dict[KeyState[W], int] = {}
        ahead: dict[tuple[KeyState[W] | None, str], Cost] = {}
        while heads and not blocks.everybody:
            turn, head, each, line = heapq.heappop(heads)
            if turn == (current := _turn(head, served.get(each, each.served))):
                parts = (each, head.queue), (each, WHOLE), (None, head.queue), (None, WHOLE)
                costs = [plus(ahead.get(part, {}), head.cost) for part in parts]
                passes = self._passes_at(each, head.queue, costs, starting.get(each, 0) + 1, now)
                if blocks.test(each, head.queue, passes, now) is not None:
                    continue
                if head is waiter:
                    return True
                ahead.update(zip(parts, costs, strict=True))
                starting[each] = starting.get(each, 0) + 1
                if self.takes_turns:
                    served[each] = next(_arrivals)
                if (following := next(line, None)) is None:
                    continue
                head, current = following, _turn(following, served.get(each, each.served))
            heapq.heappush(heads, (current, head, each, line))
        return False

    def estimate(self, state: KeyState[W], waiter: W, now: int) -> int:
        """About when the waiter's turn would come, after those of its key's calls ahead."""
        in_queue = in_key = waiter.cost
        for queue, line in state.lines.items():
            if queue == waiter.queue or queue not in self._shares:
                for each in itertools.takewhile(lambda each: each < waiter, line):
                    in_key = plus(in_key, each.cost)
                    in_queue = plus(in_queue, each.cost) if queue == waiter.queue else in_queue
        # No clock can tell when a slot will come free.
        return max(self._passes_at(state, waiter.queue, [in_queue, in_key] * 2, -state.running, now))

    def _rivals(self, state: KeyState[W]) -> list[KeyState[W]]:
        return list(self.waiting) if self.takes_turns else [state]

    def _passes_at(self, state: KeyState[W], queue: str, costs: list[Cost], slots: int, now: int) -> tuple[int, ...]:
        """When each of the four tests will pass, for that test's cost."""
        account, all_keys = state.account, self.all_keys
        paused_until = max(state.paused_until, self.keyless.paused_until)
        no_slot = state.running + slots > self.max_concurrency
        return (
            account.available_at(queue, costs[0], now),
            NEVER if no_slot else max(account.available_at(WHOLE, costs[1], now), paused_until),
            now if all_keys is None else all_keys.available_at(queue, costs[2], now),
            now if all_keys is None else all_keys.available_at(WHOLE, costs[3], now),
        )


def _turn(waiter: Waiter, served: int) -> tuple[int, int, int]:
    order, arrival = waiter.rank
    return order, max(arrival, served), arrival


class _Blocks:
    """Whom the calls that were tested so far keep waiting."""

    def __init__(self) -> None:
        self.everybody = False
        self._keys: set[object] = set()
        self._queues: set[str] = set()

    def test(self, key: object, queue: str, passes_at: tuple[int, ...], now: int) -> int | None:
        """None if the next call goes. Else when the test that it fails will pass, or NEVER if another blocks it."""
        in_share, in_key, in_common_share, in_common = passes_at
        if in_share > now:
            return in_share
        if key in self._keys:
            return NEVER
        if in_key > now:
            self._keys.add(key)
            return in_key
        if queue in self._queues:
            return NEVER
        if in_common_share > now:
            self._queues.add(queue)
            return in_common_share
        self.everybody = in_common > now
        return in_common if self.everybody else None
