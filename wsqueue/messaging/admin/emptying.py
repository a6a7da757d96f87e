"""Emptying a schema between two tests."""

from __future__ import annotations

import re

from wsqueue.messaging.admin.base import AdminBase
from wsqueue.postgres import steps

# What running services and an application's declarations rely on, and what belongs to no queue.
_KEPT = re.compile(r"migration|queue|consumer|stream|subscription|ingest.*|limiter.*")
_RESET = """
UPDATE wsqueue.queue SET paused = false, handled = 0;
UPDATE wsqueue.consumer SET handled = 0;
UPDATE wsqueue.stream SET messages = 0, bytes = 0, expired_to = '-infinity'
"""


class Emptying(AdminBase):
    def empty_everything(self) -> None:
        """For tests: delete all that queues and streams hold or remember. It is not safe beside working handlers."""
        ours = re.findall(r"TABLE wsqueue\.(\w+)", "".join(migration.sql for migration in steps.migrations()))
        tables = self._database.query(
            "SELECT tablename FROM pg_tables WHERE schemaname = %s AND tablename = ANY (%s)",
            (self._database.schema, [name for name in ours if not _KEPT.fullmatch(name)]),
        )
        self._database.query("".join(f"DELETE FROM wsqueue.{name};" for (name,) in tables) + _RESET)
