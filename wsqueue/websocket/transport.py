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
        self._open = False
        # An error that came after some bytes, for the next read to raise. An exception would keep the buffer alive.
        self._failure: str | None = None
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
        space = memoryview(bytearray(size))
        while not (count := self.read_into(space)):
            self._await(READ, deadline)
        return bytes(space[:count])

    def _await(self, events: int, deadline: Deadline) -> bool:
        """One wait while opening, which a stop or the deadline ends with an exception."""
        if self.stopping.is_set():
            raise ConnectAborted
        if deadline.passed:
            raise TimeoutError
        return self.waker.wait(deadline.left(), self._sock if events else None, events)

    def wait(self, timeout: float, *, read: bool, write: bool) -> bool:
        """Wait for the socket or a wake-up, and return whether the socket is ready.

        Read until nothing comes first: data that TLS has buffered does not end the wait.
        """
        return self.waker.wait(timeout, self._sock, READ * read | WRITE * write)

    def read_into(self, space: memoryview) -> int:
        """Read what has arrived, which may be nothing. Raises an OSError at the end of the stream."""
        if self._failure is not None:
            raise ConnectionError(self._failure)
        total = 0
        try:
            while total < len(space):
                if not (count := self._sock.recv_into(space[total:])):
                    raise ConnectionError("the server hung up")
                total += count
                if not isinstance(self._sock, ssl.SSLSocket):  # TLS gives one record at a time
                    break
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            if not total:
                raise
            self._failure = str(error)
        return total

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
