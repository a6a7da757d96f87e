"""The pure core, on a clock that is only a number."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.limiter import model
from wsqueue import Limit
from wsqueue.limiter.admission import NO_KEY, PoolState, Waiter
from wsqueue.limiter.clock import SECOND
from wsqueue.limiter.windows import GrantLog, Window, windows

steps = st.lists(
    st.tuples(st.just("arrive"), st.lists(model.arrivals, min_size=1, max_size=6))
    | st.tuples(st.sampled_from(["pass", "pass", "give up", "finish", "pause"]), st.integers(1, 6)),
    min_size=5,
    max_size=30,
)


class Simulation:
    """Drives a key's state and the model side by side, one tick at a time."""

    def __init__(self, windows, max_concurrency):
        self.state = PoolState(windows, max_concurrency).keyless
        self.model = model.Model(windows)
        self.max_concurrency = max_concurrency or 1000
        self.waiters = []
        self.numbers = itertools.count()
        self.now = 0

    def arrive(self, queue, cost):
        windows = self.model.windows
        rank = model.ORDERS[queue], next(self.numbers)
        waiter = Waiter(queue, model.share_of(queue, windows), model.capped_cost(queue, cost, windows), rank)
        self.waiters.append(waiter)
        self.state.join(waiter)

    def expected(self, now):
        if now < self.state.paused_until or self.state.running >= self.max_concurrency:
            return None
        return self.model.first(self.waiters, now)

    def serve(self):
        admitted = {waiter for waiter in self.waiters if self.state.admits(waiter, self.now)}
        served = set()
        while True:
            # The same call at the same tick: nobody goes early or out of turn, and nobody waits who could go.
            turns = ((self.expected(at), at) for at in range(self.now, self.now + 20))
            waiter, at = self.state.next_turn(self.now)
            assert (waiter, at if waiter else None) == next((turn for turn in turns if turn[0]), (None, None))
            if at > self.now:
                break
            self.state.log.add(self.now, waiter.cost)
            if waiter.share:
                self.state.share_log(waiter.queue, waiter.share).add(self.now, waiter.cost)
            self.state.running += 1
            self.model.grants.append((self.now, waiter.queue, waiter.cost))
            served.add(waiter)
            self.leave(waiter)
        assert admitted == served
        # Every limit has been charged for exactly the granted calls.
        available = self.state.log.available(self.now)
        assert self.model.fits(available, self.now) and not self.model.fits(available + 1, self.now)

    def leave(self, waiter):
        self.waiters.remove(waiter)
        assert self.state.leave(waiter)


@settings(max_examples=200)
@given(model.windows, st.none() | st.integers(1, 4), steps)
def test_calls_go_exactly_when_and_in_the_order_that_the_rules_say(windows, max_concurrency, steps):
    run = Simulation(windows, max_concurrency)
    for what, value in steps:
        if what == "arrive":
            for arrival in value:
                run.arrive(*arrival)
        elif what == "pass":
            run.now += value
        elif what == "give up" and run.waiters:
            run.leave(run.waiters[value % len(run.waiters)])
        elif what == "finish":
            run.state.running = max(0, run.state.running - value)
        elif what == "pause":
            run.state.paused_until = run.now + value
        run.serve()
    run.model.check()


def test_a_log_keeps_little_more_than_its_longest_window():
    log = GrantLog((Window(10, 10), Window(100, 100)))
    for now in range(10_000):
        log.add(now, 1)
        log.available(now)
        assert len(log) <= 135


def test_the_time_for_more_than_a_window_holds_counts_the_refills():
    log = GrantLog((Window(2, 10),))
    log.add(0, 1)
    log.add(3, 1)
    assert [log.available_at(cost, 5) for cost in range(1, 6)] == [10, 13, 20, 23, 30]


def test_a_share_is_rounded_down_but_never_to_nothing():
    limits = Limit(100, per=3), Limit(9, per=2), Limit(1)
    assert [window.size for window in windows(limits, 0.29)] == [1, 2, 29]


def test_only_idle_keys_are_forgotten():
    pool = PoolState((Window(1, SECOND),), 1)
    waiter = Waiter("q", (), 1, (1, 1))
    pool.state("spent long ago", 0).log.add(0, 1)
    pool.state("waiting", 0).join(waiter)
    pool.state("running", 0).running = 1
    pool.state("paused", 0).paused_until = 2 * SECOND
    pool.state("spent just now", 1).log.add(1, 1)
    pool.state(NO_KEY, SECOND)
    assert set(pool.keys) == {NO_KEY, "waiting", "running", "paused", "spent just now"}
