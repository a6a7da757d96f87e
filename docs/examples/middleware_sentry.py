from contextlib import contextmanager

import sentry_sdk

from wsqueue import Middleware, Retry, Throttled


class Sentry(Middleware):
    @contextmanager
    def handling(self, messages):
        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()  # the thread's own tell of earlier messages
            scope.set_tag("queue", messages[0].queue)
            tenants = {message.tenant for message in messages}
            if len(tenants) == 1:
                scope.set_tag("tenant", tenants.pop())
            try:
                yield
            except (Retry, Throttled):
                raise
            except Exception:
                sentry_sdk.capture_exception()
                raise
