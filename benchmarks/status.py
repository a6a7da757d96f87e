"""How long ``stats``, ``wsqueue status`` and the dashboard take with a million messages waiting.

The messages were published in bulk. As after a burst, the tables have not been vacuumed. Dead letters have been.
"""

import json
import logging
import statistics
import time
from functools import partial

from werkzeug.test import Client

from benchmarks import queues
from benchmarks.harness import Benchmark, Failed, Trial, connected, stop_autovacuum, until
from benchmarks.rows import MILLISECONDS, Row
from benchmarks.tools import python
from wsqueue import Broker, Consumer, Reject
from wsqueue.integrations.dashboard import Dashboard

COUNT = 1_000_000
KEYS = 10_000

_MULTIPLY = """
CREATE TEMP TABLE letter AS SELECT *, wsqueue.error_group(error) AS grouped FROM wsqueue.message WHERE state = 'dead';
TRUNCATE wsqueue.message;
INSERT INTO wsqueue.message (
    id, seq, queued_at, due, state, priority, schema_version, is_bytes, queue, key, type, payload, attempts, error,
    error_group, error_line
)
SELECT n, n, queued_at, clock_timestamp(), state, 0, 1, false, queue, 'customer-' || n, type, payload, 1, own, grouped,
       wsqueue.error_line(own)
FROM letter, generate_series(1, %(count)s) n, replace(error, 'someone', n::text) own
"""


def _fill(trial, keys=None):
    queue = queues.load("wsqueue")
    queue.install(trial.dsn)
    with connected(trial.dsn) as sql:
        stop_autovacuum(sql)
    with queue.publisher(trial.dsn, keys) as store:
        store(queues.payloads(trial.count))


def _block_every_key(broker, keys):
    """The first message of every key fails, half of them for good."""

    def fail(message):
        seq = message.payload["seq"]
        raise (TimeoutError if seq % 2 else Reject)(f"order {seq + 1000}")

    def failures():
        counts = consumer.stats()
        return counts["retried"] + counts["dead"]

    logging.disable(logging.ERROR)
    with Consumer(broker, "default", fail, backoff=3600) as consumer:
        while (before := failures()) < keys:
            until(lambda: failures() > before, "the next failure")


def _check(found, ready):
    if found != ready:
        raise Failed(f"{found} messages were counted as ready, of {ready}")


def _seconds(call, rounds):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _timings(broker, situation, ready, rounds=3):
    def stats():
        _check(broker.stats()["ready"], ready)

    def dashboard():
        if f"{ready:,}" not in Client(Dashboard(broker, authorize=lambda environ: True)).get("/?queue=default").text:
            raise Failed(f"the dashboard does not show {ready} messages")

    status, output = python("-m", "wsqueue", "status", "--json", "--dsn", broker.dsn, rounds=rounds)
    _check(json.loads(output)["queues"][0]["ready"], ready)
    seconds = {"status": status, "stats": _seconds(stats, rounds), "dashboard": _seconds(dashboard, rounds)}
    return {f"{name}, {situation}": each for name, each in seconds.items()}


def answer(trial):
    """The median seconds of ``stats``, ``status`` (a whole process) and ``dashboard``, in each situation."""
    keys = max(1, min(KEYS, trial.count // 100))
    _fill(trial, keys)
    with Broker(trial.dsn) as broker:
        backlog = _timings(broker, "backlog", trial.count)
        _block_every_key(broker, keys)
        return backlog | _timings(broker, "every key blocked", trial.count - keys)


def _slowest_page(broker, expected):
    browser = Client(Dashboard(broker, authorize=lambda environ: True, actions=True))

    def load(path):
        response = browser.get(path)
        if response.status_code != 200 or (
            "search" not in path and "id=" not in path and expected not in response.text
        ):
            raise Failed(f"the dashboard does not show {path}")

    paths = ["/", "/?queue=default", "/message?id=100", "/search"]
    paths += [f"/search?{query}" for query in ("state=dead", "error=none", "type=none", "key=none")]
    paths += [f"/search?place=queue:default&group={group.code}" for group in broker.admin.dead_groups("default", 1)]
    return max(_seconds(partial(load, path), 3) for path in paths)


def pages(trial):
    """The median seconds of the slowest page. The dead letters are copies of one, each with its own key and text."""

    def fail(message):
        raise Reject("cannot mail someone@example.com")

    _fill(trial, max(1, min(KEYS, trial.count // 100)))
    logging.disable(logging.ERROR)
    with Broker(trial.dsn) as broker, connected(trial.dsn) as sql:
        waiting = _slowest_page(broker, f"{trial.count:,}")
        broker.process("default", fail)
        sql(_MULTIPLY, {"count": trial.count})
        sql("VACUUM ANALYZE wsqueue.message")
        return {"waiting": waiting, "dead": _slowest_page(broker, f"{trial.count:,}")}


def count(trial):
    _fill(trial)
    with Broker(trial.dsn) as broker:
        return {"seconds": _seconds(lambda: _check(broker.stats()["ready"], trial.count), 9)}


BENCHMARKS = [
    Benchmark(
        "pages",
        {"wsqueue": Trial(pages, COUNT)},
        [
            Row(f"The dashboard's slowest page, a million {state}", figure=state, unit=MILLISECONDS, floor=1)
            for state in ("waiting", "dead")
        ],
        rounds=1,
    ),
    Benchmark(
        "stats",
        {"wsqueue": Trial(count, COUNT)},
        [Row("stats with a million waiting", figure="seconds", unit=MILLISECONDS, floor=0.02, goal=0.005)],
        rounds=1,
    ),
    Benchmark(
        "status",
        {"wsqueue": Trial(answer, COUNT)},
        [
            Row(f"A million waiting: {name}, {situation}", figure=f"{name}, {situation}", unit=MILLISECONDS)
            for situation in ("backlog", "every key blocked")
            for name in ("status", "dashboard", "stats")
        ],
        rounds=1,
    ),
]
