"""The manual's app under gunicorn, the reloader and the ``flask`` command."""

import http.client
import json
import os
import shutil
import signal
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from flask import Flask

from tests.support import eventually, free_port
from tests.support.docs import EXAMPLES
from wsqueue import Broker
from wsqueue.cli.flask import command
from wsqueue.integrations.flask import WSQueue


@pytest.fixture
def shop(server, schema):
    """A broker on an empty database for the app."""
    server.sql(f"CREATE DATABASE {schema}")
    with closing(Broker(f"{server.dsn.rpartition('/')[0]}/{schema}")) as broker:
        yield broker
    server.sql(f"DROP DATABASE {schema} WITH (FORCE)")


@pytest.fixture
def launch(shop, spawn, tmp_path):
    shutil.copy(EXAMPLES / "flask_shop.py", tmp_path)
    uri = shop.dsn.replace("postgresql:", "postgresql+psycopg2:")

    def launch(module, *arguments, **env):
        return spawn(
            f"import os, sys; os.execv(sys.executable, [sys.executable, '-m', {module!r}, *sys.argv[1:]])",
            *arguments,
            env={"FLASK_APP": "flask_shop", "FLASK_SQLALCHEMY_DATABASE_URI": uri, **env},
            cwd=tmp_path,
            stderr=subprocess.STDOUT,
        )

    return launch


def order(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/orders", b"item=tea", timeout=30) as response:
        return json.load(response)["id"]


def first_order(port):
    def attempt():
        with suppress(OSError, http.client.HTTPException):
            return order(port)

    return eventually(attempt, 60)


def column(shop, sql):
    return [value for (value,) in shop.database.query(sql)]


def invoiced(shop):
    return column(shop, "SELECT order_id FROM invoice ORDER BY 1")


def consuming(shop):
    """The process of each consumer."""
    return [int(name.rpartition(":")[2]) for name in column(shop, "SELECT name FROM wsqueue.consumer")]


@pytest.mark.parametrize("start", ["from hooks", "on request"])
def test_preloaded_workers_that_are_recycled_invoice_every_order_once(launch, shop, start):
    port = free_port()
    options = ["--bind", f"127.0.0.1:{port}", "--max-requests", 6, "--no-control-socket"]
    if start == "from hooks":
        master = launch("gunicorn", "--config", EXAMPLES / "flask_gunicorn.conf.py", *options)
        eventually(lambda: len(set(consuming(shop))) == 4, 60)
    else:
        options += ["--preload", "--workers", 4, "flask_shop:create_app()"]
        master = launch("gunicorn", *options, FLASK_WSQUEUE_START_ON_REQUEST="true")
    ids = [first_order(port)]
    with ThreadPoolExecutor(4) as clients:
        ids += clients.map(order, [port] * 43)
    assert master.pid not in consuming(shop)

    def all_done():
        if not consuming(shop):  # every worker that has served may just have been recycled
            ids.append(order(port))
        return not shop.peek("orders")

    eventually(all_done)
    # Again and again, because a worker that has only just been forked misses the signal.
    eventually(lambda: master.poll() is not None or os.killpg(master.pid, signal.SIGTERM), 60)
    log = "\n".join(master.finish(status=master.returncode))  # the last signal may have met it on its way out
    assert invoiced(shop) == sorted(ids) == list(range(1, len(ids) + 1))
    assert log.count("Autorestarting worker") >= 4
    assert "Traceback" not in log
    assert consuming(shop) == []  # each signed off, and none was left to lapse


def test_a_worker_that_boots_without_the_database_consumes_once_it_is_back(launch, shop, server, schema):
    port = free_port()
    options = ["--bind", f"127.0.0.1:{port}", "--workers", 1, "--no-control-socket"]
    master = launch("gunicorn", "--config", EXAMPLES / "flask_gunicorn.conf.py", *options)
    [first] = eventually(lambda: consuming(shop), 60)
    server.sql(f"ALTER DATABASE {schema} ALLOW_CONNECTIONS false")
    os.kill(first, signal.SIGTERM)
    while f"Worker exiting (pid: {first})" not in master.line():
        pass
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as client:
        client.request("GET", "/")
        assert client.getresponse().status == 404
    assert consuming(shop) == []
    server.sql(f"ALTER DATABASE {schema} ALLOW_CONNECTIONS true")
    eventually(lambda: order(port) and consuming(shop))


def test_under_the_reloader_one_process_consumes_also_after_a_reload(launch, shop, tmp_path):
    port = free_port()
    watcher = launch("flask", "run", "--debug", "--port", port, FLASK_WSQUEUE_START_ON_REQUEST="true")
    first_order(port)
    [first] = consuming(shop)

    def reloaded():
        os.utime(tmp_path / "flask_shop.py", (time.time(), time.time()))
        return first not in consuming(shop)

    eventually(reloaded)
    first_order(port)
    [second] = consuming(shop)
    assert len({watcher.pid, first, second}) == 3
    eventually(lambda: invoiced(shop) == [1, 2])


def test_flask_wsqueue_publishes_runs_and_reports(launch, shop):
    published = launch("flask", "wsqueue", "publish", "-q", "orders", "Orders.Placed", '{"id": 1}')
    published.finish()
    assert [message.payload for message in shop.peek("orders")] == [{"id": 1}]
    shop.database.query("""INSERT INTO "order" VALUES (1, 'tea')""")

    worker = launch("flask", "wsqueue", "run")
    eventually(lambda: invoiced(shop) == [1], 60)
    assert "orders" in "".join(launch("flask", "wsqueue", "status", "--json").finish())
    worker.send_signal(signal.SIGTERM)
    worker.finish()
    assert consuming(shop) == []


@pytest.mark.parametrize(
    ("extended", "arguments", "text"),
    [
        (False, ["status"], "does not use wsqueue"),
        (True, ["run"], "declares nothing to run"),
        (True, ["run", "--queue", "q"], "need MODULE:OBJECT"),
        (True, ["run", "os:sep"], "os:sep must be a service"),
    ],
)
def test_a_command_that_cannot_work_says_why_in_one_line(extended, arguments, text, monkeypatch):
    monkeypatch.syspath_prepend(".")  # so that the path is restored after `run` has added to it
    app = Flask("shop")
    if extended:
        WSQueue(app)
    result = app.test_cli_runner().invoke(command, arguments)
    assert result.exit_code
    [line] = result.output.splitlines()
    assert text in line
