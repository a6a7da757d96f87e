"""Calling a source's callbacks, and what their results and exceptions mean."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import TypeVar

from wsqueue.backoff import Backoff
from wsqueue.core.outage import RECONNECT
from wsqueue.errors import DatabaseUnavailable, Fatal, Retry, Throttled
from wsqueue.websocket import frames
from wsqueue.websocket.protocol import ConnectionEnded

T = TypeVar("T")

#: What on_frame may return besides None. The check for an Iterator is slow, so the usual one is named before it.
ITEM_SOURCES = (list, GeneratorType, Iterator)

_RETRY_BACKOFF = Backoff()


def call(name: str, callback: Callable[..., T], *arguments: object) -> T:
    """Run a callback other than ``on_frame``. Fatal ends the source, and any other exception ends the connection."""
    try:
        return callback(*arguments)
    except (Fatal, ConnectionEnded):
        raise
    except Exception as error:
        # Its text may hold a payload, so only the logged traceback shows that.
        raise ConnectionEnded(f"{name} raised {type(error).__name__}", frames.INTERNAL_ERROR) from error


def wrong_result(result: object) -> TypeError:
    return TypeError(f"on_frame must yield items, or return a list or None, not a {type(result).__name__}")


def requested_delay(error: BaseException | None) -> float | None:
    """The seconds that a callback's Retry or Throttled names, if it does."""
    if isinstance(error, Retry):
        return error.after
    return (error.retry_after or None) if isinstance(error, Throttled) else None


def retry_delay(error: BaseException, failures: int) -> float | None:
    """Under an Ingest, the seconds until a callback that raised this is called again. None if it is not."""
    if (delay := requested_delay(error)) is not None:
        return delay
    if isinstance(error, Retry):
        return _RETRY_BACKOFF(failures)
    return RECONNECT(failures) if isinstance(error, (Throttled, DatabaseUnavailable)) else None
