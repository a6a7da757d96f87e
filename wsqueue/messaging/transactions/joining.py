"""Which transaction a publish joins: the innermost of this thread's that is in the same PostgreSQL database."""

from __future__ import annotations

import weakref

from wsqueue.core import scope
from wsqueue.core.scope import Scope
from wsqueue.postgres.database import Database

# A restored backup or a branch has the original's system identifier and oids, but not its start time.
_IDENTITY = "SELECT extract(epoch FROM pg_postmaster_start_time())::text, current_database()::text"

_compared: weakref.WeakKeyDictionary[Database, weakref.WeakKeyDictionary[Database, bool]] = weakref.WeakKeyDictionary()


def scope_of(database: Database) -> Scope | None:
    found = scope.innermost()
    while found is not None and found.database is not database and not _same(database, found.database):
        found = found.outer if found.outer is not None and found.outer.thread == found.thread else None
    return found


def _same(one: Database, other: Database | None) -> bool:
    """Whether both are in one database. Aliases and poolers hide that, so the server is asked, once for each pair."""
    if other is None:
        return False
    known = _compared.get(one) or _compared.setdefault(one, weakref.WeakKeyDictionary())
    if (same := known.get(other)) is None:
        same = known[other] = one.dsn.identity == other.dsn.identity or _ask(one, other)
    return same


def _ask(one: Database, other: Database) -> bool:
    first = one.query(_IDENTITY)
    while other.query(_IDENTITY) != first:
        earlier, first = first, one.query(_IDENTITY)
        if first == earlier:  # so the difference is not that of a restart between the two answers
            return False
    return True
