"""Into the queue: in bulk, from an iterator, and one at a time from many processes."""

import time
from contextlib import ExitStack

from benchmarks import queues
from benchmarks.harness import PATIENCE, Benchmark, Child, Trial, check_stored, peak_memory, processes
from benchmarks.rows import LEVEL, MEBIBYTES, Row


def in_bulk(trial, queue, collect=list, binary=False, **options):
    """From payloads in memory to the last commit."""
    with queues.installed(queue, trial) as (queue, dsn):
        payloads = collect(queues.payloads(trial.count, trial.size, binary))
        with queue.publisher(dsn, **options) as store:
            began = time.perf_counter()
            store(payloads)
            figures = {"rate": trial.count / (time.perf_counter() - began), "memory": peak_memory()}
        check_stored(queue.stored(dsn), trial.count)
    return figures


def singly(trial, publishers=16, **options):
    queue = queues.load("wsqueue")
    queue.install(trial.dsn)
    payloads = list(queues.payloads(trial.count))
    start = processes.Barrier(publishers, timeout=PATIENCE)

    def publish(own):
        with queue.sender(trial.dsn, **options) as send:
            start.wait()
            began = time.monotonic()
            for payload in own:
                send(payload)
            return began, time.monotonic()

    with ExitStack() as stack:
        children = [stack.enter_context(Child(publish, payloads[n::publishers])) for n in range(publishers)]
        starts, ends = zip(*(child.result() for child in children), strict=True)
    check_stored(queue.stored(trial.dsn), trial.count)
    return {"rate": trial.count / (max(ends) - min(starts))}


def bulk(queue, count, size=queues.SMALL, **options):
    return Trial(in_bulk, count, {"queue": queue, **options}, size)


def _large(name, count, size, batch):
    trials = {
        "wsqueue": bulk("wsqueue", count, size),
        "pgmq": bulk("pgmq", count, size, batch=batch, connections=4),
        "pgqueuer": bulk("pgqueuer", count, size, batch=batch, connections=4),
    }
    rows = [Row(f"publish_many, {name}", against=("pgmq", "pgqueuer"))]
    return Benchmark(f"publish-{name.replace(' ', '')}", trials, rows)


PEERS = ("pgmq", "pgqueuer", "procrastinate", "awa", "Redis Streams")
BENCHMARKS = [
    Benchmark(
        "publish",
        {
            "wsqueue": bulk("wsqueue", 300_000),
            "pgmq": bulk("pgmq", 300_000, batch=1000, connections=4),
            "pgmq, one connection": bulk("pgmq", 100_000, batch=1000),
            "pgmq, without asyncio": bulk("pgmq_sync", 30_000, batch=1000),
            "pgqueuer": bulk("pgqueuer", 50_000, batch=1000, connections=2),
            "procrastinate": bulk("procrastinate", 10_000, batch=200, connections=4),
            "awa": bulk("awa", 50_000, batch=1000, connections=2),
            "Redis Streams": bulk("redis", 100_000, batch=1000),
            "bare COPY": bulk("bare", 100_000),
        },
        [
            Row(
                "publish_many",
                against=PEERS,
                beside=("pgmq, one connection", "pgmq, without asyncio", "bare COPY"),
                floor=2,
                goal=4,
            )
        ],
    ),
    Benchmark(
        "publish-single",
        {"wsqueue": Trial(singly, 12_000), "notify=False": Trial(singly, 12_000, {"notify": False})},
        [Row("Single publishes from 16 processes", against=("notify=False",), floor=0.8, goal=1)],
    ),
    _large("16 KiB", 2000, 2**14, batch=20),
    _large("1 MiB", 40, 2**20, batch=1),
    Benchmark(
        "publish-stream",
        {"wsqueue": bulk("wsqueue", 1_000_000, collect=iter), "a tenth": bulk("wsqueue", 100_000, collect=iter)},
        [
            Row(
                "publish_many of a million from an iterator: peak memory",
                against=("a tenth",),
                figure="memory",
                unit=MEBIBYTES,
                floor=LEVEL,
            )
        ],
        rounds=1,
    ),
]
