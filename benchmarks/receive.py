"""How fast each library turns a feed into Python strings.

Each contender connects, takes every message in a Python loop or callback, and returns the seconds from before the
connect to the last message. wsqueue has its default settings, and the peers their fastest.
"""

import time

from benchmarks.feed import SMALL
from benchmarks.harness import Benchmark, Failed, Trial
from benchmarks.rows import BANDWIDTH, Row


def _consume(messages, feed, began):
    count, text = 0, None
    for count, text in enumerate(messages, 1):  # noqa: B007
        if count == feed.count:
            break
    return _checked(count, text, feed, began)


def _checked(count, last, feed, began):
    seconds = time.perf_counter() - began
    if count != feed.count or last != feed.last:
        raise Failed(f"{count} of {feed.count} messages arrived, or the last was the wrong one")
    return seconds


def with_wsqueue(feed):
    from wsqueue import WebSocketSource

    began = time.perf_counter()
    with WebSocketSource(feed.url, ssl_context=feed.ssl_context) as source:
        return _consume(source, feed, began)


def with_websockets(feed):
    from websockets.sync.client import connect

    began = time.perf_counter()
    with connect(feed.url, ssl=feed.ssl_context, max_size=None, max_queue=None, proxy=None) as connection:
        return _consume(connection, feed, began)


def with_websocket_client(feed):
    import websocket

    began = time.perf_counter()
    # Its own UTF-8 check is very slow, and decoding checks the text anyway.
    connection = websocket.create_connection(
        feed.url, sslopt={"context": feed.ssl_context}, skip_utf8_validation=True, http_no_proxy=["127.0.0.1"]
    )
    try:
        return _consume(connection, feed, began)
    finally:
        connection.close()


def with_picows(feed):
    import picows
    import uvloop

    class Listener(picows.WSListener):
        count, text, seconds = 0, None, None

        def on_ws_frame(self, transport, frame):
            self.text = frame.get_payload_as_utf8_text()
            self.count += 1
            if self.count == feed.count:
                self.seconds = _checked(self.count, self.text, feed, began)
                transport.disconnect()

    async def receive():
        transport, listener = await picows.ws_connect(Listener, feed.url, ssl_context=feed.ssl_context)
        await transport.wait_disconnected()
        return listener.seconds or _checked(listener.count, listener.text, feed, began)

    began = time.perf_counter()
    return uvloop.run(receive())


def timed(trial, contender=with_wsqueue):
    rate = trial.count / contender(trial.feed)
    return {"rate": rate, "bytes": rate * trial.size}


def _workload(name, title, count, size=SMALL, tls=False, **targets):
    slow = count // 8 if size == SMALL else count
    contenders = {
        "wsqueue": (with_wsqueue, count),
        "websockets.sync": (with_websockets, slow),
        "websocket-client": (with_websocket_client, slow),
        "picows": (with_picows, count),
    }
    trials = {label: Trial(timed, n, {"contender": run}, size, {"tls": tls}) for label, (run, n) in contenders.items()}
    row = Row(title, against=("websockets.sync",), beside=("websocket-client", "picows"), **targets)
    return Benchmark(name, trials, [row], database=False)


BENCHMARKS = [
    _workload("receive", "Receive through the iterator", 1_000_000, floor=8, goal=15),
    _workload("receive-TLS", "Receive, TLS", 500_000, tls=True),
    _workload("receive-16KiB", "Receive, 16 KiB", 20_000, 2**14),
    _workload("receive-1MiB", "Receive, 1 MiB", 300, 2**20),
    # Level figures mean that time is linear in a message's size and in its fragments.
    Benchmark(
        "receive-linear",
        {
            "1 MiB": Trial(timed, 64, size=2**20, fed={}),
            "16 MiB": Trial(timed, 4, size=2**24, fed={}),
            "1,024 fragments": Trial(timed, 512, size=2**14, fed={"fragments": 2**10}),
            "262,144 fragments": Trial(timed, 2, size=2**22, fed={"fragments": 2**18}),
        },
        [
            Row("Receive, 16 MiB", "16 MiB", ("1 MiB",), figure="bytes", unit=BANDWIDTH),
            Row(
                "Receive, 262,144 fragments", "262,144 fragments", ("1,024 fragments",), figure="bytes", unit=BANDWIDTH
            ),
        ],
        database=False,
    ),
]
