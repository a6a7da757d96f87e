"""Redis Streams, which syncs its log before each reply, through redis-py with hiredis and orjson."""

import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress

import orjson
import redis

from benchmarks.feed import connect
from benchmarks.harness import Failed, until
from benchmarks.queues import batches
from tests.support import free_port
from tests.support.processes import Undertaker

# No snapshot or rewrite of the log may slow a run.
_SETTINGS = {"appendonly": "yes", "appendfsync": "always", "save": "", "auto-aof-rewrite-percentage": 0}


def _client(dsn):
    client = redis.Redis.from_url(dsn, protocol=2, socket_timeout=None)
    for command in ("XRANGE", "XREADGROUP"):  # as hiredis parsed them, without a dict for each entry
        client.set_response_callback(command, lambda reply, **_: reply)
    return client


@contextmanager
def server():
    def answers():
        if process.poll() is not None:
            raise Failed(f"redis-server ended with status {process.returncode}")
        with suppress(redis.ConnectionError), _client(dsn) as client:
            return client.ping()

    if not redis.utils.HIREDIS_AVAILABLE:
        raise Failed("redis-py needs hiredis to be at its best")
    with tempfile.TemporaryDirectory(prefix="wsqueue-redis-", dir="/tmp") as folder:  # on PostgreSQL's disk
        port = free_port()
        dsn, settings = f"redis://127.0.0.1:{port}", {**_SETTINGS, "bind": "127.0.0.1", "port": port, "dir": folder}
        arguments = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        with subprocess.Popen(["redis-server", *arguments], stdout=subprocess.DEVNULL) as process:
            undertaker = Undertaker('kill -KILL "$1"; rm -rf "$2"', process.pid, folder)
            try:
                until(answers, "redis-server")
                yield dsn
            finally:
                process.kill()
                undertaker.dismiss()


def install(dsn):
    with _client(dsn) as client:
        client.xgroup_create("bench", "workers", id=0, mkstream=True)


def _add(client, texts):
    pipeline = client.pipeline(transaction=False)
    for text in texts:
        pipeline.execute_command(b"XADD", b"bench", b"*", b"p", text)
    pipeline.execute()


@contextmanager
def publisher(dsn, batch=1000):
    with _client(dsn) as client:
        client.ping()
        yield lambda all: [_add(client, map(orjson.dumps, some)) for some in batches(all, batch)]


def ingest(dsn, feed, batch=1000):
    with _client(dsn) as client, closing(connect(feed)) as connection:
        for numbers in batches(range(feed.count), batch):
            _add(client, [connection.recv_data()[1] for _ in numbers])


def consume(dsn, handle, batch=2000):
    """Entries are acknowledged but never deleted, which spares Redis that work."""
    client = _client(dsn)
    while True:
        [(_, entries)] = client.xreadgroup("workers", "worker", {"bench": ">"}, count=batch, block=0)
        for _, (_, text) in entries:
            handle(orjson.loads(text))
        client.xack("bench", "workers", *[id for id, _ in entries])


@contextmanager
def watcher(dsn):
    def finished():
        [group] = client.xinfo_groups("bench")
        return not group["pending"] and group["last-delivered-id"] == client.xinfo_stream("bench")["last-generated-id"]

    with _client(dsn) as client:
        yield finished


def stored(dsn):
    with _client(dsn) as client:
        return [orjson.loads(text)["seq"] for _, (_, text) in client.xrange("bench")]
