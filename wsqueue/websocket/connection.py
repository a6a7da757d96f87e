"""The ``ws`` that callbacks get: one connection, as its user sees it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from wsqueue.core import checks
from wsqueue.core.checks import Duration
from wsqueue.core.deadline import Deadline
from wsqueue.errors import ConnectError, WSQueueError
from wsqueue.websocket import encoding, frames
from wsqueue.websocket.driver import ProtocolDriver
from wsqueue.websocket.replies import Request

SEND_TIMEOUT = 30.0
REQUEST_TIMEOUT = 10.0


class Connection:
    """One connection of a :class:`WebSocketSource`. A reconnect makes a new one."""

    def __init__(self, driver: ProtocolDriver, number: int, recv_timeout: float):
        #: 1 for the source's first connection, 2 for the next, and so on.
        self.number = number
        #: Yours, for whatever belongs to this connection alone. It starts empty.
        self.state: dict[Any, Any] = {}
        #: The one of ``subprotocols`` that the server chose, or None.
        self.subprotocol = driver.subprotocol
        self._driver = driver
        self._recv_timeout = recv_timeout

    def __repr__(self) -> str:
        return f"<Connection {self.number}>"

    def send(self, data: object, timeout: Duration | None = SEND_TIMEOUT) -> None:
        """Send a str as text, bytes as binary, or any other value as JSON text. Any thread may.

        Returning means that the frame is queued. Raises :class:`ConnectError` if the connection has ended, or if
        the server leaves no room for the frame within ``timeout``.
        """
        seconds = SEND_TIMEOUT if timeout is SEND_TIMEOUT else checks.optional_seconds("timeout", timeout, zero=True)
        self._driver.send(encoding.encode_message(data), seconds)

    def request(
        self, frame: object, match: Callable[[Any], object], timeout: Duration | None = REQUEST_TIMEOUT
    ) -> str | bytes:
        """Send ``frame``, and return the first message for which ``match(data)`` is true. Any thread may.

        That message is no item, and all others flow on. Raises :class:`TimeoutError`, or :class:`ConnectError` when
        the connection ends.
        """
        timeout = checks.optional_seconds("timeout", timeout)
        request = Request(checks.function("match", match))
        self._driver.request(encoding.encode_message(frame), request, timeout)
        if request.reply is not None:
            return request.reply
        if request.done.is_set():
            raise ConnectError("the connection ended before the reply came") from request.match_error
        what = "no reply matched" if request.sent else "send_interval gave the request no turn"
        raise TimeoutError(f"{what} within {timeout:g} s") from request.match_error

    def recv(self, timeout: Duration | None = None) -> str | bytes:
        """Inside ``on_connect``, take the next message, which then never reaches ``on_frame``.

        Raises :class:`TimeoutError` after ``timeout``, which is the source's ``connect_timeout`` unless given.
        """
        timeout = self._recv_timeout if timeout is None else checks.seconds("timeout", timeout, zero=True)
        if self._driver.established or threading.get_ident() != self._driver.io_thread:
            raise WSQueueError("ws.recv() works only inside on_connect: later messages go to on_frame")
        deadline = Deadline(timeout)
        while not (ending := self._driver.local_ending()):
            if batch := self._driver.receive(1, 1, deadline.left()):
                message: frames.Data | frames.BadMessage = batch.messages[0]
                if isinstance(message, frames.BadMessage):
                    raise message.error
                return message
            if deadline.passed:
                raise TimeoutError(f"ws.recv() got no message within {timeout:g} s")
        raise ending

    def reconnect(self) -> None:
        """End this connection, and have the source open another. No later frame of this one is seen."""
        self._driver.request_reconnect()


class RedriveConnection(Connection):
    """The ``ws`` that ``on_frame`` gets with a redriven message, whose own connection is long gone."""

    def __init__(self) -> None:
        self.number = 0
        self.state = {}
        self.subprotocol = None

    def send(self, data: object, timeout: Duration | None = SEND_TIMEOUT) -> None:
        """A reply to an old message means nothing on another connection, so it is dropped."""

    def request(
        self, frame: object, match: Callable[[Any], object], timeout: Duration | None = REQUEST_TIMEOUT
    ) -> str | bytes:
        raise WSQueueError("on_frame made a request, but a redriven message has no connection")

    def recv(self, timeout: Duration | None = None) -> str | bytes:
        raise WSQueueError("ws.recv() works only inside on_connect: later messages go to on_frame")

    def reconnect(self) -> None:
        raise WSQueueError("on_frame asked for a reconnect, which cannot bring a redriven message back")
