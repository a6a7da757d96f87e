import traceback
from contextlib import closing, suppress
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from psycopg2.extensions import parse_dsn
from sqlalchemy import URL

from tests.support import free_port
from wsqueue import DatabaseUnavailable
from wsqueue.postgres.connections import InternalConnection
from wsqueue.postgres.dsn import Dsn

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
    assert parse_dsn(Dsn(dsn).conninfo)["password"] == "p @/+"
    assert str(Dsn(dsn)) == "PostgreSQL (host=db port=6432 dbname=shop)"


def test_the_users_options_beat_the_defaults():
    assert Dsn("connect_timeout=3").connect_timeout == 3
    assert Dsn("connect_timeout=0").connect_timeout > 86_400
    assert parse_dsn(Dsn("host=a,b").conninfo)["target_session_attrs"] == "read-write"


@pytest.mark.parametrize(
    "dsn",
    [
        f"mysql://u:{SECRET}@db/shop",
        f"postgresql://u:{SECRET}%zz@db/shop",
        f"postgresql://u:a@{SECRET}@db/shop",
        f"postgresql://u:a/{SECRET}@db/shop",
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
