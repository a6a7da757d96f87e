"""Fixtures that every part's tests share."""

import os
import secrets
import signal
import sys
import threading
import time

import psycopg2.errors
import pytest
from hypothesis import HealthCheck, settings

import wsqueue
from tests.support.cluster import Cluster, RunningCluster
from tests.support.processes import Child

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")

# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run only the tests that have a long form, in that form")


def pytest_collection_modifyitems(config, items):
    if sys.platform == "win32":  # these fixtures need process groups and signals
        posix = [item for item in items if {"spawn", "cluster"} & set(item.fixturenames)]
        config.hook.pytest_deselected(items=posix)
        items[:] = [item for item in items if item not in posix]
    if config.getoption("--soak"):
        config.hook.pytest_deselected(items=[item for item in items if "soak" not in item.fixturenames])
        items[:] = [item for item in items if "soak" in item.fixturenames]
        for item in items:
            item.add_marker(pytest.mark.timeout(3600), append=False)


@pytest.fixture(scope="session")
def soak(request):
    """Whether this is the long run."""
    return request.config.getoption("--soak")


@pytest.fixture(autouse=True)
def no_thread_outlives_a_test():
    before = set(threading.enumerate())
    yield
    deadline = time.monotonic() + 10
    while left := [t.name for t in threading.enumerate() if t not in before and not t.name.startswith("Dummy-")]:
        if time.monotonic() > deadline:
            pytest.fail(f"threads outlived the test: {sorted(left)}", pytrace=False)
        time.sleep(0.005)


@pytest.fixture(scope="session")
def server():
    """The PostgreSQL that the tests of this process share, and must leave running."""
    with RunningCluster(os.environ["WSQUEUE_TEST_PORT"]) if sys.platform == "win32" else Cluster() as shared:
        yield shared


@pytest.fixture(scope="session")
def dsn(server):
    return server.dsn


@pytest.fixture
def schema(server):
    """The name of a schema that does not exist yet, and is dropped afterwards."""
    name = f"test_{secrets.token_hex(6)}"
    yield name
    drop = f"SET lock_timeout = '20s'; DROP SCHEMA IF EXISTS {name} CASCADE"
    try:
        server.sql(drop)
    except psycopg2.errors.DeadlockDetected:  # with the last statement of a service, which did not wait for its answer
        server.sql(drop)


@pytest.fixture
def broker(dsn, schema):
    broker = wsqueue.Broker(dsn, schema=schema)
    yield broker
    broker.close()


@pytest.fixture
def cluster():
    """A running PostgreSQL of the test's own, which it may crash or reconfigure."""
    with Cluster() as private:
        yield private


@pytest.fixture
def spawn(request):
    """``spawn(code, *arguments)`` starts a :class:`Child`, which is killed when the test ends."""
    # Fixtures end in reverse order, and a child's open transaction would hold up the dropping of the schema.
    if "schema" in request.fixturenames:
        request.getfixturevalue("schema")

    def spawn(code, *arguments, **options):
        child = Child(code, *arguments, **options)
        request.addfinalizer(child.end)
        return child

    return spawn


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Two messages are packed already, and a block ends after five, so that every boundary is met often."""
    monkeypatch.setattr("wsqueue.messaging.batches.MIN_BLOCK", 2)
    monkeypatch.setattr("wsqueue.messaging.batches.MIN_SHARED_BLOCK", 2)
    monkeypatch.setattr("wsqueue.messaging.batches.BLOCK_MESSAGES", 5)


@pytest.fixture(params=["rows", "blocks", "tiny blocks"])
def storage(request, monkeypatch):
    """Runs a test with each way of storing what this process publishes in bulk."""
    if request.param == "rows":
        monkeypatch.setattr("wsqueue.messaging.batches.MIN_BLOCK", 10**9)
        monkeypatch.setattr("wsqueue.messaging.batches.MIN_SHARED_BLOCK", 10**9)
    elif request.param == "tiny blocks":
        request.getfixturevalue("tiny_blocks")
    return request.param
