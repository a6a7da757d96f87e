"""awa on its queue storage engine, which it fills by COPY. Its workers are Rust tasks that call an async handler."""

import asyncio
from contextlib import contextmanager
from dataclasses import make_dataclass
from functools import partial

import awa

from benchmarks.harness import selected
from benchmarks.queues import batches, payloads, watching
from benchmarks.queues.loops import event_loop, share

stored = partial(selected, "SELECT args FROM awa.jobs")
watcher = partial(watching, "SELECT FROM awa.jobs WHERE state <> 'completed' LIMIT 1")

Trade = make_dataclass("Trade", list(next(payloads(1))))


def install(dsn):
    async def migrate():
        async with awa.AsyncClient(dsn) as client:
            await client.migrate()
            await client.install_queue_storage()

    asyncio.run(migrate())


@contextmanager
def publisher(dsn, batch=1000, connections=1):
    client = awa.AsyncClient(dsn, max_connections=connections)
    send = partial(client.enqueue_many_copy, kind="trade")
    with event_loop() as run:
        yield lambda all: run(share(send, batches(all, batch), connections))
        run(client.close())


def consume(dsn, handle, workers=256, claimers=1, batch=512):
    async def trade(job):
        handle(vars(job.args))

    async def work():
        client = awa.AsyncClient(dsn, max_connections=20)
        client.task(Trade, kind="trade")(trade)
        queue = {"name": "default", "max_workers": workers, "claimers": claimers, "claim_batch_size": batch}
        await client.start([queue], poll_interval_ms=25)
        await asyncio.Event().wait()

    with event_loop() as run:
        run(work())
