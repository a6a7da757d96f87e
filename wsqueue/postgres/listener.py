"""The one connection of a broker that stays open: it receives NOTIFY, and it shows that this process lives."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import closing

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import Outage
from wsqueue.core.service import start_thread
from wsqueue.errors import DatabaseError
from wsqueue.postgres.connections import InternalConnection, PinnedConnection, interrupt_until_ended
from wsqueue.postgres.dsn import Dsn

log = logging.getLogger(__name__)

PING_INTERVAL = 5.0
PING_TIMEOUT = 5.0
#: A trial of LISTEN that hears nothing may only have been slow. It is repeated after this time, and twice that, and on.
FIRST_RETRIAL = 5.0


class Listener:
    """Runs a thread for as long as anyone subscribes.

    The channel is the schema's name, and a notification's payload is its topic. While connected, the listener holds
    the advisory lock ``presence``, which the server frees the moment this process dies.
    """

    def __init__(self, dsn: Dsn, channel: str):
        self._dsn = dsn
        self._channel = channel
        self._after_fork()
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._token = secrets.randbits(63)
        self._lock = threading.Lock()  # guards the two below
        self._subscribers: dict[object, tuple[str | None, Callable[[], object]]] = {}
        self._listening: _ListenerThread | None = None

    @property
    def presence(self) -> int | None:
        """The lock for ``wsqueue.lapsed()`` to test, or None while this process does not hold it."""
        listening = self._listening
        return self._token if listening is not None and listening.present else None

    def subscribe(self, topic: str | None, wake: Callable[[], object]) -> Callable[[], None]:
        """Call ``wake()`` at each notification of the topic, and whenever some may have been missed.

        It runs in the listener's thread and must not block. Returns the function that unsubscribes.
        """
        fork.notice()
        handle = object()
        with self._lock:
            self._subscribers[handle] = (topic, wake)
            if self._listening is None:
                self._listening = _ListenerThread(self._dsn, self._channel, self._token, self._notify)

        def unsubscribe() -> None:
            with self._lock:
                if self._subscribers.pop(handle, None) is None or self._subscribers:
                    return
                listening, self._listening = self._listening, None
            if listening is not None:
                listening.end()

        return unsubscribe

    def _notify(self, topics: set[str] | None) -> None:
        for topic, wake in self._subscribers.copy().values():
            if topics is None or topic in topics:
                wake()


class _ListenerThread:
    """Connects, listens and connects again, from the first subscription until the last one ends."""

    def __init__(self, dsn: Dsn, channel: str, token: int, notify: Callable[[set[str] | None], None]):
        self.present = False
        self._connection = PinnedConnection(dsn)
        self._witness = InternalConnection(dsn)  # open only while it finds out what a pooler supports
        self._sessions_are_shared = False  # proven, by a trial in which both connections got the same one
        self._channel = channel
        self._token = token
        self._notify = notify
        self._ending = threading.Event()
        self._thread = start_thread("listener", self._work)

    def end(self) -> None:
        self._ending.set()
        self._witness.cut()
        interrupt_until_ended(self._thread, self._connection.cut)

    def _work(self) -> None:
        outage, delay, retrial = Outage(self._warn), 0.0, FIRST_RETRIAL
        while not self._ending.wait(delay):
            try:
                if not self._listen():
                    log.log(
                        logging.INFO if retrial == FIRST_RETRIAL else logging.DEBUG,
                        "%s is behind a pooler without LISTEN: polling only, unless listen_dsn leads past it",
                        self._connection.dsn,
                    )
                    if self._sessions_are_shared:
                        return
                    delay, retrial = retrial, 2 * retrial
                    continue
                outage.succeeded()
                self._notify(None)
                while not self._ending.is_set():
                    if (topics := self._connection.notifications(PING_INTERVAL)) is None:
                        self._connection.query("SELECT 1", timeout=PING_TIMEOUT)
                    else:
                        self._notify(topics)
            except DatabaseError as error:
                delay = outage.failed(error)
            finally:
                self.present = False
                self._connection.close()
                self._connection = PinnedConnection(self._connection.dsn)

    def _warn(self, error: Exception) -> None:
        if not self._ending.is_set():
            log.warning("not listening, and polling meanwhile: %s", error)

    def _listen(self) -> bool:
        """Listen and take the lock, as far as each works. Returns whether it listens."""
        [(pid,)] = self._connection.query("SELECT pg_backend_pid()", timeout=PING_TIMEOUT)
        listen = f'LISTEN "{self._channel}"; SELECT pg_advisory_lock_shared({self._token})'
        if pid == self._connection.raw.get_backend_pid():  # a pooler makes up the id that it announces
            self._connection.query(listen)
            self.present = True
            return True
        with closing(self._witness):
            if not self._hears_witness():
                return False
            # A pooler may pass notifications on, and still share the sessions. The lock must then stay untaken.
            self._connection.query(f"{listen} WHERE pg_backend_pid() = {pid}", timeout=PING_TIMEOUT)
            [(self.present,)] = self._witness.query(
                f"SELECT pg_backend_pid() <> {pid} AND NOT pg_try_advisory_xact_lock({self._token})",
                timeout=PING_TIMEOUT,
            )
        return True

    def _hears_witness(self) -> bool:
        """Whether a second connection's notification arrives while this one is idle, when a pooler takes its session.

        The channel is a new one, so a LISTEN that stays behind in a shared session never receives anything.
        """
        channel = f"wsqueue_trial_{secrets.token_hex(8)}"
        [(pid,)] = self._connection.query(f"LISTEN {channel}; SELECT pg_backend_pid()", timeout=PING_TIMEOUT)
        [(self._sessions_are_shared, _)] = self._witness.query(
            f"UNLISTEN {channel}; SELECT pg_backend_pid() = {pid},"
            f" CASE WHEN pg_backend_pid() <> {pid} THEN pg_notify('{channel}', '') END",
            timeout=PING_TIMEOUT,
        )
        heard, deadline = False, Deadline(PING_TIMEOUT)
        while not (self._sessions_are_shared or heard or deadline.passed):
            heard = bool(self._connection.notifications(deadline.left()))
        self._connection.query(f"UNLISTEN {channel}", timeout=PING_TIMEOUT)
        return heard
