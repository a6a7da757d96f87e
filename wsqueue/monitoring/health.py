"""The problems in a snapshot, which fail ``wsqueue status --check`` and show in the dashboard and the metrics."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from wsqueue.messaging.admin import IngestSnapshot, OldTransaction, StreamSnapshot
from wsqueue.monitoring.formatting import counted, duration
from wsqueue.monitoring.snapshot import QueueSnapshot, Snapshot

#: Fewer reconnects than this with nothing new stored may be bad luck on a quiet feed.
FUTILE_RECONNECTS = 3


@dataclass(frozen=True)
class Thresholds:
    """The highest values that are still healthy."""

    age: float = 300
    dead: int = 0
    silence: float | None = None  # only a feed's owner knows how long it may be quiet
    run_time: float = 600  # of one call of a handler
    overdue: float = 60  # of a schedule's tick
    outage: float = 60  # of a feed that is unreachable, or that reconnects in vain
    transaction_age: float = 600
    upkeep_age: float = 60  # a running service records its upkeep of a stream at least every 15 s


class Problem(NamedTuple):
    part: str  # queue, stream, ingest, schedule or database
    name: str
    text: str


def problems(snapshot: Snapshot, thresholds: Thresholds) -> list[str]:
    return [problem.text for problem in diagnose(snapshot, thresholds)]


def diagnose(snapshot: Snapshot, thresholds: Thresholds) -> Iterator[Problem]:
    for queue in snapshot.queues:
        for what in _of_queue(queue, thresholds):
            yield Problem("queue", queue.name, f"The queue {queue.name} {what}.")
    for c in snapshot.consumers:
        if (c.call_age or 0) > thresholds.run_time:
            what = f"has run for {duration(c.call_age)}, on message {c.call_id} in {c.name}"
            yield Problem("queue", c.queue, f"A handler of the queue {c.queue} {what}.")
    for stream in snapshot.streams:
        if text := neglect(stream, thresholds):
            yield Problem("stream", stream.name, text)
    for ingest in snapshot.ingests:
        if fault := ingest_fault(ingest, thresholds):
            yield Problem("ingest", ingest.name, f"The ingest {ingest.name} {fault}.")
    for schedule in snapshot.schedules:
        if (overdue := snapshot.at - schedule.next_tick) > thresholds.overdue:
            what = f"is overdue by {duration(overdue)}: no scheduler publishes it"
            yield Problem("schedule", schedule.name, f"The schedule {schedule.name} {what}.")
    old = snapshot.old_transaction
    if old is not None and old.age is not None and old.age > thresholds.transaction_age:
        yield Problem("database", "", holdback(old))


def ingest_fault(ingest: IngestSnapshot, thresholds: Thresholds) -> str | None:
    if ingest.leader is None:
        return "is not running"
    if (ingest.down_for or 0) > thresholds.outage:
        return f"has been unable to reach its feed for {duration(ingest.down_for)}"
    if ingest.futile_reconnects >= FUTILE_RECONNECTS and (ingest.futile_for or 0) > thresholds.outage:
        times = f"{ingest.futile_reconnects:,} times in {duration(ingest.futile_for)}"
        return f"has reconnected {times}, and stored nothing new"
    if thresholds.silence is not None and ingest.last_item_age is None:
        return "has had no item yet"
    if thresholds.silence is not None and (ingest.last_item_age or 0) > thresholds.silence:
        return f"has had no item for {duration(ingest.last_item_age)}"
    return None


def _of_queue(queue: QueueSnapshot, thresholds: Thresholds) -> Iterator[str]:
    if queue.dead > thresholds.dead:
        yield f"has {counted(queue.dead, 'dead letter')}"
    if queue.ready and not queue.consumers and not queue.paused:
        yield f"has {counted(queue.ready, 'message')} ready and no consumer"
    elif (queue.oldest_age or 0) > thresholds.age:
        why = ""
        if queue.paused:
            why = ", and is paused"
        elif queue.blocked:
            why = f", and {counted(queue.blocked, 'blocked key')}"
        yield f"has a message that has waited for {duration(queue.oldest_age)}{why}"


def feed_state(ingest: IngestSnapshot) -> str:
    if ingest.leader is None:
        return "not running"
    if ingest.futile_reconnects >= FUTILE_RECONNECTS and (ingest.down_for or 0) <= Thresholds.outage:
        return "reconnecting in vain"
    if ingest.connected:
        return "connected"
    return "connecting" if ingest.down_for is None else f"down for {duration(ingest.down_for)}"


def standbys(ingest: IngestSnapshot) -> str:
    return f"{len(ingest.standbys)}" + f" ({ingest.connected_standbys} connected)" * bool(ingest.connected_standbys)


def neglect(stream: StreamSnapshot, thresholds: Thresholds) -> str | None:
    if stream.upkeep_age <= thresholds.upkeep_age:
        return None
    return f"No process has done the upkeep of the stream {stream.name} for {duration(stream.upkeep_age)}."


def holdback(old: OldTransaction) -> str:
    since = counted(old.behind, "transaction") if old.age is None else duration(old.age)
    return f"Vacuum has been held back for {since} by {old.holder}."
