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
        return _Serving(listener, self._script, self.connections)


class FeedConnection:
    """The server's end of one connection. It answers pings by itself."""

    def __init__(self, sock: socket.socket):
        #: Counts from 1.
        self.number = 0
        #: The request's path with its query, the query as a dict, and the headers under lower-case names.
        self.path = ""
        self.query: dict[str, str] = {}
        self.headers: dict[str, str] = {}
        #: How many frames :meth:`send` has sent.
        self.sent = 0
        self._sock = sock
        self._stream = sock.makefile("rb")
        self._sending = threading.Lock()  # keeps frames whole
        # Not a SimpleQueue, whose get() can miss a short timeout and block for good in Python 3.10.
        self._received: queue.Queue[str | bytes | None] = queue.Queue()
        self._ended = threading.Event()

    def send(self, *frames: Any) -> None:
        """Send each ``str`` as text, ``bytes`` as binary, and any other value as JSON."""
        for frame in frames:
            if isinstance(frame, bytes):
                self._write(ABNF.OPCODE_BINARY, frame)
            else:
                self._write(ABNF.OPCODE_TEXT, (frame if isinstance(frame, str) else json.dumps(frame)).encode())
            self.sent += 1

    def recv(self, timeout: float | None = 10) -> str | bytes:
        """The client's next message. Raises ``TimeoutError``, or :class:`Disconnected` when no more can come."""
        try:
            message = self._received.get(timeout=checks.optional_seconds("timeout", timeout, zero=True))
        except queue.Empty:
            raise TimeoutError(f"the client of connection {self.number} sent nothing for {timeout} s") from None
        if message is None:
            self._received.put(None)
            raise self._disconnected()
        return message

    def sleep(self, seconds: float) -> None:
        """Pause the script. Raises :class:`Disconnected` as soon as the connection ends."""
        if self._ended.wait(checks.seconds("seconds", seconds, zero=True)):
            raise self._disconnected()

    def close(self, code: int = 1000, reason: str = "") -> None:
        """End the connection with a close frame."""
        with suppress(Disconnected):
            self._write(ABNF.OPCODE_CLOSE, code.to_bytes(2, "big") + reason.encode())
        self.cut()

    def cut(self) -> None:
        """End the connection without a close frame. What was sent before still arrives."""
        self._shut(socket.SHUT_WR)

    def _shut(self, how: int) -> None:
        self._ended.set()
        with suppress(OSError):
            self._sock.shutdown(how)

    def _disconnected(self) -> Disconnected:
        return Disconnected(f"connection {self.number} has ended")

    def _write(self, opcode: int, payload: str | bytes) -> None:
        try:
            with self._sending:
                self._sock.sendall(ABNF(1, 0, 0, 0, opcode, 0, payload).format())
        except OSError:
            raise self._disconnected() from None

    def _read_request(self) -> None:
        _, self.path, _ = self._stream.readline(1 << 16).decode("latin-1").split()
        self.query = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        self.headers = {name.lower(): value for name, value in http.client.parse_headers(self._stream).items()}
        if "sec-websocket-key" not in self.headers:
            self._sock.sendall(b"HTTP/1.1 426 Upgrade Required\r\nContent-Length: 0\r\n\r\n")
            raise self._disconnected()

    def _upgrade(self) -> None:
        proof = hashlib.sha1((self.headers["sec-websocket-key"] + _ACCEPT_SALT).encode(), usedforsecurity=False)
        lines = ["HTTP/1.1 101 Switching Protocols", "Upgrade: websocket", "Connection: Upgrade"]
        lines.append(f"Sec-WebSocket-Accept: {base64.b64encode(proof.digest()).decode()}")
        if offered := self.headers.get("sec-websocket-protocol"):
            lines.append(f"Sec-WebSocket-Protocol: {offered.partition(',')[0]}")
        self._sock.sendall("\r\n".join([*lines, "", ""]).encode("latin-1"))

    def _read_bytes(self, count: int) -> bytes:
        if not (data := self._stream.read(count)):
            raise self._disconnected()
        return data

    def _read_messages(self) -> None:
        frames = frame_buffer(self._read_bytes, skip_utf8_validation=True)
        parts: list[Any] = []
        while (frame := frames.recv_frame()).opcode != ABNF.OPCODE_CLOSE:
            if frame.opcode == ABNF.OPCODE_PING:
                with suppress(Disconnected):
                    self._write(ABNF.OPCODE_PONG, frame.data)
            elif frame.opcode != ABNF.OPCODE_PONG:
                parts.append(frame)
                if frame.fin:
                    data = b"".join(part.data for part in parts)
                    self._received.put(data.decode() if parts[0].opcode == ABNF.OPCODE_TEXT else data)
                    parts.clear()
        self.close()

    def _release(self) -> None:
        self._shut(socket.SHUT_RDWR)
        self._received.put(None)
        with self._sending:
            self._stream.close()
            self._sock.close()


class _Serving(Run):
    def __init__(self, listener: socket.socket, script: Callable[[FeedConnection], object], log: list[FeedConnection]):
        super().__init__("feed")
        self._listener = listener
        self._address = listener.getsockname()
        self._script = script
        self._log = log
        self._numbering = threading.Lock()  # guards _log
        self._open: set[FeedConnection] = set()

    def work(self) -> None:
        with self._listener:
            while not self.stopping.is_set():
                sock, _ = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection = FeedConnection(sock)
                self._open.add(connection)
                self.spawn("reader", functools.partial(self._serve, connection))
        for connection in self._open.copy():
            connection._shut(socket.SHUT_RDWR)

    def wake(self) -> None:
        if self._listener.fileno() >= 0:
            with suppress(OSError):
                socket.create_connection(self._address, 1).close()  # the portable way to end an accept()

    def left(self) -> str:
        return "a script is still running"

    def _serve(self, connection: FeedConnection) -> None:
        # A client that hangs up or talks nonsense only loses its connection.
        with suppress(Disconnected, OSError, ValueError, WebSocketException, http.client.HTTPException):
            connection._read_request()
            with self._numbering, connection._sending:
                connection.number = len(self._log) + 1
                self._log.append(connection)
                connection._upgrade()
            self.spawn("script", functools.partial(self._play, connection))
            connection._read_messages()
        connection._release()
        self._open.remove(connection)

    def _play(self, connection: FeedConnection) -> None:
        with suppress(Disconnected):
            self._script(connection)
