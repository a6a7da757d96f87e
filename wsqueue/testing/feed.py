"""A WebSocket server on loopback that plays a feed from a script."""

from __future__ import annotations

import base64
import functools
import hashlib
import http.client
import json
import queue
import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from websocket import ABNF, WebSocketException, frame_buffer

from wsqueue.core import checks
from wsqueue.core.checks import Duration
from wsqueue.core.service import Run, Service
from wsqueue.errors import WSQueueError

_HOST = "127.0.0.1"
_ACCEPT_SALT = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455, section 1.3


class Disconnected(WSQueueError):
    """A feed's connection has ended. A script that lets this escape just ends too."""


class Feed(Service):
    """Serves ``script`` at :attr:`url` while it runs, as in ``with Feed(["one", {"n": 2}]) as feed``.

    The script is the frames that every connection gets, or a function that is called with each
    :class:`FeedConnection`, in a thread of its own. Afterwards the connection stays open. An exception in the
    script, such as a failed assertion, ends the feed and is raised at the end of ``with``.
    """

    def __init__(self, script: Iterable[Any] | Callable[[FeedConnection], object] = ()):
        super().__init__()
        if isinstance(script, (str, bytes, Mapping)):
            raise TypeError(f"script must be a list of frames or a function, not {type(script).__name__}")
        frames = [] if callable(script) else list(script)
        self._script = script if callable(script) else lambda connection: connection.send(*frames)
        #: Every connection so far, the oldest first.
        self.connections: list[FeedConnection] = []
        #: Chosen at the first start, and kept.
        self.port = 0

    @property
    def url(self) -> str:
        if not self.port:
            raise WSQueueError("a Feed has no URL until it is started; use `with Feed(...) as feed`")
        return f"ws://{_HOST}:{self.port}"

    def cut(self) -> None:
        """Cut every open connection."""
        for connection in self.connections.copy():
            connection.cut()

    def stats(self) -> dict[str, Any]:
        connections = self.connections.copy()
        return {"connections": len(connections), "sent": sum(each.sent for each in connections)}

    def _new_run(self) -> Run:
        listener = socket.create_server((_HOST, self.port))
        self.port = listener.getsockname()[1]
        return _FeedRun(listener, self._script, self.connections)


class FeedConnection:
    """The server's end of one connection. It answers pings by itself."""

    def __init__(self, peer: _ServerSocket, number: int, path: str, headers: dict[str, str]):
        #: Counts from 1.
        self.number = number
        #: The request's path with its query, the query as a dict, and the headers under lower-case names.
        self.path = path
        self.query = dict(parse_qsl(urlsplit(path).query, keep_blank_values=True))
        self.headers = headers
        #: How many frames :meth:`send` has sent.
        self.sent = 0
        self._peer = peer

    def send(self, *frames: Any) -> None:
        """Send each ``str`` as text, ``bytes`` as binary, and any other value as JSON."""
        for frame in frames:
            try:
                if isinstance(frame, bytes):
                    self._peer.write(ABNF.OPCODE_BINARY, frame)
                else:
                    text = frame if isinstance(frame, str) else json.dumps(frame)
                    self._peer.write(ABNF.OPCODE_TEXT, text.encode())
            except OSError:
                raise self._disconnected() from None
            self.sent += 1

    def recv(self, timeout: Duration | None = 10) -> str | bytes:
        """The client's next message. Raises ``TimeoutError``, or :class:`Disconnected` when no more can come."""
        try:
            message = self._peer.received.get(timeout=checks.optional_seconds("timeout", timeout, zero=True))
        except queue.Empty:
            raise TimeoutError(f"the client of connection {self.number} sent nothing for {timeout} s") from None
        if message is None:
            self._peer.received.put(None)
            raise self._disconnected()
        return message

    def sleep(self, seconds: Duration) -> None:
        """Pause the script. Raises :class:`Disconnected` as soon as the connection ends."""
        if self._peer.ended.wait(checks.seconds("seconds", seconds, zero=True)):
            raise self._disconnected()

    def close(self, code: int = 1000, reason: str = "") -> None:
        """End the connection with a close frame."""
        self._peer.send_close(code, reason)

    def cut(self) -> None:
        """End the connection without a close frame. What was sent before still arrives."""
        self._peer.shutdown(socket.SHUT_WR)

    def _disconnected(self) -> Disconnected:
        return Disconnected(f"connection {self.number} has ended")


class _ServerSocket:
    """The handshake and the framing on one accepted socket."""

    def __init__(self, sock: socket.socket):
        self._sock = sock
        self._stream = sock.makefile("rb")
        self.write_lock = threading.Lock()  # guards writing to the socket, so that frames stay whole
        # The client's messages, and None at the end. Not a SimpleQueue, whose get() can miss a short timeout and block
        # for good in Python 3.10.
        self.received: queue.Queue[str | bytes | None] = queue.Queue()
        self.ended = threading.Event()

    def read_request(self) -> tuple[str, dict[str, str]]:
        """The path and the headers."""
        _, path, _ = self._stream.readline(1 << 16).decode("latin-1").split()
        headers = {name.lower(): value for name, value in http.client.parse_headers(self._stream).items()}
        if "sec-websocket-key" not in headers:
            self._sock.sendall(b"HTTP/1.1 426 Upgrade Required\r\nContent-Length: 0\r\n\r\n")
            raise ConnectionError("the request is not an upgrade")
        return path, headers

    def upgrade(self, headers: dict[str, str]) -> None:
        """Accept the request. The caller holds ``write_lock``."""
        proof = hashlib.sha1((headers["sec-websocket-key"] + _ACCEPT_SALT).encode(), usedforsecurity=False)
        lines = ["HTTP/1.1 101 Switching Protocols", "Upgrade: websocket", "Connection: Upgrade"]
        lines.append(f"Sec-WebSocket-Accept: {base64.b64encode(proof.digest()).decode()}")
        if offered := headers.get("sec-websocket-protocol"):
            lines.append(f"Sec-WebSocket-Protocol: {offered.partition(',')[0]}")
        self._sock.sendall("\r\n".join([*lines, "", ""]).encode("latin-1"))

    def write(self, opcode: int, payload: str | bytes) -> None:
        with self.write_lock:
            self._sock.sendall(ABNF(1, 0, 0, 0, opcode, 0, payload).format())

    def read_messages(self) -> None:
        """Fill ``received`` and answer pings, until the client closes."""
        frames = frame_buffer(self._read_bytes, skip_utf8_validation=True)
        parts: list[Any] = []
        while (frame := frames.recv_frame()).opcode != ABNF.OPCODE_CLOSE:
            if frame.opcode == ABNF.OPCODE_PING:
                with suppress(OSError):
                    self.write(ABNF.OPCODE_PONG, frame.data)
            elif frame.opcode != ABNF.OPCODE_PONG:
                parts.append(frame)
                if frame.fin:
                    data = b"".join(part.data for part in parts)
                    self.received.put(data.decode() if parts[0].opcode == ABNF.OPCODE_TEXT else data)
                    parts.clear()
        self.send_close(1000, "")

    def _read_bytes(self, count: int) -> bytes:
        if not (data := self._stream.read(count)):
            raise ConnectionError("the client hung up")
        return data

    def send_close(self, code: int, reason: str) -> None:
        with suppress(OSError):
            self.write(ABNF.OPCODE_CLOSE, code.to_bytes(2, "big") + reason.encode())
        self.shutdown(socket.SHUT_WR)

    def shutdown(self, how: int) -> None:
        self.ended.set()
        with suppress(OSError):
            self._sock.shutdown(how)

    def close(self) -> None:
        self.shutdown(socket.SHUT_RDWR)
        self.received.put(None)
        with self.write_lock:
            self._stream.close()
            self._sock.close()


class _FeedRun(Run):
    def __init__(
        self, listener: socket.socket, script: Callable[[FeedConnection], object], connections: list[FeedConnection]
    ):
        super().__init__("feed")
        self._listener = listener
        self._address = listener.getsockname()
        self._script = script
        self._connections = connections
        self._numbering = threading.Lock()  # guards _connections
        self._open: set[_ServerSocket] = set()

    def work(self) -> None:
        with self._listener:
            while not self.stopping.is_set():
                sock, _ = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peer = _ServerSocket(sock)
                self._open.add(peer)
                self.spawn("reader", functools.partial(self._serve, peer))
        for peer in self._open.copy():
            peer.shutdown(socket.SHUT_RDWR)

    def wake(self) -> None:
        if self._listener.fileno() >= 0:
            with suppress(OSError):
                socket.create_connection(self._address, 1).close()  # the portable way to end an accept()

    def left(self) -> str:
        return "a script is still running"

    def _serve(self, peer: _ServerSocket) -> None:
        # A client that hangs up or breaks the protocol only loses its connection.
        with suppress(OSError, ValueError, WebSocketException, http.client.HTTPException):
            path, headers = peer.read_request()
            with self._numbering, peer.write_lock:  # a test may send as soon as the connection is listed
                connection = FeedConnection(peer, len(self._connections) + 1, path, headers)
                self._connections.append(connection)
                peer.upgrade(headers)
            self.spawn("script", functools.partial(self._play, connection))
            peer.read_messages()
        peer.close()
        self._open.remove(peer)

    def _play(self, connection: FeedConnection) -> None:
        with suppress(Disconnected):
            self._script(connection)
