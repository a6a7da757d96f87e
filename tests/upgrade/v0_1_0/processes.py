"""The programs that run on 0.1.0 during the upgrade trial: ``processes.py ROLE DSN [ARGUMENT]``.

Each runs until SIGTERM or until wsqueue ends it, and then prints what happened to it, as JSON. The trial imports the
handlers, the ingest and the limiter, to continue their work on today's code.
"""

import json
import logging
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psycopg2

import wsqueue
from wsqueue import Broker, CallQueue, Consumer, Ingest, Limit, Message, RateLimiter, RatePool, WebSocketSource

KEYS = 1000
QUOTA = 3000
#: A source is one sequence of numbers, which must be handled whole and in order.
TABLES = """
CREATE TABLE handled (position bigserial, source text, n integer, old boolean);
CREATE TABLE acknowledged (source text, n integer, at timestamptz DEFAULT clock_timestamp());
"""
OLD = not Path(wsqueue.__file__).with_name("version.py").exists()
_RECORD = "INSERT INTO handled (source, n, old) SELECT *, %s FROM unnest(%s::text[], %s::integer[])"

complaints = Counter()


def record(connection, messages):
    with connection.cursor() as cursor:
        cursor.execute(_RECORD, [OLD, [m.key for m in messages], [m.payload["n"] for m in messages]])


def connect(dsn):
    connection = psycopg2.connect(dsn)
    connection.autocommit = True
    return connection


def consumer(broker, **options):
    """Its effects commit with the acknowledgement, so each must happen exactly once."""
    return Consumer(broker, "backlog", lambda messages: record(messages[0].conn, messages), **options)


def plain_consumer(broker):
    """Its effects are outside the transaction, so they may repeat."""
    connection = connect(broker.dsn)
    return Consumer(broker, "plain", lambda message: record(connection, [message]))


def ingest(broker, url):
    source = WebSocketSource(lambda: f"{url}/?after={broker.checkpoint('feed') or 0}", proxy=None)
    return Ingest(
        broker, source, "backlog", name="feed", key=lambda _: "feed", position=lambda text: json.loads(text)["n"]
    )


def limiter(broker):
    pools, queues = {"api": RatePool(Limit(QUOTA, per=86400), max_concurrency=4)}, {"calls": CallQueue("api")}
    return closing(RateLimiter(pools, queues, broker=broker))


def fill(broker, size):
    messages = (
        Message("Old", {"n": n // KEYS + 1, "text": "x" * 140}, key=f"key {n % KEYS}") for n in range(int(size))
    )
    broker.publish_many(messages, queue="backlog")


def repeat(broker, source, act, pause):
    """Like a web application: go on after an error. Each number is tried once, and noted if that succeeded."""
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    cursor, n = connect(broker.dsn).cursor(), 0
    while not stopping.wait(pause):
        n += 1
        try:
            act(n)
        except (wsqueue.WSQueueError, psycopg2.Error) as error:
            complaints[summary(error)] += 1
        else:
            cursor.execute("INSERT INTO acknowledged VALUES (%s, %s)", [source, n])


def publish(broker, source, queue):
    repeat(broker, source, lambda n: broker.publish("Live", {"n": n}, queue=queue, key=source), 0.01)


def publish_from_sql(broker):
    cursor, call = connect(broker.dsn).cursor(), "SELECT wsqueue.publish('backlog', 'Live', %s::json, key => 'sql')"
    repeat(broker, "sql", lambda n: cursor.execute(call, [json.dumps({"n": n})]), 0.01)


def call(broker):
    with limiter(broker) as shared:
        repeat(broker, "calls", lambda _: shared.run(time.time, "calls", timeout=1), 0.2)


def open_local(folder):
    with Broker.local(folder) as broker:
        broker.publish_many(Message("Local", n) for n in range(3))


ROLES = {
    "fill": fill,
    "publisher": lambda broker: publish(broker, "publisher", "backlog"),
    "second publisher": lambda broker: publish(broker, "plain", "plain"),
    "SQL publisher": publish_from_sql,
    "consumer": lambda broker: wsqueue.run(consumer(broker, batch_size=1, concurrency=2)),
    "consumer without a transaction": lambda broker: wsqueue.run(plain_consumer(broker)),
    "ingest": lambda broker, url: wsqueue.run(ingest(broker, url)),
    "limiter": call,
    "newcomer": lambda broker: broker.queues(),
    "local": lambda _, folder: open_local(folder),
}


def summary(error):
    return f"{type(error).__name__}: {error}".partition("\n")[0]


class Complaints(logging.Handler):
    def emit(self, record):
        complaints["logged: " + record.getMessage().partition("\n")[0]] += 1


def main(role, dsn, *arguments):
    assert OLD, "this is not wsqueue 0.1.0"
    logging.basicConfig(level=logging.WARNING, handlers=[Complaints()])
    ended_by = None
    try:
        ROLES[role](Broker(dsn), *arguments)
    except (wsqueue.WSQueueError, psycopg2.Error) as error:
        ended_by = summary(error)
    print(json.dumps({"ended_by": ended_by, "complaints": complaints.most_common(3)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
