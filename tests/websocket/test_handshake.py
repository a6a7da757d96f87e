"""What the opening of a connection says, trusts and keeps secret."""

import base64
import hashlib
import logging
import socket
import ssl
import threading
import time
import traceback
from contextlib import suppress
from email.utils import formatdate

import pytest
import websocket

from tests.support.feeds import PATIENCE, Scripted, authority, client_context, feed, frame, sending, server_context
from tests.websocket.watching import Watched
from wsqueue import ConnectError, HandshakeError, WebSocketSource, WSQueueError
from wsqueue.version import VERSION
from wsqueue.websocket.address import environment_proxy, parse_url
from wsqueue.websocket.handshake import retry_after


def greet(peer, *lines):
    peer.upgrade(*lines, then=frame("hello"))
    peer.stay()


def first(url, **options):
    with Watched(url, **options) as source:
        return source.get(PATIENCE)


def basic(credentials):
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


@pytest.fixture
def environment(monkeypatch):
    for name in ("http", "https", "ws", "wss", "all", "no"):
        monkeypatch.delenv(f"{name}_proxy", raising=False)
        monkeypatch.delenv(f"{name.upper()}_PROXY", raising=False)
    return monkeypatch.setenv


def test_the_request_has_the_whole_path_our_headers_and_no_origin():
    with Scripted(greet) as server:
        first(f" {server.url}/a b/é;v=1?q=%2F&r=a/b\r\n", headers=[("X-Key", "k"), ("Cookie", "a=1")])
    (peer,) = server.peers
    assert peer.request_line == "GET /a%20b/%C3%A9;v=1?q=%2F&r=a/b HTTP/1.1"
    assert peer.headers.items() >= {"x-key": "k", "cookie": "a=1", "host": f"127.0.0.1:{server.port}"}.items()
    assert "origin" not in peer.headers


def test_credentials_in_the_url_are_basic_auth_unless_a_header_is_given():
    with Scripted(greet) as server:
        first(url := server.url.replace("//", "//ann:p%40ss@"))
        first(url, headers={"authorization": "Bearer t", "Host": "feed.test"})
    assert [peer.headers["authorization"] for peer in server.peers] == [basic("ann:p@ss"), "Bearer t"]
    assert server.peers[1].headers["host"] == "feed.test"


def test_url_and_headers_are_asked_anew_for_every_attempt():
    numbers = iter(range(100))
    with Scripted(lambda peer: greet(peer) if peer.number == 2 else peer.refuse(503)) as server:
        first(lambda: f"{server.url}/{next(numbers)}", headers=lambda: {"X-N": str(next(numbers))})
    assert [(p.request_line.split()[1], p.headers["x-n"]) for p in server.peers] == [("/0", "1"), ("/2", "3")]


def test_a_redirect_is_not_followed():
    with Scripted(greet) as elsewhere, Scripted(lambda peer: peer.refuse(302, f"Location: {elsewhere.url}")) as server:
        with pytest.raises(HandshakeError, match="redirects are not followed") as caught:
            first(server.url, headers={"Authorization": "Bearer secret"})
        assert caught.value.headers["location"] == elsewhere.url
    assert elsewhere.peers == []


def test_no_cookie_passes_between_sources_or_through_websocket_client(monkeypatch):
    jar = websocket._cookiejar.SimpleCookieJar()
    jar.add("theirs=1; Domain=127.0.0.1")
    monkeypatch.setattr(websocket._handshake, "CookieJar", jar)
    with Scripted(lambda peer: greet(peer, "Set-Cookie: ours=1; Domain=127.0.0.1")) as server:
        first(server.url)
        first(server.url)
    assert [peer.headers.get("cookie") for peer in server.peers] == [None, None]
    assert jar.get("127.0.0.1") == "theirs=1"


@pytest.mark.parametrize("headers", [{"X": "a\r\nY: b"}, {"X": "a\n"}, {"X": "\ra"}, {"X\r\nY": "b"}, {"X": "\0"}])
def test_cr_or_lf_in_a_header_is_refused(headers):
    with Scripted(greet) as server:
        with pytest.raises(ValueError, match="CR"):
            WebSocketSource(server.url, headers=headers)
        with pytest.raises(ConnectError, match="CR"):
            first(server.url, headers=lambda: headers)
    assert server.peers == []


def test_no_secret_is_in_logs_events_errors_or_reprs(caplog):
    caplog.set_level(logging.DEBUG)
    secret = "hunter2"

    def script(peer):
        if peer.number == 1:
            return peer.upgrade(then=frame(secret.encode() + b"\xff", 1))
        return peer.refuse(101 if peer.number == 2 else 401, f"X-Echo: {secret}")

    with Scripted(script) as server:
        url = server.url.replace("//", f"//me:{secret}@") + f"/{secret}?token={secret}"
        source = Watched(url, headers={"X-Key": secret}, max_retries=2).start()
        with pytest.raises(Exception, match="401") as caught:
            source.wait(PATIENCE)
    said = [caplog.text, source.seen, source, source.stats(), traceback.format_exception(caught.value)]
    assert secret not in repr(said)
    assert source.event("success") == {"url": server.url}


def test_a_subprotocol_is_agreed():
    with feed(sending("hi"), subprotocols=["v2.JSON"]) as url:
        assert first(url, subprotocols=["v1", "v2.JSON"], on_frame=lambda _, ws: [ws.subprotocol]) == "v2.JSON"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("Sec-WebSocket-Protocol: other", "subprotocol"),
        ("Sec-WebSocket-Extensions: x-webkit-deflate-frame", "extension"),
        ("Sec-WebSocket-Extensions: permessage-deflate; server_max_window_bits=16", "extension"),
        ("Sec-WebSocket-Accept: another", "Sec-WebSocket-Accept"),
    ],
)
def test_a_wrong_answer_is_refused(line, complaint):
    with Scripted(lambda peer: greet(peer, line)) as server, pytest.raises(HandshakeError, match=complaint):
        first(server.url)


def test_retry_after_is_seconds_or_a_date_and_nonsense_is_ignored():
    assert 50 < retry_after({"retry-after": formatdate(time.time() + 100, usegmt=True)}) <= 100
    values = ["7", "-1", "nan", "soon", "", formatdate(0), "1 Jan 99999999999 0:0:0 GMT", "9" * 400]
    assert [retry_after({"retry-after": value}) for value in values] == [7, 0, 0, 0, 0, 0, 0, 86_400]


def test_certificates_are_verified_by_default():
    with feed(sending("hi"), ssl=server_context()) as url, pytest.raises(ConnectError, match="certificate verify"):
        first(url)


def test_a_certificate_for_another_host_is_refused():
    with feed(sending("hi"), ssl=server_context("other.test")) as url, pytest.raises(ConnectError, match="mismatch"):
        first(url, ssl_context=client_context())


def test_a_client_certificate_is_presented_and_its_absence_is_fatal():
    demanding, ours = server_context(), client_context()
    demanding.verify_mode = ssl.CERT_REQUIRED
    authority().configure_trust(demanding)
    authority().issue_cert("client.test").configure_cert(ours)
    with Scripted(greet, demanding) as server:
        assert first(server.url, ssl_context=ours) == "hello"
        with pytest.raises(ConnectError, match="certificate required"):
            first(server.url, ssl_context=client_context())


def test_tls_to_a_plain_port_is_fatal():
    def script(peer):
        peer.respond(400)
        peer.hang()

    with Scripted(script) as server, pytest.raises(ConnectError, match="SSL"):
        first(server.url.replace("ws", "wss"), ssl_context=client_context())


def test_a_host_whose_first_address_is_dead_is_reached_on_the_next(monkeypatch):
    real = socket.getaddrinfo
    with Scripted(greet) as server, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))

        def resolve(host, port, flags=0, **options):
            if flags:
                return real(host, port, flags=flags, **options)
            return real(*dead.getsockname(), **options) + real("127.0.0.1", port, **options)

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        assert first(f"ws://feed.test:{server.port}", max_retries=0) == "hello"


def tunnel_to(port):
    """A proxy's script. Whatever host it is asked for, it connects to this port on loopback."""

    def relay(source, sink):
        with suppress(OSError):
            while block := source.recv(65536):
                sink.sendall(block)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def script(peer):
        peer.read_request()
        if peer.headers.get("proxy-authorization") != basic("me:pw"):
            return peer.respond(407)
        with socket.create_connection(("127.0.0.1", port)) as onward:
            peer.respond(200)
            back = threading.Thread(target=relay, args=(onward, peer.sock))
            back.start()
            relay(peer.sock, onward)
            return back.join()

    return script


def test_a_proxy_tunnels_and_its_password_goes_no_further(net):
    with net.scripted(greet) as server, Scripted(tunnel_to(server.port)) as proxy:
        with net.source(server.url, proxy=f"http://me:pw@127.0.0.1:{proxy.port}") as source:
            assert source.get(PATIENCE) == "hello"
        with pytest.raises(HandshakeError, match=r"proxy.*407"):
            first(server.url, proxy=f"127.0.0.1:{proxy.port}")
    assert proxy.peers[0].request_line == f"CONNECT 127.0.0.1:{server.port} HTTP/1.1"
    assert "proxy-authorization" not in server.peers[0].headers


def test_the_environments_proxy_is_used_but_not_for_loopback(environment):
    with Scripted(greet, server_context("feed.test")) as far, Scripted(tunnel_to(far.port)) as proxy:
        for name in ("https_proxy", "http_proxy"):
            environment(name, f"http://me:pw@127.0.0.1:{proxy.port}")
        assert first("wss://feed.test", ssl_context=client_context()) == "hello"
        with Scripted(greet) as near:
            assert first(near.url) == "hello"
    assert [peer.request_line for peer in proxy.peers] == ["CONNECT feed.test:443 HTTP/1.1"]
    assert far.peers[0].headers["host"] == "feed.test"


def test_no_proxy_matches_whole_labels_and_an_unusable_proxy_is_not_bypassed(environment):
    environment("https_proxy", "proxy.test:3128")
    environment("no_proxy", ".example.test")
    environment("all_proxy", "socks5://proxy.test")
    assert environment_proxy(parse_url("wss://a.example.test")) is None
    assert str(environment_proxy(parse_url("wss://badexample.test"))) == "http://proxy.test:3128"
    with pytest.raises(ValueError, match="all_proxy must start with http://"):
        environment_proxy(parse_url("ws://other.test"))


def test_the_request_names_its_agent_and_offers_deflate_without_parameters():
    with Scripted(greet) as server:
        first(server.url)
        first(server.url, headers={"user-agent": "mine"})
    assert [peer.headers["user-agent"] for peer in server.peers] == [f"wsqueue/{VERSION}", "mine"]
    assert server.peers[0].headers["sec-websocket-extensions"] == "permessage-deflate"


TOP = "HTTP/1.1 101 Switching Protocols\r\n"
REST = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: PROOF\r\n\r\n"


def answering(head):
    def script(peer):
        peer.read_request()
        key = peer.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        proof = base64.b64encode(hashlib.sha1(key.encode()).digest())
        peer.sock.sendall(head.encode("latin-1").replace(b"PROOF", proof) + frame("hello"))
        peer.stay()

    return Scripted(script)


ODD_ANSWERS = {
    "space before a colon": TOP + "Access-Control-Allow-Origin : *\r\n" + REST,
    "space in a name": TOP + "Served By: \xe9\r\n" + REST,
    "no colon": TOP + "nonsense\r\n: more\r\n" + REST,
    "folded": TOP + REST.replace("Connection: ", "Connection: keep-alive,\r\n\t"),
    "many headers": TOP + "X: y\r\n" * 200 + REST,
    "interim": "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nUpgrade: no\r\n\r\n" + TOP + REST,
    "blank line before": "\r\n" + TOP + REST,
    "blank line after": TOP + REST + "\r\n",
    "bare line feeds": (TOP + REST + "\r\n").replace("\r", ""),
}


@pytest.mark.parametrize("oddity", ODD_ANSWERS)
def test_an_odd_answer_opens_the_connection(oddity):
    with answering(ODD_ANSWERS[oddity]) as server:
        assert first(server.url, max_retries=0) == "hello"


def test_a_blank_line_that_comes_later_is_skipped_and_one_in_a_frame_is_not():
    def script(peer):
        peer.upgrade()
        peer.read_frame()
        peer.sock.sendall(b"\r\n" + frame("\r\n"))
        peer.stay()

    with Scripted(script) as server:
        assert first(server.url, on_connect=lambda ws: ws.send("go"), max_retries=0) == "\r\n"


@pytest.mark.parametrize(
    ("head", "complaint"),
    [
        (TOP + REST.replace("websocket", "h2c"), "with a wrong Upgrade header$"),
        (TOP + REST.replace("Connection: Upgrade\r\n", ""), "with no Connection header$"),
        (TOP + REST.replace("PROOF", "\xe9"), "with a wrong Sec-WebSocket-Accept header$"),
        (TOP + "Sec-WebSocket-Extensions: permessage-deflate; x\r\n" + REST, "an invalid parameter$"),
        ("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 403 No\r\n\r\n", "HTTP 403"),
        ("HTTP/1.1 100 Continue\r\n\r\n" * 3000, "bytes of headers"),
        ("SSH-2.0-x\r\n", "not HTTP"),
    ],
    ids=range(7),
)
def test_an_error_blames_only_what_is_wrong(head, complaint):
    with answering(head) as server, pytest.raises(WSQueueError, match=complaint):
        first(server.url, max_retries=0)


@pytest.mark.parametrize(
    ("written", "host"),
    [
        ("Faß.test", "xn--fa-hia.test"),
        ("fa%C3%9F.test", "xn--fa-hia.test"),
        ("ΟΔΟΣ", "xn--pxavbq"),
        ("\uff26eed\u3002test", "feed.test"),
        ("my_feed.☃.test.", "my_feed.xn--n3h.test."),
        ("0x7f.1", "127.0.0.1"),
        ("[0:0::1]", "::1"),
    ],
)
def test_a_host_is_read_as_a_browser_reads_it(written, host):
    assert parse_url(f"ws://{written}:81/").host == host


@pytest.mark.parametrize(
    ("authority", "wrong", "right"),
    [
        *((host, "host", "port") for host in ("a..test", "a b.test", "a%2Fb.test", "1.2.3.999", "[::g]", "")),
        *((f"a.test:{port}", "port", "host") for port in (0, 65536, "x")),
    ],
)
def test_a_wrong_host_and_a_wrong_port_are_told_apart(authority, wrong, right):
    with pytest.raises(ValueError, match=wrong) as caught:
        parse_url(f"ws://{authority}/")
    assert right not in str(caught.value)


def test_a_final_dot_stays_out_of_tls_and_a_name_under_localhost_is_this_machine():
    with Scripted(greet, server_context("feed.localhost")) as server:
        assert first(f"wss://feed.localhost.:{server.port}", ssl_context=client_context()) == "hello"
    assert server.peers[0].headers["host"] == f"feed.localhost.:{server.port}"
