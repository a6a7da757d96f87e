"""Opening a connection to whichever of a DSN's addresses answers."""

from __future__ import annotations

import math
import re
from collections import deque
from contextlib import suppress
from typing import Any

import psycopg2
from psycopg2 import extensions

from wsqueue.core import fork, selector
from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseUnavailable
from wsqueue.postgres import addresses, green
from wsqueue.postgres.addresses import CHECK_INTERVAL, Target
from wsqueue.postgres.dsn import Dsn

# The longest that one address is tried alone. It is also the least that libpq makes of a connect_timeout.
_HEAD_START = 2.0

# libpq gives no SQLSTATE for a failed connection. It writes what the server said as "SEVERITY:  text", in any language.
_FROM_SERVER = re.compile(r"\S:  \S")
_FULL = re.compile("too many (clients|connections)|remaining connection slots|no more connections allowed")


class ServerRefused(DatabaseUnavailable):
    """The server was reached, and refused a new connection. ``full`` says that it has too many."""

    def __init__(self, text: str, full: bool = False):
        super().__init__(text)
        self.full = full


class Connector:
    """Opens one connection. Each host of the DSN has ``connect_timeout`` for its look-up and all its addresses."""

    def __init__(self, dsn: Dsn):
        self._dsn = dsn
        self._interrupted = False
        self._attempts: dict[Any, tuple[Target, int]] = {}  # each connection under way, and the event that it awaits
        self._failures: list[str] = []

    def interrupt(self) -> None:
        """Make it give up, from another thread."""
        self._interrupted = True

    def disown(self) -> None:
        """In a forked child, drop the sockets of the parent's attempts."""
        for raw in self._attempts:
            with suppress(psycopg2.Error, OSError):
                fork.disown(raw.fileno())

    def asynchronous(self, deadline: Deadline) -> Any:
        """A connection that does not block. A slow attempt goes on beside the next, as it may yet succeed."""
        targets, deadline = self._targets(deadline)
        next_start = Deadline(0)
        try:
            while targets or self._attempts:
                self._check()
                if targets and (next_start.passed or not self._attempts):
                    next_start = Deadline(min(deadline.left() / len(targets), _HEAD_START))
                    self._start(targets.popleft())
                    continue
                sockets = {raw.fileno(): raw for raw in self._attempts}
                events = {number: self._attempts[raw][1] for number, raw in sockets.items()}
                wait = deadline.left(next_start.left(CHECK_INTERVAL) if targets else CHECK_INTERVAL)
                for number in selector.ready(events, wait):
                    if self._advance(raw := sockets[number]):
                        self._dsn.last_reached = self._attempts.pop(raw)[0].endpoint
                        return raw
                if deadline.passed and self._attempts:
                    raise self._refusal() or DatabaseUnavailable(f"{self._dsn} did not answer in time")
            raise self._failure()
        finally:
            while self._attempts:
                self._attempts.popitem()[0].close()

    def _start(self, target: Target) -> None:
        try:
            self._attempts[psycopg2.connect(target.conninfo(), async_=True)] = target, selector.WRITE
        except psycopg2.Error as error:
            self._failures.append(str(error))

    def _advance(self, raw: Any) -> bool:
        """Returns whether the connection is open."""
        try:
            state = raw.poll()
        except psycopg2.Error as error:
            self._failures.append(str(error))
            del self._attempts[raw]
            raw.close()
            return False
        event = selector.READ if state == extensions.POLL_READ else selector.WRITE
        self._attempts[raw] = self._attempts[raw][0], event
        return bool(state == extensions.POLL_OK)

    def blocking(self, factory: Any) -> Any:
        """An ordinary connection of this class. The addresses are tried in turn, each for its share of the time."""
        green.cooperate()
        targets, deadline = self._targets(Deadline(None))
        while targets:
            self._check()
            seconds = math.ceil(max(deadline.left(1e9) / len(targets), _HEAD_START))
            target = targets.popleft()
            try:
                with green.connect_timeout(seconds):
                    raw = psycopg2.connect(target.conninfo(connect_timeout=seconds), connection_factory=factory)
            except psycopg2.Error as error:
                self._failures.append(str(error))
            else:
                self._dsn.last_reached = target.endpoint
                return raw
        raise self._failure()

    def _targets(self, deadline: Deadline) -> tuple[deque[Target], Deadline]:
        login = self._dsn.login(deadline, self._check)
        named = addresses.endpoints(login.options)
        deadline = Deadline(deadline.left(login.connect_timeout * max(len(named), 1)))
        try:
            found = addresses.targets(login.options, named, self._dsn.last_reached, deadline, self._check)
        except OSError as error:
            raise DatabaseUnavailable(f"cannot connect to {self._dsn}: {error}") from None
        return deque(found), deadline

    def _check(self) -> None:
        if self._interrupted:
            raise DatabaseUnavailable(f"connecting to {self._dsn} was interrupted")

    def _refusal(self) -> ServerRefused | None:
        """The error for a server's refusal, if there was one. It says more than an unreachable address does."""
        if full := next(filter(_FULL.search, self._failures), None):
            return ServerRefused(self._describe(full), full=True)
        said = next(filter(_FROM_SERVER.search, self._failures), None)
        return None if said is None else ServerRefused(f"{self._describe(said)}. Check the DSN")

    def _failure(self) -> DatabaseUnavailable:
        return self._refusal() or DatabaseUnavailable(
            f"{self._describe(*self._failures)}. Check the DSN and that the server runs"
        )

    def _describe(self, *failures: str) -> str:
        reasons = dict.fromkeys(failure.strip().partition("\n")[0] for failure in failures)
        return f"cannot connect to {self._dsn}: {'; '.join(reasons)}"
