import threading
from concurrent.futures import Future

import pytest

from wsqueue import CallQueue, RateLimiter
from wsqueue.limiter.clock import SECOND
from wsqueue.limiter.postgres import backend
from wsqueue.testing.clock import FakeClock


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def make(request):
    """Makes a limiter with the pool ``api``. Each further keyword is a queue's options, and ``q`` is the default."""
    # Fixtures end in reverse order, and a limiter's thread must be done with the schema before that is dropped.
    if "schema" in request.fixturenames:
        request.getfixturevalue("schema")
    made = []

    def make(pool, *, broker=None, clock=None, **queues):
        queues = {name: CallQueue("api", **options) for name, options in (queues or {"q": {}}).items()}
        made.append(RateLimiter({"api": pool}, queues, broker=broker, clock=clock))
        return made[-1]

    yield make
    for limiter in made:
        limiter.close()


@pytest.fixture
def in_thread():
    """Calls a function on a thread of its own, and returns its future."""

    def in_thread(function, *args, **kwargs):
        future = Future()

        def body():
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=body, daemon=True).start()
        return future

    return in_thread


@pytest.fixture
def slow_database(monkeypatch):
    """On a loaded machine the database may take over a second, which these tests must not take for an outage."""
    monkeypatch.setattr(backend, "ANSWER_TIME", 20 * SECOND)
