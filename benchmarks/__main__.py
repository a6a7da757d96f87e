"""The command: ``python -m benchmarks [NAME...]``."""

import time

import click

from benchmarks import (
    consume,
    idle,
    ingest,
    jobs,
    latency,
    limiter,
    pipeline,
    publish,
    publish_one,
    receive,
    record,
    report,
    send,
    settings,
    status,
    steady,
    storage,
    streams,
    tools,
)
from benchmarks.harness import Failed, measure
from tests.support.cluster import Cluster

SUBJECTS = [
    receive.BENCHMARKS,
    send.BENCHMARKS,
    ingest.BENCHMARKS,
    pipeline.BENCHMARKS,
    publish.BENCHMARKS,
    publish_one.BENCHMARKS,
    consume.BENCHMARKS,
    jobs.BENCHMARKS,
    storage.BENCHMARKS,
    streams.BENCHMARKS,
    latency.BENCHMARKS,
    idle.BENCHMARKS,
    limiter.BENCHMARKS,
    status.BENCHMARKS,
    tools.BENCHMARKS,
    steady.BENCHMARKS,
]
RECORDED = [each for subject in SUBJECTS for each in subject]
BENCHMARKS = {each.name: each for each in RECORDED + settings.BENCHMARKS}
DEFAULT = [name for name, each in BENCHMARKS.items() if each.default]


@click.command(
    epilog=f"By default: {', '.join(DEFAULT)}.\n\nOnly by name: {', '.join(n for n in BENCHMARKS if n not in DEFAULT)}."
)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="[NAME]...")
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1, help="Multiply the amount of work.")
@click.option("--rounds", type=click.IntRange(1), help="Run each contender this often.")
@click.option("--row", default="", metavar="TEXT", help="Only the rows with this in their titles.")
@click.option("--alone", is_flag=True, help="Only wsqueue's side of each row.")
@click.option("--save", is_flag=True, help="Merge these rows into the manual's table and chart.")
def main(names, scale, rounds, row, alone, save):
    """Measure wsqueue beside its peers. Without arguments, also rewrite the manual's table and chart."""
    if save and scale != 1:
        raise click.UsageError("--save needs the full scale, because the rows' titles state their sizes")
    if save and (row or alone):
        raise click.UsageError("--save needs whole benchmarks, so it does not go with --row or --alone")
    chosen = {name: each for name in names or DEFAULT if (each := BENCHMARKS[name].narrowed(row, alone)).rows}
    if not chosen:
        raise click.UsageError(f"no row has {row!r} in its title")
    measured, failed = {}, []
    with Cluster(fsync=True) as cluster:
        [(postgres,)] = cluster.sql("SHOW server_version")
        for name, benchmark in chosen.items():
            began = time.monotonic()
            try:
                measured[name] = measure(benchmark, cluster, scale, rounds)
            except Failed as error:
                failed.append(name)
                click.echo(error, err=True)
            click.echo(f"{name} took {time.monotonic() - began:.0f} s", err=True)
    report.show(each.judge(samples) for name, samples in measured.items() for each in chosen[name].rows)
    if save or (scale == 1 and not (names or rounds or row or alone or failed)):
        from benchmarks import chart  # late, or matplotlib would count in every trial's memory

        setting = record.setting(postgres)
        chart.draw(record.save(RECORDED, measured, setting), record.ROOT / "docs/images/benchmarks.svg")
    if failed:
        raise click.ClickException(f"no result for {', '.join(failed)}")


if __name__ == "__main__":
    main()
