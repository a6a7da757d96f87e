"""The rate limiter beside limits, throttled-py and pyrate-limiter, and across processes.

``python -m benchmarks.limiter [free] [saturated] [shared] [size] [memory]``
"""

import gc
import multiprocessing
import statistics
import sys
import threading
import time
import tracemalloc
from bisect import bisect_left
from functools import partial
from itertools import pairwise, repeat

from wsqueue import Broker, CallQueue, Limit, RateLimiter, RatePool

UNREACHED = 10**9


def make(*limits, broker=None, pool="api"):
    return RateLimiter({pool: RatePool(*limits)}, {"q": CallQueue(pool)}, broker=broker)


def nothing():
    pass


def each(call, count):
    """The seconds that one ``call()`` takes."""
    start = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return (time.perf_counter() - start) / count


# The free path: seconds for a call that is far under its limit. Ours also calls a function; the peers only decide.


def free_wsqueue(count):
    limiter = make(Limit(UNREACHED))
    seconds = each(lambda: limiter.run(nothing, "q"), count)
    assert limiter.stats()["granted"] == count
    return seconds


def free_wsqueue_slot(count):
    limiter = make(Limit(UNREACHED))

    def call():
        with limiter.slot("q"):
            pass

    return each(call, count)


def free_wsqueue_decorator(count):
    return each(make(Limit(UNREACHED)).limited("q")(nothing), count)


def free_wsqueue_keyed(count):
    limiter = make(Limit(UNREACHED))
    return each(lambda: limiter.run(nothing, "q", key="tenant"), count)


def free_limits(count, strategy="fixed-window"):
    import limits

    limiter = limits.strategies.STRATEGIES[strategy](limits.storage.MemoryStorage())
    item = limits.RateLimitItemPerSecond(UNREACHED)
    return each(lambda: limiter.hit(item), count)


def free_throttled(count, using="fixed_window"):
    import throttled

    limiter = throttled.Throttled(
        key="q", using=using, quota=throttled.per_sec(UNREACHED), store=throttled.MemoryStore()
    )
    return each(lambda: limiter.limit(), count)


def free_pyrate(count):
    from pyrate_limiter import Duration, Limiter, Rate

    with Limiter(Rate(UNREACHED, Duration.SECOND)) as limiter:
        return each(lambda: limiter.try_acquire("q", blocking=False), count)


FREE = {
    "wsqueue": free_wsqueue,
    "wsqueue, slot()": free_wsqueue_slot,
    "wsqueue, decorator": free_wsqueue_decorator,
    "wsqueue, with a key": free_wsqueue_keyed,
    "limits, fixed window": free_limits,
    "limits, moving window": partial(free_limits, strategy="moving-window"),
    "throttled-py, fixed window": free_throttled,
    "throttled-py, GCRA": partial(free_throttled, using="gcra"),
    "pyrate-limiter": free_pyrate,
}


# Saturation: threads call as fast as they may, and note when each call began.


def hammer(acquire, threads, start, seconds):
    """For each thread, the times of its calls."""
    times = [[] for _ in range(threads)]

    def work(own):
        time.sleep(max(0, start - time.monotonic()))
        while time.monotonic() < start + seconds:
            acquire()
            own.append(time.monotonic())

    workers = [threading.Thread(target=work, args=(own,)) for own in times]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return times


def judge(times, rate, start, seconds):
    """``used`` is the pace kept up after the first burst, as a part of the limit."""
    times = [[at for at in own if at < start + seconds] for own in times]
    calls = sorted(at for own in times for at in own)
    periods = [later - earlier for earlier, later in zip(calls, calls[rate:], strict=False)]
    stops = [[start, *own, start + seconds] for own in times]
    return {
        "used": 1 / statistics.mean(periods),
        "fullest second": max(bisect_left(calls, at + 1) - index for index, at in enumerate(calls)),
        "shortest period": min(periods),
        "longest wait": max(b - a for own in stops for a, b in pairwise(own)),
        "fewest calls": min(map(len, times)),
    }


def saturated(acquire, rate, threads, seconds):
    start = time.monotonic() + 0.1
    return judge(hammer(acquire, threads, start, seconds), rate, start, seconds)


def saturated_wsqueue(rate=200, threads=32, seconds=4):
    return saturated(partial(make(Limit(rate)).run, nothing, "q"), rate, threads, seconds)


def saturated_throttled(rate=200, threads=32, seconds=4):
    import throttled

    limiter = throttled.Throttled(key="q", using="gcra", quota=throttled.per_sec(rate), timeout=60)
    return saturated(limiter.limit, rate, threads, seconds)


def saturated_pyrate(rate=200, threads=32, seconds=4):
    from pyrate_limiter import Duration, Limiter, Rate

    with Limiter(Rate(rate, Duration.SECOND)) as limiter:
        return saturated(partial(limiter.try_acquire, "q"), rate, threads, seconds)


SATURATED = {"wsqueue": saturated_wsqueue, "throttled-py": saturated_throttled, "pyrate-limiter": saturated_pyrate}


def _process(dsn, rate, threads, start, seconds):
    with Broker(dsn) as broker, make(Limit(rate), broker=broker, pool=f"from {start}") as limiter:
        limiter.run(nothing, "q", key="to connect")
        return hammer(partial(limiter.run, nothing, "q"), threads, start, seconds)


def shared_by_processes(dsn, rate=200, processes=4, threads=8, seconds=5):
    start = time.monotonic() + 2
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        parts = pool.starmap(_process, [(dsn, rate, threads, start, seconds)] * processes, chunksize=1)
    return judge([own for part in parts for own in part], rate, start, seconds)


def shared_grant(dsn, held, count=500):
    """Seconds and round trips for one grant, under a daily limit whose window holds that many grants already."""
    pool = f"holding {held} from {time.time()}"
    with Broker(dsn) as broker, make(Limit(held + count + 1, per=86_400), broker=broker, pool=pool) as limiter:
        broker.database.query(
            "INSERT INTO wsqueue.limiter_grant (at, cost, total, pool, book)"
            " SELECT now - %(held)s + n, 1, n, %(pool)s, wsqueue.limiter_book(%(pool)s, '', queue)"
            " FROM wsqueue.limiter_now() AS now, generate_series(1, %(held)s) AS n, unnest(ARRAY['', 'q']) AS queue",
            {"held": held, "pool": pool},
        )
        limiter.run(nothing, "q")
        before = limiter.stats()["round_trips"]
        seconds = each(lambda: limiter.run(nothing, "q"), count)
        return {"seconds": seconds, "round trips": (limiter.stats()["round_trips"] - before) / count}


def memory_of_keys(keys=1_000_000, per=0.5):
    """The bytes held at the worst moment while each key is used once, and after the window has passed."""
    limiter = make(Limit(10, per=per))
    tracemalloc.start()
    try:
        for key in range(keys):
            limiter.run(nothing, "q", key=key)
        time.sleep(per * 1.25)
        limiter.run(nothing, "q")
        gc.collect()
        after, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return {"peak": peak, "after": after}


def main(parts):
    from tests.support.cluster import Cluster

    if "free" in parts:
        rounds = [{name: run(20_000) for name, run in FREE.items()} for _ in range(7)]
        for name in FREE:
            print(f"{name}: {statistics.median(times[name] for times in rounds) * 1e6:.2f} us")
    if "saturated" in parts:
        for name, run in SATURATED.items():
            print(name, run())
    if "memory" in parts:
        print("a million keys", memory_of_keys())
    if {"shared", "size"} & set(parts):
        with Cluster(fsync=True) as cluster:
            if "shared" in parts:
                print("four processes", shared_by_processes(cluster.dsn))
            for held in (100, 100_000) * 2 if "size" in parts else ():
                print(f"{held} in the window", shared_grant(cluster.dsn, held))


if __name__ == "__main__":
    main(sys.argv[1:] or ["free", "saturated", "shared", "size", "memory"])
