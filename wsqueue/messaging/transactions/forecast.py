"""The state in which a consumer expects to find an application's psycopg2 connection: as it last left it.

That spares a handler's transaction the round trip for reading it. The server checks the forecast before the handler's
first statement, because the application may have used the connection meanwhile.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from psycopg2 import extensions

from wsqueue.messaging import drivers
from wsqueue.messaging.transactions.session import SessionState
from wsqueue.postgres.connections import literal

_REFUSED, _NO_PRIVILEGE = "WQ004", "42501"
_ISOLATION = {
    extensions.ISOLATION_LEVEL_READ_UNCOMMITTED: "ISOLATION LEVEL READ UNCOMMITTED",
    extensions.ISOLATION_LEVEL_READ_COMMITTED: "ISOLATION LEVEL READ COMMITTED",
    extensions.ISOLATION_LEVEL_REPEATABLE_READ: "ISOLATION LEVEL REPEATABLE READ",
    extensions.ISOLATION_LEVEL_SERIALIZABLE: "ISOLATION LEVEL SERIALIZABLE",
}

# None stays for a connection whose forecast has failed, because the server logs each failure.
_states: weakref.WeakKeyDictionary[Any, SessionState | None] = weakref.WeakKeyDictionary()


def note(raw: Any, state: SessionState) -> None:
    """A transaction that began in this state has committed."""
    if state.read_only == "off" and _states.get(raw, state) is not None:
        _states[raw] = state


def state_of(raw: Any) -> SessionState | None:
    return None if raw.autocommit else _states.get(raw)


def opening(tag: int, state: SessionState) -> str:
    """SQL that takes the tag, or fails if the session is in another state."""
    return f"SELECT wsqueue.open_as_forecast({tag}, {_as_sql(state)})"


@functools.lru_cache(maxsize=64)
def _as_sql(state: SessionState) -> str:
    return ", ".join(map(literal, state))


def has_failed(raw: Any, error: Any, prefix: str) -> bool:
    """Whether the error is that of the :func:`opening` in ``prefix``, which ends the connection's forecasts."""
    failed = drivers.sqlstate(error) == _REFUSED
    if drivers.sqlstate(error) == _NO_PRIVILEGE:  # that for the schema has a position, and that for the function a name
        position, message = error.diag.statement_position, error.diag.message_primary
        failed = int(position) <= len(prefix) if position else "open_as_forecast" in message
    if failed:
        _states[raw] = None
    return failed


def restart(raw: Any) -> None:
    """After a failed :func:`opening`, begin again as the driver did.

    Its ``rollback()`` would invalidate the handler's named cursors, and AND CHAIN loses a failed transaction's modes.
    """
    isolation = _ISOLATION.get(raw.isolation_level, "")
    access = {True: "READ ONLY", False: "READ WRITE", None: ""}[raw.readonly]
    deferrable = {True: "DEFERRABLE", False: "NOT DEFERRABLE", None: ""}[raw.deferrable]
    drivers.execute(raw, f"ROLLBACK; BEGIN {isolation} {access} {deferrable}")
