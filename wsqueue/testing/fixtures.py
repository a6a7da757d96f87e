"""The pytest plugin, which pytest loads by itself wherever wsqueue is installed."""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import closing

import pytest

from wsqueue.errors import DatabaseUnavailable
from wsqueue.messaging import Broker, applications
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.local import LocalServer


@pytest.fixture(scope="session")
def wsqueue_dsn() -> Iterator[str]:
    """The DSN of a private PostgreSQL that is deleted after the tests, or else ``WSQUEUE_TEST_DSN``."""
    # Never WSQUEUE_DSN, which may well name the production database.
    if dsn := os.environ.get("WSQUEUE_TEST_DSN"):
        yield dsn
        return
    with tempfile.TemporaryDirectory(prefix="wsqueue-") as folder, closing(LocalServer(folder)) as server:
        yield server.dsn


@pytest.fixture
def wsqueue_broker(wsqueue_dsn: str) -> Iterator[Broker]:
    """A broker with empty queues, in a schema that is dropped after the test."""
    with Broker(wsqueue_dsn, schema=f"wsqueue_test_{secrets.token_hex(6)}") as broker:
        yield broker
        with closing(broker.database.connection()) as connection:
            connection.query(_DROP.format(schema=broker.database.schema))


@pytest.fixture(autouse=True)
def _wsqueue_empty_applications(request: pytest.FixtureRequest) -> Iterator[None]:
    """After each test that uses ``wsqueue_dsn``, empties the queues that applications keep in that database."""
    dsn = request.getfixturevalue("wsqueue_dsn") if "wsqueue_dsn" in request.fixturenames else None
    yield
    for location, schema in applications.locations.copy() if dsn is not None else ():
        if _database(location) == _database(dsn):
            with Broker(dsn, schema=schema) as broker, closing(broker.database.connection()) as connection:
                if connection.query("SELECT to_regclass(%s)", [f'"{schema}".message']) != [(None,)]:
                    broker.admin.empty_everything()
                elif schema.startswith("wsqueue_test_"):  # it was a wsqueue_broker's
                    applications.locations.discard((location, schema))


def _database(dsn: object) -> tuple[str | None, ...]:
    try:
        parts = {"port": "5432", **Dsn.of(dsn).login().options}
    except DatabaseUnavailable:  # a function that has no answer during the tests
        return ()
    return tuple(parts.get(name) for name in ("service", "host", "hostaddr", "port", "dbname"))


# A transaction that the test left open, perhaps by failing, would hold up the drop for ever.
_DROP = """
SELECT pg_terminate_backend(pid) FROM (
    SELECT DISTINCT pid FROM pg_locks JOIN pg_class ON pg_class.oid = relation
    WHERE relnamespace = to_regnamespace('{schema}')
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND pid IN (SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid())
) holders;
DROP SCHEMA IF EXISTS {schema} CASCADE
"""
