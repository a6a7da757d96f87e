"""A WSGI application that makes its broker and limiter at import, and uses the database then too."""

import os
import time
from contextlib import suppress

from wsqueue import Broker, CallQueue, Consumer, Limit, RateLimiter, RatePool, Throttled

broker = Broker(os.environ["WSQUEUE_DSN"], schema=os.environ["SCHEMA"], pool_size=3)
limiter = RateLimiter({"p": RatePool(Limit(12, per=3600))}, {"q": CallQueue("p", timeout=0)}, broker=broker)
consumer = Consumer(broker, "orders", lambda message: broker.publish("t", message.payload, queue="done"))
broker.queues()


def application(environ, start_response):
    number, answer = int(environ["QUERY_STRING"]), b"refused"
    consumer.start()
    with suppress(ZeroDivisionError), broker.transaction():
        broker.publish("t", number, queue="orders")
        time.sleep(0.02)
        assert 1 / (number % 2)
    broker.publish("t", number, queue="all")
    with suppress(Throttled):
        answer = limiter.run(lambda: b"granted", "q")
    start_response("200 OK", [("Content-Length", str(len(answer)))])
    return [answer]
