"""Reading the fields of a query string or a form. An empty field counts as absent."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timezone
from typing import Any

from werkzeug.exceptions import BadRequest, NotFound

from wsqueue.core import checks
from wsqueue.errors import SerializationError
from wsqueue.messaging.admin.dead_letters import parse_group
from wsqueue.messaging.admin.search import KEPT, LAST_AFTER, STATES
from wsqueue.messaging.message import check_key

Fields = Mapping[str, str]


def _integer(least: int, most: int) -> Callable[[str, str], int]:
    def parse(name: str, text: str) -> int:
        try:
            number = int(text)
        except ValueError:
            raise ValueError(f"{name} must be a whole number, not {text!r}") from None
        return checks.integer(name, number, least=least, most=most)

    return parse


_PARSERS: dict[str, Callable[[str, str], Any]] = {
    **dict.fromkeys(("queue", "type", "error"), checks.name),
    **dict.fromkeys(("id", "message"), _integer(1, 2**63 - 1)),
    "after": _integer(0, LAST_AFTER),
    "line": _integer(-(2**63), 2**63 - 1),
    "key": check_key,
    "state": lambda name, text: checks.choice(name, text, (*STATES, KEPT)),
    "group": lambda name, text: parse_group(text),
    "died_by": lambda name, text: datetime.fromisoformat(text).astimezone(timezone.utc),
}


def optional(fields: Fields, name: str) -> Any:
    try:
        return _PARSERS[name](name, text) if (text := fields.get(name)) else None
    except (ValueError, OverflowError, SerializationError) as error:
        raise BadRequest(f"{error}.") from None


def required(fields: Fields, name: str) -> Any:
    if (value := optional(fields, name)) is None:
        raise BadRequest(f"{name} is missing.")
    return value


def existing(kind: str, name: str, names: Collection[str]) -> str:
    """A mistyped name must not look like a healthy, empty queue."""
    if name not in names:
        raise NotFound(f"There is no {kind} {name!r}" + " with a message or a consumer" * (kind == "queue") + ".")
    return name
