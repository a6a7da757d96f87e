"""The pytest plugin, as a user's own test run finds it."""

import shutil
import subprocess

from tests.support.docs import EXAMPLES

PYTEST = "import pytest, sys; sys.exit(pytest.main(['-q', '-p', 'no:hypothesispytest', *sys.argv[1:]]))"

UNTIDY = """
import psycopg2

left_open = []

def test_that_leaves_messages_and_a_transaction(wsqueue_broker):
    wsqueue_broker.publish("t", 1)
    left_open.append(psycopg2.connect(wsqueue_broker.dsn))
    wsqueue_broker.publish("t", 2, conn=left_open[0])

def test_that_comes_next(wsqueue_broker):
    assert wsqueue_broker.peek() == []

def test_that_never_connects(wsqueue_broker):
    pass
"""


def run(spawn, folder, *arguments, **env):
    child = spawn(PYTEST, *arguments, env=env, cwd=folder, stderr=subprocess.STDOUT)
    return "\n".join(child.finish(100, status=child.wait(100)))


def test_the_manuals_tests_pass_on_a_private_server_that_is_then_gone(spawn, tmp_path):
    shutil.copy(EXAMPLES / "testing_orders.py", tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    env = {"TMPDIR": str(scratch), "WSQUEUE_TEST_DSN": "", "WSQUEUE_DSN": "not to be read"}
    assert "\n4 passed in" in run(spawn, tmp_path, "testing_orders.py", **env)
    assert not list(scratch.iterdir())


def test_on_a_given_server_each_test_starts_empty_and_leaves_no_schema(spawn, server, tmp_path):
    (tmp_path / "test_untidy.py").write_text(UNTIDY)
    assert "\n3 passed in" in run(spawn, tmp_path, WSQUEUE_TEST_DSN=server.dsn)
    assert not server.sql("SELECT 1 FROM pg_namespace WHERE nspname LIKE 'wsqueue_test%'")
