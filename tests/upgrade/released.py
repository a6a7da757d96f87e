"""The released version 0.1.0: its code, from git, and the database that it wrote."""

import json
import subprocess
from datetime import datetime, timedelta, timezone
from pathlib import Path

from tests.support.processes import ROOT, Child
from wsqueue.postgres.local import binaries

COMMIT = "95458df"
FOLDER = Path(__file__).with_name("v0_1_0")
DUMP = FOLDER / "dump.sql"
REPORT = FOLDER / "report.json"
#: How long ago the loaded database seems to have been written.
AGE = timedelta(minutes=10)

# The dump leaves this out, so that it also loads on a server that was built without lz4.
_COMPRESS = """
DO $$ BEGIN
    ALTER TABLE wsqueue.message ALTER payload SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL;
END $$;
"""
_SHIFT = """
UPDATE wsqueue.message SET queued_at = queued_at + :'by', due = due + :'by';
UPDATE wsqueue.dedupe SET expires = expires + :'by';
UPDATE wsqueue.consumer SET started_at = started_at + :'by', beat = beat + :'by';
UPDATE wsqueue.ingest SET beat = beat + :'by', last_item_at = last_item_at + :'by';
UPDATE wsqueue.limiter_seat SET beat = beat + :'by', doubted = doubted + :'by';
UPDATE wsqueue.limiter_grant SET at = at + :micros;
UPDATE wsqueue.limiter_limit SET seen = seen + :micros;
UPDATE wsqueue.limiter_pause SET until = until + :micros;
UPDATE wsqueue.limiter_floor SET level = level + :micros WHERE kind = 'grants' AND level > 0;
"""


def unpack(folder):
    """Put the released package in this folder."""
    archive = subprocess.run(["git", "archive", COMMIT, "wsqueue"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def run(folder, program, *arguments):
    """Start a program of ``v0_1_0`` on the package in that folder."""
    return Child(FOLDER / program, *arguments, env={"PYTHONPATH": str(folder)}, cwd=folder)


def psql(dsn, script, *options):
    command = [binaries.find().folder / "psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", *options, dsn]
    subprocess.run(command, input=script.encode(), stdout=subprocess.DEVNULL, check=True)


def pg_dump(dsn, *options):
    command = [binaries.find().folder / "pg_dump", "--no-owner", "--encoding=UTF8", *options, dsn]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.decode().split("\n")
    # These hold a random key, and older versions of psql do not know them.
    return "\n".join(line for line in lines if not line.startswith(("\\restrict ", "\\unrestrict ")))


def report():
    """What 0.1.0 itself said about the database, as ``populate.describe`` gives it."""
    return json.loads(REPORT.read_text(encoding="utf-8"))


def load(dsn):
    """Load the dump, and move all its times so that it is ``AGE`` old. Returns when it then seems to be written."""
    written = datetime.now(timezone.utc) - AGE
    micros = (written - datetime.fromisoformat(report()["written"])) // timedelta(microseconds=1)
    shift = [f"--set=by={micros // 10**6} seconds {micros % 10**6} microseconds", f"--set=micros={micros}"]
    psql(dsn, DUMP.read_bytes().decode() + _COMPRESS + _SHIFT, *shift)
    return written
