"""Help for the tests of programs that use wsqueue. The pytest fixtures are in ``wsqueue.testing.fixtures``."""

from typing import TYPE_CHECKING

from wsqueue.core import lazy
from wsqueue.testing.clock import FakeClock
from wsqueue.testing.feed import Disconnected, Feed, FeedConnection

__all__ = ["Disconnected", "FakeClock", "Feed", "FeedConnection", "deliver", "drain"]

if TYPE_CHECKING:
    from wsqueue.testing.handlers import deliver, drain
else:
    __getattr__, __dir__ = lazy.attributes(globals(), dict.fromkeys(["deliver", "drain"], "wsqueue.testing.handlers"))
