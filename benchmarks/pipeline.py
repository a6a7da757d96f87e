"""The whole way: from a feed, through a durable queue, to a handler that reads the payload."""

import threading
import time
from contextlib import ExitStack
from functools import partial

from benchmarks import queues
from benchmarks.harness import Benchmark, Tally, Trial, until
from benchmarks.rows import LEVEL, MEBIBYTES, Row


def feed_to_handler(trial, queue, separate=False, **options):
    """From before the connect to the last acknowledgement. ``separate`` gives the ingest a process of its own."""

    def both():
        threading.Thread(target=ingest, daemon=True).start()
        consume()

    tally = Tally(trial.count)
    with queues.installed(queue, trial) as (queue, dsn), ExitStack() as stack:
        ingest, consume = partial(queue.ingest, dsn, trial.feed, **options), partial(queue.consume, dsn, tally.handle)
        began = time.perf_counter()
        finishes = [stack.enter_context(queues.running(work)) for work in ([ingest, consume] if separate else [both])]
        with queue.watcher(dsn) as acknowledged:
            tally.wait()
            seconds = until(acknowledged, "the acknowledgements") - began
        return {"rate": trial.count / seconds, "memory": sum(finish() for finish in finishes)}


def pipeline(queue, count, **options):
    return Trial(feed_to_handler, count, {"queue": queue, **options}, fed={})


BENCHMARKS = [
    Benchmark(
        "pipeline",
        {
            "wsqueue": pipeline("wsqueue", 300_000),
            "wsqueue, two processes": pipeline("wsqueue", 300_000, separate=True),
            "Redis Streams": pipeline("redis", 100_000),
            "Redis Streams, two processes": pipeline("redis", 100_000, separate=True),
        },
        [
            Row(
                "Feed to handler",
                against=("Redis Streams", "Redis Streams, two processes"),
                beside=("wsqueue, two processes",),
                floor=4,
                goal=8,
            )
        ],
    ),
    Benchmark(
        "pipeline-callbacks",
        {"wsqueue": pipeline("wsqueue", 300_000, callbacks=True), "plain": pipeline("wsqueue", 300_000)},
        [Row("Feed to handler with position, transform and keys", against=("plain",), floor=0.5, goal=0.8)],
    ),
    Benchmark(
        "pipeline-memory",
        {"wsqueue": pipeline("wsqueue", 1_000_000), "a tenth": pipeline("wsqueue", 100_000)},
        [
            Row("A million from feed to handler", against=("a tenth",), floor=LEVEL),
            Row(
                "A million from feed to handler: peak memory",
                against=("a tenth",),
                figure="memory",
                unit=MEBIBYTES,
                floor=LEVEL,
            ),
        ],
        rounds=1,
    ),
]
