"""What one process has to tell the database about a shared pool, and what it does with the answers.

Pure: handed the time, and without threads or connections. One sync is in flight at a time.
"""

from __future__ import annotations

import heapq
import itertools
import json
import secrets
from typing import Any, NamedTuple

from wsqueue.limiter.admission import WaitLines
from wsqueue.limiter.backend import WaitingCall
from wsqueue.limiter.clock import NEVER, SECOND
from wsqueue.limiter.postgres.store import MICROSECOND
from wsqueue.postgres.heartbeat import FailureDetector

#: The longest time between syncs while calls wait or hold slots. The database takes a long silence for a failure.
HEARTBEAT = SECOND // 2
#: How soon to ask again when the turn depends on other processes, which may give up theirs.
POLL = SECOND // 10
#: The same for a slot that is held elsewhere, when no notification will say that it is free. It is also how long the
#: report of a call that joins a blocked line is delayed, so that several such calls share a sync.
QUICK_POLL = SECOND // 50
#: How many waiting calls of a queue a sync lists one by one. The rest of the line is summed up in one entry.
MAX_LISTED = 32
#: How many keys share a sync.
MAX_KEYS = 100
#: Two estimates of a call's arrival that differ by more show that the database's clock has stepped.
CLOCK_STEP = SECOND // MICROSECOND

_Refunds = dict[tuple[str, str, int], dict[str, Any]]  # by key, queue and the time of the grant


class SharedCall(WaitingCall):
    """A call in a shared pool, from its arrival until it has given up its place, its grant and its slot."""

    demand: KeyDemand | None = None
    answered = False  # whether the database has refused it, or a sync has failed
    leaving = False  # whether the database was told that it will not wait, and so keeps no place for it
    since: int | None = None  # its arrival, by the database's clock
    grant: int | None = None  # the database's time of a grant that it has not used yet
    start_by = 0  # no later than the grant's time, by this process's clock
    holding = False  # whether it counts against max_concurrency
    started = False

    def must_leave(self, now: int) -> bool:
        return self.leaving or super().must_leave(now)


class KeyDemand(WaitLines[SharedCall]):
    """This process's waiting and running calls for one key."""

    __slots__ = ("available_at", "due", "key", "running")

    def __init__(self, key: str):
        super().__init__()
        self.key = key
        self.running = 0  # counted only under a max_concurrency
        self.due = NEVER  # when it should next be part of a sync
        self.available_at: dict[str, int] = {}  # by queue, when its first call may fit

    @property
    def idle(self) -> bool:
        return not self.lines and not self.running


class AcquireRequest(NamedTuple):
    """One key's part of a sync. An entry is one call and an empty list, or the last call of a line and its tail."""

    demand: KeyDemand
    entries: list[tuple[SharedCall, list[SharedCall]]]

    def refused(self, granted: list[int]) -> list[SharedCall]:
        """A tail is never granted. It counts as refused only behind a refused call that goes on waiting."""
        refused = [call for index, (call, tail) in enumerate(self.entries) if not tail and index not in granted]
        blocked = {call.queue for call in refused if not call.leaving}
        return refused + [call for last, tail in self.entries if last.queue in blocked for call in tail]

    def calls(self) -> list[SharedCall]:
        return [call for last, tail in self.entries for call in tail or (last,)]


class Sync(NamedTuple):
    """One round trip. ``body`` is the JSON that ``wsqueue.limiter_sync`` takes."""

    body: dict[str, Any]
    requests: list[AcquireRequest]
    sent: int


class SyncState:
    def __init__(self, max_concurrency: int | None):
        self.demands: dict[str, KeyDemand] = {}
        self.begun = 0  # how many syncs
        self.watching = False  # whether some demand in the pool has fallen silent, and may have to be evicted
        self._detector = FailureDetector()
        self._max_concurrency = max_concurrency
        self._client = secrets.randbits(63)
        self._pauses: list[tuple[str, int | None]] = []  # each key, and the end of its pause or None to resume
        self._refunds: _Refunds = {}  # of unused grants
        self._late_starts: _Refunds = {}  # of grants that were used late
        self._late_starts_due = NEVER
        self._prune_at = 0
        self._more_to_prune = False

    def join(self, call: SharedCall, now: int) -> None:
        demand = call.demand = self.demands.get(call.key) or self.demands.setdefault(call.key, KeyDemand(call.key))
        line = demand.lines.get(call.queue)
        demand.due = min(demand.due, now + QUICK_POLL if line and next(iter(line)).answered else now)
        demand.join(call)

    def release(self, call: SharedCall) -> None:
        """Give up whatever the call still has: a place, a grant that it did not use, a slot."""
        demand = call.demand
        if demand is None or self.demands.get(call.key) is not demand:  # long released, or from before a fork
            return
        if call not in demand.lines.get(call.queue, ()) and call.grant is None and not call.holding:
            return
        demand.due = 0
        demand.leave(call)
        self._refund(call)
        demand.running -= call.holding
        call.holding = False

    def _refund(self, call: SharedCall) -> None:
        if call.grant:
            _add_refund(self._refunds, call, call.grant)
        call.grant = None

    def start(self, call: SharedCall, now: int) -> bool:
        """The call starts. Returns whether that is after its grant's time, so that the grant has to be moved.

        Else the grant would leave its window too early. That is a whole window away, so the report can wait a little.
        """
        grant, call.grant = call.grant, None
        if not grant or now <= call.start_by:
            return False
        _add_refund(self._late_starts, call, grant)["late"] = (now - call.start_by) // MICROSECOND + 1
        self._late_starts_due = min(self._late_starts_due, now + QUICK_POLL)
        return True

    def pause(self, key: str, until: int | None) -> None:
        self._pauses.append((key, until))

    def retry_now(self) -> None:
        """Ask again for every waiting call, because a slot has come free or a pause has ended."""
        for demand in self.demands.values():
            if demand.lines:
                demand.due = 0

    def due(self) -> int:
        """When the next sync should begin."""
        if self._pauses or self._refunds or self._more_to_prune:
            return 0
        return min(
            [
                self._late_starts_due,
                self._prune_at if self.watching else NEVER,
                *(demand.due for demand in self.demands.values()),
            ]
        )

    @property
    def unreported(self) -> bool:
        """Whether a pause, a refund, a late start or the departure of a call has yet to be sent."""
        changed = any(demand.due == 0 for demand in self.demands.values())
        return changed or bool(self._pauses or self._refunds or self._late_starts)

    def begin(self, now: int) -> Sync:
        due = (demand for demand in self.demands.values() if demand.due <= now)
        requests = [self._request(demand) for demand in heapq.nsmallest(MAX_KEYS, due, key=lambda demand: demand.due)]
        self.begun += 1
        prune = self._more_to_prune or now >= self._prune_at
        body = {
            "client": self._client,
            "number": self.begun,
            "max_concurrency": self._max_concurrency,
            "prune": prune,
            "suspects": json.loads(suspects) if prune and (suspects := self._detector.suspects()) else None,
            "pauses": [
                {"key": key, "duration": None if until is None else (until - now) // MICROSECOND}
                for key, until in self._pauses
            ],
            "refunds": [*self._refunds.values(), *self._late_starts.values()],
            "keys": [
                {"key": demand.key, "running": demand.running, "waiters": [_waiter(*entry, now) for entry in entries]}
                for demand, entries in requests
            ],
        }
        self._forget_refunds()  # sent once only, because a repeated one would break the limit
        return Sync(body, requests, now)

    def _request(self, demand: KeyDemand) -> AcquireRequest:
        demand.due = NEVER  # a change while the sync is in flight lowers it again
        entries: list[tuple[SharedCall, list[SharedCall]]] = []
        for line in demand.lines.values():
            calls = iter(line)
            entries += [(call, []) for call in itertools.islice(calls, MAX_LISTED)]
            if tail := list(calls):
                entries.append((tail[-1], tail))
        return AcquireRequest(demand, sorted(entries, key=lambda entry: entry[0].rank))

    def answered(self, sync: Sync, answer: dict[str, Any], now: int, *, listening: bool) -> list[SharedCall]:
        """Apply the answer. Returns the calls to wake: those that were granted, or refused for the first time."""
        del self._pauses[: len(sync.body["pauses"])]
        if sync.body["prune"]:
            self._prune_at, self._more_to_prune = now + HEARTBEAT, answer["more_to_prune"]
            self._detector.observe(answer["silent"], now / SECOND)
            self.watching = answer["silent"] is not None
        to_wake = []
        for request, decision in zip(sync.requests, answer["keys"], strict=True):
            demand, available_at = request.demand, decision["available_at"]
            for index in decision["granted"]:
                call = request.entries[index][0]
                call.grant = decision["at"] or 0  # a pool without limits records no time
                call.start_by = sync.sent + (call.grant - answer["received"]) * MICROSECOND
                if demand.leave(call):
                    call.holding = self._max_concurrency is not None
                    demand.running += call.holding
                    to_wake.append(call)
                else:
                    self._refund(call)
            demand.available_at = {q: now + (at - answer["now"]) * MICROSECOND for q, at in available_at.items()}
            for call in request.refused(decision["granted"]):
                if not call.answered:
                    call.answered = True
                    to_wake.append(call)
            for call in request.calls():
                since = answer["received"] - (sync.sent - call.start) // MICROSECOND
                if call.since is None or abs(since - call.since) > CLOCK_STEP:
                    call.since = since
                if call.queue not in available_at and call in demand.lines.get(call.queue, ()):
                    demand.due = 0  # it was in the tail, and every listed call of its queue was granted
            if demand.idle and demand.due == NEVER:
                del self.demands[demand.key]
                continue
            poll = POLL if listening or not self._max_concurrency else QUICK_POLL
            turns = (demand.available_at[q] for q, at in available_at.items() if at > decision["decided"])
            demand.due = min(demand.due, now + (poll if decision["contended"] else HEARTBEAT), *turns)
        return to_wake

    def failed(self, sync: Sync) -> None:
        """It is not known what the database did, so the sync's demands have to be sent again."""
        self._more_to_prune = self.watching = False
        self._detector.interrupt()
        for request in sync.requests:
            request.demand.due = 0

    def abandon(self, now: int) -> None:
        """Stop trying to report what expires in the database by itself: calls that have left, and past pauses."""
        self.demands = {key: demand for key, demand in self.demands.items() if not demand.idle}
        self._pauses = [(key, until) for key, until in self._pauses if (until or NEVER - 1) > now]
        self._forget_refunds()

    def _forget_refunds(self) -> None:
        self._refunds, self._late_starts, self._late_starts_due = {}, {}, NEVER


def _add_refund(refunds: _Refunds, call: SharedCall, at: int) -> dict[str, Any]:
    """Calls that were granted together share a refund, as they share a row."""
    refund = refunds.setdefault((call.key, call.queue, at), {"key": call.key, "queue": call.queue, "at": at, "cost": 0})
    refund["cost"] += call.cost
    return refund


def _waiter(call: SharedCall, tail: list[SharedCall], now: int) -> tuple[object, ...]:
    """An entry as ``wsqueue.limiter_admit`` takes it."""
    calls = tail or [call]
    for each in calls:
        each.leaving = each.must_leave(now)
    cost = sum(each.cost for each in calls)
    max_wait = max(0 if each.leaving else each.deadline - now for each in calls)
    age = now - call.start
    return call.queue, call.rank[0], call.since, cost, len(tail), age // MICROSECOND, max_wait // MICROSECOND
