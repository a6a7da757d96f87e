"""Installing and upgrading the schema from the numbered files in ``migrations``."""

from __future__ import annotations

import functools
import hashlib
from importlib import resources
from pathlib import Path

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError
from wsqueue.postgres.connections import InternalConnection, SqlError

_MISSING = ("3F000", "42P01")  # no such schema, no such table

# One statement: it waits for whoever else is migrating, and then applies what is still missing.
_SCRIPT = """\
DO $script$
BEGIN
PERFORM pg_advisory_xact_lock(hashtextextended('wsqueue.migration', 0));
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN
    CREATE SCHEMA "{schema}";
END IF;
CREATE TABLE IF NOT EXISTS wsqueue.migration (
    version integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);
{steps}
EXECUTE $step$
SET LOCAL check_function_bodies = off;
{functions}
$step$;
DELETE FROM wsqueue.functions;
INSERT INTO wsqueue.functions VALUES ('{digest}');
END
$script$;
"""
_STEP = """
IF NOT EXISTS (SELECT FROM wsqueue.migration WHERE version = {version}) THEN
EXECUTE $step$
{sql}
$step$;
INSERT INTO wsqueue.migration (version) VALUES ({version});
END IF;
"""


def qualify(sql: str, schema: str) -> str:
    """All SQL is written for the schema ``wsqueue``. This moves it to the one in use."""
    return sql.replace("wsqueue.", f'"{schema}".')


@functools.cache
def migrations() -> dict[int, str]:
    files = (resources.files(__package__) / "migrations").iterdir()
    return {
        int(file.name.partition("_")[0]): file.read_text(encoding="utf-8")
        for file in sorted(files, key=lambda file: file.name)
        if file.name.endswith(".sql")
    }


@functools.cache
def functions() -> str:
    return "\n".join(
        file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parents[1].glob("**/sql/*.sql"))
    )


def _digest() -> str:
    return hashlib.sha256(functions().encode()).hexdigest()


def script(schema: str) -> str:
    """SQL that brings the schema up to date from any earlier version, and that is safe to run again."""
    steps = "".join(_STEP.format(version=version, sql=sql) for version, sql in migrations().items())
    return qualify(_SCRIPT.format(schema=schema, steps=steps, functions=functions(), digest=_digest()), schema)


def prepare(connection: InternalConnection, schema: str, deadline: Deadline, *, migrate: bool) -> None:
    """Make sure that the database can serve, and migrate it if that is needed and allowed."""
    [(version, encoding)] = connection.query(
        "SELECT current_setting('server_version_num')::int, current_setting('server_encoding')",
        timeout=deadline.left(),
    )
    if version < 140000:
        raise DatabaseError(f"{connection.dsn} has version {version // 10000}; wsqueue needs 14 or later")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise DatabaseError(
            f"{connection.dsn} uses the encoding {encoding}, which cannot hold all text; use a UTF8 database"
        )
    try:
        rows = connection.query(qualify("SELECT version FROM wsqueue.migration", schema), timeout=deadline.left())
    except SqlError as error:
        if error.code not in _MISSING:
            raise
        rows = []
    # Versions that this code does not know are no obstacle: during an upgrade, old and new processes run together.
    if migrations().keys() <= {version for (version,) in rows}:
        return
    if not migrate:
        raise DatabaseError(
            f"the schema {schema!r} in {connection.dsn} is {'out of date' if rows else 'not installed'};"
            " run `wsqueue migrate` or call broker.migrate()"
        )
    connection.query(script(schema), timeout=deadline.left())
