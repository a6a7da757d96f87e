"""Ctrl-C ends a blocking call even if the kernel gives the signal to another thread."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import eventually
from tests.support.feeds import feed, stay
from tests.support.services import Toy
from wsqueue import Broker, CallQueue, Limit, RateLimiter, RatePool, WebSocketSource
from wsqueue.core.deadline import Deadline


def interrupt(call):
    """``call`` takes a timeout. Without the signal, it would block for all of it."""
    interrupted = threading.Event()

    def signal_this_thread():
        eventually(lambda: calling and sys._current_frames()[threading.main_thread().ident].f_code.co_name == "wait")
        signal.raise_signal(signal.SIGINT)
        return interrupted.wait(10)

    calling = False
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as threads:
        in_time = threads.submit(signal_this_thread)
        calling = True
        with pytest.raises(KeyboardInterrupt):
            call(12)
        interrupted.set()
    signal.signal(signal.SIGINT, previous)
    assert in_time.result()


@pytest.mark.parametrize("method", ["wait", "stop"])
def test_a_service(method):
    release = threading.Event()
    with Toy(lambda run: release.wait()) as toy:
        try:
            interrupt(getattr(toy, method))
        finally:
            release.set()


def test_a_source():
    with feed(stay) as url, WebSocketSource(url) as source:
        interrupt(source.get)


def test_a_limiter():
    limiter = RateLimiter({"api": RatePool(Limit(1))}, {"calls": CallQueue("api")})
    limiter.pause("api", 11)
    interrupt(lambda timeout: limiter.run(list, "calls", timeout=timeout))


def test_the_wait_for_a_pooled_connection(dsn, schema):
    with Broker(dsn, schema=schema, pool_size=1) as broker, broker.transaction():
        interrupt(lambda timeout: broker.database.transactions.acquire(Deadline(timeout)))
