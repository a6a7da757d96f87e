"""Where a pool's calls wait: what is the same whether its state is in this process or in PostgreSQL."""

from __future__ import annotations

import itertools
import threading
from abc import ABC, abstractmethod
from typing import Any

from wsqueue.core import fork
from wsqueue.errors import QueueFull, RateLimitTimeout, Throttled
from wsqueue.limiter import passes
from wsqueue.limiter.clock import NEVER, SECOND, Alarm, Clock, nanoseconds
from wsqueue.limiter.gates import Waiter
from wsqueue.limiter.settings import CallQueue, RatePool
from wsqueue.limiter.windows import windows

#: The ``retry_after`` when no clock can tell: slots are held by running calls, or the database is away.
RETRY_UNKNOWN = 1.0

_arrivals = itertools.count()


class Lane:
    """A queue at work: its settings and its figures. The desk's lock guards what changes."""

    def __init__(self, name: str, settings: CallQueue, desk: Desk):
        self.name = name
        self.settings = settings
        self.desk = desk
        usable = windows(desk.settings.limits, settings.share)
        self.share = usable if usable != desk.windows else ()
        self.max_cost = min((window.size for window in usable), default=NEVER)
        self.patience = self.patience_for(settings.timeout)
        self.passes = passes.NONE
        self.waiting = self.granted = self.timeouts = self.rejected = self.waited = 0
        desk.lanes.append(self)

    def patience_for(self, timeout: float | None) -> int | None:
        """How long a call with that timeout may wait."""
        total = self.settings.total_timeout
        if total is not None and (timeout is None or timeout > total):
            timeout = total
        return None if timeout is None else nanoseconds(timeout)

    def __str__(self) -> str:
        return f"the queue {self.name!r} of the pool {self.desk.name!r}"


class Call(Waiter):
    """One call, from its arrival to its end. ``patience`` is how long it may wait."""

    gate: Any = None  # the desk's record of the key, once the call has had a place in line or a slot there
    alarm: Alarm | None = None
    wakes = 0  # when its thread will look again by itself
    waiting = False  # whether it counts against max_waiting
    holding = False  # whether it counts against max_concurrency
    # In a shared pool only:
    heard = False  # whether the database has refused it, or failed to say
    leaving = False  # whether the database was told that it will not wait, and so keeps no place for it
    since: int | None = None  # its arrival, by the database's clock
    grant: int | None = None  # the database's time of a grant that it has not used yet
    start_by = 0  # no later than that time, by this process's clock

    def __init__(self, lane: Lane, cost: int, key: str, start: int, patience: int | None):
        super().__init__(lane.name, lane.share, cost, (lane.settings.order, next(_arrivals)))
        self.lane = lane
        self.key = key
        self.start = start
        self.deadline = NEVER if patience is None else start + patience

    def must_leave(self, now: int) -> bool:
        """Whether it may not wait, if it cannot go now."""
        most = self.lane.settings.max_waiting
        crowded_out = not self.waiting and most is not None and self.lane.waiting >= most
        return self.leaving or crowded_out or now >= self.deadline

    def ring(self) -> None:
        self.wakes = 0
        if self.alarm is not None:
            self.alarm.ring()


class Desk(ABC):
    """Serves one pool. A call is :meth:`admit`-ted, runs, and is :meth:`finish`-ed whatever became of it."""

    def __init__(self, name: str, settings: RatePool, clock: Clock):
        self.name = name
        self.settings = settings
        self.windows = windows(settings.limits)
        self.lanes: list[Lane] = []
        self._clock = clock
        self._closed = False
        # Guards the desk, its lanes and its calls. Reentrant only because Ctrl-C cannot break that kind of lock
        # while a condition variable takes it back.
        self._lock = threading.RLock()
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        for lane in self.lanes:
            lane.waiting = 0

    def admit_at_once(self, lane: Lane, cost: int, key: str) -> bool:
        """A short cut for a call with a key, which needs no :class:`Call` if it neither waits nor holds a slot."""
        return False

    @abstractmethod
    def admit(self, call: Call) -> None:
        """Wait for the call's turn and charge it, or raise."""

    @abstractmethod
    def finish(self, call: Call) -> None:
        """Give up the call's place in line or its slot."""

    @abstractmethod
    def pause(self, key: str, duration: int | None) -> None:
        """Grant nothing for at least that long, or with ``None`` end the pause."""

    @abstractmethod
    def close(self) -> None:
        """Turn away the calls that wait, and all later ones."""

    @abstractmethod
    def stats(self) -> dict[str, int]:
        """The pool's figures, with those of its lanes brought up to date."""

    def _sleep(self, call: Call, until: int) -> None:
        if call.alarm is None:
            call.alarm = self._clock.alarm(self._lock)
        call.wakes = until
        call.alarm.sleep(until)

    def _check_open(self, call: Call) -> None:
        if self._closed:
            raise Throttled(f"{call.lane} takes no calls, because its limiter is closed", RETRY_UNKNOWN)

    def _count_waiting(self, call: Call, waiting: bool) -> None:
        call.lane.waiting += waiting - call.waiting
        call.waiting = waiting

    def _refusal(self, call: Call, now: int, opening: int, cause: str = "") -> Throttled:
        """The error for a call that must leave, and whose turn would have come at ``opening``."""
        lane = call.lane
        retry_after = (opening - now) / SECOND if opening > now else RETRY_UNKNOWN
        advice = f"{cause}; try again in {retry_after:,.3f} s"
        if now < call.deadline:
            lane.rejected += 1
            return QueueFull(f"{lane} is full, with max_waiting={lane.settings.max_waiting}{advice}", retry_after)
        lane.timeouts += 1
        waited = (call.deadline - call.start) / SECOND
        return RateLimitTimeout(f"{lane} had no slot within {waited:g} s{advice}", retry_after)
