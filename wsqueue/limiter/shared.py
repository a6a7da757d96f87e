"""A pool whose state is in PostgreSQL.

Callers never talk to the database. One thread does that for them, while there is anything to say, and they only wait
for its news. So a caller's timeout and Ctrl-C work whatever the database does, and never break off a statement.
"""

from __future__ import annotations

import logging
import threading
from typing import Any

from wsqueue.core import fork
from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import RECONNECT
from wsqueue.core.service import start_thread
from wsqueue.errors import DatabaseError, DatabaseUnavailable, Throttled
from wsqueue.events import Events
from wsqueue.limiter.clock import NEVER, SECOND, Clock, nanoseconds
from wsqueue.limiter.desk import Call, Desk
from wsqueue.limiter.ledger import Exchange, Ledger
from wsqueue.limiter.settings import RatePool
from wsqueue.limiter.store import Store, terms

log = logging.getLogger(__name__)

#: How long the database may be silent before it counts against a timeout: a call with ``timeout=0`` has to ask, too.
ANSWER_TIME = SECOND
#: How long a call without a timeout waits for a database that is away.
OUTAGE_TIME = 15 * SECOND
#: How long the thread stays when it has nothing to do.
LINGER = 5 * SECOND


class SharedDesk(Desk):
    def __init__(self, name: str, settings: RatePool, store: Store, events: Events):
        super().__init__(name, settings, Clock())
        self._store = store
        self._events = events
        self._after_fork()

    def _after_fork(self) -> None:
        """The child is a process like any other. The calls under way are the parent's."""
        super()._after_fork()
        self._ledger = Ledger(self.settings.max_concurrency)
        self._thread: threading.Thread | None = None
        self._herald: threading.Thread | None = None  # of the latest announcement
        self._alarm = self._clock.alarm(self._lock)  # the thread's
        self._progress = threading.Condition(self._lock)
        self._ended = 0  # how many exchanges
        self._failures = 0  # in a row
        self._failure: Exception | None = None  # the latest, until an exchange succeeds
        self._away_since = 0
        self._retry_at = 0
        self._unanswered_since = NEVER  # since when the thread has been asking in vain

    # What callers do.

    def admit(self, call: Call) -> None:
        fork.notice()
        with self._lock:
            self._check_open(call)
            now = self._clock.now()
            try:
                self._ledger.join(call, now)
                self._wake_thread()
                while call.grant is None:
                    self._sleep(call, self._bear_waiting(call, now))
                    now = self._clock.now()
            except BaseException:
                self._settle(call)
                raise
            finally:
                self._count_waiting(call, False)
            if self._ledger.use(call, now):
                self._wake_thread()
            call.lane.granted += 1
            call.lane.waited += now - call.start

    def _bear_waiting(self, call: Call, now: int) -> int:
        """Raise if the call may not wait any longer. Else return when it has to look again."""
        self._check_open(call)
        answer_by = min(call.start, self._unanswered_since) + ANSWER_TIME
        if not call.heard and now < answer_by:
            return answer_by
        deadline = call.deadline
        if call.heard and self._failure is not None:
            if not isinstance(self._failure, DatabaseUnavailable):
                raise DatabaseError(f"{call.lane} cannot be served: {self._failure}") from self._failure
            if deadline == NEVER:
                deadline = max(call.start, self._away_since) + OUTAGE_TIME
                if now >= deadline:
                    call.deadline = deadline
        if call.must_leave(now):
            raise self._turn_away(call, now)
        self._count_waiting(call, True)
        return deadline

    def _turn_away(self, call: Call, now: int) -> Throttled:
        opening = call.gate.openings.get(call.queue, 0)
        if self._failure is not None:
            error = self._refusal(call, now, opening, f", because the database is away ({self._failure})")
            error.__cause__ = self._failure
            return error
        return self._refusal(call, now, opening, "" if call.heard else ", because the database has not answered")

    def finish(self, call: Call) -> None:
        if call.holding:
            fork.notice()
            with self._lock:
                if self._settle(call):
                    self._await_exchange()

    def _settle(self, call: Call) -> bool:
        changed = call.gate is not None and self._ledger.settle(call)
        if changed:
            self._wake_thread()
        return changed

    def pause(self, key: str, duration: int | None) -> None:
        fork.notice()
        with self._lock:
            self._ledger.pause(key, None if duration is None else self._clock.now() + duration)
            if duration is None:
                self._ledger.hurry()
            self._wake_thread()
            self._await_exchange()

    def _await_exchange(self) -> None:
        """Wait, but not for a database that is away, until other processes can see what was just done."""
        number = self._ledger.begun + 1
        self._progress.wait_for(lambda: self._ended >= number or self._failure is not None, ANSWER_TIME / SECOND)

    def close(self) -> None:
        fork.notice()
        deadline = Deadline(ANSWER_TIME / SECOND)
        with self._lock:
            self._closed = True
            self._ring_all()
            self._alarm.ring()
            # Calls that run still need the thread, to keep their slots and to give them back.
            thread = None if any(seat.running for seat in self._ledger.seats.values()) else self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(deadline.left())
        self._store.close()

    def _ring_all(self) -> None:
        for seat in self._ledger.seats.values():
            for call in seat.in_turn():
                call.ring()

    def stats(self) -> dict[str, int]:
        fork.notice()
        with self._lock:
            seats = self._ledger.seats.values()
            return {
                "running": sum(seat.running for seat in seats),
                "keys": sum(bool(seat.key) for seat in seats),
                "round_trips": self._ledger.begun,
                "unreachable": int(self._failure is not None),
            }

    def _wake_thread(self) -> None:
        if self._thread is None:
            self._thread = start_thread(f"limiter-{self.name}", self._serve)
        self._alarm.ring()

    def _notified(self) -> None:
        with self._lock:
            self._ledger.hurry()
            self._alarm.ring()

    # What the thread does.

    def _serve(self) -> None:
        listener = self._store.listener
        fixed = terms(self.windows, {lane.name: lane.share for lane in self.lanes})
        unsubscribe = None
        while exchange := self._next_exchange():
            try:
                if self.settings.max_concurrency and unsubscribe is None:
                    # To hear of slots that come free, and to show that this process lives.
                    unsubscribe = listener.subscribe(f"limiter:{self.name}", self._notified)
                presence = listener.presence if unsubscribe else None
                answer = self._store.exchange(self.name, {**exchange.request, **fixed, "presence": presence})
                self._answered(exchange, answer, listening=presence is not None)
            except Exception as error:
                self._failed(exchange, error)
        if unsubscribe is not None:
            unsubscribe()
        if self._closed:
            self._store.close()

    def _next_exchange(self) -> Exchange | None:
        """Wait until one is due. Returns None when the thread is no longer needed."""
        with self._lock:
            leave_at = self._clock.now() + LINGER
            while self._thread is threading.current_thread():
                now = self._clock.now()
                if self._failure is not None and (self._closed or now > self._away_since + OUTAGE_TIME):
                    self._ledger.abandon(NEVER if self._closed else now)
                due = max(self._ledger.due(), self._retry_at)
                if due <= now:
                    self._unanswered_since = min(self._unanswered_since, now)
                    return self._ledger.begin(now)
                if due == NEVER:
                    self._unanswered_since = NEVER
                if due == NEVER and (self._closed or now >= leave_at):
                    self._thread = None
                else:
                    self._alarm.sleep(leave_at if due == NEVER else due)
            return None

    def _answered(self, exchange: Exchange, answer: dict[str, Any], *, listening: bool) -> None:
        with self._lock:
            for call in self._ledger.answered(exchange, answer, self._clock.now(), listening=listening):
                call.ring()
            was_away, self._failure, self._failures = self._failure is not None, None, 0
            self._ended, self._unanswered_since = self._ledger.begun, NEVER
            self._progress.notify_all()
        if was_away:
            self._announce("restored", logging.INFO, "has its database back")

    def _failed(self, exchange: Exchange, error: Exception) -> None:
        with self._lock:
            now = self._clock.now()
            self._ledger.failed(exchange)
            self._failure = error
            self._failures += 1
            self._retry_at = now + nanoseconds(RECONNECT(self._failures))
            if first := self._failures == 1:
                self._away_since = now
            for seat in self._ledger.seats.values():
                for call in seat.in_turn():
                    if first or not call.heard or not isinstance(error, DatabaseUnavailable):
                        call.heard = True
                        call.ring()
            self._progress.notify_all()
        if first:
            self._announce("lost", logging.WARNING, f"grants nothing for now: {error}", reason=str(error))

    def _announce(self, what: str, level: int, text: str, **data: str) -> None:
        """On another thread: a subscriber or a log handler may send its alert through this very pool."""
        previous = self._herald

        def announce() -> None:
            if previous is not None:
                previous.join()
            log.log(level, "the pool %r %s", self.name, text)
            self._events.emit(f"limiter.database.{what}", pool=self.name, **data)

        self._herald = start_thread(f"limiter-{self.name}-news", announce)
