"""What a process has yet to tell the database beside its demands: pauses, corrections and observations.

Pure: handed the time, and without threads or connections. What tightens is sent until it is answered. What loosens is
sent at most once: a lost refund wastes allowance, but a repeated one would exceed the limit.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from wsqueue.limiter.backend import Report
from wsqueue.limiter.clock import NEVER
from wsqueue.limiter.postgres.limits import MICROSECOND
from wsqueue.limiter.rules import PLAIN, Cost, Units, plus


@dataclass(eq=False, slots=True)
class Charge:
    """One call's part of a grant in the database, or a debt. ``at`` is its time there, once that is known."""

    key: str
    queue: str
    cost: Cost
    made: int  # by this process's clock
    at: int | None = None


class OutboxBatch(NamedTuple):
    """What one sync has taken: how many of each kind that stay until it is answered, and each correction's charges."""

    pauses: int
    debts: int
    reports: int
    charged: list[list[Charge]]


NOTHING = OutboxBatch(0, 0, 0, [])


class Outbox:
    def __init__(self) -> None:
        self._pauses: list[tuple[str, int | None]] = []  # each key, and the end of its pause or None to resume
        self._debts: list[Charge] = []
        self._reports: list[tuple[str, int, Report[Charge]]] = []  # each with its key and its end
        self._refunds: list[tuple[Charge, Cost]] = []
        self._late_starts: list[tuple[Charge, int]] = []  # each with its delay in microseconds
        self.due = NEVER

    def pause(self, key: str, until: int | None) -> None:
        self._pauses.append((key, until))
        if until is None:  # a sync observes after it resumes, so the earlier reports must not be part of it
            self._reports = [(other, 0 if other == key else end, report) for other, end, report in self._reports]
        self.due = 0

    def refund(self, charge: Charge, cost: Cost) -> None:
        charge.cost = {unit: amount - cost.get(unit, 0) for unit, amount in charge.cost.items()}
        self._refunds.append((charge, cost))
        self.due = 0

    def add_debt(self, key: str, queue: str, units: Units, now: int) -> Charge:
        self._debts.append(charge := Charge(key, queue, {PLAIN: 0, **units}, now))
        self.due = 0
        return charge

    def move(self, charge: Charge, delay: int, due: int) -> None:
        self._late_starts.append((charge, delay // MICROSECOND + 1))
        self.due = min(self.due, due)

    def observe(self, key: str, report: Report[Charge], now: int) -> None:
        self._reports.append((key, now + report.duration, report))
        self.due = 0

    def fill(self, body: dict[str, Any], now: int) -> OutboxBatch:
        """Put everything in the body of a sync."""
        if self.due == NEVER:
            return NOTHING
        self.due = NEVER
        if self._pauses:
            body["pauses"] = [(key, until and (until - now) // MICROSECOND) for key, until in self._pauses]
        for key, end, report in self._reports:
            if end > now:
                encoded = report.unit, report.remaining, (end - now) // MICROSECOND, report.after and report.after.at
                body.setdefault("observations", {}).setdefault(key, []).append(encoded)

        # Calls that were granted together share a correction, as they share a row.
        corrections: dict[tuple[object, ...], tuple[dict[str, Any], list[Charge]]] = {}

        def correct(kind: object, charge: Charge, /, **costs: Cost) -> tuple[dict[str, Any], list[Charge]]:
            blank = {"key": charge.key, "queue": charge.queue, "at": charge.at}
            item, charged = corrections.setdefault((kind, *blank.values()), (blank, []))
            item.update({name: plus(item.get(name, {}), cost) for name, cost in costs.items()})
            return item, charged

        for charge, cost in self._refunds:
            if charge.at is not None:  # else it is a debt that has yet to be sent, with its lowered cost
                correct("refund", charge, refund=cost)
        for charge, delay in self._late_starts:
            item, charged = correct("late", charge, refund=charge.cost, charge=charge.cost)
            item["late"] = max(item.get("late", 0), delay)
            charged.append(charge)
        for charge in self._debts:
            correct("debt", charge, charge=charge.cost)[1].append(charge)
        self._refunds, self._late_starts = [], []
        if corrections:
            body["corrections"] = [item for item, _ in corrections.values()]
        return OutboxBatch(
            len(self._pauses), len(self._debts), len(self._reports), [c for _, c in corrections.values()]
        )

    def delivered(self, batch: OutboxBatch, times: list[int]) -> None:
        del self._pauses[: batch.pauses], self._debts[: batch.debts], self._reports[: batch.reports]
        for charges, at in zip(batch.charged, times, strict=True):
            for charge in charges:
                charge.at = at

    def failed(self) -> None:
        if self._pauses or self._debts or self._reports:
            self.due = 0

    def abandon(self, now: int) -> None:
        """Drop what has ended by then, and what only loosens. With ``NEVER``, drop all."""
        self._pauses = [(key, until) for key, until in self._pauses if (until or NEVER - 1) > now]
        self._reports = [each for each in self._reports if each[1] > now]
        self._debts = [] if now == NEVER else self._debts
        self._refunds, self._late_starts, self.due = [], [], NEVER
        self.failed()
