"""The commands that show messages without touching them."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import click

from wsqueue.cli import connect, moments, output
from wsqueue.cli.group import CommandError
from wsqueue.messaging import StoredMessage
from wsqueue.messaging.admin.messages import STATES

_FIELDS = "id queue type key state priority schema_version dedupe_id tenant attempts published_at queued_at due"
_FIELDS += " finished_at error errors result metadata"
_PREVIEW = 100  # characters to fetch: more than a row shows, so that a long payload ends in an ellipsis

_limit = click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, 2**31 - 1),
    default=20,
    metavar="N",
    show_default=True,
    help="Show at most N.",
)
_as_json = click.option("--json", "as_json", is_flag=True, help="Print each message whole, as a line of JSON.")


@click.command()
@click.argument("queue", required=False)
@_limit
@_as_json
def peek(queue: str | None, limit: int, as_json: bool) -> None:
    """Show the next messages of a queue, or of all."""
    messages = connect.existing(*[] if queue is None else [queue]).peek(
        queue, limit, preview=None if as_json else _PREVIEW
    )
    _show(messages, as_json, "No message is waiting.")


@click.command()
@click.argument("queue")
@click.argument("id", type=click.IntRange(0, 2**63 - 1))
def get(queue: str, id: int) -> None:
    """Print one message whole, in any state, as a line of JSON."""
    if (message := connect.existing(queue).get(queue, id)) is None:
        raise CommandError(
            f"the queue {queue!r} has no message {id}; a handled one stays only if its consumer has keep="
        )
    click.echo(output.message_json(message, _FIELDS))


@click.command()
@click.argument("queue")
@click.option("--key", help="Only messages with this key.")
@click.option("--type", help="Only messages of this type.")
@click.option("--state", type=click.Choice(STATES), help="Only messages in this state.")
@click.option("--since", callback=moments.read_when, metavar="WHEN", help="Published since then, or so long ago.")
@click.option("--after", type=click.IntRange(0), metavar="ID", help="Only higher ids: the last id of the page before.")
@_limit
@_as_json
def find(queue: str, as_json: bool, since: moments.When | None, **conditions: Any) -> None:
    """Show a queue's messages in any state, handled ones too, by id."""
    broker = connect.existing(queue)
    start = moments.since(broker, since)
    _show(
        broker.find(queue, since=None if start == "earliest" else start, **conditions), as_json, "No message matches."
    )


def _show(messages: list[StoredMessage], as_json: bool, otherwise: str) -> None:
    if as_json:
        for message in messages:
            click.echo(output.message_json(message, _FIELDS))
    elif messages:
        rows = [(str(m.id), m.queue, m.type, m.key, m.state, _time(m.due), _preview(m.raw)) for m in messages]
        output.console().print(output.table(">id, queue, type, key, state, due, payload", rows))
    else:
        output.say(otherwise)


@click.command()
@click.argument("queue")
@_limit
@_as_json
def blocked(queue: str, limit: int, as_json: bool) -> None:
    """Show the keys that a failed message holds up, the longest line first."""
    lines = connect.existing(queue).blocked(queue, limit, preview=None if as_json else _PREVIEW)
    if as_json:
        for line in lines:
            click.echo(output.message_json(line.message, _FIELDS, waiting=line.waiting))
    elif lines:
        rows = [
            (
                "(the whole queue)" if line.key is None else line.key,
                line.waiting,
                str(line.message.id),
                "dead letter" if line.reason == "dead" else f"retry at {_time(line.message.due)}",
                (line.message.error or "").partition("\n")[0],
            )
            for line in lines
        ]
        output.console().print(output.table("key, >waiting, >held by, why, error", rows))
    else:
        output.say("No key is blocked.")


@click.command()
@click.argument("queue")
@click.option("-v", "--verbose", is_flag=True, help="Show the payload and traceback of each group's latest.")
@_limit
@_as_json
def dead(queue: str, verbose: bool, limit: int, as_json: bool) -> None:
    """Show the dead letters, grouped by error."""
    broker = connect.existing(queue)
    if as_json:
        for message in broker.dead_letters(queue, limit):
            click.echo(output.message_json(message, _FIELDS))
        return
    groups = broker.admin.dead_groups(queue, limit=limit + 1, ids=3)
    if not groups:
        output.say("There are no dead letters.")
    elif verbose:
        for group in groups[:limit]:
            output.say(f"{group.count:,} x {group.summary}", "bold")
            about = f"id {group.ids[0]}, type {group.type}, key {group.key or '-'}, at {_time(group.died)}"
            output.say(output.printable(f"The latest: {about}: {group.payload}"))
            output.say(group.traceback + "\n")
    else:
        rows = [(g.count, g.summary, _time(g.died), " ".join(map(str, g.ids))) for g in groups[:limit]]
        output.console().print(output.table(">count, error, latest, latest ids", rows))
    if len(groups) > limit:
        output.say("There are more groups; raise --limit to see them.")


def _time(moment: datetime | None) -> str | None:
    return None if moment is None else f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def _preview(raw: str | bytes) -> str:
    return output.shortened(raw if isinstance(raw, str) else repr(raw))
