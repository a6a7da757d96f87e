"""The pure core, on a clock that is only a number."""

from wsqueue import Limit, RatePool
from wsqueue.core.cron import Cron
from wsqueue.limiter.admission import PoolState, Waiter
from wsqueue.limiter.clock import SECOND
from wsqueue.limiter.keys import NO_KEY
from wsqueue.limiter.periods import Calendar
from wsqueue.limiter.rules import Rules, windows
from wsqueue.limiter.windows import MAX_OBSERVATIONS, GrantLog, Observation

HOUR = 3600 * SECOND


def log_of(*limits):
    """Each limit is a size and a span in nanoseconds."""
    limits = [Limit(size, per=span / SECOND) for size, span in limits]
    return GrantLog(windows(limits), Rules(limits, {}), Calendar(int))


def test_a_log_keeps_little_more_than_its_longest_window():
    log = log_of((10, 10), (100, 100))
    for now in range(10_000):
        log.add(now, 1)
        log.available(now)
        assert len(log) <= 135


def test_the_time_for_more_than_a_window_holds_counts_the_refills():
    log = log_of((2, 10))
    log.add(0, 1)
    log.add(3, 1)
    assert [log.available_at(cost, 5) for cost in range(1, 6)] == [10, 13, 20, 23, 30]


def test_endless_observations_take_bounded_room_and_each_still_holds_and_ends():
    log = log_of((10**6, 10))
    for now in range(100):
        log.observe(Observation(1000 + now, 50 + now, (now, 0)), now)
    assert len(log._observations) == MAX_OBSERVATIONS
    assert all(log.available(999 + now) <= 50 + now for now in range(100))
    assert (log.available(100), log.available(1099)) == (50, 10**6)


def test_a_share_is_rounded_down_but_never_to_nothing():
    limits = Limit(100, per=3), Limit(9, per=2), Limit(1)
    assert [window.size for window in windows(limits, 0.29)] == [29, 2, 1]


def test_only_idle_keys_are_forgotten():
    pool = PoolState(RatePool(Limit(1), Limit(1, unit="rows"), max_concurrency=1), {"q": 1}, Calendar(int))
    pool.state("spent long ago", 0).log.add(0, 1)
    pool.join(pool.state("waiting", 0), Waiter("q", 1, {"": 1}))
    pool.state("running", 0).running = 1
    pool.state("paused", 0).paused_until = 2 * SECOND
    pool.state("observed", 0).account.observe("rows", 0, 2 * SECOND, None, 0)
    pool.state("spent just now", 1).log.add(1, 1)
    pool.add_debt(pool.state("owing", 1), "q", {"rows": 1}, 1)
    pool.state(NO_KEY, SECOND)
    assert set(pool.keys) == {NO_KEY, "waiting", "running", "paused", "observed", "spent just now", "owing"}


def test_a_period_follows_the_wall_clock_through_a_sleep_and_ignores_a_small_step_back():
    offsets, daily = [0], Cron("0 0 * * *")
    calendar = Calendar(lambda: offsets[-1])
    assert calendar.current(daily, 23 * HOUR) == (0, 24 * HOUR)
    offsets.append(9 * HOUR)  # asleep until 08:00, while the monotonic clock stood still
    assert calendar.current(daily, 23 * HOUR + 5) == (23 * HOUR + 1, 39 * HOUR)
    assert calendar.current(daily, 39 * HOUR)[0] == 39 * HOUR
    offsets.append(9 * HOUR - SECOND)
    assert calendar.current(daily, 39 * HOUR + 1)[0] == 39 * HOUR
