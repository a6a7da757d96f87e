"""The rate limiter beside limits, throttled-py and pyrate-limiter, and across processes."""

import gc
import statistics
import sys
import threading
import time
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise, repeat

from benchmarks.harness import Benchmark, Child, Trial, connected, peak_memory
from benchmarks.rows import LEVEL, MEBIBYTES, MICROSECONDS, MILLISECONDS, NUMBER, SHARE, Row
from wsqueue import Broker, CallQueue, Limit, RateLimiter, RatePool

UNREACHED = 10**9
#: The limit that the threads saturate, in calls a second, and how many they are.
RATE, THREADS = 200, 32


def make(*limits, broker=None):
    return RateLimiter({"api": RatePool(*limits)}, {"q": CallQueue("api")}, broker=broker)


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


def free_wsqueue_costly(count):
    limiter = make(Limit(UNREACHED))
    return each(lambda: limiter.run(nothing, "q", cost=5), count)


def free_wsqueue_units(count):
    limiter = make(Limit(UNREACHED), Limit(UNREACHED, unit="tokens"))
    return each(lambda: limiter.run(nothing, "q", cost={"tokens": 5}), count)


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
    "wsqueue, with a cost": free_wsqueue_costly,
    "wsqueue, with units": free_wsqueue_units,
    "limits, fixed window": free_limits,
    "limits, moving window": partial(free_limits, strategy="moving-window"),
    "throttled-py, fixed window": free_throttled,
    "throttled-py, GCRA": partial(free_throttled, using="gcra"),
    "pyrate-limiter": free_pyrate,
}


def free(trial, contender):
    """The median of five, because one is over in milliseconds, and the first pays for warming the process up."""
    return {"seconds": statistics.median(contender(trial.count) for _ in range(5))}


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


def judge(times, start, seconds):
    """``used`` is the pace kept up after the first burst, as a part of the limit."""
    times = [[at for at in own if at < start + seconds] for own in times]
    calls = sorted(at for own in times for at in own)
    periods = [later - earlier for earlier, later in zip(calls, calls[RATE:], strict=False)]
    stops = [[start, *own, start + seconds] for own in times]
    return {
        "used": 1 / statistics.mean(periods),
        "fullest second": max(bisect_left(calls, at + 1) - index for index, at in enumerate(calls)),
        "longest wait": max(b - a for own in stops for a, b in pairwise(own)),
    }


def _duration(trial):
    """Long enough for the trial's calls, and for a second window."""
    return max(2, trial.count / RATE)


def saturated(trial, acquire):
    start, seconds = time.monotonic() + 0.1, _duration(trial)
    return judge(hammer(acquire, THREADS, start, seconds), start, seconds)


def saturated_wsqueue(trial):
    return saturated(trial, partial(make(Limit(RATE)).run, nothing, "q"))


def saturated_throttled(trial):
    import throttled

    return saturated(trial, throttled.Throttled(key="q", using="gcra", quota=throttled.per_sec(RATE), timeout=60).limit)


def saturated_pyrate(trial):
    from pyrate_limiter import Duration, Limiter, Rate

    with Limiter(Rate(RATE, Duration.SECOND)) as limiter:
        return saturated(trial, partial(limiter.try_acquire, "q"))


SATURATED = {"wsqueue": saturated_wsqueue, "throttled-py": saturated_throttled, "pyrate-limiter": saturated_pyrate}


def shared_by_processes(trial, processes=4):
    start, seconds = time.monotonic() + 1, _duration(trial)

    def work():
        with Broker(trial.dsn) as broker, make(Limit(RATE), broker=broker) as limiter:
            limiter.run(nothing, "q", key="to connect")
            return hammer(partial(limiter.run, nothing, "q"), THREADS // processes, start, seconds)

    with ExitStack() as stack:
        children = [stack.enter_context(Child(work)) for _ in range(processes)]
        return judge([own for child in children for own in child.result()], start, seconds)


def shared_grant(trial, count=500):
    """Seconds and round trips for one grant, under a daily limit whose window holds the trial's count already."""
    with Broker(trial.dsn) as broker, make(Limit(trial.count + count + 1, per=86_400), broker=broker) as limiter:
        broker.database.query(
            "INSERT INTO wsqueue.limiter_grant (at, cost, total, pool, log)"
            " SELECT now - %(held)s + n, 1, n, %(pool)s, wsqueue.limiter_log(%(pool)s, '', queue)"
            " FROM wsqueue.limiter_now() AS now, generate_series(1, %(held)s) AS n, unnest(ARRAY['', 'q']) AS queue",
            {"held": trial.count, "pool": "api"},
        )
        limiter.run(nothing, "q")
        before = limiter.stats()["round_trips"]
        seconds = each(lambda: limiter.run(nothing, "q"), count)
        return {"seconds": seconds, "round trips": (limiter.stats()["round_trips"] - before) / count}


def shared_rate(trial, threads=1, keyed=False):
    """Grants a second, far under the limit. With ``keyed``, each thread has its own key."""
    with Broker(trial.dsn) as broker, make(Limit(UNREACHED, per=60), broker=broker) as limiter:
        calls = [partial(limiter.run, nothing, "q", key=number if keyed else None) for number in range(threads)]
        each(calls[0], 20)
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(each, calls, repeat(max(1, trial.count // threads))))
            return {"rate": (limiter.stats()["granted"] - 20) / (time.perf_counter() - start)}


def bare_insert(trial):
    with connected(trial.dsn) as sql:
        sql("CREATE TABLE calls (id bigserial PRIMARY KEY, pool text, at timestamptz DEFAULT now())")
        insert = partial(sql, "INSERT INTO calls (pool) VALUES (%s)", ["api"])
        each(insert, 20)
        return {"rate": 1 / each(insert, trial.count)}


def memory_of_keys(trial, per=0.5):
    """The peak while each key is used once, and how many more objects there are after the window has passed."""
    limiter = make(Limit(10, per=per))
    gc.collect()
    before = sys.getallocatedblocks()
    for key in range(trial.count):
        limiter.run(nothing, "q", key=key)
    time.sleep(per * 1.25)
    limiter.run(nothing, "q")
    gc.collect()
    return {"peak": peak_memory(), "left": sys.getallocatedblocks() - before}


_OURS = tuple(label for label in FREE if label.startswith("wsqueue"))
_THEIRS = tuple(label for label in FREE if label not in _OURS)
_BLOCKING = ("pyrate-limiter", "throttled-py")
BENCHMARKS = [
    Benchmark(
        "limiter",
        {label: Trial(free, 20_000, {"contender": contender}) for label, contender in FREE.items()},
        [
            Row(
                "Limiter, free path",
                against=_THEIRS,
                beside=_OURS[1:3],
                figure="seconds",
                unit=MICROSECONDS,
                floor=1.5,
                goal=3,
            ),
            *(
                Row(f"Limiter{label[7:]}", ours=label, against=_THEIRS, figure="seconds", unit=MICROSECONDS, floor=2)
                for label in _OURS[3:]
            ),
        ],
        database=False,
    ),
    Benchmark(
        "limiter-saturated",
        {label: Trial(contender, 4 * RATE) for label, contender in SATURATED.items()},
        [
            Row("32 threads at 200/s: allowance used", beside=_BLOCKING, figure="used", unit=SHARE, floor=0.99),
            Row("32 threads at 200/s: fullest second", beside=_BLOCKING, figure="fullest second", unit=NUMBER),
            Row("32 threads at 200/s: longest wait", against=_BLOCKING, figure="longest wait", unit=MILLISECONDS),
        ],
        rounds=1,
    ),
    Benchmark(
        "limiter-shared",
        {"wsqueue": Trial(shared_by_processes, 5 * RATE)},
        [Row("4 processes at 200/s: allowance used", figure="used", unit=SHARE, floor=0.95)],
        rounds=1,
    ),
    Benchmark(
        "limiter-grant",
        {"wsqueue": Trial(shared_grant, 100_000), "100 in the window": Trial(shared_grant, 100)},
        [
            Row(
                "Shared grant, 100,000 in the window",
                against=("100 in the window",),
                figure="seconds",
                unit=MICROSECONDS,
                floor=LEVEL,
            ),
            Row("Shared grant: round trips", figure="round trips", unit=NUMBER, floor=1),
        ],
    ),
    Benchmark(
        "limiter-rate",
        {
            "wsqueue": Trial(shared_rate, 2000),
            "bare INSERT and commit": Trial(bare_insert, 2000),
            "16 threads": Trial(shared_rate, 8000, {"threads": 16}),
            "16 threads with keys": Trial(shared_rate, 8000, {"threads": 16, "keyed": True}),
        },
        [
            Row("Shared limiter, one caller", against=("bare INSERT and commit",), floor=0.5),
            Row(
                "Shared limiter, 16 threads with keys", ours="16 threads with keys", against=("16 threads",), floor=0.5
            ),
        ],
    ),
    Benchmark(
        "limiter-keys",
        {"wsqueue": Trial(memory_of_keys, 1_000_000)},
        [
            Row("A million keys used once: peak memory", figure="peak", unit=MEBIBYTES),
            Row("A million keys used once: objects left", figure="left", unit=NUMBER),
        ],
        rounds=1,
    ),
]
