"""The schedules that schedulers have declared."""

from __future__ import annotations

from dataclasses import dataclass

from wsqueue.messaging.admin.base import AdminBase


@dataclass(frozen=True)
class ScheduleSnapshot:
    name: str
    recurrence: str
    queue: str
    last_tick: float | None  # Unix times
    next_tick: float


_SCHEDULES = """
SELECT name, recurrence, queue, extract(epoch FROM last_tick)::float8, extract(epoch FROM next_tick)::float8
FROM wsqueue.schedule ORDER BY name
"""


class Schedules(AdminBase):
    def schedules(self) -> list[ScheduleSnapshot]:
        return [ScheduleSnapshot(*row) for row in self._database.query(_SCHEDULES)]

    def forget_schedule(self, name: str) -> bool:
        """Delete its record, and return whether it had one. A scheduler that runs it declares it afresh."""
        return bool(self._database.query("DELETE FROM wsqueue.schedule WHERE name = %s RETURNING 1", (name,)))
