"""Three kinds of feed, each stored exactly once and in order by processes that keep failing."""

import random
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from tests.support import eventually
from tests.support.chaos import Chaos
from tests.support.feeds import feed
from tests.support.proxy import Proxy
from wsqueue import Broker

WRITER = """
    import logging, sys, time, wsqueue
    logging.disable()
    dsn, url, kind, lease = sys.argv[1:]
    import wsqueue.ingest
    wsqueue.ingest.election.LEASE = float(lease)
    broker = wsqueue.Broker(dsn)
    source = wsqueue.WebSocketSource(lambda: f"{url}/?cursor={broker.checkpoint('feed') or 0}", backoff=0.05)
    once = lambda text: wsqueue.Message("t", int(text), dedupe_id=text)
    options = {
        "resumes": {"position": int},
        "replays": {"position": int, "transform": once},
        "resends": {"transform": once, "on_stored": source.send},
    }
    while True:
        try:
            wsqueue.run(wsqueue.Ingest(broker, source, "default", name="feed", **options[kind]))
            break
        except wsqueue.DatabaseUnavailable:  # at the start
            time.sleep(0.1)
"""


class Events:
    """A feed of the numbers from 1 on, which grows by 2,000 a second until it is told to end."""

    def __init__(self, kind):
        self._kind = kind
        self._began = time.monotonic()
        self._chance = random.Random(kind)
        self._acknowledged = set()
        self._connections = []
        self.last = None

    def newest(self):
        return self.last or int((time.monotonic() - self._began) * 2000)

    def serve(self, connection):
        self._connections.append(connection)
        cursor = int(connection.request.path.rpartition("=")[2])
        n = {"resumes": cursor + 1, "replays": max(1, cursor - self._chance.randrange(50)), "resends": 1}[self._kind]
        while True:
            while n <= self.newest():
                if n not in self._acknowledged:
                    connection.send(str(n))
                if self._kind == "replays" and n > 9 and self._chance.random() < 0.01:
                    connection.send(str(n - 9))
                n += 1
            with suppress(TimeoutError):
                while True:
                    self._acknowledged.add(int(connection.recv(timeout=0.002)))

    def drop(self):
        for connection in self._connections:
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)


class AgainstTheLeader(Chaos):
    def victim(self):
        return eventually(lambda: {process.pid: process for process in self.processes}.get(leader_of(self._cluster)))


def leader_of(cluster):
    return cluster.sql("SELECT max(split_part(leader_name, ':', -1)::int) FROM wsqueue.ingest")[0][0]


@pytest.mark.parametrize("kind", ["resumes", "replays", "resends"])
def test_every_event_is_stored_once_and_in_order_whatever_fails(cluster, spawn, soak, kind):
    events = Events(kind)

    def count():
        return cluster.sql("SELECT coalesce(max(stored), 0) FROM wsqueue.ingest")[0][0]

    def progress():
        before = count()
        eventually(lambda: count() > before, timeout=60)

    def until_another_has_written(victim):
        eventually(lambda: leader_of(cluster) != victim.pid, timeout=60)
        progress()

    with ExitStack() as stack:
        stack.enter_context(Broker(cluster.dsn)).migrate()
        url = stack.enter_context(feed(events.serve, compression=None))
        proxy = stack.enter_context(Proxy(cluster.port))
        chaos = AgainstTheLeader(
            *(kind, lambda: spawn(WRITER, cluster.dsn_at(proxy.port), url, kind, 8 if soak else 3), 2, cluster, proxy),
            commits=[b".ingest_batch("],
            freeze_for=until_another_has_written,
            extra=[events.drop],
        )
        chaos.rage(8 if soak else 1, progress)
        events.last = events.newest() + 100
        eventually(lambda: count() >= events.last, timeout=60)
        for process in chaos.processes:
            assert process.poll() is None
            process.end()
    with Broker(cluster.dsn) as broker:
        numbers = [message.payload for message in broker.peek(limit=10**7)]
    assert numbers == list(range(1, len(numbers) + 1)) and len(numbers) >= events.last
