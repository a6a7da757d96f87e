"""Sharing one server among the processes that name its folder.

Three file locks coordinate them. The kernel frees each when its holder dies, so a kill leaves nothing to clean up.

- Every user has a shared lock on ``users.lock``. The keeper (see keeper.py) waits for the exclusive one, and then
  stops the server.
- The keeper and the server's processes have the lock on ``PG_VERSION``. While it is held no other server is started.
- A process holds the lock on the folder while it starts or joins the server, and while it waits for it to stop.
"""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from wsqueue.core.deadline import Deadline
from wsqueue.errors import DatabaseError, DatabaseUnavailable
from wsqueue.postgres.connections import InternalConnection
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.local.folder import Folder

if sys.platform != "win32":  # where Folder refuses
    import fcntl

log = logging.getLogger(__name__)

START_TIMEOUT = 120.0  # recovery from a crash counts too
STOP_TIMEOUT = 40.0
_POLL_INTERVAL = 0.01


class LocalServer:
    """Starts the folder's server or joins it, and holds it until :meth:`close` or the end of the process.

    A forked child holds it too. Garbage collection does not release it, because the DSN may still be in use.
    """

    def __init__(self, folder: str | os.PathLike[str]):
        if not isinstance(folder, (str, os.PathLike)):
            raise TypeError(f"folder must be a str or a path, not {type(folder).__name__}")
        self._folder = Folder(folder)
        self.dsn = self._folder.dsn
        self._started = False
        try:
            self._folder.create()
            # A list, because pop() is atomic: if several threads call close(), only one gets the descriptor.
            self._user_locks = [os.open(self._folder.users, os.O_RDWR)]
            try:
                fcntl.flock(self._user_locks[0], fcntl.LOCK_SH)
                self._join()
            except BaseException:
                if self._started:
                    self.close()
                else:  # close() would wait for whoever is starting it
                    os.close(self._user_locks.pop())
                raise
        except OSError as error:
            raise DatabaseError(f"cannot keep a PostgreSQL in {folder}: {error}; use another folder") from None

    def _join(self) -> None:
        deadline = Deadline(START_TIMEOUT)
        with (
            _opened(self._folder.path, os.O_RDONLY) as folder_lock,
            closing(InternalConnection(Dsn(self.dsn))) as connection,
        ):
            fcntl.flock(folder_lock, fcntl.LOCK_EX)
            while True:
                if not self._running():
                    if self._started:
                        raise DatabaseError(
                            f"PostgreSQL did not start: {self._folder.startup_error()} (see {self._folder.log})"
                        )
                    self._started = True
                    self._start()
                self._folder.create_symlink()
                try:
                    connection.query("SELECT 1", timeout=deadline.left())
                    return
                except DatabaseUnavailable as error:
                    if deadline.passed:
                        raise DatabaseUnavailable(f"{error} (see {self._folder.log})") from None
                time.sleep(_POLL_INTERVAL)

    def _running(self) -> bool:
        with suppress(FileNotFoundError), _opened(self._folder.version, os.O_RDWR) as data:
            return not _try_lock(data, fcntl.LOCK_EX)
        return False

    def _start(self) -> None:
        folder = self._folder
        if not folder.data.exists():
            folder.initialise()
        with suppress(FileNotFoundError):
            folder.log.replace(folder.log.with_suffix(".log.old"))
        with folder.server_launch() as launch, folder.log.open("ab") as output:
            config = {"users": folder.users, "data": folder.version, "symlink": folder.symlink, "launch": launch}
            subprocess.run(
                [_python(), "-I", "-S", Path(__file__).with_name("keeper.py")],
                input=json.dumps(config, default=str).encode(),
                stdout=output,
                stderr=output,
                cwd="/",
                pass_fds=launch["pass_fds"],
                start_new_session=True,
            )

    def close(self) -> None:
        """Release the server. If nobody else holds it, it has stopped when this returns."""
        try:
            user_lock = self._user_locks.pop()
        except IndexError:
            return
        os.close(user_lock)  # no explicit unlock: after a fork, that would release the other process's lock too
        with (
            suppress(FileNotFoundError),  # a server whose folder is gone is left to its keeper
            _opened(self._folder.path, os.O_RDONLY) as folder_lock,
            _opened(self._folder.users, os.O_RDWR) as users,
        ):
            fcntl.flock(folder_lock, fcntl.LOCK_EX)
            self._wait_for_shutdown(users)

    def _wait_for_shutdown(self, users: int) -> None:
        deadline = Deadline(STOP_TIMEOUT)
        while self._running():
            if _try_lock(users, fcntl.LOCK_EX):  # the keeper has not woken yet, or has been killed
                with suppress(ProcessLookupError):
                    if pid := self._folder.server_pid():
                        os.kill(pid, signal.SIGINT)
            elif _try_lock(users, fcntl.LOCK_SH):  # other users hold the lock, so the server stays up
                return
            if deadline.passed:
                log.warning("the PostgreSQL in %s has not stopped after %.0f s", self._folder.path, STOP_TIMEOUT)
                return
            time.sleep(_POLL_INTERVAL)


def _python() -> str:
    """The Python interpreter. In a program that embeds Python, such as uWSGI, ``sys.executable`` is that program."""
    is_python = Path(sys.executable).name.lower().startswith(("python", "pypy"))
    return sys.executable if is_python else os.path.join(sys.exec_prefix, "bin", "python3")


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if another thread has forked meanwhile
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
