"""Runs trials: in turns, each in a fresh process and a fresh database, and only a complete delivery counts."""

import mmap
import multiprocessing
import resource
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import psycopg2

from benchmarks.feed import SMALL, Feed, number_of

# Forked, so that a process inherits the feed and the tally. Whoever forks has started no thread.
processes = multiprocessing.get_context("fork")

#: The seconds without an arrival after which the missing messages count as lost.
PATIENCE = 60


class Failed(Exception):
    """A run has no result."""


@dataclass(frozen=True)
class Trial:
    """One contender at one job. ``run(trial, **options)`` returns a dict of figures."""

    run: Callable
    count: int
    options: dict = field(default_factory=dict)
    size: int = SMALL
    fed: dict | None = None  # the options of its Feed, if it needs one
    # The harness fills these in.
    dsn: str = ""
    feed: Feed | None = None


@dataclass(frozen=True)
class Benchmark:
    """Trials that take turns, by their labels, and the rows of the table that they give."""

    name: str
    trials: dict
    rows: list
    rounds: int = 3
    default: bool = True  # runs when no name is given
    database: bool = True

    def narrowed(self, title="", alone=False):
        """Only the rows with this in their titles, and the trials that they need. ``alone`` compares with nothing."""
        rows = [row.alone() if alone else row for row in self.rows if title.lower() in row.title.lower()]
        needed = {label for row in rows for label in (row.ours, *row.against, *row.beside)}
        return replace(self, rows=rows, trials={label: each for label, each in self.trials.items() if label in needed})


def measure(benchmark, cluster, scale=1, rounds=None):
    """For each label, the figures of every round."""
    samples = {label: [] for label in benchmark.trials}
    with ExitStack() as stack:
        trials, feeds = [], {}
        for label, trial in benchmark.trials.items():
            count = max(2, round(trial.count * scale))
            kind = (count, trial.size, str(trial.fed))
            if trial.fed is not None and kind not in feeds:
                feeds[kind] = stack.enter_context(Feed(count, trial.size, **trial.fed))
            trials.append((label, replace(trial, count=count, feed=feeds.get(kind))))
        for _ in range(rounds or benchmark.rounds):
            for label, trial in trials:
                with _database(cluster) if benchmark.database else nullcontext("") as dsn:
                    try:
                        samples[label].append(apart(trial.run, replace(trial, dsn=dsn), **trial.options))
                    except Failed as error:
                        raise Failed(f"{benchmark.name}, {label}: {error}") from None
            trials.append(trials.pop(0))  # so that nobody is always first
    return samples


@contextmanager
def _database(cluster):
    cluster.sql("CREATE DATABASE trial")
    try:
        yield cluster.dsn.removesuffix("postgres") + "trial"
    finally:
        cluster.sql("DROP DATABASE trial WITH (FORCE)")  # which also makes a checkpoint


class Child:
    """A call in a process of its own, which ends with the ``with`` block."""

    def __init__(self, function, *args, **options):
        def call():
            try:
                writer.send((function(*args, **options), None))
            except Exception:
                writer.send((None, traceback.format_exc()))

        self._reader, writer = processes.Pipe(duplex=False)
        self._process = processes.Process(target=call)
        with writer:
            self._process.start()

    def result(self):
        try:
            value, error = self._reader.recv()
        except EOFError:
            raise Failed("the process died") from None
        if error:
            raise Failed(error)
        return value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._reader.close()


def apart(function, *args, **options):
    with Child(function, *args, **options) as child:
        return child.result()


class Tally:
    """Which of the messages 0 to ``count - 1`` have reached a handler, in this process or one forked from it."""

    def __init__(self, count):
        self._seen = mmap.mmap(-1, count)

    def handle(self, payload):
        self._seen[number_of(payload)] = 1

    def wait(self):
        missing, since = 0, time.monotonic()
        while (first := self._seen.find(b"\0", missing)) >= 0:
            if first > missing:
                missing, since = first, time.monotonic()
            if time.monotonic() - since > PATIENCE:
                raise Failed(f"{self._seen[:].count(0)} of {len(self._seen)} messages never arrived")
            time.sleep(0.005)


def until(condition, what):
    """When the first look that found ``condition()`` true began."""
    first = now = time.perf_counter()
    while not condition():
        if now - first > PATIENCE:
            raise Failed(f"waited {PATIENCE} s for {what}")
        time.sleep(0.002)
        now = time.perf_counter()
    return now


@contextmanager
def connected(dsn):
    """Yields a function that runs SQL, commits, and returns the rows."""

    def sql(text, params=None):
        cursor.execute(text, params)
        return [] if cursor.description is None else cursor.fetchall()

    with closing(psycopg2.connect(dsn)) as connection:
        connection.autocommit = True
        cursor = connection.cursor()
        yield sql


def stop_autovacuum(sql):
    """For each of wsqueue's tables."""
    for (table,) in sql("SELECT tablename FROM pg_tables WHERE schemaname = 'wsqueue'"):
        sql(f"ALTER TABLE wsqueue.{table} SET (autovacuum_enabled = false)")


def selected(payloads, dsn):
    """The numbers of the messages whose payloads this query gives."""
    with connected(dsn) as sql:
        return [seq for (seq,) in sql(f"SELECT (payload::json ->> 'seq')::int FROM ({payloads}) stored (payload)")]


def check_stored(numbers, count):
    """Fail unless the list has each of the numbers 0 to ``count - 1`` once."""
    different = sum(0 <= number < count for number in set(numbers))
    if not len(numbers) == different == count:
        raise Failed(f"{different} of {count} messages were stored, among {len(numbers)} in all")


def peak_memory():
    """The most bytes that this process has had in memory."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
