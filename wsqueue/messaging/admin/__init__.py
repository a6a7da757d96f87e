"""All the SQL by which an operator inspects and repairs queues. It is reached as ``broker.admin``.

Arguments are not checked here: :class:`~wsqueue.Broker` does that for the methods that it makes public.
"""

from collections.abc import Callable
from typing import Any

from wsqueue.messaging.admin.actions import Actions
from wsqueue.messaging.admin.activity import Activity, ConsumerSnapshot, IngestSnapshot, OldTransaction
from wsqueue.messaging.admin.checkpoints import Checkpoints
from wsqueue.messaging.admin.counts import Counts, TenantSnapshot
from wsqueue.messaging.admin.dead_letters import DeadGroup, DeadLetters, DeadSelection, DeadText
from wsqueue.messaging.admin.emptying import Emptying
from wsqueue.messaging.admin.messages import BlockedLine, Messages
from wsqueue.messaging.admin.schedules import Schedules, ScheduleSnapshot
from wsqueue.messaging.admin.search import Search, Searching
from wsqueue.messaging.admin.streams import Streams, StreamSnapshot
from wsqueue.messaging.publisher import Publisher
from wsqueue.postgres.database import Database

__all__ = [
    "Admin",
    "BlockedLine",
    "ConsumerSnapshot",
    "DeadGroup",
    "DeadSelection",
    "DeadText",
    "IngestSnapshot",
    "OldTransaction",
    "ScheduleSnapshot",
    "Search",
    "StreamSnapshot",
    "TenantSnapshot",
]


class Admin(Counts, Messages, Searching, DeadLetters, Actions, Activity, Checkpoints, Streams, Schedules, Emptying):
    """An operator's view of one schema. Its reading methods need no privilege but SELECT."""

    def __init__(self, database: Database, loads: Callable[[str], Any], publisher: Publisher):
        super().__init__(database, loads)
        self._publisher = publisher
