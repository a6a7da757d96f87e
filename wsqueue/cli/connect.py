"""Which broker a command works on: the one that its options name, or that of the Flask app it runs in."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import click

from wsqueue.cli.group import CommandError
from wsqueue.messaging import Broker, Stream
from wsqueue.monitoring import snapshot
from wsqueue.postgres.database import check_schema
from wsqueue.postgres.local.folder import Folder

#: The key in click's ``Context.meta`` of the function that returns an application's broker.
APP_BROKER = "wsqueue.app_broker"
_GIVEN = "wsqueue.options"


def _remember(ctx: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta.setdefault(_GIVEN, {})[option.name] = value


OPTIONS = [
    click.Option([name], metavar=metavar, help=text, expose_value=False, callback=_remember)
    for name, metavar, text in (
        ("--dsn", "DSN", "The database. By default WSQUEUE_DSN, or else libpq's environment."),
        ("--local", "FOLDER", "Use the private PostgreSQL in this folder instead."),
        ("--schema", "NAME", "Where wsqueue keeps its tables.  [default: wsqueue]"),
    )
]


def with_options(command: click.Command) -> click.Command:
    command = copy.copy(command)
    command.params = [*command.params, *OPTIONS]
    if isinstance(command, click.Group):
        command.commands = {name: with_options(each) for name, each in command.commands.items()}
    return command


def given() -> dict[str, Any]:
    """The options above, from before and after the command's name."""
    options = dict(click.get_current_context().meta.get(_GIVEN, {}))
    if "dsn" in options and "local" in options:
        raise click.UsageError("Give either --dsn or --local, not both.")
    return options


def broker() -> Broker:
    """The broker for a command that may install the schema. It lasts until the command ends."""
    ctx = click.get_current_context()
    app_broker: Callable[[], Broker] | None = ctx.meta.get(APP_BROKER)
    if app_broker is not None:
        return app_broker()
    options = given()
    folder = options.pop("local", None)
    return ctx.with_resource(Broker(**options) if folder is None else Broker.local(folder, **options))


def existing(*queues: str) -> Broker:
    """The broker for a command that creates nothing, so that a mistyped name is an error and leaves no trace."""
    folder = given().get("local")
    if folder is not None and not Folder(folder).data.exists():
        raise CommandError(f"{folder} holds no database; `wsqueue migrate --local` makes one")
    found = click.get_current_context().with_resource(snapshot.operator_broker(broker()))
    known = found.queues() if queues else []
    for queue in queues:
        if queue not in known:
            raise CommandError(f"there is no queue {queue!r} with a message or a consumer; `status` lists the queues")
    return found


def stream(broker: Broker, name: str) -> Stream:
    if name not in broker.streams():
        raise CommandError(f"there is no stream {name!r}; `stream list` lists them, and `stream create` makes one")
    return broker.stream(name)


def refuse_queue_with(stream: str | None) -> None:
    """For a command that has both ``--queue`` and ``--stream``."""
    source = click.get_current_context().get_parameter_source("queue")
    if stream is not None and source is not click.core.ParameterSource.DEFAULT:
        raise click.UsageError("Give either --queue or --stream, not both.")


def schema() -> str:
    """The schema's checked name, found without starting a server."""
    if APP_BROKER in click.get_current_context().meta:
        return broker().database.schema
    return check_schema(given().get("schema", "wsqueue"))
