"""The account that runs PostgreSQL's programs: the current user, or an unprivileged one, since they refuse root."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsqueue.errors import DatabaseError

if sys.platform != "win32":
    import pwd

# The only environment variables that the programs get. PGDATA, PGPORT and the like describe some other server, and the
# rest may hold root's secrets, which any process of the unprivileged user could read in /proc.
_PASSED_VARIABLES = re.compile(r"PATH|TZ|TZDIR|(LD|DYLD|NSS_WRAPPER)_\w+")


class SystemUser:
    def __init__(self) -> None:
        self.unprivileged_user = _unprivileged_user() if os.geteuid() == 0 else None

    @property
    def name(self) -> str:
        try:
            return (self.unprivileged_user or pwd.getpwuid(os.geteuid())).pw_name
        except KeyError:
            raise DatabaseError(f"PostgreSQL needs a name for the user {os.geteuid()}; add it to /etc/passwd") from None

    def give(self, path: Path) -> None:
        """Make the account the owner of one file or folder."""
        if self.unprivileged_user is not None:
            os.chown(path, self.unprivileged_user.pw_uid, self.unprivileged_user.pw_gid, follow_symlinks=False)

    def launch(self, program: Path, *arguments: str) -> dict[str, Any]:
        """The arguments with which ``subprocess`` runs the program under this account."""
        environment = {name: value for name, value in os.environ.items() if _PASSED_VARIABLES.fullmatch(name)}
        common = {"cwd": "/", "env": {**environment, "LC_ALL": "C"}}
        if self.unprivileged_user is None:
            return {**common, "args": [str(program), *arguments]}
        user, group = self.unprivileged_user.pw_uid, self.unprivileged_user.pw_gid
        launchers: list[dict[str, Any]] = [{"args": [str(program)], "user": user, "group": group, "extra_groups": []}]
        # The program may be in a folder that only root can enter, such as a conda environment under /root. Then it
        # keeps the capability to bypass folder permissions. Containers often lack the narrower DAC_READ_SEARCH.
        for capability in ("+dac_read_search", "+dac_override"):
            switch_user = [f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
            keep_capability = [
                "--securebits=+no_setuid_fixup",
                f"--inh-caps={capability}",
                f"--ambient-caps={capability}",
            ]
            launchers.append({"args": ["setpriv", *switch_user, *keep_capability, str(program)]})
        for launcher in launchers:
            with suppress(OSError, subprocess.CalledProcessError):
                probe: dict[str, Any] = {**common, **launcher, "args": [*launcher["args"], "--version"]}
                subprocess.run(**probe, stdin=subprocess.DEVNULL, capture_output=True, check=True)
                return {**common, **launcher, "args": [*launcher["args"], *arguments]}
        raise DatabaseError(
            f"PostgreSQL refuses to run as root, and the user {self.unprivileged_user.pw_name} cannot run {program};"
            " install it where every user can read it, or run as an ordinary user"
        )


def _unprivileged_user() -> pwd.struct_passwd:
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise DatabaseError("PostgreSQL refuses to run as root; add a user named postgres, or run as an ordinary user")
