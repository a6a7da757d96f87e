"""The options of ``ingest`` for feeds with demands of their own."""

import inspect
import json
import signal
import ssl

import pytest

from tests.support import eventually
from tests.support.feeds import BINARY, Scripted, authority, server_context
from wsqueue import WebSocketSource
from wsqueue.cli import files, ingest
from wsqueue.testing import Feed


def stop(child):
    child.send_signal(signal.SIGTERM)
    return "\n".join(child.finish())


def test_a_feed_with_a_private_ca_a_client_certificate_a_subprotocol_and_binary_frames(
    launch, broker, schema, tmp_path
):
    def script(peer):
        peer.upgrade("Sec-WebSocket-Protocol: v2")
        heard.extend([peer.read_frame(), peer.read_frame()])
        peer.send("hello")
        peer.stay()

    heard, demanding = [], server_context()
    demanding.verify_mode = ssl.CERT_REQUIRED
    authority().configure_trust(demanding)
    authority().cert_pem.write_to_path(tmp_path / "ca")
    client = authority().issue_cert("client.test")
    client.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    client.private_key_pem.write_to_path(tmp_path / "key")
    (tmp_path / "frame").write_bytes(b"\xff\x00\n")
    with Scripted(script, demanding) as server:
        (tmp_path / "url").write_text(server.url + "/secret\n")
        options = "--ca-file ca --cert cert --cert-key key --subprotocol v2 --no-compression --binary -s @frame -s é"
        child = launch("ingest", "@url", "--schema", schema, *options.split(), cwd=tmp_path)
        eventually(broker.peek)
        stop(child)
    assert heard == [(BINARY, b"\xff\x00\n"), (BINARY, "é".encode())]
    assert "/secret " in server.peers[0].request_line and "sec-websocket-extensions" not in server.peers[0].headers


def test_every_setting_of_the_source_has_an_option_unless_no_feed_can_require_it(cli, monkeypatch):
    def record(url, **options):
        given.update(options)
        return WebSocketSource(url, **options)

    given = {}
    monkeypatch.setattr(ingest, "WebSocketSource", record)
    monkeypatch.setattr("wsqueue.cli.services.serve", lambda *_, **__: None)
    expected = {"ping_interval": None, "ping_timeout": 3, "connect_timeout": 4, "backoff": 5, "max_retries": 6}
    expected |= {"send_interval": 7, "overlap": 8, "max_message_size": 9, "proxy": "127.0.0.1:1"}
    cli("ingest", "ws://127.0.0.1:1", *(f"--{name.replace('_', '-')}={v or 0}" for name, v in expected.items()))
    assert given.items() >= expected.items()
    ours = {"url", "name", "on_frame", "buffer_size", "buffer_bytes", "overflow"}
    assert inspect.signature(WebSocketSource).parameters.keys() - given.keys() == ours
    cli("ingest", "ws://127.0.0.1:1", "--no-proxy")
    assert given["proxy"] is False


def test_fields_work_on_json_in_binary_frames(launch, broker, schema):
    frames = [json.dumps({"seq": n, "symbol": "A"}).encode() for n in (1, 1, 2)]
    with Feed([b"\xff", *frames]) as feed:
        fields = "--key-field", "symbol", "--dedupe-field", "seq", "--position-field", "seq"
        child = launch("ingest", feed.url, "--schema", schema, "--name", "f", *fields)
        eventually(lambda: broker.checkpoint("f") == 2)
        assert "-field" not in stop(child)
    assert [(m.payload, m.key) for m in broker.peek()] == [(b"\xff", None), (frames[0], "A"), (frames[2], "A")]


@pytest.mark.parametrize(("option", "count"), [("key", 3), ("key", 1100), ("id", 3), ("position", 3)])
def test_a_field_that_never_matches_is_reported_once(launch, broker, schema, option, count):
    with Feed([{"seq": n} for n in range(count)]) as feed:
        child = launch("ingest", feed.url, "--schema", schema, f"--{option}-field", "symbl", "--dedupe-field", "seq")
        eventually(lambda: broker.stats()["ready"] == count)
        log = stop(child)
    assert f"none of the first {min(count, 1000)} frames has the --{option}-field " in log
    assert log.count("-field") == 1


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"\xef\xbb\xbf a\r\nb\x1e\r\n", " a\r\nb\x1e"),
        (b"CONNECT\n\n\n", "CONNECT\n\n"),
        (b"a\rb ", "a\rb "),
        ("é\r\n".encode("utf-16"), "é"),
    ],
)
def test_a_file_gives_exactly_its_text(tmp_path, content, text):
    (tmp_path / "f").write_bytes(content)
    assert files.text(f"@{tmp_path}/f") == text


@pytest.mark.parametrize(
    ("option", "content", "cause"),
    [
        ("-s@", b"hunter2\xff", "is not UTF-8"),
        ("--heartbeat=@", b"hunter2\xff", "is not UTF-8"),
        ("-H@", b"A: b\n\nBearer hunter2\n", "line 3: Write each header"),
        ("-H@", b"A: hunter2\x00\n", "line 1: the header A"),
        ("--proxy=@", b"socks5://u:hunter2@127.0.0.1", "http://"),
        ("--ca-file=", b"hunter2", "no certificate"),
        ("--cert=", b"hunter2", "no certificate"),
    ],
)
def test_an_error_in_a_file_names_it_and_does_not_quote_it(cli, tmp_path, option, content, cause):
    (path := tmp_path / "f").write_bytes(content)
    printed = cli("ingest", "ws://127.0.0.1:1", f"{option}{path}", status=None)
    assert str(path) in printed and cause in printed and "hunter2" not in printed
