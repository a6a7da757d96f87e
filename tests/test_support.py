"""The faults that other tests rely on really happen."""

import signal
import socket
from contextlib import closing
from pathlib import Path

import psycopg2
import pytest

from tests.support import eventually
from tests.support.cluster import Cluster, answers
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import Proxy


def test_a_crashed_cluster_recovers_what_was_committed(cluster):
    cluster.sql("CREATE TABLE kept AS SELECT 1")
    cluster.crash()
    assert not answers(cluster.dsn)
    assert cluster.start().sql("TABLE kept") == [(1,)]
    assert "automatic recovery" in cluster.log.read_text()


def test_a_cluster_goes_with_a_killed_test_run(spawn):
    child = spawn("""
        from tests.support.cluster import Cluster
        cluster = Cluster().start()
        print(cluster.port, cluster.folder)
        input()
    """)
    port, folder = child.line().split()
    assert answers(Cluster.dsn_at(port))
    child.send_signal(signal.SIGKILL)
    eventually(lambda: not answers(Cluster.dsn_at(port)) and not Path(folder).exists())


@pytest.mark.parametrize("deliver", [True, False])
def test_the_proxy_cuts_before_or_after_the_server_has_a_commit(server, schema, deliver):
    with Proxy(server.port) as proxy, closing(psycopg2.connect(server.dsn_at(proxy.port))) as connection:
        struck = proxy.cut_at(b"COMMIT", deliver=deliver)
        connection.cursor().execute(f"CREATE SCHEMA {schema}")
        with pytest.raises(psycopg2.Error):
            connection.commit()
        assert struck.wait(10)
    assert server.sql("SELECT to_regnamespace(%s) IS NOT NULL", [schema]) == [(deliver,)]


def test_the_proxy_freezes_thaws_refuses_and_cuts():
    with socket.create_server(("127.0.0.1", 0)) as listener, Proxy(listener.getsockname()[1]) as proxy:
        address = ("127.0.0.1", proxy.port)
        with socket.create_connection(address, 10) as client, listener.accept()[0] as peer:
            proxy.freeze()
            client.sendall(b"x")
            peer.settimeout(0.1)
            with pytest.raises(TimeoutError):
                peer.recv(1)
            proxy.thaw()
            peer.settimeout(10)
            assert peer.recv(1) == b"x"
            proxy.refuse()
            with socket.create_connection(address, 10) as refused:
                assert refused.recv(1) == b""
            proxy.cut()
            assert client.recv(1) == b""


def test_pgbouncer_shares_one_server_connection_between_clients(server):
    pids = set()
    with (
        PgBouncer(server, default_pool_size=1) as bouncer,
        closing(psycopg2.connect(bouncer.dsn)) as first,
        closing(psycopg2.connect(bouncer.dsn)) as second,
    ):
        for connection in (first, second):
            with connection, connection.cursor() as cursor:
                cursor.execute("SELECT pg_backend_pid()")
                pids.add(cursor.fetchone())
    assert len(pids) == 1
