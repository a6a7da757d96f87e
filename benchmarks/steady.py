"""Ten minutes of steady traffic, in which the tables must stop growing. Only autovacuum cleans up."""

import time
from itertools import islice

from benchmarks import queues
from benchmarks.harness import Benchmark, Tally, Trial, connected, until
from benchmarks.rows import MEBIBYTES, Row, Unit

RATE = 5000
BATCH = 100
SIZE = """
SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
WHERE relnamespace = 'wsqueue'::regnamespace AND relkind = 'r'
"""


def flow(trial):
    queue, tally, payloads, sizes = queues.load("wsqueue"), Tally(trial.count), queues.payloads(trial.count), []
    queue.install(trial.dsn)
    with (
        queues.running(lambda: queue.consume(trial.dsn, tally.handle)),
        queue.publisher(trial.dsn, keys=1000) as store,
        connected(trial.dsn) as sql,
        queue.watcher(trial.dsn) as acknowledged,
    ):
        began = time.monotonic()
        for sent in range(0, trial.count, BATCH):
            time.sleep(max(0, began + sent / RATE - time.monotonic()))
            store(islice(payloads, BATCH))
            if sent % RATE == 0:
                sizes += sql(SIZE)[0]
        tally.wait()
        until(acknowledged, "the acknowledgements")
        seconds = time.monotonic() - began
    # The peak of each half, because a vacuum may also shrink a table.
    first, second = max(sizes[: len(sizes) // 2 + 1]), max(sizes[len(sizes) // 2 :])
    return {"rate": trial.count / seconds, "size": second, "growth": second / first}


BENCHMARKS = [
    Benchmark(
        "steady",
        {"wsqueue": Trial(flow, 600 * RATE)},
        [
            Row("Ten steady minutes: rate", floor=0.99 * RATE),
            Row("Ten steady minutes: size of the tables", figure="size", unit=MEBIBYTES),
            Row("Ten steady minutes: that size against the first five", figure="growth", unit=Unit("x"), floor=1.1),
        ],
        rounds=1,
        default=False,
    )
]
