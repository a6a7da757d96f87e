"""What a handler writes commits with its message's removal, or not at all."""

import io
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import psycopg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
from sqlalchemy import orm

from tests.messaging.conftest import drain, payloads, reaches
from tests.support import eventually
from tests.support.proxy import Proxy
from wsqueue import Broker, Consumer, Message, TransactionError


def open_transactions(server):
    return server.sql("SELECT query FROM pg_stat_activity WHERE state LIKE 'idle in transaction%'")


def test_writes_and_publishes_of_a_failed_attempt_are_undone(broker, effects):
    def handler(message):
        effects.write(message.conn, message.attempt)
        broker.publish("next", message.attempt, queue="next")
        if message.attempt < 3:
            raise RuntimeError

    broker.publish("t", 1)
    with Consumer(broker, "default", handler, backoff=0):
        reaches(broker, handled=1)
    assert (effects.read(), payloads(drain(broker, "next"))) == ([3], [3])


def test_no_transaction_is_open_until_the_handler_wants_one(broker, server):
    seen = []

    def handler(message):
        seen.append(len(open_transactions(server)))
        message.conn.cursor()
        seen.append(len(open_transactions(server)))

    broker.publish("t", 1)
    assert broker.process("default", handler) == 1
    assert (seen, open_transactions(server)) == ([0, 1], [])


def swallow_an_error(conn):
    with suppress(psycopg2.Error):
        conn.cursor().execute("SELECT 1 / 0")


def break_a_deferred_constraint(conn):
    conn.cursor().execute("CREATE TEMP TABLE t (n int UNIQUE INITIALLY DEFERRED); INSERT INTO t VALUES (1), (1)")


@pytest.mark.parametrize(
    ("misdeed", "cause"),
    [
        (swallow_an_error, "caught and ignored"),
        (break_a_deferred_constraint, "UniqueViolation"),
        (lambda conn: conn.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())"), "psycopg2"),
    ],
)
def test_a_handler_that_spoils_its_transaction_fails_cleanly_and_is_retried(broker, effects, misdeed, cause):
    def handler(message):
        effects.write(message.conn, message.attempt)
        if message.attempt == 1:
            misdeed(message.conn)

    message_id = broker.publish("t", 1)
    assert broker.process("default", handler) == 0
    assert cause in broker.peek()[0].error.partition("\n")[0]
    broker.retry_now("default", [message_id])
    assert broker.process("default", handler) == 1
    assert effects.read() == [2]


def test_the_connection_and_its_cursors_die_with_the_delivery(broker):
    kept = []
    broker.publish_many([Message("t", 1), Message("t", 2)])
    broker.process("default", lambda message: kept.extend([message.conn, message.conn.cursor()]))
    [unused] = drain(broker)
    conn, cursor = kept
    for use in (conn.cursor, lambda: unused.conn, lambda: broker.publish("t", 3, conn=conn)):
        with pytest.raises(TransactionError, match="ended"):
            use()
    with pytest.raises(psycopg2.InterfaceError):
        cursor.execute("SELECT 1")


@pytest.fixture(params=["psycopg2", "psycopg"])
def sessions(request, dsn):
    engine = sqlalchemy.create_engine(dsn.replace("://", f"+{request.param}://"))
    yield orm.sessionmaker(engine)
    engine.dispose()


def test_an_orms_writes_commit_with_the_message(broker, effects, sessions):
    def handler(message):
        message.conn.execute(sqlalchemy.text(f"INSERT INTO {effects.table} (value) VALUES ({message.attempt})"))
        broker.publish("next", message.attempt, queue="next")
        assert message.attempt == 2

    broker.publish("t", 1)
    with Consumer(broker, "default", handler, transaction=sessions.begin, backoff=0):
        reaches(broker, handled=1)
    assert (effects.read(), payloads(drain(broker, "next"))) == ([2], [2])


def test_a_transaction_function_that_gives_none_kills_no_message(broker, dsn, inbox, caplog):
    broker.publish("t", 1)
    with (
        psycopg.connect(dsn, autocommit=True) as conn,
        Consumer(broker, "default", inbox, transaction=lambda: nullcontext(conn), max_attempts=1, backoff=600),
    ):
        reaches(broker, delayed=1, dead=0)
    assert inbox.empty() and "autocommit mode" in caplog.text


@pytest.mark.parametrize("stuck_in", ["python", "sql", "an orm"])
def test_a_timeout_ends_the_transaction_and_only_the_next_attempt_commits(broker, effects, server, dsn, stuck_in):
    release = threading.Event()
    engine = sqlalchemy.create_engine(dsn, poolclass=sqlalchemy.NullPool)

    def handler(message):
        conn = message.conn.connection if stuck_in == "an orm" else message.conn
        conn.cursor().execute(f"LOCK {effects.table}")  # the next attempt gets past this only if ours has ended
        effects.write(conn, message.attempt)
        if message.attempt == 1:
            conn.cursor().execute("SELECT pg_sleep(60)") if stuck_in == "sql" else release.wait(60)

    broker.publish("t", 1)
    transaction = engine.begin if stuck_in == "an orm" else None
    with Consumer(broker, "default", handler, handler_timeout=1, backoff=0, transaction=transaction) as consumer:
        reaches(broker, handled=1)
        release.set()
    assert effects.read() == [consumer.stats()["timeouts"] + 1] != [1]
    eventually(lambda: not open_transactions(server))


def test_a_timed_out_thread_still_counts_and_cannot_begin_a_transaction(dsn, schema):
    release, late = threading.Event(), []

    def handler(message):
        if message.payload == "slow":
            release.wait(60)
            with pytest.raises(TransactionError) as refusal:
                broker.publish("t", "too late")
            late.append(refusal)

    with Broker(dsn, schema=schema) as broker:
        broker.publish_many([Message("t", "slow"), Message("t", "next")])
        with Consumer(broker, "default", handler, concurrency=1, handler_timeout=0.5, max_attempts=1):
            reaches(broker, dead=1, ready=1, running=0, handled=0)
            release.set()
            reaches(broker, ready=0, handled=1)
        assert late and "handler_timeout" in broker.dead_letters("default")[0].error


def test_a_message_that_hangs_its_batch_dies_alone(broker):
    release = threading.Event()
    broker.publish_many(Message("t", n) for n in range(4))

    def handler(messages):
        if 2 in payloads(messages):
            release.wait(60)

    with Consumer(broker, "default", handler, batch_size=4, handler_timeout=0.5, max_attempts=1, backoff=0):
        reaches(broker, handled=3, dead=1)
        release.set()
    assert payloads(broker.dead_letters("default")) == [2]


def test_more_handlers_than_connections_neither_deadlock_nor_lose_the_lease(dsn, schema):
    def handler(message):
        broker.publish("next", message.payload, queue="next")
        message.conn.cursor().execute("SELECT pg_sleep(0.03)")
        broker.stats("next")

    with Broker(dsn, schema=schema, pool_size=1) as broker:
        broker.publish_many(Message("t", n) for n in range(80))
        with Consumer(broker, "default", handler, concurrency=16, lease=2) as one, Consumer(broker, "default", handler):
            reaches(broker, handled=80)
        assert (one.stats()["leases_lost"], one.stats()["retried"]) == (0, 0)
        assert sorted(payloads(broker.peek("next", 1000))) == list(range(80))


@pytest.mark.parametrize("committed", [True, False])
@pytest.mark.parametrize("needle", [b".ack_in_transaction(", b".ack_and_claim("])
def test_a_connection_cut_during_commit_neither_doubles_nor_loses(broker, server, schema, effects, needle, committed):
    struck = []

    def handler(message):
        effects.write(message.conn, message.payload)
        if message.payload == 5 and not struck:
            struck.append(proxy.cut_at(needle, deliver=committed))

    broker.publish_many(Message("t", n, key="k") for n in range(200))
    with (
        Proxy(server.port) as proxy,
        Broker(server.dsn_at(proxy.port), schema=schema) as proxied,
        Consumer(proxied, "default", handler, backoff=0),
    ):
        reaches(broker, ready=0, running=0, delayed=0, dead=0)
        assert struck[0].wait(20)
    assert effects.read() == list(range(200))


def test_a_commit_also_removes_the_earlier_messages_of_its_line(broker, server, schema, effects):
    """Were they left to the next claim, a crash would bring them back after their successor."""
    left_behind = []

    def handler(message):
        if message.payload % 3 == 1:
            effects.write(message.conn, message.payload)
        elif message.payload % 3 == 2:
            left_behind.extend(server.sql(f"SELECT payload FROM {schema}.message WHERE id < {message.id}"))

    broker.publish_many(Message("t", n, key="k") for n in range(60))
    with Consumer(broker, "default", handler, concurrency=50):
        reaches(broker, handled=60)
    assert left_behind == []


@pytest.mark.parametrize("statement", ["ROLLBACK", "COMMIT"])
def test_nothing_commits_after_sql_has_ended_the_transaction(broker, effects, statement):
    def handler(message):
        for step in (lambda: message.conn.cursor().execute(statement), lambda: effects.write(message.conn, 1)) * 2:
            with suppress(Exception):
                step()

    broker.publish("t", 1)
    assert (broker.process("default", handler), effects.read()) == (0, [])


def test_a_transaction_function_that_does_not_commit_loses_nothing(broker, effects, sessions):
    broker.publish("t", 1)
    assert broker.process("default", lambda message: broker.publish("t", 2), transaction=sessions) == 0
    [kept] = broker.peek()
    assert kept.payload == 1 and "ended without committing" in kept.error


def test_a_handler_that_always_loses_its_connection_does_not_go_on_for_ever(broker):
    def handler(message):
        message.conn.cursor().execute("SET LOCAL idle_in_transaction_session_timeout = 1")
        select.select([message.conn], [], [], 20)

    broker.publish("t", 1)
    with Consumer(broker, "default", handler, max_attempts=2, backoff=0):
        reaches(broker, dead=1)


def test_the_wait_for_a_connection_does_not_count_toward_the_timeout(dsn, schema, server):
    with Broker(dsn, schema=schema, pool_size=1) as broker:
        broker.publish("t", 1)
        with Consumer(broker, "default", lambda message: message.conn, handler_timeout=1, max_attempts=1):
            reaches(broker, handled=1)
            with broker.transaction():
                server.sql(f"SELECT {schema}.publish('default', 't', '2')")
                reaches(broker, running=1)
                time.sleep(1.3)
            reaches(broker, handled=2)


def test_a_stopped_consumer_signs_off_although_a_timed_out_thread_is_stuck(broker, caplog):
    release = threading.Event()
    broker.publish("t", 1)
    consumer = Consumer(
        broker, "default", lambda message: release.wait(60), handler_timeout=0.1, max_attempts=1
    ).start()
    reaches(broker, dead=1)
    assert consumer.stop(0.1) is False and "1 messages are still being handled" in caplog.text
    reaches(broker, consumers=0)
    release.set()
    assert consumer.wait(20)


# On a connection that has just been used, BEGIN waits for the first statement.


def on_a_warm_connection(broker, handler):
    """Returns whether the handler finished its message."""
    broker.publish("t", 1)
    with broker.transaction() as conn:
        conn.cursor().execute("SELECT 1")
    return broker.process("default", handler)


def test_begin_shares_a_round_trip_with_the_first_statement(broker, server, monkeypatch):
    def handler(message):
        cursor = message.conn.cursor()
        seen.append(open_transactions(server))
        cursor.execute("SELECT %s", ["100%"])
        seen.extend([cursor.fetchall(), open_transactions(server)])

    monkeypatch.setattr("wsqueue.postgres.transaction_connection._TRUSTED_IF_SILENT_FOR", 60)
    seen = []
    assert on_a_warm_connection(broker, handler)
    before, rows, [(query,)] = seen
    assert (before, rows) == ([], [("100%",)]) and query.startswith("BEGIN") and query.endswith("SELECT '100%'")


class OwnCursor(psycopg2.extensions.cursor):
    def execute(self, query, vars=None):
        assert query.startswith("INSERT")
        psycopg2.extensions.cursor.execute(self, query, vars)


def from_threads(conn, sql):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: conn.cursor().execute(sql), range(4)))


def test_any_first_statement_is_inside_the_transaction(broker, effects, server):
    table, sql = effects.table, f"INSERT INTO {effects.table} (value) VALUES (1)"
    routes = [
        lambda conn: conn.cursor().execute(sql),
        lambda conn: conn.cursor().execute(sql.encode()),
        lambda conn: conn.cursor().execute(f"-- a comment\n{sql}"),
        lambda conn: conn.cursor().executemany(sql, [()]),
        lambda conn: conn.cursor().copy_expert(f"COPY {table} (value) FROM STDIN", io.StringIO("1\n")),
        lambda conn: conn.cursor().callproc("lo_create", [0]),
        lambda conn: conn.cursor("named").execute("SELECT 1"),
        lambda conn: conn.cursor(cursor_factory=psycopg2.extras.DictCursor).execute(sql),
        lambda conn: conn.cursor(cursor_factory=OwnCursor).execute(sql),
        lambda conn: conn.lobject(),
        lambda conn: broker.publish("t", 1, queue="next", conn=conn),
        lambda conn: from_threads(conn, sql),
    ]
    for route in routes:
        with broker.transaction() as conn:
            conn.cursor().execute("SELECT 1")
        with pytest.raises(KeyError), broker.transaction() as conn:
            route(conn)
            assert len(open_transactions(server)) == 1
            raise KeyError
    assert (effects.read(), drain(broker, "next")) == ([], [])


@pytest.mark.parametrize("statement", ["SELEKT 1", "SELECT 1 / 0"])
def test_a_first_statement_that_fails_spoils_the_transaction(broker, effects, statement):
    def handler(message):
        for sql in (statement, f"INSERT INTO {effects.table} (value) VALUES (1)"):
            with suppress(psycopg2.Error):
                message.conn.cursor().execute(sql)

    assert not on_a_warm_connection(broker, handler)
    [message] = broker.peek()
    assert (message.state, effects.read()) == ("retry", []) and "caught and ignored" in message.error


def test_a_handler_that_leaves_its_connection_unused_still_finishes_its_message(broker, server):
    assert on_a_warm_connection(broker, lambda message: message.conn.cursor().close())
    assert (broker.peek(), open_transactions(server)) == ([], [])


def test_a_connection_that_died_just_after_its_use_costs_no_attempt(broker, server, effects):
    broker.publish("t", 1)
    with broker.transaction() as conn:
        conn.cursor().execute("SELECT 1")
        pid = conn.get_backend_pid()
    assert server.sql("SELECT pg_terminate_backend(%s, 5000)", [pid]) == [(True,)]
    assert broker.process("default", lambda message: effects.write(message.conn, 1)) == 1
