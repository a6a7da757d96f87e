"""The command: ``python -m benchmarks [NAME...]``."""

import time

import click

from benchmarks import consume, ingest, publish, report
from benchmarks.harness import Failed, measure
from tests.support.cluster import Cluster

BENCHMARKS = {each.name: each for subject in (ingest, publish, consume) for each in subject.BENCHMARKS}


@click.command(epilog=f"Names: {', '.join(BENCHMARKS)}")
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="[NAME]...")
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1, help="Multiply the amount of work.")
@click.option("--rounds", type=click.IntRange(1), help="Run each contender this often.")
def main(names, scale, rounds):
    """Measure wsqueue beside its peers."""
    results = []
    with Cluster(fsync=True) as cluster:
        for name in names or [name for name, each in BENCHMARKS.items() if each.default]:
            began = time.monotonic()
            try:
                samples = measure(BENCHMARKS[name], cluster, scale, rounds)
            except Failed as error:
                raise click.ClickException(str(error)) from None
            click.echo(f"{name} took {time.monotonic() - began:.0f} s", err=True)
            results += [row.judge(samples) for row in BENCHMARKS[name].rows]
    click.echo(report.text(results))


if __name__ == "__main__":
    main()
