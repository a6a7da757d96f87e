"""The limiter's rules, written as plainly and as slowly as possible, for the real thing to be checked against.

Time is counted in ticks of a minute. Whatever lasts ends in the middle of a tick, so that the few milliseconds by which
a shared pool dates its grants ahead make no difference.
"""

import itertools
from dataclasses import dataclass, field

from hypothesis import strategies as st

from wsqueue import CallQueue, Limit, RatePool

TICK = 60
ORDERS = {"web": 1, "mail": 2, "bulk": 2, "idle": 3}
SHARES = {"web": 1, "mail": 0.5, "bulk": 1, "idle": 0.5}
KEYS = (None, "a", "b")
NONE = st.none()


def lasting(ticks):
    return ticks * TICK - TICK / 2


def queues(pool, **options):
    return {name: CallQueue(pool, order=ORDERS[name], share=SHARES[name], **options) for name in ORDERS}


def limits(all_keys, scale=1):
    times = st.builds(lambda ticks: {"per": lasting(ticks)}, st.integers(1, 12))
    times |= st.sampled_from([3, 5]).map(lambda ticks: {"resets": f"*/{ticks} * * * *"})
    limit = st.builds(
        lambda count, unit, all_keys, time: Limit(count * scale, unit=unit, all_keys=all_keys, **time),
        *(st.integers(4, 9), st.sampled_from([None, "tokens"]), all_keys, times),
    )
    return st.lists(limit, min_size=1, max_size=3)


@st.composite
def pools(draw, scale=1, max_concurrency=NONE):
    """The last limit is never reached. It makes the pool keep the history that any replacement needs."""
    drawn = draw(limits(st.booleans(), scale))
    return RatePool(*drawn, Limit(10**6, per=lasting(13)), max_concurrency=draw(max_concurrency))


keys = st.sampled_from(KEYS)
arrivals = st.tuples(keys, st.sampled_from(sorted(ORDERS)), st.integers(0, 4))


@dataclass(eq=False)
class Call:
    key: str | None
    queue: str
    cost: dict  # by unit, with "" for the limits that have none
    number: int  # its place among all that has happened
    time: int | None = None  # of its grant


@dataclass
class Model:
    pool: RatePool
    grants: list = field(default_factory=list)
    replaced: dict = field(default_factory=dict)  # limits by key
    observed: list = field(default_factory=list)  # of (key, unit, remaining, until, number)
    paused: dict = field(default_factory=dict)
    running: dict = field(default_factory=lambda: dict.fromkeys(KEYS, 0))
    served: dict = field(default_factory=dict)
    numbers: itertools.count = field(default_factory=itertools.count)

    @property
    def has_units(self):
        return any(limit.unit for limit in self.pool.limits)

    def call(self, key, queue, amount):
        cost = {"": 1, "tokens": amount} if self.has_units else {"": max(1, amount)}
        return Call(key, queue, cost, next(self.numbers))

    def usable(self, limits):
        """Those that may replace the pool's."""
        return [limit for limit in limits if self.has_units or not limit.unit] or [Limit(5, per=lasting(4))]

    def limits(self, key, all_keys):
        of_pool = self.replaced.get(None) or self.pool.limits
        found = of_pool if all_keys else self.replaced.get(key) or of_pool
        return [limit for limit in found if limit.all_keys == all_keys]

    def can_ever_fit(self, call):
        limits = self.limits(call.key, False) + self.limits(call.key, True)
        return all(call.cost[limit.unit or ""] <= int(limit.count * SHARES[call.queue]) for limit in limits)

    def within(self, call, now, grants, *, all_keys, share):
        if share and SHARES[call.queue] == 1:
            return True
        for limit in self.limits(call.key, all_keys):
            start = now - (now % int(limit.resets.split()[0][2:]) if limit.resets else limit.per / TICK)
            counted = [
                grant
                for grant in grants
                if grant.time >= start
                and (all_keys or grant.key == call.key)
                and (not share or grant.queue == call.queue)
            ]
            used = sum(each.cost.get(limit.unit or "", 0) for each in [call, *counted])
            if used > int(limit.count * (SHARES[call.queue] if share else 1)):
                return False
        return True

    def key_allows(self, call, now, grants, starting):
        for key, unit, remaining, until, number in self.observed:
            since = [grant for grant in grants if grant.key == key and grant.number > number]
            if key == call.key and now < until and sum(each.cost.get(unit, 0) for each in [call, *since]) > remaining:
                return False
        return (
            now >= max(self.paused.get(None, 0), self.paused.get(call.key, 0))
            and self.running[call.key] + starting < (self.pool.max_concurrency or 1000)
            and self.within(call, now, grants, all_keys=False, share=False)
        )

    def serve(self, calls, now):
        """The waiting calls that may start now, in their order."""
        calls, grants, started = list(calls), self.grants.copy(), []
        served = dict(self.served) if self.limits(None, True) else {}
        blocked_keys, blocked_queues = set(), set()
        while calls:
            call = min(calls, key=lambda c: (ORDERS[c.queue], max(c.number, served.get(c.key, -1)), c.number))
            if not self.within(call, now, grants, all_keys=False, share=True) or call.key in blocked_keys:
                pass
            elif not self.key_allows(call, now, grants, sum(each.key == call.key for each in started)):
                blocked_keys.add(call.key)
            elif call.queue in blocked_queues or not self.within(call, now, grants, all_keys=True, share=True):
                blocked_queues.add(call.queue)
            elif not self.within(call, now, grants, all_keys=True, share=False):
                break
            else:
                started.append(call)
                calls.remove(call)
                grants.append(Call(call.key, call.queue, call.cost, next(self.numbers), now))
                if self.limits(None, True):
                    served[call.key] = grants[-1].number
                continue
            calls = [each for each in calls if (each.key, each.queue) != (call.key, call.queue)]
        return started

    def grant(self, call, now):
        """Returns the list of the call's charges."""
        self.grants.append(Call(call.key, call.queue, dict(call.cost), next(self.numbers), now))
        self.served[call.key] = self.grants[-1].number
        self.running[call.key] += self.pool.max_concurrency is not None
        return [self.grants[-1]]

    def settle(self, charges, tokens, now):
        owed = tokens - sum(charge.cost["tokens"] for charge in charges)
        if owed > 0:
            charges.append(Call(charges[0].key, charges[0].queue, {"tokens": owed}, next(self.numbers), now))
            self.grants.append(charges[-1])
        for charge in reversed(charges):
            less = max(0, min(-owed, charge.cost["tokens"]))
            charge.cost["tokens"] -= less
            owed += less

    def observe(self, key, unit, remaining, until):
        self.observed.append((key, unit or "", remaining, until, next(self.numbers)))

    def pause(self, key, until):
        if until is None:
            self.observed = [each for each in self.observed if each[0] != key]
        self.paused[key] = 0 if until is None else max(until, self.paused.get(key, 0))
