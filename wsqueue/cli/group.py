"""How every command fails: with one line on standard error, and a status that is not zero."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import psycopg2

from wsqueue.cli.output import printable
from wsqueue.errors import WSQueueError
from wsqueue.postgres.connections import translate

_CREDENTIALS = re.compile(r"(?<=://)\S*(?=@)|(?<=password=)('(\\.|[^'])*'|\S+)", re.IGNORECASE)


class CommandError(click.ClickException):
    """An error that ends a command. Its text may quote the user, so it is made safe for a terminal and a log."""

    def __init__(self, text: str, status: int = 1):
        line = _CREDENTIALS.sub("***", " ".join(text.split()))
        super().__init__(printable(line))
        self.exit_code = status  # type: ignore[misc]


class Group(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        # On Windows click would expand * and %NAME% even in quotes, and so change patterns and payloads.
        return super().main(*arguments, **{**options, "windows_expand_args": False})

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _one_line():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line():
            return super().invoke(ctx)


@contextmanager
def _one_line() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        if type(error).__name__ == "NoArgsIsHelpError":  # how click 8.2 and later show the help
            raise
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        raise CommandError(error.format_message() + hint, error.exit_code) from None
    except BrokenPipeError:
        raise  # click ends quietly when the reader of its output has closed the pipe
    except (WSQueueError, ValueError, OSError) as error:
        raise CommandError(str(error)) from None
    except psycopg2.Error as error:  # broker.transaction() lets the driver's errors through
        raise CommandError(str(translate(error, "PostgreSQL"))) from None
