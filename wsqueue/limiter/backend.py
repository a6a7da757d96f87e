"""What is the same whether a pool's state is in this process or in PostgreSQL: its queues, calls and refusals."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from wsqueue.core import checks, fork, scope
from wsqueue.errors import QueueFull, RateLimitTimeout, Throttled
from wsqueue.events import Events
from wsqueue.limiter.admission import Waiter
from wsqueue.limiter.clock import NEVER, SECOND, Clock, ClockCondition, nanoseconds
from wsqueue.limiter.keys import Key, KeyId
from wsqueue.limiter.rules import PLAIN, Cost, Units
from wsqueue.limiter.settings import CallQueue, Limit, RatePool, amount, check_unit, units_of

#: The ``retry_after`` when no clock can tell: slots are held by running calls, or the database is away.
RETRY_UNKNOWN = 1.0

#: How a backend finds a charge again.
R = TypeVar("R")
#: A charge, and its amounts that have not been refunded.
Charged = tuple[R, dict[str, int]]


class QueueState:
    """A queue's settings in the clock's units, and its counters. The backend's lock guards the counters."""

    def __init__(self, name: str, settings: CallQueue, backend: Backend[Any]):
        self.name = name
        self.settings = settings
        self.backend = backend
        self.units = backend.units
        self.key_id = backend.key_id
        self.has_share = settings.share < 1
        self.total_timeout = checks.optional_seconds("total_timeout", settings.total_timeout)
        self.max_wait = self.max_wait_for(settings.timeout)
        self.holds_slots = backend.settings.max_concurrency is not None
        self.waiting = self.granted = self.timeouts = self.rejected = self.waited = 0
        backend.queues.append(self)

    def max_wait_for(self, given: checks.Duration | None) -> int | None:
        """How long a call with that timeout may wait."""
        timeout, total = checks.optional_seconds("timeout", given, zero=True), self.total_timeout
        if total is not None and (timeout is None or timeout > total):
            timeout = total
        return None if timeout is None else nanoseconds(timeout)

    def checked_cost(self, cost: int | Units) -> tuple[int, Units | None]:
        """The cost for the limits without a unit, and a copy of the amounts for those with one."""
        if not isinstance(cost, (dict, Mapping)):
            if not self.units:
                return amount("cost", cost), None
            cost = {}
        units = {
            check_unit(self.backend.name, unit, self.units): amount(f"cost[{unit!r}]", number, least=0)
            for unit, number in cost.items()
        }
        if len(units) < len(self.units):
            missing, example = next(unit for unit in self.units if unit not in units), dict.fromkeys(self.units, 100)
            raise ValueError(f"{self} needs a cost in {missing!r}, as in cost={example}")
        return 1, units or None

    def __str__(self) -> str:
        return f"the queue {self.name!r} of the pool {self.backend.name!r}"


class Permit:
    """A call's hold on a slot under ``max_concurrency``.

    The caller makes it before :meth:`Backend.acquire`, so that it can release the slot wherever it is interrupted.
    """

    __slots__ = ("key",)

    def __init__(self, key: KeyId):
        self.key = key


@dataclass(frozen=True)
class Report(Generic[R]):
    """For ``duration``, at most ``remaining`` more of the unit may start: after a grant, or with ``None`` from now."""

    unit: str
    remaining: int
    duration: int
    after: R | None = None


class WaitingCall(Waiter):
    """A call that has to wait for its turn, or for the database's answer."""

    condition: ClockCondition | None = None
    wakes_at = 0  # when its thread will wake without being notified
    waiting = False  # whether it counts against max_waiting
    stopping: scope.Cancellation | None = None  # set when the consumer whose handler made the call is told to stop
    worth_waiting_until = NEVER  # it is refused at once if its turn is expected later than this
    knows_cancelled = False  # from then on it sleeps only to wait for the database's answer

    def __init__(self, queue: QueueState, cost: Cost, key: KeyId, start: int, max_wait: int | None):
        super().__init__(queue.name, queue.settings.order, cost)
        self.queue_state = queue
        self.key = key
        self.start = start
        self.deadline = NEVER if max_wait is None else start + max_wait
        if (handler := scope.current.get()) is not None:
            self.stopping = handler.stopping
            # Wait for at most half of what is left of handler_timeout, so that the call itself has time to run.
            if handler.deadline is not None:
                self.deadline = min(self.deadline, start + nanoseconds(handler.deadline.left() / 2))
            if handler.first_wait is not None and handler.first_wait.seconds is not None:
                self.worth_waiting_until = start + nanoseconds(handler.first_wait.seconds)
                self.deadline = min(self.deadline, self.worth_waiting_until)

    @property
    def cancelled(self) -> bool:
        return self.stopping is not None and self.stopping.is_set()

    def must_leave(self, now: int) -> bool:
        """Whether it may not wait, if it cannot go now."""
        most = self.queue_state.settings.max_waiting
        queue_full = not self.waiting and most is not None and self.queue_state.waiting >= most
        return queue_full or now >= self.deadline or self.cancelled

    def expect_turn(self, at: int, now: int) -> None:
        """Its turn is expected at this time. If that is not worth waiting for, its time is up."""
        if self.worth_waiting_until < at < NEVER:
            self.deadline = min(self.deadline, now)

    def set_waiting(self, waiting: bool) -> None:
        self.queue_state.waiting += waiting - self.waiting
        self.waiting = waiting

    def wake(self) -> None:
        if self.condition is not None:
            self.condition.notify()
        self.wakes_at = 0  # last, so that a wake-up that Ctrl-C interrupts is repeated


class Backend(ABC, Generic[R]):
    """Admits the calls of one pool. ``shares`` has the share of each of its queues."""

    #: Hashes a key.
    key_id: Callable[[Key], KeyId]

    def __init__(self, name: str, settings: RatePool, shares: Mapping[str, float], clock: Clock, events: Events):
        self.name = name
        self.settings = settings
        self.clock = clock
        self.units = units_of(settings.limits)
        self.shares = shares
        self.queues: list[QueueState] = []
        self._now = clock.now
        self._events = events
        self._subscribers = events.subscribers
        self._closed = False
        # Guards the backend, its queues and its calls. Reentrant only because Ctrl-C cannot break that kind of lock
        # while a condition variable takes it back.
        self._lock = threading.RLock()
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        for queue in self.queues:
            queue.waiting = 0

    @abstractmethod
    def acquire(
        self, queue: QueueState, cost: int, units: Units | None, key: KeyId, max_wait: int | None, permit: Permit | None
    ) -> R:
        """Wait for a call's turn and charge it, or raise. Under a ``max_concurrency``, ``permit`` gets a slot.

        ``cost`` is for the limits without a unit, and has been checked. ``units`` is the user's dict, with as many
        entries as the pool has units, and the backend has to check it: the local one can do that more quickly.
        """

    def settle(
        self, queue: QueueState, key: KeyId, first: Charged[R], charges: list[Charged[R]], actual: Units
    ) -> None:
        """Make a grant's charges, which are oldest first and begin with ``first``, add up to the actual amounts.

        Less comes off where it was charged. More is charged now, because the grant may have left its window already.
        """
        fork.notice()
        with self._lock:
            if not charges:
                charges.append(first)
            excess = {unit: sum(each.get(unit, 0) for _, each in charges) - real for unit, real in actual.items()}
            if not any(excess.values()):
                return
            for receipt, amounts in reversed(charges):
                refund = {unit: less for unit in excess if (less := min(excess[unit], amounts.get(unit, 0))) > 0}
                for unit, less in refund.items():
                    amounts[unit] -= less
                    excess[unit] -= less
                if refund:
                    self._refund(queue, key, receipt, refund)
            if debt := {unit: -more for unit, more in excess.items() if more < 0}:
                charges.append((self._add_debt(queue, key, debt), debt))
            self._changed(key)

    @abstractmethod
    def _refund(self, queue: QueueState, key: KeyId, receipt: R, units: Units) -> None: ...

    @abstractmethod
    def _add_debt(self, queue: QueueState, key: KeyId, units: Units) -> R: ...

    @abstractmethod
    def _changed(self, key: KeyId) -> None:
        """Let waiting calls, and other processes, act on a change to the key's history. The lock is held."""

    @abstractmethod
    def age(self, receipt: R) -> int:
        """How long ago the grant was given."""

    @abstractmethod
    def observe(self, key: KeyId, reports: Sequence[Report[R]]) -> None:
        """Hold the key to what a service has said."""

    @abstractmethod
    def set_limits(self, key: KeyId, limits: Sequence[Limit] | None) -> None:
        """Replace the limits of a key or of the pool, or with ``None`` undo that."""

    @abstractmethod
    def release(self, permit: Permit) -> None:
        """Free the permit's slot, if it has one. If Ctrl-C interrupts this, a second call completes it."""

    @abstractmethod
    def pause(self, key: KeyId, duration: int | None) -> None:
        """Grant nothing for at least that long, or with ``None`` end the pause and forget what was observed."""

    @abstractmethod
    def close(self) -> None:
        """Refuse the calls that wait, and all later ones."""

    @abstractmethod
    def stats(self) -> dict[str, int]:
        """The pool's counters."""

    def emit(self, what: str, queue: QueueState, cost: int | Units, start: int | None, **data: object) -> None:
        """Publish an event about a call. ``start`` is None if it did not wait. Never called with the lock held."""
        elapsed = 0.0 if start is None else (self._now() - start) / SECOND
        cost = cost if isinstance(cost, int) else dict(cost)
        self._events.emit(f"limiter.call.{what}", queue=queue.name, pool=self.name, cost=cost, elapsed=elapsed, **data)

    def _emit_refusal(self, call: WaitingCall, error: RateLimitTimeout | QueueFull) -> None:
        what = "rejected" if isinstance(error, QueueFull) else "timeout"
        units = {unit: call.cost[unit] for unit in self.units}
        self.emit(what, call.queue_state, units or call.cost[PLAIN], call.start, retry_after=error.retry_after)

    def _sleep(self, call: WaitingCall, until: int) -> None:
        """Release the lock until that time, a wake-up, or the moment at which the call is cancelled."""
        if call.condition is None:
            call.condition = self.clock.condition(self._lock)
        call.wakes_at = until
        if call.stopping is None or call.knows_cancelled:
            call.condition.wait_until(until)
            return
        with call.stopping.calling(partial(self._wake, call)):
            call.knows_cancelled = call.cancelled
            if not call.knows_cancelled:
                call.condition.wait_until(until)

    def _wake(self, call: WaitingCall) -> None:
        with self._lock:
            call.wake()

    def _check_open(self, queue: QueueState) -> None:
        if self._closed:
            raise Throttled(f"{queue} takes no calls, because its limiter is closed", RETRY_UNKNOWN)

    def _refusal(self, call: WaitingCall, now: int, available_at: int, cause: str = "") -> Throttled:
        """The error for a call that must leave, and whose turn would have come at ``available_at``."""
        queue = call.queue_state
        if call.cancelled:
            return Throttled(f"a call in {queue} does not wait, because its consumer is stopping", RETRY_UNKNOWN)
        retry_after = (available_at - now) / SECOND if available_at > now else RETRY_UNKNOWN
        advice = f"{cause}; try again in {retry_after:,.3f} s"
        if now < call.deadline:
            queue.rejected += 1
            return QueueFull(f"{queue} is full, with max_waiting={queue.settings.max_waiting}{advice}", retry_after)
        queue.timeouts += 1
        waited = (call.deadline - call.start) / SECOND
        return RateLimitTimeout(f"{queue} had no slot within {waited:g} s{advice}", retry_after)
