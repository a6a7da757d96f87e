"""A transport that sends the requests of an ``httpx.Client`` under a rate limiter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from httpx import BaseTransport, ByteStream, HTTPTransport, Request, Response, SyncByteStream

from wsqueue.core import checks
from wsqueue.integrations.http.sender import LimitedSender
from wsqueue.limiter import RateLimiter
from wsqueue.limiter.keys import Key
from wsqueue.limiter.rules import Units


class LimitedTransport(BaseTransport):
    """Use it as in ``httpx.Client(transport=LimitedTransport(limiter, "calls"))``.

    :param queue: The limiter's queue in which requests wait.
    :param key: A function that gives the key of a ``Request``.
    :param cost: A function that gives its cost.
    :param retries: How often a request that the service refuses for its rate is sent again.
    :param transport: What does the sending. Settings for TLS, proxies and connections go there, not to the client.
    """

    def __init__(
        self,
        limiter: RateLimiter,
        queue: str,
        *,
        key: Key | Callable[[Request], Key] = None,
        cost: int | Units | Callable[[Request], int | Units] | None = None,
        retries: int = 3,
        transport: BaseTransport | None = None,
    ):
        self._sender = LimitedSender(limiter, queue, key, cost, retries)
        self._transport = (
            HTTPTransport() if transport is None else checks.instance("transport", transport, BaseTransport)
        )

    def handle_request(self, request: Request) -> Response:
        transmit = partial(self._transport.handle_request, request)
        response, slot = self._sender.send(request, request.method, transmit, partial(_can_repeat, request))
        if response.is_closed or not isinstance(response.stream, SyncByteStream):
            slot.close()
        else:
            response.stream = _StreamInSlot(response.stream, slot)
        return response

    def close(self) -> None:
        self._transport.close()


class _StreamInSlot(SyncByteStream):
    """A response's body, whose call counts against ``max_concurrency`` until it is closed."""

    def __init__(self, stream: SyncByteStream, slot: ExitStack):
        self._stream = stream
        self._slot = slot

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._stream)

    def close(self) -> None:
        with self._slot:
            self._stream.close()


def _can_repeat(request: Request) -> bool:
    """A body in memory can be sent again, and so can a form, whose files httpx rewinds."""
    fields = getattr(request.stream, "fields", None)
    if fields is None:
        return isinstance(request.stream, ByteStream)
    files = (getattr(field, "file", b"") for field in fields)
    return all(isinstance(file, (bytes, str)) or getattr(file, "seekable", bool)() for file in files)
