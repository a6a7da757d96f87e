"""What the dashboard's buttons do."""

from __future__ import annotations

from werkzeug.exceptions import BadRequest

from wsqueue.integrations.dashboard.arguments import Fields, existing, optional, required
from wsqueue.messaging import Broker
from wsqueue.messaging.admin import DeadSelection
from wsqueue.monitoring import reports

FIELDS = ("action", "queue", "message", "group", "line", "died_by")


def perform(broker: Broker, form: Fields) -> str:
    """Do what the form asks, and say how many messages that touched."""
    action, queue = form.get("action"), existing("queue", required(form, "queue"), broker.queues())
    if action in ("pause", "resume"):
        return reports.set_paused(broker, queue, action == "pause")
    if action == "redrive":
        count, report = broker.admin.redrive_dead(_shown(form, queue)), reports.redriven
    elif action == "retry":
        count, report = broker.retry_now(queue, [required(form, "message")]), reports.retried
    elif action == "discard" and form.get("died_by"):
        count, report = broker.admin.discard_dead(_shown(form, queue)), reports.discarded
    elif action == "discard":
        count, report = broker.discard(queue, [required(form, "message")]), reports.discarded
    else:
        raise BadRequest("There is no such action.")
    return f"{report(count)} in {queue}" + ": what the page showed has changed since" * (count == 0)


def _shown(form: Fields, queue: str) -> DeadSelection:
    """The dead letters that the page counted. Any of them may since have been redriven, and even have died again."""
    id = optional(form, "message")
    return DeadSelection(
        queue,
        ids=None if id is None else [id],
        died_by=required(form, "died_by"),
        group=optional(form, "group"),
        line=optional(form, "line"),
    )
