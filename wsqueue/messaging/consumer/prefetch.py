"""How much to claim, and when to call the database. Pure: it is handed the time."""

from __future__ import annotations

import math
from typing import NamedTuple

#: Fetch about this many seconds of work ahead, and never more than this many messages at once.
LOOKAHEAD = 0.05
MAX_CLAIM = 1000
#: Publishers that overlap share one NOTIFY, so after any sign of activity the queue is polled quickly for this long.
LINGER = 0.07
#: Outcomes are reported in groups, at least this often.
TICK = 0.05
# If tenants' messages take more seconds than this, none is fetched ahead: whose turn it is depends on what still runs.
_FAIR_ABOVE = 0.005
_MEMORY = 0.5  # the weight that older measurements keep


class Demand(NamedTuple):
    """What a consumer asks of one claim."""

    want: int  # messages
    idle: int  # how many of them could start at once
    block_limit: int = 0  # the most messages in an entry that it can work off quickly enough to claim it whole
    room: int = 0  # the most messages that it may get, when whole entries take it past ``want``
    quick: bool = False  # others can expect it to finish its claims in a moment
    multiple_of: int = 1  # the size of a batch, while it waits for one to fill
    strict_priority: bool = False  # see wsqueue.demand


NOTHING = Demand(0, 0)


class Prefetch:
    """Sizes each claim by the handler's speed."""

    def __init__(self, concurrency: int, batch_size: int | None):
        self._concurrency = concurrency
        self._per_call = batch_size or 1
        self._most = max(MAX_CLAIM, self._per_call)
        self._totals = (0, 0.0)
        self._messages = self._seconds = 0.0
        self._few_lines = self._tenants = False

    def measure(self, messages: int, seconds: float) -> None:
        """Learn the handler's speed from running totals. Its own time counts, not the wait for messages."""
        if messages > self._totals[0]:
            self._messages = self._messages * _MEMORY + messages - self._totals[0]
            self._seconds = self._seconds * _MEMORY + seconds - self._totals[1]
            self._totals = (messages, seconds)

    def claimed(self, messages: int, lines: int, *, tenants: bool = False) -> None:
        """After a claim of a few long lines, the next messages are likely in those too, and cannot be prefetched."""
        self._few_lines = messages > 8 * lines
        self._tenants = tenants

    def forget(self) -> None:
        """Fetch nothing ahead until the handler has shown its speed again."""
        self._messages = self._seconds = 0.0

    def startable(self, idle_workers: int, waiting: int) -> int:
        """How many more messages could start at once, when this many already wait for a worker."""
        return max(0, min(idle_workers * self._per_call - waiting, self._most))

    def demand(self, startable: int, batches_waiting: int, held: int) -> Demand:
        """What to claim now."""
        speed = self._concurrency * self._messages / max(self._seconds, 1e-9)
        capacity, room = int(min(LOOKAHEAD * speed, self._most)), 2 * self._most - held
        ahead = min(capacity, room) if batches_waiting < 2 and (startable or not self._few_lines) else 0
        if self._tenants and self._seconds > _FAIR_ABOVE * self._messages:
            ahead = 0
        return Demand(
            want=max(startable, ahead - ahead % self._per_call),
            idle=startable,
            block_limit=max(startable, capacity),
            room=max(startable, room),
            quick=not self._messages or capacity >= MAX_CLAIM // 2,  # a new consumer gets the benefit of the doubt
        )


class PollSchedule:
    """Says when the claim loop calls the database next."""

    def __init__(self, poll_interval: float):
        self._poll_interval = poll_interval
        self._active_at = self._answered_at = 0.0
        self._poll_at = 0.0  # for a consumer that wants messages
        self._due_at = math.inf  # also for one that does not: it lets delayed messages and retries into their lines
        self._interval_ends_at = 0.0
        self._retry_at: float | None = None
        self._no_poll_before = 0.0

    def notified(self, now: float) -> None:
        """Something says that there may be messages."""
        self._active_at = self._poll_at = now

    def answered(self, now: float, messages: int, *, more: bool, busy: bool = False, next_due: float | None) -> None:
        """``more`` says that further messages can be claimed now, and ``busy`` once their keys are free."""
        if messages:
            self._active_at = now
        self._retry_at = None
        self._answered_at = now
        self._due_at = math.inf if next_due is None else now + next_due
        self._interval_ends_at = now + self._poll_interval
        quiet = now - self._active_at
        soon = 0 if more else max(0.001, min(quiet, 0.01)) if quiet < LINGER else math.inf
        self._poll_at = now + (TICK / 2 if busy and not more else soon)

    def poll_between(self, earliest: float, latest: float) -> None:
        """After an answer: poll by ``latest``, and not before ``earliest`` whatever is announced."""
        self._poll_at, self._no_poll_before = min(self._poll_at, latest), min(earliest, latest)

    def failed(self, retry_at: float) -> None:
        self._retry_at = retry_at

    def next_call(
        self, *, want: bool = False, reports: bool = False, urgent: bool = False, idle: bool = False
    ) -> float:
        """``idle`` leaves the regular poll to the broker's ``IdlePoll``."""
        if self._retry_at is not None:
            return self._retry_at
        if urgent:
            return -math.inf
        return min(
            max(self._poll_at, self._no_poll_before) if want else math.inf,
            self._due_at,
            math.inf if idle else self._interval_ends_at,
            self._answered_at + TICK if reports else math.inf,
        )
