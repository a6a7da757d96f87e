"""Asking before a command does what cannot be undone."""

from __future__ import annotations

import sys

import click

from wsqueue.cli import output
from wsqueue.cli.group import CommandError

yes = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")


def ask(act: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():  # piped input must not confirm by accident, and reading it could block for ever
        raise CommandError(f"{act}? There is no terminal to ask on; add --yes")
    click.confirm(output.printable(f"{act}?"), abort=True, err=True)
