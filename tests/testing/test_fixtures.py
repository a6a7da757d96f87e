"""The pytest plugin, as a user's own test run finds it."""

import shutil
import subprocess

import pytest

from tests.support.docs import EXAMPLES
from wsqueue import Broker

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


FLASK = """
import os, flask, pytest
from flask_sqlalchemy import SQLAlchemy
from wsqueue.integrations.flask import WSQueue
from wsqueue.testing import drain

def create_app(dsn):
    app = flask.Flask("shop")
    app.config.update(SQLALCHEMY_DATABASE_URI=dsn, WSQUEUE_SCHEMA=os.environ["SCHEMA"])
    db, queues = SQLAlchemy(app), WSQueue(app)
    queues.handler("mail", stream=queues.stream("orders", retain=60))(print)
    return app, db, queues

@pytest.fixture(scope=os.environ["SCOPE"])
def shop(wsqueue_dsn):
    return create_app(wsqueue_dsn)

@pytest.mark.parametrize("number", range(3))
def test_untidy(shop, number):
    app, db, queues = shop
    with app.app_context():
        broker, orders = queues.broker, queues.stream("orders")
        stats = broker.stats("mail")
        assert (broker.peek(), list(orders.read()), stats["handled"], stats["paused"]) == ([], [], 0, False)
        assert orders.publish("t", 1, dedupe_id="once", key="k")
        db.session.commit()
        assert drain(*queues.services()) == 1
        orders.publish("t", 2, key="k"), queues.publish("t", 3, delay=60)
        db.session.commit()
        broker.pause("mail")

def test_an_app_on_another_database(wsqueue_dsn):
    app, db, queues = create_app(wsqueue_dsn.rpartition("/")[0] + "/" + os.environ["SCHEMA"])
    with app.app_context():
        queues.publish("t", "stays")
        db.session.commit()
"""


@pytest.mark.parametrize("scope", ["function", "session"])
def test_a_flask_app_starts_each_test_with_empty_queues(spawn, server, schema, tmp_path, scope):
    (tmp_path / "test_shop.py").write_text(FLASK)
    server.sql(f"CREATE DATABASE {schema}")
    try:
        output = run(spawn, tmp_path, WSQUEUE_TEST_DSN=server.dsn, SCHEMA=schema, SCOPE=scope)
        assert "\n4 passed" in output, output
        with Broker(f"{server.dsn.rpartition('/')[0]}/{schema}", schema=schema) as other:
            assert [each.payload for each in other.peek()] == ["stays"]
    finally:
        server.sql(f"DROP DATABASE {schema} WITH (FORCE)")
