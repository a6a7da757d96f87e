"""What one process has to tell the database about a shared pool, and what it does with the answers.

Pure: handed the time, and without threads or connections. One sync is in flight at a time.
"""

from __future__ import annotations

import heapq
import itertools
import json
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from wsqueue.limiter.admission import WaitLines
from wsqueue.limiter.backend import WaitingCall
from wsqueue.limiter.clock import NEVER, SECOND
from wsqueue.limiter.keys import NO_KEY
from wsqueue.limiter.postgres.limits import MICROSECOND, EncodedRules, KnownLimits
from wsqueue.limiter.postgres.outbox import NOTHING, Charge, Outbox, OutboxBatch
from wsqueue.limiter.rules import PLAIN, WHOLE, Cost, plus
from wsqueue.limiter.settings import RatePool, units_of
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


class SharedCall(WaitingCall):
    """A call in a shared pool, from its arrival until it has given up its place, its grant and its slot."""

    demand: KeyDemand | None = None
    answered = False  # whether the database has refused it, or a sync has failed
    leaving = False  # whether the database was told that it will not wait, and so keeps no place for it
    since: int | None = None  # its arrival, by the database's clock
    misfit: str | None = None  # why its cost can never fit, by the limits that the last sync was made with
    error: str | None = None  # the same, once the database has confirmed those limits
    grant: Charge | None = None  # one that it has not used yet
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
        blocked = {call.queue for call in refused if not call.leaving and not call.misfit}
        return refused + [call for last, tail in self.entries if last.queue in blocked for call in tail]

    def is_fresh(self) -> bool:
        """Whether it lists every call, and none of them has been refused before."""
        return bool(self.entries) and not any(tail or call.answered for call, tail in self.entries)

    def calls(self) -> list[SharedCall]:
        return [call for last, tail in self.entries for call in tail or (last,)]


class Sync(NamedTuple):
    """One round trip. ``body`` is the JSON that ``wsqueue.limiter_sync`` takes."""

    body: dict[str, Any]
    requests: list[AcquireRequest]
    outbox_batch: OutboxBatch
    sent: int


class SyncState:
    """``shares`` has the share of each queue, and ``unix_offset`` turns this process's times into Unix times."""

    def __init__(self, pool: str, settings: RatePool, shares: Mapping[str, float], unix_offset: int):
        self.demands: dict[str, KeyDemand] = {}
        self.outbox = Outbox()
        self.limits = KnownLimits(settings, shares)
        self.begun = 0  # how many syncs
        self.watching = False  # whether some demand in the pool has fallen silent, and may have to be evicted
        self._pool = pool
        self._units = [PLAIN, *units_of(settings.limits)]
        self._detector = FailureDetector()
        self._max_concurrency = settings.max_concurrency
        self._client = secrets.randbits(63)
        self._to_pool_time = unix_offset // MICROSECOND  # a guess, and from the first answer on a lower bound
        self._clock_offset = 0
        self._upkeep_at = 0
        self._more_to_prune = False
        self._history = self._history_reported = 0  # the longest span since the last upkeep, and up to it

    def join(self, call: SharedCall, now: int) -> None:
        key = str(call.key)
        demand = call.demand = self.demands.get(key) or self.demands.setdefault(key, KeyDemand(key))
        line = demand.lines.get(call.queue)
        demand.due = min(demand.due, now + QUICK_POLL if line and next(iter(line)).answered else now)
        demand.join(call)

    def release(self, call: SharedCall) -> None:
        """Give up whatever the call still has: a place, a grant that it did not use, a slot."""
        demand = call.demand
        if demand is None or self.demands.get(demand.key) is not demand:  # long released, or from before a fork
            return
        if call not in demand.lines.get(call.queue, ()) and call.grant is None and not call.holding:
            return
        demand.due = 0
        demand.leave(call)
        self._refund(call)
        demand.running -= call.holding
        call.holding = False

    def _refund(self, call: SharedCall) -> None:
        grant, call.grant = call.grant, None
        if grant is not None:
            self.outbox.refund(grant, grant.cost)

    def start(self, call: SharedCall, grant: Charge, now: int) -> bool:
        """The call starts. Returns whether that is after its grant's time, so that the grant has to be moved.

        Else the grant would leave its window too early. That is a whole window away, so the report can wait a little.
        """
        call.grant = None
        if now > call.start_by:
            self.outbox.move(grant, now - call.start_by, now + QUICK_POLL)
        return now > call.start_by

    def retry_now(self, key: str | None = None) -> None:
        """Ask again for the waiting calls, or for that key's, because something has made room."""
        for demand in self.demands.values():
            if demand.lines and (key is None or key == demand.key or self.limits.common):
                demand.due = 0

    def due(self) -> int:
        """When the next sync should begin."""
        if self._more_to_prune:
            return 0
        upkeep_at = self._upkeep_at if self.watching else NEVER
        return min([self.outbox.due, upkeep_at, *[demand.due for demand in self.demands.values()]])

    @property
    def unreported(self) -> bool:
        """Whether the departure of a call, or anything in the outbox, has yet to be sent."""
        return self.outbox.due != NEVER or any(demand.due == 0 for demand in self.demands.values())

    def begin(self, now: int) -> Sync:
        self.begun += 1
        body: dict[str, Any] = {"client": self._client, "number": self.begun, "units": self._units}
        if self._max_concurrency:
            body["max_concurrency"] = self._max_concurrency
        due = [demand for demand in self.demands.values() if demand.due <= now]
        if due and self.limits.common:  # the keys form one line, so it costs no more to decide for all
            due = [demand for demand in self.demands.values() if demand.due <= now or demand.lines]
        if len(due) > MAX_KEYS:
            due = heapq.nsmallest(MAX_KEYS, due, key=lambda demand: demand.due)
        requests = [self._request(demand) for demand in due]
        self._describe(body, requests, now)
        if self._more_to_prune or now >= self._upkeep_at or self._history > self._history_reported:
            suspects = json.loads(self._detector.suspects() or "null")
            body["upkeep"] = {"declared": self.limits.declared, "history": self._history, "suspects": suspects}
        return Sync(body, requests, self.outbox.fill(body, now), now)

    def _request(self, demand: KeyDemand) -> AcquireRequest:
        demand.due = NEVER  # a change while the sync is in flight lowers it again
        entries: list[tuple[SharedCall, list[SharedCall]]] = []
        for line in demand.lines.values():
            calls = iter(line)
            entries += [(call, []) for call in itertools.islice(calls, MAX_LISTED)]
            if tail := list(calls):
                entries.append((tail[-1], tail))
        if len(demand.lines) > 1:
            entries.sort(key=lambda entry: entry[0].rank)
        return AcquireRequest(demand, entries)

    def _describe(self, body: dict[str, Any], requests: list[AcquireRequest], now: int) -> None:
        """Put the requests in the body, with the windows that they are to be decided by."""
        limits, time = self.limits, (now // MICROSECOND + self._to_pool_time, self._clock_offset)
        used = [of_pool := limits.encode(limits.rules, *time)]
        body["windows"] = of_pool.windows
        if limits.common:
            used.append(limits.encode(limits.common, *time))
            body["common"] = used[-1].windows
        body["keys"] = keys = {}
        fresh: dict[str, list[Any]] = {"keys": [], "checks": [], "charges": []}
        for request in requests:
            key, encoded = request.demand.key, of_pool
            waiters = [self._waiter(key, call, tail, now) for call, tail in request.entries]
            keys[key] = {"running": request.demand.running, "waiters": waiters}
            if (rules := limits.of(key)) is not limits.rules:
                used.append(encoded := limits.encode(rules, *time))
                keys[key]["windows"] = encoded.windows
            if not self._max_concurrency and not limits.common and request.is_fresh():
                self._add_fresh(fresh, request, encoded)
        if fresh["keys"]:
            body["fresh"] = fresh
        if limits.overrides:
            body["overrides"] = {key: limits.overrides[key] for key in (NO_KEY, *keys) if key in limits.overrides}
        _, starts, ends, leads, histories = zip(*used, strict=True)
        body["lead"], self._history = min(leads), max(self._history, *histories)
        if min(ends) != NEVER:
            body["valid"] = max(starts), min(ends), self._clock_offset

    def _waiter(self, key: str, call: SharedCall, tail: list[SharedCall], now: int) -> tuple[object, ...]:
        """An entry as ``wsqueue.limiter_admit`` takes it."""
        cost: Cost = {}
        max_wait = 0
        for each in tail or (call,):
            each.leaving = each.must_leave(now)
            each.misfit = self.limits.too_costly(key, each.queue, each.cost)
            if not (tail and each.misfit):
                cost = plus(cost, each.cost) if tail else each.cost
            if not each.leaving and not each.misfit:
                max_wait = max(max_wait, each.deadline - now)
        age = now - call.start
        return call.queue, call.rank[0], call.since, cost, len(tail), age // MICROSECOND, max_wait // MICROSECOND

    def _add_fresh(self, fresh: dict[str, list[Any]], request: AcquireRequest, encoded: EncodedRules) -> None:
        """What granting all of the request comes to, as ``wsqueue.limiter_admit_at_once`` takes it."""
        key = request.demand.key
        sums: dict[tuple[str, str], int] = {}
        for call, _ in request.entries:
            for unit, amount in call.cost.items():
                for meter in (WHOLE, unit), (call.queue, unit):
                    sums[meter] = sums.get(meter, 0) + amount
        fresh["keys"].append(key)
        for (queue, unit), amount in sums.items():
            log = f"{self._pool}\n{key}\n{queue}\n{unit}" if unit else f"{self._pool}\n{key}\n{queue}"
            fresh["charges"].append((key, log, amount))
            # A key's plain log is always checked, because that also makes sure that no grant has a later time.
            for window in encoded.windows[queue].get(unit) or (() if queue or unit else [(amount, 0)]):
                fresh["checks"].append((key, log, window[0] - amount, window))

    def answered(self, sync: Sync, answer: dict[str, Any], now: int, *, listening: bool) -> list[SharedCall]:
        """Apply the answer. Returns the calls to wake: those that were granted, or refused for the first time."""
        self._to_pool_time, self._clock_offset = answer["now"] - now // MICROSECOND, answer["offset"]
        if sync.outbox_batch is not NOTHING:
            self.outbox.delivered(sync.outbox_batch, answer.get("charged", []))
        if "upkeep" in sync.body:
            self._upkeep_at, self._more_to_prune = now + HEARTBEAT, answer["more_to_prune"]
            self._history_reported, self._history = self._history, 0
            self._detector.observe(answer["silent"], now / SECOND)
            self.watching = answer["silent"] is not None
        if answer.get("overrides"):
            self.limits.learn(answer["overrides"])
        to_wake: list[SharedCall] = []
        for request in sync.requests:
            demand = request.demand
            if demand.key in answer["at_once"]:
                self._grant(sync, request, range(len(request.entries)), answer["at"], answer["received"], to_wake)
                demand.available_at = {}
            elif (decision := answer["keys"].get(demand.key)) is not None:
                self._grant(sync, request, decision["granted"], decision["at"], answer["received"], to_wake)
                self._refuse(sync, request, decision, answer, to_wake)
                if not demand.idle:
                    demand.due = min(demand.due, self._next_ask(demand, decision, now, listening=listening))
            else:
                demand.due = 0  # its limits were out of date
            if demand.idle and demand.due == NEVER:
                del self.demands[demand.key]
        return to_wake

    def _grant(
        self,
        sync: Sync,
        request: AcquireRequest,
        granted: Iterable[int],
        at: int,
        received: int,
        woken: list[SharedCall],
    ) -> None:
        demand = request.demand
        for index in granted:
            call = request.entries[index][0]
            call.grant = Charge(demand.key, call.queue, call.cost, sync.sent, at)
            call.start_by = sync.sent + (at - received) * MICROSECOND
            if demand.leave(call):
                call.holding = self._max_concurrency is not None
                demand.running += call.holding
                woken.append(call)
            else:
                self._refund(call)

    def _refuse(
        self,
        sync: Sync,
        request: AcquireRequest,
        decision: dict[str, Any],
        answer: dict[str, Any],
        woken: list[SharedCall],
    ) -> None:
        demand, available_at = request.demand, decision["available_at"]
        demand.available_at = {queue: (at - self._to_pool_time) * MICROSECOND for queue, at in available_at.items()}
        for call in request.refused(decision["granted"]):
            if not call.answered:
                call.answered = True
                woken.append(call)
        for call in request.calls():
            since = answer["received"] - (sync.sent - call.start) // MICROSECOND
            if call.since is None or abs(since - call.since) > CLOCK_STEP:
                call.since = since
            if call.misfit:  # by limits that the database has now confirmed
                call.error = call.misfit
                woken.append(call)
            if call.queue not in available_at and call in demand.lines.get(call.queue, ()):
                demand.due = 0  # it was in the tail, and every listed call of its queue was granted

    def _next_ask(self, demand: KeyDemand, decision: dict[str, Any], now: int, *, listening: bool) -> int:
        if decision["contended"] and demand.lines:
            interval = POLL if listening or not self._max_concurrency else QUICK_POLL
        else:
            interval = POLL if demand.lines and len(self._units) > 1 else HEARTBEAT  # another process may settle
        turns = (demand.available_at[q] for q, at in decision["available_at"].items() if at > decision["decided"])
        return min([now + interval, *turns])

    def failed(self, sync: Sync) -> None:
        """It is not known what the database did, so the sync's demands have to be sent again."""
        self._more_to_prune = self.watching = False
        self._detector.interrupt()
        self.outbox.failed()
        for request in sync.requests:
            request.demand.due = 0

    def abandon(self, now: int) -> None:
        """Stop trying to report what expires in the database by itself: calls that have left, and past pauses."""
        self.demands = {key: demand for key, demand in self.demands.items() if not demand.idle}
        self.outbox.abandon(now)
