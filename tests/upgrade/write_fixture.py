"""Writes ``v0_1_0/dump.sql`` and ``report.json`` with the released code, which it takes from git.

    python -m tests.upgrade.write_fixture

Use PostgreSQL 14 or 15: a later pg_dump may write settings that 14 does not know.
"""

import json
import tempfile

from tests.support.cluster import Cluster
from tests.support.processes import ROOT
from tests.upgrade import released


def main():
    with tempfile.TemporaryDirectory() as code, Cluster() as cluster:
        released.unpack(code)
        child = released.run(code, "populate.py", cluster.dsn)
        try:
            [report] = child.finish(120)
        finally:
            child.end()
        report = json.dumps(json.loads(report), indent=1) + "\n"
        for file, text in [
            (released.REPORT, report),
            (released.DUMP, released.pg_dump(cluster.dsn, "--schema=wsqueue", "--no-toast-compression")),
        ]:
            for folder in (code, ROOT):  # tracebacks name them
                text = text.replace(f"{folder}/", "")
            file.write_bytes(text.encode())


if __name__ == "__main__":
    main()
