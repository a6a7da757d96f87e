"""How long ``wsqueue status`` and the dashboard take with a million messages waiting.

The peer is PostgreSQL's own ``count(*)`` of the same rows. As after a burst, the table has not been vacuumed.
"""

import json
import statistics
import subprocess
import sys
import time

from werkzeug.test import Client

from benchmarks.harness import Benchmark, Trial
from benchmarks.rows import MILLISECONDS, Row
from wsqueue import Broker
from wsqueue.integrations.dashboard import Dashboard

COUNT = 1_000_000
KEYS = 10_000

# The rows that publishing would make, in a fraction of the time.
_FILL = """
INSERT INTO wsqueue.message (id, seq, queued_at, state, priority, schema_version, is_bytes, queue, key, type, payload)
SELECT n, n, now(), 'ready', 0, 1, false, 'orders', 'customer-' || n %% %(keys)s, 'Orders.Placed', %(payload)s
FROM generate_series(1, %(count)s) n
"""
# The first message of every key has failed, half of them for good.
_FAIL = """
UPDATE wsqueue.message
SET state = CASE WHEN id %% 2 = 0 THEN 'dead' ELSE 'retry' END::wsqueue.state, due = now() + '1 h', attempts = 9,
    error = 'TimeoutError: order ' || id + 1000 || repeat(chr(10) || '  File "crm.py", line 12, in push', 30)
WHERE id <= %(keys)s
"""


def _seconds(call, rounds):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _timings(broker, situation, ready, rounds):
    def count():
        broker.database.query("SELECT count(*) FROM wsqueue.message")

    def status():
        command = [sys.executable, "-m", "wsqueue", "status", "--json", "--dsn", broker.dsn]
        [queue] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["queues"]
        assert queue["ready"] == ready

    def dashboard():
        assert f"{ready:,}" in Client(Dashboard(broker, authorize=lambda environ: True)).get("/?queue=orders").text

    return {f"{call.__name__}, {situation}": _seconds(call, rounds) for call in (count, status, dashboard)}


def answer(trial, rounds=3):
    """The median seconds of ``count``, ``status`` (a whole process) and ``dashboard``, in each situation."""
    count = max(10, trial.count)
    values = {"count": count, "keys": min(KEYS, count // 10), "payload": json.dumps("x" * 172)}
    with Broker(trial.dsn) as broker:
        broker.database.query("ALTER TABLE wsqueue.message SET (autovacuum_enabled = false)")
        broker.database.query(_FILL, values, timeout=None)
        backlog = _timings(broker, "backlog", count, rounds)
        broker.database.query(_FAIL, values, timeout=None)
        return backlog | _timings(broker, "every key blocked", count - values["keys"], rounds)


BENCHMARKS = [
    Benchmark(
        "status",
        {"wsqueue": Trial(answer, COUNT)},
        [
            Row(f"A million waiting: {name}, {situation}", figure=f"{name}, {situation}", unit=MILLISECONDS)
            for situation in ("backlog", "every key blocked")
            for name in ("status", "dashboard", "count")
        ],
        rounds=1,
    )
]
