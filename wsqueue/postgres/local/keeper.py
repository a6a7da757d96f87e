"""The keeper: a small daemon that supervises a local server for as long as any process uses it.

It detaches from its parent and terminal, so it outlives the process that started it and does not get Ctrl-C. It reads
its configuration as JSON from standard input, and imports nothing of wsqueue.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

GRACE_PERIOD = 30  # seconds for an orderly shutdown, and for a killed server's backends to exit


def supervise(launch: dict[str, Any], users: int, data: int) -> None:
    """Run the server until no process holds the lock ``users``, and restart it if it is killed before that."""
    unused = threading.Event()
    server = subprocess.Popen(**launch)

    def stop_when_unused() -> None:
        fcntl.flock(users, fcntl.LOCK_EX)  # held until exit, so that a new user waits and then starts a new server
        unused.set()
        force_at = time.monotonic() + GRACE_PERIOD
        while True:
            server.send_signal(signal.SIGINT if time.monotonic() < force_at else signal.SIGQUIT)
            time.sleep(0.1)

    threading.Thread(target=stop_when_unused, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: server.send_signal(signal.SIGINT))
    retry_until = 0.0
    while (status := server.wait()) != 0:
        if status < 0:
            retry_until = time.monotonic() + GRACE_PERIOD
        if _deleted(data) or time.monotonic() > retry_until or unused.wait(0.5):
            return
        server = subprocess.Popen(**launch)


def _deleted(descriptor: int) -> bool:
    return os.fstat(descriptor).st_nlink == 0


def main() -> None:
    config = json.load(sys.stdin)
    users, data = (os.open(config[name], os.O_RDWR) for name in ("users", "data"))
    fcntl.flock(data, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if os.fork():
        return
    for number in (signal.SIGINT, signal.SIGCHLD):  # the parent may ignore them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    launch = config["launch"]
    launch["pass_fds"].append(data)  # the server's processes inherit the lock, so it outlasts a killed keeper
    try:
        supervise(launch, users, data)
    finally:
        replaced = _deleted(data) and os.path.exists(config["users"])  # then the link belongs to a new server
        if config["symlink"] and not replaced:
            with suppress(OSError):
                os.unlink(config["symlink"])
    os._exit(0)


if __name__ == "__main__":
    main()
