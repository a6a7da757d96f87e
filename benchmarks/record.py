"""The stored results, from which the manual's table and chart are made."""

import datetime
import json
import os
import platform
import re
import subprocess
import textwrap
from importlib.metadata import version
from pathlib import Path

from benchmarks import report

ROOT = Path(__file__).parent.parent
_PACKAGES = (
    "wsqueue psycopg2-binary msgspec websocket-client websockets picows pgmq pgqueuer procrastinate awa-pg redis"
    " hiredis asyncpg psycopg uvloop orjson limits throttled-py pyrate-limiter"
)


def setting(postgres):
    """The hardware and the versions, in a sentence."""
    processor = platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists() and (name := re.search(r"model name\s*: (.+)", cpuinfo.read_text())):
        processor = name[1]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    redis = re.search(r"v=(\S+)", subprocess.check_output(["redis-server", "--version"], text=True))[1]
    return (
        f"Measured on {datetime.date.today()} on {os.cpu_count()} cores ({processor}) with {memory:.0f} GiB of memory,"
        f" {platform.system()}, Python {platform.python_version()}, PostgreSQL {postgres.split()[0]},"
        f" Redis {redis}, " + ", ".join(f"{package} {version(package)}" for package in _PACKAGES.split()) + "."
    )


def save(benchmarks, measured, setting, root=ROOT):
    """Merge the samples just ``measured`` into the stored ones, write their table, and return its rows."""
    path = root / "benchmarks/results.json"
    stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    stored |= {name: {"setting": setting, "samples": samples} for name, samples in measured.items()}
    current = [each for each in benchmarks if _fits(each, stored.get(each.name, {}).get("samples", {}))]
    stored = {each.name: stored[each.name] for each in current}
    path.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")

    results = [row.judge(stored[each.name]["samples"]) for each in current for row in each.rows]
    parts = [".. Written by python -m benchmarks.", report.rst(results), *_settings(stored)]
    path.with_suffix(".rst").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return results


def _fits(benchmark, samples):
    """Whether stored samples have the trials and the figures that the benchmark has now."""
    return samples.keys() == benchmark.trials.keys() and all(
        row.figure in samples[row.ours][0] for row in benchmark.rows
    )


def _settings(stored):
    """Each setting once. If there are several, each says which benchmarks it is true of."""
    names = {}
    for name, entry in stored.items():
        names.setdefault(entry["setting"], []).append(f"``{name}``")
    for setting, own in names.items():
        yield textwrap.fill(setting if len(names) == 1 else f"{', '.join(own)}: {setting}", 120, break_on_hyphens=False)
