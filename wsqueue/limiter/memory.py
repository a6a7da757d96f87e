"""A pool whose state is in this process. It has no thread of its own.

Every call takes the pool's lock and is charged in :meth:`MemoryBackend.acquire`. It need not wait if it fits under the
ceilings of its key's logs, which cache what is known to fit. Whatever else holds calls back (a waiting call, a pause, a
limit over all keys, a close) keeps the ceiling of the key's plain log at 0.

Of the calls that wait, only the one whose turn is next watches the clock. It charges itself when it wakes, so the time
in the log is the time at which it starts, and one that gives up needs no refund. Then it wakes the next.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import getpid

from wsqueue.core import fork, scope
from wsqueue.errors import QueueFull, RateLimitTimeout
from wsqueue.events import Events
from wsqueue.limiter.admission import KeyState, PoolState
from wsqueue.limiter.backend import Backend, Permit, QueueState, Report, WaitingCall
from wsqueue.limiter.clock import NEVER, Clock
from wsqueue.limiter.keys import NO_KEY, KeyId, fingerprint
from wsqueue.limiter.periods import Calendar
from wsqueue.limiter.rules import PLAIN, Units
from wsqueue.limiter.settings import Limit, RatePool
from wsqueue.limiter.windows import Mark

_current_scope = scope.current.get


class MemoryBackend(Backend[Mark]):
    def __init__(self, name: str, settings: RatePool, shares: Mapping[str, float], clock: Clock, events: Events):
        super().__init__(name, settings, shares, clock, events)
        self.key_id = fingerprint
        self._pool: PoolState[WaitingCall] = PoolState(settings, shares, Calendar(clock.unix_offset))
        # Those that hold a slot. A dict changes without a call, so Ctrl-C cannot come between it and a key's count.
        self._permits: dict[Permit, None] = {}
        self._pid = getpid()

    def _after_fork(self) -> None:
        """The child keeps the history and the pauses. The waiting and running calls are the parent's."""
        if self._pid == getpid():  # only patched by gevent. Calls may be under way, and none yields with the lock.
            return
        super()._after_fork()
        self._permits = {}
        self._pool.waiting = {}
        for state in self._pool.keys.values():
            if state.lines or state.running:
                state.lines, state.running = {}, 0
        self._pid = getpid()

    def acquire(
        self, queue: QueueState, cost: int, units: Units | None, key: KeyId, max_wait: int | None, permit: Permit | None
    ) -> Mark:
        # Written for speed. A call under the ceilings makes no further Python call, and `with lock` would add a tenth.
        if self._pid != getpid():
            fork.notice()
        call, lock, clock = None, self._lock, self._now
        try:
            try:
                lock.acquire()
                state = self._pool.keys.get(key)
                if units is not None and state is not None:
                    for unit, log in state.account.units:
                        if type(amount := units.get(unit)) is not int or not 0 <= amount < log.ceiling - log.total:
                            state = None
                            break
                if (
                    state is None
                    or (total := (log := state.log).total + cost) > log.ceiling
                    or queue.has_share
                    or permit
                ):
                    units = units and queue.checked_cost(units)[1]
                    self._check_open(queue)
                    now, whole = clock(), {PLAIN: cost} if units is None else {PLAIN: cost, **units}
                    state = self._pool.state(key, now)
                    if not self._pool.is_free(state, queue.name, whole, now):
                        call = WaitingCall(queue, whole, key, now, max_wait)
                        self._wait_for_turn(call, state)
                        now = clock()
                    self._pool.add_to_share_and_common(state, queue.name, whole, now)
                    total = (log := state.log).total + cost
                else:
                    now = clock()
                mark = now, total
                log.pending += mark
                log.total = total
                if units is not None:
                    for unit, log in state.account.units:
                        log.total = total = log.total + units[unit]
                        log.pending += now, total
                queue.granted += 1
                if permit is not None:
                    self._permits[permit] = None
                    state.running += 1
                if call is not None:
                    self._leave_line(call)
            finally:
                try:  # noqa: SIM105
                    lock.release()
                except RuntimeError:  # Ctrl-C came while this thread was waiting for the lock
                    pass
        except BaseException as error:
            if call is not None:
                with lock:
                    self._leave_line(call)
                if isinstance(error, (RateLimitTimeout, QueueFull)):
                    self._emit_refusal(call, error)
            raise
        if (handler := _current_scope()) is not None and handler.first_wait is not None:
            handler.first_wait.seconds = None
        if self._subscribers:
            self.emit("granted", queue, units or cost, None if call is None else call.start)
        return mark

    def _wait_for_turn(self, call: WaitingCall, state: KeyState[WaitingCall]) -> None:
        pool, now = self._pool, call.start
        pool.join(state, call)
        while True:
            if reason := pool.too_costly(state, call.queue, call.cost):  # at once, or when the limits have changed
                self._leave_line(call)
                raise ValueError(f"in {call.queue_state}, {reason}")
            first, at = self._wake_next(state, now)
            if first is call and at <= now:
                break
            if call.worth_waiting_until != NEVER:
                call.expect_turn(pool.estimate(state, call, now), now)
            if call.must_leave(now):
                if pool.admits(state, call, now):  # the calls ahead fit too, and their threads have yet to wake
                    break
                error = self._refusal(call, now, pool.estimate(state, call, now))
                self._leave_line(call)  # before the lock is released, so that the next call has its turn at this time
                raise error
            call.set_waiting(True)
            self._sleep(call, min(call.deadline, at if first is call else NEVER))
            self._check_open(call.queue_state)
            now = self._now()
        call.queue_state.waited += now - call.start

    def _wake_next(self, state: KeyState[WaitingCall], now: int) -> tuple[WaitingCall | None, int]:
        """Make sure that the call whose turn is next will be awake for it. Returns that call and its time."""
        first, at = self._pool.next_turn(state, now)
        if first is not None and first.wakes_at > at:
            first.wake()
        return first, at

    def _changed(self, key: KeyId) -> None:
        if self._pool.waiting and (state := self._pool.keys.get(key)) is not None:
            self._wake_next(state, self._now())

    def _changed_everywhere(self) -> None:
        now = self._now()
        for state in list(self._pool.waiting)[: 1 if self._pool.takes_turns else None]:
            self._wake_next(state, now)

    def _leave_line(self, call: WaitingCall) -> None:
        call.set_waiting(False)
        if (state := self._pool.keys.get(call.key)) is not None:
            self._pool.leave(state, call)
        if self._pool.waiting:  # also if the key has been forgotten since Ctrl-C interrupted this
            self._wake_next(state or self._pool.keyless, self._now())

    def release(self, permit: Permit) -> None:
        fork.notice()
        with self._lock:
            if permit in self._permits:
                self._pool.keys[permit.key].running -= 1
                del self._permits[permit]
            self._changed(permit.key)

    def _refund(self, queue: QueueState, key: KeyId, receipt: Mark, units: Units) -> None:
        now = self._now()
        self._pool.refund(self._pool.state(key, now), queue.name, receipt, units, now)

    def _add_debt(self, queue: QueueState, key: KeyId, units: Units) -> Mark:
        now = self._now()
        return self._pool.add_debt(self._pool.state(key, now), queue.name, units, now)

    def age(self, receipt: Mark) -> int:
        return self._now() - receipt[0]

    def observe(self, key: KeyId, reports: Sequence[Report[Mark]]) -> None:
        fork.notice()
        with self._lock:
            now = self._now()
            account = self._pool.state(key, now).account
            for report in reports:
                account.observe(report.unit, report.remaining, now + report.duration, report.after, now)
            self._changed(key)

    def set_limits(self, key: KeyId, limits: Sequence[Limit] | None) -> None:
        fork.notice()
        with self._lock:
            self._pool.set_limits(key, limits, self._now())
            for state in self._pool.waiting:
                for call in state.in_turn():
                    if self._pool.too_costly(state, call.queue, call.cost):
                        call.wake()
            self._changed_everywhere()

    def pause(self, key: KeyId, duration: int | None) -> None:
        fork.notice()
        with self._lock:
            now = self._now()
            for each in self._pool.affected_by(key, now):
                each.log.ceiling = 0
            state = self._pool.state(key, now)
            state.paused_until = 0 if duration is None else max(state.paused_until, now + duration)
            if duration is None:
                state.account.forget_observations()
            if key == NO_KEY:
                self._changed_everywhere()
            else:
                self._changed(key)

    def close(self) -> None:
        fork.notice()
        with self._lock:
            self._closed = True
            for state in self._pool.keys.values():
                state.log.ceiling = 0
                for call in state.in_turn():
                    call.wake()

    def stats(self) -> dict[str, int]:
        fork.notice()
        with self._lock:
            self._pool.sweep(self._now())
            return {"running": len(self._permits), "keys": len(self._pool.keys) - 1}
