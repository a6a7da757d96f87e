"""Sending a request under a limiter: learning from the response, and trying again after a refusal."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Generic, Protocol, TypeVar

from wsqueue.backoff import Backoff
from wsqueue.core import checks, scope
from wsqueue.integrations.http.headers import LimitHeaders
from wsqueue.limiter import Grant, RateLimiter
from wsqueue.limiter.keys import Key
from wsqueue.limiter.rules import Units
from wsqueue.limiter.settings import units_of

#: The pauses after refusals that do not say how long to wait.
BACKOFF = Backoff(initial=1, maximum=60)

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})


class HttpResponse(Protocol):
    """What the responses of requests and httpx have in common."""

    @property
    def status_code(self) -> int: ...

    @property
    def headers(self) -> Mapping[str, str]: ...

    def close(self) -> None: ...


Request = TypeVar("Request")
Response = TypeVar("Response", bound=HttpResponse)


class LimitedSender(Generic[Request]):
    def __init__(
        self,
        limiter: RateLimiter,
        queue: str,
        key: Key | Callable[[Request], Key],
        cost: int | Units | Callable[[Request], int | Units] | None,
        retries: int,
    ):
        self._limiter = checks.instance("limiter", limiter, RateLimiter)
        self._queue = queue
        self._key = checks.function("key", key) if callable(key) else key
        self._cost = checks.function("cost", cost) if callable(cost) else 1 if cost is None else cost
        self._retries = checks.integer("retries", retries, least=0)
        limiter.limited(queue, cost=self._cost, key=self._key)  # only for its checks
        self._pool = limiter.queues[queue].pool
        self._units = units_of(limiter.pools[self._pool].limits)

    def send(
        self, request: Request, method: str, transmit: Callable[[], Response], rewind: Callable[[], bool]
    ) -> tuple[Response, ExitStack]:
        """Returns the last response, and its slot, which the caller closes.

        ``rewind()`` gets the request's body ready to be sent again, and returns whether that is possible.
        """
        key = self._key(request) if callable(self._key) else self._key
        cost = self._cost(request) if callable(self._cost) else self._cost
        # A request that the service refuses has begun nothing, so its retry is still the handler's first call.
        first_wait = (scope.current.get() or scope.Scope()).first_wait or scope.FirstWait()
        attempt, longest_wait = 0, first_wait.seconds
        while True:
            attempt, first_wait.seconds = attempt + 1, longest_wait
            with ExitStack() as slot, ExitStack() as unwanted:
                grant = slot.enter_context(self._limiter.slot(self._queue, cost=cost, key=key))
                response = transmit()
                unwanted.callback(response.close)
                refused = self._learn(response, grant, key, attempt)
                may_repeat = response.status_code != 503 or method.upper() in _IDEMPOTENT
                if not (refused and may_repeat and attempt <= self._retries and rewind()):
                    unwanted.pop_all()
                    return response, slot.pop_all()

    def _learn(self, response: HttpResponse, grant: Grant, key: Key, attempt: int) -> bool:
        """Tell the limiter what the response says. Returns whether it is a refusal because of a rate limit."""
        headers = LimitHeaders(response.headers, time.time())
        allowances = headers.allowances(self._units)
        spent = [allowance.reset_in for allowance in allowances if not allowance.remaining]
        wait = headers.retry_after()
        refused = response.status_code == 429 or (
            response.status_code in (403, 503) and (wait is not None or spent != [])
        )
        if refused:
            if wait is None:
                wait = max(spent, default=0) or BACKOFF(attempt)
            if key is None and callable(self._key):  # a pause without a key would also hold the requests that have one
                self._limiter.observe(self._pool, 0, wait)
            else:
                self._limiter.pause(self._pool, wait, key)
        if allowances:
            grant.observe_all(allowances)
        return refused
