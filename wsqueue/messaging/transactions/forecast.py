"""The state in which a busy consumer expects to find an application's psycopg2 connection: as it has just left it.

That spares a handler's transaction the round trip for reading it. The server checks the forecast before the handler's
first statement, because the application may have used the connection meanwhile.
"""

from __future__ import annotations

import functools
import time
import weakref
from typing import Any

from wsqueue.messaging.transactions.session import STATE, SessionState
from wsqueue.postgres.connections import literal
from wsqueue.postgres.transaction_connection import seems_alive

_WRONG = "the session has changed, so wsqueue begins this transaction again"

# With the time of the commit. None stays for a connection whose forecast has failed, as the server logs each failure.
_states: weakref.WeakKeyDictionary[Any, tuple[SessionState, float] | None] = weakref.WeakKeyDictionary()


def note(raw: Any, state: SessionState) -> None:
    """A transaction that began in this state has just committed."""
    if state.read_only == "off" and _states.get(raw, True):
        _states[raw] = state, time.monotonic()


def state_of(raw: Any) -> SessionState | None:
    """None also for a connection that may be dead, so that its failure is not taken for the handler's."""
    known = _states.get(raw)
    return known[0] if known and not raw.autocommit and seems_alive(raw, known[1]) else None


@functools.lru_cache(maxsize=64)
def check(state: SessionState) -> str:
    """An SQL expression that fails in any other state."""
    expected = ", ".join(map(literal, state))
    return f"current_setting(CASE WHEN ARRAY[{STATE}] = ARRAY[{expected}] THEN 'role' ELSE '{_WRONG}' END)"


def has_failed(raw: Any, error: Any) -> bool:
    """Whether this error of the driver's comes from :func:`check`. If so, the connection gets no further forecast."""
    if failed := error.pgcode == "42704" and _WRONG in error.diag.message_primary:
        _states[raw] = None
    return bool(failed)
