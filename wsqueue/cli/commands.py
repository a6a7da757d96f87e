"""The commands that work on a broker, for the ``wsqueue`` command and for a framework's own command line."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable

import click

from wsqueue.cli import connect
from wsqueue.cli.group import Group
from wsqueue.messaging import Broker

#: Where each command is defined, in this package.
_COMMANDS = {
    **{name: f"{name}:{name}" for name in ("ingest", "publish", "status", "dashboard", "limits")},
    **{name: f"inspect:{name}" for name in ("peek", "get", "find", "blocked", "dead")},
    **{name: f"admin:{name}" for name in ("redrive", "discard", "purge", "pause", "resume", "checkpoint", "migrate")},
    "retry-now": "admin:retry_now",
    "forget-schedule": "admin:forget_schedule",
    "run": "services:run",
    "stream": "streams:stream",
}


class Commands(Group):
    """Imports only the command that is asked for, so that it starts sooner."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *_COMMANDS})

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self.commands and name in _COMMANDS:
            return _load(_COMMANDS[name])
        return super().get_command(ctx, name)


class StandaloneCommands(Commands):
    """Those of ``wsqueue`` itself: each takes the options that name a database, and there is the demo."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*super().list_commands(ctx), "demo"])

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name == "demo":
            return _load("demo:demo")
        command = super().get_command(ctx, name)
        return command and connect.with_options(command)


def _load(place: str) -> click.Command:
    command: click.Command = pkgutil.resolve_name(f"{__package__}.{place}")
    return command


def for_application(get_broker: Callable[[], Broker]) -> click.Group:
    """A group of the commands that asks ``get_broker()`` while one of them runs, and leaves that broker open."""

    @click.group("wsqueue", cls=Commands)
    @click.pass_context
    def group(ctx: click.Context) -> None:
        """Run and operate the application's queues."""
        ctx.meta[connect.APP_BROKER] = get_broker

    return group
