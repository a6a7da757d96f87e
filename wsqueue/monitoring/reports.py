"""What the command line and the dashboard say and log after an action."""

from __future__ import annotations

from wsqueue.messaging import Broker
from wsqueue.monitoring.health import counted


def redriven(count: int) -> str:
    return f"Redrove {counted(count, 'dead letter')}"


def retried(count: int) -> str:
    return f"Ended the wait of {counted(count, 'message')}"


def discarded(count: int) -> str:
    return f"Deleted {counted(count, 'message')}"


def set_paused(broker: Broker, queue: str, paused: bool) -> str:
    """Pause or resume the queue, and say what that did."""
    before = broker.stats(queue)
    broker.admin.set_paused(queue, paused)
    if before["paused"] == paused:
        return f"{queue} was {'paused already' if paused else 'not paused'}"
    return f"{'Paused' if paused else 'Resumed'} {queue}, with {counted(before['ready'], 'message')} ready"
