"""Help for the tests of programs that use wsqueue."""

from wsqueue.testing.clock import FakeClock
from wsqueue.testing.feed import Disconnected, Feed, FeedConnection

__all__ = ["Disconnected", "FakeClock", "Feed", "FeedConnection"]
