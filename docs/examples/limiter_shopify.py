import httpx

from wsqueue import Broker, CallQueue, Limit, RateLimiter, RatePool
from wsqueue.integrations.httpx import LimitedTransport

limiter = RateLimiter(
    {"shopify": RatePool(Limit(2, per=1))},
    {"shopify": CallQueue("shopify", timeout=60)},
    broker=Broker(),
)


def shop_of(request):
    return request.headers["X-Shopify-Access-Token"]


def shopify():
    return httpx.Client(transport=LimitedTransport(limiter, "shopify", key=shop_of))


def upgrade_to_plus(token):
    limiter.set_limits("shopify", Limit(20, per=1), key=token)
