"""wsqueue through its public interface, with its default settings unless a row is about one of them."""

import logging
import os
import time
from contextlib import contextmanager
from operator import itemgetter

import msgspec

from benchmarks.feed import number_of
from benchmarks.harness import PATIENCE
from wsqueue import Broker, Consumer, Ingest, Message, WebSocketSource


def install(dsn):
    with Broker(dsn) as broker:
        broker.migrate()


def purge(dsn):
    with Broker(dsn) as broker:
        broker.purge("default")


@contextmanager
def publisher(dsn, keys=None, delay=None, singly=False):
    def store(payloads):
        if singly:
            with broker.transaction():
                for payload in payloads:
                    broker.publish("trade", payload)
            return
        if keys:
            messages = (Message("trade", payload, key=payload["seq"] % keys) for payload in payloads)
        else:
            messages = (Message("trade", payload) for payload in payloads)
        broker.publish_many(messages, delay=delay)

    with Broker(dsn) as broker:
        broker.queues()  # connects
        yield store


@contextmanager
def sender(dsn, **options):
    with Broker(dsn, **options) as broker:
        broker.queues()
        yield lambda payload: broker.publish("trade", payload)


@contextmanager
def one_by_one(dsn):
    with sender(dsn) as send:
        yield lambda payloads: list(map(send, payloads))


def consume(dsn, handle, insert=False, fail_every=None, process=None, **options):
    def read(message):
        handle(message.payload)

    def write(message):
        with message.conn.cursor() as cursor:
            cursor.execute("INSERT INTO effect VALUES (%s)", [message.payload["seq"]])
        handle(message.payload)

    def write_many(messages):
        payloads = [message.payload for message in messages]
        with messages[0].conn.cursor() as cursor:
            cursor.execute("INSERT INTO effect SELECT unnest(%s)", [[payload["seq"] for payload in payloads]])
        for payload in payloads:
            handle(payload)

    def fail_some(message):
        payload = message.payload
        if payload["seq"] % fail_every == 0 and message.attempt == 1:
            raise TimeoutError("the first attempt fails")
        handle(payload)

    if fail_every:
        logging.basicConfig(filename=os.devnull)  # each failure is still formatted and written
    handler = (write_many if "batch_size" in options else write) if insert else fail_some if fail_every else read
    broker = Broker(dsn)
    while process:
        if not broker.process("default", handler, limit=process):
            time.sleep(0.1)
    Consumer(broker, "default", handler, **options).start().wait()


class _Numbered(msgspec.Struct):
    seq: int


def make_ingest(broker, feed, callbacks=False, item_id=False):
    """With ``callbacks``, each frame is decoded once, and gives a position, a message and one of 50 keys."""
    if not callbacks:
        numbered = msgspec.json.Decoder(_Numbered).decode
        options = {"item_id": lambda text: numbered(text).seq} if item_id else {}
        source = WebSocketSource(feed.url, ssl_context=feed.ssl_context, **options)
        return Ingest(broker, source, "default", name="bench")
    decode = msgspec.json.decode
    return Ingest(
        broker,
        WebSocketSource(feed.url, ssl_context=feed.ssl_context, on_frame=lambda text, _: [decode(text)]),
        "default",
        name="bench",
        position=itemgetter("seq"),
        transform=lambda trade: Message("trade", trade),
        key=itemgetter("symbol"),
    )


def ingest(dsn, feed, **options):
    make_ingest(Broker(dsn), feed, **options).start().wait()


@contextmanager
def watcher(dsn):
    # peek lists claimed messages too, and delayed ones last. stats would count a million of those at each look.
    with Broker(dsn) as broker:
        broker.queues()
        yield lambda: all(message.state == "delayed" for message in broker.peek("default", 1, preview=1))


def stored(dsn):
    numbers = []

    def note(messages):
        numbers.extend([number_of(message.payload) for message in messages])

    with watcher(dsn) as finished, Broker(dsn) as broker, Consumer(broker, "default", note, batch_size=1000):
        seen, since = 0, time.monotonic()
        while time.monotonic() - since < PATIENCE:
            time.sleep(0.05)
            if len(numbers) > seen:
                seen, since = len(numbers), time.monotonic()
            elif finished():
                break
    return numbers
