"""``ingest`` and ``run``, as real processes."""

import json
import signal
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from tests.support import eventually
from tests.support.exchange import Exchange
from tests.support.proxy import Proxy
from wsqueue import Ingest, WebSocketSource
from wsqueue.cli import main
from wsqueue.cli.ingest_name import default_name
from wsqueue.testing import Feed


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def stop(child):
    child.send_signal(signal.SIGTERM)
    return "\n".join(child.finish())


def test_ingest_logs_in_subscribes_and_resumes_after_its_checkpoint(launch, broker, schema, tmp_path):
    (tmp_path / "headers").write_bytes(b"\xef\xbb\xbfAuthorization: Bearer hunter2\r\n\r\n")
    subscriptions = []

    def script(ws):
        subscriptions.append([ws.recv(), ws.recv()])
        after = int(ws.query["after"])
        ws.send("welcome", *({"seq": n, "data": {"symbol": "ACME"}} for n in (after, after + 1, after + 2)))

    with Feed(script) as feed:
        arguments = [
            *("ingest", feed.url + "/?after={checkpoint}&key=hunter2", "--schema", schema, "-q", "trades"),
            *("-H", f"@{tmp_path}/headers", "-H", "X-Desk: 7:30", "-s", "hello", "-s", '{"from": {checkpoint}}'),
            *("--type", "Trade", "--key-field", "data.symbol", "--dedupe-field", "seq"),
            *("--position-field", "seq", "--start", 10),
        ]
        for stored in (4, 7):
            child = launch(*arguments)
            eventually(lambda: broker.stats("trades")["ready"] == stored)  # noqa: B023
            log = stop(child)
            assert "is connected to" in log and "hunter2" not in log
    headers = feed.connections[0].headers
    assert (headers["authorization"], headers["x-desk"]) == ("Bearer hunter2", "7:30")
    assert subscriptions == [["hello", '{"from": 10}'], ["hello", '{"from": 12}']]
    messages = broker.peek("trades")
    assert [m.dedupe_id for m in messages] == [None, "10", "11", "12", None, "13", "14"]
    assert {(m.type, m.key) for m in messages} == {("Trade", None), ("Trade", "ACME")}


def test_ingest_rotates_and_hands_over_to_a_connected_standby(launch, broker, schema):
    def progress():
        enough = broker.stats("default")["ready"] + 200
        eventually(lambda: broker.stats("default")["ready"] > enough)

    with Exchange(symbols=1) as exchange:
        options = ["--schema", schema, "--name", "feed", "-s", '{"subscribe": 0}', "--standby", "connected"]
        options += ["--id-field", "symbol", "--id-field", "id"]
        old = launch("ingest", exchange.url, *options, "--rotate-after", 0.5)
        eventually(lambda: len(exchange.clients) == 2)
        new = launch("ingest", exchange.url + "/new", *options)
        eventually(lambda: [client for client in exchange.clients if client.path == "/new" and client.sent > 400])
        overlapped = exchange.now() + exchange.rate // 2
        eventually(lambda: broker.peek("default", 10**6)[-1].payload["id"] > overlapped)
        stop(old)
        progress()
        assert "gap" not in stop(new)
    messages = broker.peek("default", 10**6)
    assert (
        not exchange.missing(m.payload for m in messages) and messages[0].dedupe_id == f"0:{messages[0].payload['id']}"
    )


def test_a_decimal_cursor_keeps_all_its_digits(launch, broker, schema):
    def script(ws):
        subscriptions.append((ws.query["after"], ws.recv()))
        if ws.number == 1:
            ws.send('{"at": 1700000000.123456789}')
            ws.close()

    subscriptions = []
    with Feed(script) as feed:
        url = feed.url + "/?after={checkpoint}"
        child = launch("ingest", url, "--schema", schema, "-s", "[{checkpoint}]", "--position-field", "at")
        eventually(lambda: len(subscriptions) == 2)
        stop(child)
    assert subscriptions[1] == ("1700000000.123456789", "[1700000000.123456789]")


def test_a_new_token_keeps_the_checkpoint(launch, broker, schema):
    with Feed(lambda ws: ws.send({"seq": int(ws.query["after"]) + 1})) as feed:
        for count, token in enumerate(["old", "new"], 1):
            url = f"{feed.url}/?after={{checkpoint}}&access_token={token}"
            login = json.dumps({"op": "login", "args": {"apiKey": token}})
            child = launch("ingest", url, "--schema", schema, "-s", login, "--position-field", "seq")
            eventually(lambda: len(broker.peek()) == count)  # noqa: B023
            stop(child)
    assert [message.payload["seq"] for message in broker.peek()] == [1, 2]


def test_a_default_name_never_forgets_a_checkpoint_silently_and_tells_feeds_apart(broker):
    def name(url, queue="q", resumes=True):
        return default_name(broker, queue, f"ws://{url}", [], resumes=resumes)

    saved = name("u:old@a.test/x?symbol=A")
    broker.set_checkpoint(saved, 1)
    assert name("u:new@a.test/x?symbol=A&sig=2") == saved
    for url in ("a.test/x?symbol=B", "a.test/x/new-token?symbol=A"):
        with pytest.raises(click.UsageError, match=f"--name {saved}"):
            name(url)
    assert name("b.test/x?symbol=A") != saved

    # Without a cursor, the name is still made as 0.1.0 made all of them.
    earlier = name("a.test/?token=old", "r", resumes=False)
    broker.set_checkpoint(earlier, 1)
    assert name("a.test/?token=old", "r") == earlier
    with pytest.raises(click.UsageError, match=f"--name {earlier}"):
        name("a.test/?token=new", "r")


@pytest.mark.parametrize("has_worked", [False, True])
def test_a_position_field_that_no_frame_has_is_reported(launch, broker, schema, has_worked):
    if has_worked:
        broker.set_checkpoint("feed", 1)
    with Feed([{"seq": n} for n in range(1100)]) as feed:
        child = launch("ingest", feed.url, "--schema", schema, "--name", "feed", "--position-field", "sq")
        while "none of the first 1000 frames has the --position-field 'sq'" not in child.line():
            pass
        if has_worked:
            eventually(lambda: broker.stats("default")["ready"] == 1100)
            stop(child)
        else:
            assert child.wait(20) == 1


def test_the_checkpoint_of_a_running_ingest_is_not_moved(cli, broker):
    with Feed([1]) as feed, Ingest(broker, WebSocketSource(feed.url), "q", name="feed", position=int):
        eventually(lambda: broker.checkpoint("feed") == 1)
        assert "stop it first" in cli("checkpoint", "feed", "--set", 0, "--yes", status=1)
        assert broker.checkpoint("feed") == 1
    cli("checkpoint", "feed", "--set", 0, "--yes")
    assert broker.checkpoint("feed") == 0


def test_ingest_fails_when_its_stop_leaves_items_unstored(spawn, server, schema):
    def script(ws):
        proxy.refuse()
        proxy.cut()
        ws.send(1, 2, 3)

    code = """
        import wsqueue.cli
        wsqueue.core.service.STOP_TIMEOUT, wsqueue.core.service.EXIT_TIMEOUT = 0.3, 0
        wsqueue.cli.main()
    """
    with Proxy(server.port) as proxy, Feed(script) as feed:
        arguments = "ingest", feed.url, "--dsn", server.dsn_at(proxy.port), "--schema", schema
        child = spawn(code, *arguments, stderr=subprocess.STDOUT)
        while "holds its items" not in child.line():
            pass
        child.send_signal(signal.SIGTERM)
        while not (line := child.line()).startswith("Error: "):
            pass
        assert "items are not stored" in line and child.wait(20) == 1


def test_two_feeds_into_one_queue_are_both_stored(launch, broker, schema):
    with Feed(lambda ws: ws.send(ws.path)) as feed:
        children = [launch("ingest", feed.url + path, "--schema", schema) for path in ("/a", "/b")]
        eventually(lambda: sorted(m.payload for m in broker.peek()) == ["/a", "/b"])
        for child in children:
            stop(child)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["http://127.0.0.1:1/?key=hunter2"], "ws://"),
        (["ws://127.0.0.1:1", "-H", "Authorization Bearer hunter2"], "Name: value"),
        (["ws://127.0.0.1:1", "-H", "Authorization Basic u:hunter2"], "Name: value"),
        (["ws://127.0.0.1:1", "--rotate-after", "60"], "--id-field"),
        (["ws://127.0.0.1:1", "--standby", "connected"], "--id-field"),
        (["ws://127.0.0.1:1/{checkpoint}"], "--position-field"),
        (["ws://127.0.0.1:1", "-s", "@/no/such/file"], "No such file"),
    ],
)
def test_a_wrong_feed_is_refused_without_its_secrets(arguments, cause, cli):
    printed = cli("ingest", *arguments, status=None)
    assert cause in printed and "hunter2" not in printed


WORKER = """
import wsqueue
def handle(message):
    if message.payload != "good":
        raise wsqueue.Reject(message.payload)
consumer = wsqueue.Consumer(wsqueue.Broker(schema={schema!r}), "default", handle)
def make():
    return [consumer]
def broken():
    return 1 / 0
"""


@pytest.mark.parametrize("name", ["consumer", "make", "handle"])
def test_run_works_until_sigterm_and_logs_errors_as_text(name, launch, broker, dsn, schema, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER.format(schema=schema))
    for payload in ("good", "\x1b[2J"):
        broker.publish("T", payload)
    more = ["-q", "default", "--schema", schema] if name == "handle" else []
    child = launch("run", f"worker:{name}", "--dsn", dsn, *more, cwd=tmp_path, env={"WSQUEUE_DSN": "not this one"})
    eventually(lambda: broker.stats()["handled"] == broker.stats()["dead"] == 1)
    log = stop(child)
    assert "ERROR wsqueue.messaging" in log and "Reject: \\x1b[2J" in log


FORWARDER = """
import wsqueue
broker = wsqueue.Broker({dsn!r}, schema={schema!r})
def handle(message):
    broker.publish("Forwarded", message.attempt, queue="next")
    assert message.attempt == 2
"""


def test_a_publish_by_the_modules_own_broker_joins_the_handlers_transaction(launch, broker, dsn, schema, tmp_path):
    (tmp_path / "worker.py").write_text(FORWARDER.format(dsn=f"{dsn}?application_name=other", schema=schema))
    broker.publish("T", 1)
    child = launch("run", "worker:handle", "--dsn", dsn, "-q", "default", "--schema", schema, cwd=tmp_path)
    eventually(lambda: broker.stats()["handled"])
    stop(child)
    assert [message.payload for message in broker.peek("next")] == [2]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("worker", "MODULE:OBJECT"),
        ("nowhere:x", "No module named 'nowhere'."),
        ("worker:nothing", "no attribute 'nothing'"),
        ("worker:wsqueue", "must be a service"),
        ("worker:handle", "needs --queue"),
        ("worker:broken", "worker.py, line 10)"),
    ],
)
def test_what_cannot_be_run_is_explained_in_one_line(name, cause, schema, tmp_path, monkeypatch):
    (tmp_path / "worker.py").write_text(WORKER.format(schema=schema))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    result = CliRunner().invoke(main, ["run", name], catch_exceptions=False)
    sys.modules.pop("worker", None)
    [line] = result.output.splitlines()
    assert result.exit_code and cause in line
