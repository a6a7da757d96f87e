"""A pool whose state is in this process. It has no thread of its own.

Every call takes the pool's lock and is charged in :meth:`MemoryBackend.acquire`. It need not wait if it fits under the
ceiling of its key's log, which caches what is known to fit. Whatever holds calls back (a waiting call, a pause, a
close) sets the ceiling to 0.

Of the calls that wait, only the one whose turn is next watches the clock. It charges itself when it wakes, so the time
in the log is the time at which it starts, and one that gives up needs no refund. Then it wakes the next.
"""

from __future__ import annotations

from os import getpid

from wsqueue.core import fork
from wsqueue.errors import QueueFull, RateLimitTimeout
from wsqueue.events import Events
from wsqueue.limiter.admission import KeyState, PoolState
from wsqueue.limiter.backend import Backend, Permit, QueueState, WaitingCall
from wsqueue.limiter.clock import NEVER, Clock
from wsqueue.limiter.settings import RatePool

#: How many calls of one cost fit under a new ceiling at most. Renewing it moves the pending grants to compact arrays.
CEILING_CALLS = 512


class MemoryBackend(Backend):
    def __init__(self, name: str, settings: RatePool, clock: Clock, events: Events):
        super().__init__(name, settings, clock, events)
        self._pool: PoolState[WaitingCall] = PoolState(self.windows, settings.max_concurrency)
        # Those that hold a slot. A dict changes without a call, so Ctrl-C cannot come between it and a key's count.
        self._permits: dict[Permit, None] = {}
        self._pid = getpid()

    def _after_fork(self) -> None:
        """The child keeps the history and the pauses. The waiting and running calls are the parent's."""
        super()._after_fork()
        self._permits = {}
        for state in self._pool.keys.values():
            if state.lines or state.running:
                state.lines, state.running = {}, 0
        self._pid = getpid()

    def acquire(self, queue: QueueState, cost: int, key: str, max_wait: int | None, permit: Permit | None) -> None:
        # Written for speed. A call under the ceiling makes no further Python call, and `with lock` would add a tenth.
        if self._pid != getpid():
            fork.notice()
        call, lock, now = None, self._lock, self._now
        try:
            try:
                lock.acquire()
                state = self._pool.keys.get(key)
                if state is None or (total := (log := state.log).total + cost) > log.ceiling or queue.share or permit:
                    state = self._renew_ceiling(queue, cost, key, state)
                    log = state.log
                    if log.total + cost > log.ceiling:
                        call = WaitingCall(queue, cost, key, now(), max_wait)
                        self._wait_for_turn(call, state)
                    if queue.share:
                        state.share_log(queue.name, queue.share).add(now(), cost)
                    total = log.total + cost
                log.pending += now(), total
                log.total = total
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
        if self._subscribers:
            self.emit("granted", queue, cost, None if call is None else call.start)

    def _renew_ceiling(
        self, queue: QueueState, cost: int, key: str, state: KeyState[WaitingCall] | None
    ) -> KeyState[WaitingCall]:
        """Return the key's state, under whose ceiling the cost fits if and only if the call need not wait.

        A ceiling says nothing about shares and free slots, so calls that depend on those always come here.
        """
        if state is not None and not queue.holds_slots and state.log.total + cost <= state.log.ceiling:
            share = state.share_log(queue.name, queue.share)
            if share.total + cost <= share.ceiling:
                return state
        self._check_open(queue)
        now = self._now()
        state = self._pool.state(key, now)
        most = cost * CEILING_CALLS
        available = 0 if state.lines else state.available(now)
        if queue.share:
            share = state.share_log(queue.name, queue.share)
            share.ceiling = share.total + min(share.available(now), most)
            if share.total + cost > share.ceiling:
                available = 0
        state.log.ceiling = state.log.total + min(available, most) if cost <= available else 0
        return state

    def _wait_for_turn(self, call: WaitingCall, state: KeyState[WaitingCall]) -> None:
        state.join(call)
        now = call.start
        while True:
            first, at = self._wake_next(state, now)
            if first is call and at <= now:
                break
            if call.must_leave(now):
                if state.admits(call, now):  # the calls ahead fit too, and their threads have yet to wake
                    break
                error = self._refusal(call, now, state.estimate(call, now))
                self._leave_line(call)  # before the lock is released, so that the next call has its turn at this time
                raise error
            call.set_waiting(True)
            self._sleep(call, min(call.deadline, at if first is call else NEVER))
            self._check_open(call.queue_state)
            now = self._now()
        call.queue_state.waited += now - call.start

    def _wake_next(self, state: KeyState[WaitingCall], now: int) -> tuple[WaitingCall | None, int]:
        """Make sure that the call whose turn is next will be awake for it. Returns that call and its time."""
        first, at = state.next_turn(now)
        if first is not None and first.wakes_at > at:
            first.wake()
        return first, at

    def _leave_line(self, call: WaitingCall) -> None:
        call.set_waiting(False)
        if (state := self._pool.keys.get(call.key)) is not None:
            state.leave(call)
            if state.lines:
                self._wake_next(state, self._now())

    def release(self, permit: Permit) -> None:
        fork.notice()
        with self._lock:
            if (state := self._pool.keys.get(permit.key)) is None:
                return
            if permit in self._permits:
                state.running -= 1
                del self._permits[permit]
            if state.lines:
                self._wake_next(state, self._now())

    def pause(self, key: str, duration: int | None) -> None:
        fork.notice()
        with self._lock:
            now = self._now()
            affected = self._pool.affected_by(key, now)
            for each in affected:
                each.log.ceiling = 0
            state = self._pool.state(key, now)
            state.paused_until = 0 if duration is None else max(state.paused_until, now + duration)
            if duration is None:
                for each in affected:
                    if each.lines:
                        self._wake_next(each, now)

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
