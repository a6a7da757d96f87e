"""The rows for the measurements in status.py."""

from benchmarks import status
from benchmarks.harness import Benchmark, Trial
from benchmarks.rows import MILLISECONDS, Row


def _status(trial):
    timings = status.measure(max(10, trial.count))
    return {f"{name}, {situation}": each for situation in timings for name, each in timings[situation].items()}


STATUS = [
    Benchmark(
        "status",
        {"wsqueue": Trial(_status, status.COUNT)},
        [
            Row(f"A million waiting: {name}, {situation}", figure=f"{name}, {situation}", unit=MILLISECONDS)
            for situation in ("backlog", "every key blocked")
            for name in ("status", "dashboard", "count")
        ],
        rounds=1,
    )
]
