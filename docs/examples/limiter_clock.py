from concurrent.futures import ThreadPoolExecutor

from wsqueue import CallQueue, Limit, RateLimiter, RatePool
from wsqueue.testing import FakeClock


def test_the_second_report_waits_an_hour():
    clock = FakeClock()
    limiter = RateLimiter({"api": RatePool(Limit(1, per=3600))}, {"reports": CallQueue("api")}, clock=clock)
    with ThreadPoolExecutor() as threads, limiter:
        limiter.run(clock.time, "reports")
        second = threads.submit(limiter.run, clock.time, "reports")
        clock.wait_for_calls(1)
        clock.advance(3600)
        assert second.result(timeout=10) == 3600
