"""Working off a backlog: beside the peers, with keys, and under the conditions that slow queues down."""

import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from benchmarks import queues
from benchmarks.harness import Benchmark, Tally, Trial, apart, check_stored, connected, selected, stop_autovacuum, until
from benchmarks.rows import LEVEL, MEBIBYTES, Row


@contextmanager
def undisturbed(trial, sql):
    """A situation surrounds the publishing of the backlog, and lasts as long as the connection of ``sql``."""
    yield
    sql("VACUUM ANALYZE")


@contextmanager
def old_transaction(trial, sql):
    """It has written and holds a snapshot, so no deleted row can be cleaned away."""
    sql("CREATE TABLE forgotten (n int)")
    sql("BEGIN ISOLATION LEVEL REPEATABLE READ; INSERT INTO forgotten VALUES (1)")
    with connected(trial.dsn) as other, undisturbed(trial, other):
        yield


@contextmanager
def delayed_messages(trial, sql):
    """Five for each one that is due."""
    queues.fill(queues.load("wsqueue"), trial.dsn, replace(trial, count=5 * trial.count), delay=86_400)
    with undisturbed(trial, sql):
        yield


@contextmanager
def stale_statistics(trial, sql):
    """The planner last saw the tables with pages but no rows, as after a quiet night."""
    stop_autovacuum(sql)
    queue = queues.load("wsqueue")
    queues.fill(queue, trial.dsn, replace(trial, count=1000))
    apart(queue.purge, trial.dsn)
    sql("VACUUM ANALYZE")
    yield


def drain(trial, queue, situation=undisturbed, publishing=None, consumers=1, framework=None, **options):
    """From the consumers' start until every message is handled, and its acknowledgement committed."""
    tally = Tally(trial.count)
    consume = partial(queues.load("frameworks").consume, queue, framework) if framework else queues.load(queue).consume
    with (
        queues.installed(queue, trial) as (queue, dsn),
        connected(trial.dsn) as sql,
        connected(trial.dsn) as elsewhere,
    ):
        sql("CREATE TABLE effect (seq int)")
        with situation(trial, elsewhere):
            queues.fill(queue, dsn, trial, **publishing or {})
        sql("CHECKPOINT")
        began = time.perf_counter()
        with (
            queues.running(lambda: consume(dsn, tally.handle, **options), consumers) as finish,
            queue.watcher(dsn) as acknowledged,
        ):
            tally.wait()
            seconds = until(acknowledged, "the acknowledgements") - began
            memory = finish()
    if options.get("insert"):
        check_stored(selected("SELECT to_json(effect) FROM effect", trial.dsn), trial.count)
    return {"rate": trial.count / seconds, "memory": memory}


def backlog(queue, count, size=queues.SMALL, **options):
    return Trial(drain, count, {"queue": queue, **options}, size)


def _variants(name, count, base, variants, **targets):
    """wsqueue beside itself. ``variants`` has the options for each row's title."""
    trials = {title: backlog("wsqueue", count, **options) for title, options in {base: {}, **variants}.items()}
    return Benchmark(name, trials, [Row(title, title, (base,), **targets) for title in variants])


def _large(name, count, size, batch):
    trials = {
        "wsqueue": backlog("wsqueue", count, size),
        "pgmq": backlog("pgmq", count, size, batch=batch, connections=2),
        "pgqueuer": backlog("pgqueuer", count, size, batch=batch),
    }
    rows = [Row(f"Consume, {name}", against=("pgmq", "pgqueuer"))]
    return Benchmark(f"consume-{name.replace(' ', '')}", trials, rows)


def _under(framework, **targets):
    trials = {
        "wsqueue": backlog("wsqueue", 4000, insert=True, framework=framework),
        f"bare loop through {framework}": backlog("bare", 4000, insert=True, framework=framework),
    }
    rows = [Row(f"Consume, one INSERT a message under {framework}", against=tuple(trials)[1:], **targets)]
    return Benchmark(f"consume-{framework.lower()}", trials, rows)


BARE_INSERTS = "bare loop of two round trips"
PEERS = ("pgmq", "pgqueuer", "procrastinate", "awa", "Redis Streams", "Redis Streams, two processes")
BENCHMARKS = [
    Benchmark(
        "consume",
        {
            "wsqueue": backlog("wsqueue", 300_000),
            "wsqueue, two processes": backlog("wsqueue", 300_000, consumers=2),
            "pgmq": backlog("pgmq", 100_000, batch=5000, connections=2),
            "pgqueuer": backlog("pgqueuer", 20_000, batch=1000),
            "procrastinate": backlog("procrastinate", 1000, concurrency=8),
            "awa": backlog("awa", 10_000, workers=1024),
            "Redis Streams": backlog("redis", 300_000, batch=2000),
            "Redis Streams, two processes": backlog("redis", 300_000, batch=2000, consumers=2),
            "bare loop": backlog("bare", 100_000),
        },
        [
            Row("Consume, reading the payload", against=PEERS, beside=("bare loop",), floor=2.5, goal=5),
            Row("Consume, one process each", against=("Redis Streams",)),
            Row("Consume, two processes each", "wsqueue, two processes", against=("Redis Streams, two processes",)),
        ],
    ),
    Benchmark(
        "consume-insert",
        {
            "wsqueue": backlog("wsqueue", 5000, insert=True),
            "pgmq": backlog("pgmq", 5000, insert=True, batch=50, connections=16),
            "pgmq, 4 connections": backlog("pgmq", 5000, insert=True, batch=50, connections=4),
            BARE_INSERTS: backlog("bare", 5000, insert=True),
        },
        [
            Row("Consume, one INSERT a message", against=("pgmq",), beside=("pgmq, 4 connections",), floor=1, goal=2),
            Row("Consume, one INSERT a message, against no library", against=(BARE_INSERTS,), floor=0.75, goal=0.9),
        ],
        rounds=9,  # they are close
    ),
    _under("Flask", floor=0.75, goal=0.9),
    _under("Django", floor=0.75, goal=0.9),
    Benchmark(
        "process",
        {
            "limit=1000": backlog("wsqueue", 50_000, process=1000),
            "limit=1": backlog("wsqueue", 1000, process=1),
            BARE_INSERTS: backlog("bare", 5000, insert=True),
        },
        [
            Row("process(limit=1000), reading the payload", "limit=1000", (BARE_INSERTS,), floor=2, goal=10),
            Row("process(limit=1), again and again", "limit=1", (BARE_INSERTS,), floor=0.1, goal=0.25),
        ],
    ),
    Benchmark(
        "consume-shapes",
        {
            "batches": backlog("wsqueue", 100_000, insert=True, batch_size=100),
            "rows": backlog("wsqueue", 20_000, publishing={"singly": True}),
            "bare loop": backlog("bare", 20_000),
        },
        [
            Row("Consume, one INSERT for 100 messages", "batches"),
            Row("Consume what was published one by one", "rows", beside=("bare loop",)),
        ],
    ),
    _variants("consume-ordered", 300_000, "plain", {"Consume, ordered=True": {"ordered": True}}, floor=0.5, goal=0.9),
    _variants(
        "consume-keys",
        300_000,
        "plain",
        {f"Consume, {keys:,} keys": {"publishing": {"keys": keys}} for keys in (5, 1000, 100_000)},
        floor=0.5,
        goal=0.9,
    ),
    _variants(
        "consume-failing",
        300_000,
        "plain",
        {"Consume, one message in 1,000 failing": {"fail_every": 1000, "backoff": 0}},
        floor=0.5,
        goal=0.9,
    ),
    _variants(
        "consume-disturbed",
        200_000,
        "undisturbed",
        {
            "Consume under an old transaction": {"situation": old_transaction},
            "Consume beside a million delayed": {"situation": delayed_messages},
            "Consume with stale statistics": {"situation": stale_statistics},
        },
        floor=0.7,
        goal=0.95,
    ),
    _variants(
        "consume-processes", 300_000, "one process", {f"Consume, {n} processes": {"consumers": n} for n in (2, 3, 4)}
    ),
    _large("16 KiB", 2000, 2**14, batch=500),
    _large("1 MiB", 40, 2**20, batch=5),
    Benchmark(
        "consume-backlog",
        {"wsqueue": backlog("wsqueue", 1_000_000), "a tenth": backlog("wsqueue", 100_000)},
        [
            Row("Consume a backlog of a million", against=("a tenth",), floor=LEVEL),
            Row(
                "Consume a backlog of a million: peak memory",
                against=("a tenth",),
                figure="memory",
                unit=MEBIBYTES,
                floor=LEVEL,
            ),
        ],
        rounds=1,
    ),
]
