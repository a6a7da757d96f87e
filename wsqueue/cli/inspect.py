"""The commands that show messages without touching them."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime

import click

from wsqueue.cli import connect, moments, output
from wsqueue.cli.group import CommandError
from wsqueue.core import checks
from wsqueue.messaging import Broker, StoredMessage
from wsqueue.messaging.admin import DeadGroup, Search
from wsqueue.messaging.admin.dead_letters import parse_group
from wsqueue.messaging.admin.search import KEPT, LAST_AFTER, STATES
from wsqueue.messaging.message import check_key
from wsqueue.monitoring.formatting import counted, moment

_FIELDS = "id queue type key state priority schema_version dedupe_id tenant attempts published_at queued_at due"
_FIELDS += " finished_at error errors result metadata"
_TEXTS = 5  # of each group
_PREVIEW = 100  # characters to fetch: more than a row shows, so that a long payload ends in an ellipsis

_limit = click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, 2**31 - 2),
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
        queue, limit + 1, preview=None if as_json else _PREVIEW
    )
    messages, more = messages[:limit], len(messages) > limit
    if as_json:
        for message in messages:
            click.echo(output.message_json(message, _FIELDS))
    elif messages:
        rows = [(str(m.id), m.queue, m.type, m.key, m.state, moment(m.due), _preview(m.raw)) for m in messages]
        output.console().print(output.table(">id, queue, type, key, state, due, payload", rows))
        _say_if_cut(more)
    else:
        output.say("No message is waiting.")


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
@_limit
@_as_json
def blocked(queue: str, limit: int, as_json: bool) -> None:
    """Show the keys that a failed message holds up, the longest line first."""
    lines = connect.existing(queue).blocked(queue, limit + 1, preview=None if as_json else _PREVIEW)
    lines, more = lines[:limit], len(lines) > limit
    if as_json:
        for line in lines:
            click.echo(output.message_json(line.message, _FIELDS, waiting=line.waiting))
    elif lines:
        rows = [
            (
                "(the whole queue)" if line.key is None else line.key,
                line.waiting,
                str(line.message.id),
                "dead letter" if line.reason == "dead" else f"retry at {moment(line.message.due)}",
                (line.message.error or "").partition("\n")[0],
            )
            for line in lines
        ]
        output.console().print(output.table("key, >waiting, >held by, why, error", rows))
        _say_if_cut(more)
    else:
        output.say("No key is blocked.")


@click.command()
@click.argument("queue")
@click.option("--group", metavar="GROUP", help="Only this group, with as many of its texts as --limit.")
@click.option("-v", "--verbose", is_flag=True, help="Show a payload and a traceback for each group.")
@_limit
@_as_json
def dead(queue: str, group: str | None, verbose: bool, limit: int, as_json: bool) -> None:
    """Show the dead letters, grouped by the exception's type and the place where it was raised."""
    broker, only = connect.existing(queue), None if group is None else parse_group(group)
    groups = [] if as_json and only is None else broker.admin.dead_groups(queue, limit, only)
    if only is not None and not groups:
        raise CommandError(f"no dead letter of {queue} is in the group {group}; `dead` lists the groups")
    if as_json:
        in_group = Search(state="dead", group=only)
        for message in broker.admin.find(queue, in_group, limit) if groups else broker.dead_letters(queue, limit):
            click.echo(output.message_json(message, _FIELDS))
        return
    if not groups:
        output.say("There are no dead letters.")
    for each in groups:
        _show_group(broker, queue, each, _TEXTS if only is None else limit, verbose)
    if groups and groups[0].among > limit:
        output.say(f"There are {groups[0].among - limit:,} more groups; raise --limit to see them.")


def _show_group(broker: Broker, queue: str, group: DeadGroup, most_texts: int, verbose: bool) -> None:
    title = f"{group.count:,} x {group.origin} (group {group.code}, the latest at {moment(group.died)})"
    output.say(output.printable(title), "bold")
    texts = broker.admin.dead_texts(queue, group.group, most_texts)
    for text in texts:
        output.say(output.printable(f"  {text.count:,} x {text.text} (latest id {text.example})"))
    if len(texts) == most_texts and (rest := group.count - sum(text.count for text in texts)) > 0:
        output.say(f"  and {counted(rest, 'dead letter')} with other texts; see --group {group.code}")
    if verbose:
        for m in broker.admin.find(queue, Search().only(group.example), 1, 1004):
            payload = _preview(m.raw, 750)
            output.say(output.printable(f"For example, id {m.id}, type {m.type}, key {m.key or '-'}: {payload}"))
        output.say(group.traceback + "\n")


@click.command()
@click.argument("queue", required=False)
@click.option("--stream", metavar="NAME", help="Search this stream instead of a queue.")
@click.option("--id", type=click.IntRange(1, 2**63 - 1), metavar="ID", help="Only the message with this id.")
@click.option("--key", help="Only those with this key.")
@click.option("--type", "of_type", metavar="TYPE", help="Only those of this type.")
@click.option("--state", type=click.Choice([*STATES, KEPT]), help="Only those in this state.")
@click.option("--error", metavar="TEXT", help="Only those with this text in the first line of an error.")
@click.option("--since", callback=moments.read_when, metavar="WHEN", help="Published since then, or so long ago.")
@click.option("--after", type=click.IntRange(0, LAST_AFTER), default=0, metavar="ID", help="For the next page.")
@_limit
@_as_json
def find(
    queue: str | None,
    stream: str | None,
    id: int | None,
    key: str | None,
    of_type: str | None,
    state: str | None,
    error: str | None,
    since: moments.When | None,
    after: int,
    limit: int,
    as_json: bool,
) -> None:
    """Search a queue with its history, or a stream, or all of them."""
    if queue is not None and stream is not None:
        raise click.UsageError("Give either QUEUE or --stream, not both.")
    search = Search(
        after=after,
        key=None if key is None else check_key("--key", key),
        type=None if of_type is None else checks.name("--type", of_type),
        state=state,
        error=None if error is None else checks.name("--error", error),
    )
    queues = [] if queue is None else [queue]
    broker = connect.existing(*queues)
    streams = [] if stream is None else [connect.stream(broker, stream).name]
    if not queues and not streams:
        queues, streams = broker.queues(), broker.streams()
    if isinstance(start := moments.since(broker, since), datetime):
        search = replace(search, since=start)
    search = search if id is None else search.only(id)
    page = broker.admin.search(queues, streams, search, limit, None if as_json else _PREVIEW)
    if as_json:
        for message in page.messages:
            click.echo(output.message_json(message, _FIELDS))
    elif page.messages:
        rows = [(str(m.id), m.queue, m.type, m.key, m.state, _error(m), _preview(m.raw)) for m in page.messages]
        output.console().print(output.table(">id, in, type, key, state, error, payload", rows))
    else:
        output.say("No message matches.")
    if page.after is not None and not as_json:
        output.say(f"There are more; go on with --after {page.after}.")


def _say_if_cut(more: bool) -> None:
    if more:
        output.say("There are more; raise --limit to see them.")


def _error(message: StoredMessage) -> str | None:
    return message.error and output.shortened(message.error.partition("\n")[0])


def _preview(raw: str | bytes, most: int = 60) -> str:
    return output.shortened(raw if isinstance(raw, str) else repr(raw), most)
