import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest

from tests.support import eventually
from tests.support.pgbouncer import PgBouncer
from wsqueue import DatabaseUnavailable
from wsqueue.core.deadline import Deadline
from wsqueue.postgres.connections import InternalConnection, SqlError, Statement
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.transaction_connection import TransactionConnection

PID = "SELECT pg_backend_pid()"


@pytest.fixture
def connection(server, proxy):
    with closing(InternalConnection(Dsn(server.dsn_at(proxy.port)))) as connection:
        yield connection


def test_an_error_while_the_server_works_leaves_no_answer_for_the_next_statement(connection):
    with pytest.raises(ZeroDivisionError):
        connection.run(Statement("SELECT pg_sleep(0.2), 1"), Deadline(20), sent=lambda: 1 / 0)
    assert connection.query("SELECT 2") == [(2,)]


def test_a_refused_query_is_undone_whole_quotes_no_row_and_keeps_the_connection(connection, schema):
    connection.query(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.t (x text UNIQUE)")
    pid = connection.query(PID)
    with pytest.raises(SqlError) as caught:
        connection.query(
            f"INSERT INTO {schema}.t VALUES (%(x)s); INSERT INTO {schema}.t VALUES (%(x)s)", {"x": "private"}
        )
    assert caught.value.code == "23505" and "private" not in str(caught.value)
    assert connection.query(f"TABLE {schema}.t") == []
    assert connection.query(PID) == pid


def test_queries_are_read_committed_whatever_the_default(dsn):
    with closing(
        InternalConnection(Dsn(dsn + "?options=-cdefault_transaction_isolation%3Dserializable"))
    ) as connection:
        assert connection.query("SHOW transaction_isolation") == [("read committed",)]


@pytest.mark.parametrize("stage", ["connecting", "waiting", "sending"])
def test_a_frozen_server_cannot_hold_a_query_past_its_deadline(connection, proxy, stage):
    if stage != "connecting":
        connection.query("SELECT 1")
    proxy.freeze()
    with pytest.raises(DatabaseUnavailable, match="did not answer in time"):
        connection.query("SELECT length(%s)", ["x" * (16 << 20 if stage == "sending" else 1)], timeout=0.2)
    proxy.thaw()
    assert connection.query("SELECT 2") == [(2,)]


def test_of_several_hosts_a_silent_one_is_passed_over(server, proxy):
    proxy.freeze()
    both = f"host=127.0.0.1,127.0.0.1 port={proxy.port},{server.port} user=postgres connect_timeout=1"
    with closing(InternalConnection(Dsn(both))) as connection:
        assert connection.query("SELECT 1") == [(1,)]
    assert proxy.connections


def test_ctrl_c_gets_through_to_a_query_on_a_frozen_server(server, proxy, spawn):
    proxy.freeze()
    code = """
        import signal, sys
        from wsqueue.postgres.connections import Dsn, InternalConnection
        signal.signal(signal.SIGINT, signal.default_int_handler)
        connection = InternalConnection(Dsn(sys.argv[1] + "?connect_timeout=0"))
        try:
            connection.query("SELECT 1", timeout=None)
        except KeyboardInterrupt:
            print("interrupted")
        print(connection.query("SELECT 2"))
    """
    child = spawn(code, server.dsn_at(proxy.port))
    eventually(lambda: proxy.connections)
    child.send_signal(signal.SIGINT)
    assert child.line() == "interrupted"
    proxy.thaw()
    assert child.finish() == ["[(2,)]"]


def test_another_thread_can_cut_a_waiting_query(connection, server, schema):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(connection.query, f"SELECT pg_sleep(20) AS {schema}")
        eventually(lambda: server.sql("SELECT 1 FROM pg_stat_activity WHERE query ~ (%s || '$')", [schema]))
        connection.cut()
        assert isinstance(waiting.exception(10), DatabaseUnavailable)


def test_a_connection_that_died_while_idle_is_replaced_unnoticed(dsn, server):
    with closing(InternalConnection(Dsn(dsn))) as connection:
        [pid] = connection.query(PID)
        server.sql("SELECT pg_terminate_backend(%s, 10000)", pid)
        assert connection.query(PID) != [pid]


def test_a_session_that_died_while_idle_is_replaced_unnoticed(dsn, server):
    with closing(TransactionConnection(Dsn(dsn))) as session:
        session.begin("")
        session.commit("")
        first = session.raw.get_backend_pid()
        server.sql("SELECT pg_terminate_backend(%s, 10000)", [first])
        session.begin("")
        assert session.raw.get_backend_pid() != first
        assert session.raw.get_transaction_status() == psycopg2.extensions.TRANSACTION_STATUS_INTRANS


def test_a_session_that_waited_for_a_pooler_in_vain_does_not_wait_again(server):
    with (
        PgBouncer(server, default_pool_size=1, query_wait_timeout=1.2) as bouncer,
        closing(TransactionConnection(Dsn(bouncer.dsn))) as session,
        closing(TransactionConnection(Dsn(bouncer.dsn))) as other,
    ):
        session.begin("")
        session.commit("")
        other.begin("")
        session.dsn = Dsn(server.dsn)  # where a second try would succeed
        with pytest.raises(DatabaseUnavailable):
            session.begin("")


def test_a_session_that_a_user_left_listening_does_not_collect_notifications(dsn, schema):
    with closing(TransactionConnection(Dsn(dsn))) as session:
        session.begin(f"LISTEN {schema}")
        session.commit(f"NOTIFY {schema}")
        session.begin("")
        assert not session.raw.notifies


def test_a_bound_statement_is_quoted_again_for_a_connection_that_reads_backslashes_otherwise(connection, monkeypatch):
    text = r"C:\new \' --"
    connection.query("SET standard_conforming_strings = on")
    statement = connection.bind("SELECT %s, current_setting('standard_conforming_strings')", [text])
    connection.close()
    monkeypatch.setenv("PGOPTIONS", "-c standard_conforming_strings=off")
    connection.send(statement, Deadline(10))
    assert connection.receive(Deadline(10)) == [(text, "off")]


def test_a_query_whose_answer_is_lost_is_not_repeated(connection, proxy, server, schema):
    connection.query(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.t (x int)")
    proxy.cut_at(b"INSERT", deliver=True)
    with pytest.raises(DatabaseUnavailable):
        connection.query(f"INSERT INTO {schema}.t VALUES (1)")
    assert server.sql(f"TABLE {schema}.t") == [(1,)]


def test_a_connection_turned_read_only_is_left(connection):
    connection.query("SET default_transaction_read_only = on")
    with pytest.raises(DatabaseUnavailable, match="read-only"):
        connection.query("CREATE TEMPORARY TABLE t ()")
    assert connection.query("CREATE TEMPORARY TABLE t ()") == []


def test_a_session_commits_or_rolls_back_and_never_takes_a_failed_transaction_for_committed(dsn, server, schema):
    server.sql(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.t (x int)")
    insert = f"INSERT INTO {schema}.t VALUES ({{}})".format
    with closing(TransactionConnection(Dsn(dsn))) as session:
        session.begin(insert(1))
        with pytest.raises(psycopg2.DataError):
            session.raw.cursor().execute("SELECT 1 / 0")
        with pytest.raises(psycopg2.errors.InFailedSqlTransaction):
            session.commit(insert(2))
        session.rollback()
        session.begin(insert(3))
        assert server.sql(f"TABLE {schema}.t") == []
        session.commit(insert(4))
    assert server.sql(f"TABLE {schema}.t") == [(3,), (4,)]


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_forked_child_gets_its_own_connection_and_leaves_the_parents_alone(dsn, spawn, fork):
    code = f"""
        import ctypes, os, sys
        from wsqueue.postgres.connections import Dsn, InternalConnection
        connection = InternalConnection(Dsn(sys.argv[1]))
        first = connection.query({PID!r})
        if {fork}() == 0:
            print(connection.query({PID!r}) == first)
            connection.close()
            sys.exit()
        os.wait()
        print(connection.query({PID!r}) == first)
    """
    assert spawn(code, dsn).finish() == ["False", "True"]
