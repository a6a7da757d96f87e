"""WebSocket servers on loopback: a correct one from the websockets library, and a scripted one that can misbehave."""

import base64
import functools
import hashlib
import logging
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

import trustme
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10

#: No wait in a test is meant to last this long.
PATIENCE = 20

_quiet = logging.Logger("feeds", logging.CRITICAL)


@functools.cache
def authority():
    """The private CA behind every TLS server here."""
    return trustme.CA()


def server_context(host="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert(host).configure_cert(context)
    return context


def client_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority().configure_trust(context)
    return context


@contextmanager
def feed(handler, **options):
    """Serve ``handler(connection)`` with websockets.sync, and yield the URL. The options are ``serve``'s.

    The connection closes when the handler returns: end with ``stay(connection)`` to keep it.
    """
    connections = []

    def handle(connection):
        connections.append(connection)
        with suppress(ConnectionClosed):
            handler(connection)

    server = serve(handle, "127.0.0.1", 0, **{"logger": _quiet, "close_timeout": 1, "max_size": None, **options})
    thread = threading.Thread(target=server.serve_forever, name="feed")
    thread.start()
    try:
        yield f"{'wss' if options.get('ssl') else 'ws'}://127.0.0.1:{server.socket.getsockname()[1]}"
    finally:
        for connection in connections:
            with suppress(OSError):
                socket.socket.shutdown(connection.socket, socket.SHUT_RDWR)
        server.shutdown()
        thread.join()


def stay(connection):
    """Keep a ``feed`` connection open until the client leaves."""
    for _ in connection:
        pass


def sending(*messages):
    """A ``feed`` handler that sends the messages and stays."""

    def handler(connection):
        for message in messages:
            connection.send(message)
        stay(connection)

    return handler


def header(length, opcode=TEXT, *, final=True, compressed=False):
    first = bytes([final << 7 | compressed << 6 | opcode])
    if length < 126:
        return first + bytes([length])
    return first + (b"\x7e" + length.to_bytes(2, "big") if length < 65536 else b"\x7f" + length.to_bytes(8, "big"))


def frame(payload, opcode=None, **flags):
    """A server's frame: text for a str and binary for bytes, unless there is an opcode."""
    if opcode is None:
        opcode = TEXT if isinstance(payload, str) else BINARY
    payload = payload.encode() if isinstance(payload, str) else payload
    return header(len(payload), opcode, **flags) + payload


class Peer:
    """The server's end of one connection to a ``Scripted`` server."""

    def __init__(self, sock, number, ended):
        self.sock = sock
        self.number = number
        self.request_line = None
        self.headers = {}
        self._ended = ended

    def read(self, size):
        data = bytearray()
        while len(data) < size:
            if not (block := self.sock.recv(size - len(data))):
                raise ConnectionError("the client hung up")
            data += block
        return bytes(data)

    def read_request(self):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += self.read(1)
        self.request_line, *lines = head.decode().strip().split("\r\n")
        self.headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}

    def upgrade(self, *lines, then=b""):
        """Read the request and accept it, with more header lines, and more bytes in the same packet."""
        self.read_request()
        digest = hashlib.sha1(f"{self.headers['sec-websocket-key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode())
        accept = f"Sec-WebSocket-Accept: {base64.b64encode(digest.digest()).decode()}"
        self.respond(101, "Upgrade: websocket", "Connection: Upgrade", accept, *lines, then=then)

    def refuse(self, status, *lines):
        self.read_request()
        self.respond(status, *lines)

    def respond(self, status, *lines, then=b""):
        self.sock.sendall("\r\n".join([f"HTTP/1.1 {status} -", *lines, "", ""]).encode() + then)

    def send(self, *messages):
        self.sock.sendall(b"".join(map(frame, messages)))

    def read_frame(self):
        """The opcode and payload of the client's next frame."""
        first, second = self.read(2)
        assert second & 0x80, "a client must mask"
        length = second & 0x7F
        if length >= 126:
            length = int.from_bytes(self.read(2 if length == 126 else 8), "big")
        mask = (self.read(4) * (length // 4 + 1))[:length]
        payload = int.from_bytes(self.read(length), "big") ^ int.from_bytes(mask, "big")
        return first & 0x0F, payload.to_bytes(length, "big")

    def stay(self):
        """Answer pings until the client closes, and return its close code."""
        while True:
            opcode, payload = self.read_frame()
            if opcode == PING:
                self.sock.sendall(frame(payload, PONG))
            elif opcode == CLOSE:
                return int.from_bytes(payload[:2], "big")

    def hang(self, seconds=None):
        """Neither read nor write, for a time or until the server ends. Returns whether it has ended."""
        return self._ended.wait(seconds)


class Scripted:
    """A server that runs ``script(peer)`` for each connection, and then hangs up. Use it in a ``with``."""

    def __init__(self, script, tls=None):
        self._script = script
        self._tls = tls
        self._ended = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._threads = []
        self._acceptor = threading.Thread(target=self._accept, name="scripted")
        self.port = self._listener.getsockname()[1]
        self.url = f"{'wss' if tls else 'ws'}://127.0.0.1:{self.port}"
        self.peers = []

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        with socket.socket() as knock:
            knock.connect_ex(("127.0.0.1", self.port))
        self._acceptor.join()
        for peer in self.peers:
            with suppress(OSError):
                socket.socket.shutdown(peer.sock, socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()

    def _accept(self):
        with self._listener:
            while True:
                sock, _ = self._listener.accept()
                if self._ended.is_set():
                    return sock.close()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls:
                    try:
                        sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
                    except OSError:
                        continue
                self.peers.append(Peer(sock, len(self.peers) + 1, self._ended))
                self._threads.append(threading.Thread(target=self._serve, args=self.peers[-1:], name="scripted-peer"))
                self._threads[-1].start()

    def _serve(self, peer):
        with suppress(OSError):
            self._script(peer)
        peer.sock.close()
