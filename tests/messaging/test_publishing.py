import json
import threading
import tracemalloc
from contextlib import closing
from datetime import datetime, timedelta, timezone

import psycopg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
from sqlalchemy import orm

from tests.messaging.conftest import drain, payloads, reaches
from tests.support import eventually, free_port
from tests.support.proxy import Proxy
from wsqueue import Broker, Consumer, DatabaseUnavailable, Message, SerializationError, TransactionError
from wsqueue.messaging.publisher import CHUNK_MESSAGES

SEVERAL_CHUNKS = 3 * CHUNK_MESSAGES


def numbers(count, **options):
    return (Message("t", n, **options) for n in range(count))


@pytest.fixture(
    params=[
        "psycopg2",
        "psycopg2 cursor",
        "psycopg",
        "psycopg cursor",
        "psycopg2 Session",
        "psycopg scoped_session",
        "psycopg2 Connection",
    ]
)
def theirs(request, dsn):
    """What to pass as conn, and what to commit or roll back."""
    driver, _, kind = request.param.partition(" ")
    if kind in ("", "cursor"):
        if driver == "psycopg2":
            conn = psycopg2.connect(dsn, cursor_factory=psycopg2.extras.RealDictCursor)
        else:
            conn = psycopg.connect(dsn, row_factory=psycopg.rows.dict_row)
        with closing(conn):
            yield (conn.cursor() if kind else conn), conn
        return
    engine = sqlalchemy.create_engine(dsn.replace("://", f"+{driver}://"), poolclass=sqlalchemy.NullPool)
    sessions = orm.sessionmaker(engine)
    make = {"Session": sessions, "scoped_session": lambda: orm.scoped_session(sessions), "Connection": engine.connect}
    with closing(make[kind]()) as conn:
        yield conn, conn


def test_a_publish_commits_and_rolls_back_with_the_callers_transaction(broker, theirs):
    conn, owner = theirs
    broker.publish("t", "gone", conn=conn)
    owner.rollback()
    first = broker.publish("t", "it's 100% \\ é", conn=conn, key="k", delay=0)
    assert broker.publish_many(numbers(SEVERAL_CHUNKS), conn=conn, queue="bulk") == SEVERAL_CHUNKS
    assert broker.queues() == []
    owner.commit()
    assert [(message.id, message.payload) for message in drain(broker)] == [(first, "it's 100% \\ é")]
    assert broker.stats("bulk")["ready"] == SEVERAL_CHUNKS


def test_a_publish_joins_djangos_transaction(broker, server, schema, spawn):
    child = spawn(
        """
        import sys, django, wsqueue
        from django.conf import settings
        from django.db import connection, transaction
        dsn, port, schema = sys.argv[1:]
        settings.configure(DATABASES={"default": {
            "ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres",
            "HOST": "127.0.0.1", "PORT": port}})
        broker = wsqueue.Broker(dsn, schema=schema)
        with transaction.atomic():
            broker.publish("t", "gone", conn=connection)
            transaction.set_rollback(True)
        with transaction.atomic():
            broker.publish("t", "kept", conn=connection)
        broker.publish("t", "outside", conn=connection.cursor())
        """,
        *(server.dsn, server.port, schema),
    )
    child.finish()
    assert payloads(drain(broker)) == ["kept", "outside"]


def test_a_connection_that_is_no_postgresql_one_is_refused(broker):
    with pytest.raises(TypeError, match="this Connection does not"):
        broker.publish("t", 1, conn=sqlalchemy.create_engine("sqlite://").connect())


def test_publishes_join_the_threads_transaction_and_no_other_threads(broker, effects):
    with pytest.raises(KeyError), broker.transaction() as conn:
        effects.write(conn, 1)
        broker.publish("t", "gone")
        other = threading.Thread(target=broker.publish, args=("t", "other thread"))
        other.start()
        other.join()
        raise KeyError
    with broker.transaction() as conn:
        effects.write(conn, 2)
        broker.publish("t", "kept")
    assert (effects.read(), payloads(drain(broker))) == ([2], ["other thread", "kept"])


def test_an_inner_transaction_is_a_savepoint(broker):
    with broker.transaction():
        broker.publish("t", 1)
        with pytest.raises(psycopg2.DataError), broker.transaction() as conn:
            broker.publish("t", "gone")
            conn.cursor().execute("SELECT 1 / 0")
        with broker.transaction():
            broker.publish("t", 2)
    assert payloads(drain(broker)) == [1, 2]


def test_a_transaction_may_choose_its_isolation(broker):
    with broker.transaction("serializable") as conn, conn.cursor() as cursor:
        cursor.execute("SHOW transaction_isolation")
        assert cursor.fetchone() == ("serializable",)
        with pytest.raises(TransactionError, match="inside another"), broker.transaction("serializable"):
            pass


def test_a_transaction_with_a_swallowed_error_does_not_pass_for_committed(broker):
    with pytest.raises(TransactionError, match="caught and ignored"), broker.transaction() as conn:
        broker.publish("t", 1)
        with pytest.raises(psycopg2.DataError):
            conn.cursor().execute("SELECT 1 / 0")
    assert broker.peek() == []


def test_a_transactions_connection_does_what_psycopg2s_does(broker, effects):
    with broker.transaction() as conn:
        psycopg2.extras.execute_values(conn.cursor(), f"INSERT INTO {effects.table} (value) VALUES %s", [[1], [2]])
        named = conn.cursor("named")
        named.execute(f"SELECT value FROM {effects.table}")
        assert named.fetchall() == [(1,), (2,)]
    assert effects.read() == [1, 2]


def test_the_brokers_connection_function_is_the_last_resort(dsn, schema):
    with closing(psycopg2.connect(dsn)) as conn, Broker(dsn, schema=schema, connection=lambda: conn) as broker:
        broker.publish("t", "gone")
        with broker.transaction():
            broker.publish("t", "kept")
        conn.rollback()
        assert payloads(drain(broker)) == ["kept"]


def test_require_transaction_refuses_whatever_would_commit_by_itself(dsn, schema):
    with Broker(dsn, schema=schema, require_transaction=True) as broker, psycopg.connect(dsn, autocommit=True) as conn:
        for given in (None, conn):
            with pytest.raises(TransactionError, match="require_transaction"):
                broker.publish("t", 0, conn=given)
        with conn.transaction():
            broker.publish("t", 1, conn=conn)
        assert payloads(drain(broker)) == [1]


@pytest.mark.parametrize("where", ["alone", "in a transaction", "autocommit"])
def test_publish_many_stores_all_or_nothing(broker, dsn, where):
    with psycopg.connect(dsn, autocommit=where == "autocommit") as conn:
        given = None if where == "alone" else conn
        with pytest.raises(SerializationError):
            broker.publish_many([*numbers(SEVERAL_CHUNKS), Message("t", object())], conn=given)
        broker.publish("t", "after", conn=given)
    assert payloads(broker.peek()) == ["after"]


def test_publish_many_stores_nothing_when_its_connection_is_cut_midway(server, schema):
    with Proxy(server.port) as proxy, Broker(server.dsn_at(proxy.port), schema=schema) as broker:

        def messages():
            yield from numbers(SEVERAL_CHUNKS)
            proxy.cut()
            yield from numbers(SEVERAL_CHUNKS)

        with pytest.raises(DatabaseUnavailable):
            broker.publish_many(messages())
        assert broker.peek() == []


def test_publish_many_streams_in_order(broker):
    broker.migrate()
    tracemalloc.start()
    try:
        assert broker.publish_many(Message("t", [n, "x" * 10_000]) for n in range(8000)) == 8000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8000 * 10_000 / 2
    assert [message.payload[0] for message in broker.peek("default", 8000)] == list(range(8000))


def test_a_duplicate_is_not_stored_even_after_the_first_was_handled(broker):
    assert broker.publish("t", 1, dedupe_id="a")
    assert broker.publish("t", 2, dedupe_id="a") is None
    assert payloads(drain(broker)) == [1]
    batch = [Message("t", n, dedupe_id=name) for n, name in enumerate(["a", "b", None, "b", None, "c"])]
    assert broker.publish_many(batch) == 4
    assert payloads(drain(broker)) == [1, 2, 4, 5]
    assert broker.publish("t", 3, dedupe_id="a", queue="other")


def test_a_dedupe_id_that_was_rolled_back_is_free(broker):
    with pytest.raises(KeyError), broker.transaction():
        broker.publish("t", 1, dedupe_id="a")
        raise KeyError
    assert broker.publish("t", 2, dedupe_id="a")


def test_dedupe_ids_expire_and_are_cleared_away(server, schema, inbox):
    with Broker(server.dsn, schema=schema, dedupe_window=0.05) as broker:
        broker.publish("t", 1, dedupe_id="a")
        eventually(lambda: broker.publish("t", 2, dedupe_id="a"))
        eventually(lambda: not drain(broker) and not server.sql(f"SELECT 1 FROM {schema}.dedupe"))
        with Consumer(broker, "default", inbox):
            broker.publish("t", 3, dedupe_id="b")
            eventually(lambda: not server.sql(f"SELECT 1 FROM {schema}.dedupe"))


@pytest.mark.parametrize(
    "delay", [lambda: 600, lambda: timedelta(minutes=10), lambda: datetime.now(timezone.utc) + timedelta(minutes=10)]
)
def test_a_delayed_message_waits(broker, delay):
    broker.publish("t", 1, delay=delay())
    assert drain(broker) == []
    stats = broker.stats("default")
    assert (stats["ready"], stats["delayed"]) == (0, 1)
    assert 540 < stats["next_due"] <= 600


def test_a_delayed_message_is_delivered_when_due_without_a_poll(broker, inbox):
    with Consumer(broker, "default", inbox, poll_interval=600):
        due = datetime.now(timezone.utc) + timedelta(seconds=0.4)
        broker.publish("t", "later", delay=due)
        broker.publish("t", "past", delay=datetime(2000, 1, 1, tzinfo=timezone.utc))
        assert sorted(inbox.payloads(2)) == ["later", "past"]
        assert datetime.now(timezone.utc) >= due


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"delay": datetime(2030, 1, 1)}, ValueError, "naive"),
        ({"delay": datetime.max.replace(tzinfo=timezone.utc)}, ValueError, "at most"),
        ({"delay": -1}, ValueError, "delay"),
        ({"delay": float("nan")}, ValueError, "delay"),
        ({"delay": "1"}, TypeError, "delay"),
        ({"queue": ""}, ValueError, "queue"),
        ({"queue": "q" * 129}, ValueError, "queue"),
        ({"metadata": {"a": {1}}}, SerializationError, "metadata"),
        ({"prio": 1}, TypeError, "prio"),
    ],
)
def test_bad_options_are_refused_before_any_sql(options, error, cause):
    with pytest.raises(error, match=cause):
        Broker(f"host=127.0.0.1 port={free_port()}").publish("t", 1, **options)


def test_sql_publishes_from_a_trigger_and_in_every_form(broker, server, schema, effects):
    server.sql(
        f"""
        CREATE FUNCTION {schema}.changed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM {schema}.publish('default', 'Row', to_jsonb(NEW), key => NEW.value::text); RETURN NEW; END $$;
        CREATE TRIGGER changed AFTER INSERT ON {effects.table} FOR EACH ROW EXECUTE FUNCTION {schema}.changed();
        INSERT INTO {effects.table} (value) VALUES (7);
        SELECT {schema}.publish('default', 't', '{{"a": 1.50}}'), {schema}.publish('default', 't', '[1]'::json),
               {schema}.publish('default', 't', %s::bytea, metadata => '{{"m": 1}}', dedupe_id => 'd'),
               {schema}.publish('default', 't', 'null', delay => '1 hour');
        """,
        [bytes(range(256))],
    )
    assert server.sql(f"SELECT {schema}.publish('default', 't', '1', dedupe_id => 'd')") == [(None,)]
    row, text, plain, binary = drain(broker)
    assert (row.key, row.payload, text.raw, plain.payload) == ("7", {"n": 1, "value": 7}, '{"a": 1.50}', [1])
    assert (binary.payload, binary.metadata) == (bytes(range(256)), {"m": 1})
    reaches(broker, delayed=1)


@pytest.mark.parametrize(
    "arguments",
    [
        "'', 't', '1'",
        "'q', NULL, '1'",
        "'q', 't', 'no json'",
        "'q', 't', NULL",
        "chr(133), 't', '1'",
        "'q', 't', '1', dedupe_id => 'd', dedupe_window => NULL",
    ],
)
def test_sql_refuses_what_python_would(broker, server, schema, arguments):
    broker.migrate()
    with pytest.raises(psycopg2.DataError):
        server.sql(f"SELECT {schema}.publish({arguments})")


def test_the_dsn_may_come_from_the_environment_or_sqlalchemy(dsn, schema, monkeypatch):
    monkeypatch.setenv("WSQUEUE_DSN", dsn)
    url = sqlalchemy.make_url(dsn).set(drivername="postgresql+psycopg2")
    with Broker(schema=schema) as first, Broker(url, schema=schema) as second:
        first.publish("t", 1)
        assert payloads(second.peek()) == [1]
        assert first.dsn == second.dsn == dsn


def test_a_silent_first_host_is_passed_over(server, schema):
    with Proxy(server.port) as silent:
        silent.freeze()
        hosts = f"host=127.0.0.1,127.0.0.1 port={silent.port},{server.port} user=postgres connect_timeout=1"
        with Broker(hosts, schema=schema) as broker:
            assert broker.publish("t", 1)


def test_a_publish_is_an_event(broker):
    events = []
    broker.events.subscribe(events.append)
    broker.publish_many(numbers(2), queue="q")
    assert json.dumps(events) == '[["message.published", {"queue": "q", "count": 2}]]'


def test_a_broker_works_on_both_sides_of_a_fork(broker, dsn, schema, spawn):
    child = spawn(
        """
        import os, sys, threading, wsqueue
        broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2], pool_size=1)
        got = threading.Semaphore(0)
        with wsqueue.Consumer(broker, "live", lambda message: got.release()) as consumer:
            with broker.transaction():
                broker.publish("t", "parent")
                if os.fork() == 0:
                    assert not consumer.running
                    broker.publish("t", "child")
                    with broker.transaction():
                        broker.publish("t", 1, queue="live")
                    broker.close()
                    os._exit(0)
                assert os.wait()[1] == 0
            assert got.acquire(timeout=20)
            assert consumer.stats()["leases_lost"] == 0
        """,
        *(dsn, schema),
    )
    child.finish()
    assert payloads(drain(broker)) == ["parent", "child"]
