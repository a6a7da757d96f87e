"""The dashboard's one page: what is read for it, and its template."""

from __future__ import annotations

import functools
from datetime import datetime, timezone

import jinja2

from wsqueue.messaging import Broker
from wsqueue.monitoring import health, snapshot

# Each list is bounded, so that the page stays quick when a queue is full of failures.
LATEST_DEAD = 1000
ROWS = 10
PREVIEW = 200
TROUBLED_QUEUES = 10
RANKED_KEYS = 20_000


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number="{:,}".format, duration=health.duration, counted=health.counted, utc=_utc)
    environment.filters.update(size=health.size, retention=health.retention)
    environment.filters.update(limit=lambda quota: health.limit_text(vars(quota)))
    return environment.get_template("page.html")


def _utc(moment: datetime) -> str:
    return f"{moment.astimezone(timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def render(broker: Broker, queue: str | None, root: str, actions: bool) -> str:
    """The page for one queue, or for all."""
    now = snapshot.read(broker, [] if queue is None else [queue])
    troubled = sorted((q for q in now.queues if q.dead or q.blocked), key=lambda q: -q.dead - q.blocked)
    listed = troubled[:TROUBLED_QUEUES]
    problems = health.problems(now, health.Thresholds())
    holdback = now.old_transaction and health.holdback(now.old_transaction)
    return _template().render(
        now=now,
        queue=queue,
        root=root,
        actions=actions,
        where=f"{broker.database.dsn}, schema {broker.database.schema}",
        problems=problems,
        holdback=None if holdback in problems else holdback,
        oldest=max((q.oldest_age for q in now.queues if q.oldest_age is not None), default=None),
        blocked=[
            (q, broker.blocked(q.name, ROWS, preview=PREVIEW) if q.blocked <= RANKED_KEYS else [])
            for q in listed
            if q.blocked
        ],
        dead=[
            (q, broker.admin.dead_groups(q.name, limit=ROWS, ids=LATEST_DEAD, among=LATEST_DEAD))
            for q in listed
            if q.dead
        ],
        unlisted=len(troubled) - len(listed),
        upcoming=[] if queue is None else broker.peek(queue, ROWS, preview=PREVIEW),
    )
