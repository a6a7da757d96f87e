"""Argument checks. Each returns the value it accepts, and raises an error that names the argument."""

from __future__ import annotations

import inspect
import re
from collections.abc import AsyncGenerator, Collection, Coroutine, Generator
from datetime import datetime, timedelta
from typing import TypeVar, cast

T = TypeVar("T")
Duration = float | timedelta

#: About thirty years: longer than any real wait, and short enough for every lock and timestamp.
MAX_SECONDS = 1e9
MAX_NAME = 128

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def seconds(argument: str, value: object, *, zero: bool = False) -> float:
    """Accept a finite time above zero, or with ``zero`` from zero on. Use the result: the value may be a timedelta."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{argument} must be a number of seconds or a timedelta, not {type(value).__name__}")
    if not 0 <= value <= MAX_SECONDS or (value == 0 and not zero):
        least = "0 or more" if zero else "more than 0"
        raise ValueError(f"{argument} must be {least} and at most {MAX_SECONDS:,.0f} seconds, not {value!r}")
    return float(value)


def optional_seconds(argument: str, value: object, *, zero: bool = False) -> float | None:
    return None if value is None else seconds(argument, value, zero=zero)


def store_seconds(settings: object, field: str, *, zero: bool = False, optional: bool = False) -> None:
    """Check a duration in a frozen dataclass, and leave it there as seconds."""
    check = optional_seconds if optional else seconds
    object.__setattr__(settings, field, check(field, getattr(settings, field), zero=zero))


def optional_moment(argument: str, value: object) -> datetime | None:
    """Accept an aware datetime."""
    if value is None:
        return None
    if not isinstance(value, datetime):
        raise TypeError(f"{argument} must be a datetime, not {type(value).__name__}")
    if value.utcoffset() is None:
        raise ValueError(f"{argument} is a naive datetime; give it a time zone, as in datetime.now(timezone.utc)")
    return value


def integer(argument: str, value: object, *, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{argument} must be an integer, not {type(value).__name__}")
    if value < least or (most is not None and value > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{argument} must be {bounds}, not {value}")
    return value


def optional_integer(argument: str, value: object, *, least: int = 1, most: int | None = None) -> int | None:
    return None if value is None else integer(argument, value, least=least, most=most)


#: The value of a subclass of ``str``, such as an enum's member, whose ``str()`` and ``format()`` may be something else.
plain = str.__str__


def name(argument: str, value: object) -> str:
    """Accept a short text that is safe to store and to log. Use the result: the value may be an enum's member."""
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a str, not {type(value).__name__}")
    value = plain(value)
    if not 0 < len(value) <= MAX_NAME:
        raise ValueError(f"{argument} must have 1 to {MAX_NAME} characters, not {len(value)}")
    if _UNPRINTABLE.search(value):
        raise ValueError(f"{argument} must not contain control characters or surrogates: {value!r}")
    return value


def function(argument: str, value: T) -> T:
    """Accept a synchronous callable. This takes a microsecond or two, which is too long for a hot path."""
    if not callable(value):
        raise TypeError(f"{argument} must be callable, not {type(value).__name__}")
    # Calling one of these does none of its work, which would pass for success.
    for called in (value, type(value).__call__):
        if inspect.iscoroutinefunction(called) or inspect.isasyncgenfunction(called):
            raise TypeError(f"{argument} must be an ordinary function, not `async def`: wsqueue runs it on a thread")
    return value


def ran(argument: str, result: object) -> None:
    """Refuse what a callback returned if it is work yet to be done, as from an ``async def`` behind a decorator."""
    if result is not None and isinstance(result, (Coroutine, Generator, AsyncGenerator)):
        if not isinstance(result, AsyncGenerator):
            result.close()
        raise TypeError(f"{argument} returned a {type(result).__name__}, and so has not run: use an ordinary function")


def optional_function(argument: str, value: T) -> T:
    return value if value is None else function(argument, value)


def choice(argument: str, value: T, valid: Collection[T]) -> T:
    if value not in valid:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, valid))}, not {value!r}")
    return cast(T, plain(value)) if isinstance(value, str) else value


def instance(argument: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{argument} must be a {kind.__name__}, not {type(value).__name__}")
    return value
