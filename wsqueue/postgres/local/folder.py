"""What a local server keeps on disk, and the path to its socket."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from wsqueue.errors import DatabaseError
from wsqueue.postgres.local import binaries
from wsqueue.postgres.local.account import SystemUser

_PORT = 5432  # only a part of the socket's name
_SETTINGS = ("--listen_addresses=", f"--port={_PORT}", "--unix_socket_directories=.", "--unix_socket_permissions=0700")
_INITDB = ("--username=postgres", "--auth-local=trust", "--auth-host=reject", "--encoding=UTF8", "--no-locale")


class Folder:
    """A server's files, in one subfolder that only its owner can enter. That alone controls access to the socket."""

    def __init__(self, folder: str | os.PathLike[str]):
        if sys.platform == "win32":
            raise DatabaseError(
                "wsqueue cannot run a private PostgreSQL on Windows; install PostgreSQL or run it in Docker, and give"
                " its DSN to Broker(dsn), to --dsn, or for pytest in WSQUEUE_TEST_DSN"
            )
        if not os.fspath(folder):
            raise ValueError("folder must not be empty")
        self.path = Path(os.path.realpath(os.path.expanduser(folder)), "wsqueue-server")
        self.data = self.path / "data"
        self.version = self.data / "PG_VERSION"
        self.users = self.path / "users.lock"
        self.log = self.path / "server.log"
        # A socket's path is limited to about 100 bytes, and commas, colons and more are special in a DSN. Such a path
        # is reached through a symbolic link in /tmp.
        self.symlink: str | None = None
        if not re.fullmatch(r"[\w/.-]{1,85}", str(self.data), re.ASCII):
            self.symlink = f"/tmp/wsqueue-{os.geteuid()}-{hashlib.sha256(bytes(self.data)).hexdigest()[:20]}"
        self.dsn = f"postgresql://postgres@/postgres?host={self.symlink or self.data}&port={_PORT}"
        if self.symlink is not None:  # once the link is gone, another user could put a server under its name
            self.dsn += f"&requirepeer={quote(SystemUser().name)}"

    def create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if {self.path.lstat().st_uid, self.path.stat().st_uid} != {os.geteuid()}:  # it may be a link
            raise DatabaseError(f"{self.path} belongs to another user; run as that user, or use another folder")
        self.path.chmod(0o700)  # a copy or an archive may have lost the mode
        self.users.touch(0o600)
        (self.path / ".gitignore").write_text("*\n")

    def create_symlink(self) -> None:
        if self.symlink is not None:
            with suppress(FileExistsError):
                os.symlink(self.data, self.symlink)
            if os.lstat(self.symlink).st_uid != os.geteuid():
                raise DatabaseError(f"another user's {self.symlink} is in the way; remove it, or use a shorter path")

    def initialise(self) -> None:
        """Run initdb in a temporary folder and rename that, so that an interruption leaves no partial data folder."""
        account, initdb = SystemUser(), binaries.find().folder / "initdb"
        for abandoned in self.path.glob("new-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        temporary = Path(tempfile.mkdtemp(prefix="new-", dir=self.path))
        account.give(temporary)
        with _launch(account, initdb, temporary, *_INITDB) as launch:
            result = subprocess.run(**launch, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if result.returncode:
            raise DatabaseError(f"initdb failed in {self.path}: {' '.join(result.stderr.split())}")
        temporary.rename(self.data)

    @contextmanager
    def server_launch(self) -> Iterator[dict[str, Any]]:
        """The ``subprocess`` arguments of the server. Call it only while no server of ours runs on this data."""
        account, postgres = SystemUser(), binaries.find(self.data).folder / "postgres"
        if account.unprivileged_user is not None and account.unprivileged_user.pw_uid != self.data.stat().st_uid:
            for path in (*self.data.rglob("*"), self.data):  # root copied the folder, or the user has changed
                account.give(path)
        # After a crash, another process may have the pid in PostgreSQL's own lock files, and the server would refuse
        # to start. The free lock on PG_VERSION proves that those files are stale.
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

    def startup_error(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()
        fatal = [line for line in lines if re.search("(FATAL|PANIC):  (?!the database system is)", line)]
        return " ".join(fatal[-1:] or lines[-3:])


@contextmanager
def _launch(account: SystemUser, program: Path, data: Path, *arguments: str) -> Iterator[dict[str, Any]]:
    """The unprivileged user may be unable to enter the data folder's parents, so it gets an open file descriptor."""
    descriptor = os.open(data, os.O_RDONLY)
    try:
        path = str(data) if account.unprivileged_user is None else f"/proc/self/fd/{descriptor}"
        if not os.path.exists(path):
            raise DatabaseError("as root, a local PostgreSQL needs Linux's /proc; run as an ordinary user")
        yield {**account.launch(program, "-D", path, *arguments), "pass_fds": [descriptor]}
    finally:
        os.close(descriptor)
