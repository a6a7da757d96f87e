"""Picking a value out of a JSON payload, for options such as ``--key-field customer.id``."""

from __future__ import annotations

from typing import Any


def pick(payload: Any, path: str | None) -> Any:
    """The value at a dot-separated path, or None if there is none."""
    if path is None or not isinstance(payload, (dict, list)):
        return None
    if isinstance(payload, dict) and path in payload:  # tried first, because a field's name may contain a dot
        return payload[path]
    step, _, rest = path.partition(".")
    if isinstance(payload, dict):
        inner = payload.get(step)
    else:
        inner = payload[int(step)] if step.isdecimal() and int(step) < len(payload) else None
    return pick(inner, rest) if rest else inner
