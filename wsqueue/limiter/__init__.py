"""Rate limits for outgoing calls, in one process or across all that share a database."""

from wsqueue.limiter.grant import Grant
from wsqueue.limiter.limiter import RateLimiter
from wsqueue.limiter.postgres.admin import quotas as quotas
from wsqueue.limiter.settings import CallQueue, Limit, RatePool

__all__ = ["CallQueue", "Grant", "Limit", "RateLimiter", "RatePool"]
