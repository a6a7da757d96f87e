"""A snapshot of the queues as Prometheus metrics."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import registry
from prometheus_client.core import Metric

from wsqueue.core import checks
from wsqueue.errors import DatabaseError
from wsqueue.messaging import Broker
from wsqueue.messaging.admin import IngestSnapshot
from wsqueue.monitoring import health, snapshot

log = logging.getLogger(__name__)

_STATES = ("ready", "delayed", "running", "dead")

# Each metric's name, the snapshot's field that it shows, and its help. A name that ends in _total is a counter's.
_OF_QUEUES = (
    ("handled_total", "handled", "Messages that were handled."),
    ("oldest_age_seconds", "oldest_age", "How long the oldest ready message has waited."),
    ("next_due_seconds", "next_due", "When the next delayed message or retry is due."),
    ("blocked_keys", "blocked", "Keys whose messages wait behind a retry or a dead letter."),
    ("consumers", "consumers", "Living consumers."),
    ("longest_call_seconds", "call_age", "How long the longest running call of a handler has taken so far."),
    ("paused", "paused", "Whether the queue is paused."),
)
_OF_STREAMS = (
    ("stream_messages", "messages", "Messages that the stream keeps."),
    ("stream_bytes", "bytes", "About what the stream takes on disk."),
    ("stream_oldest_age_seconds", "oldest_age", "How far back the stream can be read."),
    ("stream_newest_age_seconds", "newest_age", "How long ago the latest kept message was published."),
    ("stream_subscribers", "subscribers", "Queues that subscribe to the stream."),
    ("stream_upkeep_age_seconds", "upkeep_age", "How long ago a process last did the stream's upkeep."),
)
_OF_SUBSCRIBERS = (("stream_lag_seconds", "lag", "How long the subscriber's oldest ready message has waited."),)
_OF_INGESTS = (
    ("ingest_up", "up", "Whether the ingest has a living leader, and its feed has not been failing for a minute."),
    ("ingest_connected", "connected", "Whether the leader is connected to the feed."),
    ("ingest_reconnects_total", "reconnects", "Connections to the feed that a leader has lost."),
    ("ingest_gaps_total", "gaps", "Times at which events of the feed may have been missed."),
    ("ingest_lag_seconds", "lag", "How long after its event the latest item was stored."),
    ("ingest_standbys", "standbys", "Processes that stand by to take over."),
    ("ingest_stored_total", "stored", "Messages that the ingest has stored."),
    ("ingest_last_item_age_seconds", "last_item_age", "How long ago the ingest last stored an item."),
)
_OF_SCHEDULES = (("schedule_overdue_seconds", "overdue", "For how long the next tick has been due."),)
_OF_QUOTAS = (
    ("quota_left", "left", "What is left of a shared rate limit."),
    ("quota_used", "used", "What is used of a shared rate limit."),
    ("quota_paused_seconds", "paused", "How long the limit's pool stays paused."),
)
_OF_DATABASE = (
    ("old_transaction_age_seconds", "age", "The age of an old transaction that holds back vacuum."),
    ("old_transaction_xids", "behind", "How many transactions have begun since that one."),
)
_UP = (("up", "up", "Whether the database could be read."),)
_HEALTHY = (("healthy", "healthy", "Whether `wsqueue status --check` would pass."),)
_PROBLEMS = (("problems", "count", "Problems that `wsqueue status --check` would report."),)
_MESSAGES = (("messages", "count", "Messages in the queue, by state."),)

#: The labels of a queue, a stream, an ingest or a quota, and its values by field.
_Subject = tuple[dict[str, str], dict[str, Any]]


class Collector(registry.Collector):
    """Reads the broker's database at each scrape, as in ``REGISTRY.register(Collector(broker))``."""

    def __init__(self, broker: Broker):
        self._broker = checks.instance("broker", broker, Broker)

    def describe(self) -> list[Metric]:
        """The metrics without samples, so that registering does not connect."""
        return list(_metrics(None))

    def collect(self) -> list[Metric]:
        try:
            with snapshot.operator_broker(self._broker) as broker:
                found = snapshot.read(broker, tenants=0)
        except DatabaseError as error:  # raising would fail the whole scrape, with the process's other metrics
            log.warning("no metrics for now: %s", error)
            found = None
        return list(_metrics(found))


def _metrics(found: snapshot.Snapshot | None) -> Iterator[Metric]:
    queues, ingests, quotas = (found.queues, found.ingests, found.quotas) if found else ([], [], [])
    old = vars(found.old_transaction) if found and found.old_transaction else {"age": 0, "behind": 0}
    yield from _families(_UP, [({}, {"up": found is not None})])
    problems = Counter((p.part, p.name) for p in health.diagnose(found, health.Thresholds())) if found else {}
    yield from _families(_HEALTHY, [({}, {"healthy": found is not None and not problems})])
    yield from _families(_PROBLEMS, [({"part": p, "name": name}, {"count": n}) for (p, name), n in problems.items()])
    yield from _families(
        _MESSAGES,
        [({"queue": q.name, "state": state}, {"count": getattr(q, state)}) for q in queues for state in _STATES],
    )
    calls = {c.queue: c.call_age for c in sorted(found.consumers if found else [], key=lambda c: c.call_age or 0)}
    yield from _families(
        _OF_QUEUES,
        [
            ({"queue": q.name}, vars(q) | {"oldest_age": q.oldest_age or 0, "call_age": calls.get(q.name) or 0})
            for q in queues
        ],
    )
    subscribers = found.subscribers if found else []
    yield from _families(_OF_SUBSCRIBERS, [({"stream": s.stream, "queue": s.queue}, vars(s)) for s in subscribers])
    streams = found.streams if found else []
    yield from _families(
        _OF_STREAMS, [({"stream": s.name}, vars(s) | {"subscribers": len(s.subscribers)}) for s in streams]
    )
    yield from _families(_OF_INGESTS, [({"ingest": i.name, "queue": i.queue}, _ingest_values(i)) for i in ingests])
    overdue = {s.name: max(0, found.at - s.next_tick) for s in found.schedules} if found else {}
    yield from _families(_OF_SCHEDULES, [({"schedule": name}, {"overdue": late}) for name, late in overdue.items()])
    yield from _families(_OF_QUOTAS, [(_quota_labels(q), vars(q)) for q in quotas])
    yield from _families(_OF_DATABASE, [({}, old)] if found else [])


def _ingest_values(ingest: IngestSnapshot) -> dict[str, Any]:
    return vars(ingest) | {"up": not health.ingest_fault(ingest, health.Thresholds()), "standbys": len(ingest.standbys)}


def _quota_labels(quota: snapshot.QuotaSnapshot) -> dict[str, str]:
    """A quota that resets has no ``per``, because its periods may differ in length."""
    time = {"per": f"{quota.per:.15g}"} if quota.resets is None else {"resets": quota.resets, "tz": quota.tz}
    more = {"unit": quota.unit or "", "all_keys": "true" * quota.all_keys}
    return {
        "pool": quota.pool,
        "limit": str(quota.count),
        **time,
        **{name: text for name, text in more.items() if text},
    }


def _families(table: Iterable[tuple[str, str, str]], subjects: list[_Subject]) -> Iterator[Metric]:
    for name, field, text in table:
        kind = "counter" if name.endswith("_total") else "gauge"
        metric = Metric(f"wsqueue_{name.removesuffix('_total')}", text, kind)
        for labels, values in subjects:
            if values[field] is not None:
                metric.add_sample(f"wsqueue_{name}", labels, float(values[field]))
        yield metric
