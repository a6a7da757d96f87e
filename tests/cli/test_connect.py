"""Which database a command works on, and what it may do to it."""

import json

import click
import pytest
from click.testing import CliRunner

from tests.support import free_port
from wsqueue import Broker
from wsqueue.cli import main
from wsqueue.cli.commands import for_application

CREATING_NOTHING = [
    *("status", "peek", "blocked q", "dead q", "checkpoint feed", "dashboard --port 0"),
    *("redrive q --all", "retry-now q 1", "discard q 1 -y", "purge q -y", "pause q", "resume q"),
]


def installed(server, schema):
    return bool(server.sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]))


@pytest.mark.parametrize("command", CREATING_NOTHING)
def test_looking_and_operating_install_nothing(command, cli, broker, server, schema, tmp_path):
    assert "wsqueue migrate" in cli(*command.split(), status=1)
    assert "not installed" in CliRunner().invoke(for_application(lambda: broker), command.split()).output
    assert not installed(server, schema)
    assert "holds no database" in cli(*command.split(), "--local", tmp_path / "typo", status=1)
    assert not (tmp_path / "typo").exists()


def test_a_mistyped_queue_is_an_error_and_not_an_empty_queue(cli, broker):
    broker.publish("T", 1, queue="orders")
    for command in ("status", "peek", "dead", "blocked", "pause"):
        assert "no queue 'ordrs'" in cli(command, "ordrs", status=1)
    assert broker.queues() == ["orders"]


def test_migrate_installs_and_its_sql_does_the_same_without_connecting(cli, server, schema):
    sql = cli("migrate", "--sql", "--dsn", server.dsn_at(free_port()))
    assert not installed(server, schema)
    server.sql(sql)
    assert "no queues yet" in cli("status")
    server.sql(f"DROP SCHEMA {schema} CASCADE")
    assert "up to date" in cli("migrate")
    assert "no queues yet" in cli("status")
    assert "schema must be" in cli("migrate", "--sql", "--schema", 'x"; --', status=1)


def test_a_local_folder_keeps_its_messages_between_commands(tmp_path, dsn):
    def run(*arguments):
        return CliRunner().invoke(main, arguments).output

    assert "Published 1" in run("--local", str(tmp_path), "publish", "T", "7")
    assert json.loads(run("peek", "--json", "--local", str(tmp_path)))["payload"] == 7
    assert "not both" in run("--dsn", dsn, "peek", "--local", str(tmp_path))


@pytest.mark.parametrize(
    "form", ["postgresql://u:hunter2@127.0.0.1:{}/db", "host=127.0.0.1 port={} password=hunter2 x"]
)
def test_a_database_that_cannot_be_reached_is_one_line_without_the_password(form, cli):
    for command in (["status"], ["publish", "T", "1"], ["migrate"]):
        printed = cli(*command, "--dsn", form.format(free_port()), status=1)
        assert printed.startswith("Error: ") and "hunter2" not in printed


def test_a_hosts_broker_is_used_and_its_publish_commits(dsn, schema):
    def session_that_nobody_commits():
        raise AssertionError("the publish joined the host's session")

    with Broker(dsn, schema=schema, connection=session_that_nobody_commits, require_transaction=True) as broker:
        host = click.Group(commands=[for_application(lambda: broker)])
        assert CliRunner().invoke(host, ["wsqueue", "publish", "T", "1"]).exit_code == 0
        assert broker.stats()["ready"] == 1
        assert schema in CliRunner().invoke(host, ["wsqueue", "migrate", "--sql"]).output
        assert "No such option" in CliRunner().invoke(host, ["wsqueue", "status", "--dsn", dsn]).output
