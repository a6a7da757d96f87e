"""Transactions whose connection the client has lost. The server may keep them open, with their locks, for hours."""

from __future__ import annotations

import secrets
from contextlib import suppress

from wsqueue.core import fork
from wsqueue.errors import DatabaseError
from wsqueue.postgres.database import Database

_FIRST_TRY = 2.0  # seconds. The caller is waiting for its error, and the network may be down


class Orphans:
    """For ``broker.transaction()`` and a long ``publish_many``. A consumer ends its handlers' transactions itself."""

    def __init__(self, database: Database):
        self._database = database
        self._after_fork()
        fork.register(self._after_fork)

    def _after_fork(self) -> None:
        self._tags: set[int] = set()  # changed and copied in single set operations

    @staticmethod
    def opening() -> tuple[int, str]:
        """A new tag, and the SQL by which a transaction takes it.

        The SQL also shortens the server's keepalive, which ends the transaction if this process never gets through.
        """
        tag = -1 - secrets.randbits(62)  # consumers' tags are positive
        return tag, (
            "SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 5;"
            f" SELECT pg_advisory_xact_lock_shared({tag})"
        )

    def add(self, tag: int) -> None:
        """End the transaction now if the server can be reached, and else at a later :meth:`end`."""
        self._tags.add(tag)
        self.end()

    def end(self) -> None:
        """Called before each publish and transaction, which might otherwise wait for an orphan's locks."""
        if self._tags:
            with suppress(DatabaseError):
                for tag in self._tags.copy():
                    self._database.query("SELECT wsqueue.end_transactions(%s, %s)", (tag, tag), timeout=_FIRST_TRY)
                    self._tags.discard(tag)
