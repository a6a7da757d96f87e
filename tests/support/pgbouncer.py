"""A real PgBouncer in transaction mode, in front of a cluster."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support import eventually, free_port
from tests.support.cluster import answers, workspace
from tests.support.processes import Undertaker
from wsqueue.postgres.local.account import SystemUser


def find():
    folders = [*os.get_exec_path(), "/usr/sbin"]
    program = shutil.which("pgbouncer", path=os.pathsep.join(folders))
    assert program, "PgBouncer is not installed; `make test` installs it"
    return Path(program)


class PgBouncer:
    """Further keywords are its settings, such as ``default_pool_size``."""

    def __init__(self, cluster, *, user="postgres", **settings):
        self.port = free_port()
        self.dsn = cluster.dsn_at(self.port)
        self._file = workspace() / f"pgbouncer-{self.port}.ini"
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "max_client_conn": 500,
            **settings,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={cluster.port} user={user}", "[pgbouncer]"]
        self._file.write_text("\n".join(lines + [f"{name} = {value}" for name, value in settings.items()]))
        SystemUser().give(self._file)

    def __enter__(self):
        log = self._file.with_suffix(".log")
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                **SystemUser().launch(find(), str(self._file)), stdout=output, stderr=output, start_new_session=True
            )
        self._undertaker = Undertaker('kill -KILL "$1"', self.process.pid)
        eventually(lambda: self.process.poll() is not None or answers(self.dsn))
        assert self.process.poll() is None, f"PgBouncer did not start:\n{log.read_text()}"
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._undertaker.dismiss()
