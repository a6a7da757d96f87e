"""Real servers, faults and processes for the tests and the benchmarks."""

import socket
import time


def eventually(predicate, timeout=20):
    """Wait for a state that has no event to announce it, and return what the predicate gave."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.01)
    return result


def free_port():
    """A port on loopback that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
