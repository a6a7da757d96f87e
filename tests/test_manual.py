"""The manual builds, and the code on its general pages and in the README runs."""

import json
import secrets
import subprocess
import sys
from contextlib import closing

import psycopg2
import pytest

from tests.support import eventually
from tests.support.docs import blocks
from tests.support.feeds import feed, sending
from tests.support.processes import ROOT
from wsqueue import Broker, Message

COMMAND = "from wsqueue.cli import main; main()"
ORDERS = [json.dumps({"seq": seq}) for seq in (1, 2, 3)]


def program(page, url="wss://example.com"):
    return "\n".join(blocks(page)).replace("wss://example.com", url)


def sql(dsn, text):
    with closing(psycopg2.connect(dsn)) as connection, connection, connection.cursor() as cursor:
        cursor.execute(text)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture
def new_database(server):
    """Makes a database with a table of orders, and returns its DSN. The examples all use the default schema."""
    names = []

    def create():
        names.append(name := f"manual_{secrets.token_hex(6)}")
        server.sql(f"CREATE DATABASE {name}")
        sql(dsn := f"{server.dsn.rpartition('/')[0]}/{name}", "CREATE TABLE orders (id integer)")
        return dsn

    yield create
    for name in names:
        server.sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def broker(new_database):
    with Broker(new_database()) as broker:
        yield broker


@pytest.fixture
def start(broker, spawn):
    """Starts a program on the broker's database."""
    return lambda code, *arguments, **options: spawn(code, *arguments, env={"WSQUEUE_DSN": broker.dsn}, **options)


@pytest.fixture
def run_page(start):
    """Runs a program to its end, and returns what it printed."""
    return lambda code: start(code).finish(60)


def stop_when(child, condition):
    """Ends a program's wsqueue.run(), and returns what it printed."""
    eventually(condition, timeout=60)
    child.terminate()
    return child.finish(60)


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
        assert (broker.checkpoint("shop"), broker.stats("crm")["handled"]) == (3, 3)


def test_the_quick_start(spawn, tmp_path):
    printed = spawn(program("quickstart.rst"), cwd=tmp_path).finish(60)
    assert printed == ["['one', 'two', 'three']", "Mail.Welcome {'user': 7}", "called"]


def test_choosing(spawn, tmp_path):
    processor, stored = blocks("choosing.rst")
    assert spawn(stored, cwd=tmp_path).finish(60) == ["{'price': 101}", "{'price': 102}"]
    with feed(sending("a trade")) as url:
        assert spawn(processor.replace("wss://example.com", url)).line(60) == "a trade"


def test_coming_from_celery(start, tmp_path):
    (tmp_path / "tasks.py").write_text(program("celery.rst"))
    start("import tasks; tasks.sign_up(7)", cwd=tmp_path).finish(60)
    assert start(COMMAND, "run", "tasks:worker", cwd=tmp_path).line(60) == "welcome 7"


def test_deployment(broker, start, tmp_path):
    (tmp_path / "worker.py").write_text(program("deployment.rst"))
    broker.publish("Mail.Welcome", 7, queue="mail")
    assert "Mail.Welcome" in start(COMMAND, "run", "worker:services", cwd=tmp_path).line(60)


def test_publishing(broker, run_page):
    run_page(program("publishing.rst"))
    sql(broker.dsn, *blocks("publishing.rst", "sql"))
    assert [message.payload["id"] for message in broker.peek("orders")] == [7, 8, 9, 7]
    assert broker.stats("numbers")["ready"] == 10_000


def test_consuming(broker, start):
    broker.publish_many([Message("Orders.Placed", {}), Message("Orders.Placed", {"id": 7})], queue="orders")
    more = """
broker.publish("Orders.Placed", {"id": 8}, queue="orders")
broker.publish_many([wsqueue.Message("Orders.Placed", n) for n in (1, 2)], queue="totals")
wsqueue.testing.drain(consumer, batch_consumer)
"""
    child = start("import wsqueue.testing\n" + program("consuming.rst") + more)
    printed = stop_when(child, lambda: broker.stats("orders")["handled"] and broker.stats("orders")["dead"])
    assert printed == ["Orders.Shipped {'id': 7}", "orders: 1", "orders: 1"]
    assert sql(broker.dsn, "SELECT id FROM orders") == [(7,), (8,)]


def test_inspecting(run_page):
    assert run_page(program("inspecting.rst")) == ["customer-12 wsqueue.errors.Reject: no such customer"]


def test_guarantees(broker, run_page):
    run_page(program("guarantees.rst"))
    assert sql(broker.dsn, "SELECT id FROM orders") == [(7,)]


def test_tenants(run_page):
    more = """
import time
for account, contacts in (("large", 200), ("small", 1)):
    for contact in range(contacts):
        request_sync(account, contact)
with consumer:
    while consumer.stats()["handled"] < 3:
        time.sleep(0.01)
"""
    assert "small 0" in " ".join(run_page((ROOT / "docs/examples/tenants.py").read_text() + more))


def test_middleware(run_page):
    more = """
request_id.set("r1")
broker.publish("t", 1)
request_id.set("r2")
broker.process("default", lambda message: print(request_id.get()))
print(request_id.get())
"""
    assert run_page("\n".join(blocks("middleware.rst")) + more) == ["r1", "r2"]


def test_schedules(broker, start):
    broker.migrate()
    stop_when(start(program("schedules.rst")), lambda: len(broker.admin.schedules()) == 2)
    assert [each.recurrence for each in broker.admin.schedules()] == ["0 2 * * * Europe/Berlin", "every 300 s"]
    assert broker.stats("mail")["delayed"] == 1


def test_flask(broker, spawn):
    more = """
from wsqueue.testing import drain
with create_app().app_context():
    events.publish("Order.Placed", 7), events.publish("Other", 8)
    db.session.commit()
    drain(*queues.services())
"""
    code = (ROOT / "docs/examples/flask_shop.py").read_text() + blocks("flask.rst")[0] + more
    printed = spawn(code, env={"FLASK_SQLALCHEMY_DATABASE_URI": broker.dsn}).finish(60)
    assert printed == ["receipt 7", "audit Order.Placed", "audit Other"]


def test_ingest(broker, start):
    with feed(sending(*ORDERS)) as url:
        stop_when(start(program("ingest.rst", url)), lambda: broker.checkpoint("shop") == 3)
    assert [message.raw for message in broker.peek("orders")] == ORDERS


def test_gaps(broker, start):
    with feed(sending(*(json.dumps({"id": n}) for n in (1, 2, 1, 3)))) as url:
        stop_when(start(program("gaps.rst", url)), lambda: broker.stats("trades")["ready"] >= 3)
    assert [message.payload["id"] for message in broker.peek("trades")] == [1, 2, 3]


def test_services(broker, start):
    broker.publish("Mail.Welcome", 7, queue="mail")
    more = "orders.events.emit('message.dead', id=1)"
    printed = stop_when(start(program("services.rst") + more), lambda: broker.stats("mail")["handled"])
    assert "Mail.Welcome" in printed[0] and printed[1:] == ["message.dead {'id': 1}"]


def test_scaling(broker, new_database, start, run_page):
    threads, _, databases = blocks("scaling.rst")
    broker.publish("Orders.Placed", 7, queue="orders")
    assert len(stop_when(start(threads), lambda: broker.stats("orders")["handled"])) == 1
    more = """
for key in "adad":
    publish("t", 0, key)
print(sorted([message.key for message in broker.peek()] for broker in brokers))
"""
    assert run_page(f"DSNS = {[broker.dsn, new_database()]}\n" + databases + more) == ["[['a', 'a'], ['d', 'd']]"]
