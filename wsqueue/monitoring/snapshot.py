"""The figures that ``wsqueue status``, the dashboard and the Prometheus collector show.

They come from the database, so they cover every process. Reading them needs no right but SELECT.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from wsqueue.limiter import quotas
from wsqueue.messaging import Broker
from wsqueue.postgres.connections import TIMEOUT

#: A transaction is worth showing after these seconds or, if its start is hidden from this role, these later ones.
OLD_SECONDS = 60.0
OLD_TRANSACTIONS = 10_000


@dataclass(frozen=True)
class QueueFigures:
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
class ConsumerFigures:
    queue: str
    name: str
    concurrency: int
    held: int
    uptime: float


@dataclass(frozen=True)
class IngestFigures:
    name: str
    queue: str
    leader: str | None
    stored: int
    last_item_age: float | None


@dataclass(frozen=True)
class Quota:
    pool: str
    count: int
    per: float
    used: int
    left: int
    paused: float
    idle: float


@dataclass(frozen=True)
class OldTransaction:
    """What keeps vacuum from removing the rows of handled messages."""

    holder: str
    age: float | None  # None if PostgreSQL does not tell this role
    behind: int  # in transactions


@dataclass(frozen=True)
class Figures:
    at: float  # by the database's clock
    queues: list[QueueFigures]
    consumers: list[ConsumerFigures]
    ingests: list[IngestFigures]
    quotas: list[Quota]
    old_transaction: OldTransaction | None


@dataclass(frozen=True)
class DeadGroup:
    """The dead letters of a queue that have one error."""

    summary: str
    count: int
    ids: list[int]  # the latest first
    died: datetime  # this and the rest are of the latest
    type: str
    key: str | None
    error: str
    payload: str  # its beginning, in base64 if it is bytes

    @property
    def traceback(self) -> str:
        """The error without its first line, which the traceback repeats."""
        return (self.error.partition("\n\n")[2] or self.error).rstrip()


# As in Broker.blocked, a dead letter holds nothing while a consumer that skips them is at work.
_BLOCKED = """
SET LOCAL jit = off;
SELECT CASE WHEN %(ordered)s THEN EXISTS (
    SELECT FROM wsqueue.message WHERE queue = %(queue)s AND state = ANY (holding) AND due IS NOT NULL
)::int ELSE (
    SELECT count(*) FROM (
        SELECT DISTINCT key FROM wsqueue.message
        WHERE queue = %(queue)s AND key IS NOT NULL AND state IN ('retry', 'dead') AND state = ANY (holding)
    ) lines
) END
FROM (
    SELECT CASE WHEN bool_or(skip_dead) THEN '{retry}' ELSE '{retry,dead}' END::wsqueue.state[] AS holding
    FROM wsqueue.consumer WHERE queue = %(queue)s
) mode
"""

_CONSUMERS = """
SELECT queue, name, concurrency, cardinality(ids), extract(epoch FROM clock_timestamp() - started_at)::float8
FROM wsqueue.consumer WHERE NOT wsqueue.lapsed(beat, lease, presence) ORDER BY queue, name, started_at
"""

_INGESTS = """
SELECT name, queue, CASE WHEN leader IS NOT NULL AND NOT wsqueue.lapsed(beat, lease, presence) THEN leader_name END,
       stored, extract(epoch FROM clock_timestamp() - last_item_at)::float8
FROM wsqueue.ingest WHERE queue IS NOT NULL ORDER BY name
"""

# A statement's text may hold anything, and is left out. Autovacuum has no user, and holds nothing back. Every
# snapshot reaches back to the oldest writer, so among equals the one to name is that writer.
_OLD_TRANSACTION = """
SELECT holder, age, behind FROM (
    SELECT format('process %%s (%%s)', pid, concat_ws(', ', usename, nullif(application_name, ''), state)),
           extract(epoch FROM clock_timestamp() - xact_start)::float8, greatest(age(backend_xmin), age(backend_xid)),
           age(backend_xid)
    FROM pg_stat_activity
    WHERE coalesce(datname = current_database(), true) AND usesysid IS NOT NULL AND pid <> pg_backend_pid()
    UNION ALL
    SELECT format('the prepared transaction %%L', gid), extract(epoch FROM clock_timestamp() - prepared)::float8,
           age(transaction), age(transaction)
    FROM pg_prepared_xacts WHERE database = current_database()
    UNION ALL
    SELECT format('the replication slot %%L', slot_name), NULL, age(xmin), NULL FROM pg_replication_slots
) holders (holder, age, behind, writer)
WHERE behind IS NOT NULL AND coalesce(age >= %(seconds)s, behind >= %(transactions)s)
ORDER BY behind DESC, (writer = behind) IS TRUE DESC, age DESC NULLS LAST LIMIT 1
"""

# Errors often quote an id, which would give each its own group. Short numbers, such as a status, tell errors apart.
_IDS = "[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}|[0-9]{4,}"
_DEAD_GROUPS = """
SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
SELECT summary, n, ids, due, type, key, error, substr(payload, 1, 1000) FROM (
    SELECT summary, count(*) AS n, (array_agg(id ORDER BY due DESC, seq DESC))[:%(ids)s] AS ids FROM (
        SELECT *, regexp_replace(line, %(pattern)s, '#', 'g') AS summary FROM (
            SELECT id, due, seq, split_part(error, chr(10), 1) COLLATE "C" AS line FROM wsqueue.message
            WHERE queue = %(queue)s AND state = 'dead' AND due IS NOT NULL ORDER BY due DESC, seq DESC LIMIT %(among)s
        ) latest
    ) letters
    WHERE strpos(line, %(containing)s) > 0 OR strpos(summary, %(containing)s) > 0
    GROUP BY summary ORDER BY n DESC, summary LIMIT %(limit)s
) groups, LATERAL (SELECT * FROM wsqueue.message WHERE id = ids[1] OFFSET 0) newest ORDER BY n DESC, summary
"""


def visitor(broker: Broker) -> Broker:
    """A broker on the same schema that never installs it, and takes none of the application's connections.

    The caller closes it.
    """
    return Broker(broker.dsn, schema=broker.database.schema, migrate=False)


def read(broker: Broker, queues: Collection[str] = ()) -> Figures:
    """The figures of these queues or of all, and of the database."""
    query = broker.database.query
    names = queues or broker.queues()
    [(at,)] = query("SELECT extract(epoch FROM clock_timestamp())::float8")
    old = query(_OLD_TRANSACTION, {"seconds": OLD_SECONDS, "transactions": OLD_TRANSACTIONS})
    return Figures(
        at=at,
        queues=[_queue(broker, name) for name in names],
        consumers=[ConsumerFigures(*row) for row in query(_CONSUMERS) if not queues or row[0] in queues],
        ingests=[IngestFigures(*row) for row in query(_INGESTS) if not queues or row[1] in queues],
        quotas=[Quota(**each) for each in quotas(broker.database)],
        old_transaction=OldTransaction(*old[0]) if old else None,
    )


def _queue(broker: Broker, name: str) -> QueueFigures:
    stats = {"name": name, **broker.stats(name)}
    [(stats["blocked"],)] = broker.database.query(_BLOCKED, {"queue": name, "ordered": stats["ordered"]})
    return QueueFigures(**{field: stats[field] for field in QueueFigures.__annotations__})


def dead_groups(
    broker: Broker, queue: str, *, limit: int | None, ids: int, among: int | None = None, containing: str = ""
) -> list[DeadGroup]:
    """The ``limit`` largest groups ``among`` that many of the latest dead letters, each with up to ``ids`` ids."""
    values = {"queue": queue, "limit": limit, "ids": ids, "among": among, "containing": containing, "pattern": _IDS}
    return [DeadGroup(*row) for row in broker.database.query(_DEAD_GROUPS, values, timeout=among and TIMEOUT)]
