"""The small program that runs a local server for as long as anyone uses it.

It is nobody's child and has no terminal, so it outlives whoever started it, and Ctrl-C misses it. It reads its orders
as JSON, and imports nothing of wsqueue.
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

PATIENCE = 30  # seconds for an orderly shutdown, and for a killed server's backends to go


def keep(launch: dict[str, Any], users: int, data: int) -> None:
    """Run the server until the lock ``users`` can be had, and again if it is killed before that."""
    unused = threading.Event()
    server = subprocess.Popen(**launch)

    def stop_when_unused() -> None:
        fcntl.flock(users, fcntl.LOCK_EX)  # kept to the end, so that a newcomer waits and then starts afresh
        unused.set()
        hurry_at = time.monotonic() + PATIENCE
        while True:
            server.send_signal(signal.SIGINT if time.monotonic() < hurry_at else signal.SIGQUIT)
            time.sleep(0.1)

    threading.Thread(target=stop_when_unused, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: server.send_signal(signal.SIGINT))
    retry_until = 0.0
    while (status := server.wait()) != 0:
        if status < 0:
            retry_until = time.monotonic() + PATIENCE
        if _deleted(data) or time.monotonic() > retry_until or unused.wait(0.5):
            return
        server = subprocess.Popen(**launch)


def _deleted(descriptor: int) -> bool:
    return os.fstat(descriptor).st_nlink == 0


def main() -> None:
    orders = json.load(sys.stdin)
    users, data = (os.open(orders[name], os.O_RDWR) for name in ("users", "data"))
    fcntl.flock(data, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if os.fork():
        return
    for number in (signal.SIGINT, signal.SIGCHLD):  # the starter may have ignored them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    launch = orders["launch"]
    launch["pass_fds"].append(data)  # the lock lasts as long as any of the server's processes, whatever becomes of us
    try:
        keep(launch, users, data)
    finally:
        replaced = _deleted(data) and os.path.exists(orders["users"])  # then the shortcut is a new server's
        if orders["shortcut"] and not replaced:
            with suppress(OSError):
                os.unlink(orders["shortcut"])
    os._exit(0)


if __name__ == "__main__":
    main()
