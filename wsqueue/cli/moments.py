"""Moments as people type them: with a time zone, or as a time ago by the database's clock."""

from __future__ import annotations

import re
from datetime import datetime, timezone

import click

from wsqueue.cli import units
from wsqueue.messaging import Broker
from wsqueue.messaging.stream import Since

#: A moment as it was typed. A float is so many seconds ago.
When = Since | float


def read_when(ctx: click.Context, option: click.Parameter, text: str | None) -> When | None:
    if text is None:
        return None
    if text == "earliest" and option.name == "since":
        return "earliest"
    if re.fullmatch(r"[0-9.]+\s*[a-z]+", text):
        return units.seconds(text)
    try:
        moment = datetime.fromisoformat(re.sub("Z$", "+00:00", text))
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither like 2027-01-31T09:30Z nor a time ago like 15m.") from None
    if moment.tzinfo is None:
        raise click.BadParameter(f"{text!r} has no time zone; end it with Z or an offset such as +01:00.")
    return moment


def ago(broker: Broker, seconds: float) -> datetime:
    return datetime.fromtimestamp(max(0, broker.admin.now() - seconds), timezone.utc)


def since(broker: Broker, when: When | None) -> Since | None:
    return ago(broker, when) if isinstance(when, float) else when
