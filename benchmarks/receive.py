"""How fast each library turns a feed into Python strings: ``python -m benchmarks.receive [WORKLOAD | scaling ...]``.

Each contender connects, takes every message in a Python loop or callback, and returns the seconds from before the
connect to the last message. wsqueue has its default settings, and the peers their fastest.
"""

import statistics
import sys
import time

from benchmarks.feed import SMALL, Feed

#: The count, size and TLS of each workload.
WORKLOADS = {
    "small": (300_000, SMALL, False),
    "small-tls": (300_000, SMALL, True),
    "16KiB": (20_000, 16 * 1024, False),
    "1MiB": (300, 1024 * 1024, False),
}


def _consume(messages, feed, began):
    count, text = 0, None
    for count, text in enumerate(messages, 1):  # noqa: B007
        if count == feed.count:
            break
    return _checked(count, text, feed, began)


def _checked(count, last, feed, began):
    seconds = time.perf_counter() - began
    if count != feed.count or last != feed.last:
        raise AssertionError(f"{count} of {feed.count} messages arrived, or the last was the wrong one")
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
    import asyncio

    import picows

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
    return asyncio.run(receive())


CONTENDERS = {
    "wsqueue": with_wsqueue,
    "websockets.sync": with_websockets,
    "websocket-client": with_websocket_client,
    "picows": with_picows,
}


def scaling():
    """wsqueue's seconds for the same 32 MiB, and the same 2**18 fragments, as ever fewer and larger messages.

    Level figures mean that time is linear in a message's size and in its fragments.
    """
    feeds = {f"{mib} MiB a message": Feed(32 // mib, mib << 20) for mib in (1, 4, 16)}
    feeds |= {f"{n} fragments a message": Feed(2**18 // n, 16 * n, fragments=n) for n in (2**10, 2**14, 2**18)}
    seconds = {}
    for name, feed in feeds.items():
        with feed:
            seconds[name] = statistics.median(with_wsqueue(feed) for _ in range(3))
    return seconds


def main(workloads, rounds=3):
    for workload in workloads:
        if workload == "scaling":
            for name, seconds in scaling().items():
                print(f"{name:28} {seconds:8.3f} s")
            continue
        with Feed(*WORKLOADS[workload]) as feed:
            runs = [{name: contender(feed) for name, contender in CONTENDERS.items()} for _ in range(rounds)]
        rates = {name: feed.count / statistics.median(run[name] for run in runs) for name in CONTENDERS}
        for name, rate in rates.items():
            print(f"{workload:10} {name:17} {rate:12,.0f}/s {rate / rates['websockets.sync']:6.1f}x", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [*WORKLOADS, "scaling"])
