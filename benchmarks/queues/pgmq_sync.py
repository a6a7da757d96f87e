"""pgmq through its psycopg client, on threads."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pgmq

from benchmarks.queues import batches
from benchmarks.queues.pgmq import install, stored, watcher

__all__ = ["consume", "install", "publisher", "stored", "watcher"]


def _client(dsn, connections):
    client = pgmq.SyncPGMQueue(conn_string=dsn, pool_size=connections, init_extension=False)
    client.pool.resize(connections)
    client.pool.wait()
    return client


@contextmanager
def publisher(dsn, batch=1000, connections=1):
    with closing(_client(dsn, connections)) as client, ThreadPoolExecutor(connections) as threads:
        yield lambda all: list(threads.map(lambda some: client.send_batch("bench", some), batches(all, batch)))


def consume(dsn, handle, batch, connections, insert=False):
    def read(messages):
        for message in messages:
            handle(message.message)
        client.delete_batch("bench", [message.msg_id for message in messages])

    def write(messages):
        with client.pool.connection() as conn:
            for message in messages:
                conn.execute("INSERT INTO effect VALUES (%s)", [message.message["seq"]])
                handle(message.message)
                client.delete("bench", message.msg_id, conn=conn)
                conn.commit()

    def work(_):
        while True:
            if messages := client.read_batch("bench", vt=300, batch_size=batch):
                (write if insert else read)(messages)
            else:
                time.sleep(0.1)

    client = _client(dsn, connections)
    list(ThreadPoolExecutor(connections).map(work, range(connections)))
