"""What a message costs in write-ahead log, and what ``bytes`` cost beside JSON of their size."""

from benchmarks import queues
from benchmarks.consume import backlog
from benchmarks.feed import SMALL
from benchmarks.harness import Benchmark, Tally, Trial, connected, until
from benchmarks.publish import bulk
from benchmarks.rows import BYTES, LEVEL, Row


def whole_life(trial, queue, binary=False, **options):
    """The WAL for each message that is published in bulk (or ingested from the trial's feed), handled and vacuumed."""
    tally = Tally(trial.count)
    with queues.installed(queue, trial) as (queue, dsn), connected(dsn) as sql:
        sql("VACUUM ANALYZE")  # what the installation left is not the messages' cost
        sql("CHECKPOINT")
        [(start,)] = sql("SELECT pg_current_wal_insert_lsn()")
        if trial.feed is None:
            queues.fill(queue, dsn, trial, binary)
        with (
            queues.running(lambda: trial.feed and queue.ingest(dsn, trial.feed)),
            queues.running(lambda: queue.consume(dsn, tally.handle, **options)),
            queue.watcher(dsn) as acknowledged,
        ):
            tally.wait()
            until(acknowledged, "the acknowledgements")
        sql("VACUUM")
        [(written,)] = sql("SELECT (pg_current_wal_insert_lsn() - %s::pg_lsn)::float8", [start])
    return {"wal": written / trial.count}


def _life(queue, count, fed=None, **options):
    return Trial(whole_life, count, {"queue": queue, **options}, fed=fed)


def _bytes(name, suffix, count, size):
    trials = {
        "publish bytes": bulk("wsqueue", count, size, binary=True),
        "publish JSON": bulk("wsqueue", count, size),
        "consume bytes": backlog("wsqueue", count, size, publishing={"binary": True}),
        "consume JSON": backlog("wsqueue", count, size),
    }
    rows = [
        Row(f"{title} of bytes{suffix}", f"{work} bytes", (f"{work} JSON",), floor=LEVEL, goal=1)
        for title, work in (("publish_many", "publish"), ("Consume a backlog", "consume"))
    ]
    return Benchmark(name, trials, rows)


_WAL = {"figure": "wal", "unit": BYTES}
BENCHMARKS = [
    Benchmark(
        "wal",
        {
            "wsqueue": _life("wsqueue", 200_000),
            "ingested": _life("wsqueue", 200_000, fed={}),
            "bytes": _life("wsqueue", 200_000, binary=True),
            "pgmq": _life("pgmq", 50_000, batch=5000, connections=2),
        },
        [
            Row("WAL for a message's life, published", beside=("pgmq",), floor=120, goal=60, **_WAL),
            Row("WAL for a message's life, ingested", "ingested", floor=120, goal=60, **_WAL),
            Row("WAL for a message's life, as bytes", "bytes", ("wsqueue",), floor=LEVEL, goal=1, **_WAL),
        ],
        rounds=1,
    ),
    _bytes("bytes", "", 300_000, SMALL),
    _bytes("bytes-16KiB", ", 16 KiB", 4000, 2**14),
]
