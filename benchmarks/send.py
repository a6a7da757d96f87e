"""How fast each library sends text messages, and makes requests one after another.

The clock runs from the first send until the server has read everything and sent the last message back. Nobody
compresses.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from benchmarks.feed import SMALL, connect, message
from benchmarks.harness import PATIENCE, Benchmark, Failed, Trial, until
from benchmarks.rows import Row

# Each contender yields its functions to send, to receive, and to do both.


@contextmanager
def with_wsqueue(feed):
    from wsqueue import WebSocketSource

    with WebSocketSource(feed.url, ssl_context=feed.ssl_context) as source:
        until(lambda: source.connected, "the connection")
        yield source.send, lambda: source.get(PATIENCE), lambda text: source.request(text, text.__eq__)


@contextmanager
def with_websockets(feed):
    from websockets.sync.client import connect

    with connect(feed.url, ssl=feed.ssl_context, compression=None, max_size=None, proxy=None) as connection:
        yield connection.send, connection.recv, lambda text: (connection.send(text), connection.recv())[1]


@contextmanager
def with_websocket_client(feed):
    with closing(connect(feed)) as connection:
        yield connection.send, connection.recv, lambda text: (connection.send(text), connection.recv())[1]


def sends(trial, contender, threads=1):
    texts = [message(number, trial.size) for number in range(trial.count)]

    def send_share(thread):
        for text in texts[thread::threads]:
            send(text)

    with contender(trial.feed) as (send, receive, _), ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(send_share, range(threads)))
        last = receive()
        seconds = time.perf_counter() - began
    if last not in texts[-threads:]:
        raise Failed("the server's last message is not one that was sent last")
    return {"rate": trial.count / seconds}


def requests(trial, contender):
    texts = [message(number, trial.size) for number in range(trial.count)]
    with contender(trial.feed) as (_, _, request):
        began = time.perf_counter()
        replies = list(map(request, texts))
        seconds = time.perf_counter() - began
    if replies != texts:
        raise Failed("a request got the wrong reply")
    return {"rate": trial.count / seconds}


def _workload(name, title, count, size=SMALL, *, run=sends, tls=False, floor=None, goal=None, **options):
    fed = {"tls": tls, "echo_every": 1 if run is requests else sys.maxsize}
    contenders = {
        "wsqueue": with_wsqueue,
        "websockets.sync": with_websockets,
        "websocket-client": with_websocket_client,
    }
    trials = {label: Trial(run, count, {"contender": each, **options}, size, fed) for label, each in contenders.items()}
    row = Row(title, against=("websockets.sync",), beside=("websocket-client",), floor=floor, goal=goal)
    return Benchmark(name, trials, [row], database=False)


BENCHMARKS = [
    _workload("send", "Send", 50_000, floor=2, goal=4),
    _workload("send-threads", "Send from 4 threads", 30_000, threads=4),
    _workload("send-TLS", "Send, TLS", 30_000, tls=True),
    _workload("send-16KiB", "Send, 16 KiB", 5_000, 2**14),
    _workload("send-1MiB", "Send, 1 MiB", 100, 2**20),
    _workload("request", "Request and reply", 5_000, run=requests),
]
