"""``wsqueue dashboard``: the dashboard on loopback, for whoever has its token."""

from __future__ import annotations

from contextlib import suppress

import click

from wsqueue.cli import connect, services
from wsqueue.cli.group import Failure


@click.command(context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65535), default=8642, metavar="N", help="0 takes any free one.")
@click.option("--actions", is_flag=True, help="Allow redrive, discard and pause.")
def dashboard(port: int, actions: bool) -> None:
    """Serve the dashboard on 127.0.0.1, and print its address."""
    try:
        from wsqueue.integrations.dashboard.standalone import Server
    except ModuleNotFoundError as error:
        raise Failure(f"the dashboard needs {error.name}: pip install 'wsqueue[dashboard]'") from None
    broker = connect.existing()
    broker.database.prepare()  # so that a wrong DSN is said here, and not in the browser
    try:
        server = Server(broker, port, actions=actions)
    except OSError as error:
        raise Failure(f"cannot listen on port {port}: {error.strerror}; choose another with --port") from None
    services.log_to_stderr()  # the actions
    with server, suppress(KeyboardInterrupt):
        click.echo(server.url)
        server.serve_forever()
