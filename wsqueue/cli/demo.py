"""``wsqueue demo``: runs the whole path on this machine, and shows what it counts."""

from __future__ import annotations

import logging
import queue
import signal
import tempfile
from contextlib import ExitStack, suppress

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Column, Table

import wsqueue
from wsqueue.cli.demo_pipeline import DemoCounts, Pipeline
from wsqueue.cli.group import CommandError
from wsqueue.core.deadline import Deadline

TRADES = 1000
LIMIT = 200
STALL_TIMEOUT = 10.0  # seconds without progress


@click.command()
def demo() -> None:
    """Run a feed through a stream to two queues, and rewind one.

    Everything runs on this machine and is removed afterwards. The status is 0 only if the counts are right.
    """
    console = Console(highlight=False)
    console.print(f"{TRADES} trades: WebSocket feed -> stream in PostgreSQL -> two queues")
    console.print(f"One is handled at {LIMIT} calls a second, and the other keeps totals.")
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        source_log = logging.getLogger("wsqueue.websocket")  # would warn of the disconnect, which is deliberate
        stack.callback(source_log.setLevel, source_log.level)
        source_log.setLevel(logging.ERROR)

        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="wsqueue-demo-"))
        console.print("Starting a private PostgreSQL.")
        pipeline = Pipeline(stack.enter_context(wsqueue.Broker.local(folder)), TRADES, LIMIT)
        with ExitStack() as running:
            for service in pipeline.services:
                running.enter_context(service)
            _watch(pipeline, console)
        counts = pipeline.final_counts()
    _report(counts, console)


def _narrate(event: wsqueue.Event, console: Console) -> None:
    if event.name.endswith(".success"):
        console.print("Connected to the feed, and reading on from the last trade stored.")
    elif event.name.endswith(".disconnected"):
        console.print("[yellow]The feed has cut the connection.")


def _watch(pipeline: Pipeline, console: Console) -> None:
    """Show the counts until all is handled, a service has failed, or progress has stalled."""
    counts, stalled = dict.fromkeys(pipeline.progress(), 0), Deadline(STALL_TIMEOUT)
    with Progress("{task.description}", BarColumn(), MofNCompleteColumn(), console=console) as bars:
        tasks = {stage: bars.add_task(stage, total=TRADES) for stage in counts}
        while min(counts.values()) < TRADES and all(each.running for each in pipeline.services) and not stalled.passed:
            with suppress(queue.Empty):
                _narrate(pipeline.events.get(timeout=0.05), console)
            before, counts = counts, pipeline.progress()
            if counts != before:
                stalled = Deadline(STALL_TIMEOUT)
            if before["totalled"] < counts["totalled"] == TRADES:
                console.print("Deleting the totals and rewinding their queue, while the other goes on.")
                pipeline.rebuild_totals()
            for stage, count in counts.items():
                bars.update(tasks[stage], completed=count)
            # A pipe or a log file gets no moving bars.
            if not console.is_terminal and counts["handled"] // LIMIT > before["handled"] // LIMIT:
                console.print("  " + ", ".join(f"{stage} {count}" for stage, count in counts.items()))


def _report(counts: DemoCounts, console: Console) -> None:
    table = Table(Column(), Column(justify="right"), Column(), box=None, show_header=False)
    for name in ("sent", "stored", "handled", "lost", "doubled", "reconnects", "replayed", "totalled"):
        table.add_row(name, str(getattr(counts, name)))
    table.add_row("fullest second", str(counts.fullest_second), f"(limit {counts.limit})")
    console.print("", table, "")
    if faults := counts.faults():
        raise CommandError(f"the demo's counts are wrong: {'; '.join(faults)}")
    console.print("[green]Every trade was handled exactly once, within the limit, and is in the rebuilt totals once.")
