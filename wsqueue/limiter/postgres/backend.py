"""A pool whose state is in PostgreSQL: its waiting callers, and the thread that syncs for them."""

from __future__ import annotations

import atexit
import logging
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from wsqueue.core import fork, scope
from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import Outage
from wsqueue.core.service import start_thread
from wsqueue.errors import DatabaseError, DatabaseUnavailable, QueueFull, RateLimitTimeout, Throttled
from wsqueue.events import Events
from wsqueue.limiter.backend import Backend, Permit, QueueState, Report
from wsqueue.limiter.clock import NEVER, SECOND, Clock, nanoseconds
from wsqueue.limiter.keys import KeyId, digest
from wsqueue.limiter.postgres.admin import store_limits
from wsqueue.limiter.postgres.outbox import Charge
from wsqueue.limiter.postgres.store import LimiterStore
from wsqueue.limiter.postgres.sync import SharedCall, Sync, SyncState
from wsqueue.limiter.rules import PLAIN, Units
from wsqueue.limiter.settings import Limit, RatePool

log = logging.getLogger(__name__)

#: How long a call waits for the database's first answer, whatever its timeout: one with ``timeout=0`` has to ask, too.
ANSWER_TIME = SECOND
#: How long a call without a timeout waits for a database that is away.
OUTAGE_TIME = 15 * SECOND
#: How long the sync thread stays when it has nothing to do.
LINGER = 5 * SECOND
#: The longest that an exiting process goes on watching a silent one: a little more than the lease of a slot.
EXIT_WATCH = 18.0

_backends: weakref.WeakSet[PostgresBackend] = weakref.WeakSet()


@atexit.register
def _finish_at_exit() -> None:
    fork.notice()
    for backend in list(_backends):
        backend.finish()


class PostgresBackend(Backend[Charge]):
    def __init__(self, name: str, settings: RatePool, shares: Mapping[str, float], store: LimiterStore, events: Events):
        super().__init__(name, settings, shares, Clock(), events)
        self.key_id = digest
        self._store = store
        self._after_fork()
        _backends.add(self)

    def _after_fork(self) -> None:
        """The child is a client of its own. The waiting and running calls are the parent's."""
        super()._after_fork()
        self._state = SyncState(self.name, self.settings, self.shares, self.clock.unix_offset())
        self._permits: dict[Permit, SharedCall] = {}
        self._thread: threading.Thread | None = None
        self._reporter: threading.Thread | None = None  # the thread of the latest report about an outage
        self._sync_due = self.clock.condition(self._lock)  # the sync thread waits on it
        self._sync_ended = threading.Condition(self._lock)
        self._synced = 0  # the number of the latest sync that succeeded
        self._outage = Outage(self._outage_began, self._outage_ended)
        self._error: Exception | None = None  # the latest of the outage
        self._outage_since = 0
        self._retry_at = 0
        self._unanswered_since = NEVER  # when the first sync after the latest answer began

    # On the callers' threads.

    def acquire(
        self, queue: QueueState, cost: int, units: Units | None, key: KeyId, max_wait: int | None, permit: Permit | None
    ) -> Charge:
        fork.notice()
        units = units and queue.checked_cost(units)[1]
        call = SharedCall(queue, {PLAIN: cost, **(units or {})}, key, self._now(), max_wait)
        try:
            with self._lock:
                self._check_open(queue)
                if permit is not None:
                    self._permits[permit] = call
                grant = self._wait_for_grant(call)
        except BaseException as error:
            with self._lock:
                self._withdraw(call)  # again, in case Ctrl-C interrupted the first time
                if call.cancelled:  # the process may be about to end, and its place in line would hold others up
                    self._wait_until_reported()
            if isinstance(error, (RateLimitTimeout, QueueFull)):
                self._emit_refusal(call, error)
            raise
        if (handler := scope.current.get()) is not None and handler.first_wait is not None:
            handler.first_wait.seconds = None
        if self._subscribers:
            self.emit("granted", queue, units or cost, call.start)
        return grant

    def _wait_for_grant(self, call: SharedCall) -> Charge:
        now = self._now()
        try:
            self._state.join(call, now)
            self._wake_thread()
            while (grant := call.grant) is None:
                self._sleep(call, self._check_waiting(call, now))
                now = self._now()
            call.set_waiting(False)
        except BaseException:
            self._withdraw(call)
            raise
        if self._state.start(call, grant, now):
            self._wake_thread()
        call.started = True
        call.queue_state.granted += 1
        call.queue_state.waited += now - call.start
        return grant

    def _check_waiting(self, call: SharedCall, now: int) -> int:
        """Raise if the call may not wait any longer. Else return when it has to check again."""
        self._check_open(call.queue_state)
        if call.error:
            raise ValueError(f"in {call.queue_state}, {call.error}")
        answer_by = min(call.start, self._unanswered_since) + ANSWER_TIME
        if not call.answered and now < answer_by:
            return answer_by
        deadline = call.deadline
        if call.answered and self._outage.active:
            if not isinstance(self._error, DatabaseUnavailable):
                raise DatabaseError(f"{call.queue_state} cannot be served: {self._error}") from self._error
            if deadline == NEVER:
                deadline = max(call.start, self._outage_since) + OUTAGE_TIME
                if now >= deadline:
                    call.deadline = deadline
        if call.demand:
            call.expect_turn(call.demand.available_at.get(call.queue, 0), now)
        if call.must_leave(now):
            raise self._refusal_with_cause(call, now)
        call.set_waiting(True)
        return deadline

    def _refusal_with_cause(self, call: SharedCall, now: int) -> Throttled:
        available_at = call.demand.available_at.get(call.queue, 0) if call.demand else 0
        if self._outage.active:
            error = self._refusal(call, now, available_at, f", because the database is away ({self._error})")
            error.__cause__ = self._error
            return error
        return self._refusal(
            call, now, available_at, "" if call.answered else ", because the database has not answered"
        )

    def release(self, permit: Permit) -> None:
        fork.notice()
        with self._lock:
            if (call := self._permits.get(permit)) is not None:
                self._withdraw(call)
                del self._permits[permit]
                if call.started:
                    self._wait_for_sync()

    def _withdraw(self, call: SharedCall) -> None:
        """Give up the call's place, unused grant and slot. It is safe to repeat."""
        call.set_waiting(False)
        self._state.release(call)
        if call.demand is not None and call.demand.due == 0:
            self._wake_thread()

    def _refund(self, queue: QueueState, key: KeyId, receipt: Charge, units: Units) -> None:
        self._state.outbox.refund(receipt, units)
        self._state.retry_now(receipt.key)

    def _add_debt(self, queue: QueueState, key: KeyId, units: Units) -> Charge:
        return self._state.outbox.add_debt(str(key), queue.name, units, self._now())

    def _changed(self, key: KeyId) -> None:
        self._wake_thread()
        self._wait_for_sync()

    def age(self, receipt: Charge) -> int:
        return self._now() - receipt.made

    def observe(self, key: KeyId, reports: Sequence[Report[Charge]]) -> None:
        fork.notice()
        with self._lock:
            for report in reports:
                self._state.outbox.observe(str(key), report, self._now())
            self._changed(key)

    def set_limits(self, key: KeyId, limits: Sequence[Limit] | None) -> None:
        fork.notice()
        store_limits(self._store.database, self.name, str(key), limits, self._state.limits.declared)
        with self._lock:
            self._state.retry_now()
            self._sync_due.notify()

    def pause(self, key: KeyId, duration: int | None) -> None:
        fork.notice()
        with self._lock:
            self._state.outbox.pause(str(key), None if duration is None else self._now() + duration)
            if duration is None:
                self._state.retry_now()
            self._changed(key)

    def _wait_for_sync(self) -> None:
        """Wait, but not for a database that is away, until other processes can see what was just done."""
        number = self._state.begun + 1
        self._sync_ended.wait_for(lambda: self._synced >= number or self._outage.active, ANSWER_TIME / SECOND)

    def _wait_until_reported(self) -> None:
        """The same for everything that has happened so far, if anything is left to report."""
        state = self._state
        self._sync_ended.wait_for(
            lambda: (self._synced == state.begun and not state.unreported) or self._outage.active, ANSWER_TIME / SECOND
        )

    def close(self) -> None:
        fork.notice()
        deadline = Deadline(ANSWER_TIME / SECOND)
        with self._lock:
            self._closed = True
            for call in self._waiting_calls():
                call.wake()
            self._sync_due.notify()
            # Calls that run still need the thread, to keep their slots and to release them.
            thread = None if any(demand.running for demand in self._state.demands.values()) else self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(deadline.left())
        self._store.close()

    def finish(self) -> None:
        """The process exits: let the sync thread do what other processes depend on."""
        with self._lock:
            self._wait_until_reported()
            # Only a process that watches a dead one for some seconds evicts it. If short-lived jobs that do not wait
            # all left before that, its slots would never come back.
            if self._has_refused():
                self._sync_ended.wait_for(lambda: not self._state.watching, EXIT_WATCH)

    def _has_refused(self) -> bool:
        return any(queue.timeouts or queue.rejected for queue in self.queues)

    def _waiting_calls(self) -> list[SharedCall]:
        return [call for demand in self._state.demands.values() for call in demand.in_turn()]

    def stats(self) -> dict[str, int]:
        fork.notice()
        with self._lock:
            demands = self._state.demands.values()
            return {
                "running": sum(demand.running for demand in demands),
                "keys": sum(bool(demand.key) for demand in demands),
                "round_trips": self._state.begun,
                "unreachable": int(self._outage.active),
            }

    def _wake_thread(self) -> None:
        if self._thread is None:
            self._thread = start_thread(f"limiter-{self.name}", self._sync_loop)
        self._sync_due.notify()

    # On the listener's thread.

    def _slot_freed(self) -> None:
        with self._lock:
            self._state.retry_now()
            self._sync_due.notify()

    # On the sync thread.

    def _sync_loop(self) -> None:
        listener = self._store.listener
        unsubscribe = None
        while sync := self._next_sync():
            try:
                if self.settings.max_concurrency and unsubscribe is None:
                    # The listener reports slots that come free, and its advisory lock shows that this process lives.
                    unsubscribe = listener.subscribe(f"limiter:{self.name}", self._slot_freed)
                if (presence := listener.presence if unsubscribe else None) is not None:
                    sync.body["presence"] = presence
                answer = self._store.sync(self.name, sync.body)
                self._answered(sync, answer, listening=presence is not None)
            except Exception as error:
                self._failed(sync, error)
        if unsubscribe is not None:
            unsubscribe()
        if self._closed:
            self._store.close()

    def _next_sync(self) -> Sync | None:
        """Wait until a sync is due. Returns None when the thread is no longer needed."""
        with self._lock:
            exit_at = self._now() + LINGER
            while self._thread is threading.current_thread():
                now = self._now()
                if self._outage.active and (self._closed or now > self._outage_since + OUTAGE_TIME):
                    self._state.abandon(NEVER if self._closed else now)
                if self._closed and not self._has_refused():  # see finish()
                    self._state.watching = False
                due = max(self._state.due(), self._retry_at)
                if due <= now:
                    self._unanswered_since = min(self._unanswered_since, now)
                    return self._state.begin(now)
                if due == NEVER:
                    self._unanswered_since = NEVER
                if due == NEVER and (self._closed or now >= exit_at):
                    self._thread = None
                else:
                    self._sync_due.wait_until(exit_at if due == NEVER else due)
            return None

    def _answered(self, sync: Sync, answer: dict[str, Any], *, listening: bool) -> None:
        with self._lock:
            for call in self._state.answered(sync, answer, self._now(), listening=listening):
                call.wake()
            self._outage.succeeded()
            self._unanswered_since = NEVER
            if len(answer["keys"]) + len(answer["at_once"]) == len(sync.requests):  # else another follows now
                self._synced = self._state.begun
            self._sync_ended.notify_all()

    def _failed(self, sync: Sync, error: Exception) -> None:
        with self._lock:
            first = not self._outage.active
            self._state.failed(sync)
            self._error = error
            self._retry_at = self._now() + nanoseconds(self._outage.failed(error))
            for call in self._waiting_calls():
                if first or not call.answered or not isinstance(error, DatabaseUnavailable):
                    call.answered = True
                    call.wake()
            self._sync_ended.notify_all()

    def _outage_began(self, error: Exception) -> None:
        self._outage_since = self._now()
        self._report("lost", logging.WARNING, f"grants nothing for now: {error}", reason=str(error))

    def _outage_ended(self) -> None:
        self._error = None
        self._report("restored", logging.INFO, "has its database back")

    def _report(self, what: str, level: int, text: str, **data: str) -> None:
        """Log and emit on another thread: a subscriber or a log handler may send its alert through this very pool."""
        previous = self._reporter

        def report() -> None:
            if previous is not None:
                previous.join()
            log.log(level, "the pool %r %s", self.name, text)
            self._events.emit(f"limiter.database.{what}", pool=self.name, **data)

        self._reporter = start_thread(f"limiter-{self.name}-report", report)
