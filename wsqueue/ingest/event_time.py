"""How far an ingest is behind its feed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from wsqueue.errors import Fatal
from wsqueue.websocket.frames import BadMessage

log = logging.getLogger(__name__)

_MOST_ASKED = 20  # event_time is called for at most this many of a batch's last items
_LATEST = 1e11  # the year 5138 in seconds, and 1973 in milliseconds


class EventClock:
    def __init__(self, name: str, event_time: Callable[[Any], object]):
        self._name = name
        self._event_time = event_time
        self._logged: set[type] = set()

    def latest(self, items: Sequence[Any]) -> float | None:
        """The Unix time of the last item that has one."""
        for item in reversed(items[-_MOST_ASKED:]):
            try:
                if type(item) is not BadMessage and (moment := self._event_time(item)) is not None:
                    return _unix_time(moment)
            except Fatal:
                raise
            except Exception as error:
                if type(error) not in self._logged:
                    self._logged.add(type(error))
                    log.exception("event_time failed in the ingest %r, so such items give no lag", self._name)
        return None


def _unix_time(moment: object) -> float:
    if isinstance(moment, datetime):
        if moment.utcoffset() is None:
            raise ValueError("event_time gave a naive datetime; give it a time zone")
        return moment.timestamp()
    if isinstance(moment, bool) or not isinstance(moment, (int, float)):
        raise TypeError(f"event_time must give a datetime, a Unix time or None, not {type(moment).__name__}")
    if not 0 <= moment < _LATEST:
        raise ValueError(f"event_time must give a Unix time in seconds, not {moment!r}; divide milliseconds by 1000")
    return float(moment)
