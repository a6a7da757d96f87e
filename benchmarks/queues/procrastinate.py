"""procrastinate on psycopg, with orjson and an async task."""

from contextlib import contextmanager
from functools import partial

import orjson
from procrastinate import App, PsycopgConnector

from benchmarks.harness import selected
from benchmarks.queues import batches, watching
from benchmarks.queues.loops import event_loop, share

stored = partial(selected, "SELECT args FROM procrastinate_jobs")
watcher = partial(watching, "SELECT FROM procrastinate_jobs WHERE status IN ('todo', 'doing') LIMIT 1")


@contextmanager
def _app(dsn, connections=1, handle=None):
    connector = PsycopgConnector(
        conninfo=dsn, min_size=connections, max_size=connections, json_dumps=orjson.dumps, json_loads=orjson.loads
    )
    app = App(connector=connector)

    @app.task(name="trade")
    async def trade(**payload):
        handle(payload)

    with event_loop() as run:
        run(connector.open_async())
        yield run, app
        run(connector.close_async())


def install(dsn):
    with _app(dsn) as (run, app):
        run(app.schema_manager.apply_schema_async())


@contextmanager
def publisher(dsn, batch=1000, connections=1):
    with _app(dsn, connections) as (run, app):
        task = app.tasks["trade"]
        yield lambda all: run(share(lambda some: task.batch_defer_async(*some), batches(all, batch), connections))


def consume(dsn, handle, concurrency, delete_jobs="never"):
    with _app(dsn, min(concurrency + 1, 10), handle) as (run, app):
        run(app.run_worker_async(concurrency=concurrency, delete_jobs=delete_jobs, install_signal_handlers=False))
