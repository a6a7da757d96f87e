"""The SQL of an upgrade, put together from the package's files. Nothing here touches a database.

An upgrade is a series of steps: each numbered file in ``migrations``, and then one that installs the functions, views
and composite types of every part's ``sql`` folder. Each step is one statement that checks for itself whether it is
needed, so the runner and the printed script use the same text.

Row 0 of ``wsqueue.migration`` records the version of wsqueue that last changed the schema, the oldest version that the
schema serves, and the digest and list of the installed functions. It is kept there because every role can read it.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wsqueue import version

#: The key of the advisory lock that each step holds.
LOCK = "hashtextextended('wsqueue.migration', 0)"
#: The SQLSTATE of a step that gave up waiting for another session's step.
UPGRADING = "WQM01"
#: The SQLSTATE of a step that gave up waiting for the lock on a table.
BLOCKED = "WQM02"

_HERE = Path(__file__).parent
_FIRST_WITH_RECORD = 8  # the migration that adds row 0
_KINDS = ("type", "function", "view")  # in the order of their installation
_TOKEN = re.compile(r"--[^\n]*|/\*.*?\*/|'[^']*'|\"[^\"]*\"|(\$\w*\$).*?\1|;|[^-/'\"$;]+|.", re.DOTALL)
_DEFINITION = re.compile(r"CREATE\s+(?:OR\s+REPLACE\s+(FUNCTION|VIEW)|(TYPE))\s+wsqueue\.(\w+)(?(2)\s+AS\s*\()")

_NOT_LATER = "string_to_array(package_version, '.')::integer[] <= string_to_array('{}', '.')::integer[]"
# Without a digest the functions count as out of date, until the last step has installed them.
_RECORD_UPGRADE = """
UPDATE wsqueue.migration SET package_version = '{version}', oldest_served = '{oldest_served}', digest = NULL
WHERE number = 0 AND {not_later};"""


class Migration(NamedTuple):
    """A numbered file.

    One that begins with the line ``-- no transaction`` runs statement by statement, as ``CREATE INDEX CONCURRENTLY``
    must. It may be interrupted and run again, so each statement needs ``IF NOT EXISTS`` or ``IF EXISTS``.
    """

    number: int
    sql: str

    @property
    def transactional(self) -> bool:
        return not self.sql.startswith("-- no transaction\n")

    @property
    def concurrent_indexes(self) -> list[str]:
        return re.findall(r"INDEX\s+CONCURRENTLY\s+IF\s+NOT\s+EXISTS\s+(\w+)", self.sql)


def qualify(sql: str, schema: str) -> str:
    """All SQL is written for the schema ``wsqueue``. This moves it to the one in use."""
    return sql.replace("wsqueue.", f'"{schema}".')


@functools.cache
def migrations() -> list[Migration]:
    files = sorted(_HERE.glob("migrations/*.sql"))
    return [Migration(int(file.name.partition("_")[0]), file.read_text(encoding="utf-8")) for file in files]


@functools.cache
def functions() -> str:
    """The text of every part's ``sql`` folder."""
    files = sorted(_HERE.parent.glob("**/sql/*.sql"), key=Path.as_posix)
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def digest() -> str:
    """Identifies what the last step installs and records, apart from the package's version."""
    return _hash(version.OLDEST_SERVED + functions())


def statements(sql: str) -> Iterator[str]:
    """Each statement, without its semicolon and the comments outside its strings."""
    tokens: list[str] = []
    for match in _TOKEN.finditer(sql + "\n;"):
        if match[0] == ";":
            if statement := "".join(tokens).strip():
                yield statement
            tokens.clear()
        else:
            tokens.append(" " if match[0].startswith(("--", "/*")) else match[0])


def migration_step(migration: Migration, schema: str, turn_timeout: int) -> str:
    """Applies a migration in one transaction. Any index is then built in the ordinary way, which blocks writes."""
    sql = migration.sql
    if not migration.transactional:
        # An interrupted concurrent build leaves an invalid index, which IF NOT EXISTS would accept.
        sql = "".join(
            f"DO $$ BEGIN IF EXISTS ({invalid_index(name)}) THEN DROP INDEX wsqueue.{name}; END IF; END $$;\n"
            for name in migration.concurrent_indexes
        ) + re.sub(r"\s+CONCURRENTLY\b", "", sql)
    body = f"EXECUTE $migration$\n{sql}\n$migration$;\nINSERT INTO wsqueue.migration VALUES ({migration.number});"
    if migration.number >= _FIRST_WITH_RECORD:
        body += _RECORD_UPGRADE.format(
            version=version.VERSION, oldest_served=version.OLDEST_SERVED, not_later=_NOT_LATER.format(version.VERSION)
        )
    earlier = [other.number for other in migrations() if other.number < migration.number]
    return _step(schema, turn_timeout, earlier, f"{migration.number} = ANY (applied)", body)


def functions_step(schema: str, turn_timeout: int) -> str:
    """Installs the functions, unless the schema has the same ones or a later version's."""
    body = _template("functions").format(
        schema=schema,
        objects="\n".join(line for line in _template("objects").splitlines() if not line.startswith("--")),
        definitions=",\n".join(
            f"('{kind}', '{name}', '{_hash(sql)[:16]}', $definition${sql}\n$definition$)"
            for kind, name, sql in _definitions()
        ),
        version=version.VERSION,
        oldest_served=version.OLDEST_SERVED,
        digest=digest(),
    )
    done = (
        f"SELECT digest IS NOT DISTINCT FROM '{digest()}' OR NOT {_NOT_LATER.format(version.VERSION)}"
        " FROM wsqueue.migration WHERE number = 0"
    )
    return _step(schema, turn_timeout, [migration.number for migration in migrations()], done, body)


def invalid_index(name: str) -> str:
    """A query that has a row if the index is being built concurrently, or such a build has failed."""
    return f"SELECT indexrelid FROM pg_index WHERE indexrelid = to_regclass('wsqueue.{name}') AND NOT indisvalid"


def script(schema: str) -> str:
    """SQL that brings the schema up to date from any earlier version, and that is safe to run again on any version."""
    parts = [migration_step(migration, schema, turn_timeout=60) for migration in migrations()]
    return "\n".join([*parts, functions_step(schema, turn_timeout=60)])


def _definitions() -> list[tuple[str, str, str]]:
    found = []
    for sql in statements(functions()):
        if not (match := _DEFINITION.match(sql)):
            raise ValueError(
                "a sql/ folder may hold only CREATE OR REPLACE FUNCTION, CREATE OR REPLACE VIEW and CREATE TYPE ..."
                f" AS (...), for names in the schema, and not: {sql.splitlines()[0]}"
            )
        found.append(((match[1] or match[2]).lower(), match[3], sql))
    return sorted(found, key=lambda definition: _KINDS.index(definition[0]))


def _step(schema: str, turn_timeout: int, earlier: list[int], done: str, body: str) -> str:
    sql = _template("step").format(
        schema=schema,
        lock=LOCK,
        turn_timeout=turn_timeout,
        earlier=earlier,
        done=done,
        body=body,
        upgrading=UPGRADING,
        blocked=BLOCKED,
    )
    return qualify(sql, schema)


@functools.cache
def _template(name: str) -> str:
    return (_HERE / "templates" / f"{name}.sql").read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
