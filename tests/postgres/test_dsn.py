import contextvars
import threading
import traceback
from contextlib import closing, suppress
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from psycopg2.extensions import parse_dsn
from sqlalchemy import URL, create_engine, make_url

from tests.support import eventually, free_port
from wsqueue import Broker, Consumer, DatabaseUnavailable
from wsqueue.core.deadline import Deadline
from wsqueue.monitoring.snapshot import operator_broker
from wsqueue.postgres.connections import InternalConnection
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.transaction_connection import TransactionConnection

SECRET = "hunter2"


def told(error):
    """All that a log or an error tracker would show, hidden causes included."""
    return "".join(traceback.format_exception(error)) + repr(error.__context__)


@pytest.mark.parametrize(
    "dsn",
    [
        "host=db port=6432 dbname=shop user=u password='p @/+'",
        f"postgres://u:{quote('p @/+', safe='')}@db:6432/shop",
        f"postgresql+psycopg://u:{quote('p @/+', safe='')}@db:6432/shop",
        URL.create("postgresql+psycopg2", "u", "p @/+", "db", 6432, "shop"),
    ],
)
def test_every_spelling_gives_the_same_connection(dsn):
    assert Dsn(dsn).login().options["password"] == "p @/+"
    assert str(Dsn(dsn)) == "PostgreSQL (host=db port=6432 dbname=shop)"


def test_the_users_options_beat_the_defaults():
    assert Dsn("connect_timeout=3").login().connect_timeout == 3
    assert Dsn("connect_timeout=0").login().connect_timeout > 86_400
    assert Dsn("host=a,b").login().options["target_session_attrs"] == "read-write"


@pytest.mark.parametrize(
    "dsn",
    [
        f"mysql://u:{SECRET}@db/shop",
        f"postgresql://u:a@{SECRET}@db/shop",
        f"postgresql://u:a@b?{SECRET}=c@db/shop",
        f"postgresql://u:a@b?{SECRET}=c&user=d@db/shop",
        f"postgresql://db/shop?password=a&{SECRET}=b",
        f"password=a {SECRET}=b",
        f"password=a {SECRET}",
        f"password={SECRET}\0 host=db",
        f"password={SECRET} connect_timeout=soon",
    ],
)
def test_a_malformed_dsn_is_refused_without_quoting_it(dsn):
    with pytest.raises(ValueError, match="listen_dsn") as caught:
        Dsn(dsn, "listen_dsn")
    assert SECRET not in told(caught.value)


@given(st.text("a1@/:?&=%#[], ", max_size=3), st.text("a1@/:?&=%#[], ", max_size=3))
@example("@", "/")
def test_no_part_of_an_unescaped_password_is_taken_for_the_servers_name(before, after):
    with suppress(ValueError):
        assert SECRET not in str(Dsn(f"postgresql://u:{before}{SECRET}{after}@db/shop"))


def test_a_failed_connection_names_the_server_and_not_the_password(server):
    for where, cause in [(f"{free_port()}/shop", "refused"), (f"{server.port}/missing", '"missing" does not exist')]:
        connection = InternalConnection(Dsn(f"postgresql://postgres:{SECRET}@127.0.0.1:{where}"))
        with closing(connection), pytest.raises(DatabaseUnavailable, match=f"host=127.0.0.1 .*{cause}") as caught:
            connection.query("SELECT 1")
        assert SECRET not in told(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "postgresql+psycopg2://u@db:6432/shop?options=-c%20search_path%3Dpublic",
        "postgresql+psycopg2://u@db/shop?options=-c+search_path%3Dpublic&application_name=a+b",
        "postgresql://u@db/shop?options=-c+search_path%3Dpublic",
        "postgresql+psycopg2://u@/shop?host=a:1&host=b:2",
        "postgresql://u@/shop?host=a:1&host=b",
        "postgresql://u@/shop?host=a&host=b",
        "postgresql://u@/shop?host=a:1",
        "postgresql+psycopg://u@/shop?host=a,b&port=1,2",
        "postgresql+psycopg2://u@/shop?host=/run/postgresql",
        "postgresql+psycopg2://u:pass%20wo+rd@[::1]:6432/shop",
        "postgresql://u:pass word@db/shop",
        "postgresql://u:a/b%zz@db/shop",
        "postgresql://ann@example.test:pw@db/shop",
    ],
)
def test_a_url_means_what_it_means_to_sqlalchemy(text):
    url = make_url(text)
    _, expected = create_engine(url.set(drivername="postgresql+psycopg2")).dialect.create_connect_args(url)
    for form in (text, url):
        assert parse_dsn(Dsn(form).text) == {name: str(value) for name, value in expected.items()}


def test_urls_that_only_sqlalchemy_could_read_connect(server):
    hosts = f"host=127.0.0.1:{free_port()}&host=localhost:{server.port}"
    url = make_url(f"postgresql+psycopg://postgres:a%20b@/postgres?{hosts}&options=-c%20work_mem%3D77kB")
    with closing(InternalConnection(Dsn(url.update_query_dict({"prepare_threshold": "0"})))) as connection:
        assert connection.query("SHOW work_mem") == [("77kB",)]


@pytest.mark.parametrize(
    "dsn",
    [
        f"postgresql://u:{SECRET}@db/shop?pgbouncer=true",
        make_url(f"postgresql+psycopg2://u:{SECRET}@db/shop?pgbouncer=true"),
        f"password='{SECRET}' pgbouncer=true",
    ],
)
def test_a_parameter_that_libpq_refuses_is_named(dsn):
    with pytest.raises(ValueError, match="the parameter 'pgbouncer'") as caught:
        Dsn(dsn)
    assert SECRET not in told(caught.value)


def test_a_function_is_asked_for_each_new_connection_so_that_credentials_can_rotate(cluster):
    def rotate():
        passwords.append(f"token{len(passwords)}")
        cluster.sql(f"ALTER ROLE app PASSWORD '{passwords[-1]}'")
        cluster.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'app'")

    def dsn():
        asked.append(1)
        return cluster.dsn.replace("postgres@", f"app:{passwords[-1]}@")

    passwords, asked, handled = [], [], []
    cluster.sql("CREATE ROLE app LOGIN SUPERUSER")
    (cluster.folder / "pg_hba.conf").write_text("host all app 127.0.0.1/32 md5\nhost all all 127.0.0.1/32 trust\n")
    cluster.stop()
    cluster.start()
    with Broker(dsn) as broker, operator_broker(broker) as operator:
        assert not asked and "token" not in repr(broker)
        rotate()
        broker.publish("t", 0)
        count = len(asked)
        broker.publish("t", 1)
        assert len(asked) == count
        with Consumer(broker, "default", lambda message: handled.append(message.payload)):
            eventually(lambda: operator.stats()["handled"] == 2)
            rotate()
            with broker.transaction():
                broker.publish("t", 2)
            eventually(lambda: operator.stats()["handled"] == 3)
        assert "token1" in broker.dsn and "token" not in repr(broker)
    assert sorted(handled) == [0, 1, 2]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: None, "not NoneType"),
        (lambda: SECRET, "function returned"),
    ],
)
def test_a_function_that_fails_is_an_outage(function, cause):
    with Broker(function) as broker, pytest.raises(DatabaseUnavailable, match=cause) as caught:
        broker.publish("t", 1)
    assert SECRET not in told(caught.value)


def test_a_password_that_reads_as_a_port_is_not_shown():
    without_host = "postgresql://user:hunter2/database"
    with pytest.raises(ValueError, match="port in dsn must be a number") as caught:
        Broker(without_host)
    assert "hunter2" not in told(caught.value)


def test_a_function_that_hangs_is_an_outage_and_is_not_called_again_meanwhile(dsn):
    def hanging():
        asked.append(tenant.get())
        released.wait(60)
        return dsn

    asked, released, tenant = [], threading.Event(), contextvars.ContextVar("tenant")
    tenant.set("acme")
    with closing(InternalConnection(Dsn(hanging))) as connection:
        for _ in range(3):
            with pytest.raises(DatabaseUnavailable, match="function did not return in time"):
                connection.query("SELECT 1", timeout=0.01)
        assert eventually(lambda: asked) == ["acme"]
        released.set()
        assert connection.query("SELECT 1") == [(1,)]


def test_a_function_that_hangs_holds_no_transaction_for_ever(monkeypatch):
    monkeypatch.setattr("wsqueue.postgres.dsn.FUNCTION_TIMEOUT", 0.01)
    released = threading.Event()
    with pytest.raises(DatabaseUnavailable, match="function did not return in time"):
        TransactionConnection(Dsn(lambda: released.wait(60))).open(Deadline(None))
    released.set()
