"""``wsqueue stream``: creating, reading and rewinding streams, and subscribing queues to them."""

from __future__ import annotations

import io
import json
import math
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from itertools import islice

import click
from rich.table import Table

from wsqueue.cli import confirm, connect, moments, output, units
from wsqueue.cli.group import CommandError
from wsqueue.messaging import Stream
from wsqueue.messaging.admin import StreamSnapshot
from wsqueue.monitoring.formatting import counted, duration, retention, size

_FIELDS = "id published_at type key priority schema_version dedupe_id tenant metadata"


def _read_retain(ctx: click.Context, option: click.Parameter, text: str | None) -> float | None:
    return None if text is None else units.seconds(text)


def _read_size(ctx: click.Context, option: click.Parameter, text: str | None) -> float | None:
    return None if text is None else math.inf if text == "none" else units.size(text)


_name = click.argument("name")
_queue = click.argument("queue")
_patterns = click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
_RETAIN_HELP = "For how long it keeps a message, as in 15m or 7d. 0 keeps nothing."
_SINCE_HELP = "A moment with its time zone, a time ago such as 15m, or `earliest`."
_max_bytes = click.option(
    "--max-bytes", callback=_read_size, metavar="SIZE", help="About the most that it keeps, as in 10GB, or `none`."
)


def table(found: Iterable[StreamSnapshot]) -> Table:
    rows = [
        (
            *(s.name, s.messages, size(s.bytes), duration(s.oldest_age), duration(s.newest_age)),
            *(retention(s.retain, s.max_bytes), ", ".join(s.subscribers) or None),
        )
        for s in found
    ]
    return output.table("stream, >messages, >size, >oldest, >newest, keeps, subscribers", rows)


@click.group()
def stream() -> None:
    """Create, read and rewind streams, and subscribe queues to them."""


@stream.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print each stream as a line of JSON.")
def list_(as_json: bool) -> None:
    """Show the streams, what they keep, and who subscribes."""
    found = connect.existing().admin.stream_snapshots()
    if as_json:
        for each in found:
            click.echo(json.dumps(asdict(each)))
    elif found:
        output.console().print(table(found))
    else:
        output.say("There are no streams yet.")


@stream.command()
@_name
@click.option("--retain", required=True, callback=_read_retain, metavar="TIME", help=_RETAIN_HELP)
@_max_bytes
def create(name: str, retain: float, max_bytes: float | None) -> None:
    """Create a stream. It is safe to repeat with the same settings."""
    broker = connect.broker()
    wanted = broker.stream(name, retain=retain, max_bytes=max_bytes)
    if name in broker.streams():
        now = broker.stream(name).stats()
        if abs(now["retain"] - retain) > 1e-6 or max_bytes not in (None, now["max_bytes"] or math.inf):
            kept = retention(now["retain"], now["max_bytes"])
            raise CommandError(f"the stream {name!r} exists, and keeps {kept}; `stream set` changes that")
    _report_settings(wanted)


@stream.command("set")
@_name
@click.option("--retain", callback=_read_retain, metavar="TIME", help=_RETAIN_HELP)
@_max_bytes
@confirm.yes
def set_(name: str, retain: float | None, max_bytes: float | None, yes: bool) -> None:
    """Change how much a stream keeps."""
    if retain is None and max_bytes is None:
        raise click.UsageError("Give --retain or --max-bytes.")
    broker = connect.existing()
    wanted, now = broker.stream(name, retain=retain, max_bytes=max_bytes), connect.stream(broker, name).stats()
    if (retain is not None and retain < now["retain"]) or (max_bytes or math.inf) < (now["max_bytes"] or math.inf):
        confirm.ask(f"Make {name} keep less than {retention(now['retain'], now['max_bytes'])}, and lose the rest", yes)
    _report_settings(wanted)


def _report_settings(shown: Stream) -> None:
    now = shown.stats()
    output.say(f"The stream {shown.name} keeps {retention(now['retain'], now['max_bytes'])}.")


@stream.command()
@_name
@_patterns
@click.option("--since", callback=moments.read_when, metavar="WHEN", help=_SINCE_HELP)
@click.option("--until", callback=moments.read_when, metavar="WHEN", help="Up to but not including this.")
@click.option("--key", help="Only the messages with this key.")
@click.option("-n", "--limit", type=click.IntRange(0, sys.maxsize), metavar="N", help="At most N.")
@click.option("-f", "--follow", is_flag=True, help="Wait for new messages until Ctrl-C. Without --since, only those.")
def read(
    name: str,
    patterns: tuple[str, ...],
    since: moments.When | None,
    until: datetime | float | None,
    key: str | None,
    limit: int | None,
    follow: bool,
) -> None:
    """Print the kept messages whose types match, as JSON Lines. It takes none away."""
    if follow and until is not None:
        raise click.UsageError("Give either --follow or --until, not both.")
    broker = connect.existing()
    found, start = connect.stream(broker, name), moments.since(broker, since)
    if follow:
        with suppress(KeyboardInterrupt):
            for message in islice(found.follow(*patterns, since=start, key=key), limit):
                click.echo(output.message_json(message, _FIELDS))
        return
    end = moments.ago(broker, until) if isinstance(until, float) else until
    messages = found.read(*patterns, since=start, until=end, key=key, limit=limit)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(write_through=False)  # PYTHONUNBUFFERED would make a system call of each line
    sys.stdout.writelines(output.message_json(message, _FIELDS) + "\n" for message in messages)
    sys.stdout.flush()  # here, where a closed pipe ends the command quietly


@stream.command()
@_name
@_queue
@_patterns
@click.option("--since", callback=moments.read_when, metavar="WHEN", help=f"Begin with kept messages. {_SINCE_HELP}")
def subscribe(name: str, queue: str, patterns: tuple[str, ...], since: moments.When | None) -> None:
    """Hand QUEUE every message whose type matches, or all. Repeating it replaces the patterns."""
    broker = connect.existing()
    found = connect.stream(broker, name)
    repeated = queue in found.subscriptions()
    found.subscribe(queue, *patterns, since=moments.since(broker, since))
    output.say(f"{queue} gets {', '.join(patterns) or 'everything'} from {name}.")
    if repeated and since is not None:
        output.say("It was a subscriber already, so --since did nothing; `stream rewind` goes back.")


@stream.command()
@_name
@_queue
def unsubscribe(name: str, queue: str) -> None:
    """Hand QUEUE nothing more. It keeps what it has."""
    if not connect.stream(connect.existing(), name).unsubscribe(queue):
        raise CommandError(f"the queue {queue!r} does not subscribe to the stream {name!r}")
    output.say(f"Unsubscribed {queue} from {name}.")


@stream.command()
@_name
@_queue
@click.option("--since", required=True, callback=moments.read_when, metavar="WHEN", help=_SINCE_HELP)
@confirm.yes
def rewind(name: str, queue: str, since: moments.When, yes: bool) -> None:
    """Make QUEUE handle the kept messages again. It must be paused, or have no consumer."""
    broker = connect.existing()
    found, start = connect.stream(broker, name), moments.since(broker, since) or "earliest"
    moment = "the earliest" if isinstance(start, str) else start.isoformat(" ", "seconds")
    confirm.ask(f"Make {queue} handle the messages of {name} again, from {moment} on", yes)
    output.say(
        f"Rewound {queue}, which has {counted(found.rewind(queue, start), 'message')} of {name} to handle again."
    )


@stream.command()
@_name
@confirm.yes
def delete(name: str, yes: bool) -> None:
    """Delete a stream that has no subscribers, and all that it keeps."""
    found = connect.stream(connect.existing(), name)
    if not (now := found.stats())["subscribers"]:  # with any, the refusal comes without a question
        confirm.ask(f"Delete the stream {name} and its {counted(now['messages'], 'message')}", yes)
    found.delete()
    output.say(f"Deleted {name}.")
