import json

import httpx

from wsqueue import Broker, CallQueue, Limit, RateLimiter, RatePool
from wsqueue.integrations.httpx import LimitedTransport

limiter = RateLimiter(
    {"openai": RatePool(Limit(500, per=60), Limit(200_000, per=60, unit="tokens"))},
    {"openai": CallQueue("openai", timeout=120)},
    broker=Broker(),
)


def estimate(body):
    """A token for every four bytes of a JSON request, and the longest answer that it allows."""
    return {"tokens": len(body) // 4 + json.loads(body or "{}").get("max_tokens", 1000)}


def openai():
    transport = LimitedTransport(limiter, "openai", cost=lambda request: estimate(request.content))
    return httpx.Client(transport=transport, timeout=120)
