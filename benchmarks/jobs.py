"""History and tenants: what ``keep`` costs, finding one message among a million, and how long small tenants wait."""

import statistics
import time
from contextlib import closing

from benchmarks import queues
from benchmarks.consume import backlog
from benchmarks.harness import Benchmark, Failed, Trial, until
from benchmarks.rows import MILLISECONDS, Row
from wsqueue import Broker, CallQueue, Consumer, Limit, Message, RateLimiter, RatePool

PER_KEY = 10
SMALL_TENANTS = 20


def _median_seconds(call, arguments):
    times = []
    for argument in arguments:
        began = time.perf_counter()
        if not call(argument):
            raise Failed(f"{argument} was not found")
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def look_up(trial):
    """The seconds of ``get`` and of ``find`` by key, while the messages wait and once they are kept."""
    keys = max(1, trial.count // PER_KEY)
    with Broker(trial.dsn) as broker:

        def timings(situation):
            ids, some_keys = (range(1, top + 1, max(1, top // 9)) for top in (trial.count, keys))
            return {
                f"get, {situation}": _median_seconds(lambda id: broker.get("default", id), ids),
                f"find, {situation}": _median_seconds(lambda key: broker.find("default", key=key - 1), some_keys),
            }

        broker.publish_many(Message("trade", each, key=each["seq"] % keys) for each in queues.payloads(trial.count))
        waiting = timings("waiting")
        with Consumer(broker, "default", lambda message: None, keep=3600):
            until(lambda: time.sleep(0.2) or broker.stats()["handled"] == trial.count, "the consumer")
        return waiting | timings("kept")


def take_turns(trial, tenants):
    """With an instant handler the claims are all the work, so this rate shows their cost."""
    with Broker(trial.dsn) as broker:
        broker.publish_many(Message("t", each, tenant=each["seq"] % tenants) for each in queues.payloads(trial.count))
        began = time.perf_counter()
        with Consumer(broker, "default", lambda message: None) as consumer:
            until(lambda: time.sleep(0.01) or consumer.stats()["handled"] == trial.count, "the consumer")
            return {"rate": trial.count / (time.perf_counter() - began)}


def among_resting(trial, calls=100):
    """The seconds from publishing a tenant's job until ``process`` has handled it, while the trial's count rest."""
    with Broker(trial.dsn) as broker:
        broker.publish_many(Message("t", n, tenant=n % trial.count) for n in range(3 * trial.count))
        broker.database.query(
            "INSERT INTO wsqueue.tenant_rest SELECT 'default', n - 1, now() + '1 hour' FROM generate_series(1, %s) n",
            [trial.count],
        )
        began = time.perf_counter()
        for n in range(calls):
            broker.publish("t", n, tenant=f"awake {n}")
            if broker.process("default", lambda message: None) != 1:
                raise Failed("the job was not handled")
        return {"seconds": (time.perf_counter() - began) / calls}


def small_tenants(trial, large, limit):
    """The median wait of a small tenant's one job, behind the backlogs of ``large`` tenants, with default settings."""
    waits = []

    def handler(message):
        with limiter.slot("calls", key=message.tenant):
            if message.type == "small":
                waits.append(time.monotonic() - message.payload)

    with (
        Broker(trial.dsn) as broker,
        closing(RateLimiter({"api": RatePool(limit)}, {"calls": CallQueue("api")}, broker=broker)) as limiter,
    ):
        broker.publish_many(Message("large", n, tenant=n % large) for n in range(trial.count))
        with Consumer(broker, "default", handler):
            time.sleep(2)  # until the large ones have used up what they may do at once
            broker.publish_many(Message("small", time.monotonic(), tenant=f"small {n}") for n in range(SMALL_TENANTS))
            until(lambda: len(waits) == SMALL_TENANTS, "the small tenants")
    return {"seconds": statistics.median(waits)}


_BEHIND = {
    "one tenant's 50,000 jobs": Trial(small_tenants, 50_000, {"large": 1, "limit": Limit(2)}),
    "ten such tenants": Trial(small_tenants, 500_000, {"large": 10, "limit": Limit(2)}),
    "a spent quota": Trial(small_tenants, 50_000, {"large": 1, "limit": Limit(100, per=3600)}),
}
BENCHMARKS = [
    Benchmark(
        "keep",
        {"wsqueue": backlog("wsqueue", 300_000, keep=3600), "without": backlog("wsqueue", 300_000)},
        [Row("Consume with keep", against=("without",), floor=0.7)],
    ),
    Benchmark(
        "find",
        {"wsqueue": Trial(look_up, 1_000_000)},
        [
            Row(f"{title} among a million {state}", figure=f"{call}, {state}", unit=MILLISECONDS, floor=floor)
            for state, floor in (("kept", 0.02), ("waiting", None))
            for call, title in (("get", "get"), ("find", "find by key"))
        ],
        rounds=1,
    ),
    Benchmark(
        "tenants",
        {"10,000": Trial(take_turns, 50_000, {"tenants": 10_000}), "ten": Trial(take_turns, 50_000, {"tenants": 10})},
        [Row("Consume with 10,000 tenants", "10,000", against=("ten",), floor=0.5)],
    ),
    Benchmark(
        "resting",
        {"10,000": Trial(among_resting, 10_000), "ten": Trial(among_resting, 10)},
        [Row("A job among 10,000 resting tenants", "10,000", ("ten",), figure="seconds", unit=MILLISECONDS, floor=0.5)],
    ),
    Benchmark(
        "fairness",
        _BEHIND,
        [
            Row(f"A small tenant's wait behind {what}", what, figure="seconds", unit=MILLISECONDS, floor=1)
            for what in _BEHIND
        ],
        rounds=1,
    ),
]
