"""A shared pool's limits as far as this process knows them, and the windows that it sends for them.

Pure: handed the time, and without threads or connections. The database checks with every sync that they still hold.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from wsqueue.core.cron import Cron
from wsqueue.limiter.clock import NEVER, SECOND
from wsqueue.limiter.keys import NO_KEY
from wsqueue.limiter.periods import period
from wsqueue.limiter.rules import WHOLE, Cost, Rules, Window, common, own
from wsqueue.limiter.settings import Limit, RatePool

#: The database counts in microseconds, and the limiter in nanoseconds.
MICROSECOND = 1000
#: How many keys' own limits a process remembers. Learning one again takes a round trip.
MAX_REMEMBERED = 10_000
#: A call starts later than its grant, by the time of the commit and the reply. So grants are dated ahead by this much,
#: or by 2% of the shortest window if that is less. The grant of a call that starts later still is moved afterwards.
MAX_LEAD = SECOND // 20 // MICROSECOND


def dumps(limits: Iterable[Limit]) -> str:
    return json.dumps([asdict(limit) for limit in limits])


def loads(text: str) -> list[Limit]:
    return [Limit(**fields) for fields in json.loads(text)]


def encode_window(window: Window, now: int, offset: int) -> tuple[int, ...]:
    """``now`` is the pool's time, which is ahead of the database's clock by ``offset``."""
    if window.resets is None:
        return window.size, -(-window.span // MICROSECOND)
    start, end = period(window.resets, (now - offset) * MICROSECOND)
    return window.size, (end - start) // MICROSECOND, end // MICROSECOND + offset


class EncodedRules(NamedTuple):
    """Rules as the SQL takes them. They hold from ``start`` until ``end``, by the database's clock."""

    windows: dict[str, dict[str, list[tuple[int, ...]]]]  # by queue and unit
    start: int
    end: int
    lead: int
    history: int


class KnownLimits:
    """``shares`` has the share of each of the pool's queues."""

    def __init__(self, settings: RatePool, shares: Mapping[str, float]):
        self.declared = dumps(settings.limits)
        self.overrides: dict[str, str] = {}  # by key, as they are stored
        self._limits = settings.limits
        self._queues = [WHOLE, *shares]
        self._shares = {queue: share for queue, share in shares.items() if share < 1}
        self._key_rules: dict[str, Rules] = {}
        self._encoded: dict[Rules, EncodedRules] = {}
        self._offset = 0
        self._set_for_pool(settings.limits)

    def _set_for_pool(self, limits: Iterable[Limit]) -> None:
        self.rules = Rules(own(limits), self._shares, self._limits)
        self.common = Rules(common(limits), self._shares) if common(limits) else None
        self._encoded = {}

    def of(self, key: str) -> Rules:
        return self._key_rules.get(key, self.rules)

    def too_costly(self, key: str, queue: str, cost: Cost) -> str | None:
        reason = self.of(key).too_costly(queue, cost)
        return reason if reason or self.common is None else self.common.too_costly(queue, cost)

    def learn(self, stored: Mapping[str, str | None]) -> None:
        if len(self._key_rules) >= MAX_REMEMBERED:
            self.overrides = {key: text for key, text in self.overrides.items() if key == NO_KEY}
            self._key_rules, self._encoded = {}, {}
        for key, text in stored.items():
            limits = self._limits if text is None else loads(text)
            if key == NO_KEY:
                self._set_for_pool(limits)
            elif (replaced := self._key_rules.pop(key, None)) is not None:
                self._encoded.pop(replaced, None)
            if text is None:
                self.overrides.pop(key, None)
                continue
            self.overrides[key] = text
            if key != NO_KEY:
                self._key_rules[key] = Rules(limits, self._shares)

    def encode(self, rules: Rules, now: int, offset: int) -> EncodedRules:
        if offset != self._offset:
            self._encoded, self._offset = {}, offset
        found = self._encoded.get(rules)
        if found is None or not found.start <= now - offset < found.end:
            found = self._encoded[rules] = self._encode(rules, now, offset)
        return found

    def _encode(self, rules: Rules, now: int, offset: int) -> EncodedRules:
        windows: dict[str, dict[str, Any]] = {queue: {} for queue in self._queues}
        for (queue, unit), each in rules.windows.items():
            windows[queue][unit] = [encode_window(window, now, offset) for window in each]
        periods = [_period(cron, now - offset) for cron in rules.resets]
        return EncodedRules(
            windows,
            start=max((start for start, _ in periods), default=0),
            end=min((end for _, end in periods), default=NEVER),
            lead=min([MAX_LEAD, *(window[1] // 50 for each in windows[WHOLE].values() for window in each)]),
            history=max([-(-rules.span // MICROSECOND), *(end - start for start, end in periods)]),
        )


def _period(cron: Cron, unix_time: int) -> tuple[int, int]:
    start, end = period(cron, unix_time * MICROSECOND)
    return start // MICROSECOND, end // MICROSECOND
