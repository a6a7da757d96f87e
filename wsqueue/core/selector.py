"""Waiting for sockets, with a timeout and with a way for another thread to end the wait."""

from __future__ import annotations

import math
import select
import selectors
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress

from wsqueue.core import fork

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE

_LONGEST_WAIT = 3600.0  # poll() counts milliseconds in a C int


def ready(events: Mapping[int, int], timeout: float) -> list[int]:
    """Wait until any of the descriptors has one of its events, and return those that do. A timeout returns none."""
    # epoll would cost a descriptor and two more system calls for each wait, and select() fails above descriptor 1023.
    timeout = max(0.0, min(timeout, _LONGEST_WAIT))
    # Both are looked up each time because gevent and eventlet patch the modules, possibly after this import.
    if hasattr(select, "poll"):  # directly, since selectors.PollSelector takes five times as long
        poll = select.poll()
        for descriptor, wanted in events.items():
            poll.register(descriptor, (wanted & READ and select.POLLIN) | (wanted & WRITE and select.POLLOUT))
        return [descriptor for descriptor, _ in poll.poll(math.ceil(timeout * 1000))]
    with selectors.SelectSelector() as selector:
        for descriptor, wanted in events.items():
            selector.register(descriptor, wanted)
        return [key.fd for key, _ in selector.select(timeout)]


def is_ready(descriptor: int, event: int, timeout: float) -> bool:
    """The same for one descriptor and one event, in half the time. ``timeout`` must be from 0 to an hour."""
    if not hasattr(select, "poll"):
        return bool(ready({descriptor: event}, timeout))
    poll = select.poll()
    poll.register(descriptor, select.POLLIN if event == READ else select.POLLOUT)
    return bool(poll.poll(timeout * 1000))


class Waker:
    """Lets any thread end one thread's wait for a socket. A wake-up that comes before the wait is not lost."""

    def __init__(self) -> None:
        self._sender, self._receiver = socket.socketpair()
        self._sender.setblocking(False)
        self._lock = threading.RLock()  # keeps wake() from writing to a descriptor that was closed and then reused
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.close()

    def wake(self) -> None:
        with self._lock, suppress(OSError):  # it is closed, or full of earlier wake-ups
            self._sender.send(b"!")

    def wait(self, timeout: float, sock: socket.socket | None = None, events: int = 0) -> bool:
        """Wait for a wake-up, the timeout, or one of the events on the socket. Returns whether the socket is ready."""
        wakeups = self._receiver.fileno()
        found = ready({wakeups: READ, sock.fileno(): events} if sock and events else {wakeups: READ}, timeout)
        if wakeups in found:
            found.remove(wakeups)
            self._receiver.recv(4096)
        return bool(found)

    def close(self) -> None:
        with self._lock:
            self._sender.close()
            self._receiver.close()
