"""A source's thread: connect, deliver, report how it ended, back off, and connect again.

A rotation runs the same loop on a second thread. The thread whose attempt ends up as the current one goes on, and the
other ends.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
from contextlib import closing, suppress
from functools import partial

from wsqueue.core.deadline import Deadline
from wsqueue.core.selector import Waker
from wsqueue.core.service import Run
from wsqueue.errors import ConnectError, Fatal, HandshakeError, RetriesExhausted
from wsqueue.websocket import address, frames
from wsqueue.websocket.address import Address
from wsqueue.websocket.buffer import ItemBuffer
from wsqueue.websocket.callbacks import call, requested_delay
from wsqueue.websocket.chunk import Coverage
from wsqueue.websocket.connection import Connection
from wsqueue.websocket.driver import ProtocolDriver
from wsqueue.websocket.handshake import is_configuration_error, open_connection, retry_after
from wsqueue.websocket.lag import READ_AHEAD
from wsqueue.websocket.protocol import ConnectionEnded
from wsqueue.websocket.receiver import Receiver
from wsqueue.websocket.report import SourceReporter
from wsqueue.websocket.rotation import TICK, ConnectAttempt, Role, Rotator
from wsqueue.websocket.settings import SourceSettings
from wsqueue.websocket.transport import ConnectAborted, Transport

log = logging.getLogger(__name__)

#: A connection that stayed up this long resets the backoff. A server that accepts and hangs up at once does not.
STABLE_AFTER = 10.0
_CLOSE_LIMIT = 10.0
# A standby waits at least this long between attempts, and longer after a connection that was short-lived. That keeps
# its attempts apart from the leader's, so the ingest can tell a feed that allows only one connection from an outage.
_STANDBY_WAIT, _UNWELCOME_STANDBY_WAIT, _SHORT_LIVED = 1.0, 3.0, 2.0
_RETIRE_LIMIT = 60.0  # how long a connection that was replaced stays open for its replies


class ReconnectLoop(Run):
    def __init__(self, settings: SourceSettings, buffer: ItemBuffer, report: SourceReporter):
        super().__init__(settings.name)
        self._settings = settings
        self._buffer = buffer
        self._report = report
        self._counters = report.counters
        self._rotator = Rotator(self, settings, buffer, report, self._start_candidate)
        # The attempt of each of the run's threads, by its waker. Changed and copied in single operations.
        self._attempts = {self._rotator.current.waker: self._rotator.current}
        self._failed_attempts = 0  # attempts that have ended since a connection was last stable
        self._began_as_standby = self._standing_by()  # then a refusal may mean that another process has connected
        buffer.begin(self)

    @property
    def established(self) -> Connection | None:
        """The current connection, if its on_connect has finished."""
        return self._rotator.current.established

    def connection_for_sending(self) -> Connection | None:
        """As :attr:`established`, but during a rotation a callback gets the connection that it was called for."""
        candidate = self._rotator.candidate
        if candidate is not None and candidate.thread is threading.current_thread():
            return candidate.established
        return self._rotator.current.established

    def reconnect(self) -> None:
        for attempt in (self._rotator.candidate, self._rotator.current):
            if attempt is not None and (ws := attempt.ws):
                ws.reconnect()

    def rotate(self) -> None:
        if (attempt := self._rotator.current).ws is not None:
            attempt.rotation_requested = True
            attempt.waker.wake()

    def wake(self) -> None:
        for waker in self._attempts.copy():
            waker.wake()

    def left(self) -> str:
        return f"a callback or a reader is still at work, and {self._buffer.fill()[0]} items are unread"

    def join(self, deadline: Deadline) -> bool:
        writers = [driver.writer for attempt in self._attempts.copy().values() if (driver := attempt.driver)]
        if self._buffer.locked_by_this_thread() or any(writer.locked_by_this_thread() for writer in writers):
            return False  # a signal handler has interrupted a read or a send, and the run needs that lock to end
        reader = self._buffer.reader
        is_reader = reader is not None and threading.current_thread() in reader.threads
        if is_reader and self._rotator.current.ws is not None and not self._buffer.settled(self):
            return False  # the run is waiting for the calling thread
        return super().join(deadline)

    def work(self) -> None:
        self._serve(self._rotator.current)

    def _start_candidate(self, attempt: ConnectAttempt) -> None:
        self._attempts[attempt.waker] = attempt
        self.spawn("rotation", partial(self._serve, attempt))

    def _serve(self, attempt: ConnectAttempt) -> None:
        waker = attempt.waker
        try:
            while attempt.role is Role.CANDIDATE or self._wait_until_may_connect(waker):
                attempt.thread = threading.current_thread()
                standing_by = self._standing_by()
                with closing(Transport(waker, self.stopping)) as transport:
                    error = self._attempt(attempt, transport)
                if attempt.role is not Role.CURRENT:
                    break
                if self.stopping.is_set():
                    if cause := _callback_error(error):
                        log.warning("%s: %s", self.name, error, exc_info=cause)
                    break
                if standing_by and (self._standing_by() or attempt.coverage is None):
                    self._back_off_as_standby(error, attempt.coverage)
                else:
                    self._back_off(error)
                attempt = self._attempts[waker] = self._rotator.renew()
        except ConnectAborted:
            pass
        except BaseException as error:
            self.fail(error)  # before the buffer's end(), so that readers find the error
        finally:
            self._rotator.withdraw(attempt)
            if attempt.role is Role.CURRENT:
                self._buffer.end(self)
            del self._attempts[waker]
            waker.close()

    def _wait_until_may_connect(self, waker: Waker) -> bool:
        """Wait for an earlier run's last items, and for the reader if it asked for that. Returns False on a stop."""
        while not self.stopping.is_set():
            reader = self._buffer.reader
            settle = reader is not None and reader.settle_before_connect
            if self._buffer.may_produce(self) and (not settle or self._buffer.settled(self)):
                return True
            waker.wait(threading.TIMEOUT_MAX)
        return False

    def _back_off(self, error: ConnectError) -> None:
        """Wait for the next attempt, or raise the fatal error if there is to be none."""
        first = not self._counters.connections and not self._began_as_standby
        if first and not isinstance(error, ConnectionEnded) and is_configuration_error(error):
            raise error
        self._failed_attempts += 1
        retries = self._settings.max_retries
        if retries is not None and self._failed_attempts > retries:
            raise RetriesExhausted(f"{self.name} has used up max_retries ({retries}): {error}") from error
        wait = max(self._settings.backoff(self._failed_attempts), _requested_wait(error))
        self._log_retry(error, wait)
        self.stopping.wait(wait)

    def _back_off_as_standby(self, error: ConnectError, coverage: Coverage | None) -> None:
        """The feed may be objecting to a second connection, so no failure is fatal. Getting the lead ends the wait."""
        self._failed_attempts += 1
        lasted = 0 if coverage is None else time.time() - coverage.opened
        requested = _requested_wait(error)
        least = _STANDBY_WAIT if lasted > _SHORT_LIVED else _UNWELCOME_STANDBY_WAIT
        wait = max(self._settings.backoff(self._failed_attempts), requested, least)
        self._log_retry(error, wait)
        due, allowed = Deadline(wait), Deadline(requested)
        while self._standing_by() and not due.passed and not self.stopping.wait(due.left(TICK)):
            pass
        if not self._standing_by():
            self._failed_attempts = 0
        self.stopping.wait(allowed.left())

    def _standing_by(self) -> bool:
        return (reader := self._buffer.reader) is not None and reader.standing_by

    def _log_retry(self, error: ConnectError, wait: float) -> None:
        level = logging.INFO if _close_code(error) in (frames.NORMAL, frames.RECONNECTING) else logging.WARNING
        log.log(level, "%s: %s; connecting again in %.1f s", self.name, error, wait, exc_info=_callback_error(error))

    def _attempt(self, attempt: ConnectAttempt, transport: Transport) -> ConnectError:
        """Open and run one connection, and return how it ended."""
        try:
            target, headers, proxy = self._prepare()
            upgrade = open_connection(transport, target, headers, proxy, self._settings)
            reader = self._buffer.reader
            driver = ProtocolDriver(transport, upgrade, self._settings, tolerant=bool(reader and reader.for_ingest))
            if attempt.role is Role.CURRENT and not self._buffer.become_producer(self):
                raise ConnectAborted
            attempt.driver, attempt.url = driver, str(target)
            self._counters.upgrades += 1
            attempt.ws = ws = Connection(driver, self._counters.upgrades, self._settings.connect_timeout)
            self._receive(attempt, ws, driver)
            ending: ConnectError | None = driver.local_ending()
            assert ending is not None
        except ConnectError as error:
            ending = error
        except BaseException as error:
            self._conclude(attempt, error)
            raise
        self._conclude(attempt, ending)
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

    def _receive(self, attempt: ConnectAttempt, ws: Connection, driver: ProtocolDriver) -> None:
        opened = time.time()
        if self._settings.on_connect is not None:
            call("on_connect", self._settings.on_connect, ws)
            if driver.reconnect_requested:
                return
        driver.established = True
        self._counters.connections += 1
        self._rotator.establish(attempt, Coverage(opened))
        driver.writer.start_subscribing(partial(self._rotator.subscribed, attempt))
        self._rotator.announce(attempt)
        stable = Deadline(STABLE_AFTER)
        try:
            Receiver(self, attempt, self._rotator, self._buffer, self._settings, self._report).run()
        finally:
            if attempt.role is Role.RETIRED or (stable.passed and attempt.role is Role.CURRENT):
                self._failed_attempts = 0
        if attempt.role is Role.RETIRED:
            self._await_replies(driver)

    def _await_replies(self, driver: ProtocolDriver) -> None:
        """A connection that was replaced finishes its sends and requests. Its other messages come on the new one."""
        limit = Deadline(_RETIRE_LIMIT)
        with suppress(ConnectionEnded):
            while not driver.writer.seal_if_idle() and not self.stopping.is_set() and not limit.passed:
                driver.receive(sys.maxsize, READ_AHEAD, TICK)

    def _conclude(self, attempt: ConnectAttempt, ending: BaseException) -> None:
        """Report the attempt's end, and close the connection if one was opened."""
        driver, code = attempt.driver, _close_code(ending)
        goes_on = isinstance(ending, ConnectError) and not self.stopping.is_set()
        reason = str(ending) if isinstance(ending, ConnectError) else f"the source ended with {type(ending).__name__}"
        withdrawn = self._rotator.withdraw(attempt, _requested_wait(ending))
        self._rotator.announce(attempt)  # in case it was promoted a moment ago
        attempt.ws = None
        if withdrawn and goes_on:
            self._report.rotation_failed(reason, _callback_error(ending))
        elif attempt.role is Role.CURRENT:
            if setting := _timed_out(ending):
                self._report.timed_out(reason, setting)
            if attempt.announced:
                self._report.disconnected(reason, code)
            elif not self.stopping.is_set():
                status = ending.status if isinstance(ending, HandshakeError) else None
                self._report.failed(reason, code if driver else None, status)
            self._rotator.finish(attempt, may_promote=goes_on)
            if attempt is not self._rotator.current:
                log.warning(
                    "%s: %s; the new connection takes over", self.name, reason, exc_info=_callback_error(ending)
                )
        if driver is not None:
            # Use at most half of the time that a stop has left, so that a slow close does not make the stop late.
            driver.close(code, Deadline(self.deadline.left(2 * _CLOSE_LIMIT) / 2))
            self._rotator.note_heard(attempt)
        attempt.driver = None


def _requested_wait(ending: BaseException) -> float:
    """The seconds that the server or a callback has asked to pass before the next attempt."""
    if isinstance(ending, HandshakeError):
        return retry_after(ending.headers)
    return requested_delay(_callback_error(ending)) or 0


def _close_code(ending: BaseException) -> int:
    if isinstance(ending, ConnectionEnded):
        return ending.code
    if isinstance(ending, Fatal):
        return frames.NORMAL
    return frames.ABNORMAL if isinstance(ending, ConnectError) else frames.INTERNAL_ERROR


def _callback_error(ending: BaseException) -> BaseException | None:
    return ending.__cause__ if isinstance(ending, ConnectionEnded) else None


def _timed_out(ending: BaseException) -> str | None:
    """The setting whose time ran out, if that is what happened."""
    if isinstance(ending, ConnectionEnded):
        return ending.timeout
    return "connect_timeout" if isinstance(ending.__cause__, TimeoutError) else None
