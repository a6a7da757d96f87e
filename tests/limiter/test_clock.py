"""The fake clock that users' tests get."""

import pytest

from wsqueue import Limit, RateLimitTimeout, RatePool


def test_advancing_serves_each_waiting_call_at_its_own_time(make, clock, in_thread):
    limiter = make(RatePool(Limit(2, per=60)), clock=clock)
    limiter.run(int, "q", cost=2)
    calls = [in_thread(limiter.run, lambda: 1, "q") for _ in range(20)]
    clock.wait_for_calls(20)
    clock.advance(299)
    assert (limiter.stats()["granted"], clock.waiting) == (1 + 8, 12)
    clock.advance(301)
    assert sum(call.result(20) for call in calls) == 20
    assert limiter.stats()["wait_time"] == 2 * sum(range(60, 601, 60))


def test_timeouts_and_pauses_go_by_it(make, clock, in_thread):
    limiter = make(RatePool(Limit(5)), clock=clock)
    limiter.pause("api", 3600)
    hasty, patient = in_thread(limiter.run, pytest.fail, "q", timeout=600), in_thread(limiter.run, clock.time, "q")
    clock.wait_for_calls(2)
    clock.advance(3600)
    assert isinstance(hasty.exception(20), RateLimitTimeout)
    assert hasty.exception().retry_after == 3000
    assert patient.result(20) == 3600


def test_small_steps_add_up_exactly(make, clock):
    limiter = make(RatePool(Limit(1)), clock=clock, q={"timeout": 0})
    limiter.run(int, "q")
    for _ in range(10):
        clock.advance(0.1)
    assert limiter.run(clock.time, "q") == 1


def test_it_never_goes_back_and_says_when_calls_do_not_come(clock):
    with pytest.raises(ValueError, match="seconds"):
        clock.advance(-1)
    with pytest.raises(TimeoutError, match="0 calls are waiting"):
        clock.wait_for_calls(1, timeout=0.01)
