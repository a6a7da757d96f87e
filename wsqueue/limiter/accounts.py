"""What one key has used, or all keys together: a log for each unit, and the same again for each queue with a share.

Pure: handed the time, and without threads.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator

from wsqueue.limiter.periods import Calendar
from wsqueue.limiter.rules import PLAIN, WHOLE, Cost, Rules
from wsqueue.limiter.windows import GrantLog, Mark, Observation


class Account:
    __slots__ = ("_calendar", "_logs", "log", "rules", "units")

    def __init__(self, rules: Rules, units: Collection[str], calendar: Calendar):
        self.rules = rules
        self._calendar = calendar
        self._logs: dict[tuple[str, str], GrantLog] = {}  # by queue and unit, except the key's plain log
        self.log = GrantLog(rules.windows.get((WHOLE, PLAIN), ()), rules, calendar)
        self.units = tuple([(unit, self._log(WHOLE, unit)) for unit in units]) if units else ()

    def _log(self, queue: str, unit: str) -> GrantLog:
        if not queue and not unit:
            return self.log
        if (log := self._logs.get((queue, unit))) is None:
            log = GrantLog(self.rules.windows.get((queue, unit), ()), self.rules, self._calendar)
            self._logs[queue, unit] = log
        return log

    def _all_logs(self) -> Iterator[tuple[tuple[str, str], GrantLog]]:
        yield (WHOLE, PLAIN), self.log
        yield from self._logs.items()

    def _charged(self, queue: str) -> tuple[str, ...]:
        return (WHOLE, queue) if queue in self.rules.shares else (WHOLE,)

    def set_rules(self, rules: Rules) -> None:
        for meter, log in self._all_logs():
            log.set_windows(rules.windows.get(meter, ()), rules)
        self.rules = rules

    def fits(self, queue: str, cost: Cost, now: int) -> bool:
        """Whether a call of the queue fits in the limits and in its share. This renews the logs' ceilings."""
        for part in self._charged(queue):
            for unit, amount in cost.items():
                if not self._log(part, unit).fits(amount, now):
                    return False
        return True

    def available_at(self, part: str, cost: Cost, now: int) -> int:
        """When the cost fits in the limits, for ``WHOLE``, or else in the share of the queue of that name."""
        at = now
        if part == WHOLE or part in self.rules.shares:
            for unit, amount in cost.items():
                at = max(at, self._log(part, unit).available_at(amount, now))
        return at

    def add_to(self, part: str, cost: Cost, now: int) -> None:
        for unit, amount in cost.items():
            self._log(part, unit).add(now, amount)

    def add(self, queue: str, cost: Cost, now: int) -> None:
        for part in self._charged(queue):
            self.add_to(part, cost, now)

    def refund(self, queue: str, mark: Mark, cost: Cost, now: int) -> None:
        for part in self._charged(queue):
            for unit, amount in cost.items():
                self._log(part, unit).refund(mark, amount, now)

    def observe(self, unit: str, remaining: int, until: int, since: Mark | None, now: int) -> None:
        """Allow only so much more after that grant, or with None after all so far."""
        since = since or (now, self.log.total)
        log = self._log(WHOLE, unit)
        # The plain cost of later grants with the same time. Where there are units, that is also their number.
        later = max(0, self.log.total_at(since[0], now) - since[1])
        total = log.total_at(since[0], now) - later if unit == PLAIN else log.total_at(since[0], now, later)
        log.observe(Observation(until, total + remaining, since), now)

    def forget_observations(self) -> None:
        for _, log in self._all_logs():
            log.forget_observations()

    def adopt(self, accounts: Collection[Account], now: int) -> None:
        """Begin with the history of all those accounts together."""
        histories: dict[tuple[str, str], list[Iterator[tuple[int, int]]]] = {}
        for account in accounts:
            for meter, grants in account.history(now):
                histories.setdefault(meter, []).append(grants)
        for meter, each in histories.items():
            log = self._log(*meter)
            for time, cost in heapq.merge(*each):
                log.add(time, cost)

    def history(self, now: int) -> Iterator[tuple[tuple[str, str], Iterator[tuple[int, int]]]]:
        return ((meter, log.grants(now)) for meter, log in self._all_logs())

    def expired(self, now: int) -> bool:
        return self.log.expired(now) and (not self.units or all(log.expired(now) for _, log in self.units))
