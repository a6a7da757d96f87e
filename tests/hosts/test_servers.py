"""Real application servers that fork after the import: uWSGI runs no fork hooks, and gunicorn patches afterwards."""

import http.client
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support import eventually

GUNICORN = "from gunicorn.app.wsgiapp import run; run()"
UWSGI = "import pyuwsgi, sys; pyuwsgi.run(sys.argv[1:])"
SERVERS = {
    "gunicorn gevent": (GUNICORN, "-k gevent -w 2 -b fd://{} tests.hosts.app"),
    "gunicorn gevent preload": (GUNICORN, "-k gevent -w 2 --preload -b fd://{} tests.hosts.app"),
    "uwsgi": (UWSGI, "--master --processes 2 --threads 4 --need-app --http-socket fd://{} --module tests.hosts.app"),
}


@pytest.mark.parametrize("name", SERVERS)
def test_requests_keep_their_own_transactions_and_share_a_limit(spawn, broker, dsn, schema, tmp_path, name):
    def get(number):
        with closing(http.client.HTTPConnection(*listener.getsockname(), timeout=30)) as connection:
            connection.request("GET", f"/?{number}")
            return connection.getresponse().read()

    def payloads(queue):
        return sorted(message.payload for message in broker.peek(queue, 100))

    broker.migrate()
    code, arguments = SERVERS[name]
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(10) as clients:
        env = {"WSQUEUE_DSN": dsn, "SCHEMA": schema, "HOME": str(tmp_path)}
        spawn(code, *arguments.format(listener.fileno()).split(), env=env, pass_fds=[listener.fileno()])
        assert sorted(clients.map(get, range(20))) == [b"granted"] * 12 + [b"refused"] * 8
    assert payloads("all") == list(range(20))
    eventually(lambda: payloads("done") == list(range(1, 20, 2)))
