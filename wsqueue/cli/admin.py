"""The commands that change a queue, a checkpoint or the schema."""

from __future__ import annotations

import json
import logging

import click

from wsqueue.cli import confirm, connect, output
from wsqueue.cli.group import CommandError
from wsqueue.messaging import codec
from wsqueue.messaging.admin import DeadSelection
from wsqueue.messaging.admin.dead_letters import parse_group
from wsqueue.monitoring import reports
from wsqueue.monitoring.formatting import counted
from wsqueue.postgres.steps import script

log = logging.getLogger(__name__)

_group = click.option("--group", metavar="GROUP", help="The dead letters of this group, as `dead` names it.")
_queue = click.argument("queue")
_ids = click.argument("ids", nargs=-1, type=click.IntRange(0, 2**63 - 1))
_error = click.option("--error", metavar="TEXT", help="The dead letters with this text in their error's first line.")


@click.command()
@_queue
@_ids
@_group
@_error
@click.option("--all", "every", is_flag=True, help="All of the queue's dead letters.")
def redrive(queue: str, ids: tuple[int, ...], group: str | None, error: str | None, every: bool) -> None:
    """Put dead letters back in their places, with fresh attempts."""
    _one_of({"IDS": ids, "--group or --error": group or error, "--all": every})
    broker = connect.existing(queue)
    count = broker.admin.redrive_dead(_selection(queue, group, error, ids))
    _check_matched(count, queue, group, error)
    _report(queue, reports.redriven(count), count, ids, "a dead letter")


@click.command("retry-now")
@_queue
@_ids
@click.option("--all", "every", is_flag=True, help="All that wait for a retry. Delayed messages go on waiting.")
def retry_now(queue: str, ids: tuple[int, ...], every: bool) -> None:
    """End the wait of failed or delayed messages."""
    _one_of({"IDS": ids, "--all": every})
    broker = connect.existing(queue)
    count = broker.admin.retry_all_now(queue) if every else broker.retry_now(queue, ids)
    _report(queue, reports.retried(count), count, ids, "waiting")


@click.command()
@_queue
@_ids
@_group
@_error
@click.option("--dead", is_flag=True, help="All of the queue's dead letters.")
@confirm.yes
def discard(queue: str, ids: tuple[int, ...], group: str | None, error: str | None, dead: bool, yes: bool) -> None:
    """Delete messages for good."""
    _one_of({"IDS": ids, "--group or --error": group or error, "--dead": dead})
    broker = connect.existing(queue)
    if ids:
        confirm.ask(f"Delete {counted(len(set(ids)), 'message')} from {queue}", yes)
        count = broker.discard(queue, ids)
    else:
        shown, selection = broker.admin.count_dead(_selection(queue, group, error))
        _check_matched(shown, queue, group, error)
        if shown:
            confirm.ask(f"Delete {counted(shown, 'dead letter')} from {queue}", yes)
        count = broker.admin.discard_dead(selection)
    _report(queue, reports.discarded(count), count, ids, "idle")


@click.command()
@_queue
@confirm.yes
def purge(queue: str, yes: bool) -> None:
    """Delete all of a queue's messages, except those being handled."""
    broker = connect.existing(queue)
    now = broker.stats(queue)
    confirm.ask(f"Delete all of {queue}: {now['ready']:,} ready, {now['delayed']:,} delayed, {now['dead']:,} dead", yes)
    _report(queue, reports.discarded(broker.purge(queue)))


@click.command()
@_queue
def pause(queue: str) -> None:
    """Keep all consumers from taking messages. Publishing goes on."""
    _report(queue, reports.set_paused(connect.existing(queue), queue, True))


@click.command()
@_queue
def resume(queue: str) -> None:
    """Undo `pause`."""
    _report(queue, reports.set_paused(connect.existing(queue), queue, False))


@click.command()
@click.argument("name")
@click.option("--set", "text", metavar="JSON", help="Move it. The ingest must be stopped.")
@click.option("--forget", is_flag=True, help="Delete it, and take the stopped ingest out of `status`.")
@confirm.yes
def checkpoint(name: str, text: str | None, forget: bool, yes: bool) -> None:
    """Show or move the position at which an ingest resumes."""
    if forget and text is not None:
        raise click.UsageError("Give either --set or --forget, not both.")
    broker = connect.existing()
    now = json.dumps(broker.checkpoint(name))
    if text is not None:
        value = codec.parse(text, "the value of --set")
        confirm.ask(f"Move the checkpoint of {name} from {now} to {json.dumps(value)}", yes)
        broker.set_checkpoint(name, value)
        output.say(f"Moved the checkpoint of {name}.")
    elif not broker.admin.has_ingest(name):
        raise CommandError(f"there is no ingest {name!r}; `status` lists the ingests")
    elif forget:
        confirm.ask(f"Forget the ingest {name} and its checkpoint {now}", yes)
        if not broker.admin.forget_ingest(name):
            raise CommandError(f"the ingest {name!r} is running; stop it first")
        output.say(f"Forgot {name}.")
    else:
        click.echo(now)


@click.command("forget-schedule")
@click.argument("name")
@confirm.yes
def forget_schedule(name: str, yes: bool) -> None:
    """Take a schedule that no code declares any more out of `status`."""
    admin = connect.existing().admin
    if name not in [each.name for each in admin.schedules()]:
        raise CommandError(f"there is no schedule {name!r}; `status` lists the schedules")
    confirm.ask(f"Forget the schedule {name} and the ticks that it has missed", yes)
    admin.forget_schedule(name)
    output.say(f"Forgot {name}.")


@click.command()
@click.option("--sql", is_flag=True, help="Print the SQL instead, without connecting. It is safe to run again.")
def migrate(sql: bool) -> None:
    """Install or upgrade the schema."""
    if sql:
        click.echo(script(connect.schema()), nl=False)
        return
    broker = connect.broker()
    broker.migrate()
    output.say(f"The schema {broker.database.schema} in {broker.database.dsn} is up to date.")


def _one_of(ways: dict[str, object]) -> None:
    if sum(map(bool, ways.values())) != 1:
        raise click.UsageError(f"Say which messages with exactly one of: {', '.join(ways)}.")


def _selection(queue: str, group: str | None, error: str | None, ids: tuple[int, ...] = ()) -> DeadSelection:
    if error == "":  # most likely a variable that is not set, which must not widen the choice
        raise click.UsageError("--error is empty.")
    return DeadSelection(queue, error, ids or None, group=None if group is None else parse_group(group))


def _check_matched(count: int, queue: str, group: str | None, error: str | None) -> None:
    wanted = [f"is in the group {group}"] * bool(group) + [f"has {error!r} in its error's first line"] * bool(error)
    if wanted and not count:
        raise CommandError(f"no dead letter of {queue} {' and '.join(wanted)}; `dead` lists them")


def _report(queue: str, done: str, count: int = 0, ids: tuple[int, ...] = (), needed: str = "") -> None:
    log.info("the queue %r, from the command line: %s", queue, done)
    if (missed := len(set(ids)) - count) > 0:
        raise CommandError(f"{done}, but missed {missed:,}: not in this queue, or not {needed}")
    output.say(f"{done}.")
