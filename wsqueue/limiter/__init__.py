"""Rate limits for outgoing calls, in one process or across all that share a database."""

from typing import TYPE_CHECKING

from wsqueue.core import lazy
from wsqueue.limiter.grant import Grant
from wsqueue.limiter.limiter import RateLimiter
from wsqueue.limiter.settings import CallQueue, Limit, RatePool

__all__ = ["CallQueue", "Grant", "Limit", "RateLimiter", "RatePool"]

if TYPE_CHECKING:
    from wsqueue.limiter.postgres.admin import quotas as quotas
else:
    __getattr__, __dir__ = lazy.attributes(globals(), {"quotas": "wsqueue.limiter.postgres.admin"})
