"""The commands that work on a broker, for the ``wsqueue`` command and for a framework's own command line."""

from __future__ import annotations

from collections.abc import Callable

import click

from wsqueue.cli import admin, connect, dashboard, ingest, inspect, limits, publish, services, status, streams
from wsqueue.cli.group import Group
from wsqueue.messaging import Broker

COMMANDS = (
    ingest.ingest,
    services.run,
    publish.publish,
    streams.stream,
    status.status,
    dashboard.dashboard,
    inspect.peek,
    inspect.get,
    inspect.find,
    inspect.blocked,
    inspect.dead,
    admin.redrive,
    admin.retry_now,
    admin.discard,
    admin.purge,
    admin.pause,
    admin.resume,
    limits.limits,
    admin.checkpoint,
    admin.forget_schedule,
    admin.migrate,
)


def for_application(get_broker: Callable[[], Broker]) -> click.Group:
    """A group of the commands that asks ``get_broker()`` while one of them runs, and leaves that broker open."""

    @click.group("wsqueue", cls=Group, commands=COMMANDS)
    @click.pass_context
    def group(ctx: click.Context) -> None:
        """Run and operate the application's queues."""
        ctx.meta[connect.APP_BROKER] = get_broker

    return group
