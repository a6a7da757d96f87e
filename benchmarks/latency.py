"""How long one message takes to reach its handler when nothing else is going on."""

import queue as stdlib_queue
import random
import statistics
import time

from benchmarks import queues
from benchmarks.harness import PATIENCE, Benchmark, Failed, Trial, processes
from benchmarks.rows import MILLISECONDS, Row, percentile
from wsqueue import Broker, Ingest, WebSocketSource
from wsqueue.testing import Feed

#: The pause before each message. It outlasts the quick polling that follows any activity, so consumers are asleep.
QUIET = (0.08, 0.1)


class Stopwatch:
    """Times messages from this process to a handler in one forked from it. Both read the same clock."""

    def __init__(self):
        self._arrivals = processes.Queue()

    def handle(self, payload):
        self._arrivals.put((payload["seq"], time.monotonic()))

    def time(self, send, count):
        _, *delays = [self._one(send, each) for each in queues.payloads(count + 1)]  # the first waits for the start
        return {"median": statistics.median(delays), "p99": percentile(delays, 99)}

    def _one(self, send, payload):
        time.sleep(random.uniform(*QUIET))
        sent = time.monotonic()
        send(payload)
        try:
            seq, arrived = self._arrivals.get(timeout=PATIENCE)
        except stdlib_queue.Empty:
            raise Failed(f"message {payload['seq']} never arrived") from None
        if seq != payload["seq"]:
            raise Failed(f"message {seq} arrived in place of {payload['seq']}")
        return arrived - sent


def from_publish(trial, queue):
    queue, stopwatch = queues.load(queue), Stopwatch()
    queue.install(trial.dsn)
    with queues.running(lambda: queue.consume(trial.dsn, stopwatch.handle)), queue.sender(trial.dsn) as send:
        return stopwatch.time(send, trial.count)


def from_frame(trial):
    """The ingest and the consumer share a process, and the feed is in this one."""
    queue, stopwatch, urls = queues.load("wsqueue"), Stopwatch(), processes.SimpleQueue()
    queue.install(trial.dsn)
    connections = stdlib_queue.Queue()

    def pipeline():
        with Ingest(Broker(trial.dsn), WebSocketSource(urls.get()), "default", name="bench"):
            queue.consume(trial.dsn, stopwatch.handle)

    def stay(connection):
        connections.put(connection)
        connection.recv(timeout=None)

    with queues.running(pipeline) as finish, Feed(stay) as feed:
        urls.put(feed.url)
        figures = stopwatch.time(connections.get(timeout=PATIENCE).send, trial.count)
        finish()  # before the feed hangs up
    return figures


BENCHMARKS = [
    Benchmark(
        "latency",
        {queue: Trial(from_publish, 100, {"queue": queue}) for queue in ("wsqueue", "pgqueuer")},
        [
            Row(
                "Idle publish to handler: median",
                against=("pgqueuer",),
                figure="median",
                unit=MILLISECONDS,
                floor=1.3,
                goal=2,
            ),
            Row("Idle publish to handler: p99", beside=("pgqueuer",), figure="p99", unit=MILLISECONDS, floor=0.025),
        ],
        rounds=5,  # because the machine's wake-up times drift
    ),
    Benchmark(
        "latency-ingest",
        {"wsqueue": Trial(from_frame, 60)},
        [Row("Quiet feed to handler: median", figure="median", unit=MILLISECONDS, floor=0.01)],
        rounds=1,
    ),
]
