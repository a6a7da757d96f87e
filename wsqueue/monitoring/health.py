"""The problems in a snapshot, which fail ``wsqueue status --check`` and head the dashboard."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from wsqueue.messaging.admin import OldTransaction, StreamSnapshot
from wsqueue.monitoring.snapshot import QueueSnapshot, Snapshot


@dataclass(frozen=True)
class Thresholds:
    """The highest values that are still healthy."""

    age: float = 300
    dead: int = 0
    silence: float | None = None  # only a feed's owner knows how long it may be quiet
    transaction_age: float = 600
    upkeep_age: float = 60  # a running service records its upkeep of a stream at least every 15 s


def problems(snapshot: Snapshot, thresholds: Thresholds) -> list[str]:
    found = [f"The queue {queue.name} {what}." for queue in snapshot.queues for what in _of_queue(queue, thresholds)]
    found += filter(None, (neglect(stream, thresholds) for stream in snapshot.streams))
    for ingest in snapshot.ingests:
        if ingest.leader is None:
            found.append(f"The ingest {ingest.name} is not running.")
        elif thresholds.silence is not None and ingest.last_item_age is None:
            found.append(f"The ingest {ingest.name} has had no item yet.")
        elif thresholds.silence is not None and (ingest.last_item_age or 0) > thresholds.silence:
            found.append(f"The ingest {ingest.name} has had no item for {duration(ingest.last_item_age)}.")
    for schedule in snapshot.schedules:
        if (overdue := snapshot.at - schedule.next_tick) > thresholds.age:
            found.append(f"The schedule {schedule.name} is overdue by {duration(overdue)}: no scheduler publishes it.")
    old = snapshot.old_transaction
    if old is not None and old.age is not None and old.age > thresholds.transaction_age:
        found.append(holdback(old))
    return found


def _of_queue(queue: QueueSnapshot, thresholds: Thresholds) -> Iterator[str]:
    if queue.dead > thresholds.dead:
        yield f"has {counted(queue.dead, 'dead letter')}"
    if queue.ready and not queue.consumers and not queue.paused:
        yield f"has {counted(queue.ready, 'message')} ready and no consumer"
    elif (queue.oldest_age or 0) > thresholds.age:
        why = (
            ", and is paused"
            if queue.paused
            else f", and {counted(queue.blocked, 'blocked key')}" * bool(queue.blocked)
        )
        yield f"has a message that has waited for {duration(queue.oldest_age)}{why}"


def neglect(stream: StreamSnapshot, thresholds: Thresholds) -> str | None:
    if stream.upkeep_age <= thresholds.upkeep_age:
        return None
    return f"No process has done the upkeep of the stream {stream.name} for {duration(stream.upkeep_age)}."


def holdback(old: OldTransaction) -> str:
    since = counted(old.behind, "transaction") if old.age is None else duration(old.age)
    return f"Vacuum has been held back for {since} by {old.holder}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def limit_text(quota: Mapping[str, Any]) -> str:
    """A limit of ``quotas()`` in the words that ``wsqueue limits set`` takes."""
    time = f"per {duration(quota['per'])}" if quota["resets"] is None else f"resets {quota['resets']} in {quota['tz']}"
    return " ".join(filter(None, (f"{quota['count']:,}", quota["unit"], time, "for all keys" * quota["all_keys"])))


def moment(unix_time: float | None) -> str:
    return "-" if unix_time is None else time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_time))


def retention(retain: float, max_bytes: int | None) -> str:
    """What a stream keeps."""
    return duration(retain) + (f", up to {size(max_bytes)}" if max_bytes else "") if retain else "nothing"


def size(count: int) -> str:
    """Bytes as people read them."""
    power = min(4, (len(str(count)) - 1) // 3)
    amount = count / 1000**power
    return f"{round(amount, 1 if amount < 10 else 0):g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def duration(seconds: float | None) -> str:
    """A time as people read it, in its one largest unit."""
    if seconds is None:
        return "-"
    size, unit = next((each for each in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= each[0]), (1, "s"))
    amount = max(0, seconds) / size
    return f"{round(amount, 1 if amount < 10 else 0):g} {unit}"
