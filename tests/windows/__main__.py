"""Runs the portable tests with Python for Windows under Wine, against a PostgreSQL on this machine.

The arguments are pytest's. Python, its packages and Wine's own files are kept in .wine/.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys

from tests.support.cluster import Cluster
from tests.support.processes import ROOT

HOME = ROOT / ".wine"
PYTHON = HOME / "python"
VERSION = "3.11"
# pip reads markers for the system that it runs on, so what only Windows needs is named here.
PACKAGES = ["colorama", "tzdata", "hypothesis", "pytest", "pytest-timeout", "trustme", "websockets"]
PACKAGES += ["cryptography<42"]  # for trustme. Later ones need a system library that Wine 8 lacks.
PORTABLE = [
    "tests/windows/programs.py",
    "tests/hosts/test_names.py",
    "tests/limiter/test_limiter.py",
    "tests/messaging/test_consumer.py",
    "tests/ingest/test_ingest.py",
    "tests/websocket/test_handshake.py",
    "tests/websocket/test_source.py",
]


def install():
    if not (PYTHON / "python.exe").exists():
        conda = shutil.which("micromamba") or sys.exit("Python for Windows comes from conda-forge: install micromamba.")
        source = ["--override-channels", "--channel", "conda-forge", "--platform", "win-64"]
        subprocess.run([conda, "create", "--yes", "-q", "--prefix", PYTHON, *source, f"python={VERSION}"], check=True)
    wanted = [each for each in importlib.metadata.requires("wsqueue") if ";" not in each] + PACKAGES
    record = PYTHON / "packages.txt"
    if not record.exists() or record.read_text() != str(wanted):
        target = ["--target", PYTHON / "Lib/site-packages", "--platform", "win_amd64", "--python-version", VERSION]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-compile", "--only-binary", ":all:"]
        subprocess.run([*pip, *target, *wanted], check=True)
        record.write_text(str(wanted))


def main(arguments):
    install()
    chosen = [] if any(each.startswith("tests/") for each in arguments) else PORTABLE
    with Cluster() as cluster:
        env = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            "WINEPREFIX": str(HOME / "prefix"),
            "WINEDEBUG": "-all",
            "WINEPATH": f"Z:{PYTHON / 'Library/bin'}".replace("/", "\\"),
            "WSQUEUE_TEST_PORT": str(cluster.port),
        }
        # Under Wine, Python starts only if its standard streams are pipes or a terminal.
        command = ["wine", PYTHON / "python.exe", "-u", "-m", "pytest", *chosen, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=ROOT, env=env, **pipes) as tests:
            while block := tests.stdout.read1():
                sys.stdout.buffer.write(block)
                sys.stdout.flush()
        return tests.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
