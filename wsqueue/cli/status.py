"""``wsqueue status``: a snapshot of the queues, for people and for monitors."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from wsqueue.cli import connect, output, streams
from wsqueue.cli.group import CommandError
from wsqueue.core import checks
from wsqueue.errors import DatabaseUnavailable
from wsqueue.monitoring import formatting, health, snapshot
from wsqueue.monitoring.formatting import duration, moment
from wsqueue.monitoring.health import Thresholds
from wsqueue.monitoring.snapshot import Snapshot


def _seconds(name: str, default: float | None, help: str, *, zero: bool = True) -> Callable[[Any], Any]:
    def check(ctx: click.Context, option: click.Parameter, value: float | None) -> float | None:
        return checks.optional_seconds(name, value, zero=zero)

    return click.option(name, type=float, callback=check, default=default, metavar="SECONDS", help=help)


@click.command(context_settings={"show_default": True})
@click.argument("queues", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")
@click.option("--watch", is_flag=True, help="Go on until Ctrl-C, and show rates too.")
@_seconds("--interval", 2.0, "For --watch.", zero=False)
@click.option("--check", is_flag=True, help="Print only the problems, and fail if there is one.")
@_seconds("--max-age", Thresholds.age, "Of a ready message.")
@click.option("--max-dead", type=click.IntRange(min=0), default=Thresholds.dead, metavar="N", help="In one queue.")
@_seconds("--max-silence", Thresholds.silence, "Since an ingest's last item.")
@_seconds("--max-run", Thresholds.run_time, "Of one call of a handler.")
@_seconds("--max-overdue", Thresholds.overdue, "Of a schedule's tick.")
@_seconds("--max-outage", Thresholds.outage, "Of a feed that is unreachable, or reconnects and gives nothing new.")
def status(queues: tuple[str, ...], as_json: bool, watch: bool, interval: float, check: bool, **maxima: Any) -> None:
    """Show the queues, streams, ingests, schedules and quotas, and what is wrong with them."""
    if watch and check:
        raise click.UsageError("--watch never ends, so it cannot be used with --check.")
    broker = connect.existing(*queues)
    thresholds = Thresholds(*(maxima[f"max_{name}"] for name in ("age", "dead", "silence", "run", "overdue", "outage")))
    now = snapshot.read(broker, queues)
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(_readings(now, lambda: snapshot.read(broker, queues), interval), thresholds, as_json)
        return
    problems = health.problems(now, thresholds)
    if as_json:
        click.echo(_json(now, thresholds))
    elif check:
        output.say("\n".join(map(output.printable, problems)) or "OK")
    else:
        output.console().print(_report(now, None, thresholds))
    if check and problems:
        click.get_current_context().exit(1)


def _readings(first: Snapshot, read: Callable[[], Snapshot], interval: float) -> Iterator[Snapshot | str]:
    """A snapshot at every interval or, during an outage of the database, the text of the error."""
    yield first
    while True:
        time.sleep(interval)
        try:
            yield read()
        except DatabaseUnavailable as error:
            yield CommandError(str(error)).message


def _watch(readings: Iterator[Snapshot | str], thresholds: Thresholds, as_json: bool) -> None:
    if as_json:
        for now in readings:
            click.echo(json.dumps({"error": now}) if isinstance(now, str) else _json(now, thresholds))
        return
    before, console = None, output.console()
    with Live(console=console, auto_refresh=False) as live:
        for now in readings:
            if isinstance(now, str):
                shown: RenderableType = Text(now, "red")
            else:
                shown, before = _report(now, before, thresholds), now
            if console.is_terminal:
                live.update(shown, refresh=True)
            else:
                console.print(shown, "")


def _json(now: Snapshot, thresholds: Thresholds) -> str:
    return json.dumps({**asdict(now), "problems": health.problems(now, thresholds)})


def _report(now: Snapshot, before: Snapshot | None, thresholds: Thresholds) -> Group:
    parts: list[RenderableType] = [_queues(now, before) if now.queues else "There are no queues yet."]
    if now.streams:
        parts += "", streams.table(now.streams)
    if now.subscribers:
        lags = [(s.queue, s.stream, s.behind, duration(s.lag)) for s in now.subscribers]
        parts += "", output.table("subscriber, stream, >behind, >lag", lags)
    if now.tenants:
        busiest = [(t.name, t.queue, t.ready, t.running, duration(t.resting)) for t in now.tenants]
        parts += "", output.table("busiest tenants, queue, >ready, >running, >resting", busiest)
    if now.ingests:
        rows = [
            (
                *(i.name, i.queue + " (stream)" * i.to_stream, i.leader, health.feed_state(i), i.stored),
                *(duration(i.last_item_age), duration(i.lag), i.reconnects, i.gaps, health.standbys(i)),
            )
            for i in now.ingests
        ]
        headings = "ingest, queue, leader, feed, >stored, >last item, >lag, >reconnects, >gaps, >standbys"
        parts += "", output.table(headings, rows)
    if now.schedules:
        ticks = [(s.name, s.recurrence, s.queue, moment(s.last_tick), moment(s.next_tick)) for s in now.schedules]
        parts += "", output.table("schedule, when, queue, last tick, next tick", ticks)
    if now.quotas:
        limits = [(q.pool, formatting.limit_text(vars(q)), q.left, duration(q.paused or None)) for q in now.quotas]
        parts += "", output.table("pool, limit, >left, >paused", limits)
    remarks = dict.fromkeys([health.holdback(now.old_transaction)] if now.old_transaction else [], "yellow")
    if remarks := remarks | dict.fromkeys(health.problems(now, thresholds), "red"):
        parts += "", *(Text(output.printable(remark), style) for remark, style in remarks.items())
    return Group(*parts)


def _queues(now: Snapshot, before: Snapshot | None) -> RenderableType:
    earlier = {q.name: q.handled for q in before.queues} if before else {}
    rows = [
        (
            q.name + " (paused)" * q.paused,
            *(q.ready, q.delayed, q.running, q.dead, q.blocked, duration(q.oldest_age), q.consumers),
            f"{(q.handled - earlier.get(q.name, 0)) / (now.at - before.at):,.0f}/s" if before else q.handled,
        )
        for q in now.queues
    ]
    return output.table("queue, >ready, >delayed, >running, >dead, >blocked, >oldest, >consumers, >handled", rows)
