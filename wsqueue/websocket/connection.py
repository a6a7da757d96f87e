"""The ``ws`` that callbacks get: one connection, as its user sees it."""

from __future__ import annotations

import threading
from typing import Any

from wsqueue.core import checks
from wsqueue.core.deadline import Deadline
from wsqueue.errors import WSQueueError
from wsqueue.websocket import frames
from wsqueue.websocket.link import Disconnected, Link

SEND_TIMEOUT = 30.0


class Connection:
    """One connection of a :class:`WebSocketSource`. A reconnect makes a new one."""

    def __init__(self, link: Link, number: int, stopping: threading.Event, recv_timeout: float):
        #: 1 for the source's first connection, 2 for the next, and so on.
        self.number = number
        #: Yours, for whatever belongs to this connection alone. It starts empty.
        self.state: dict[Any, Any] = {}
        #: The one of ``subprotocols`` that the server chose, or None.
        self.subprotocol = link.subprotocol
        self._link = link
        self._stopping = stopping
        self._recv_timeout = recv_timeout
        self._up = False

    def __repr__(self) -> str:
        return f"<Connection {self.number}>"

    def send(self, data: object, timeout: float | None = SEND_TIMEOUT) -> None:
        """Send a str as text, bytes as binary, or any other value as JSON text. Any thread may.

        Returning means that the frame is queued. Raises :class:`ConnectError` if the connection has ended, or if
        the server leaves no room for the frame within ``timeout``.
        """
        deadline = Deadline(checks.optional_seconds("timeout", timeout, zero=True))
        self._link.send(frames.encode_message(data), deadline)

    def recv(self, timeout: float | None = None) -> str | bytes:
        """Inside ``on_connect``, take the next message, which then never reaches ``on_frame``.

        Raises :class:`TimeoutError` after ``timeout``, which is the source's ``connect_timeout`` unless given.
        """
        timeout = self._recv_timeout if timeout is None else checks.seconds("timeout", timeout, zero=True)
        if self._up or threading.current_thread() is not self._link.owner:
            raise WSQueueError("ws.recv() works only inside on_connect: later messages go to on_frame")
        deadline = Deadline(timeout)
        while not (ending := self._dismissal()):
            if batch := self._link.receive(1, 1, deadline.left()):
                return batch.messages[0]
            if deadline.passed:
                raise TimeoutError(f"ws.recv() got no message within {timeout:g} s")
        raise ending

    def reconnect(self) -> None:
        """End this connection, and have the source open another. No later frame of this one is seen."""
        self._link.abandon()

    def _dismissal(self) -> Disconnected | None:
        """Why our side no longer wants this connection, if it does not."""
        if self._stopping.is_set():
            return Disconnected("the source was stopped", frames.NORMAL)
        if self._link.abandoned:
            return Disconnected("a reconnect was asked for", frames.COMING_BACK)
        return None
