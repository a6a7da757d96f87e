"""Whole programs on Windows. Only ``make test-windows`` collects this file.

Ctrl-C is SIGINT raised on a second thread, which is how the console delivers it.
"""

import os
import re
import socket
import subprocess
import sys
import textwrap
from datetime import timedelta

import pytest

from tests.support import eventually
from wsqueue import (
    Broker,
    CallQueue,
    Consumer,
    DatabaseError,
    DatabaseUnavailable,
    Limit,
    Message,
    RateLimiter,
    RatePool,
    Schedule,
    Scheduler,
)
from wsqueue.testing import Feed

CTRL_C = """
import signal, sys, threading
threading.Thread(target=lambda: sys.stdin.readline() and signal.raise_signal(signal.SIGINT), daemon=True).start()
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}


@pytest.fixture
def start(dsn, request):
    def start(code, *arguments, **env):
        env = {**os.environ, "WSQUEUE_DSN": dsn, "PYTHONIOENCODING": "utf-8", **env}
        child = subprocess.Popen([sys.executable, "-u", "-c", code, *arguments], env=env, **PIPES)
        request.addfinalizer(child.kill)
        return child

    return start


def test_this_is_windows():
    assert sys.platform == "win32"


def test_the_command_line_stores_a_feed_and_stops_at_ctrl_c(start, broker, schema):
    main = "import wsqueue.cli; wsqueue.cli.main()"
    broker.migrate()
    with Feed([{"seq": 1, "name": "é"}, {"seq": 2}]) as feed:
        child = start(CTRL_C + main, "--schema", schema, "ingest", feed.url, "--name", "f", "--position-field", "seq")
        eventually(lambda: broker.checkpoint("f") == 2 or child.poll() is not None, 60)
        output, _ = child.communicate("\n", 30)
    assert child.returncode == 0, output
    # click would expand this as a shell does.
    output, _ = start(main, "--schema", schema, "publish", "T", '"%PATH%"', "--key", "*").communicate(timeout=60)
    assert [(m.payload, m.key) for m in broker.peek()][2:] == [("%PATH%", "*")], output
    assert "default" in start(main, "--schema", schema, "status").communicate(timeout=60)[0]


def test_ctrl_c_ends_every_kind_of_wait(start):
    code = """
        import os, signal, socket, sys, threading, wsqueue
        from wsqueue.testing import Feed

        def interrupted(name, wait):
            threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
            try:
                wait()
            except KeyboardInterrupt:
                print("ended", name)

        limiter = wsqueue.RateLimiter({"p": wsqueue.RatePool(wsqueue.Limit(1, 3600))}, {"q": wsqueue.CallQueue("p")})
        limiter.run(int, "q")
        interrupted("limiter", lambda: limiter.run(int, "q"))
        with Feed([]) as feed, wsqueue.WebSocketSource(feed.url) as source:
            interrupted("source", lambda: list(source))
            interrupted("service", source.wait)
        silent = socket.create_server(("127.0.0.1", 0))
        broker = wsqueue.Broker(f"host=127.0.0.1 port={silent.getsockname()[1]}")
        interrupted("database", lambda: broker.publish("t", 1))
    """
    output, _ = start(textwrap.dedent(code)).communicate(timeout=60)
    # Under Wine, libpq prints complaints of its own among these lines.
    assert re.findall(r"ended (\w+)", output) == ["limiter", "source", "service", "database"], output


def test_a_schedule_in_a_time_zone_a_transaction_and_a_shared_limit(broker):
    def handle(message):
        message.conn.cursor().execute("SELECT 1")
        seen.append(limiter.run(lambda: message.type, "q"))

    seen = []
    limiter = RateLimiter({"p": RatePool(Limit(9))}, {"q": CallQueue("p")}, broker=broker)
    nightly = Schedule("nightly", "0 2 * * *", Message("Night", 1), tz="Europe/Berlin")
    often = Schedule("often", timedelta(seconds=1), Message("Tick", 1))
    with limiter, Scheduler(broker, nightly, often), Consumer(broker, "default", handle):
        eventually(lambda: "Tick" in seen)


def test_a_name_is_looked_up_and_a_closed_port_is_an_error(server, schema):
    with Broker(server.dsn.replace("127.0.0.1", "localhost"), schema=schema) as broker:
        assert broker.publish("t", 1)
    with socket.socket() as unused, pytest.raises(DatabaseUnavailable, match="cannot connect"):
        unused.bind(("127.0.0.1", 0))
        Broker(server.dsn_at(unused.getsockname()[1])).publish("t", 1)


def test_a_local_server_says_what_to_do_instead(tmp_path):
    with pytest.raises(DatabaseError, match=r"Windows.*Broker\(dsn\)"):
        Broker.local(tmp_path)


def test_the_pytest_plugin(start, dsn, tmp_path):
    (test := tmp_path / "test_it.py").write_text("def test(wsqueue_broker):\n    assert wsqueue_broker.publish('t', 1)")
    arguments = "-p", "wsqueue.testing.fixtures", "-p", "no:hypothesispytest", "-p", "no:cacheprovider", str(test)
    output, _ = start("import pytest; pytest.main()", *arguments, WSQUEUE_TEST_DSN=dsn).communicate(timeout=60)
    assert "1 passed" in output, output
