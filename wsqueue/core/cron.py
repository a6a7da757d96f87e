"""Cron expressions in a time zone.

An expression has cron's five fields, or six with the seconds first. One with a fixed hour and minute goes by the wall
clock: a time that summer time repeats comes once, at its first occurrence, and one that it skips comes when the gap
ends. One whose hour or minute begins with ``*`` goes by elapsed time, and so keeps its rhythm through the change.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from wsqueue.core import checks

_MINUTE = timedelta(minutes=1)


@dataclass(frozen=True)
class Cron:
    """The times of an expression. Methods take aware datetimes, and return them in UTC."""

    expression: str
    tz: str = "UTC"

    @classmethod
    def checked(cls, argument: str, expression: str, tz: str) -> Cron:
        """Raises an error that names the argument, unless the zone is known and the expression has times."""
        cron = cls(checks.instance(argument, expression, str), checks.name("tz", tz))
        try:
            now = datetime.now(cron._zone)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"tz must be a time zone such as 'Europe/Berlin', not {tz!r}") from None
        try:
            cron.after(now)
        except (CronSimError, StopIteration, ValueError, TypeError) as error:
            reason = str(error).lower() if isinstance(error, CronSimError) else "it matches no time"
            raise ValueError(
                f"{argument} must be a cron expression such as '0 0 * * *', not {expression!r}: {reason}"
            ) from None
        return cron

    def after(self, moment: datetime) -> datetime:
        """The first time that is later than the moment."""
        return next(time for time in self._times(moment) if time > moment.astimezone(timezone.utc))

    def latest(self, moment: datetime) -> datetime:
        """The last time that is not later than the moment."""
        moment = moment.astimezone(timezone.utc)
        time = next(time for time in self._times(moment, reverse=True) if time <= moment)
        while (following := self.after(time)) <= moment:  # the moment itself, or a time of a repeated hour
            time = following
        return time

    @property
    def _zone(self) -> ZoneInfo | timezone:
        return timezone.utc if self.tz == "UTC" else ZoneInfo(self.tz)

    def _times(self, start: datetime, *, reverse: bool = False) -> Iterator[datetime]:
        zone = self._zone
        local = start.astimezone(zone)
        if any(field.startswith("*") for field in self.expression.split()[-5:-3]):
            yield from (time.astimezone(timezone.utc) for time in CronSim(self.expression, local, reverse))
            return
        for wall in CronSim(self.expression, local.replace(tzinfo=None), reverse):
            time = wall.replace(tzinfo=zone, fold=0)
            while time.astimezone(timezone.utc).astimezone(zone) != time:  # skipped
                time = time.replace(second=0) + _MINUTE
            yield time.astimezone(timezone.utc)
