"""``wsqueue dashboard``: the dashboard on loopback, for whoever has its token."""

from __future__ import annotations

from contextlib import suppress

import click

from wsqueue.cli import connect, services
from wsqueue.cli.group import CommandError


@click.command(context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65535), default=8642, metavar="N", help="0 takes any free one.")
@click.option("--actions", is_flag=True, help="Allow redrive, discard and pause.")
def dashboard(port: int, actions: bool) -> None:
    """Serve the dashboard on 127.0.0.1, and print its address."""
    try:
        from wsqueue.integrations.dashboard.standalone import DashboardServer
    except ModuleNotFoundError as error:
        raise CommandError(f"the dashboard needs {error.name}: pip install 'wsqueue[dashboard]'") from None
    broker = connect.existing()
    broker.database.prepare()  # reports a wrong DSN in the terminal, before a browser asks
    try:
        server = DashboardServer(broker, port, actions=actions)
    except OSError as error:
        raise CommandError(f"cannot listen on port {port}: {error.strerror}; choose another with --port") from None
    services.log_to_stderr()  # the dashboard logs each action
    with server, suppress(KeyboardInterrupt):
        click.echo(server.url)
        server.serve_forever()
