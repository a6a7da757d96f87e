"""The limiter in one process, with real threads, mostly on a fake clock."""

import gc
import sys
import threading
import time
import tracemalloc
from contextlib import suppress

import pytest

from wsqueue import CallTimeout, Limit, RateLimiter, RateLimitTimeout, RatePool, Throttled
from wsqueue.limiter.backend import Backend
from wsqueue.limiter.clock import ClockCondition


def burst(limiter, queue="q", **options):
    """How many calls go before one is refused, in a queue that lets none wait."""
    count = 0
    with suppress(Throttled):
        while True:
            count += limiter.run(lambda: 1, queue, **options)
    return count


def test_racing_threads_get_exactly_the_limit(make, in_thread):
    limiter = make(RatePool(Limit(60_000, per=3600)), a={"timeout": 0}, b={"timeout": 0, "share": 0.25})
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        racers = [in_thread(burst, limiter, queue) for queue in "aabb"] + [in_thread(burst, limiter, "a", timeout=0)]
        counts = [racer.result(60) for racer in racers]
    finally:
        sys.setswitchinterval(interval)
    assert sum(counts) == limiter.stats()["granted"] == 60_000
    assert counts[2] + counts[3] <= 15_000


@pytest.mark.parametrize("stop", [lambda limiter: limiter.pause("api", 1), RateLimiter.close])
def test_a_pause_or_a_close_stops_calls_that_were_known_to_fit(make, clock, stop):
    limiter = make(RatePool(Limit(1000)), clock=clock, q={"timeout": 0})
    limiter.run(int, "q")
    stop(limiter)
    assert burst(limiter) == 0


def test_idling_earns_no_extra_burst_and_the_window_slides(make, clock):
    limiter = make(RatePool(Limit(10)), clock=clock, q={"timeout": 0})
    limiter.run(int, "q")
    clock.advance(1000.7)
    assert burst(limiter) == 10
    clock.advance(0.999_999_999)
    assert burst(limiter) == 0
    clock.advance(0.000_000_001)
    assert burst(limiter) == 10


def test_a_costly_call_is_not_starved_by_cheap_ones(make, clock, in_thread):
    limiter = make(RatePool(Limit(10, per=10)), clock=clock)
    for _ in range(10):
        limiter.run(int, "q")
        clock.advance(1)
    costly = in_thread(limiter.run, lambda: "ran", "q", cost=10)
    clock.wait_for_calls(1)
    for _ in range(9):
        assert burst(limiter, timeout=0) == 0
        clock.advance(1)
    assert costly.result(20) == "ran"


def test_a_call_that_only_its_share_held_back_goes_when_that_opens(make, clock, in_thread):
    limiter = make(RatePool(Limit(4, per=10)), clock=clock, capped={"share": 0.25}, big={"order": 2})
    limiter.run(int, "capped")
    clock.advance(5)
    limiter.run(int, "big")
    big = in_thread(limiter.run, int, "big", cost=4)
    capped = in_thread(limiter.run, int, "capped")
    clock.wait_for_calls(2)
    clock.advance(5)
    capped.result(20)
    clock.advance(9.9)
    assert limiter.stats()["queues.big.waiting"] == 1
    clock.advance(0.1)
    big.result(20)


def test_a_grant_wakes_one_thread_not_all(make, clock, in_thread, monkeypatch):
    limiter = make(RatePool(Limit(1)), clock=clock)
    limiter.run(int, "q")
    for _ in range(100):
        in_thread(limiter.run, int, "q")
    clock.wait_for_calls(100)
    woken, sleep = set(), Backend._sleep
    monkeypatch.setattr(Backend, "_sleep", lambda backend, call, until: woken.add(call) or sleep(backend, call, until))
    clock.advance(1)
    assert limiter.stats()["granted"] == 2
    assert len(woken) == 1  # the next in line, to time its own turn


def test_calls_whose_turn_comes_at_their_timeout_all_go(make, clock, in_thread):
    limiter = make(RatePool(Limit(20)), clock=clock, q={"timeout": 1})
    limiter.run(int, "q", cost=20)
    calls = [in_thread(limiter.run, int, "q") for _ in range(25)]
    clock.wait_for_calls(25)
    clock.advance(1)
    assert sum(call.exception(20) is None for call in calls) == 20


def test_retry_after_allows_for_the_calls_ahead(make, clock, in_thread):
    limiter = make(RatePool(Limit(2, per=10)), clock=clock)
    limiter.run(int, "q", cost=2)
    for _ in range(4):
        in_thread(limiter.run, int, "q")
    clock.wait_for_calls(4)
    with pytest.raises(RateLimitTimeout) as caught:
        limiter.run(int, "q", timeout=0)
    assert caught.value.retry_after == 30


def test_total_timeout_counts_the_wait_and_the_call_together(make, clock, in_thread):
    limiter = make(RatePool(Limit(1, per=6)), clock=clock, q={"total_timeout": 10})
    limiter.run(int, "q")
    done = threading.Event()
    call = in_thread(limiter.run, done.wait, "q")
    clock.wait_for_calls(1)
    clock.advance(9.9)
    clock.wait_for_calls(1)
    assert not call.done()
    clock.advance(0.1)
    assert isinstance(call.exception(20), CallTimeout)
    done.set()


def test_real_time_holds_calls_back_for_the_whole_window(make, in_thread, monkeypatch):
    sleeps, sleep = [], ClockCondition.wait_until
    monkeypatch.setattr(ClockCondition, "wait_until", lambda self, until: sleeps.append(until) or sleep(self, until))
    limiter = make(RatePool(Limit(10, per=0.05)))
    now = time.monotonic_ns
    start = now()
    times = sorted(call.result(20) for call in [in_thread(limiter.run, now, "q") for _ in range(50)])
    assert all(at - start >= number // 10 * 50_000_000 for number, at in enumerate(times))
    assert len(sleeps) <= 150  # nobody spins


def test_memory_follows_the_grants_inside_a_window_and_used_keys_do_not_stay(make, clock):
    limiter = make(RatePool(Limit(10**9)), clock=clock)

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = held()
        for number in range(5000):
            limiter.run(int, "q", key=number)
        assert held() - before > 1_000_000
        for _ in range(100):
            clock.advance(1)
            for _ in range(300):
                limiter.run(int, "q")
        assert held() - before < 100_000
    finally:
        tracemalloc.stop()
    assert limiter.stats()["keys"] == 0


def test_a_notebook_shows_the_queues_with_their_names_as_text(make):
    html = make(RatePool(Limit(1)), **{"<web>": {}})._repr_html_()
    assert "&lt;web&gt;" in html and "<web>" not in html


def test_a_call_with_a_key_keeps_to_its_share_its_turn_and_a_close(make, clock, in_thread):
    limiter = make(RatePool(Limit(4)), clock=clock, q={"timeout": 0}, half={"timeout": 0, "share": 0.5})
    assert [burst(limiter, queue, key="a") for queue in ("half", "q")] == [2, 2]
    limiter.run(int, "q", key="b")
    costly = in_thread(limiter.run, lambda: "first", "q", key="b", cost=4, timeout=None)
    clock.wait_for_calls(1)
    assert burst(limiter, key="b") == 0
    clock.advance(1)
    assert (costly.result(10), limiter.stats()["granted"]) == ("first", 6)
    limiter.close()
    assert burst(limiter, key="c") == 0
