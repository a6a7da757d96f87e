"""What is at work in the database: consumers, ingests, and old transactions that hold back vacuum."""

from __future__ import annotations

from dataclasses import dataclass

from wsqueue.messaging.admin.base import AdminBase
from wsqueue.postgres.connections import TIMEOUT


@dataclass(frozen=True)
class ConsumerSnapshot:
    queue: str
    name: str
    concurrency: int
    held: int
    uptime: float
    call_age: float | None  # of the call of its handler that has run for longest
    call_id: int | None  # that call's first message


@dataclass(frozen=True)
class IngestSnapshot:
    name: str
    queue: str
    leader: str | None
    stored: int
    last_item_age: float | None
    to_stream: bool  # whether ``queue`` names a stream
    connected: bool  # to the feed
    down_for: float | None  # for how long a running ingest has had no connection
    reconnects: int
    futile_reconnects: int  # the latest ones, since which nothing new has been stored
    futile_for: float | None  # the time since the first of those
    lag: float | None
    gaps: int
    standbys: list[str]
    connected_standbys: int


@dataclass(frozen=True)
class OldTransaction:
    """What keeps vacuum from removing the rows of handled messages."""

    holder: str
    age: float | None  # None if PostgreSQL does not tell this role
    behind: int  # in transactions


_CONSUMERS = """
SELECT queue, name, concurrency, wsqueue.count_unfinished(queue, ids),
       extract(epoch FROM clock_timestamp() - started_at)::float8, call_age, call_id
FROM wsqueue.consumer WHERE NOT wsqueue.lapsed(beat, lease, presence) ORDER BY queue, name, started_at
"""

_INGESTS = """
SELECT name, queue, CASE WHEN led THEN leader_name END, stored, extract(epoch FROM moment - last_item_at)::float8,
       to_stream, (reported AND f.down_since IS NULL) IS TRUE,
       CASE WHEN led THEN extract(epoch FROM moment - f.down_since)::float8 END,
       coalesce(f.reconnects, 0), CASE WHEN futile THEN f.futile_reconnects ELSE 0 END,
       CASE WHEN futile THEN extract(epoch FROM moment - f.futile_since)::float8 END,
       CASE WHEN reported THEN (f.report->>'lag')::float8 END, coalesce(f.gaps, 0),
       coalesce(s.processes, '{}'), s.connected
FROM (
    SELECT *, leader IS NOT NULL AND NOT wsqueue.lapsed(beat, lease, presence) AS led, clock_timestamp() AS moment
    FROM wsqueue.ingest WHERE queue IS NOT NULL
) i LEFT JOIN wsqueue.ingest_feed f USING (name), LATERAL (
    SELECT led AND f.leader = i.leader, wsqueue.reconnects_in_vain(f, last_item_at)
) known (reported, futile), LATERAL (
    SELECT array_agg(process ORDER BY process), count(*) FILTER (WHERE connected) FROM wsqueue.ingest_standby
    WHERE name = i.name AND id IS DISTINCT FROM i.leader AND beat > moment - interval '5 s'
) s (processes, connected)
ORDER BY name
"""

# The text of a backend's statement is left out, because it may hold secrets. Autovacuum (which has no usesysid) holds
# nothing back. Every snapshot's xmin is as old as the oldest open writer, so in a tie that writer is the one named.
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


class Activity(AdminBase):
    def now(self, timeout: float = TIMEOUT) -> float:
        """The Unix time by the database's clock."""
        return float(
            self._database.query("SELECT extract(epoch FROM clock_timestamp())::float8", timeout=timeout)[0][0]
        )

    def consumers(self) -> list[ConsumerSnapshot]:
        return [ConsumerSnapshot(*row) for row in self._database.query(_CONSUMERS)]

    def ingests(self) -> list[IngestSnapshot]:
        return [IngestSnapshot(*row) for row in self._database.query(_INGESTS)]

    def old_transaction(self, seconds: float, transactions: int) -> OldTransaction | None:
        """The oldest, if it began ``seconds`` ago or, where this role cannot see its start, ``transactions`` ago."""
        rows = self._database.query(_OLD_TRANSACTION, {"seconds": seconds, "transactions": transactions})
        return OldTransaction(*rows[0]) if rows else None
