"""The snapshot of a database that ``wsqueue status``, the dashboard and the Prometheus collector show.

It comes from the database, so it covers every process. Reading it needs no privilege but SELECT.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from wsqueue.limiter import quotas
from wsqueue.messaging import Broker
from wsqueue.messaging.admin import ConsumerSnapshot, IngestSnapshot, OldTransaction, ScheduleSnapshot, StreamSnapshot

#: A transaction is shown once it is this many seconds old.
OLD_SECONDS = 60.0
#: If PostgreSQL hides its start from this role, it is shown once this many later transactions have begun.
OLD_TRANSACTIONS = 10_000


@dataclass(frozen=True)
class QueueSnapshot:
    name: str
    ready: int
    delayed: int
    running: int
    dead: int
    blocked: int  # lines that a failed message holds
    handled: int
    oldest_age: float | None
    next_due: float | None
    paused: bool
    ordered: bool
    consumers: int


@dataclass(frozen=True)
class QuotaSnapshot:
    pool: str
    count: int
    per: float
    used: int
    left: int
    paused: float
    idle: float
    unit: str | None
    all_keys: bool
    resets: str | None
    tz: str
    source: str
    observed: int | None


@dataclass(frozen=True)
class Snapshot:
    at: float  # by the database's clock
    queues: list[QueueSnapshot]
    streams: list[StreamSnapshot]
    consumers: list[ConsumerSnapshot]
    ingests: list[IngestSnapshot]
    schedules: list[ScheduleSnapshot]
    quotas: list[QuotaSnapshot]
    old_transaction: OldTransaction | None


def operator_broker(broker: Broker) -> Broker:
    """A broker on the same schema that never installs it, and takes none of the application's connections.

    The caller closes it.
    """
    return Broker(broker.database.dsn, schema=broker.database.schema, migrate=False)


def read(broker: Broker, queues: Collection[str] = ()) -> Snapshot:
    """A snapshot of these queues or of all, and of the database."""
    admin = broker.admin
    names = queues or admin.queues()
    return Snapshot(
        at=admin.now(),
        old_transaction=admin.old_transaction(OLD_SECONDS, OLD_TRANSACTIONS),
        queues=[QueueSnapshot(name, **broker.stats(name), blocked=admin.blocked_count(name)) for name in names],
        streams=[each for each in admin.stream_snapshots() if not queues or set(each.subscribers) & set(queues)],
        consumers=[each for each in admin.consumers() if not queues or each.queue in queues],
        ingests=[each for each in admin.ingests() if not queues or each.queue in queues],
        schedules=[each for each in admin.schedules() if not queues or each.queue in queues],
        quotas=[QuotaSnapshot(**each) for each in quotas(broker.database)],
    )
