import requests

from wsqueue import Broker, CallQueue, Limit, RateLimiter, RatePool
from wsqueue.integrations.requests import LimitedAdapter

limiter = RateLimiter(
    {"github": RatePool(Limit(5000, per=3600))},
    {"github": CallQueue("github", timeout=60)},
    broker=Broker(),
)


def allowance_of(request):
    """Each token has one allowance, and a second for searches."""
    return f"{request.headers['Authorization']} {'/search/' in str(request.url)}"


def github(token, url="https://api.github.com/"):
    session = requests.Session()
    session.headers["Authorization"] = f"Bearer {token}"
    session.mount(url, LimitedAdapter(limiter, "github", key=allowance_of))
    return session
