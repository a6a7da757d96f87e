"""Working off a backlog: beside the peers, with keys, and under the conditions that slow queues down."""

import time
from contextlib import contextmanager

from benchmarks import queues
from benchmarks.harness import Benchmark, Tally, Trial, check_stored, connected, until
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
    """Five for each one that is due. They are copies of a published one, which is much quicker."""
    with queues.load("wsqueue").publisher(trial.dsn, delay=86_400) as store:
        store(queues.payloads(1))
    [(others,)] = sql(
        "SELECT string_agg(attname, ', ') FROM pg_attribute"
        " WHERE attrelid = 'wsqueue.message'::regclass AND attnum > 0 AND attname NOT IN ('id', 'seq')"
    )
    sql(
        f"INSERT INTO wsqueue.message (id, seq, {others}) SELECT n, n, {others} FROM wsqueue.message,"
        " (SELECT nextval('wsqueue.message_seq') FROM generate_series(2, %s)) numbers (n)",
        [5 * trial.count],
    )
    with undisturbed(trial, sql):
        yield


@contextmanager
def stale_statistics(trial, sql):
    """The planner last saw the table with pages but no rows, as after a quiet night."""
    sql("ALTER TABLE wsqueue.message SET (autovacuum_enabled = false)")
    with queues.load("wsqueue").publisher(trial.dsn) as store:
        store(queues.payloads(1000))
    sql("DELETE FROM wsqueue.message")
    sql("VACUUM ANALYZE")
    yield


def drain(trial, queue, situation=undisturbed, publishing=None, consumers=1, **options):
    """From the consumers' start until every message is handled, and its acknowledgement committed."""
    queue, tally = queues.load(queue), Tally(trial.count)
    queue.install(trial.dsn)
    with connected(trial.dsn) as sql, connected(trial.dsn) as elsewhere:
        sql("CREATE TABLE effect (seq int)")
        with situation(trial, elsewhere):
            queues.fill(queue, trial, **publishing or {})
        sql("CHECKPOINT")
        began = time.perf_counter()
        with queues.running(lambda: queue.consume(trial.dsn, tally.handle, **options), consumers) as finish:
            tally.wait()
            seconds = until(lambda: not sql(queue.UNFINISHED), "the acknowledgements") - began
            memory = finish()
    if options.get("insert"):
        check_stored(trial.dsn, "SELECT to_json(effect) FROM effect", trial.count)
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


PEERS = ("pgmq", "pgqueuer", "procrastinate")
BENCHMARKS = [
    Benchmark(
        "consume",
        {
            "wsqueue": backlog("wsqueue", 100_000),
            "pgmq": backlog("pgmq", 100_000, batch=5000, connections=2),
            "pgqueuer": backlog("pgqueuer", 20_000, batch=1000),
            "procrastinate": backlog("procrastinate", 1000, concurrency=8),
            "bare loop": backlog("bare", 100_000),
        },
        [Row("Consume, reading the payload", against=PEERS, beside=("bare loop",), floor=1.5, goal=3)],
    ),
    Benchmark(
        "consume-insert",
        {
            "wsqueue": backlog("wsqueue", 5000, insert=True),
            "pgmq": backlog("pgmq", 5000, insert=True, batch=50, connections=16),
            "pgmq, 4 connections": backlog("pgmq", 5000, insert=True, batch=50, connections=4),
        },
        [Row("Consume, one INSERT a message", against=("pgmq",), beside=("pgmq, 4 connections",), floor=1, goal=2)],
        rounds=9,  # the two are close
    ),
    _variants(
        "consume-ordered",
        60_000,
        "no keys",
        {"Consume, 5 hot keys": {"publishing": {"keys": 5}}, "Consume, ordered=True": {"ordered": True}},
        floor=0.5,
        goal=0.9,
    ),
    _variants(
        "consume-keys",
        100_000,
        "no keys",
        {"Consume, 100,000 keys": {"publishing": {"keys": 100_000}}},
        floor=0.35,
        goal=0.7,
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
        "consume-processes", 60_000, "one process", {f"Consume, {n} processes": {"consumers": n} for n in (2, 3, 4)}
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
