"""The one connection of a broker that stays open: it hears NOTIFY, and it shows that this process lives."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable

from wsqueue import forks
from wsqueue.errors import DatabaseError
from wsqueue.postgres.connections import RECONNECT, SingleUseLink
from wsqueue.postgres.dsn import Dsn
from wsqueue.service import start_thread

log = logging.getLogger(__name__)

PING_INTERVAL = 5.0
PING_TIMEOUT = 5.0


class Listener:
    """Runs a thread for as long as anyone subscribes.

    The channel is the schema's name, and a notification's payload is its topic. While connected, the listener holds
    the advisory lock ``presence``, which the server frees the moment this process dies.
    """

    def __init__(self, dsn: Dsn, channel: str):
        self._dsn = dsn
        self._channel = channel
        self._after_fork()
        forks.watch(self)

    def _after_fork(self) -> None:
        self._token = secrets.randbits(63)
        self._lock = threading.Lock()  # guards the two below
        self._subscribers: dict[object, tuple[str | None, Callable[[], object]]] = {}
        self._watch: _Watch | None = None

    @property
    def presence(self) -> int | None:
        """The lock for ``wsqueue.lapsed()`` to test, or None while this process does not hold it."""
        watch = self._watch
        return self._token if watch is not None and watch.present else None

    def subscribe(self, topic: str | None, wake: Callable[[], object]) -> Callable[[], None]:
        """Call ``wake()`` at each notification of the topic, and whenever some may have been missed.

        It runs in the listener's thread and must not block. Returns the function that unsubscribes.
        """
        forks.notice()
        handle = object()
        with self._lock:
            self._subscribers[handle] = (topic, wake)
            if self._watch is None:
                self._watch = _Watch(self._dsn, self._channel, self._token, self._tell)

        def unsubscribe() -> None:
            with self._lock:
                if self._subscribers.pop(handle, None) is None or self._subscribers:
                    return
                watch, self._watch = self._watch, None
            if watch is not None:
                watch.end()

        return unsubscribe

    def _tell(self, topics: set[str] | None) -> None:
        for topic, wake in self._subscribers.copy().values():
            if topics is None or topic in topics:
                wake()


class _Watch:
    """The listener's thread."""

    def __init__(self, dsn: Dsn, channel: str, token: int, tell: Callable[[set[str] | None], None]):
        self.present = False
        self._link = SingleUseLink(dsn)
        self._channel = channel
        self._token = token
        self._tell = tell
        self._ending = threading.Event()
        self._thread = start_thread("listener", self._work)

    def end(self) -> None:
        self._ending.set()
        self._link.cut_until_ended(self._thread)

    def _work(self) -> None:
        failures = 0
        while not self._ending.wait(RECONNECT(failures) if failures else 0):
            try:
                if self._behind_pooler():
                    log.info("%s is behind a pooler: polling only, unless listen_dsn leads past it", self._link.dsn)
                    return
                self._link.query(f'LISTEN "{self._channel}"; SELECT pg_advisory_lock_shared({self._token})')
                self.present, failures = True, 0
                self._tell(None)
                while not self._ending.is_set():
                    if (topics := self._link.hear(PING_INTERVAL)) is None:
                        self._link.query("SELECT 1", timeout=PING_TIMEOUT)
                    else:
                        self._tell(topics)
            except DatabaseError as error:
                failures += 1
                if failures == 1 and not self._ending.is_set():
                    log.warning("not listening, and polling meanwhile: %s", error)
            finally:
                self.present = False
                self._link.close()
                self._link = SingleUseLink(self._link.dsn)

    def _behind_pooler(self) -> bool:
        """A pooler makes up the process id that it announces. Behind one, LISTEN and session locks only leak."""
        [(pid,)] = self._link.query("SELECT pg_backend_pid()", timeout=PING_TIMEOUT)
        return bool(pid != self._link.raw.get_backend_pid())
