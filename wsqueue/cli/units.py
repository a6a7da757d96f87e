"""Times and sizes as people type them."""

from __future__ import annotations

import re

import click

_SECONDS_IN = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_DURATION = r"([0-9]+(?:\.[0-9]+)?)?\s*(ms|s|min|m|h|d|)"
_SIZE = r"([0-9]+(?:\.[0-9]+)?)\s*(?:([KMGT])(i?))?B?"


def seconds(text: str) -> float:
    found = re.fullmatch(_DURATION, text.strip())
    if not found or not any(found.groups()):
        raise click.BadParameter(f"{text!r} is not a time such as 90, 15m, 2h or 1d.")
    return float(found[1] or 1) * _SECONDS_IN[found[2]]


def size(text: str) -> int:
    if not (found := re.fullmatch(_SIZE, text.strip(), re.IGNORECASE | re.ASCII)):
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB.")
    power = " KMGT".index((found[2] or " ").upper())
    return round(min(float(found[1]) * float((1024 if found[3] else 1000) ** power), 2.0**63))
