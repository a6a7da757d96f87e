"""From a feed to committed rows, and the memory that it takes."""

import threading
import time
from contextlib import closing

import psycopg2
from psycopg2.extras import execute_values

from benchmarks import queues
from benchmarks.feed import connect
from benchmarks.harness import PATIENCE, Benchmark, Failed, Trial, check_stored, peak_memory, selected
from benchmarks.rows import LEVEL, MEBIBYTES, Row
from tests.support.cluster import Cluster
from wsqueue import Broker


def with_wsqueue(trial, dsn=None, meanwhile=lambda ingest: None, **options):
    queue, dsn, complete = queues.load("wsqueue"), dsn or trial.dsn, threading.Event()
    queue.install(dsn)
    with Broker(dsn) as broker:
        ingest = queue.make_ingest(broker, trial.feed, **options)
        ingest.events.subscribe(lambda _: ingest.stats()["stored"] >= trial.count and complete.set(), "ingest.stored")
        began = time.perf_counter()
        with ingest:
            meanwhile(ingest)
            stored = 0
            while not complete.wait(PATIENCE):
                if stored == (stored := ingest.stats()["stored"]):
                    raise Failed(f"only {stored} of {trial.count} messages were stored")
            seconds = time.perf_counter() - began
    memory = peak_memory()
    check_stored(queue.stored(dsn), trial.count)
    return {"rate": trial.count / seconds, "memory": memory}


def through_an_outage(trial):
    """The database crashes after the first batch, and is away for a second per 20,000 messages that the feed has."""

    def outage(ingest):
        while not ingest.stats()["stored"]:
            time.sleep(0.001)
        cluster.crash()
        time.sleep(trial.count / 20_000)
        cluster.start()

    with Cluster(fsync=True) as cluster:
        return with_wsqueue(trial, cluster.dsn, outage)


def with_execute_values(trial, batch=1000, skip_utf8_validation=True):
    """The loop that people write by hand."""
    with closing(psycopg2.connect(trial.dsn)) as connection, connection.cursor() as cursor:
        connection.autocommit = True
        cursor.execute("CREATE TABLE feed (id bigserial PRIMARY KEY, payload json)")
        began = time.perf_counter()
        feed = connect(trial.feed, skip_utf8_validation)
        for numbers in queues.batches(range(trial.count), batch):
            rows = [(feed.recv(),) for _ in numbers]
            execute_values(cursor, "INSERT INTO feed (payload) VALUES %s", rows, page_size=batch)
        seconds = time.perf_counter() - began
        feed.close()
    check_stored(selected("SELECT payload FROM feed", trial.dsn), trial.count)
    return {"rate": trial.count / seconds}


def _variant(name, count, size=queues.SMALL, batch=1000, **feed):
    trials = {
        "wsqueue": Trial(with_wsqueue, count, size=size, fed=feed),
        "execute_values": Trial(with_execute_values, count, {"batch": batch}, size, feed),
    }
    rows = [Row(f"Feed into PostgreSQL, {name}", against=("execute_values",))]
    return Benchmark(f"ingest-{name.replace(' ', '')}", trials, rows)


_MEMORY = {"against": ("a tenth",), "figure": "memory", "unit": MEBIBYTES, "floor": LEVEL}
BENCHMARKS = [
    Benchmark(
        "ingest",
        {
            "wsqueue": Trial(with_wsqueue, 300_000, fed={}),
            "execute_values": Trial(with_execute_values, 100_000, fed={}),
            "with its UTF-8 check": Trial(with_execute_values, 20_000, {"skip_utf8_validation": False}, fed={}),
        },
        [Row("Feed into PostgreSQL", against=("execute_values",), beside=("with its UTF-8 check",), floor=8, goal=15)],
    ),
    Benchmark(
        "ingest-callbacks",
        {
            "wsqueue": Trial(with_wsqueue, 300_000, {"callbacks": True}, fed={}),
            "plain": Trial(with_wsqueue, 300_000, fed={}),
        },
        [Row("Feed into PostgreSQL with position, transform and keys", against=("plain",), floor=0.5, goal=0.8)],
    ),
    Benchmark(
        "ingest-item-id",
        {
            "wsqueue": Trial(with_wsqueue, 300_000, {"item_id": True}, fed={}),
            "plain": Trial(with_wsqueue, 300_000, fed={}),
        },
        [Row("Feed into PostgreSQL with item_id", against=("plain",), floor=0.5)],
    ),
    _variant("TLS", 100_000, tls=True),
    _variant("16 KiB", 4000, 2**14, batch=100),
    _variant("1 MiB", 60, 2**20, batch=2),
    Benchmark(
        "ingest-memory",
        {
            "wsqueue": Trial(with_wsqueue, 1_000_000, fed={}),
            "outage": Trial(through_an_outage, 300_000, fed={}),
            "a tenth": Trial(with_wsqueue, 100_000, fed={}),
        },
        [
            Row("Ingest a million", against=("a tenth",), floor=LEVEL),
            Row("Ingest a million: peak memory", **_MEMORY),
            Row("Ingest through an outage of 15 s: peak memory", "outage", **_MEMORY),
        ],
        rounds=1,
    ),
]
