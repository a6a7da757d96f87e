"""The claim loop: it reports outcomes, claims messages and hands them to whatever runs the executor."""

from __future__ import annotations

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from wsqueue.messaging.consumer.batch import ClaimedBatch
from wsqueue.messaging.consumer.batch_timer import BatchTimer
from wsqueue.messaging.consumer.claims import ClaimResult, Claims, Phase
from wsqueue.messaging.consumer.executor import Executor
from wsqueue.messaging.consumer.lease import Lease
from wsqueue.messaging.consumer.prefetch import NOTHING, TICK, Demand, PollSchedule
from wsqueue.messaging.consumer.quarantine import quarantine
from wsqueue.postgres.database import Database

log = logging.getLogger(__name__)

#: Messages that have not started this long after their claim are released, for other consumers and a new choice.
FRESH_FOR = 1.0
#: A claim that has not waited for the disk is flushed after this time, in which its first handlers get to start.
FLUSH_AFTER = 0.001


class Dispatcher(ABC):
    """A subclass says how much to claim, who handles it, and when the loop ends."""

    #: Whether it lives for long enough to notice by its heartbeat that another consumer has died.
    long_lived: bool

    def __init__(self, database: Database, executor: Executor):
        self.executor = executor
        self.leases_lost = 0
        #: Whether it has nothing in hand, and waits for a NOTIFY or the broker's idle poll to wake it.
        self.idle = False
        self._database = database
        self._settings = executor.settings
        self._schedule = PollSchedule(self._settings.poll_interval)
        size, timeout = self._settings.batch_size or 1, self._settings.batch_timeout
        self.batch_timer = BatchTimer(size, timeout) if timeout and self.long_lived else None
        self._batches: list[ClaimedBatch] = []  # those with lines that no worker has taken
        self._wakeup = threading.Event()  # ends the loop's wait
        self._notified = False  # something says that there may be messages
        self._urgent = False  # the next call should not wait for its usual time
        self._stop_recorded = False
        self.claims = self._register()

    @abstractmethod
    def _finished(self) -> bool:
        """Whether to end the loop. Before it returns True, it deregisters the consumer."""

    @abstractmethod
    def _demand(self) -> Demand:
        """What to claim now."""

    @abstractmethod
    def _dispatch(self, batch: ClaimedBatch | None, result: ClaimResult) -> None:
        """Follows each claim, with its messages if there were any."""

    @abstractmethod
    def _start_workers(self) -> None:
        """Called when the loop is about to wait, for the database or for time to pass."""

    @abstractmethod
    def _call_database(self, call: Callable[[], object]) -> bool:
        """Make the call, and return whether it got through."""

    def run(self) -> None:
        while not self._finished():
            self._step()

    def notify(self) -> None:
        """Say that there may be messages. Any thread may."""
        self._notified = True
        self._wakeup.set()

    def hurry(self) -> None:
        """Have the loop call the database now. Any thread may."""
        self._urgent = True
        self._wakeup.set()

    def stop(self) -> None:
        """Claim and start nothing more. Any thread may."""
        self.executor.stopping.set()
        self._wakeup.set()

    def _register(self) -> Claims:
        lease = Lease(self._database, self._settings, self.hurry, self.executor.longest_call)
        if self.long_lived:  # a short-lived one registers with its first claim, which saves a round trip
            lease.register(long_lived=True)
        return Claims(self._database, lease, self._settings)

    def _step(self) -> None:
        """Call the database if it is time to, or else wait."""
        self._wakeup.clear()
        now, claims, stopping = time.monotonic(), self.claims, self.executor.stopping.is_set()
        self.executor.time_out(now)
        self._release_unstarted(math.inf if stopping else now)
        urgent = self._reports_are_urgent() or now >= claims.settle_at
        claims.collect_reports()
        if self._notified:
            self._notified = False
            self._schedule.notified(now)
        blocked = stopping or claims.lease.in_doubt or quarantine.demanded or (claims.held and self._settings.ordered)
        demand = NOTHING if blocked else self._demand()
        if self.batch_timer is not None:
            demand = self.batch_timer.restrict(demand, now)
        urgent = (urgent and claims.out_of_sync) or self._urgent or claims.lease.lost or stopping > self._stop_recorded
        want, reports = demand.want > 0, claims.out_of_sync
        self.idle = self.long_lived and want and not (claims.held or reports)
        wait = self._schedule.next_call(want=want, reports=reports, urgent=urgent, idle=self.idle) - now
        if wait <= 0:
            self._call_database(lambda: self._ack_and_claim(demand, stopping))
        else:
            self._start_workers()
            if claims.held or self.executor.timed_out or blocked:
                wait = min(wait, TICK, claims.settle_at - now)
            self._wakeup.wait(min(wait, threading.TIMEOUT_MAX))

    def _reports_are_urgent(self) -> bool:
        """Whether outcomes that have come in by now should be sent without waiting for more."""
        return True

    def _release_unstarted(self, stale_at: float = math.inf) -> bool:
        """Release what no worker has taken from the batches that are stale by then. Returns whether there was any."""
        stale = [batch for batch in self._batches if batch.lines and batch.fresh_until <= stale_at]
        for batch in stale:
            batch.release()
        self._batches = [batch for batch in self._batches if batch.lines]
        return bool(stale)

    def _ack_and_claim(self, demand: Demand, stopping: bool) -> None:
        self._urgent = False
        if self.claims.lease.lost:
            self._register_again()
        claims = self.claims
        phase: Phase = (
            "stopping" if stopping else "flushing" if claims.unflushed else "waking" if self.idle else "running"
        )
        result = claims.ack_and_claim(demand, phase=phase, sending=self._start_workers)
        self._stop_recorded = stopping
        now, count = time.monotonic(), result.claim.count if result.claim else 0
        busy = result.status == "busy"
        more = (count >= demand.want and not busy) or result.status in ("again", "suspect")
        next_due = FLUSH_AFTER if claims.unflushed else result.next_due  # the flush asks for that again
        self._schedule.answered(now, count, more=more, busy=busy, next_due=next_due)
        if (timer := self.batch_timer) is not None:
            timer.answered(now, demand, count, result.status)
            if result.status == "filling":  # after the other answers, the next poll comes before the timer ends
                self._schedule.poll_between(now + timer.pause, timer.expires_at)
        if result.status in ("paused", "lost"):
            self._release_unstarted()
        batch = None
        if result.claim is not None:
            fresh_until = math.inf if result.crashes else now + FRESH_FOR  # a suspect may have to wait for its turn
            batch = ClaimedBatch(
                claims, result.claim, result.crashes, self._settings.ordered, fresh_until, not self.long_lived
            )
            self._batches.append(batch)
        self._dispatch(batch, result)

    def _register_again(self) -> None:
        """The lease is lost, and others may have our messages. Handlers that still run on them can no longer commit."""
        lost = self.claims
        self._release_unstarted()
        if lost.lease.cut_off:
            lost.clear_blame()
            lost.lease.cut_off = False
        lost.lease.close()
        self.claims = self._register()
        self.leases_lost += 1
        log.warning("the consumer of %r lost its lease, and what it had is delivered again", self._settings.queue)
        self.executor.events.emit("consumer.lease_lost", queue=self._settings.queue)
