"""WebSocketSource: a feed as an iterator that outlives its connections."""

from __future__ import annotations

import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, Literal

from wsqueue.backoff import Backoff, BackoffArgument, retry_delay
from wsqueue.core import checks, fork, frontend
from wsqueue.core.checks import Duration
from wsqueue.core.deadline import Deadline
from wsqueue.core.service import Service
from wsqueue.errors import ConnectError, SourceClosed, WSQueueError
from wsqueue.websocket import address, encoding, frames, sharing
from wsqueue.websocket.address import Headers
from wsqueue.websocket.buffer import ItemBuffer
from wsqueue.websocket.connection import REQUEST_TIMEOUT, SEND_TIMEOUT, Connection
from wsqueue.websocket.overlap import HoldLimits
from wsqueue.websocket.reader import BufferReader
from wsqueue.websocket.reconnect import ReconnectLoop
from wsqueue.websocket.report import SourceCounters, SourceReporter
from wsqueue.websocket.settings import SourceSettings
from wsqueue.websocket.subscriptions import Subscription, Subscriptions
from wsqueue.websocket.writer import SendRefused

_MIB = 1024 * 1024
# A rotation or a standby holds up to this many times buffer_size, because it must keep seconds of the feed.
_HELD_BUFFERS = 10
_BACKOFF = Backoff()
_NEVER = Deadline(None)


class WebSocketSource(Service):
    """Reads a WebSocket feed on a thread of its own, reconnects whenever it must, and buffers the items for you.

    :param url: A ``ws://`` or ``wss://`` URL, or a callable that is asked for one before every attempt.
    :param headers: A dict or pairs, or a callable that is asked for them before every attempt.
    :param on_connect: Called with the :class:`Connection` after every upgrade, to log in and subscribe.
    :param on_frame: Called with each message and the connection. Returns a list of items or None, or yields items.
    :param item_id: Gives the id of an item's event, or None for an item that has no identity. Each event comes once.
    :param rotate_after: The age at which a connection is replaced without a gap. It needs ``item_id``.
    :param overlap: For how long a rotation keeps both connections, once the new one is subscribed.
    :param send_interval: The least time between a connection's outgoing messages, other than heartbeats.
    :param heartbeat: A message to send every ``heartbeat_interval``, or a callable that makes one.
    :param ping_interval: The silence after which a ping is sent, or None for no pings.
    :param ping_timeout: The further silence after which the connection is dropped, or None for never.
    :param idle_timeout: The time without a message after which even a connection that answers pings is dropped.
    :param connect_timeout: The time for everything from the name's look-up to the upgrade.
    :param backoff: The wait between attempts: seconds, a :class:`Backoff`, or a callable of the attempt.
    :param max_retries: How many retries in a row end the source with :class:`RetriesExhausted`.
    :param buffer_size: The most items that wait to be read.
    :param buffer_bytes: The most memory for the messages that they came from.
    :param overflow: With a full buffer, ``"block"`` stops reading and ``"drop_oldest"`` makes room.
    :param max_message_size: The bytes, after inflating, above which a message fails its connection. Under an
        :class:`Ingest` it is a dead letter instead.
    :param ssl_context: For a private CA or a client certificate. By default the system's CAs verify the server.
    :param subprotocols: The subprotocols to offer.
    :param proxy: An ``http://`` proxy's URL, True for the environment's, or None for none.
    :param compression: Whether to offer permessage-deflate.
    :param name: Starts the names of the events, and names the source in logs and errors.
    """

    latest_run: ReconnectLoop | None

    def __init__(
        self,
        url: str | Callable[[], str],
        *,
        headers: Headers | Callable[[], Headers | None] | None = None,
        on_connect: Callable[[Connection], object] | None = None,
        on_frame: Callable[[Any, Connection], list[Any] | Iterator[Any] | None] | None = None,
        item_id: Callable[[Any], object] | None = None,
        rotate_after: Duration | None = None,
        overlap: Duration = 5,
        send_interval: Duration = 0,
        heartbeat: object = None,
        heartbeat_interval: Duration = 20,
        ping_interval: Duration | None = 20,
        ping_timeout: Duration | None = 20,
        idle_timeout: Duration | None = None,
        connect_timeout: Duration = 10,
        backoff: BackoffArgument = _BACKOFF,
        max_retries: int | None = None,
        buffer_size: int = 10_000,
        buffer_bytes: int = 64 * _MIB,
        overflow: Literal["block", "drop_oldest"] = "block",
        max_message_size: int = 32 * _MIB,
        ssl_context: ssl.SSLContext | None = None,
        subprotocols: Iterable[str] = (),
        proxy: str | bool | None = True,
        compression: bool = True,
        name: str = "websocket",
    ):
        self.name = checks.name("name", name)
        self.overflow = checks.choice("overflow", overflow, ("block", "drop_oldest"))
        self._limits = checks.integer("buffer_size", buffer_size), checks.integer("buffer_bytes", buffer_bytes)
        self._settings = SourceSettings(
            name=self.name,
            url=checks.function("url", url) if callable(url) else address.parse_url(url),
            headers=checks.function("headers", headers) if callable(headers) else address.parse_headers(headers),
            on_connect=checks.optional_function("on_connect", on_connect),
            on_frame=checks.optional_function("on_frame", on_frame),
            heartbeat=_heartbeat(heartbeat),
            heartbeat_interval=checks.seconds("heartbeat_interval", heartbeat_interval),
            ping_interval=checks.optional_seconds("ping_interval", ping_interval),
            ping_timeout=checks.optional_seconds("ping_timeout", ping_timeout),
            idle_timeout=checks.optional_seconds("idle_timeout", idle_timeout),
            connect_timeout=checks.seconds("connect_timeout", connect_timeout),
            backoff=retry_delay(backoff, _BACKOFF),
            max_retries=checks.optional_integer("max_retries", max_retries, least=0),
            max_message_size=checks.integer("max_message_size", max_message_size),
            ssl_context=None if ssl_context is None else checks.instance("ssl_context", ssl_context, ssl.SSLContext),
            subprotocols=_subprotocols(subprotocols),
            proxy=bool(proxy) if proxy is None or isinstance(proxy, bool) else address.parse_proxy(proxy),
            compression=checks.instance("compression", compression, bool),
            send_interval=checks.seconds("send_interval", send_interval, zero=True),
            item_id=checks.optional_function("item_id", item_id),
            rotate_after=checks.optional_seconds("rotate_after", rotate_after),
            overlap=checks.seconds("overlap", overlap, zero=True),
            hold_limits=HoldLimits(_HELD_BUFFERS * buffer_size, buffer_bytes),
            subscriptions=Subscriptions(),
        )
        if rotate_after is not None and item_id is None:
            raise ValueError("rotate_after needs item_id, to recognise the events that come on both connections")
        self.item_id = item_id
        self.overlap = self._settings.overlap
        self.hold_limits = self._settings.hold_limits
        self._valid_timeout: Duration | None = None  # the latest that get() was given
        self._reset()
        super().__init__()

    def _reset(self) -> None:
        self._buffer = ItemBuffer(self.name, *self._limits, drop_oldest=self.overflow == "drop_oldest")
        self._counters = SourceCounters()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._reset()  # what was buffered is the parent's to read

    def _new_run(self) -> ReconnectLoop:
        return ReconnectLoop(self._settings, self._buffer, SourceReporter(self.name, self._counters, self.events))

    def __repr__(self) -> str:
        url = self._settings.url
        return f"<WebSocketSource {self.name!r}{'' if callable(url) else f' {url}'}>"

    def __iter__(self) -> Iterator[Any]:
        """The items as they come, until the source ends. Leaving the loop early loses none."""
        return sharing.chained(self._next_items)

    def _next_items(self) -> Iterator[Any] | None:
        fork.notice()
        try:
            return self._buffer.next_items(_NEVER)
        except SourceClosed:
            return None

    def get(self, timeout: Duration | None = None) -> Any:
        """The next item.

        Raises :class:`queue.Empty` after ``timeout``. Once the source has ended and its buffer is empty, raises its
        fatal error or :class:`SourceClosed`.
        """
        fork.notice()
        if timeout is self._valid_timeout:  # checking it again would take longer than all the rest
            for item in self._buffer.head:
                return item
        deadline, self._valid_timeout = _deadline(timeout), timeout
        while True:
            for item in self._buffer.next_items(deadline):
                return item

    def get_batch(self, limit: int, timeout: Duration | None = None) -> list[Any]:
        """Up to ``limit`` items, as soon as there is one. Raises as :meth:`get` does."""
        deadline = _deadline(timeout)
        return self._buffer.take(1, checks.integer("limit", limit), deadline, nullcontext())

    def take(self, n: int, timeout: Duration | None = None) -> list[Any]:
        """The next ``n`` items, or fewer if the timeout or the end comes first. With none, raises as :meth:`get` does.

        They stay in the buffer during the wait, so an interrupt loses none. The buffer grows to hold them.
        """
        deadline = _deadline(timeout)
        waiting = frontend.current.waiting_for_items(lambda: self._buffer.fill()[0], checks.integer("n", n))
        return self._buffer.take(n, n, deadline, waiting)

    @property
    def connected(self) -> bool:
        """Whether a connection is up, with its ``on_connect`` done."""
        fork.notice()
        return self.latest_run is not None and self.latest_run.established is not None

    def send(self, data: object, timeout: Duration | None = SEND_TIMEOUT) -> None:
        """:meth:`Connection.send` on the connection that is up. Raises :class:`ConnectError` if there is none."""
        ws = self._connection()
        try:
            ws.send(data, timeout)
        except SendRefused:
            if self._connection() is ws:
                raise
            self.send(data, timeout)  # a rotation has replaced the connection just now

    def request(
        self, frame: object, match: Callable[[Any], object], timeout: Duration | None = REQUEST_TIMEOUT
    ) -> str | bytes:
        """:meth:`Connection.request` on the connection that is up. Raises :class:`ConnectError` if there is none."""
        ws = self._connection()
        try:
            return ws.request(frame, match, timeout)
        except SendRefused:
            if self._connection() is ws:
                raise
            return self.request(frame, match, timeout)

    def _connection(self) -> Connection:
        fork.notice()
        if (run := self.latest_run) is None or (ws := run.connection_for_sending()) is None:
            raise ConnectError(f"{self.name} cannot send: it is not connected (send logins from on_connect)")
        return ws

    def subscribe(self, name: str, frame: object, *, unsubscribe: object = None) -> None:
        """Send ``frame`` now if there is a connection, and after every ``on_connect``. It does not wait.

        ``unsubscribe`` is the frame that ends the subscription. Another frame under the same name replaces it.
        """
        ending = None if unsubscribe is None else _message("unsubscribe", unsubscribe)
        fork.notice()
        self._settings.subscriptions.change(checks.name("name", name), Subscription(_message("frame", frame), ending))

    def unsubscribe(self, name: str) -> None:
        """Forget the subscription, if there is one, and send its ``unsubscribe`` frame where it had been sent."""
        fork.notice()
        self._settings.subscriptions.change(checks.name("name", name), None)

    def reconnect(self) -> None:
        """End the current connection, if there is one, and open another after the backoff."""
        fork.notice()
        if self.latest_run is not None:
            self.latest_run.reconnect()

    def rotate(self) -> None:
        """Begin to replace the connection without a gap, unless there is none or that has begun. It does not wait."""
        if self.item_id is None:
            raise WSQueueError("rotate() needs item_id, to recognise the events that come on both connections")
        fork.notice()
        if self.latest_run is not None:
            self.latest_run.rotate()

    def stats(self) -> dict[str, Any]:
        """The source's statistics, as a flat dict."""
        connected = self.connected
        counters, buffer = self._counters, self._buffer
        count, size = buffer.fill()
        return {
            "connected": connected,
            "connections": counters.connections,
            "disconnects": counters.disconnects,
            "failures": counters.failures,
            "timeouts": counters.timeouts,
            "rotations": counters.rotations,
            "failed_rotations": counters.failed_rotations,
            "gaps": counters.gaps,
            "messages": counters.messages,
            "bad_messages": counters.bad_messages,
            "items": buffer.added,
            "dropped": buffer.dropped,
            "buffered": count,
            "buffered_bytes": size,
            "last_message_age": None if counters.last_message is None else time.monotonic() - counters.last_message,
        }

    def attach_reader(self, *, settle_before_connect: bool, for_ingest: bool = False) -> BufferReader:
        """For wsqueue's own use: attach the Ingest or Processor that owns this source, before it starts it."""
        if self.running and self._buffer.reader is not None:
            raise WSQueueError(f"{self.name} is being read by another Ingest or Processor: give each its own source")
        return BufferReader(
            self._buffer,
            self._ask_to_stop,
            self._settings.on_frame,
            settle_before_connect=settle_before_connect,
            for_ingest=for_ingest,
        )

    def _ask_to_stop(self, deadline: Deadline) -> None:
        if self.latest_run is not None:
            self.latest_run.ask_to_stop(deadline)


def _deadline(timeout: Duration | None) -> Deadline:
    fork.notice()
    return _NEVER if timeout is None else Deadline(checks.seconds("timeout", timeout, zero=True))


def _message(argument: str, data: object) -> frames.Data:
    """Check and serialise the data now, so that later changes to it have no effect."""
    try:
        encoding.encode_message(message := encoding.as_message(data))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{argument} must be text, bytes or a JSON value: {error}") from None
    return message


def _heartbeat(heartbeat: object) -> Callable[[], object] | None:
    if heartbeat is None or callable(heartbeat):
        return checks.optional_function("heartbeat", heartbeat)
    try:
        encoding.encode_message(heartbeat)
    except (TypeError, ValueError) as error:
        raise type(error)(f"heartbeat must be text, bytes, a JSON value or a callable: {error}") from None
    return lambda: heartbeat


def _subprotocols(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, (str, bytes)) or not isinstance(names, Iterable):
        raise TypeError(f"subprotocols must be a list of names, not {type(names).__name__}")
    names = tuple(names)
    if not all(isinstance(name, str) and address.TOKEN.fullmatch(name) for name in names):
        raise ValueError("each of subprotocols must be a str without spaces, commas or other separators")
    return names
