"""What a handler may do to its transaction and its session, on each kind of connection."""

import contextvars
import threading
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from types import SimpleNamespace

import greenlet
import psycopg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
from sqlalchemy import orm

from tests.messaging.conftest import drain, payloads, reaches
from tests.support import eventually
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import Proxy
from wsqueue import Broker, Consumer, Message, TransactionError
from wsqueue.core import scope

ORMS = ["session psycopg2", "session psycopg", "engine psycopg2", "engine psycopg"]
KINDS = ["pooled", "raw psycopg2", "raw psycopg", *ORMS]


@contextmanager
def connecting(kind, dsn):
    """``transaction=`` for that kind, always on the same connection."""
    shape, _, driver = kind.partition(" ")
    with ExitStack() as stack:
        if shape == "pooled":
            yield None
        elif shape == "raw":
            raw = stack.enter_context(closing((psycopg2 if driver == "psycopg2" else psycopg).connect(dsn)))

            @contextmanager
            def begin():
                try:
                    yield raw
                    raw.commit()
                finally:
                    raw.rollback()

            yield begin
        else:
            engine = sqlalchemy.create_engine(dsn.replace("://", f"+{driver}://"), pool_size=1, max_overflow=0)
            stack.callback(engine.dispose)
            yield engine.begin if shape == "engine" else orm.sessionmaker(engine).begin


@pytest.fixture(params=KINDS)
def way(request, dsn, broker):
    """``way.handle(handler)`` publishes a message and returns whether the handler finished it."""
    with connecting(request.param, dsn) as begin:

        def handle(handler, queue="default"):
            broker.publish("t", 1, queue=queue)
            return broker.process(queue, lambda message: handler(message.conn), transaction=begin)

        yield SimpleNamespace(kind=request.param, begin=begin, handle=handle)


def driver_of(conn):
    if isinstance(conn, orm.Session):
        conn = conn.connection()
    return conn.connection.dbapi_connection if isinstance(conn, sqlalchemy.Connection) else conn.cursor().connection


def run(conn, sql, params=None):
    if isinstance(conn, (orm.Session, sqlalchemy.Connection)):
        result = (conn.connection() if isinstance(conn, orm.Session) else conn).exec_driver_sql(sql, params)
        return tuple(result.one()) if result.returns_rows else None
    with conn.cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchone() if cursor.description else None


def insert(effects, value=1):
    return f"INSERT INTO {effects.table} (value) VALUES ({value})"


# Ending it


def by_transaction_object(conn):
    conn.get_transaction().commit() if hasattr(conn, "get_transaction") else conn.commit()


ENDINGS = {
    "commit": lambda conn: conn.commit(),
    "rollback": lambda conn: conn.rollback(),
    "driver's commit": lambda conn: driver_of(conn).commit(),
    "driver's rollback": lambda conn: driver_of(conn).rollback(),
    "transaction object": by_transaction_object,
    "SQL": lambda conn: run(conn, "COMMIT"),
    "SQL in a string": lambda conn: run(conn, "SELECT 1; /* ; */ ROLLBACK; CREATE SCHEMA never"),
}


@pytest.mark.parametrize("quietly", [False, True])
def test_a_handler_that_ends_its_transaction_is_a_dead_letter_at_once(broker, effects, way, quietly):
    for route, end in ENDINGS.items():

        def handler(conn, end=end):
            for step in (lambda conn: run(conn, insert(effects)), end) * 2:
                with suppress(Exception) if quietly else nullcontext():
                    step(conn)

        assert not way.handle(handler, route), route
        [letter] = broker.dead_letters(route)
        assert "return to commit it, or raise to roll it back" in letter.error.partition("\n")[0], route
        assert effects.read() == [], route
    assert way.handle(lambda conn: run(conn, insert(effects))) and effects.read() == [1]


def test_a_handler_whose_procedure_commits_is_a_dead_letter_at_once(broker, effects, way):
    assert not way.handle(lambda conn: run(conn, f"DO $$ BEGIN {insert(effects)}; COMMIT; END $$"))
    [letter] = broker.dead_letters("default")
    assert "a procedure or DO block ran COMMIT" in letter.error and effects.read() == []


def use_with(conn):
    with conn:
        pass


@pytest.mark.parametrize(
    "end",
    [
        use_with,
        lambda conn: use_with(driver_of(conn)),
        lambda conn: conn.close(),
        lambda conn: driver_of(conn).cursor(cursor_factory=psycopg2.extras.DictCursor).execute(query=b"END"),
        lambda conn: conn.cursor().executemany("COMMIT", [()]),
    ],
)
def test_the_other_routes_on_the_brokers_own_connection(broker, effects, end):
    broker.publish("t", 1)
    broker.process("default", lambda message: (effects.write(message.conn, 1), end(message.conn)))
    assert (broker.stats()["dead"], effects.read()) == (1, [])


@pytest.mark.parametrize("way", ORMS, indirect=True)
def test_the_drivers_commit_is_refused_after_a_rollback_to_a_savepoint(broker, effects, way):
    def handler(conn, end):
        with suppress(KeyError), conn.begin_nested():
            run(conn, insert(effects, 1))
            raise KeyError
        if end:
            run(conn, insert(effects, 2))
            driver_of(conn).commit()

    assert way.handle(lambda conn: handler(conn, False)) and not way.handle(lambda conn: handler(conn, True))
    assert (broker.stats()["dead"], effects.read()) == (1, [])


def test_in_a_batch_the_culprit_is_called_once_more_and_dies_alone(broker, effects, way):
    calls = Counter()

    def handler(messages):
        for message in messages:
            calls[message.payload] += 1
            run(message.conn, insert(effects, message.payload))
            if message.payload == 0:
                message.conn.commit()

    broker.publish_many(Message("t", n) for n in range(16))
    with Consumer(broker, "default", handler, batch_size=16, concurrency=1, transaction=way.begin):
        reaches(broker, dead=1, handled=15)
    assert (calls[0], effects.read()) == (2, list(range(1, 16)))


@pytest.mark.parametrize("way", ["raw psycopg2"], indirect=True)
def test_a_batch_whose_writes_escaped_is_not_tried_again(broker, effects, way):
    def handler(messages):
        conn = messages[0].conn
        conn.rollback()
        conn.cursor(cursor_factory=psycopg2.extras.DictCursor).execute(insert(effects))
        conn.commit()

    broker.publish_many(Message("t", n) for n in range(4))
    with Consumer(broker, "default", handler, batch_size=4, concurrency=1, transaction=way.begin):
        reaches(broker, dead=4)
    assert effects.read() == [1]


@pytest.mark.parametrize("way", [kind for kind in KINDS if kind != "raw psycopg2"], indirect=True)
def test_a_handler_that_has_only_read_does_not_hold_back_vacuum(server, way):
    def handler(conn):
        [pid] = run(conn, "SELECT pg_backend_pid()")
        assert server.sql("SELECT backend_xmin, backend_xid FROM pg_stat_activity WHERE pid = %s", [pid]) == [
            (None, None)
        ]

    assert way.handle(handler)


# Its session

CHANGES = """
    SET search_path = tenant; SELECT set_config('app.tenant', '7', false); SET TIME ZONE 'Asia/Tokyo';
    CREATE TEMP TABLE scratch (n int); PREPARE mine AS SELECT 1; DECLARE held CURSOR WITH HOLD FOR SELECT 1;
    LISTEN news; SELECT pg_advisory_lock(77); SET ROLE pg_monitor
"""
STATE = """
    SELECT pg_backend_pid(), current_user::text, current_setting('search_path'), current_setting('timezone'),
           coalesce(current_setting('app.tenant', true), ''), to_regclass('pg_temp.scratch')::text,
           (SELECT count(*) FROM pg_prepared_statements WHERE from_sql),
           (SELECT count(*) FROM pg_cursors WHERE name = 'held'), (SELECT count(*) FROM pg_listening_channels()),
           (SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory' AND objid = 77)
"""


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_of_a_session_reaches_the_next_handler(way, fails):
    states = []

    def change(conn):
        run(conn, CHANGES)
        assert not fails

    way.handle(lambda conn: states.append(run(conn, STATE)))
    assert way.handle(change, "changing") != fails
    way.handle(lambda conn: states.append(run(conn, STATE)))
    assert states[0] == states[1]


@pytest.mark.parametrize("way", KINDS[1:], indirect=True)
def test_what_the_application_has_set_on_its_connection_stays(way):
    with way.begin() as conn:
        run(conn, "SET search_path = mine; SET app.tenant = 'own'; CREATE TEMP TABLE scratch ()")
        before = run(conn, STATE)

    def handler(conn):
        run(conn, "SELECT set_config(%s, %s, false)", ("app.tenant", "other"))
        run(conn, "DO $$ BEGIN EXECUTE 'SE' || 'T search_path = hidden'; END $$; CREATE TEMP TABLE t () ON COMMIT DROP")

    assert way.handle(handler)
    with way.begin() as conn:
        assert run(conn, STATE) == before


@pytest.mark.parametrize("way", KINDS[1:], indirect=True)
def test_a_handlers_reset_all_does_not_take_the_applications_settings(way):
    with way.begin() as conn:
        run(conn, "SET TIME ZONE 'Asia/Tokyo'; SET search_path = mine")
        before = run(conn, STATE)
    assert way.handle(lambda conn: run(conn, "RESET ALL"))
    with way.begin() as conn:
        assert run(conn, STATE) == before


@pytest.mark.parametrize("kind", ["pooled", "session psycopg2"])
def test_behind_pgbouncer_the_servers_connection_is_left_clean(server, schema, kind):
    with (
        PgBouncer(server, default_pool_size=1) as bouncer,
        Broker(bouncer.dsn, schema=schema) as broker,
        connecting(kind, bouncer.dsn) as begin,
        psycopg.connect(bouncer.dsn, autocommit=True) as other,
    ):
        before = run(other, STATE)
        broker.publish("t", 1)
        assert broker.process("default", lambda message: run(message.conn, CHANGES), transaction=begin)
        assert run(other, STATE) == before


def test_a_reset_keeps_what_the_driver_has_set(server, schema):
    server.sql(f"CREATE ROLE {schema} LOGIN SUPERUSER; ALTER ROLE {schema} SET DateStyle = 'German'")
    with Broker(server.dsn.replace("//postgres", f"//{schema}"), schema=schema) as broker:
        for _ in range(2):
            with broker.transaction() as conn:
                assert run(conn, "SELECT date '2020-01-02'")[0].month == 1
                run(conn, CHANGES)


@pytest.mark.parametrize("how", ["SET LOCAL ROLE", "SET ROLE", "SET SESSION AUTHORIZATION"])
def test_a_restricted_role_breaks_neither_a_publish_nor_the_acknowledgement(broker, way, how):
    roles = []

    def handler(conn):
        run(conn, f"{how} pg_monitor")
        assert broker.publish("t", "100%", queue="next")
        roles.extend(run(conn, "SELECT current_user::text"))

    assert way.handle(handler) and way.handle(lambda conn: roles.extend(run(conn, "SELECT current_user::text")))
    assert (roles, payloads(drain(broker, "next"))) == (["pg_monitor", "postgres"], ["100%"])


@pytest.mark.parametrize("way", KINDS[1:], indirect=True)
def test_the_transaction_function_may_take_the_restricted_role(broker, way):
    @contextmanager
    def as_tenant():
        with way.begin() as conn:
            run(conn, "SET LOCAL ROLE pg_monitor")
            yield conn
            assert run(conn, "SELECT current_user::text") == ("pg_monitor",)

    broker.publish("t", 1)
    assert broker.process("default", lambda message: broker.publish("t", 2, queue="next"), transaction=as_tenant)
    with way.begin() as conn:
        assert run(conn, "SELECT current_user::text") == ("postgres",)


def test_deferred_triggers_run_with_the_handlers_role_and_settings(server, schema, effects, way):
    server.sql(f"""
        CREATE FUNCTION {schema}.audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            ASSERT current_user = 'pg_write_all_data' AND current_setting('app.tenant') = '7'; RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER audit AFTER INSERT ON {effects.table} INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION {schema}.audit()
    """)
    assert way.handle(lambda conn: run(conn, f"SET app.tenant = 7; SET ROLE pg_write_all_data; {insert(effects)}"))


# Read-only, repeatable read and serializable


def test_a_handlers_own_read_only_transaction_is_no_failover(broker, effects, way):
    read_only = "SET TRANSACTION READ ONLY"
    assert way.handle(lambda conn: run(conn, read_only), "reads") and not broker.peek("reads")
    for queue, sql in {"a": f"{read_only}; {insert(effects)}", "b": f"{insert(effects)}; {read_only}"}.items():
        assert not way.handle(lambda conn, sql=sql: run(conn, sql), queue)
        [message] = broker.peek(queue)
        assert message.attempts == 1 and "read-only" in message.error.partition("\n")[0]
    assert effects.read() == []


def test_a_read_only_server_costs_no_attempt(broker, dsn, effects):
    broker.publish("t", 1)
    with connecting("raw psycopg", f"{dsn}?options=-cdefault_transaction_read_only%3Don") as begin:
        broker.process("default", lambda message: run(message.conn, insert(effects)), transaction=begin)
    assert [(message.state, message.attempts) for message in broker.peek()] == [("retry", 0)]


@pytest.mark.parametrize("level", ["repeatable%5C%20read", "serializable"])
@pytest.mark.parametrize("own", [True, False])
def test_wsqueues_statements_cause_no_serialization_failure(dsn, schema, effects, level, own):
    strict, together = f"{dsn}?options=-cdefault_transaction_isolation%3D{level}", threading.Barrier(4)
    engine = sqlalchemy.create_engine(strict.replace("://", "+psycopg2://"), poolclass=sqlalchemy.NullPool)

    def handler(message):
        if message.payload // 4 % 2:  # every other message of a key
            run(message.conn, insert(effects, message.payload))
            broker.publish("t", 1, queue="next")
            with suppress(threading.BrokenBarrierError):
                together.wait(0.1)
            run(message.conn, "SELECT pg_sleep(0.01)")

    with Broker(strict, schema=schema) as broker:
        broker.publish_many(Message("t", n, key=n % 4) for n in range(160))
        with Consumer(broker, "default", handler, backoff=0, transaction=None if own else engine.begin) as consumer:
            reaches(broker, handled=160)
        assert (consumer.stats()["retried"], len(effects.read()), broker.stats("next")["ready"]) == (0, 80, 80)


def test_under_repeatable_read_a_message_that_was_taken_away_is_not_committed(dsn, schema, server, effects):
    def handler(message):
        effects.write(message.conn, 1)
        server.sql(f"UPDATE {schema}.message SET crashes = crashes + 1")  # as an eviction does

    with Broker(f"{dsn}?options=-cdefault_transaction_isolation%3Dserializable", schema=schema) as broker:
        broker.publish("t", 1)
        assert (broker.process("default", handler), effects.read()) == (0, [])


@pytest.mark.parametrize("condition", ["serialization_failure", "deadlock_detected"])
@pytest.mark.parametrize("tidies_up", [False, True])
def test_a_conflict_counts_no_attempt(broker, way, condition, tidies_up):
    def handler(conn):
        try:
            run(conn, f"DO $$ BEGIN RAISE {condition}; END $$")
        except Exception:
            if tidies_up and way.kind != "raw psycopg2":
                conn.rollback()
            raise

    way.handle(handler)
    assert [(message.state, message.attempts) for message in broker.peek()] == [("retry", 0)]


# Which publishes join it


def test_a_publish_joins_whichever_broker_of_the_database_makes_it(broker, server, schema, way):
    other_schema = f"{schema}_b"
    with (
        Proxy(server.port) as proxy,
        Broker(f"host=127.0.0.1 port={proxy.port} user=postgres", schema=other_schema) as other,
    ):

        def handler(conn, fails):
            other.publish("t", fails)
            with other.transaction():
                other.publish_many([Message("t", fails)])
            assert not fails

        way.handle(lambda conn: handler(conn, True), "failing")
        proxy.freeze()  # no publish asks again whether the database is the same
        assert way.handle(lambda conn: handler(conn, False))
        proxy.thaw()
        assert payloads(other.peek()) == [False, False]
    server.sql(f"DROP SCHEMA {other_schema} CASCADE")


def test_a_broker_of_another_database_does_not_join_and_opens_no_transaction_here(broker, server, schema, cluster):
    server.sql(f"CREATE DATABASE {schema}")
    with Broker(f"{server.dsn.rpartition('/')[0]}/{schema}") as sibling, Broker(cluster.dsn, schema=schema) as clone:

        def handler(message):
            for other in (sibling, clone):
                other.publish("t", "kept")
            assert not server.sql("SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'")
            with clone.transaction():
                broker.publish("t", "undone", queue="next")
            raise KeyError

        broker.publish("t", 1)
        broker.process("default", handler)
        assert "KeyError" in broker.peek()[0].error
        assert (payloads(sibling.peek()), payloads(clone.peek()), broker.peek("next")) == (["kept"], ["kept"], [])
    server.sql(f"DROP DATABASE {schema} WITH (FORCE)")


def in_a_thread(function):
    errors = []

    def call():
        try:
            function()
        except TransactionError as error:
            errors.append(error)

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    return errors


def test_a_copied_context_does_not_carry_the_transaction_to_another_thread(broker):
    with suppress(KeyError), broker.transaction():
        context = contextvars.copy_context()
        in_a_thread(lambda: context.run(broker.publish, "t", "its own"))
        raise KeyError
    assert payloads(broker.peek()) == ["its own"]


def test_greenlets_do_not_share_a_transaction(broker):
    with suppress(KeyError), broker.transaction():
        greenlet.greenlet(lambda: broker.publish("t", "its own")).switch()
        raise KeyError
    assert payloads(broker.peek()) == ["its own"]


def test_a_helper_thread_does_not_commit_alone_what_its_caller_would_not(broker, dsn, schema):
    with Broker(dsn, schema=schema, connection=lambda: None) as joining:
        with broker.transaction():
            assert in_a_thread(scope.detached(lambda: broker.publish("t", 1)))
        assert in_a_thread(scope.detached(lambda: joining.publish("t", 2)))
        assert not in_a_thread(scope.detached(lambda: broker.publish("t", 3)))
    assert payloads(broker.peek()) == [3]


# A lost connection


def open_transactions(server):
    return server.sql("SELECT pid FROM pg_stat_activity WHERE state LIKE 'idle in transaction%'")


@pytest.mark.parametrize("kind", ["pooled", "session psycopg2", "engine psycopg"])
def test_a_handlers_lost_transaction_does_not_block_the_retry(broker, server, schema, effects, kind):
    def handler(message):
        run(message.conn, f"LOCK {effects.table}; {insert(effects, message.attempt)}")
        if message.attempt == 1:
            proxy.cut_clients()

    broker.publish("t", 1)
    with (
        Proxy(server.port) as proxy,
        Broker(server.dsn_at(proxy.port), schema=schema) as proxied,
        connecting(kind, server.dsn_at(proxy.port)) as begin,
        Consumer(proxied, "default", handler, backoff=0, transaction=begin),
    ):
        reaches(broker, handled=1, timeout=10)
    assert effects.read() == [2]


@pytest.mark.parametrize("reachable", [True, False])
@pytest.mark.parametrize("what", ["transaction", "publish_many"])
def test_a_publishers_lost_transaction_is_ended(server, schema, what, reachable):
    def lose():
        eventually(lambda: open_transactions(server))
        proxy.cut_clients()
        if not reachable:
            proxy.refuse()

    def messages():
        for n in range(8000):
            if n == 6500:
                lose()
            yield Message("t", n, dedupe_id=n)

    with Proxy(server.port) as proxy, Broker(server.dsn_at(proxy.port), schema=schema) as broker:
        with pytest.raises(Exception, match="unavailable"):
            if what == "publish_many":
                broker.publish_many(messages())
            else:
                with broker.transaction():
                    broker.publish("t", 0, dedupe_id=0)
                    lose()
        if reachable:
            eventually(lambda: not open_transactions(server))
        else:
            assert open_transactions(server)
        proxy.accept()
        assert broker.publish("t", 0, dedupe_id=0)


def test_nothing_is_ended_in_another_database(broker, server):
    with psycopg.connect(f"{server.dsn.rpartition('/')[0]}/template1") as there, psycopg.connect(server.dsn) as here:
        for conn in (here, there):
            conn.execute("SELECT pg_advisory_xact_lock_shared(-5)")
        broker.database.query("SELECT wsqueue.end_transactions(-5, -5)")
        eventually(lambda: (here.info.backend_pid,) not in open_transactions(server))
        assert there.execute("SELECT 1").fetchone() == (1,)
        here.close()
