"""Who runs PostgreSQL's programs: the user, or in place of root, whom they refuse, an account without privileges."""

from __future__ import annotations

import os
import pwd
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsqueue.errors import DatabaseError

# All that the programs get of the environment. PGDATA, PGPORT and the like describe some other server, and the rest
# may hold root's secrets, which any process of the stand-in could read in /proc.
_NEEDED = re.compile(r"PATH|TZ|TZDIR|(LD|DYLD|NSS_WRAPPER)_\w+")


class Account:
    def __init__(self) -> None:
        self.stand_in = _stand_in() if os.geteuid() == 0 else None

    @property
    def name(self) -> str:
        try:
            return (self.stand_in or pwd.getpwuid(os.geteuid())).pw_name
        except KeyError:
            raise DatabaseError(f"PostgreSQL needs a name for the user {os.geteuid()}; add it to /etc/passwd") from None

    def give(self, path: Path) -> None:
        """Make the account the owner of one file or folder."""
        if self.stand_in is not None:
            os.chown(path, self.stand_in.pw_uid, self.stand_in.pw_gid, follow_symlinks=False)

    def launch(self, program: Path, *arguments: str) -> dict[str, Any]:
        """The arguments with which ``subprocess`` runs the program under this account."""
        environment = {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name)}
        common = {"cwd": "/", "env": {**environment, "LC_ALL": "C"}}
        if self.stand_in is None:
            return {**common, "args": [str(program), *arguments]}
        user, group = self.stand_in.pw_uid, self.stand_in.pw_gid
        ways: list[dict[str, Any]] = [{"args": [str(program)], "user": user, "group": group, "extra_groups": []}]
        # The program may lie where only root can go, as in a conda under /root. Then this one process keeps root's
        # right to pass through folders. Containers often lack the narrower form of that right.
        for right in ("+dac_read_search", "+dac_override"):
            become = [f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
            keep = ["--securebits=+no_setuid_fixup", f"--inh-caps={right}", f"--ambient-caps={right}"]
            ways.append({"args": ["setpriv", *become, *keep, str(program)]})
        for way in ways:
            with suppress(OSError, subprocess.CalledProcessError):
                trial: dict[str, Any] = {**common, **way, "args": [*way["args"], "--version"]}
                subprocess.run(**trial, stdin=subprocess.DEVNULL, capture_output=True, check=True)
                return {**common, **way, "args": [*way["args"], *arguments]}
        raise DatabaseError(
            f"PostgreSQL refuses to run as root, and the user {self.stand_in.pw_name} cannot run {program};"
            " install it where every user can read it, or run as an ordinary user"
        )


def _stand_in() -> pwd.struct_passwd:
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise DatabaseError("PostgreSQL refuses to run as root; add a user named postgres, or run as an ordinary user")
