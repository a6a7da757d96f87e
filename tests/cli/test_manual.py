"""What the pages on operating tell people to type, with real roles and a real PgBouncer."""

import re
import shlex
import threading
from contextlib import closing

import psycopg2
import pytest
from click.testing import CliRunner
from werkzeug.test import Client

from tests.cli.support import bury, fail
from tests.support import eventually
from tests.support.cluster import Cluster
from tests.support.docs import EXAMPLES, blocks
from tests.support.pgbouncer import PgBouncer
from wsqueue import Broker, CallQueue, Consumer, Ingest, Limit, Message, RateLimiter, RatePool, Retry, WebSocketSource
from wsqueue.cli import main
from wsqueue.integrations.dashboard import Dashboard
from wsqueue.integrations.prometheus import Collector
from wsqueue.monitoring import snapshot
from wsqueue.testing import Feed


def run(dsn, command):
    return CliRunner().invoke(main, ["--dsn", dsn, *shlex.split(command)], catch_exceptions=False)


def sql(dsn, text):
    with closing(psycopg2.connect(dsn)) as connection, connection:
        connection.cursor().execute(text)


@pytest.fixture(scope="module")
def roles():
    """The DSN of each role. None is a superuser, and the reader's transactions are read-only too."""
    with Cluster() as cluster:
        dsns = {
            role: cluster.dsn.replace("postgres@", f"{role}@") for role in ("owner", "worker", "publisher", "reader")
        }
        cluster.sql("".join(f"CREATE ROLE {role} LOGIN;" for role in dsns))
        cluster.sql("GRANT CREATE ON DATABASE postgres TO owner")
        cluster.sql("ALTER ROLE reader SET default_transaction_read_only = on")
        cluster.sql("ALTER DEFAULT PRIVILEGES FOR ROLE owner REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
        assert run(dsns["owner"], "migrate").exit_code == 0
        sql(dsns["owner"], "".join(blocks("deployment.rst", "sql")))
        yield dsns


def test_a_worker_can_do_everything_but_change_the_schema(roles):
    with (
        Broker(roles["worker"]) as broker,
        closing(
            RateLimiter({"p": RatePool(Limit(9), max_concurrency=2)}, {"q": CallQueue("p")}, broker=broker)
        ) as limiter,
    ):
        assert limiter.run(lambda: 1, "q") == 1
        with (
            Feed([[n] for n in range(1100)]) as feed,  # enough for the consumer's housekeeping to come round
            Ingest(broker, WebSocketSource(feed.url, proxy=None), "w", name="f", position=lambda item: item),
            Consumer(broker, "w", lambda m: m.payload == [0] and broker.publish("T", 0, queue="x", dedupe_id=1)),
        ):
            eventually(lambda: broker.stats("w")["handled"] == 1100)
        bury(broker, [Message("T", 1, key="k")], "no", "w")
    for command in (
        "redrive w --all",
        "retry-now w --all",
        "pause w",
        "resume w",
        "limits set p 5/s",
        "limits pause p 1 --key k",
        "purge x -y",
        "checkpoint f --forget -y",
    ):
        assert run(roles["worker"], command).exit_code == 0, command
    with pytest.raises(psycopg2.errors.InsufficientPrivilege):
        sql(roles["worker"], "DROP TABLE wsqueue.dedupe")


def test_a_publisher_can_only_publish(roles):
    with Broker(roles["publisher"]) as broker:
        assert broker.publish("T", 1, queue="p", dedupe_id=1, delay=5)
        assert broker.publish("T", 1, queue="p", dedupe_id=1) is None
        assert broker.publish_many([Message("T", n) for n in range(2500)], queue="p") == 2500
    sql(roles["publisher"], "SELECT wsqueue.publish('p', 'T', '1'::json)")
    assert run(roles["publisher"], "publish T 1 -q p").exit_code == 0
    assert "permission denied" in run(roles["publisher"], "peek").output
    for statement in ("SELECT payload FROM", "DELETE FROM"):
        with pytest.raises(psycopg2.errors.InsufficientPrivilege):
            sql(roles["publisher"], f"{statement} wsqueue.message")
    with Broker(roles["owner"]) as broker:
        assert broker.purge("p") == 2503


def test_a_reader_sees_everything_and_changes_nothing(roles, monkeypatch):
    reader = Broker(roles["reader"])
    with (
        Broker(roles["worker"]) as broker,
        closing(psycopg2.connect(roles["worker"])) as bystander,
        closing(psycopg2.connect(roles["worker"])) as idler,
        closing(psycopg2.connect(roles["worker"])) as another,
    ):
        idler.cursor().execute("SELECT txid_current()")
        for each in (bystander, another):  # their snapshots reach back as far, through no fault of theirs
            each.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        bury(broker, [Message("T", 1, key="k")], "no account", "r")
        fail(broker, [Message("T", 2)], Retry(3600), "r")
        monkeypatch.setattr(snapshot, "OLD_TRANSACTIONS", 2)
        with Consumer(broker, "r", print):
            eventually(lambda: broker.stats("r")["consumers"])
            assert re.search(
                rf"\d transactions by process {idler.get_backend_pid()} \(worker", run(reader.dsn, "status").output
            )
            for command in ("limits", "peek r", "blocked r", "dead r"):
                assert run(reader.dsn, command).exit_code == 0, command
            assert "no account" in Client(Dashboard(reader, authorize=lambda environ: True)).get("/?queue=r").text
            assert Collector(reader).collect()[0].samples[0].value == 1
        before = broker.stats("r")["dead"], broker.stats("r")["paused"]
        writable = reader.dsn + "?options=-cdefault_transaction_read_only%3Doff"
        for command in ("purge r -y", "pause r", "redrive r --all", "publish T 1"):
            [line] = run(writable, command).output.splitlines()
            assert "permission denied" in line
        assert (broker.stats("r")["dead"], broker.stats("r")["paused"]) == before == (1, False)


def test_each_role_does_its_part_of_a_stream_and_no_more(roles):
    for command in ("stream create s --retain 1h", "stream subscribe s all", "stream subscribe s some A"):
        assert run(roles["worker"], command).exit_code == 0, command
    with Broker(roles["publisher"]) as broker:
        stream = broker.stream("s", retain=3600)  # repeating the settings and a subscription changes nothing
        stream.subscribe("some", "A")
        assert stream.publish_many(Message("AB"[n % 2], n, dedupe_id=n) for n in range(200)) == 200
    sql(roles["publisher"], "SELECT wsqueue.publish_to_stream('s', 'A', '200'::json, dedupe_id => '200')")
    assert run(roles["publisher"], "publish A 201 --stream s").exit_code == 0
    for command in ("read s", "set s --retain 1 -y", "create t --retain 1", "subscribe s new", "unsubscribe s all"):
        assert "permission denied" in run(roles["publisher"], f"stream {command}").output, command
    with pytest.raises(psycopg2.errors.InsufficientPrivilege):
        sql(roles["publisher"], "SELECT * FROM wsqueue.read('s')")

    with closing(psycopg2.connect(roles["reader"])) as connection, connection.cursor() as cursor:
        cursor.execute("SELECT payload FROM wsqueue.read('s')")
        assert [payload for (payload,) in cursor] == list(range(202))
    assert len(run(roles["reader"], "stream read s --since earliest --follow -n 202").output.splitlines()) == 202
    assert all("all, some" in run(roles["reader"], command).output for command in ("status", "stream list"))
    writable = roles["reader"] + "?options=-cdefault_transaction_read_only%3Doff"
    assert "permission denied" in run(writable, "stream rewind s all --since earliest -y").output
    with pytest.raises(psycopg2.errors.InsufficientPrivilege):
        sql(writable, "SELECT wsqueue.publish_to_stream('s', 'A', '1'::json)")

    with Broker(roles["worker"]) as broker:
        assert broker.process("some", lambda message: None, limit=1000) == 102  # and the upkeep
        assert broker.stream("s").rewind("some", "earliest") == 102
    for name in ("all", "some"):
        assert run(roles["worker"], f"stream unsubscribe s {name}").exit_code == 0
        assert run(roles["worker"], f"purge {name} -y").exit_code == 0
    assert run(roles["worker"], "stream delete s -y").exit_code == 0


def test_behind_pgbouncer_commands_work_and_a_direct_listener_wakes_consumers(cluster):
    [example] = [code for code in blocks("scaling.rst") if "listen_dsn" in code]
    with PgBouncer(cluster) as pooler:
        names = {"POOLED_DSN": pooler.dsn, "DIRECT_DSN": cluster.dsn}
        exec(example, names)
        handled = threading.Event()
        with names["broker"] as broker, Consumer(broker, "default", lambda message: handled.set(), poll_interval=600):
            eventually(lambda: broker.database.listener.presence and broker.stats()["consumers"])
            assert run(pooler.dsn, "publish T 1").exit_code == 0
            assert handled.wait(20)
            assert run(pooler.dsn, "status --check").output == "OK\n"


def test_the_shell_examples_run(cli, broker):
    bury(broker, [Message("T", 1, key="k")], "TimeoutError", "orders")
    for line in "".join(blocks("cli.rst", "sh") + blocks("troubleshooting.rst", "sh")).splitlines():
        cli(*shlex.split(line)[1:])
    assert broker.stats("orders")["ready"] == 2


def test_the_manual_names_every_command_and_no_option_that_is_not_there():
    text = (EXAMPLES.parent / "cli.rst").read_text()
    named = {name: main.get_command(None, name) for name in main.list_commands(None)}
    assert all(command.name == name for name, command in named.items())
    commands = [*named.values(), *(c for name in ("limits", "stream") for c in named[name].commands.values())]
    options = {
        name for command in commands for param in command.params for name in (*param.opts, *param.secondary_opts)
    }
    assert set(re.findall(r"--[a-z-]*[a-z]", text)) <= options | {"--help"}
    assert {name for name in named if not re.search(rf"(``|wsqueue ){name}\b", text)} <= {"demo", "dashboard"}
