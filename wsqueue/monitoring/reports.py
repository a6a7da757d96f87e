"""What the command line and the dashboard say and log after an action."""

from __future__ import annotations

from wsqueue.errors import DatabaseUnavailable
from wsqueue.messaging import Broker
from wsqueue.monitoring.formatting import counted

#: An overloaded database is the very reason to pause, so the report does without a count that takes longer.
COUNT_TIMEOUT = 3.0


def redriven(count: int) -> str:
    return f"Redrove {counted(count, 'dead letter')}"


def retried(count: int) -> str:
    return f"Ended the wait of {counted(count, 'message')}"


def discarded(count: int) -> str:
    return f"Deleted {counted(count, 'message')}"


def set_paused(broker: Broker, queue: str, paused: bool) -> str:
    """Pause or resume the queue, and say what that did."""
    if broker.admin.set_paused(queue, paused) == paused:
        return f"{queue} was {'paused already' if paused else 'not paused'}"
    done = f"{'Paused' if paused else 'Resumed'} {queue}"
    try:
        return f"{done}, with {counted(broker.admin.stats(queue, COUNT_TIMEOUT)['ready'], 'message')} ready"
    except DatabaseUnavailable:
        return done
