"""A schedule, and which of its ticks are to be published at a given moment. Pure: it is handed the time."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from wsqueue.core import checks
from wsqueue.core.checks import Duration
from wsqueue.core.cron import Cron
from wsqueue.messaging.message import Message
from wsqueue.messaging.stream import Stream

#: A running scheduler publishes a tick up to this late. After a longer outage or freeze, the tick counts as missed.
MAX_LATENESS = timedelta(seconds=60)
#: A scheduler that has just started skips no tick before it is this late, because another may be publishing it.
GRACE = timedelta(seconds=1)

_SHORTEST = timedelta(milliseconds=10)
_INSTANT = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


@dataclass(frozen=True)
class Interval:
    """The multiples of ``step`` in Unix time, on which all processes agree. Its methods are those of a ``Cron``."""

    step: timedelta

    def after(self, moment: datetime) -> datetime:
        return self.latest(moment) + self.step

    def latest(self, moment: datetime) -> datetime:
        return _EPOCH + (moment - _EPOCH) // self.step * self.step


class ScheduleState(NamedTuple):
    """A schedule's row, less its name. The moments are in UTC."""

    recurrence: str
    queue: str
    declared_at: datetime
    last_tick: datetime | None
    next_tick: datetime


class TickPlan(NamedTuple):
    """What a scheduler is to do about a schedule now."""

    ticks: list[datetime]  # to publish, oldest first
    skips: bool  # whether earlier ones are left out
    state: ScheduleState  # to store with them
    again_at: datetime


class Schedule:
    """A message that a :class:`Scheduler` publishes again and again.

    :param name: identifies it among all processes.
    :param when: a cron expression, or the time between ticks as seconds or a timedelta.
    :param message: what each tick publishes. Its metadata gains ``scheduled_for``.
    :param queue: the name of a queue, or a :class:`Stream`.
    :param tz: the time zone of a cron expression.
    :param catch_up: how many of the ticks that no scheduler ran for are published late. They are the latest ones.
    """

    def __init__(
        self,
        name: str,
        when: str | Duration,
        message: Message,
        *,
        queue: str | Stream = "default",
        tz: str = "UTC",
        catch_up: int = 1,
    ):
        self.name = checks.name("name", name)
        self.message = checks.instance("message", message, Message)
        self.queue = queue if isinstance(queue, Stream) else checks.name("queue", queue)
        self.catch_up = checks.integer("catch_up", catch_up, least=0, most=1_000_000)
        self._times: Cron | Interval
        if isinstance(when, str):
            self._times = Cron.checked("when", when, tz)
            self.recurrence = " ".join([*when.split(), tz])
        else:
            Cron.checked("when", "* * * * *", tz)  # an interval needs no zone, but a wrong one is still a mistake
            self._times = Interval(step := timedelta(seconds=checks.seconds("when", when)))
            if step < _SHORTEST:
                raise ValueError(f"when must be at least {_SHORTEST.total_seconds()} seconds, not {when!r}")
            self.recurrence = f"every {step.total_seconds():.15g} s"
        if message.dedupe_id is not None:
            raise ValueError("a schedule's message takes no dedupe_id: it would drop ticks, and each comes once anyway")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r}, {self.recurrence}>"

    def next_tick(self, after: datetime) -> datetime:
        """The first tick that is later than an aware datetime, in UTC."""
        checks.optional_moment("after", checks.instance("after", after, datetime))
        return self._times.after(after)

    def message_for(self, tick: datetime) -> Message:
        """The message that this tick publishes."""
        message = copy.copy(self.message)
        message.metadata = {**message.metadata, "scheduled_for": tick.isoformat()}
        return message

    def resolved(self) -> Schedule:
        """A copy for a service to keep. See ``Stream.resolve``.

        :meta private:
        """
        schedule = copy.copy(self)
        schedule.queue = self.queue.resolve() if isinstance(self.queue, Stream) else self.queue
        return schedule

    def initial_state(self, now: datetime) -> ScheduleState:
        """:meta private:"""
        queue = self.queue if isinstance(self.queue, str) else self.queue.name
        return ScheduleState(self.recurrence, queue, now, None, self._times.after(now))

    def plan(self, state: ScheduleState, started: datetime, now: datetime) -> TickPlan:
        """For a scheduler that has been running since ``started``.

        Missed ticks begin at the stored ``next_tick``, which may be that of an earlier ``when``. So a new ``when`` does
        not catch up on times at which the old one was running.

        :meta private:
        """
        done = state.last_tick or state.declared_at
        attended_from = min(max(started, now - MAX_LATENESS), now)
        missed = self._between(max(done, state.next_tick - _INSTANT), attended_from, self.catch_up + 1)
        skips = len(missed) > self.catch_up
        if skips and now < state.next_tick + GRACE:
            return TickPlan([], False, state, state.next_tick + GRACE)
        ticks = missed[skips:] + self._between(max(done, attended_from), now)
        new = self.initial_state(max(now, done))._replace(
            declared_at=state.declared_at, last_tick=ticks[-1] if ticks else state.last_tick
        )
        return TickPlan(ticks, skips, new, new.next_tick)

    def _between(self, after: datetime, until: datetime, most: int | None = None) -> list[datetime]:
        """The latest ``most`` ticks of that time, oldest first. It walks backwards, so a long stop costs no more."""
        ticks: list[datetime] = []
        while until > after and len(ticks) != most and (tick := self._times.latest(until)) > after:
            ticks.append(tick)
            until = tick - _INSTANT
        return ticks[::-1]
