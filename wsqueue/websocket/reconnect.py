"""A source's thread: connect, deliver, report how it ended, back off, and connect again."""

from __future__ import annotations

import logging
import threading
from contextlib import closing

from wsqueue.core.deadline import Deadline
from wsqueue.core.selector import Waker
from wsqueue.core.service import Run
from wsqueue.errors import ConnectError, Fatal, HandshakeError, RetriesExhausted
from wsqueue.events import Events
from wsqueue.websocket import address, frames
from wsqueue.websocket.address import Address
from wsqueue.websocket.buffer import ItemBuffer
from wsqueue.websocket.callbacks import call, requested_delay
from wsqueue.websocket.connection import Connection
from wsqueue.websocket.driver import ProtocolDriver
from wsqueue.websocket.handshake import is_configuration_error, open_connection, retry_after
from wsqueue.websocket.protocol import ConnectionEnded
from wsqueue.websocket.receiver import Receiver, SourceCounters
from wsqueue.websocket.settings import SourceSettings
from wsqueue.websocket.transport import ConnectAborted, Transport

log = logging.getLogger(__name__)

#: A connection that stayed up this long resets the backoff. A server that accepts and hangs up at once does not.
STABLE_AFTER = 10.0
_CLOSE_LIMIT = 10.0


class ReconnectLoop(Run):
    def __init__(self, settings: SourceSettings, buffer: ItemBuffer, counters: SourceCounters, events: Events):
        super().__init__(settings.name)
        self.connection: Connection | None = None  # from the upgrade until the close
        self._driver: ProtocolDriver | None = None  # from the upgrade until after the close
        self._settings = settings
        self._buffer = buffer
        self._counters = counters
        self._events = events
        self._waker = Waker()
        self._failed_attempts = 0  # attempts that have ended since a connection was last stable
        buffer.begin(self)

    @property
    def established(self) -> Connection | None:
        """The current connection, if its on_connect has finished."""
        ws, driver = self.connection, self._driver
        return ws if driver is not None and driver.established and ws is self.connection else None

    def wake(self) -> None:
        self._waker.wake()

    def left(self) -> str:
        return f"a callback or a reader is still at work, and {self._buffer.fill()[0]} items are unread"

    def join(self, deadline: Deadline) -> bool:
        driver = self._driver
        if self._buffer.locked_by_this_thread() or (driver is not None and driver.locked_by_this_thread()):
            return False  # a signal handler has interrupted a read or a send, and the run needs that lock to end
        reader = self._buffer.reader
        is_reader = reader is not None and threading.current_thread() in reader.threads
        if is_reader and self.connection is not None and not self._buffer.settled(self):
            return False  # the run is waiting for the calling thread
        return super().join(deadline)

    def work(self) -> None:
        try:
            while self._wait_until_may_connect():
                with closing(Transport(self._waker, self.stopping)) as transport:
                    error = self._attempt(transport)
                if self.stopping.is_set():
                    if cause := _callback_error(error):
                        log.warning("%s: %s", self.name, error, exc_info=cause)
                    break
                self._back_off(error)
        except ConnectAborted:
            pass
        except BaseException as error:
            self.fail(error)  # before the buffer's end(), so that readers find the error
        finally:
            self._buffer.end(self)
            self._waker.close()

    def _wait_until_may_connect(self) -> bool:
        """Wait for an earlier run's last items, and for the reader if it asked for that. Returns False on a stop."""
        while not self.stopping.is_set():
            reader = self._buffer.reader
            settle = reader is not None and reader.settle_before_connect
            if self._buffer.vacant(self) and (not settle or self._buffer.settled(self)):
                return True
            self._waker.wait(threading.TIMEOUT_MAX)
        return False

    def _back_off(self, error: ConnectError) -> None:
        """Wait for the next attempt, or raise the fatal error if there is to be none."""
        if not self._counters.connections and not isinstance(error, ConnectionEnded) and is_configuration_error(error):
            raise error
        self._failed_attempts += 1
        retries = self._settings.max_retries
        if retries is not None and self._failed_attempts > retries:
            raise RetriesExhausted(f"{self.name} has used up max_retries ({retries}): {error}") from error
        wait = max(self._settings.backoff(self._failed_attempts), requested_delay(_callback_error(error)) or 0)
        if isinstance(error, HandshakeError):
            wait = max(wait, retry_after(error.headers))
        level = logging.INFO if _close_code(error) in (frames.NORMAL, frames.RECONNECTING) else logging.WARNING
        log.log(level, "%s: %s; connecting again in %.1f s", self.name, error, wait, exc_info=_callback_error(error))
        self.stopping.wait(wait)

    def _attempt(self, transport: Transport) -> ConnectError:
        """Open and run one connection, and return how it ended."""
        try:
            target, headers, proxy = self._prepare()
            upgrade = open_connection(transport, target, headers, proxy, self._settings)
            reader = self._buffer.reader
            driver = ProtocolDriver(transport, upgrade, self._settings, tolerant=bool(reader and reader.for_ingest))
            if not self._buffer.occupy(self):
                raise ConnectAborted
            self._driver = driver
            self._counters.upgrades += 1
            ws = Connection(driver, self._counters.upgrades, self._settings.connect_timeout)
            self.connection = ws
            self._receive(ws, driver, target)
            ending: ConnectError | None = driver.local_ending()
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

    def _receive(self, ws: Connection, driver: ProtocolDriver, target: Address) -> None:
        if self._settings.on_connect is not None:
            call("on_connect", self._settings.on_connect, ws)
            if driver.reconnect_requested:
                return
        driver.established = True
        self._counters.connections += 1
        log.info("%s is connected to %s", self.name, target)
        self._emit("success", url=str(target))
        self._emit("status", value=1)
        stable = Deadline(STABLE_AFTER)
        try:
            Receiver(self, ws, driver, self._buffer, self._settings, self._counters, self._events).run()
        finally:
            if stable.passed:
                self._failed_attempts = 0

    def _conclude(self, ending: BaseException) -> None:
        """Close the connection if one was opened, and report the attempt's end."""
        driver, self.connection = self._driver, None
        code = _close_code(ending)
        reason = str(ending) if isinstance(ending, ConnectError) else f"the source ended with {type(ending).__name__}"
        if setting := _timed_out(ending):
            self._counters.timeouts += 1
            self._emit("timeout", reason=reason, setting=setting)
        if driver is not None and driver.established:
            self._counters.disconnects += 1
            self._emit("disconnected", reason=reason, code=code)
            self._emit("status", value=0)
        elif not self.stopping.is_set():
            self._counters.failures += 1
            status = ending.status if isinstance(ending, HandshakeError) else None
            self._emit("failure", reason=reason, code=code if driver else None, status=status)
        if driver is not None:
            # Use at most half of the time that a stop has left, so that a slow close does not make the stop late.
            driver.close(code, Deadline(self.deadline.left(2 * _CLOSE_LIMIT) / 2))
        self._driver = None

    def _emit(self, event: str, **data: object) -> None:
        self._events.emit(f"{self.name}.connection.{event}", **data)


def _close_code(ending: BaseException) -> int:
    if isinstance(ending, ConnectionEnded):
        return ending.code
    if isinstance(ending, Fatal):
        return frames.NORMAL
    return frames.ABNORMAL if isinstance(ending, ConnectError) else frames.INTERNAL_ERROR


def _callback_error(ending: ConnectError) -> BaseException | None:
    return ending.__cause__ if isinstance(ending, ConnectionEnded) else None


def _timed_out(ending: BaseException) -> str | None:
    """The setting whose time ran out, if that is what happened."""
    if isinstance(ending, ConnectionEnded):
        return ending.timeout
    return "connect_timeout" if isinstance(ending.__cause__, TimeoutError) else None
