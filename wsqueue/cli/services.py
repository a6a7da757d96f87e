"""The commands that run services until they are told to stop."""

from __future__ import annotations

import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import wsqueue
from wsqueue.cli import connect, output
from wsqueue.cli.group import CommandError
from wsqueue.core.service import Service

log_level = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="The least that is logged to stderr.",
)


class _Printable(logging.Formatter):
    """Escapes control characters, because a handler's error may quote its message."""

    def format(self, record: logging.LogRecord) -> str:
        return output.printable_lines(super().format(record))


def log_to_stderr(level: str = "info") -> None:
    """Set up logging to standard error, unless the program has configured logging itself."""
    logger, handler = logging.getLogger("wsqueue"), logging.StreamHandler()
    handler.setFormatter(_Printable("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    if not logger.hasHandlers():
        logging.basicConfig(level=level.upper(), handlers=[handler])


def serve(*services: Service, level: str = "info") -> None:
    log_to_stderr(level)
    wsqueue.run(*services)


@click.command(context_settings={"show_default": True})
@click.argument("name", metavar="MODULE:OBJECT")
@click.option("-q", "--queue", metavar="NAME", help="Consume this queue, with OBJECT as the handler or router.")
@click.option("--concurrency", type=int, metavar="N", help="With --queue, the number of threads.  [default: 4]")
@log_level
def run(name: str, queue: str | None, concurrency: int | None, log_level: str) -> None:
    """Run a program's services until SIGINT or SIGTERM.

    OBJECT is a service, a list of services, or a function that returns either. A Broker() that the module makes
    without a DSN gets the one from --dsn or --local.
    """
    given = connect.given()
    if queue is None and (concurrency is not None or "schema" in given):
        raise click.UsageError("--concurrency and --schema need --queue. Other services have their own settings.")
    if given.keys() & {"dsn", "local"}:
        os.environ["WSQUEUE_DSN"] = connect.broker().dsn
    if ":" not in name:
        raise click.UsageError(f"Write MODULE:OBJECT, as in worker:services, not {name!r}.")
    sys.path.insert(0, os.getcwd())
    with reporting_user_errors(f"cannot load {name}"):
        found = pkgutil.resolve_name(name)
    if queue is None:
        services = _services(name, found)
    elif callable(found):
        options: dict[str, Any] = {} if concurrency is None else {"concurrency": concurrency}
        with reporting_user_errors(f"cannot consume with {name}"):
            services = [wsqueue.Consumer(connect.broker(), queue, found, **options)]
    else:
        raise CommandError(f"with --queue, {name} must be a handler or a router, not {type(found).__name__}")
    with reporting_user_errors("a service failed"):
        serve(*services, level=log_level)


def _services(name: str, found: Any) -> list[Service]:
    advice = "a service, a list of services or a function that returns them; a handler or router needs --queue"
    if callable(found):
        with reporting_user_errors(f"{name}() failed", f" It must be {advice}."):
            found = found()
    services = list(found) if isinstance(found, (list, tuple)) else [found]
    if not services or not all(isinstance(each, Service) for each in services):
        raise CommandError(f"{name} must be {advice}")
    return services


@contextmanager
def reporting_user_errors(what: str, advice: str = "") -> Iterator[None]:
    """Say in one line what went wrong in the user's program, and where."""
    try:
        yield
    except click.ClickException:
        raise
    except Exception as error:
        ours = (
            "<",
            os.path.dirname(wsqueue.__file__) + os.sep,
            os.path.dirname(pkgutil.__file__) + os.sep + "importlib",
        )
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)[1:]
            if not frame.filename.startswith(ours) and frame.filename != pkgutil.__file__
        ]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})." if frames else "." + advice
        raise CommandError(f"{what}: {type(error).__name__}: {error}{where}") from None
