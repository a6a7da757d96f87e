"""The search for the peers' best settings, to repeat on another machine or with their next versions."""

from itertools import product

from benchmarks import consume, pipeline, publish
from benchmarks.harness import Benchmark
from benchmarks.rows import Row


def _grid(make, name, count, *size, **choices):
    """A trial for each combination of the choices."""
    grid = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    return {
        " ".join([name, *(f"{key}={value}" for key, value in options.items())]): make(name, count, *size, **options)
        for options in grid
    }


def _search(name, ours, *grids):
    trials = {label: trial for grid in grids for label, trial in grid.items()}
    rows = [Row(name, against=tuple(trials))]
    return Benchmark(f"settings-{name}", {"wsqueue": ours, **trials}, rows, rounds=1, default=False)


def _large(name, make, count, size, batch):
    grids = (_grid(make, peer, count, size, batch=batch, connections=[2, 4]) for peer in ("pgmq", "pgqueuer"))
    return _search(name, make("wsqueue", count, size), *grids)


BENCHMARKS = [
    _search(
        "publish",
        publish.bulk("wsqueue", 50_000),
        _grid(publish.bulk, "pgmq", 50_000, batch=[200, 1000, 5000], connections=[1, 2, 4]),
        _grid(publish.bulk, "pgmq_sync", 50_000, batch=[1000], connections=[1, 4]),
        _grid(publish.bulk, "pgqueuer", 30_000, batch=[1000, 5000], connections=[1, 2, 4]),
        _grid(publish.bulk, "procrastinate", 8000, batch=[200, 1000], connections=[2, 4]),
        _grid(publish.bulk, "awa", 20_000, batch=[1000, 5000], connections=[1, 2, 4]),
        _grid(publish.bulk, "redis", 50_000, batch=[200, 1000, 5000]),
    ),
    _search(
        "consume",
        consume.backlog("wsqueue", 50_000),
        _grid(consume.backlog, "pgmq", 50_000, batch=[200, 1000, 5000], connections=[1, 2, 4]),
        _grid(consume.backlog, "pgmq_sync", 50_000, batch=[1000], connections=[1, 4]),
        _grid(consume.backlog, "redis", 100_000, batch=[500, 2000, 10_000], consumers=[1, 2]),
    ),
    _search(
        "pipeline",
        pipeline.pipeline("wsqueue", 50_000),
        _grid(pipeline.pipeline, "redis", 50_000, batch=[200, 1000, 5000], separate=[False, True]),
    ),
    _search(
        "workers",
        consume.backlog("wsqueue", 10_000),
        _grid(consume.backlog, "pgqueuer", 10_000, batch=[100, 1000, 5000], connections=[1, 4]),
        _grid(consume.backlog, "procrastinate", 1000, concurrency=[1, 8, 32], delete_jobs=["never", "successful"]),
        _grid(consume.backlog, "awa", 10_000, workers=[64, 256, 1024, 4096], claimers=[1, 2]),
    ),
    _search(
        "insert",
        consume.backlog("wsqueue", 5000, insert=True),
        _grid(consume.backlog, "pgmq", 5000, insert=[True], batch=[50, 200], connections=[4, 16, 32]),
        _grid(consume.backlog, "pgmq_sync", 5000, insert=[True], batch=[100], connections=[4, 16]),
    ),
    _large("publish-16KiB", publish.bulk, 2000, 2**14, [20, 100, 500]),
    _large("publish-1MiB", publish.bulk, 40, 2**20, [1, 5]),
    _large("consume-16KiB", consume.backlog, 2000, 2**14, [20, 100, 500]),
    _large("consume-1MiB", consume.backlog, 40, 2**20, [1, 5]),
]
