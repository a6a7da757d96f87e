"""Both backends against the model: through the public interface, and then with calls that wait."""

import itertools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.limiter import model
from tests.limiter.model import TICK, lasting
from wsqueue import RateLimiter, RateLimitTimeout
from wsqueue.limiter.admission import PoolState, Waiter
from wsqueue.limiter.clock import SECOND, nanoseconds
from wsqueue.limiter.keys import digest
from wsqueue.limiter.periods import Calendar
from wsqueue.limiter.postgres import admin
from wsqueue.limiter.postgres.sync import SharedCall, SyncState
from wsqueue.limiter.rules import WHOLE
from wsqueue.limiter.windows import MAX_OBSERVATIONS
from wsqueue.testing import FakeClock

names = (f"pool {number}" for number in itertools.count())
small = st.integers(1, 6)


def step(name, *values):
    return st.tuples(st.just(name), st.tuples(*values))


def steps(*kinds, most=30):
    return st.lists(st.sampled_from(kinds).flatmap(lambda kind: kind), min_size=most // 2, max_size=most)


passing = step("advance", st.integers(1, 3))
observing = step("observe", model.keys, st.booleans(), st.integers(0, 9), small)
pausing = step("pause", model.keys, st.none() | st.integers(1, 2))
replacing = step("set_limits", st.none(), st.none() | model.limits(st.booleans(), scale=2)) | step(
    "set_limits", st.sampled_from(["a", "b"]), st.none() | model.limits(st.just(False), scale=2)
)


class DatabaseClock:
    """Stands still between the moves of a test."""

    def __init__(self, database):
        self.query, self.microseconds = database.query, 1_800_000_000 * 10**6
        self.query(
            "CREATE TABLE wsqueue.clock AS SELECT 0::bigint AS now;"
            " CREATE OR REPLACE FUNCTION wsqueue.limiter_now() RETURNS bigint LANGUAGE sql AS 'TABLE wsqueue.clock'"
        )

    def advance(self, seconds):
        self.microseconds += round(seconds * 10**6)
        self.query("UPDATE wsqueue.clock SET now = %s", [self.microseconds])

    def restart(self):
        """Go on to the next full hour, where all periods begin."""
        self.advance(3600 - self.microseconds % (3600 * 10**6) / 10**6)


@pytest.fixture
def database_clock(broker):
    return DatabaseClock(broker.database)


class Calls:
    """Calls that never wait, and all that a user can do between them. The limiters take turns."""

    def __init__(self, name, pool, limiters, clock):
        self.name, self.limiters, self.clock = name, itertools.cycle(limiters), clock
        self.model, self.now, self.grants = model.Model(pool), 0, []

    def advance(self, ticks):
        self.now += ticks
        self.clock.advance(ticks * TICK)

    def call(self, arrival, times):
        for number in range(times):
            call, limiter = self.model.call(*arrival), next(self.limiters)
            options = {
                "key": call.key,
                "cost": {"tokens": call.cost["tokens"]} if self.model.has_units else call.cost[""],
            }
            try:
                if number % 2:
                    grant = limiter.run(lambda: None, call.queue, **options)
                else:
                    with limiter.slot(call.queue, **options) as grant:
                        pass
            except ValueError:
                assert not self.model.can_ever_fit(call)
                return
            except RateLimitTimeout:
                assert self.model.can_ever_fit(call) and not self.model.serve([call], self.now)
                return
            assert self.model.serve([call], self.now)
            charges = self.model.grant(call, self.now)
            self.grants += [(grant, charges)] if grant else []

    def settle(self, back, tokens):
        if self.grants and self.model.has_units:
            grant, charges = self.grants[-1 - back % len(self.grants)]
            grant.settle(tokens=tokens)
            self.model.settle(charges, tokens, self.now)

    def observe(self, key, in_tokens, remaining, ticks):
        if len(self.model.observed) < MAX_OBSERVATIONS:
            unit = "tokens" if in_tokens and self.model.has_units else None
            next(self.limiters).observe(self.name, remaining, lasting(ticks), key=key, unit=unit)
            self.model.observe(key, unit, remaining, self.now + ticks)

    def pause(self, key, ticks):
        limiter = next(self.limiters)
        limiter.pause(self.name, lasting(ticks), key) if ticks else limiter.resume(self.name, key)
        self.model.pause(key, ticks and self.now + ticks)

    def set_limits(self, key, limits):
        limiter = next(self.limiters)
        limits = self.model.replaced[key] = limits and self.model.usable(limits)
        limiter.set_limits(self.name, *limits, key=key) if limits else limiter.reset_limits(self.name, key)


calling, settling = step("call", model.arrivals, small), step("settle", st.integers(0, 5), st.integers(0, 9))
uses = steps(*[calling] * 5, *[settling] * 2, *[passing] * 2, observing, pausing, replacing, most=40)


@settings(max_examples=300)
@given(model.pools(scale=2), uses)
def test_a_local_limiter_grants_just_what_the_rules_allow(pool, uses):
    clock = FakeClock()
    run = Calls("api", pool, [RateLimiter({"api": pool}, model.queues("api", timeout=0), clock=clock)], clock)
    for what, values in uses:
        getattr(run, what)(*values)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(model.pools(scale=2), uses)
def test_two_shared_limiters_grant_just_what_the_rules_allow(
    broker, database_clock, slow_database, monkeypatch, pool, uses
):
    monkeypatch.setattr(SyncState, "start", lambda state, call, *_: setattr(call, "grant", None))  # none starts late
    name = next(names)
    database_clock.restart()
    one, two = (RateLimiter({name: pool}, model.queues(name, timeout=0), broker=broker) for _ in "12")
    with one, two:
        run = Calls(name, pool, [one, two], database_clock)
        for what, values in uses:
            getattr(run, what)(*values)


class Lines:
    """Calls that wait. A subclass drives a backend's pure part, and checks it against the model in :meth:`serve`."""

    def __init__(self, pool):
        self.model, self.now = model.Model(pool), 0
        self.waiting = {}  # the backend's waiter for each call of the model

    def arrive(self, arrivals, process):
        for arrival in arrivals:
            if self.model.can_ever_fit(call := self.model.call(*arrival)):
                self.waiting[call] = self.join(call, process)
        self.serve(process)

    def give_up(self, index):
        if self.waiting:
            call = list(self.waiting)[index % len(self.waiting)]
            self.leave(call, self.waiting.pop(call))


class LocalLines(Lines):
    def __init__(self, pool):
        super().__init__(pool)
        self.pool = PoolState(pool, model.SHARES, Calendar(lambda: 0))

    @property
    def time(self):
        return self.now * TICK * SECOND

    def state(self, key):
        return self.pool.state(key or "", self.time)

    def join(self, call, process):
        waiter = Waiter(call.queue, model.ORDERS[call.queue], call.cost)
        self.pool.join(self.state(call.key), waiter)
        return waiter

    def leave(self, call, waiter):
        self.pool.leave(self.state(call.key), waiter)

    def advance(self, ticks):
        self.now += ticks

    def finish(self, key):
        self.state(key).running = self.model.running[key] = 0

    def observe(self, key, in_tokens, remaining, ticks):
        unit = "tokens" if in_tokens and self.model.has_units else ""
        self.state(key).account.observe(unit, remaining, self.time + nanoseconds(lasting(ticks)), None, self.time)
        self.model.observe(key, unit, remaining, self.now + ticks)

    def set_limits(self, key, limits):
        limits = self.model.replaced[key] = limits and self.model.usable(limits)
        if self.pool.all_keys is None:
            self.model.served.clear()  # turns are kept from the first limit over all keys on
        self.pool.set_limits(key or "", limits, self.time)
        for call in [call for call in self.waiting if not self.model.can_ever_fit(call)]:
            self.leave(call, self.waiting.pop(call))

    def serve(self, process=None):
        for key in model.KEYS:
            while self.serve_one(key):
                pass

    def serve_one(self, key):
        line = [call for call in self.waiting if call.key == key or self.model.limits(None, True)]
        admitted = {call for call in line if self.pool.admits(self.state(call.key), self.waiting[call], self.time)}
        assert admitted == set(self.model.serve(line, self.now))
        waiter, at = self.pool.next_turn(self.state(key), self.time)
        # Nobody goes early or out of turn, and nobody waits who could go. Periods end at a tick, all else before it.
        tick = -(-at // (TICK * SECOND))
        assert not any(self.model.serve(line, now) for now in range(self.now, min(tick, self.now + 14)))
        limits = [
            limit for each in model.KEYS for limit in self.model.limits(each, False) + self.model.limits(each, True)
        ]
        if waiter is None or (at % (TICK * SECOND) and any(limit.resets for limit in limits)):
            return False  # the model cannot tell the middle of a tick from the end of a period just after it
        call = self.model.serve(line, tick)[0]
        assert self.waiting[call] is waiter
        if tick > self.now:
            return False
        state = self.state(call.key)
        state.account.add_to(WHOLE, call.cost, self.time)
        self.pool.add_to_share_and_common(state, call.queue, call.cost, self.time)
        state.running += self.model.pool.max_concurrency is not None
        self.model.grant(call, self.now)
        self.leave(call, self.waiting.pop(call))
        return True


arriving = step("arrive", st.lists(model.arrivals, min_size=1, max_size=6), st.integers(0, 1))
giving_up, finishing = step("give_up", small), step("finish", model.keys)
crowded_pools = model.pools(max_concurrency=st.none() | st.integers(1, 4))
comings = [arriving] * 3 + [passing] * 3 + [giving_up, finishing, observing]


@settings(max_examples=120)
@given(crowded_pools, steps(*comings, replacing, most=20))
def test_local_calls_go_exactly_when_and_in_the_order_that_the_rules_say(pool, steps):
    run = LocalLines(pool)
    for what, values in steps:
        getattr(run, what)(*values)
        run.serve()


class SharedLines(Lines):
    """Two processes without their threads. Each event takes a millisecond, which gives arrivals and grants an order."""

    def __init__(self, pool, broker, clock):
        super().__init__(pool)
        self.name, self.database, self.clock, self.time = next(names), broker.database, clock, 0
        clock.restart()
        self.queues = RateLimiter({self.name: pool}, model.queues(self.name))._queue_states
        self.states = [SyncState(self.name, pool, model.SHARES, 0) for _ in range(2)]
        self.running = []

    def wait(self, seconds):
        self.time += nanoseconds(seconds)
        self.clock.advance(seconds)

    def join(self, call, process):
        self.wait(0.001)
        waiter = SharedCall(self.queues[call.queue], call.cost, digest(call.key), self.time, None)
        self.states[process].join(waiter, self.time)
        return process, waiter

    def leave(self, call, entry):
        self.states[entry[0]].release(entry[1])
        self.serve(entry[0])

    def advance(self, ticks):
        self.now += ticks
        self.wait(ticks * TICK)

    def finish(self, key):
        for entry in [entry for entry in self.running if entry[0].key == key]:
            self.running.remove(entry)
            self.model.running[key] -= self.model.pool.max_concurrency is not None
            self.leave(*entry)

    def observe(self, key, in_tokens, remaining, ticks):
        unit = "tokens" if in_tokens and self.model.has_units else ""
        reports = json.dumps([[unit, remaining, int(lasting(ticks) * 10**6), None]])
        sql = "SELECT wsqueue.limiter_observe(wsqueue.limiter_lock(%s), %s, %s, wsqueue.limiter_now())"
        self.database.query(sql, (self.name, digest(key), reports))
        self.model.observe(key, unit, remaining, self.now + ticks)

    def set_limits(self, key, limits):
        self.model.replaced[key] = self.model.usable(limits)
        admin.store_limits(self.database, self.name, digest(key), self.model.replaced[key], None)

    def serve(self, process):
        """Everybody is served by the rules, but the other process's calls only have room left for them."""
        state = self.states[process]
        self.wait(0.001)
        for _ in range(4):  # until it has learnt the time and the limits
            state.retry_now()
            sync = state.begin(self.time)
            [(answer,)] = self.database.query("SELECT wsqueue.limiter_sync(%s, %s)", (self.name, json.dumps(sync.body)))
            stale = len(answer["keys"]) + len(answer["at_once"]) < len(sync.requests)
            state.answered(sync, answer, self.time, listening=False)
            if not stale:
                break
        expected = [call for call in self.model.serve(self.waiting, self.now) if self.waiting[call][0] == process]
        assert not stale and set(expected) == {call for call, (_, waiter) in self.waiting.items() if waiter.grant}
        for call in expected:
            self.model.grant(call, self.now)
            self.running.append((call, entry := self.waiting.pop(call)))
            state.start(entry[1], entry[1].grant, self.time)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(crowded_pools, st.none() | model.limits(st.just(False)), steps(*comings, most=16))
def test_the_calls_of_two_processes_are_served_as_one_line(broker, database_clock, pool, of_a, steps):
    run = SharedLines(pool, broker, database_clock)
    if of_a:
        run.set_limits("a", of_a)
        for state in run.states:  # or its first sync would decide the other keys before this one
            state.limits.learn({digest("a"): admin.pools(broker.database, run.name, "a")[0].of_key})
    for what, values in steps:
        getattr(run, what)(*values)
        for process in (0, 1):
            run.serve(process)
