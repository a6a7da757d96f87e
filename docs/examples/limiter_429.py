from urllib.error import HTTPError
from urllib.request import urlopen

from wsqueue import CallQueue, Limit, RateLimiter, RatePool

limiter = RateLimiter({"api": RatePool(Limit(10))}, {"calls": CallQueue("api", timeout=60)})


def fetch(url, tenant, attempts=3):
    while True:
        try:
            with limiter.slot("calls", key=tenant), urlopen(url, timeout=10) as response:
                return response.read()
        except HTTPError as error:
            if error.code != 429:
                raise
            # Every thread now holds back for this tenant, and other tenants go on.
            seconds = error.headers.get("Retry-After", "")
            limiter.pause("api", int(seconds) if seconds.isdecimal() else 5, key=tenant)
            attempts -= 1
            if attempts <= 0:
                raise
