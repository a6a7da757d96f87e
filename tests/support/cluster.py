"""A real PostgreSQL to throw away."""

import atexit
import functools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg2

from tests.support import eventually, free_port
from tests.support.processes import Undertaker
from wsqueue.postgres.local import binaries
from wsqueue.postgres.local.account import SystemUser


@functools.cache
def workspace():
    """A folder for this process's servers, which goes when the process does."""
    folder = Path(tempfile.mkdtemp(prefix="wsqueue-test-", dir="/tmp"))
    SystemUser().give(folder)
    undertaker, owner = Undertaker('sleep 2; rm -rf "$1"', folder), os.getpid()

    @atexit.register
    def remove():
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)
            undertaker.dismiss()

    return folder


@functools.cache
def _template():
    """An empty data folder. Copying it is much quicker than initdb."""
    folder = workspace() / "template"
    options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
    initdb = SystemUser().launch(binaries.find().folder / "initdb", str(folder), *options)
    subprocess.run(**initdb, stdout=subprocess.DEVNULL, check=True)
    return folder


def answers(dsn):
    try:
        psycopg2.connect(dsn, connect_timeout=5).close()
    except psycopg2.OperationalError:
        return False
    return True


class Cluster:
    """A server on loopback. Further keywords are its settings. ``with`` starts it, and at the end deletes it."""

    def __init__(self, *, fsync=False, primary=None, **settings):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(dir=workspace()))
        self.log = self.folder.with_suffix(".log")
        self.process = None
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": "on" if fsync else "off",
            **settings,
        }
        SystemUser().give(self.folder)
        if primary is None:
            subprocess.run(["cp", "-Rp", f"{_template()}/.", self.folder], check=True)
        else:
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "-d", primary.dsn, "-D", self.folder]
            backup = SystemUser().launch(binaries.find().folder / "pg_basebackup", *map(str, options))
            subprocess.run(**backup, check=True)

    def replica(self):
        """An asynchronous replica, not yet started. While it is stopped, it misses what is committed here."""
        return Cluster(primary=self)

    def catch_up(self, primary):
        """Wait until this replica has all that the primary has committed."""
        [(position,)] = primary.sql("SELECT pg_current_wal_lsn()")
        eventually(lambda: self.sql("SELECT pg_last_wal_replay_lsn() >= %s", [position])[0][0])

    def promote(self):
        """Make this replica a primary. End the old one first, or a stopped replica catches up as it starts."""
        assert self.start().sql("SELECT pg_promote()") == [(True,)]

    @property
    def dsn(self):
        return self.dsn_at(self.port)

    @staticmethod
    def dsn_at(port):
        """The DSN for a proxy or pooler in front of the server."""
        return f"postgresql://postgres@127.0.0.1:{port}/postgres"

    def start(self):
        """Start, also after a stop or a crash, and return when the server accepts connections."""
        if self.process is not None:
            return self
        settings = [f"--{name}={value}" for name, value in {**self._settings, "port": self.port}.items()]
        postgres = SystemUser().launch(binaries.find().folder / "postgres", "-D", str(self.folder), *settings)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                **postgres, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self._undertaker = Undertaker('kill -QUIT "$1"; kill -CONT "$1"', self.process.pid)
        eventually(lambda: self.process.poll() is not None or answers(self.dsn), timeout=60)
        assert self.process.poll() is None, f"PostgreSQL did not start:\n{self.log.read_text()[-2000:]}"
        return self

    def stop(self):
        """Shut down in good order, ending all connections."""
        self._end(signal.SIGINT)

    def crash(self):
        """Quit at once, so that the next start has to recover."""
        self._end(signal.SIGQUIT)

    def _end(self, how):
        if self.process is not None:
            self.process.send_signal(how)
            self.process.wait(60)
            self._undertaker.dismiss()
            self.process = None

    def sql(self, text, params=None):
        """Run SQL on a connection of its own, commit, and return the rows."""
        with closing(psycopg2.connect(self.dsn)) as connection:
            connection.autocommit = True
            cursor = connection.cursor()
            cursor.execute(text, params)
            return [] if cursor.description is None else cursor.fetchall()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)


class RunningCluster(Cluster):
    """One that another process has started, and will delete."""

    def __init__(self, port):
        self.port = int(port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass
