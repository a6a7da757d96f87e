"""A non-blocking socket, plain or TLS, whose every wait another thread can cut short."""

from __future__ import annotations

import errno
import os
import socket
import ssl
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.core.selector import READ, WRITE, Waker
from wsqueue.core.service import start_thread

READ_SIZE = 256 * 1024

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

if sys.platform == "win32":
    from ctypes import WinError as _socket_error

    _CONNECTING = errno.WSAEWOULDBLOCK
else:
    _CONNECTING = errno.EINPROGRESS

    def _socket_error(number: int) -> OSError:
        return OSError(number, os.strerror(number))


class ConnectAborted(Exception):
    """The source was told to stop while it was opening a connection."""


class Transport:
    """The socket of one attempt. Only the source's thread uses it, because a TLS socket is not thread-safe."""

    _sock: socket.socket

    def __init__(self, waker: Waker, stopping: threading.Event):
        self.waker = waker
        self.stopping = stopping
        self.skip_blank_lines = False  # set between the upgrade and the first frame, where some servers send one
        self._open = False
        self._failure: OSError | None = None  # met after some bytes were read, and raised by the next read
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        if self._open and self._sock.fileno() >= 0:
            fork.disown(self._sock.fileno())

    def connect(self, host: str, port: int, deadline: Deadline) -> None:
        """Try the host's addresses in turn. Each gets a share of the time, so a dead one cannot use it all."""
        addresses = self._resolve(host, port, deadline)
        for left, (family, kind, protocol, _, address) in zip(range(len(addresses), 0, -1), addresses, strict=True):
            try:
                self._sock = socket.socket(family, kind, protocol)
                self._open = True
                self._sock.setblocking(False)
                self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                status = self._sock.connect_ex(address)
                if status == _CONNECTING:
                    share = Deadline(deadline.left() / left)
                    while not self._await(WRITE, share):
                        pass
                    status = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if status:
                    raise _socket_error(status)
                return
            except OSError:
                self.close()
                if left == 1:
                    raise

    def _resolve(self, host: str, port: int, deadline: Deadline) -> list[Any]:
        with suppress(socket.gaierror):
            return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        # A look-up cannot be interrupted, so it gets a thread that can be left behind.
        answer: Future[list[Any]] = Future()

        def look_up() -> None:
            try:
                answer.set_result(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            except Exception as error:
                answer.set_exception(error)
            self.waker.wake()

        thread = start_thread("resolver", look_up)
        while not answer.done():
            self._await(0, deadline)
        thread.join()
        return answer.result()

    def start_tls(self, context: ssl.SSLContext, host: str, deadline: Deadline) -> None:
        self._sock = secure = context.wrap_socket(self._sock, server_hostname=host, do_handshake_on_connect=False)
        while True:
            try:
                return secure.do_handshake()
            except ssl.SSLWantReadError:
                self._await(READ, deadline)
            except ssl.SSLWantWriteError:
                self._await(WRITE, deadline)

    def write_all(self, data: bytes, deadline: Deadline) -> None:
        while data := data[self.write(data) :]:
            self._await(WRITE, deadline)

    def read_some(self, size: int, deadline: Deadline) -> bytes:
        while not (block := self.read(size)):
            self._await(READ, deadline)
        return block

    def _await(self, events: int, deadline: Deadline) -> bool:
        """One wait while opening, which a stop or the deadline ends with an exception."""
        if self.stopping.is_set():
            raise ConnectAborted
        if deadline.passed:
            raise TimeoutError
        return self.waker.wait(deadline.left(), self._sock if events else None, events)

    def wait(self, timeout: float, *, read: bool, write: bool) -> None:
        """Wait for the socket or a wake-up. Call read() first: data buffered by TLS does not end the wait."""
        self.waker.wait(timeout, self._sock, READ * read | WRITE * write)

    def read(self, size: int = READ_SIZE) -> bytes:
        """What has arrived, which may be nothing. Raises an OSError at the end of the stream."""
        if self._failure is not None:
            raise self._failure
        blocks = []
        wanted = size
        try:
            while wanted > 0:
                # TLS gives one record at a time. Asking for a whole one leaves nothing behind in its buffer.
                if not (block := self._sock.recv(size)):
                    raise ConnectionError("the server hung up")
                blocks.append(block)
                wanted -= len(block)
                if not isinstance(self._sock, ssl.SSLSocket):
                    break
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            if not blocks:
                raise
            self._failure = error
        data = b"".join(blocks)
        if self.skip_blank_lines:
            data = data.lstrip(b"\r\n")
            self.skip_blank_lines = not data
        return data

    def write(self, data: bytes | bytearray) -> int:
        """Write what the socket takes now. After 0, TLS needs the next call to begin with the same bytes."""
        try:
            return self._sock.send(data)
        except _WOULD_BLOCK:
            return 0

    def close(self) -> None:
        if self._open:
            self._open = False
            self._sock.close()
