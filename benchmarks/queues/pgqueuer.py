"""pgqueuer on asyncpg, with durable tables. Its payloads are bytes, so it is given orjson."""

from contextlib import contextmanager
from functools import partial

import asyncpg
import orjson
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from benchmarks.harness import selected
from benchmarks.queues import batches, watching
from benchmarks.queues.loops import event_loop, share

stored = partial(selected, "SELECT convert_from(payload, 'UTF8') FROM pgqueuer")
watcher = partial(watching, "SELECT FROM pgqueuer LIMIT 1")


@contextmanager
def _queries(dsn, connections=1):
    with event_loop() as run:
        if connections == 1:
            link = run(asyncpg.connect(dsn))
            yield run, Queries(AsyncpgDriver(link))
        else:
            link = run(asyncpg.create_pool(dsn, min_size=connections, max_size=connections))
            yield run, Queries(AsyncpgPoolDriver(link))
        run(link.close())


def install(dsn):
    with _queries(dsn) as (run, queries):
        run(queries.install())


@contextmanager
def publisher(dsn, batch=1000, connections=1):
    def send(some):
        return queries.enqueue(["trade"] * len(some), [orjson.dumps(payload) for payload in some], [0] * len(some))

    with _queries(dsn, connections) as (run, queries):
        yield lambda all: run(share(send, batches(all, batch), connections))


@contextmanager
def sender(dsn):
    with _queries(dsn) as (run, queries):
        yield lambda payload: run(queries.enqueue("trade", orjson.dumps(payload)))


def consume(dsn, handle, batch=10, connections=1):
    with _queries(dsn, connections) as (run, queries):
        manager = QueueManager(queries)

        @manager.entrypoint("trade")
        async def trade(job):
            handle(orjson.loads(job.payload))

        run(manager.run(batch_size=batch))
