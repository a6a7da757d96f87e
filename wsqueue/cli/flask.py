"""``flask wsqueue ...``, which Flask finds through an entry point: the usual commands, on the app's broker."""

from __future__ import annotations

from typing import Any

import click
from flask import Flask
from flask.cli import ScriptInfo

from wsqueue.cli import commands, services
from wsqueue.cli.group import CommandError
from wsqueue.integrations.flask import WSQueue
from wsqueue.messaging import Broker


def _load() -> tuple[Flask, WSQueue]:
    app = click.get_current_context().ensure_object(ScriptInfo).load_app()
    if "wsqueue" not in app.extensions:
        raise CommandError(f"the app {app.name!r} does not use wsqueue; call WSQueue(app) or init_app(app)")
    return app, app.extensions["wsqueue"].extension


def _broker() -> Broker:
    """The app context is left again at once: inside it, a command's publish would wait for db.session.commit()."""
    app, extension = _load()
    with app.app_context():
        return extension.broker


command = commands.for_application(_broker)


@command.command(
    params=[
        click.Argument(["name"], metavar="[MODULE:OBJECT]", required=False),
        *(param for param in services.run.params if param.name != "name"),
    ]
)
@click.pass_context
def run(ctx: click.Context, /, name: str | None, **options: Any) -> None:
    """Run the app's handlers and services until SIGINT or SIGTERM, or those that MODULE:OBJECT names instead."""
    app, extension = _load()
    if name is not None:
        ctx.invoke(services.run, name=name, **options)
        return
    if options["queue"] is not None or options["concurrency"] is not None:
        raise click.UsageError("--queue and --concurrency need MODULE:OBJECT. The app's handlers have their own.")
    with services.reporting_user_errors("a service failed"):
        if not (declared := extension.services(app)):
            raise CommandError("the app declares nothing to run; use WSQueue's `handler`, `schedule` or `service`")
        services.serve(*declared, level=options["log_level"])
