"""A TCP proxy on loopback that does to connections what networks do."""

import socket
import struct
import threading
from contextlib import suppress
from typing import NamedTuple

_OVERLAP = 1024  # how much of the last block is searched again, in case a needle is split between two


class _Trap(NamedTuple):
    needle: bytes
    deliver: bool
    struck: threading.Event


class _Pair:
    """A client's socket, and the one that the proxy opened to the server for it."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.doomed_by = None  # the trap that waits for the server's answer
        self.dead = False
        self.orphaned = False  # the client has gone, and the server is not told
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def cut(self):
        self.dead = True
        for end in (self.client, self.server):
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards from ``.port`` to ``port`` from the moment it is made, until ``close()`` or the end of ``with``."""

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        self.connections = 0  # how many clients have come, refused ones too
        self._changed = threading.Condition()  # guards everything below
        self._pairs = set()
        self._traps = []
        self._frozen = self._refusing = self._closed = False
        self._threads = []
        self._acceptor = self._start(self._listen)

    def redirect(self, port):
        """Forward new connections to another server, as an address that follows a failover does."""
        self._target = ("127.0.0.1", port)

    def cut(self):
        """Break all current connections."""
        with self._changed:
            for pair in self._pairs:
                pair.cut()
            self._changed.notify_all()

    def cut_clients(self):
        """Break the current connections for the clients alone, as an outage does that only they have noticed."""
        with self._changed:
            for pair in self._pairs:
                pair.orphaned = True
                with suppress(OSError):
                    pair.client.shutdown(socket.SHUT_RDWR)

    def freeze(self):
        """Pass nothing on, not even a hang-up, on current and new connections."""
        with self._changed:
            self._frozen = True

    def thaw(self):
        with self._changed:
            self._frozen = False
            self._changed.notify_all()

    def refuse(self):
        """Hang up on new connections. Current ones go on."""
        self._refusing = True

    def accept(self):
        self._refusing = False

    def cut_at(self, needle, *, deliver):
        """Cut the next connection whose client sends the needle, and return an event that is set then.

        With ``deliver`` the server gets it and the cut comes in place of the answer. Without, it never arrives.
        """
        trap = _Trap(needle, deliver, threading.Event())
        with self._changed:
            self._traps.append(trap)
        return trap.struck

    def close(self):
        if self._closed:
            return
        self._closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # wakes accept()
        self._acceptor.join()
        self._listener.close()
        self.cut()
        for thread in self._threads:
            thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start(self, target, *arguments):
        thread = threading.Thread(target=target, args=arguments, name=f"proxy-{self.port}", daemon=True)
        thread.start()
        return thread

    def _listen(self):
        while not self._closed:
            client, _ = self._listener.accept()
            try:
                if self._closed:
                    raise ConnectionRefusedError
                self.connections += 1
                if self._refusing:
                    raise ConnectionRefusedError
                pair = _Pair(client, socket.create_connection(self._target))
            except OSError:
                client.close()
                continue
            with self._changed:
                self._pairs.add(pair)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), self._start(self._serve, pair)]

    def _serve(self, pair):
        answers = self._start(self._pump, pair, pair.server, pair.client)
        self._pump(pair, pair.client, pair.server)
        answers.join()
        with self._changed:
            self._pairs.remove(pair)
        pair.client.close()
        pair.server.close()

    def _pump(self, pair, source, sink):
        tail = b""
        while True:
            try:
                block = source.recv(1 << 16)
            except OSError:
                block = b""
            with self._changed:
                self._changed.wait_for(lambda: pair.dead or not self._frozen)
                if pair.dead or (pair.orphaned and (source is pair.client or not block)):
                    return
                if pair.orphaned:
                    continue
                trap = self._spring(pair, tail, block) if source is pair.client else pair.doomed_by
                if trap is not None:
                    pair.cut()
                    trap.struck.set()
                    return
            tail = block[-_OVERLAP:]
            try:
                if not block:
                    sink.shutdown(socket.SHUT_WR)
                    return
                sink.sendall(block)
            except OSError:
                pair.cut()
                return

    def _spring(self, pair, tail, block):
        """The trap that cuts the connection now, if there is one."""
        for trap in self._traps:
            if trap.needle in tail[max(0, len(tail) + 1 - len(trap.needle)) :] + block:
                self._traps.remove(trap)
                if not trap.deliver:
                    return trap
                pair.doomed_by = trap
                break
        return None
