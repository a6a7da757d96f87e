"""The ``wsqueue`` command. The modules here define its commands, and ``commands`` lists them."""

import click

from wsqueue.cli import connect
from wsqueue.cli.commands import StandaloneCommands


@click.group(
    "wsqueue",
    cls=StandaloneCommands,
    params=[*connect.OPTIONS],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="wsqueue")
def main() -> None:
    """WebSocket feeds, a durable PostgreSQL queue and rate limits."""
