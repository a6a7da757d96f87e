"""Counts, times, sizes and limits as the command line, the dashboard and notebooks show them."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def limit_text(quota: Mapping[str, Any]) -> str:
    """A limit of ``quotas()`` in the words that ``wsqueue limits set`` takes."""
    time = f"per {exact(quota['per'])}" if quota["resets"] is None else f"resets {quota['resets']} in {quota['tz']}"
    return " ".join(filter(None, (f"{quota['count']:,}", quota["unit"], time, "for all keys" * quota["all_keys"])))


def moment(when: datetime | float | None) -> str:
    """A datetime or a Unix time, in the one form that operators see."""
    if when is None:
        return "-"
    when = when.astimezone(timezone.utc) if isinstance(when, datetime) else datetime.fromtimestamp(when, timezone.utc)
    return f"{when:%Y-%m-%d %H:%M:%S} UTC"


def retention(retain: float, max_bytes: int | None) -> str:
    """What a stream keeps."""
    return exact(retain) + (f", up to {size(max_bytes)}" if max_bytes else "") if retain else "nothing"


def size(count: int) -> str:
    """Bytes as people read them."""
    power = min(4, (len(str(count)) - 1) // 3)
    amount = count / 1000**power
    return f"{round(amount, 1 if amount < 10 else 0):g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def duration(seconds: float | None) -> str:
    """A time as people read it, in its one largest unit."""
    if seconds is None:
        return "-"
    size, unit = next((each for each in _UNITS if seconds >= each[0]), (1, "s"))
    amount = max(0, seconds) / size
    return f"{round(amount, 1 if amount < 10 else 0):g} {unit}"


def exact(seconds: float) -> str:
    """A time that is a setting, and so is not rounded: in the largest unit of which it is a whole number."""
    size, unit = next((each for each in _UNITS if seconds % each[0] == 0), (1, "s"))
    return f"{Decimal(repr(seconds / size)).normalize():f} {unit}"
