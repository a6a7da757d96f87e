"""The positions at which ingests resume."""

from __future__ import annotations

from typing import Any

from wsqueue.messaging import codec
from wsqueue.messaging.admin.base import AdminBase

_SET = """
INSERT INTO wsqueue.ingest (name, checkpoint) VALUES (%s, %s)
ON CONFLICT (name) DO UPDATE SET checkpoint = excluded.checkpoint
"""
_RUNNING = """
SELECT 1 FROM wsqueue.ingest WHERE name = %s AND leader IS NOT NULL AND NOT wsqueue.lapsed(beat, lease, presence)
"""


class Checkpoints(AdminBase):
    def checkpoint(self, name: str) -> Any:
        rows = self._database.query("SELECT checkpoint FROM wsqueue.ingest WHERE name = %s", (name,))
        return codec.loads(rows[0][0]) if rows and rows[0][0] is not None else None

    def set_checkpoint(self, name: str, value: Any) -> None:
        self._database.query(_SET, (name, codec.dumps(value, "the checkpoint")))

    def checkpoint_names(self) -> set[str]:
        return {
            name for (name,) in self._database.query("SELECT name FROM wsqueue.ingest WHERE checkpoint IS NOT NULL")
        }

    def has_ingest(self, name: str) -> bool:
        return bool(self._database.query("SELECT 1 FROM wsqueue.ingest WHERE name = %s", (name,)))

    def ingest_is_running(self, name: str) -> bool:
        return bool(self._database.query(_RUNNING, (name,)))

    def forget_ingest(self, name: str) -> bool:
        """Delete the ingest's record with its checkpoint, unless it is running. Returns whether it was deleted."""
        return bool(self._database.query("SELECT wsqueue.forget_ingest(%s)", (name,))[0][0])
