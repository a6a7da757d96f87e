"""The demo's checks can fail. Its ordinary run is tested from an installed wheel, in test_packaging.py."""

import signal
import subprocess

import pytest
from click.testing import CliRunner

import wsqueue
from tests.support import eventually
from wsqueue.cli import demo, main
from wsqueue.cli.demo_pipeline import Pipeline, fullest_second
from wsqueue.postgres.local import binaries


def test_the_fullest_second_slides_and_does_not_blame_the_limiter_for_a_slow_thread():
    assert fullest_second([(t, t) for t in (0, 0.9, 1.1, 1.2, 1.9)]) == 3
    assert fullest_second([(0, 0.2), (0.5, 1.0), (1.0, 2.0)]) == 1


def test_wrong_counts_are_named_and_fail_the_demo(monkeypatch):
    def book_badly(self, message, book=Pipeline._book):
        for _ in range({1: 0, 2: 3}.get(message.payload["seq"], 1)):
            book(self, message)

    def rebuild_badly(self, rebuild=Pipeline.rebuild_totals):
        rebuild(self)
        with self._broker.transaction() as conn:
            conn.cursor().execute("INSERT INTO total VALUES ('left over', 1)")

    monkeypatch.setattr(demo, "TRADES", 40)
    monkeypatch.setattr(demo, "LIMIT", 15)
    monkeypatch.setattr(Pipeline, "_book", book_badly)
    monkeypatch.setattr(Pipeline, "rebuild_totals", rebuild_badly)
    monkeypatch.setattr(wsqueue.RateLimiter, "run", lambda self, fn, queue: fn())
    # The calls of a whole run, as if the handler had been quick enough to make them within a second.
    monkeypatch.setattr("wsqueue.cli.demo_pipeline.fullest_second", len)
    result = CliRunner().invoke(main, ["demo"])
    assert result.exit_code == 1
    assert "handled 41 lost 1 doubled 2" in " ".join(result.output.split())
    assert "each stage; trades were lost; trades were doubled; the rate limit was exceeded" in result.output
    assert "the rewind did not rebuild the totals" in result.output


def test_without_postgresql_the_demo_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(binaries, "_candidates", list)
    result = CliRunner().invoke(main, ["demo"])
    assert result.exit_code == 1
    assert result.output.splitlines()[-1].startswith("Error: no PostgreSQL server is installed; install it with")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_leaves_no_server_and_no_file(spawn, tmp_path, number):
    code = """
        import runpy, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        runpy.run_module("wsqueue", run_name="__main__")
    """
    child = spawn(code, "demo", env={"TMPDIR": str(tmp_path)}, stderr=subprocess.STDOUT)
    eventually(lambda: child.line().startswith("Connected"), timeout=60)
    [pid_file] = tmp_path.rglob("postmaster.pid")
    server = pid_file.read_text().split()[0]
    child.send_signal(number)
    assert "Traceback" not in "".join(child.finish(status=1))
    assert not list(tmp_path.iterdir())
    assert subprocess.run(["ps", "-p", server], capture_output=True).returncode == 1
