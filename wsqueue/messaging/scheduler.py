"""The service that publishes the ticks of schedules.

Schedulers elect no leader. Each reads a schedule's row with the database's time, and works out what is due. It then
moves the row on, provided that it is still as it was read, and publishes the ticks in the same transaction. So of the
schedulers that race for a tick one commits it, and a crash leaves both the row and the message or neither.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from typing import Any

import psycopg2

from wsqueue.backoff import Backoff
from wsqueue.core import checks
from wsqueue.core.deadline import Deadline
from wsqueue.core.outage import Outage
from wsqueue.core.service import Run, Service
from wsqueue.errors import DatabaseUnavailable
from wsqueue.events import Events
from wsqueue.messaging import drivers
from wsqueue.messaging.broker import Broker
from wsqueue.messaging.schedule import GRACE, Schedule, ScheduleState, TickPlan
from wsqueue.messaging.stream import Stream
from wsqueue.postgres.connections import translate

log = logging.getLogger(__name__)

#: All rows are read at least this often, because clocks drift and step, and a failover can undo a tick.
REFRESH = 10.0
#: The server ends a tick's transaction that is silent for this many seconds, so that a frozen process frees the row.
FROZEN_AFTER = 10.0

_RACE_LOST = 0.05  # the wait for another scheduler's commit
_KEEP_CONNECTION = 2.0  # for a tick that is due this soon
_AFTER_FAILURE = Backoff(0.1, maximum=REFRESH)
_OPENING = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '2s';"
    " SET LOCAL idle_in_transaction_session_timeout = {:.0f}"
)


class Scheduler(Service):
    """Publishes each tick of the schedules exactly once, however many processes run them."""

    latest_run: SchedulerRun | None

    def __init__(self, broker: Broker, *schedules: Schedule):
        super().__init__()
        self.broker = checks.instance("broker", broker, Broker)
        self.schedules = tuple(checks.instance("each schedule", each, Schedule).resolved() for each in schedules)
        if twice := [name for name, count in Counter(each.name for each in schedules).items() if count > 1]:
            raise ValueError(f"two schedules have the name {twice[0]!r}")
        for each in self.schedules:
            if isinstance(each.queue, Stream) and each.queue.database is not broker.database:
                raise ValueError(f"the stream of the schedule {each.name!r} comes from another broker")
            broker.publisher.record(each.message)  # refuses now what no tick could store
        self._counts = Counter(published=0, failures=0)

    def _new_run(self) -> SchedulerRun:
        return SchedulerRun(self.broker, self.schedules, self.events, self._counts)

    def stats(self) -> dict[str, Any]:
        """The ticks that this scheduler has published, its failures to, and whether it has the database."""
        run = self.latest_run
        return {**self._counts, "connected": bool(run and not run.ended.is_set() and not run.outage.active)}

    def __repr__(self) -> str:
        names = ", ".join(repr(each.name) for each in self.schedules) or "nothing"
        return f"<Scheduler of {names}, {'running' if self.running else 'stopped'}>"


@dataclass
class _Timer:
    """When a run next checks whether a schedule has a tick to publish."""

    schedule: Schedule
    due: Deadline = field(default_factory=lambda: Deadline(0))
    failures: int = 0  # in a row
    #: Whether the row has had this definition. Two that differ must not overwrite each other at every check.
    announced: bool = False


class SchedulerRun(Run):
    def __init__(self, broker: Broker, schedules: Collection[Schedule], events: Events, counts: Counter[str]):
        super().__init__("scheduler")
        self.outage = Outage(self._disconnected, self._reconnected)
        self._broker, self._database = broker, broker.database
        self._events, self._counts = events, counts
        self._timers = {each.name: _Timer(each) for each in schedules}
        # Not the handlers' pool, where slow handlers could keep a tick waiting.
        self._pool = self._database.transaction_pool(1)
        self._database.prepare()
        for each in schedules:
            if isinstance(each.queue, Stream):
                each.queue.declare()
        self._started: dict[str, datetime] = {}  # the time of each schedule's first reading
        self._read(list(self._timers))

    def work(self) -> None:
        leave_maintenance = self._broker.maintenance.join()
        refresh = Deadline(0)
        try:
            while not self.stopping.is_set():
                everything = refresh.passed
                try:
                    self._publish_due([name for name, timer in self._timers.items() if everything or timer.due.passed])
                except DatabaseUnavailable as error:
                    self.stopping.wait(self.outage.failed(error))
                    continue
                self.outage.succeeded()
                if everything:
                    refresh = Deadline(REFRESH)
                wait = min((timer.due.left() for timer in self._timers.values()), default=REFRESH)
                if wait > _KEEP_CONNECTION:
                    self._pool.close()
                self.stopping.wait(refresh.left(wait))
        finally:
            self._pool.close()
            leave_maintenance()

    def wake(self) -> None:
        """The one thread waits on ``stopping`` itself."""

    def left(self) -> str:
        return "it waits for the database. A tick that is not committed is published by the next scheduler"

    def _read(self, names: list[str]) -> list[tuple[str, datetime, ScheduleState]]:
        """Each schedule's name, the time and its state. One that has no row gets one."""
        found, query = [], partial(self._database.query, via=self._database.services)
        while names:
            rows, names = query("SELECT * FROM wsqueue.read_schedules(%s::text[])", [names]), []
            for row in rows:
                now, name, *state = map(_in_utc, row)
                self._started.setdefault(name, now)
                if state[0] is not None:
                    found.append((name, now, ScheduleState(*state)))
                    continue
                new = self._timers[name].schedule.initial_state(now)
                query(
                    "SELECT wsqueue.declare_schedule(%s, %s, %s, %s, %s)",
                    (name, new.recurrence, new.queue, now, new.next_tick),
                )
                names.append(name)
        return found

    def _publish_due(self, names: list[str]) -> None:
        found, read_at = self._read(names), time.monotonic()
        for name, now, state in found:
            if self.stopping.is_set():
                return
            timer = self._timers[name]
            plan = timer.schedule.plan(state, self._started[name], now)
            restate = not timer.announced or now > state.next_tick + GRACE  # no scheduler runs the stored definition
            changed = plan.ticks or plan.skips or (restate and plan.state != state)
            try:
                won = not changed or self._commit(timer.schedule, state, plan)
            except Exception as error:
                self._failed(timer, error)
                continue
            timer.failures, timer.announced = 0, timer.announced or won
            left = (plan.again_at - now).total_seconds() - (time.monotonic() - read_at)
            timer.due = Deadline(left if won else _RACE_LOST)
            if changed and won:
                self._report(name, state, plan)

    def _commit(self, schedule: Schedule, seen: ScheduleState, plan: TickPlan) -> bool:
        """Store the plan's state with its ticks. Returns False if another scheduler came first."""
        connection, new = self._pool.acquire(Deadline(REFRESH)), plan.state
        try:
            connection.begin(_OPENING.format(FROZEN_AFTER * 1000))
            won = drivers.execute(
                connection.raw,
                self._database.sql("SELECT wsqueue.advance_schedule(%s, %s, %s, %s, %s, %s, %s, %s)"),
                (
                    *(schedule.name, seen.declared_at, seen.last_tick, seen.next_tick),
                    *(new.recurrence, new.queue, new.last_tick, new.next_tick),
                ),
            ) == (True,)
            if won and plan.ticks:
                messages = map(schedule.message_for, plan.ticks)
                if isinstance(schedule.queue, Stream):
                    schedule.queue.publish_many(messages, conn=connection.raw)
                else:
                    self._broker.publish_many(messages, queue=schedule.queue, conn=connection.raw)
            connection.commit("")
        except BaseException as error:
            connection.close()  # which rolls back, and after a failover leads to the new primary
            if isinstance(error, psycopg2.Error):
                raise translate(error, self._database.dsn) from None
            raise
        finally:
            self._pool.release(connection)
        return won

    def _report(self, name: str, seen: ScheduleState, plan: TickPlan) -> None:
        if plan.skips:
            log.warning("the schedule %r skips ticks from %s on, for which no scheduler ran", name, seen.next_tick)
            self._events.emit("schedule.skipped", name=name, since=seen.next_tick)
        self._counts["published"] += len(plan.ticks)
        for tick in plan.ticks:
            self._events.emit("schedule.published", name=name, scheduled_for=tick)

    def _failed(self, timer: _Timer, error: Exception) -> None:
        """One schedule's trouble, such as a deleted stream or a middleware's error, does not stop the others."""
        timer.failures += 1
        timer.due = Deadline(_AFTER_FAILURE(timer.failures))
        self._counts["failures"] += 1
        name, transient = timer.schedule.name, isinstance(error, DatabaseUnavailable)
        log.log(
            logging.WARNING if transient else logging.ERROR,
            "the schedule %r could not publish, and tries again: %s",
            *(name, error),
            exc_info=None if transient or timer.failures > 1 else error,
        )
        self._events.emit("schedule.failed", name=name, error=type(error).__name__)

    def _disconnected(self, error: Exception) -> None:
        log.warning("the scheduler waits for the database: %s", error)
        self._events.emit("scheduler.disconnected", reason=str(error))

    def _reconnected(self) -> None:
        log.info("the scheduler has the database again")
        self._events.emit("scheduler.reconnected")


def _in_utc(value: Any) -> Any:
    return value.astimezone(timezone.utc) if isinstance(value, datetime) else value
