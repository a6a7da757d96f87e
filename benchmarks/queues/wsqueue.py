"""wsqueue, with its default settings unless a row is about one of them."""

from contextlib import contextmanager

from wsqueue import Broker, Consumer, Message

PAYLOADS = "SELECT payload FROM wsqueue.message"
# In the order of an index, or the planner would read through a million delayed messages.
UNFINISHED = "SELECT FROM wsqueue.message WHERE state = 'ready' ORDER BY queue, priority, seq LIMIT 1"


def install(dsn):
    with Broker(dsn) as broker:
        broker.migrate()


@contextmanager
def publisher(dsn, keys=None, delay=None):
    def store(payloads):
        messages = (Message("trade", payload, key=keys and payload["seq"] % keys) for payload in payloads)
        broker.publish_many(messages, delay=delay)

    with Broker(dsn) as broker:
        broker.queues()  # connects
        yield store


@contextmanager
def sender(dsn, **options):
    with Broker(dsn, **options) as broker:
        broker.queues()
        yield lambda payload: broker.publish("trade", payload)


def consume(dsn, handle, insert=False, **options):
    def read(message):
        handle(message.payload)

    def write(message):
        with message.conn.cursor() as cursor:
            cursor.execute("INSERT INTO effect VALUES (%s)", [message.payload["seq"]])
        handle(message.payload)

    Consumer(Broker(dsn), "default", write if insert else read, **options).start().wait()
