"""A pool whose state is in this process. It has no thread of its own.

Only the call whose turn is next watches the clock. It charges itself when it wakes, so the time in the log is the
time at which it starts, and one that gives up has nothing to pay back. Then it wakes the next.
"""

from __future__ import annotations

from wsqueue.core import fork
from wsqueue.limiter import passes
from wsqueue.limiter.clock import NEVER, Clock
from wsqueue.limiter.desk import Call, Desk, Lane
from wsqueue.limiter.gates import NO_KEY, Gate, Gates
from wsqueue.limiter.settings import RatePool


class LocalDesk(Desk):
    def __init__(self, name: str, settings: RatePool, clock: Clock):
        super().__init__(name, settings, clock)
        self._gates: Gates[Call] = Gates(self.windows, settings.max_concurrency)
        self._holders: set[Call] = set()
        self._passes_out = False

    def _after_fork(self) -> None:
        """The child keeps the history and the pauses. The calls under way are the parent's."""
        super()._after_fork()
        self._holders = set()
        for gate in self._gates:
            if gate.lines or gate.running:
                gate.lines, gate.running = {}, 0

    def admit_at_once(self, lane: Lane, cost: int, key: str) -> bool:
        if lane.share or self.settings.max_concurrency:
            return False
        fork.notice()
        with self._lock:
            now = self._clock.now()
            gate = self._gates.gate(key, now)
            if self._closed or gate.lines or gate.room(now) < cost:
                return False
            gate.log.add(now, cost)
            lane.granted += 1
            return True

    def admit(self, call: Call) -> None:
        plain, own = call.cost == 1 and call.key == NO_KEY, call.lane.passes
        if plain and next(own.left, False):
            own.times.append(self._clock.now())
            return
        fork.notice()
        with self._lock:
            self._check_open(call)
            now = self._recall_passes() if call.key == NO_KEY else self._clock.now()
            gate = self._gates.gate(call.key, now)
            if gate.lines or not gate.admits(call, now):
                call.gate = gate
                try:
                    gate.join(call)
                    self._grant(call, gate, self._await_turn(call, gate, now))
                finally:
                    self._leave_line(call, gate)
            else:
                self._grant(call, gate, now)
                if plain and not call.holding:
                    self._issue_passes(now)

    def _await_turn(self, call: Call, gate: Gate[Call], now: int) -> int:
        while True:
            first, at = self._prompt(gate, now)
            if first is call and at <= now:
                break
            if call.must_leave(now):
                if gate.admits(call, now):  # only threads that have yet to wake are ahead
                    break
                raise self._refusal(call, now, gate.estimate(call, now))
            self._count_waiting(call, True)
            self._sleep(call, min(call.deadline, at if first is call else NEVER))
            self._check_open(call)
            now = self._clock.now()
        call.lane.waited += now - call.start
        return now

    def _prompt(self, gate: Gate[Call], now: int) -> tuple[Call | None, int]:
        """Make sure that the call whose turn is next will be awake for it."""
        first, at = gate.next_turn(now)
        if first is not None and first.wakes > at:
            first.ring()
        return first, at

    def _grant(self, call: Call, gate: Gate[Call], now: int) -> None:
        gate.charge(call, now)
        call.lane.granted += 1
        if self.settings.max_concurrency:
            call.gate, call.holding = gate, True
            gate.running += 1
            self._holders.add(call)

    def _leave_line(self, call: Call, gate: Gate[Call]) -> None:
        gate.leave(call)
        self._count_waiting(call, False)
        if gate.lines:
            self._prompt(gate, self._clock.now())

    def finish(self, call: Call) -> None:
        if call.gate is None:
            return
        fork.notice()
        with self._lock:
            if call in self._holders:
                call.gate.running -= 1
                self._holders.remove(call)
            self._leave_line(call, call.gate)

    def _issue_passes(self, now: int) -> None:
        gate = self._gates.keyless
        each = min(gate.room(now) // len(self.lanes), passes.MOST)
        if each > 1:
            self._passes_out = True
            for lane in self.lanes:
                if lane.settings.total_timeout is None:
                    share = gate.share_log(lane.name, lane.share).room(now) if lane.share else each
                    lane.passes = passes.Passes(min(each, share))

    def _recall_passes(self) -> int:
        """Bring the logs of the calls without a key up to date. Returns a time that is not before any in them."""
        if not self._passes_out:
            return self._clock.now()
        gate = self._gates.keyless
        recalled = [(lane, *lane.passes.recall()) for lane in self.lanes]
        now = self._clock.now()
        everyone: list[int] = []
        for lane, times, unnoted in recalled:
            times += [now] * unnoted
            everyone += times
            lane.granted += len(times)
            if lane.share:
                gate.share_log(lane.name, lane.share).add_many(sorted(times))
        everyone.sort()
        gate.log.add_many(everyone)
        for lane in self.lanes:  # last, so that Ctrl-C can make grants count twice but never lose them
            lane.passes = passes.NONE
        self._passes_out = False
        return now

    def pause(self, key: str, duration: int | None) -> None:
        fork.notice()
        with self._lock:
            now = self._recall_passes()
            gate = self._gates.gate(key, now)
            gate.paused_until = 0 if duration is None else max(gate.paused_until, now + duration)
            if duration is None:
                for each in self._gates if key == NO_KEY else (gate,):
                    if each.lines:
                        self._prompt(each, now)

    def close(self) -> None:
        fork.notice()
        with self._lock:
            self._closed = True
            self._recall_passes()
            for gate in self._gates:
                for call in gate.in_turn():
                    call.ring()

    def stats(self) -> dict[str, int]:
        fork.notice()
        with self._lock:
            self._gates.sweep(self._recall_passes())
            return {"running": len(self._holders), "keys": len(self._gates.keyed)}
