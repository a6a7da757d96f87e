"""The commands for the pools of shared rate limiters."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import click
from rich.table import Table

from wsqueue.cli import connect, output, units
from wsqueue.cli.group import CommandError
from wsqueue.core import checks
from wsqueue.limiter import Limit, quotas
from wsqueue.limiter.postgres import admin
from wsqueue.monitoring.formatting import duration, limit_text
from wsqueue.postgres.database import Database

_LIMIT = re.compile(
    r"(?P<count>[0-9][0-9,_]*)(?:\s+(?P<unit>[^/]+?))??"
    r"(?:\s+resets\s+(?P<resets>.+?)(?:\s+in\s+(?P<tz>\S+))?|(?:\s*/|\s+per\s)\s*(?P<per>[^/]+?))"
    r"(?P<all_keys>\s+for\s+all\s+keys)?"
)


def _limit(text: str) -> Limit:
    if not (found := _LIMIT.fullmatch(text.strip())):
        raise click.BadParameter(f"{text!r} is not a limit such as 50/s or '90000 tokens/1m'.")
    return Limit(
        int(re.sub("[,_]", "", found["count"])),
        None if found["per"] is None else units.seconds(found["per"]),
        unit=found["unit"],
        all_keys=bool(found["all_keys"]),
        resets=found["resets"],
        tz=found["tz"] or "UTC",
    )


def _read_key(ctx: click.Context, option: click.Parameter, value: str | None) -> str | None:
    key = sys.stdin.readline().rstrip("\r\n") if value == "-" else value
    if key == "":  # most likely a variable that is not set
        raise click.BadParameter("the key is empty.")
    return key


_pool = click.argument("pool")
_key = click.option(
    "--key", callback=_read_key, help="Only this key. With - it is read from standard input, as a secret should be."
)


def _find(pool: str, key: str | None) -> tuple[Database, admin.PoolRow]:
    database = connect.existing().database
    found = admin.pools(database, checks.name("POOL", pool), key)
    if not found:
        raise CommandError(f"no limiter has used a shared pool {pool!r}; `limits` lists the pools")
    return database, found[0]


def _subject(pool: str, key: str | None) -> str:
    return pool if key is None else f"that key of {pool}"


def _table(found: Iterable[Mapping[str, Any]]) -> Table:
    rows = [
        (q["pool"], limit_text(q), q["source"], q["used"], q["left"], q["observed"], duration(q["paused"] or None))
        for q in found
    ]
    return output.table("pool, limit, set by, >used, >left, >observed, >paused", rows)


@click.command()
@click.argument("pool", required=False)
@_key
@click.option("--json", "as_json", is_flag=True, help="Print each limit as a line of JSON.")
def show(pool: str | None, key: str | None, as_json: bool) -> None:
    """Show the limits that are in force, and what is left of them."""
    database = connect.existing().database if pool is None else _find(pool, key)[0]
    found = quotas(database, pool=pool, key=key)
    if as_json:
        for quota in found:
            click.echo(json.dumps(quota))
    elif found:
        output.console().print(_table(found))
    else:
        output.say("No rate limit is shared through this database." if pool is None else "That pool has no limits.")


@click.command("set")
@_pool
@click.argument("texts", nargs=-1, required=True, metavar="LIMIT...")
@_key
def set_(pool: str, texts: tuple[str, ...], key: str | None) -> None:
    """Replace all limits of a pool or key, in every process, until `reset`.

    A LIMIT is written as 50/s, '90000 tokens/1m', '1000/h for all keys' or '5000 resets 0 0 * * * in Europe/Berlin'.
    """
    parsed = [_limit(text) for text in texts]
    database, row = _find(pool, key)
    admin.set_limits(database, row, key, parsed)
    output.console().print(_table(quotas(database, pool=pool, key=key)))


@click.command()
@_pool
@_key
def reset(pool: str, key: str | None) -> None:
    """Undo `set`. What has been used keeps counting."""
    database, row = _find(pool, key)
    admin.set_limits(database, row, key, None)
    output.console().print(_table(quotas(database, pool=pool, key=key)))


@click.command()
@_pool
@click.argument("time")
@_key
def pause(pool: str, time: str, key: str | None) -> None:
    """Start no call for a time, such as 90, 15m or 2h."""
    seconds = checks.seconds("TIME", units.seconds(time), zero=True)
    admin.pause(*_find(pool, key), key, seconds)
    output.say(f"Paused {_subject(pool, key)} for at least {duration(seconds)}.")


@click.command()
@_pool
@_key
def resume(pool: str, key: str | None) -> None:
    """End a pause, and forget what the service has said remains."""
    admin.pause(*_find(pool, key), key, None)
    output.say(f"Resumed {_subject(pool, key)}.")


class _ShowsByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = any(argument in self.commands or argument in ctx.help_option_names for argument in args)
        return super().parse_args(ctx, args if named else ["show", *args])


limits = _ShowsByDefault(
    "limits",
    commands=[show, set_, reset, pause, resume],
    help="Show, change and pause shared rate limits. Without a command, show them.",
)
