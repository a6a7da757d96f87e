"""A web page that shows the queues of a database. It needs the extra ``dashboard``."""

from wsqueue.integrations.dashboard.app import Dashboard

__all__ = ["Dashboard"]
