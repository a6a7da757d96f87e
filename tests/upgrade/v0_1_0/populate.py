"""Fills a database with every state that 0.1.0 can store, and prints what 0.1.0 says about it.

It runs on the released code: see ``tests/upgrade/write_fixture.py``. The tests import its values and ``describe``.
"""

import hashlib
import json
import logging
import multiprocessing
import sys
import threading
import time
from contextlib import closing
from datetime import datetime, timedelta, timezone
from pathlib import Path

import psycopg2

import wsqueue
from wsqueue import (
    Broker,
    CallQueue,
    Consumer,
    Ingest,
    Limit,
    Message,
    RateLimiter,
    RatePool,
    Reject,
    WebSocketSource,
)
from wsqueue.testing import Feed

HOUR, DAY = 3600, 86400
ODD_PAYLOADS = [
    None,
    "",
    b"",
    bytes(range(256)),
    "NUL \0, the separator \x1e, a lone surrogate \ud800, an emoji \U0001f600",
    "'; \\. \\N %s wsqueue.message $$\r\n\t",
    {"z": 1, "a": [True, 1.0, -0.0, 1e308, 5e-324], "\0": {}},
    2**200,
    json.loads("[" * 200 + "]" * 200),
    "large " * 2000,
]
ODD_TEXT = '{ "price": 0.00100000,\n"price": 1E+2 }'
ODD_OPTIONS = {
    "key": "k\x1e\n'\\" + "\u00e9" * 500,
    "dedupe_id": 'd\x1e"\t',
    "schema_version": 2**31 - 1,
    "priority": 2**31 - 1,
    "metadata": {"trace": "\0\x1e", "n": [1, None]},
}


def limiter(broker):
    pools = {"crm": RatePool(Limit(10, per=DAY)), "mail": RatePool(Limit(100, per=DAY))}
    queues = {"web": CallQueue("crm"), "bulk": CallQueue("crm", share=0.4), "mail": CallQueue("mail")}
    return closing(RateLimiter(pools, queues, broker=broker))


def describe(broker, written):
    """All that the public API tells about the messages, with times in microseconds since ``written``."""

    def since(moment):
        return moment and (moment - written) // timedelta(microseconds=1)

    def fields(message):
        names = ("type", "key", "priority", "schema_version", "dedupe_id", "metadata", "attempts", "error")
        raw = ascii(message.raw)
        return {
            **{name: getattr(message, name) for name in names},
            "raw": raw if len(raw) < 200 else hashlib.sha256(raw.encode()).hexdigest(),
            "state": message.state,
            "queued_at": since(message.queued_at),
            "due": since(message.due),
        }

    counts = ("ready", "delayed", "running", "dead", "handled", "paused", "ordered")
    return {
        queue: {
            "stats": {name: value for name, value in broker.stats(queue).items() if name in counts},
            "messages": {str(m.id): fields(m) for m in broker.peek(queue, 1000) + broker.dead_letters(queue)},
            "blocked": [[line.key, line.reason, line.waiting, line.message.id] for line in broker.blocked(queue)],
        }
        for queue in broker.queues()
    }


def wait(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def sql(broker, text):
    with closing(psycopg2.connect(broker.dsn)) as connection, connection, connection.cursor() as cursor:
        cursor.execute(text)
        return cursor.fetchall()


def publish(broker, queue, names, **options):
    """One message for each name, whose first letter is its key."""
    return [broker.publish("Step", name, queue=queue, key=name[0], **options) for name in names.split()]


def failures(broker):
    """Key a is held by a dead letter and b by a retry. Key c was redriven, and the rest of it is still parked."""

    def fail(message):
        raise RuntimeError("try later") if message.key == "b" else Reject("no good")

    first_of_c = publish(broker, "failures", "c1 a1 b1 a2 b2 c2 a3 b3 c3")[0]
    with Consumer(broker, "failures", fail, backoff=HOUR):
        wait(lambda: sql(broker, "SELECT count(*) FROM wsqueue.message WHERE state = 'parked'") == [(6,)])
    broker.redrive("failures", [first_of_c])
    publish(broker, "failures", "a4 b4 c4 d1")


def delays(broker):
    publish(broker, "delays", "a4", delay=2 * HOUR)
    publish(broker, "delays", "a3", delay=HOUR)
    publish(broker, "delays", "a2", delay=0.1)  # it falls due with no consumer to notice
    publish(broker, "delays", "a1")


def priorities(broker):
    for name, priority in [("e1", 5), ("c1", 0), ("b1", -1), ("d1", 0), ("a1", -(2**31))]:
        publish(broker, "priorities", name, priority=priority)


def ordered(broker):
    with Consumer(broker, "ordered", print, ordered=True):
        wait(lambda: broker.stats("ordered")["ordered"])
    for name, priority in [("a1", 5), ("b1", 0), ("c1", -1), ("a2", 0), ("d1", -5)]:
        publish(broker, "ordered", name, priority=priority)


def busy(broker):
    """Enough has been handled for scans to start above the queue's first ids."""
    with Consumer(broker, "busy", lambda message: None):
        for total in (2500, 5000, 7500):
            broker.publish_many((Message("Step", n) for n in range(2500)), queue="busy")
            wait(lambda: broker.stats("busy")["handled"] == total)  # noqa: B023
    assert sql(broker, "SELECT floor > 0 FROM wsqueue.queue WHERE name = 'busy'") == [(True,)]
    publish(broker, "busy", "a1 a2 a3")


def payloads(broker):
    broker.publish_many([Message("Odd", payload) for payload in ODD_PAYLOADS], queue="payloads")
    broker.publish_many([Message.from_json("Text", ODD_TEXT)], queue="payloads")
    sql(broker, r"SELECT wsqueue.publish('payloads', 'Sql', '\x00ff'::bytea)")
    broker.publish("Options \u00e9", 1, queue="payloads", **ODD_OPTIONS)


def dedupe(broker):
    with Broker(broker.dsn, dedupe_window=0.1) as forgetful:
        publish(forgetful, "dedupe", "a1", dedupe_id="expired")
    publish(broker, "dedupe", "a2", dedupe_id="handled")
    assert broker.process("dedupe", lambda message: None, limit=2) == 2
    publish(broker, "dedupe", "a3", dedupe_id="waiting")


def paused(broker):
    publish(broker, "paused", "a1 a2")
    broker.pause("paused")


def ingest(broker):
    def transform(text):
        return Message("Tick", json.loads(text)["n"], key="feed")

    frames = ['{"at": 1, "n": 1}', '{"at": 2}', '{"at": 3, "n": 2}']
    with Feed(frames) as feed:
        source = WebSocketSource(feed.url, proxy=None)
        with Ingest(broker, source, "ticks", name="exchange", transform=transform, position=json.loads):
            wait(lambda: broker.checkpoint("exchange") == {"at": 3, "n": 2})
    broker.set_checkpoint("set by hand", ["cursor", 2**70])


def limits(broker):
    with limiter(broker) as shared:
        for queue, cost, key in [("web", 2, None), ("web", 1, None), ("bulk", 3, None), ("web", 9, "acme")]:
            shared.run(lambda: None, queue, cost=cost, key=key)
        shared.pause("mail", HOUR, key="acme")


def hang(dsn):
    wsqueue.run(Consumer(Broker(dsn), "killed", lambda message: threading.Event().wait(), concurrency=2))


def killed(broker):
    publish(broker, "killed", "a1 b1 a2 b2 a3 c1")
    consumer = multiprocessing.get_context("spawn").Process(target=hang, args=[broker.dsn])
    consumer.start()
    try:
        wait(lambda: broker.stats("killed")["running"] >= 2)
    finally:
        consumer.kill()
        consumer.join()
    assert sql(broker, "SELECT cardinality(ids) >= 2 FROM wsqueue.consumer") == [(True,)]
    wait(lambda: broker.stats("killed")["consumers"] == 0)


def main(dsn):
    assert not Path(wsqueue.__file__).with_name("version.py").exists(), "this is not wsqueue 0.1.0"
    logging.disable()  # the failures are intended
    with Broker(dsn) as broker:
        for part in (failures, delays, priorities, ordered, busy, payloads, dedupe, paused, ingest, limits, killed):
            part(broker)
        written = datetime.now(timezone.utc)
        print(json.dumps({"written": written.isoformat(), "queues": describe(broker, written)}))


if __name__ == "__main__":
    main(sys.argv[1])
