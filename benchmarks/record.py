"""The stored results, from which the manual's table and chart are made."""

import datetime
import json
import os
import platform
import re
import textwrap
from importlib.metadata import version
from pathlib import Path

from benchmarks import report

ROOT = Path(__file__).parent.parent
_PACKAGES = (
    "wsqueue psycopg2-binary websocket-client websockets picows pgmq pgqueuer procrastinate asyncpg psycopg uvloop"
    " orjson limits throttled-py pyrate-limiter"
)


def setting(cluster):
    """The hardware and the versions, in a sentence."""
    processor = platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists() and (name := re.search(r"model name\s*: (.+)", cpuinfo.read_text())):
        processor = name[1]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    [(postgres,)] = cluster.sql("SHOW server_version")
    return (
        f"Measured on {datetime.date.today()} on {os.cpu_count()} cores ({processor}) with {memory:.0f} GiB of memory,"
        f" {platform.system()}, Python {platform.python_version()}, PostgreSQL {postgres.split()[0]}, "
        + ", ".join(f"{package} {version(package)}" for package in _PACKAGES.split())
        + "."
    )


def save(benchmarks, measured, setting, root=ROOT):
    """Merge the samples just ``measured`` into the stored ones, write their table, and return its rows."""
    path = root / "benchmarks/results.json"
    stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    stored |= {name: {"setting": setting, "samples": samples} for name, samples in measured.items()}
    # What was stored for other trials than a benchmark has now would not fit its rows.
    current = [each for each in benchmarks if stored.get(each.name, {}).get("samples", {}).keys() == each.trials.keys()]
    stored = {each.name: stored[each.name] for each in current}
    path.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")

    results = [row.judge(stored[each.name]["samples"]) for each in current for row in each.rows]
    parts = [".. Written by python -m benchmarks.", report.rst(results), *_settings(stored)]
    path.with_suffix(".rst").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return results


def _settings(stored):
    """Each setting once. If there are several, each says which benchmarks it is true of."""
    names = {}
    for name, entry in stored.items():
        names.setdefault(entry["setting"], []).append(f"``{name}``")
    for setting, own in names.items():
        yield textwrap.fill(setting if len(names) == 1 else f"{', '.join(own)}: {setting}", 120, break_on_hyphens=False)
