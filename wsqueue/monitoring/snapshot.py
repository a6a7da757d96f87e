"""The snapshot of a database that ``wsqueue status``, the dashboard and the Prometheus collector show.

It comes from the database, so it covers every process. Reading it needs no privilege but SELECT.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from wsqueue.limiter import quotas
from wsqueue.messaging import Broker
from wsqueue.messaging.admin import (
    ConsumerSnapshot,
    IngestSnapshot,
    OldTransaction,
    ScheduleSnapshot,
    StreamSnapshot,
    TenantSnapshot,
)

#: A transaction is shown once it is this many seconds old.
OLD_SECONDS = 60.0
#: If PostgreSQL hides its start from this role, it is shown once this many later transactions have begun.
OLD_TRANSACTIONS = 10_000
#: How many of each queue's tenants are shown.
BUSIEST_TENANTS = 5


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
class SubscriberSnapshot:
    """How far a queue is behind a stream. The counts include what it has from elsewhere."""

    stream: str
    queue: str
    behind: int  # messages that are ready or running
    lag: float  # how long the oldest ready one has waited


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
    subscribers: list[SubscriberSnapshot]
    tenants: list[TenantSnapshot]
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


def read(broker: Broker, queues: Collection[str] = (), tenants: int = BUSIEST_TENANTS) -> Snapshot:
    """A snapshot of these queues or of all, and of the database."""
    admin = broker.admin
    at, names = admin.now(), queues or admin.queues()
    found = {name: QueueSnapshot(name, **broker.stats(name), blocked=admin.blocked_count(name)) for name in names}
    streams = [each for each in admin.stream_snapshots() if not queues or set(each.subscribers) & set(queues)]
    feeding = {stream.name for stream in streams}
    return Snapshot(
        at=at,
        old_transaction=admin.old_transaction(OLD_SECONDS, OLD_TRANSACTIONS),
        queues=list(found.values()),
        streams=streams,
        subscribers=[
            SubscriberSnapshot(stream.name, q.name, q.ready + q.running, q.oldest_age or 0)
            for stream in streams
            for q in filter(None, map(found.get, stream.subscribers))
        ],
        tenants=[each for name in names if tenants for each in admin.busiest_tenants(name, tenants)],
        consumers=[each for each in admin.consumers() if not queues or each.queue in queues],
        ingests=[i for i in admin.ingests() if not queues or i.queue in (feeding if i.to_stream else queues)],
        schedules=[each for each in admin.schedules() if not queues or each.queue in queues],
        quotas=[QuotaSnapshot(**each) for each in quotas(broker.database)],
    )
