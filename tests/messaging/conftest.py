import queue
import re
from contextlib import closing, contextmanager

import psycopg2
import pytest

from tests.support import eventually


class Inbox:
    """A handler that lets the test wait for what it gets."""

    def __init__(self):
        self._got = queue.SimpleQueue()

    def __call__(self, message):
        self._got.put(message)

    def get(self, timeout=20):
        return self._got.get(timeout=timeout)

    def payloads(self, count):
        return [self.get().payload for _ in range(count)]

    def empty(self):
        return self._got.empty()


@pytest.fixture
def inbox():
    return Inbox()


class Effects:
    """A table for handlers to write to."""

    def __init__(self, server, schema):
        self._server = server
        self.table = f"{schema}.effect"
        server.sql(f"CREATE TABLE {self.table} (n serial, value integer)")

    def write(self, conn, value):
        with conn.cursor() as cursor:
            cursor.execute(f"INSERT INTO {self.table} (value) VALUES (%s)", [value])

    def read(self):
        return [value for (value,) in self._server.sql(f"SELECT value FROM {self.table} ORDER BY n")]


@pytest.fixture
def effects(server, schema, broker):
    broker.migrate()
    return Effects(server, schema)


@pytest.fixture
def pause_in(server, schema, dsn, broker):
    """Claims wait at the start of this function until the block ends. It yields a function that waits for one."""

    @contextmanager
    def pause_in(function):
        [(definition,)] = server.sql(f"SELECT pg_get_functiondef('{schema}.{function}'::regproc)")
        server.sql(re.sub(r"(?m)^BEGIN$", "BEGIN PERFORM pg_advisory_xact_lock_shared(42);", definition, count=1))
        conn.cursor().execute("SELECT pg_advisory_xact_lock(42)")
        try:
            yield lambda: eventually(lambda: server.sql("SELECT 1 FROM pg_locks WHERE objid = 42 AND NOT granted"))
        finally:
            conn.rollback()

    broker.migrate()
    with closing(psycopg2.connect(dsn)) as conn:
        yield pause_in


def drain(broker, queue="default"):
    """Handle all that is due, and return the deliveries."""
    got = []
    broker.process(queue, got.append, limit=1_000_000)
    return got


def payloads(messages):
    return [message.payload for message in messages]


def reaches(broker, queue="default", timeout=20, **figures):
    """Wait until the queue's stats have these figures."""
    __tracebackhide__ = True
    seen = {}

    def reached():
        seen.update(broker.stats(queue))
        return figures.items() <= seen.items()

    try:
        eventually(reached, timeout)
    except AssertionError:
        raise AssertionError(f"wanted {figures}, but the stats are {seen}") from None


def empties(broker, queue="default", timeout=20):
    __tracebackhide__ = True
    reaches(broker, queue, timeout, ready=0, running=0, delayed=0)


def holds_durably(consumer):
    """Wait until a handler runs, and the claim of its message is on the server's disk."""
    eventually(lambda: consumer.stats()["running"] and not consumer.latest_run.dispatcher.claims.unflushed)


def fail(message):
    raise RuntimeError("boom")


def rows_read(server, table, sql):
    """How many of the table's rows the SQL reads."""
    with closing(psycopg2.connect(server.dsn)) as conn, conn.cursor() as cursor:
        cursor.execute(sql)
        cursor.execute(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relid = %s::regclass", [table]
        )
        return cursor.fetchone()[0]
