"""Names and their addresses. The resolver is a stand-in that gives only addresses on loopback."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support import eventually
from wsqueue import DatabaseUnavailable
from wsqueue.core.deadline import Deadline
from wsqueue.postgres import addresses, connector
from wsqueue.postgres.connections import InternalConnection
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.transaction_connection import TransactionConnection


class Resolver:
    def __init__(self):
        self.names = {"db.test": ["127.0.0.1"]}
        self.asked = []
        self.real = socket.getaddrinfo
        self.answering = threading.Event()
        self.answering.set()

    def __call__(self, host, port, *more, **options):
        if host == "127.0.0.1":
            return self.real(host, port, *more, **options)
        self.asked.append(host)
        if host == "slow.test":
            self.answering.wait(20)
        if host not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 0)) for address in self.names[host]]


@pytest.fixture
def resolver(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", resolver := Resolver())
    monkeypatch.setattr(addresses, "_lookups", {})
    yield resolver
    resolver.answering.set()


@pytest.fixture
def slow(resolver):
    resolver.names["slow.test"] = ["127.0.0.1"]
    resolver.answering.clear()
    return resolver


def connection_to(hosts, port, more="", kind=InternalConnection):
    return closing(kind(Dsn(f"host={hosts} port={port} user=postgres {more}")))


@pytest.mark.parametrize("named_in", ["dsn", "environment", "service"])
def test_libpq_is_given_an_address_and_keeps_the_name(resolver, server, monkeypatch, tmp_path, named_in):
    (tmp_path / "services").write_text("# a comment\n[shop]\nhost=db.test\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.setenv("PGHOST", "db.test" if named_in == "environment" else "127.0.0.1")
    where = {"dsn": "host=db.test", "environment": "", "service": "service=shop"}[named_in]
    for kind in (InternalConnection, TransactionConnection):
        with closing(kind(Dsn(f"{where} port={server.port} user=postgres"))) as connection:
            connection.open(Deadline(10))
            assert connection.raw.info.dsn_parameters.items() >= {"host": "db.test", "hostaddr": "127.0.0.1"}.items()
    assert resolver.asked == ["db.test"] * 2


def test_a_slow_look_up_keeps_to_the_deadline_and_its_answer_serves_the_next_try(slow, server):
    with connection_to("slow.test", server.port) as connection:
        for _ in range(2):
            with pytest.raises(DatabaseUnavailable, match=r"slow\.test: no answer in time"):
                connection.query("SELECT 1", timeout=0.05)
        slow.answering.set()
        assert connection.query("SELECT 1") == [(1,)]
    assert slow.asked == ["slow.test"]


def test_another_thread_can_end_the_wait_for_a_look_up(slow, server):
    with connection_to("slow.test", server.port) as connection, ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(connection.query, "SELECT 1")
        eventually(lambda: slow.asked)
        connection.cut()
        assert "interrupted" in str(waiting.exception(5))


def test_hosts_without_an_address_are_passed_over(slow, server):
    with connection_to("slow.test,missing.test,db.test", server.port, "connect_timeout=1") as connection:
        assert connection.query("SELECT 1") == [(1,)]
    with connection_to("missing.test", server.port) as connection, pytest.raises(DatabaseUnavailable, match="no such"):
        connection.query("SELECT 1")


@pytest.mark.parametrize("kind", [InternalConnection, TransactionConnection])
def test_a_silent_address_does_not_hide_the_next_which_is_then_tried_first(resolver, server, kind):
    resolver.names["db.test"] = ["127.0.0.2", "127.0.0.1"]
    with (
        socket.create_server(("127.0.0.2", server.port)) as silent,
        connection_to("db.test", server.port, "connect_timeout=2", kind) as connection,
    ):
        for _ in range(2):
            connection.open(Deadline(10))
            connection.close()
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_a_slow_address_is_not_given_up_for_a_silent_one(resolver, proxy, monkeypatch):
    monkeypatch.setattr(connector, "_HEAD_START", 0.01)
    resolver.names["db.test"] = ["127.0.0.1", "127.0.0.2"]
    proxy.freeze()
    with (
        socket.create_server(("127.0.0.2", proxy.port)) as silent,
        connection_to("db.test", proxy.port) as connection,
        ThreadPoolExecutor(1) as threads,
    ):
        answer = threads.submit(connection.query, "SELECT 1")
        with silent.accept()[0]:
            proxy.thaw()
            assert answer.result(10) == [(1,)]


def test_what_a_server_says_is_reported_rather_than_an_address_without_one(resolver, server):
    resolver.names["db.test"] = ["127.0.0.1", "127.0.0.2"]
    with socket.socket() as unused, connection_to("db.test", server.port, "dbname=missing") as connection:
        unused.bind(("127.0.0.2", server.port))
        with pytest.raises(connector.ServerRefused, match='"missing" does not exist'):
            connection.query("SELECT 1")


def test_prefer_standby_settles_for_the_primary(server):
    with connection_to("127.0.0.1,127.0.0.1", server.port, "target_session_attrs=prefer-standby") as connection:
        assert connection.query("SELECT 1") == [(1,)]
