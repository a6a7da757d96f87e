"""The manual's programs, run against imitations of the feeds they are for."""

import itertools
import json
import signal
import ssl
from http import HTTPStatus

from tests.support import eventually
from tests.support.docs import EXAMPLES, blocks
from tests.support.feeds import PATIENCE, authority, feed, sending, server_context, stay
from wsqueue import Broker, WebSocketSource


def snippet(number, url, page="websocket.rst"):
    return blocks(page)[number].replace("wss://example.com/feed", url)


def test_the_first_loop(spawn):
    def greet(connection):
        sending(f"hello {json.loads(connection.recv())['subscribe']}")(connection)

    with feed(greet) as url:
        assert spawn(snippet(0, url)).line() == "hello BTC"


def test_a_request(capsys):
    def answer(connection):
        connection.send("hello")
        sending('{"id": 2}', connection.recv())(connection)

    with feed(answer) as url:
        exec(snippet(1, url), {"WebSocketSource": WebSocketSource})
    greeting, reply = capsys.readouterr().out.splitlines()
    assert (greeting, json.loads(reply)) == ("hello", {"id": 1})


def test_a_private_ca_and_a_client_certificate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority().cert_pem.write_to_path("ca.pem")
    authority().issue_cert("client.test").private_key_and_cert_chain_pem.write_to_path("client.pem")
    demanding = server_context()
    demanding.verify_mode = ssl.CERT_REQUIRED
    authority().configure_trust(demanding)
    with feed(sending("hello"), ssl=demanding) as url:
        exec(snippet(0, url, "reconnecting.rst"), names := {})
        with names["source"] as source:
            assert source.get(PATIENCE) == "hello"


def test_the_processor(spawn):
    with feed(sending('{"symbol": "A"}')) as url:
        program = spawn(snippet(2, url))
        assert program.line() == "{'symbol': 'A'}"
        program.send_signal(signal.SIGTERM)
        assert program.finish() == []


def test_the_exchange_with_a_gap_that_is_repaired(spawn, cluster):
    def trades(*ids):
        return ", ".join(f'{{"symbol": "BTC-USD", "id": {n}, "price": 0.10, "time": 1767225600000}}' for n in ids)

    def rest(connection, request):
        return connection.respond(HTTPStatus.OK, f"[{trades(1, 2, 3, 4, 5)}]") if "since=" in request.path else None

    def exchange(connection):
        assert json.loads(connection.recv())["op"] == "login"
        connection.send("pong"), connection.send('{"event": "login", "ok": true}')
        assert [json.loads(connection.recv())["symbol"] for _ in range(2)] == ["BTC-USD", "ETH-USD"]
        connection.send(f'{{"trades": [{trades(*(ids := next(connections)))}]}}')
        if 5 in ids:
            stay(connection)

    connections = iter([(1, 2), (5,)])
    with feed(exchange, process_request=rest) as url, Broker(cluster.dsn) as broker:
        env = {"WSQUEUE_DSN": cluster.dsn, "no_proxy": "*"}
        spawn(EXAMPLES / "websocket_exchange.py", url, f"http{url[2:]}/trades", env=env)
        eventually(lambda: broker.stats("repairs")["handled"], timeout=60)
        stored = [(message.payload["id"], message.payload["price"]) for message in broker.peek("trades")]
    assert stored == [(n, "0.10") for n in (1, 2, 5, 3, 4)]


def test_a_token_that_expires(spawn):
    tokens, valid = itertools.count(1), set()

    def guard(connection, request):
        if request.path == "/token":
            valid.add(f"Bearer {(token := next(tokens))}")
            return connection.respond(HTTPStatus.OK, json.dumps({"token": token}))
        return None if request.headers["Authorization"] in valid else connection.respond(HTTPStatus.UNAUTHORIZED, "")

    def notify(connection):
        valid.remove(used := connection.request.headers["Authorization"])
        sending(json.dumps({"type": "notice", "text": used}), '{"type": "token_expiring"}')(connection)

    with feed(notify, process_request=guard) as url:
        program = spawn(EXAMPLES / "websocket_token.py", url, f"http{url[2:]}/token", env={"no_proxy": "*"})
        assert [program.line() for _ in range(2)] == ["Bearer 1", "Bearer 2"]


def test_a_gap_forces_a_resync(spawn):
    connections = iter(
        [
            [("snapshot", 1, {"a": 1}), ("change", 2, {"b": 2}), ("change", 4, {"x": 0}), ("change", 3, {"y": 0})],
            [("snapshot", 9, {"c": 3})],
        ]
    )

    def exchange(connection):
        for kind, seq, levels in next(connections):
            connection.send(json.dumps({"type": kind, "seq": seq, "levels": levels}))
        stay(connection)

    with feed(exchange) as url:
        program = spawn(EXAMPLES / "websocket_resync.py", url)
        assert [program.line() for _ in range(3)] == ["{'a': 1}", "{'a': 1, 'b': 2}", "{'c': 3}"]
