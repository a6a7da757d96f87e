"""Real servers, faults and processes for the tests and the benchmarks."""

import secrets
import socket
import time
from collections import deque


def eventually(predicate, timeout=20):
    """Wait for a state that has no event to announce it, and return what the predicate gave."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.01)
    return result


_reservations = deque()


def free_port():
    """A port on loopback that nothing listens on, and that nothing takes by chance before a server starts or restarts.

    It is below those that the system hands out. A UDP socket of the same number keeps other test processes off it.
    """
    if len(_reservations) >= 32:
        _reservations.popleft().close()
    for _ in range(1000):
        address, reservation = ("127.0.0.1", 20000 + secrets.randbelow(12000)), socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(address)
            socket.create_server(address).close()
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return address[1]
    raise OSError("found no free port")
