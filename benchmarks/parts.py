"""The trials and rows for the measurements in receive.py, limiter.py and status.py."""

from benchmarks import limiter, receive, status
from benchmarks.harness import Benchmark, Trial
from benchmarks.rows import BANDWIDTH, LEVEL, MEBIBYTES, MICROSECONDS, MILLISECONDS, NUMBER, SHARE, Row


def _received(trial, contender=receive.with_wsqueue):
    rate = trial.count / contender(trial.feed)
    return {"rate": rate, "bytes": rate * trial.size}


def _receive(name, title, count, size=receive.SMALL, tls=False, **targets):
    trials = {
        label: Trial(_received, count, {"contender": contender}, size, {"tls": tls})
        for label, contender in receive.CONTENDERS.items()
    }
    row = Row(title, against=("websockets.sync",), beside=("websocket-client", "picows"), **targets)
    return Benchmark(name, trials, [row])


def _free(trial, contender):
    return {"seconds": contender(trial.count)}


def _saturated(trial, contender):
    return contender(seconds=max(2, trial.count / 200))


def _shared(trial):
    return limiter.shared_by_processes(trial.dsn, seconds=max(2, trial.count / 200))


def _grant(trial):
    return limiter.shared_grant(trial.dsn, trial.count)


def _keys(trial):
    return limiter.memory_of_keys(trial.count)


def _status(trial):
    timings = status.measure(max(10, trial.count))
    return {f"{name}, {situation}": each for situation in timings for name, each in timings[situation].items()}


_OURS = tuple(label for label in limiter.FREE if label.startswith("wsqueue"))
_THEIRS = tuple(label for label in limiter.FREE if label not in _OURS)
_BLOCKING = ("pyrate-limiter", "throttled-py")

RECEIVE = [
    _receive("receive", "Receive through the iterator", 300_000, floor=8, goal=15),
    _receive("receive-TLS", "Receive, TLS", 200_000, tls=True),
    _receive("receive-16KiB", "Receive, 16 KiB", 20_000, 2**14),
    _receive("receive-1MiB", "Receive, 1 MiB", 300, 2**20),
    Benchmark(
        "receive-linear",
        {
            "1 MiB": Trial(_received, 64, size=2**20, fed={}),
            "16 MiB": Trial(_received, 4, size=2**24, fed={}),
            "1,024 fragments": Trial(_received, 512, size=2**14, fed={"fragments": 2**10}),
            "262,144 fragments": Trial(_received, 2, size=2**22, fed={"fragments": 2**18}),
        },
        [
            Row("Receive, 16 MiB", "16 MiB", ("1 MiB",), figure="bytes", unit=BANDWIDTH),
            Row(
                "Receive, 262,144 fragments", "262,144 fragments", ("1,024 fragments",), figure="bytes", unit=BANDWIDTH
            ),
        ],
    ),
]
LIMITER = [
    Benchmark(
        "limiter",
        {label: Trial(_free, 20_000, {"contender": contender}) for label, contender in limiter.FREE.items()},
        [
            Row(
                "Limiter, free path",
                against=_THEIRS,
                beside=_OURS[1:],
                figure="seconds",
                unit=MICROSECONDS,
                floor=1.5,
                goal=4,
            )
        ],
    ),
    Benchmark(
        "limiter-saturated",
        {label: Trial(_saturated, 800, {"contender": contender}) for label, contender in limiter.SATURATED.items()},
        [
            Row("32 threads at 200/s: allowance used", beside=_BLOCKING, figure="used", unit=SHARE, floor=0.99),
            Row("32 threads at 200/s: fullest second", beside=_BLOCKING, figure="fullest second", unit=NUMBER),
            Row("32 threads at 200/s: longest wait", against=_BLOCKING, figure="longest wait", unit=MILLISECONDS),
        ],
        rounds=1,
    ),
    Benchmark(
        "limiter-shared",
        {"wsqueue": Trial(_shared, 1000)},
        [Row("4 processes at 200/s: allowance used", figure="used", unit=SHARE, floor=0.95)],
        rounds=1,
    ),
    Benchmark(
        "limiter-grant",
        {"wsqueue": Trial(_grant, 100_000), "100 in the window": Trial(_grant, 100)},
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
        "limiter-keys",
        {"wsqueue": Trial(_keys, 1_000_000)},
        [
            Row("A million keys used once: peak memory", figure="peak", unit=MEBIBYTES),
            Row("A million keys used once: memory afterwards", figure="after", unit=MEBIBYTES),
        ],
        rounds=1,
    ),
]
STATUS = [
    Benchmark(
        "status",
        {"wsqueue": Trial(_status, status.COUNT)},
        [
            Row(f"A million waiting: {name}, {situation}", figure=f"{name}, {situation}", unit=MILLISECONDS)
            for situation in ("backlog", "every key blocked")
            for name in ("status", "dashboard", "count")
        ],
        rounds=1,
    )
]
