"""A non-blocking socket, plain or TLS, whose every wait another thread can cut short."""

from __future__ import annotations

import errno
import os
import select
import socket
import ssl
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.core.service import start_thread

BLOCK = 256 * 1024

_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_LONGEST_POLL = 3600.0  # poll() counts milliseconds in a C int


class Stopped(Exception):
    """The source was told to stop while it was opening a connection."""


class Alarm:
    """Wakes the one thread that waits. A ring before the wait is not lost."""

    def __init__(self) -> None:
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._lock = threading.RLock()  # keeps a ring off a descriptor that was closed and given out again
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.close()

    def ring(self) -> None:
        with self._lock, suppress(OSError):  # full of rings already, or closed
            self._bell.send(b"!")

    def wait(self, timeout: float, sock: socket.socket | None = None, events: int = 0) -> bool:
        """Wait for a ring, the timeout, or the poll events on the socket. Returns whether the socket is ready."""
        poll = select.poll()
        poll.register(self._ear, select.POLLIN)
        if sock is not None and events:
            poll.register(sock, events)
        ready = dict(poll.poll(max(0.0, min(timeout, _LONGEST_POLL)) * 1000))
        if ready.pop(self._ear.fileno(), None):
            self._ear.recv(4096)
        return bool(ready)

    def close(self) -> None:
        with self._lock:
            self._bell.close()
            self._ear.close()


class Wire:
    """The socket of one attempt. Only the source's thread uses it: TLS does not survive two."""

    _sock: socket.socket

    def __init__(self, alarm: Alarm, stopping: threading.Event):
        self.alarm = alarm
        self.stopping = stopping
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
                if status == errno.EINPROGRESS:
                    share = Deadline(deadline.left() / left)
                    while not self._await(select.POLLOUT, share):
                        pass
                    status = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                if status:
                    raise OSError(status, os.strerror(status))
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
            self.alarm.ring()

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
                self._await(select.POLLIN, deadline)
            except ssl.SSLWantWriteError:
                self._await(select.POLLOUT, deadline)

    def write_all(self, data: bytes, deadline: Deadline) -> None:
        while data := data[self.write(data) :]:
            self._await(select.POLLOUT, deadline)

    def read_some(self, size: int, deadline: Deadline) -> bytes:
        while not (block := self.read(size)):
            self._await(select.POLLIN, deadline)
        return block

    def _await(self, events: int, deadline: Deadline) -> bool:
        """One wait while opening, which a stop or the deadline ends with an exception."""
        if self.stopping.is_set():
            raise Stopped
        if deadline.passed:
            raise TimeoutError
        return self.alarm.wait(deadline.left(), self._sock if events else None, events)

    def wait(self, timeout: float, *, read: bool, write: bool) -> None:
        """Wait for the socket or the alarm. Read first: bytes that TLS has decrypted already wake nobody."""
        self.alarm.wait(timeout, self._sock, select.POLLIN * read | select.POLLOUT * write)

    def read(self, size: int = BLOCK) -> bytes:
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
        except _NOT_NOW:
            pass
        except OSError as error:
            if not blocks:
                raise
            self._failure = error
        return b"".join(blocks)

    def write(self, data: bytes | bytearray) -> int:
        """Write what the socket takes now. After 0, TLS needs the next call to begin with the same bytes."""
        try:
            return self._sock.send(data)
        except _NOT_NOW:
            return 0

    def close(self) -> None:
        if self._open:
            self._open = False
            self._sock.close()
