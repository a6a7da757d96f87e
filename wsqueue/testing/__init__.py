"""Help for the tests of programs that use wsqueue. The pytest fixtures are in ``wsqueue.testing.fixtures``."""

from wsqueue.testing.clock import FakeClock
from wsqueue.testing.feed import Disconnected, Feed, FeedConnection
from wsqueue.testing.handlers import deliver, drain

__all__ = ["Disconnected", "FakeClock", "Feed", "FeedConnection", "deliver", "drain"]
