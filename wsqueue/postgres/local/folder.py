"""What a local server keeps on disk, and the way to its socket."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from wsqueue.errors import DatabaseError
from wsqueue.postgres.local import binaries
from wsqueue.postgres.local.account import Account

_PORT = 5432  # only a part of the socket's name
_SETTINGS = ("--listen_addresses=", f"--port={_PORT}", "--unix_socket_directories=.", "--unix_socket_permissions=0700")
_INITDB = ("--username=postgres", "--auth-local=trust", "--auth-host=reject", "--encoding=UTF8", "--no-locale")


class Folder:
    """Everything is in one subfolder that only its owner can enter. That is all that guards the socket."""

    def __init__(self, folder: str | os.PathLike[str]):
        if not os.fspath(folder):
            raise ValueError("folder must not be empty")
        self.path = Path(os.path.realpath(os.path.expanduser(folder)), "wsqueue-server")
        self.data = self.path / "data"
        self.version = self.data / "PG_VERSION"
        self.users = self.path / "users.lock"
        self.log = self.path / "server.log"
        # A socket's path ends at about 100 bytes, and a DSN gives a meaning to commas, colons and more.
        self.shortcut: str | None = None
        if not re.fullmatch(r"[\w/.-]{1,85}", str(self.data), re.ASCII):
            self.shortcut = f"/tmp/wsqueue-{os.geteuid()}-{hashlib.sha256(bytes(self.data)).hexdigest()[:20]}"
        self.dsn = f"postgresql://postgres@/postgres?host={self.shortcut or self.data}&port={_PORT}"
        if self.shortcut is not None:  # the name is anybody's to take once the link is gone
            self.dsn += f"&requirepeer={quote(Account().name)}"

    def create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if {self.path.lstat().st_uid, self.path.stat().st_uid} != {os.geteuid()}:  # it may be a link
            raise DatabaseError(f"{self.path} belongs to another user; run as that user, or use another folder")
        self.path.chmod(0o700)  # a copy or an archive may have lost the mode
        self.users.touch(0o600)
        (self.path / ".gitignore").write_text("*\n")

    def lay_shortcut(self) -> None:
        if self.shortcut is not None:
            with suppress(FileExistsError):
                os.symlink(self.data, self.shortcut)
            if os.lstat(self.shortcut).st_uid != os.geteuid():
                raise DatabaseError(f"another user's {self.shortcut} is in the way; remove it, or use a shorter path")

    def initialise(self) -> None:
        """Make the data folder. It gets its name only when it is whole."""
        account, initdb = Account(), binaries.find().folder / "initdb"
        for abandoned in self.path.glob("new-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix="new-", dir=self.path))
        account.give(draft)
        with _launch(account, initdb, draft, *_INITDB) as launch:
            result = subprocess.run(**launch, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if result.returncode:
            raise DatabaseError(f"initdb failed in {self.path}: {' '.join(result.stderr.split())}")
        draft.rename(self.data)

    @contextmanager
    def server_launch(self) -> Iterator[dict[str, Any]]:
        """The ``subprocess`` arguments of the server. To be used only while none of our servers has the data."""
        account, postgres = Account(), binaries.find(self.data).folder / "postgres"
        if account.stand_in is not None and account.stand_in.pw_uid != self.data.stat().st_uid:
            for path in (*self.data.rglob("*"), self.data):  # root has copied the folder, or has a new stand-in
                account.give(path)
        # After a crash the pid in PostgreSQL's own lock files may be some other process's, and it would refuse to
        # start. Our lock knows better.
        if self.server_pid():
            for name in ("postmaster.pid", f".s.PGSQL.{_PORT}.lock"):
                (self.data / name).unlink(missing_ok=True)
        with _launch(account, postgres, self.data, *_SETTINGS) as launch:
            yield launch

    def server_pid(self) -> int | None:
        """The pid in PostgreSQL's lock file, if the server is ours: one started by hand names another socket folder."""
        try:
            lines = (self.data / "postmaster.pid").read_text(errors="replace").splitlines()
        except FileNotFoundError:
            return None
        return int(lines[0]) if lines[4:5] == ["."] else None

    def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()
        fatal = [line for line in lines if re.search("(FATAL|PANIC):  (?!the database system is)", line)]
        return " ".join(fatal[-1:] or lines[-3:])


@contextmanager
def _launch(account: Account, program: Path, data: Path, *arguments: str) -> Iterator[dict[str, Any]]:
    """Root's stand-in may not pass the folders above the data, so it is handed the data folder already open."""
    descriptor = os.open(data, os.O_RDONLY)
    try:
        way = str(data) if account.stand_in is None else f"/proc/self/fd/{descriptor}"
        if not os.path.exists(way):
            raise DatabaseError("as root, a local PostgreSQL needs Linux's /proc; run as an ordinary user")
        yield {**account.launch(program, "-D", way, *arguments), "pass_fds": [descriptor]}
    finally:
        os.close(descriptor)
