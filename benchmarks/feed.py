"""A WebSocket feed in its own process, which writes frames it encoded beforehand and so is never the limit.

with Feed(count=1_000_000) as feed:
    ...  # each connection to feed.url gets that many messages, and stays open
"""

import base64
import hashlib
import json
import re
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

SMALL = 174
_CHUNK = 4 * 1024 * 1024
_XOR = [bytes(byte ^ key for byte in range(256)) for key in range(256)]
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
    """Serves messages 0 to ``count - 1``. With ``tls``, connect with ``ssl_context``.

    With ``echo_every`` it reads the messages instead, and sends back the last and each at that interval.
    """

    def __init__(self, count, size=SMALL, tls=False, fragments=1, deflate=False, echo_every=None):
        self.count = count
        self.size = size
        self.tls = tls
        self.ssl_context = None
        self._options = {"fragments": fragments, "deflate": deflate, "echo_every": echo_every}

    @property
    def last(self):
        """Not made in advance: every later trial would inherit the memory that a large one takes."""
        return message(self.count - 1, self.size)

    def __enter__(self):
        with tempfile.TemporaryDirectory() as folder:
            certificate = str(self._certify(Path(folder) / "server.pem")) if self.tls else None
            options = {"count": self.count, "size": self.size, "certificate": certificate, **self._options}
            command = [sys.executable, __file__, json.dumps(options)]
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


def _encode_compressed(count, size):
    """With zlib's defaults and one window for the whole connection, as most servers do it."""
    deflater, stream = zlib.compressobj(wbits=-zlib.MAX_WBITS), bytearray()
    for number in range(count):
        payload = (deflater.compress(message(number, size).encode()) + deflater.flush(zlib.Z_SYNC_FLUSH))[:-4]
        stream += b"\xc1" + _length(len(payload)) + payload
    return memoryview(stream)


def _send(stream, sock):
    for start in range(0, len(stream), _CHUNK):
        sock.sendall(stream[start : start + _CHUNK])


def _echo(count, size, every, sock):
    """All frames are equally long, so those that are not sent back need only be counted."""
    header = b"\x81" + _length(size)
    length, scratch = len(header) + 4 + size, memoryview(bytearray(_CHUNK))

    def read(wanted):
        """Read that many bytes. They are kept only if they fit."""
        done = 0
        while done < wanted:
            if not (got := sock.recv_into(scratch[done % _CHUNK :][: wanted - done])):
                raise ConnectionError
            done += got
        return scratch[:wanted]

    for first in range(0, count, every):
        read((min(every, count - first) - 1) * length)
        masked = bytes(read(length)[len(header) :])
        payload = bytearray(masked[4:])
        for lane in range(4):
            payload[lane::4] = payload[lane::4].translate(_XOR[masked[lane]])
        sock.sendall(header + payload)


def _talk(sock, tls, deflate, work):
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError), tls.wrap_socket(sock, server_side=True) if tls else sock as sock:
        request = b""
        while b"\r\n\r\n" not in request:
            if not (block := sock.recv(4096)):
                return
            request += block
        key = re.search(rb"(?i)sec-websocket-key: *(\S+)", request)[1]
        accept = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        extensions = b"Sec-WebSocket-Extensions: permessage-deflate\r\n" if deflate else b""
        sock.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n%s\r\n" % (accept, extensions)
        )
        work(sock)
        while (block := sock.recv(4096)) and block[0] != 0x88:  # until the client closes
            pass
        sock.sendall(b"\x88\x02\x03\xe8")


def _serve(count, size, certificate, fragments, deflate, echo_every):
    if echo_every:
        work = partial(_echo, count, size, echo_every)
    else:
        work = partial(_send, _encode_compressed(count, size) if deflate else _encode(count, size, fragments))
    tls = None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate)
    listener = socket.create_server(("127.0.0.1", 0))

    def accept():
        while True:
            threading.Thread(target=_talk, args=(listener.accept()[0], tls, deflate, work), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()  # ends when the parent does


if __name__ == "__main__":
    _serve(**json.loads(sys.argv[1]))
