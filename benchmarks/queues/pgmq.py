"""pgmq through its asyncpg client, with the SQL that its package ships."""

import asyncio
from contextlib import contextmanager, nullcontext
from functools import partial

import asyncpg
import pgmq

from benchmarks.harness import connected, selected
from benchmarks.queues import batches, watching
from benchmarks.queues.loops import event_loop, share, together

stored = partial(selected, "SELECT message FROM pgmq.q_bench")
watcher = partial(watching, "SELECT FROM pgmq.q_bench LIMIT 1")


def install(dsn):
    pgmq.install_pgmq_from_sql(dsn=dsn)
    with connected(dsn) as sql:
        sql("SELECT pgmq.create('bench')")


async def _client(dsn, connections):
    pool = await asyncpg.create_pool(dsn, min_size=connections, max_size=connections)
    client = pgmq.AsyncPGMQueue(pool=pool, init_extension=False)
    await client.init()
    return client


@contextmanager
def publisher(dsn, batch=1000, connections=1):
    with event_loop() as run:
        client = run(_client(dsn, connections))
        yield lambda all: run(share(lambda some: client.send_batch("bench", some), batches(all, batch), connections))
        run(client.pool.close())


@contextmanager
def one_by_one(dsn, hold=True):
    """With ``hold`` it keeps one connection, which spares the round trip in which asyncpg's pool resets it."""

    async def store(payloads):
        async with client.pool.acquire() if hold else nullcontext() as conn:
            for payload in payloads:
                await client.send("bench", payload, conn=conn)

    with event_loop() as run:
        client = run(_client(dsn, 1))
        yield lambda payloads: run(store(payloads))
        run(client.pool.close())


def consume(dsn, handle, batch, connections, insert=False):
    async def read(messages, conn):
        for message in messages:
            handle(message.message)
        await client.delete_batch("bench", [message.msg_id for message in messages], conn=conn)

    async def write(messages, conn):
        for message in messages:
            async with conn.transaction():
                await conn.execute("INSERT INTO effect VALUES ($1)", message.message["seq"])
                handle(message.message)
                await client.delete("bench", message.msg_id, conn=conn)

    async def work():
        async with client.pool.acquire() as conn:
            while True:
                if messages := await client.read_batch("bench", vt=300, batch_size=batch, conn=conn):
                    await (write if insert else read)(messages, conn)
                else:
                    await asyncio.sleep(0.1)

    with event_loop() as run:
        client = run(_client(dsn, connections))
        run(together(work, connections))
