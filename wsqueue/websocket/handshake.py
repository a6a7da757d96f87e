"""Opening a connection: TCP, a proxy's tunnel, TLS and the upgrade, all within one deadline."""

from __future__ import annotations

import http.client
import io
import re
import ssl
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

import websocket

from wsqueue.core.deadline import Deadline
from wsqueue.errors import ConnectError, HandshakeError
from wsqueue.version import VERSION
from wsqueue.websocket.address import TOKEN, Address
from wsqueue.websocket.settings import SourceSettings
from wsqueue.websocket.transport import Transport

MAX_HEAD = 64 * 1024
MAX_RETRY_AFTER = 86_400.0

_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})\b")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_FOLD = re.compile(r"\r?\n[ \t]+")
_USER_AGENT = f"User-Agent: wsqueue/{VERSION}"
_DEFLATE_OFFER = "permessage-deflate"  # without client_max_window_bits, since nothing that we send is compressed
_DEFLATE_ANSWER = re.compile(
    r"permessage-deflate"
    r'(\s*;\s*(server|client)_(no_context_takeover|max_window_bits\s*=\s*"?([89]|1[0-5])"?)){0,4}',
    re.IGNORECASE,
)
# How OpenSSL names a certificate that either side refused, and a port that does not speak our TLS.
_TLS_SETTING = re.compile("CERTIFICATE|UNKNOWN_CA|WRONG_VERSION_NUMBER|PROTOCOL_VERSION|UNSUPPORTED_PROTOCOL")


class HandshakeResult(NamedTuple):
    subprotocol: str | None
    deflate: bool
    rest: bytes  # the first frames, which came with the response


class ResponseHeaders(dict[str, str]):
    """A response's headers. Any spelling of a name finds its value."""

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(name.lower())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).lower())

    def get(self, name: str, default: str | None = None) -> str | None:  # type: ignore[override]
        return super().get(name.lower(), default)


class _HttpResponse(NamedTuple):
    status: int
    headers: ResponseHeaders
    rest: bytes


def open_connection(
    transport: Transport,
    target: Address,
    headers: list[tuple[str, str]],
    proxy: Address | None,
    settings: SourceSettings,
) -> HandshakeResult:
    """Connect and upgrade. A failure is a ConnectError, caused by the OSError if there was one."""
    deadline = Deadline(settings.connect_timeout)
    try:
        transport.connect((proxy or target).host_to_look_up, (proxy or target).port, deadline)
        if proxy is not None:
            _tunnel(transport, target, proxy, deadline)
        if target.scheme == "wss":
            transport.start_tls(settings.tls(), target.host.removesuffix("."), deadline)
        return _upgrade(_HandshakeSocket(transport, target, deadline), target, headers, settings)
    except OSError as error:
        late = isinstance(error, TimeoutError)
        why = f"no answer within connect_timeout ({settings.connect_timeout:g} s)" if late else error
        through = f" through the proxy {proxy}" if proxy else ""
        raise ConnectError(f"cannot connect to {target}{through}: {why}") from error


def is_configuration_error(error: BaseException) -> bool:
    """Whether trying again is unlikely to help, if the source has never got through."""
    if isinstance(error, HandshakeError):
        return error.status is not None and error.status < 500 and error.status not in (408, 425, 429)
    cause = error.__cause__
    if isinstance(cause, ssl.SSLError):
        return bool(_TLS_SETTING.search(getattr(cause, "reason", None) or ""))
    return isinstance(error, ConnectError) and isinstance(cause, (TypeError, ValueError))


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a response asks us to stay away, or 0."""
    value = headers.get("retry-after", "").strip()
    try:
        date = parsedate_tz(value)
        seconds = mktime_tz(date) - time.time() if date else float(value)
    except (ValueError, OverflowError):
        return 0
    return min(seconds, MAX_RETRY_AFTER) if seconds > 0 else 0


def _tunnel(transport: Transport, target: Address, proxy: Address, deadline: Deadline) -> None:
    lines = [f"CONNECT {target.authority} HTTP/1.1", f"Host: {target.authority}", _USER_AGENT]
    if proxy.authorization:
        lines.append(f"Proxy-Authorization: {proxy.authorization}")
    status, headers, _ = _http_request(transport, "\r\n".join([*lines, "", ""]).encode(), deadline)
    if not 200 <= status < 300:
        raise HandshakeError(f"the proxy {proxy} refused a tunnel to {target}: {_describe(status)}", status, headers)


def _upgrade(
    exchange: _HandshakeSocket, target: Address, headers: list[tuple[str, str]], settings: SourceSettings
) -> HandshakeResult:
    given = {name.lower(): value for name, value in headers}
    lines = [f"{name}: {value}" for name, value in headers if name.lower() != "host"]
    if "user-agent" not in given:
        lines.append(_USER_AGENT)
    if target.authorization and "authorization" not in given:
        lines.append(f"Authorization: {target.authorization}")
    if settings.subprotocols:
        lines.append(f"Sec-WebSocket-Protocol: {', '.join(settings.subprotocols)}")
    if settings.compression:
        lines.append(f"Sec-WebSocket-Extensions: {_DEFLATE_OFFER}")
    valid = True
    try:
        # websocket-client sends the host's cookies from a jar that the process shares. A random host has none.
        websocket.WebSocket().connect(  # type: ignore[no-untyped-call]
            f"ws://{uuid.uuid4().hex}/",
            socket=exchange,
            host=given.get("host", target.host_header),
            header=lines,
            suppress_origin=True,
        )
    except websocket.WebSocketException:
        valid = False  # its text may quote the response, so it must not become a cause
    status, answer, rest = exchange.response()
    subprotocol = answer.get("sec-websocket-protocol") or None
    extensions = answer.get("sec-websocket-extensions")
    if status != 101:
        problem = f"refused the upgrade: {_describe(status)}"
    elif wrong := _wrong_header(answer, accepted=valid):
        problem = f"answered the upgrade with {wrong}"
    elif subprotocol is not None and subprotocol not in settings.subprotocols:
        problem = "chose a subprotocol that is not in subprotocols"
    elif extensions and not (settings.compression and re.fullmatch(r"(?i)permessage-deflate\s*(;[^,]*)?", extensions)):
        problem = "chose an extension that was not offered"
    elif extensions and not _DEFLATE_ANSWER.fullmatch(extensions):
        problem = "gave the extension permessage-deflate an invalid parameter"
    else:
        return HandshakeResult(subprotocol, bool(extensions), rest)
    raise HandshakeError(f"{target} {problem}", status, answer)


class _HandshakeSocket:
    """Stands in for the socket during websocket-client's handshake.

    It brings what the library lacks: a deadline, a size limit, and the whole path (the library drops ``;params``).
    The library sees only Sec-WebSocket-Accept, to verify it, so it stores no cookie and follows no redirect.
    """

    def __init__(self, transport: Transport, target: Address, deadline: Deadline):
        self._transport = transport
        self._target = target
        self._deadline = deadline
        self._outcome: _HttpResponse | OSError = ConnectionError("the request was not sent")
        self._shown = io.BytesIO()

    def send(self, request: bytes) -> int:
        ours = request.replace(b"/", self._target.resource.encode(), 1)
        try:
            self._outcome = response = _http_request(self._transport, ours, self._deadline)
        except OSError as error:
            self._outcome = error  # the library would turn it into one of its own
        else:
            accept = response.headers.get("sec-websocket-accept", "")
            lines = ["Upgrade: websocket", "Connection: Upgrade", f"Sec-WebSocket-Accept: {accept}"]
            self._shown = io.BytesIO("\r\n".join(["HTTP/1.1 101 -", *lines, "", ""]).encode())
        return len(request)

    def recv(self, size: int) -> bytes:
        return self._shown.read(size)

    def gettimeout(self) -> float:
        return 0

    def close(self) -> None:
        """The transport's owner closes it."""

    def response(self) -> _HttpResponse:
        if isinstance(self._outcome, OSError):
            raise self._outcome
        return self._outcome


def _http_request(transport: Transport, request: bytes, deadline: Deadline) -> _HttpResponse:
    """Send an HTTP request and read the head of its response."""
    with suppress(ConnectionError, ssl.SSLEOFError):  # if the server has hung up, what it said first tells why
        transport.write_all(request, deadline)
    data, start = b"", 0  # interim responses count toward the limit, so there cannot be an endless row of them
    while True:
        start = len(data) - len(data[start:].lstrip(b"\r\n"))
        if not b"HTTP/".startswith(data[start : start + 5]):
            raise ConnectionError("the answer is not HTTP")
        if not (end := _END_OF_HEAD.search(data, start, MAX_HEAD)):
            if len(data) >= MAX_HEAD:
                raise ConnectionError(f"the response has more than {MAX_HEAD:,} bytes of headers")
            data += transport.read_some(MAX_HEAD, deadline)
        elif not (line := _STATUS_LINE.match(data, start)):
            raise ConnectionError("the answer is not HTTP/1.1")
        elif (status := int(line[1])) == 101 or status >= 200:
            return _HttpResponse(status, _parse_headers(data[start : end.start()]), data[end.end() :])
        else:
            start = end.end()


def _parse_headers(head: bytes) -> ResponseHeaders:
    """A line that is no header is passed over. The standard library's parser would ignore all that follow it."""
    headers = ResponseHeaders()
    fields = head.decode("latin-1").partition("\n")[2]
    for line in _FOLD.sub(" ", fields).split("\n"):
        name, colon, value = line.partition(":")
        name, value = name.strip().lower(), value.strip()
        if colon and TOKEN.fullmatch(name):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _wrong_header(answer: ResponseHeaders, *, accepted: bool) -> str | None:
    """What is wrong with the headers that confirm an upgrade, if anything."""

    def lists(name: str, token: str) -> bool:
        return token in map(str.strip, (answer.get(name) or "").lower().split(","))

    right = {
        "Upgrade": lists("upgrade", "websocket"),
        "Connection": lists("connection", "upgrade"),
        "Sec-WebSocket-Accept": accepted,
    }
    faults = [f"{'a wrong' if name in answer else 'no'} {name} header" for name, fine in right.items() if not fine]
    return " and ".join(faults) or None


def _describe(status: int) -> str:
    text = f"HTTP {status} {http.client.responses.get(status, '')}".strip()
    return f"{text} (redirects are not followed: use the final URL)" if 300 <= status < 400 else text
