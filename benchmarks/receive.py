"""How fast each library turns a feed into Python strings.

Each contender connects, takes every message in a Python loop or callback, and returns the seconds from before the
connect to the last message. wsqueue has its default settings, and the peers their fastest.
"""

import itertools
import threading
import time
from functools import partial

from benchmarks.feed import SMALL
from benchmarks.harness import PATIENCE, Benchmark, Failed, Trial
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


def with_wsqueue(feed, read=iter, **options):
    from wsqueue import WebSocketSource

    began = time.perf_counter()
    with WebSocketSource(feed.url, ssl_context=feed.ssl_context, **options) as source:
        return _consume(read(source), feed, began)


def with_get(feed, timeout=None):
    from wsqueue import WebSocketSource

    began = time.perf_counter()
    with WebSocketSource(feed.url) as source:
        for _ in range(feed.count):
            text = source.get(timeout)
        return _checked(feed.count, text, feed, began)


def _in_batches(source):
    return itertools.chain.from_iterable(iter(partial(source.get_batch, 100), None))


def with_processor(feed, **options):
    from wsqueue import Processor, WebSocketSource

    calls, done = itertools.count(1), threading.Event()

    def handle(text):
        if next(calls) == feed.count:
            done.set()

    def handle_batch(texts):
        for _ in texts:
            if next(calls) == feed.count:
                done.set()

    began = time.perf_counter()
    handler = handle_batch if "batch_size" in options else handle
    with Processor(WebSocketSource(feed.url), handler, **options) as processor:
        done.wait(PATIENCE)
        seconds = time.perf_counter() - began
    if (handled := processor.stats()["handled"]) != feed.count:
        raise Failed(f"{handled} of {feed.count} messages were handled")
    return seconds


def _number(text):
    return text[7 : text.index(",")]


def _symbol(text):
    return text.partition("SYM")[2][:2]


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


def _workload(name, title, count, size=SMALL, fed=None, *, match_picows=False, **targets):
    """The iterator beside each peer that can read such a feed. Only websockets has compression."""
    fed, slow = fed or {}, count // 8 if size == SMALL else count
    contenders = {"wsqueue": (with_wsqueue, count), "websockets.sync": (with_websockets, slow)}
    if not fed.get("deflate"):
        contenders |= {"websocket-client": (with_websocket_client, slow), "picows": (with_picows, count)}
    trials = {label: Trial(timed, n, {"contender": run}, size, fed) for label, (run, n) in contenders.items()}
    rows = [Row(title, against=("websockets.sync",), beside=tuple(contenders)[2:], **targets)]
    if match_picows:
        rows.append(Row(f"{title}, against picows", against=("picows",), goal=1))
    return Benchmark(name, trials, rows, database=False)


def _ways(name, count, size, ways):
    """Other ways of reading one feed. Each has a label, a contender and its row's targets."""
    slow = count // 8 if size == SMALL else count
    trials = {label: Trial(timed, count, {"contender": run}, size, {}) for label, run, _ in ways}
    trials["websockets.sync"] = Trial(timed, slow, {"contender": with_websockets}, size, {})
    rows = [Row(f"Receive {label}", label, ("websockets.sync",), **targets) for label, _, targets in ways]
    return Benchmark(name, trials, rows, database=False)


BENCHMARKS = [
    _workload("receive", "Receive through the iterator", 1_000_000, floor=8, goal=15),
    _ways(
        "receive-calls",
        400_000,
        SMALL,
        [
            ("through get()", with_get, {"floor": 5, "goal": 8}),
            ("through get() with a timeout", partial(with_get, timeout=PATIENCE), {"floor": 5, "goal": 8}),
            ("through get_batch(100)", partial(with_wsqueue, read=_in_batches), {}),
            ("with on_frame", partial(with_wsqueue, on_frame=lambda text, ws: [text]), {}),
            ("with item_id", partial(with_wsqueue, item_id=_number), {}),
        ],
    ),
    _ways(
        "receive-processor",
        400_000,
        SMALL,
        [
            ("through a Processor", with_processor, {"floor": 4, "goal": 8}),
            ("through a Processor, 8 threads", partial(with_processor, concurrency=8), {}),
            ("through a Processor, 8 threads, 50 keys", partial(with_processor, concurrency=8, key=_symbol), {}),
            ("through a Processor, 8 threads, a key each", partial(with_processor, concurrency=8, key=_number), {}),
            ("through a Processor, batches of 100", partial(with_processor, batch_size=100, batch_timeout=0.01), {}),
        ],
    ),
    _ways(
        "receive-calls-16KiB",
        20_000,
        2**14,
        [("through get(), 16 KiB", with_get, {}), ("through a Processor, 16 KiB", with_processor, {})],
    ),
    _workload("receive-TLS", "Receive, TLS", 500_000, fed={"tls": True}),
    _workload("receive-TLS-16KiB", "Receive, TLS, 16 KiB", 10_000, 2**14, {"tls": True}),
    _workload("receive-compressed", "Receive compressed", 200_000, fed={"deflate": True}, floor=5, goal=7),
    _workload("receive-compressed-16KiB", "Receive compressed, 16 KiB", 4_000, 2**14, {"deflate": True}),
    _workload("receive-16KiB", "Receive, 16 KiB", 20_000, 2**14, floor=2.5, match_picows=True),
    _workload("receive-1MiB", "Receive, 1 MiB", 300, 2**20, floor=2, match_picows=True),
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
