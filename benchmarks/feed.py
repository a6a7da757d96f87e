"""A WebSocket feed in its own process, which writes frames it encoded beforehand and so is never the limit.

with Feed(count=1_000_000) as feed:
    ...  # each connection to feed.url gets that many messages, and stays open
"""

import base64
import hashlib
import re
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

SMALL = 174
_CHUNK = 4 * 1024 * 1024
_DRAWS = struct.Struct("<IIIBB")


def message(number, size=SMALL):
    """A trade as JSON text of exactly ``size`` bytes. Its values and its padding are random, seeded by its number."""
    noise = hashlib.shake_128(b"%d" % number).digest(_DRAWS.size + size // 2)
    symbol, price, amount, delay, flags = _DRAWS.unpack_from(noise)
    head = (
        f'{{"seq":{number},"type":"trade","exchange":"example","symbol":"SYM{symbol % 50}-USD",'
        f'"side":"{"buy" if flags & 1 else "sell"}","price":{(100 + price % 9_999_900) / 100},'
        f'"size":{(100 + amount % 9_999_900) / 1_000_000},"time":{1_767_225_600_000 + 3 * number + delay % 3},'
        f'"maker":{"true" if flags & 2 else "false"},"note":"'
    )
    return f'{head}{noise[_DRAWS.size :].hex()[: size - len(head) - 2]}"}}'


def number_of(payload):
    """The number of a message, from its decoded value or from its text as ``bytes``."""
    return payload["seq"] if type(payload) is dict else int(payload[7 : payload.index(b",")])


class Feed:
    """Serves messages 0 to ``count - 1``. With ``tls``, connect with ``ssl_context``."""

    def __init__(self, count, size=SMALL, tls=False, fragments=1):
        self.fragments = fragments
        self.count = count
        self.size = size
        self.tls = tls
        self.ssl_context = None
        self.last = message(count - 1, size)

    def __enter__(self):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, str(self.count), str(self.size), str(self.fragments)]
            if self.tls:
                command.append(self._certify(Path(folder) / "server.pem"))
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.url = f"{'wss' if self.tls else 'ws'}://127.0.0.1:{int(self._process.stdout.readline())}"
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def _certify(self, path):
        import trustme

        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
        self.ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(self.ssl_context)
        return path


def connect(feed, skip_utf8_validation=True):
    """A websocket-client connection. The library's own UTF-8 check is slow, and decoding checks anyway."""
    import websocket

    return websocket.create_connection(
        feed.url,
        timeout=60,
        sslopt={"context": feed.ssl_context},
        skip_utf8_validation=skip_utf8_validation,
        http_no_proxy=["127.0.0.1"],
    )


def _length(size):
    if size < 126:
        return bytes([size])
    return b"\x7e" + size.to_bytes(2, "big") if size < 65536 else b"\x7f" + size.to_bytes(8, "big")


def _encode(count, size, fragments):
    step, odd = divmod(size, fragments)
    length, stream = _length(step), bytearray()
    for number in range(count):
        payload = message(number, size).encode()
        assert len(payload) == size and not odd, "the size must hold a trade, and be a multiple of the fragments"
        for start in range(0, size, step):
            stream.append((start + step == size) << 7 | (start == 0))  # the final bit, and text or continuation
            stream += length + payload[start : start + step]
    return memoryview(stream)


def _send(sock, stream, tls):
    with suppress(OSError), tls.wrap_socket(sock, server_side=True) if tls else sock as sock:
        request = b""
        while b"\r\n\r\n" not in request:
            if not (block := sock.recv(4096)):
                return
            request += block
        key = re.search(rb"(?i)sec-websocket-key: *(\S+)", request)[1]
        accept = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        sock.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept
        )
        for start in range(0, len(stream), _CHUNK):
            sock.sendall(stream[start : start + _CHUNK])
        while (block := sock.recv(4096)) and block[0] != 0x88:  # until the client closes
            pass
        sock.sendall(b"\x88\x02\x03\xe8")


def _serve(count, size, fragments, certificate=None):
    stream = _encode(int(count), int(size), int(fragments))
    tls = None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate)
    listener = socket.create_server(("127.0.0.1", 0))

    def accept():
        while True:
            threading.Thread(target=_send, args=(listener.accept()[0], stream, tls), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()  # ends when the parent does


if __name__ == "__main__":
    _serve(*sys.argv[1:])
