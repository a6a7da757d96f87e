"""A source's thread: connect, deliver, report how it ended, back off, and connect again."""

from __future__ import annotations

import logging
import threading
from contextlib import closing
from typing import Any

from wsqueue.core.deadline import Deadline
from wsqueue.core.service import Run
from wsqueue.errors import ConnectError, Fatal, HandshakeError, RetriesExhausted
from wsqueue.events import Events
from wsqueue.websocket import address, frames
from wsqueue.websocket.address import Address
from wsqueue.websocket.buffer import Buffer
from wsqueue.websocket.connection import Connection
from wsqueue.websocket.handshake import open_connection, points_to_a_setting, retry_after
from wsqueue.websocket.link import Disconnected, Link
from wsqueue.websocket.pump import Counters, Pump, call
from wsqueue.websocket.settings import Settings
from wsqueue.websocket.wire import Alarm, Stopped, Wire

log = logging.getLogger(__name__)

#: A connection that stayed up this long resets the backoff. A server that accepts and hangs up at once does not.
STABLE_AFTER = 10.0
_CLOSE_LIMIT = 10.0


class Attempts(Run):
    def __init__(self, settings: Settings, buffer: Buffer, counters: Counters, events: Events):
        super().__init__(settings.name)
        self.connection: Connection | None = None  # from the upgrade until the close
        self._link: Link | None = None  # from the upgrade until after the close
        self._settings = settings
        self._buffer = buffer
        self._counters = counters
        self._events = events
        self._alarm = Alarm()
        self._in_a_row = 0  # attempts that have ended since a connection was last stable
        buffer.begin(self)

    def wake(self) -> None:
        self._alarm.ring()

    def left(self) -> str:
        return f"a callback or a reader is still at work, and {self._buffer.fill()[0]} items are unread"

    def join(self, deadline: Deadline) -> bool:
        if _holding(self._buffer.mutex) or (self._link is not None and _holding(self._link._room)):
            return False  # a signal handler has interrupted a read or a send, and the run needs that lock to end
        reader = self._buffer.reader
        mine = reader is not None and threading.current_thread() in reader.threads
        if mine and self.connection is not None and not self._buffer.settled(self):
            return False  # the run waits for this very thread
        return super().join(deadline)

    def work(self) -> None:
        try:
            while self._await_turn():
                with closing(Wire(self._alarm, self.stopping)) as wire:
                    error = self._attempt(wire)
                if self.stopping.is_set():
                    if cause := _callback_error(error):
                        log.warning("%s: %s", self.name, error, exc_info=cause)
                    break
                self._back_off(error)
        except Stopped:
            pass
        except BaseException as error:
            self.fail(error)  # before the end, so that readers find it
        finally:
            self._buffer.end(self)
            self._alarm.close()

    def _await_turn(self) -> bool:
        """Let an earlier run add its last items, and a reader that asked for it catch up. Returns False on a stop."""
        while not self.stopping.is_set():
            reader = self._buffer.reader
            settle = reader is not None and reader.settle_before_connect
            if self._buffer.vacant(self) and (not settle or self._buffer.settled(self)):
                return True
            self._alarm.wait(threading.TIMEOUT_MAX)
        return False

    def _back_off(self, error: ConnectError) -> None:
        """Wait for the next attempt, or raise the fatal error if there is to be none."""
        if not self._counters.connections and not isinstance(error, Disconnected) and points_to_a_setting(error):
            raise error
        self._in_a_row += 1
        retries = self._settings.max_retries
        if retries is not None and self._in_a_row > retries:
            raise RetriesExhausted(f"{self.name} has used up max_retries ({retries}): {error}") from error
        wait = self._settings.backoff(self._in_a_row)
        if isinstance(error, HandshakeError):
            wait = max(wait, retry_after(error.headers))
        level = logging.INFO if _close_code(error) in (frames.NORMAL, frames.COMING_BACK) else logging.WARNING
        log.log(level, "%s: %s; connecting again in %.1f s", self.name, error, wait, exc_info=_callback_error(error))
        self.stopping.wait(wait)

    def _attempt(self, wire: Wire) -> ConnectError:
        """Live through one connection, and return how it ended."""
        try:
            target, headers, proxy = self._prepare()
            link = Link(wire, open_connection(wire, target, headers, proxy, self._settings), self._settings)
            if not self._buffer.occupy(self):
                raise Stopped
            self._link = link
            self._counters.upgrades += 1
            ws = Connection(link, self._counters.upgrades, self.stopping, self._settings.connect_timeout)
            self.connection = ws
            self._use(ws, target)
            ending: ConnectError | None = ws._dismissal()
            assert ending is not None
        except ConnectError as error:
            ending = error
        except BaseException as error:
            self._conclude(error)
            raise
        self._conclude(ending)
        return ending

    def _prepare(self) -> tuple[Address, list[tuple[str, str]], Address | None]:
        """Ask for this attempt's URL and headers."""
        url, headers, proxy = self._settings.url, self._settings.headers, self._settings.proxy
        asked_url = call("url", url) if callable(url) else None
        asked_headers = call("headers", headers) if callable(headers) else None
        try:
            target = address.parse_url(asked_url) if callable(url) else url
            pairs = address.parse_headers(asked_headers) if callable(headers) else headers
            return target, pairs, address.environment_proxy(target) if proxy is True else proxy or None
        except (TypeError, ValueError) as error:
            raise ConnectError(f"{self.name} cannot connect: {error}") from error

    def _use(self, ws: Connection, target: Address) -> None:
        if self._settings.on_connect is not None:
            call("on_connect", self._settings.on_connect, ws)
            if ws._link.abandoned:
                return
        ws._up = True
        self._counters.connections += 1
        log.info("%s is connected to %s", self.name, target)
        self._emit("success", url=str(target))
        self._emit("status", value=1)
        stable = Deadline(STABLE_AFTER)
        try:
            Pump(self, ws, self._buffer, self._settings, self._counters).run()
        finally:
            if stable.passed:
                self._in_a_row = 0

    def _conclude(self, ending: BaseException) -> None:
        """Close the connection if one was opened, and report the attempt's end."""
        ws, self.connection = self.connection, None
        code = _close_code(ending)
        reason = str(ending) if isinstance(ending, ConnectError) else f"the source ended with {type(ending).__name__}"
        if setting := _timed_out(ending):
            self._counters.timeouts += 1
            self._emit("timeout", reason=reason, setting=setting)
        if ws is not None and ws._up:
            self._counters.disconnects += 1
            self._emit("disconnected", reason=reason, code=code)
            self._emit("status", value=0)
        elif not self.stopping.is_set():
            self._counters.failures += 1
            status = ending.status if isinstance(ending, HandshakeError) else None
            self._emit("failure", reason=reason, code=code if ws else None, status=status)
        if ws is not None:
            # Half of what a stop has left, so that a slow goodbye does not make it late.
            ws._link.close(code, Deadline(self.deadline.left(2 * _CLOSE_LIMIT) / 2))
        self._link = None

    def _emit(self, event: str, **data: object) -> None:
        self._events.emit(f"{self.name}.connection.{event}", **data)


def _holding(lock: Any) -> bool:
    """Whether this thread holds the reentrant lock, or the condition's."""
    return bool(lock._is_owned())


def _close_code(ending: BaseException) -> int:
    if isinstance(ending, Disconnected):
        return ending.code
    if isinstance(ending, Fatal):
        return frames.NORMAL
    return frames.ABNORMAL if isinstance(ending, ConnectError) else frames.INTERNAL_ERROR


def _callback_error(ending: ConnectError) -> BaseException | None:
    return ending.__cause__ if isinstance(ending, Disconnected) else None


def _timed_out(ending: BaseException) -> str | None:
    """The setting whose time ran out, if that is what happened."""
    if isinstance(ending, Disconnected):
        return ending.timeout
    return "connect_timeout" if isinstance(ending.__cause__, TimeoutError) else None
