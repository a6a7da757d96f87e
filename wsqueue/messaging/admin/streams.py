"""Which streams there are, and what each keeps."""

from __future__ import annotations

from dataclasses import dataclass

from wsqueue.messaging.admin.base import AdminBase
from wsqueue.postgres.connections import TIMEOUT


@dataclass(frozen=True)
class StreamSnapshot:
    name: str
    messages: int
    bytes: int
    oldest_age: float | None
    newest_age: float | None
    retain: float
    max_bytes: int | None
    subscribers: list[str]
    upkeep_age: float


_SNAPSHOTS = """
SELECT name, s.messages, s.bytes, extract(epoch FROM clock_timestamp() - oldest)::float8,
       extract(epoch FROM clock_timestamp() - newest)::float8, s.retain, s.max_bytes, subscribers, upkeep_age
FROM wsqueue.stream, wsqueue.stream_stats(name) s WHERE name = coalesce(%s, name) ORDER BY name
"""

# A subscription's version was drawn from the same sequence as the ids.
_TAKERS = """
SELECT queue, regex IS NULL OR '.' || %(type)s ~ regex COLLATE "C", version < %(id)s
FROM wsqueue.subscription WHERE stream = %(stream)s ORDER BY queue
"""


class Streams(AdminBase):
    def streams(self, timeout: float = TIMEOUT) -> list[str]:
        return [name for (name,) in self._database.query("SELECT name FROM wsqueue.stream ORDER BY 1", timeout=timeout)]

    def stream_snapshots(self, name: str | None = None, timeout: float = TIMEOUT) -> list[StreamSnapshot]:
        """Of the stream of this name, if it exists, or of all."""
        return [StreamSnapshot(*row) for row in self._database.query(_SNAPSHOTS, [name], timeout=timeout)]

    def subscribers_for(self, stream: str, id: int, type: str) -> list[tuple[str, bool, bool]]:
        """Each subscriber, whether it takes this type, and whether it had subscribed when this id was published."""
        return self._database.query(_TAKERS, {"stream": stream, "id": id, "type": type})
