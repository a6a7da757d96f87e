"""The ``wsqueue`` command. Each module here defines commands, and this one gathers them."""

import click

from wsqueue.cli import commands, connect, demo
from wsqueue.cli.group import Group


@click.group("wsqueue", cls=Group, params=[*connect.OPTIONS], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="wsqueue")
def main() -> None:
    """WebSocket feeds, a durable PostgreSQL queue and rate limits."""


main.add_command(demo.demo)
for _command in commands.COMMANDS:
    main.add_command(connect.with_options(_command))
