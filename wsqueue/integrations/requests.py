"""An adapter that sends the requests of a ``requests.Session`` under a rate limiter."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter

from wsqueue.integrations.http.sender import LimitedSender
from wsqueue.limiter import RateLimiter
from wsqueue.limiter.keys import Key
from wsqueue.limiter.rules import Units


class LimitedAdapter(HTTPAdapter):
    """Use it as in ``session.mount("https://api.example.com/", LimitedAdapter(limiter, "calls"))``.

    :param queue: The limiter's queue in which requests wait.
    :param key: A function that gives the key of a ``PreparedRequest``.
    :param cost: A function that gives its cost.
    :param retries: How often a request that the service refuses for its rate is sent again.
    :param options: Those of ``HTTPAdapter``, such as ``pool_maxsize``.
    """

    def __init__(
        self,
        limiter: RateLimiter,
        queue: str,
        *,
        key: Key | Callable[[PreparedRequest], Key] = None,
        cost: int | Units | Callable[[PreparedRequest], int | Units] | None = None,
        retries: int = 3,
        **options: Any,
    ):
        self._sender = LimitedSender(limiter, queue, key, cost, retries)
        super().__init__(**options)

    def send(self, request: PreparedRequest, stream: bool = False, *args: Any, **kwargs: Any) -> Response:
        transmit = partial(super().send, request, stream, *args, **kwargs)
        response, slot = self._sender.send(request, request.method or "", transmit, _rewinder(request.body))
        with slot:
            if not stream:
                _ = response.content  # the session would read it anyway, but after the slot has ended
        return response

    def __getstate__(self) -> Any:
        raise TypeError("a LimitedAdapter cannot be pickled or copied; make one in each process")


def _rewinder(body: Any) -> Callable[[], bool]:
    if body is None or isinstance(body, (bytes, bytearray, memoryview, str)):
        return lambda: True
    try:
        start = body.tell()
    except (AttributeError, OSError, ValueError):
        return lambda: False

    def rewind() -> bool:
        try:
            body.seek(start)
        except (AttributeError, OSError, ValueError):
            return False
        return True

    return rewind
