"""Run the Autobahn suite on loopback against an echoing WebSocketSource with default settings."""

import argparse
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from wsqueue import RetriesExhausted, WebSocketSource

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = ROOT / ".venv-autobahn"
PASSING = ("OK", "NON-STRICT", "INFORMATIONAL")
HEAVY = ("9", "12", "13")  # limits and compression
# These run only if the client offers client_max_window_bits. Ours does not, because some servers hang up on it.
NOT_OFFERED = ("13.3.", "13.4.", "13.5.", "13.6.")
MOST_UNCLEAN = 7  # of the 247 other cases


def autobahn_python():
    """The suite needs Python 2.7, which conda-forge still has."""
    if given := os.environ.get("AUTOBAHN_PYTHON"):
        return given
    python = ENVIRONMENT / "bin" / "python"
    if not (ENVIRONMENT / "bin" / "wstest").exists():
        conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        if conda is None:
            sys.exit("Install micromamba, or set AUTOBAHN_PYTHON to a Python 2.7 that has autobahntestsuite.")
        print(f"Installing the Autobahn suite in {ENVIRONMENT}", flush=True)
        subprocess.run(
            [conda, "create", "-yq", "-p", ENVIRONMENT, "-c", "conda-forge", "python=2.7", "pip"], check=True
        )
        subprocess.run([python, "-m", "pip", "install", "-q", "autobahntestsuite==25.10.1"], check=True)
    return python


@contextmanager
def fuzzing_server(cases, reports):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"ws://127.0.0.1:{port}"
    spec = {"url": url, "port": port, "outdir": str(reports), "cases": cases, "exclude-cases": []}
    command = [autobahn_python(), "-W", "ignore", Path(__file__).with_name("server.py"), json.dumps(spec)]
    log = reports / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output) as server:
        try:
            while "listening" not in log.read_text():
                with suppress(subprocess.TimeoutExpired):
                    sys.exit(f"The Autobahn server ended with status {server.wait(0.1)}.")
            yield url
        finally:
            server.kill()


def visit(url, on_frame=None):
    """Stay for one connection, and return its messages."""
    messages = []
    with suppress(RetriesExhausted), WebSocketSource(url, on_frame=on_frame, max_retries=0) as source:
        messages.extend(source)
    return messages


def judge(results):
    """Print the outcome, and return whether it is good enough."""
    tally = {"core": Counter(), "limits and compression": Counter()}
    for case, result in results.items():
        outcomes = result["behavior"], result["behaviorClose"]
        if outcomes == ("OK", "OK"):
            verdict = "clean"
        elif outcomes == ("UNIMPLEMENTED", "OK") and case.startswith(NOT_OFFERED):
            verdict = "not offered"
        else:
            verdict = outcomes[0].lower() if all(outcome in PASSING for outcome in outcomes) else "failed"
            print(f"{case}: {outcomes[0]}, close {outcomes[1]}")
        tally["limits and compression" if case.split(".")[0] in HEAVY else "core"][verdict] += 1
    for group, counts in tally.items():
        print(f"{group}: {counts.total()} cases, {dict(counts)}")
    core = tally["core"]
    return not any(counts["failed"] for counts in tally.values()) and core.total() - core["clean"] <= MOST_UNCLEAN


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="patterns such as '6.*' (default: all)")
    parser.add_argument("--reports", type=Path, default=ROOT / "build" / "autobahn", help="where the HTML goes")
    options = parser.parse_args()
    logging.getLogger("wsqueue").setLevel(logging.CRITICAL)
    options.reports.mkdir(parents=True, exist_ok=True)
    index = options.reports / "index.json"
    index.unlink(missing_ok=True)
    with fuzzing_server(options.cases, options.reports) as url:
        count = int(visit(f"{url}/getCaseCount")[0])
        print(f"Running {count} cases", flush=True)
        for case in range(1, count + 1):
            visit(f"{url}/runCase?case={case}&agent=wsqueue", lambda data, ws: ws.send(data))
        visit(f"{url}/updateReports?agent=wsqueue")
    results = json.loads(index.read_text()).get("wsqueue", {})
    print(f"Reports are in {options.reports}")
    sys.exit(0 if judge(results) and len(results) == count > 0 else 1)


main()
