"""The manual builds, and the code on its general pages and in the README runs."""

import json
import subprocess
import sys

import pytest

from tests.support.docs import blocks
from tests.support.feeds import feed, sending
from tests.support.processes import ROOT
from wsqueue import Broker

ORDERS = [json.dumps({"seq": seq}) for seq in (1, 2, 3)]


def program(page, url):
    return "\n".join(blocks(page)).replace("wss://example.com", url)


@pytest.fixture
def run_page(cluster, spawn):
    """Runs a page's code, and then some more, with a table of orders. Returns what it printed."""
    cluster.sql("CREATE TABLE orders (id integer)")
    return lambda code: spawn(code, env={"WSQUEUE_DSN": cluster.dsn}).finish(60)


def test_the_manual_builds_without_warnings(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-W", "--keep-going", "-q", ROOT / "docs", tmp_path]
    built = subprocess.run(command, capture_output=True, text=True)
    assert (built.returncode, built.stderr) == (0, "")


def test_the_readme(spawn, tmp_path):
    with feed(sending(*ORDERS)) as url:
        child = spawn(program("README.rst", url), cwd=tmp_path)
        printed = ""
        while printed.count("seq") < 3:
            printed += child.line(60)
        child.terminate()
        child.finish()
    with Broker.local(tmp_path / ".wsqueue") as broker:
        assert (broker.checkpoint("shop"), broker.stats("orders")["handled"]) == (3, 3)


def test_the_quick_start(spawn, tmp_path):
    with feed(sending(*ORDERS)) as url:
        printed = spawn(program("quickstart.rst", url), cwd=tmp_path).finish(60)
    assert printed == [str(ORDERS), "Mail.Welcome {'user': 7}", "called"]


def test_publishing(cluster, run_page):
    run_page("\n".join(blocks("publishing.rst")))
    cluster.sql(*blocks("publishing.rst", "sql"))
    with Broker(cluster.dsn) as broker:
        assert [message.payload["id"] for message in broker.peek("orders")] == [7, 8, 9, 7]
        assert broker.stats("numbers")["ready"] == 10_000


def test_jobs(run_page):
    assert run_page("\n".join(blocks("jobs.rst"))) == []
    more = """
import time
for account, contacts in (("large", 200), ("small", 1)):
    for contact in range(contacts):
        request_sync(account, contact)
with consumer:
    while consumer.stats()["handled"] < 3:
        time.sleep(0.01)
"""
    assert "small 0" in " ".join(run_page((ROOT / "docs/examples/jobs_tenants.py").read_text() + more))


def test_consuming(cluster, run_page):
    more = """
import time
broker.publish("Orders.Placed", {"id": 8}, queue="orders", key="customer-12")
with consumer:
    while not consumer.stats()["handled"]:
        time.sleep(0.01)
"""
    [printed] = run_page("\n".join(blocks("consuming.rst")) + more)
    assert printed.startswith("customer-12 dead 0 ") and printed.endswith("an order needs an id")
    assert cluster.sql("SELECT id FROM orders") == [(7,), (8,)]


def test_middleware(run_page):
    more = """
request_id.set("r1")
broker.publish("t", 1)
request_id.set("r2")
broker.process("default", lambda message: print(request_id.get()))
print(request_id.get())
"""
    assert run_page("\n".join(blocks("middleware.rst")) + more) == ["r1", "r2"]


def test_schedules(run_page):
    more = "scheduler.start().stop()\nprint([each.recurrence for each in broker.admin.schedules()])"
    assert run_page(blocks("schedules.rst")[0] + more) == ["['0 2 * * * Europe/Berlin', 'every 300 s']"]


def test_flask(cluster, spawn):
    more = """
from wsqueue.testing import drain
with create_app().app_context():
    events.publish("Order.Placed", 7), events.publish("Other", 8)
    db.session.commit()
    drain(*queues.services())
"""
    code = (ROOT / "docs/examples/flask_shop.py").read_text() + blocks("flask.rst")[0] + more
    printed = spawn(code, env={"FLASK_SQLALCHEMY_DATABASE_URI": cluster.dsn}).finish(60)
    assert printed == ["receipt 7", "audit Order.Placed", "audit Other"]


def test_ingest(run_page):
    more = """
import time
with ingest:
    while ingest.stats()["stored"] < 3:
        time.sleep(0.01)
print(broker.checkpoint("shop"))
"""
    with feed(sending(*ORDERS)) as url:
        assert run_page(f"FEED = {url!r}\n" + program("ingest.rst", url) + more) == ["3"]


def test_services(run_page):
    more = "consumer.events.emit('message.dead', id=1)\nunsubscribe()\nconsumer.events.emit('message.dead', id=2)"
    assert run_page(blocks("services.rst")[0] + more) == ["message.dead {'id': 1}"]


def test_scaling(cluster, run_page):
    cluster.sql("CREATE DATABASE second")
    dsns = [cluster.dsn, cluster.dsn.rpartition("/")[0] + "/second"]
    more = """
for key in "adad":
    publish("t", 0, key)
print(sorted([message.key for message in broker.peek()] for broker in brokers))
"""
    assert run_page(f"DSNS = {dsns}\n" + blocks("scaling.rst")[0] + more) == ["[['a', 'a'], ['d', 'd']]"]
