"""Undoing what a handler does to the session of an application's connection.

wsqueue resets its own connections wholesale. An application's may hold settings and objects that the application put
there and relies on, so here only the handler's changes are undone. They are found from the text of its statements, and
a handler that makes none pays nothing.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from wsqueue.messaging import drivers
from wsqueue.messaging.transactions.statements import IN_PARAMETERS, Traits
from wsqueue.postgres.connections import literal

#: Restored even if no statement names them, because applications often set them inside a function.
ALWAYS_RESTORED = ("session_authorization", "role", "search_path")

#: SQL for the settings that a transaction begins with.
STATE = ", ".join(
    f"current_setting('{name}')" for name in ("transaction_isolation", "transaction_read_only", *ALWAYS_RESTORED)
)

_SET_IN_SESSION = "ARRAY(SELECT lower(name) FROM pg_settings WHERE source = 'session')"

# For each kind of object in a session: a query for those that it has, and the SQL that removes them all.
_OBJECTS = {
    "pg_cursors WHERE is_holdable AND name <> 'wsqueue_guard'": "CLOSE ALL",
    "pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema()": "DISCARD TEMP",
    "pg_listening_channels()": "UNLISTEN *",
    "pg_prepared_statements WHERE from_sql": """DO $$ DECLARE made text; BEGIN
        FOR made IN SELECT name FROM pg_prepared_statements WHERE from_sql LOOP
            EXECUTE 'DEALLOCATE ' || quote_ident(made);
        END LOOP; END $$""",  # not DEALLOCATE ALL, which would take those that the driver has prepared
    "pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid() AND objid::int8 <> ({tag} & 4294967295)": (
        "SELECT pg_advisory_unlock_all()"
    ),
}


class SessionState(NamedTuple):
    """The values of ``STATE``."""

    isolation: str
    read_only: str
    user: str
    role: str
    search_path: str

    @property
    def restored(self) -> tuple[str, ...]:
        """Those of ``ALWAYS_RESTORED``."""
        return self[2:]


class SessionChanges:
    def __init__(self, raw: Any, tag: int, initial: Iterable[str] | None):
        """``initial`` are the values of ``ALWAYS_RESTORED``, or None if others have run SQL in the transaction."""
        self._raw = raw
        self._tag = tag
        self._trusted = initial is not None  # whether a value that is read now is the session's, and not a SET LOCAL's
        self._local: set[str] = set()
        self._undo_settings = _undo_initial(tuple(initial or ())).copy()  # in the order in which they must run
        self.undo_objects: list[str] | None = None  # a rollback does not remove all of these

    def before(self, traits: Traits, params: object) -> None:
        """Note what a statement is about to change."""
        if traits.settings and (names := sorted(self._changed_by(traits, params) - self._undo_settings.keys())):
            values = self._select(f"current_setting({literal(name)}, true)" for name in names)
            for name, value in zip(names, values, strict=True):
                known = self._trusted and name not in self._local
                self._undo_settings[name] = _undo(name, value, value if known else None)
            # The user and the role go first, for the privilege to change the others.
            order = sorted(self._undo_settings, key=lambda name: (name != "session_authorization", name != "role"))
            self._undo_settings = {name: self._undo_settings[name] for name in order}
        if traits.local_settings:
            self._local |= _named(traits.local_settings, params)
        if traits.session_objects and self.undo_objects is None:
            had = self._select(f"EXISTS (SELECT FROM {source.format(tag=self._tag)})" for source in _OBJECTS)
            self.undo_objects = [undo for undo, own in zip(_OBJECTS.values(), had, strict=True) if not own]

    def _changed_by(self, traits: Traits, params: object) -> set[str]:
        names = _named(traits.settings, params)
        if "all" in names:  # RESET ALL takes away what the application has set
            names = (names - {"all"}) | _named(self._select([_SET_IN_SESSION])[0], None)
        return names

    def undo(self) -> list[str]:
        """The statements that leave the session as it was, once the transaction commits."""
        settings = [f"SELECT {', '.join(self._undo_settings.values())}"] if self._undo_settings else []
        return settings + (self.undo_objects or [])

    def _select(self, expressions: Iterable[str]) -> tuple[Any, ...]:
        return drivers.execute(self._raw, f"SELECT {', '.join(expressions)}") or ()


def _named(names: Iterable[str], params: object) -> set[str]:
    found = set(names)
    if IN_PARAMETERS in found:
        found.remove(IN_PARAMETERS)
        values = params.values() if isinstance(params, Mapping) else params if isinstance(params, (list, tuple)) else ()
        found |= {value.lower() for value in values if isinstance(value, str) and re.fullmatch(r"[\w.]{1,200}", value)}
    return {name for name in found if not name.startswith("transaction_")}


@functools.lru_cache(maxsize=64)
def _undo_initial(values: tuple[str, ...]) -> dict[str, str]:
    return {name: _undo(name, value, value) for name, value in zip(ALWAYS_RESTORED, values, strict=False)}


def _undo(name: str, was: str | None, to: str | None) -> str:
    """SQL that sets a setting which has changed, for the session. ``to=None`` gives it its default."""
    return (
        f"CASE WHEN current_setting({literal(name)}, true) IS DISTINCT FROM {literal(was)}"
        f" THEN set_config({literal(name)}, {literal(to)}, false) END"
    )
