"""The positions at which ingests resume."""

from __future__ import annotations

from typing import Any

from wsqueue.errors import WSQueueError
from wsqueue.messaging import codec
from wsqueue.messaging.admin.base import AdminBase

# A leader that only seems dead is deposed, or its next batch would move the checkpoint back.
_SET = """
INSERT INTO wsqueue.ingest AS i (name, checkpoint) VALUES (%s, %s)
ON CONFLICT (name) DO UPDATE SET checkpoint = excluded.checkpoint, leader = NULL, leader_name = NULL
WHERE i.leader IS NULL OR wsqueue.lapsed(i.beat, i.lease, i.presence)
RETURNING true
"""


class Checkpoints(AdminBase):
    def checkpoint(self, name: str) -> Any:
        rows = self._database.query("SELECT checkpoint FROM wsqueue.ingest WHERE name = %s", (name,))
        return codec.loads(rows[0][0]) if rows and rows[0][0] is not None else None

    def set_checkpoint(self, name: str, value: Any) -> None:
        if not self._database.query(_SET, (name, codec.dumps(value, "the checkpoint"))):
            raise WSQueueError(f"the ingest {name!r} is running, and would move its checkpoint back; stop it first")

    def checkpoint_names(self) -> set[str]:
        return {
            name for (name,) in self._database.query("SELECT name FROM wsqueue.ingest WHERE checkpoint IS NOT NULL")
        }

    def has_ingest(self, name: str) -> bool:
        return bool(self._database.query("SELECT 1 FROM wsqueue.ingest WHERE name = %s", (name,)))

    def forget_ingest(self, name: str) -> bool:
        """Delete the ingest's record with its checkpoint, unless it is running. Returns whether it was deleted."""
        return bool(self._database.query("SELECT wsqueue.forget_ingest(%s)", (name,))[0][0])
