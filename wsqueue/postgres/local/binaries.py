"""Finding an installed PostgreSQL server."""

from __future__ import annotations

import glob
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wsqueue.errors import DatabaseError

OLDEST = 14

# Debian, Red Hat, Alpine, Homebrew on both kinds of Mac and on Linux, Postgres.app, and a build from source.
_INSTALL_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
    "/usr/local/pgsql/bin",
)
_INSTALL_HINT = (
    "install it with `sudo apt install postgresql`, `brew install postgresql@17`"
    " or `conda install -c conda-forge postgresql`, or put the folder that holds initdb on PATH"
)


class Binaries(NamedTuple):
    """The folder that holds ``postgres`` and ``initdb``, and their major version."""

    folder: Path
    version: int


def find(data: Path | None = None) -> Binaries:
    """The first installation that wsqueue can use, or the first that can open the existing data folder ``data``."""
    needed = None if data is None else (data / "PG_VERSION").read_text().strip()
    others = []
    for binaries in installed():
        if binaries.version >= OLDEST and needed in (None, str(binaries.version)):
            return binaries
        others.append(f"version {binaries.version} in {binaries.folder}")
    if not others:
        raise DatabaseError(f"no PostgreSQL server is installed; {_INSTALL_HINT}")
    if needed is None:
        raise DatabaseError(
            f"wsqueue needs PostgreSQL {OLDEST} or later, but found {', '.join(others)}; {_INSTALL_HINT}"
        )
    raise DatabaseError(
        f"{data} was made by PostgreSQL {needed}, but found only {', '.join(others)};"
        f" install version {needed}, convert the data with pg_upgrade, or use another folder"
    )


def installed() -> Iterator[Binaries]:
    """Every installation, the one that the user is likeliest to mean first."""
    seen = set()
    for candidate in _candidates():
        initdb = shutil.which("initdb", path=candidate)
        if initdb is None or (folder := Path(initdb).resolve().parent) in seen:
            continue
        seen.add(folder)
        if version := re.search(r"\(PostgreSQL\) (\d+)", _output(folder / "postgres", "--version")):
            yield Binaries(folder, int(version[1]))


def _candidates() -> Iterator[str]:
    yield from os.get_exec_path()
    yield _output("pg_config", "--bindir")
    # A notebook's kernel often runs from a conda environment that was never activated.
    for prefix in (sys.prefix, sys.base_prefix, os.environ.get("CONDA_PREFIX")):
        if prefix:
            yield os.path.join(prefix, "bin")
    for pattern in _INSTALL_FOLDERS:
        yield from sorted(glob.glob(pattern), key=lambda path: [int(n) for n in re.findall(r"\d+", path)], reverse=True)


def _output(*command: str | Path) -> str:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
