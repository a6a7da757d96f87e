"""The integration in a real Django site, under its test runner and its management commands."""

import signal
import subprocess
from contextlib import closing

import pytest

from tests.support import eventually
from tests.support.docs import EXAMPLES
from tests.support.pgbouncer import PgBouncer
from wsqueue import Broker


@pytest.fixture
def live(server, schema):
    """A broker on the site's own database, as opposed to its test database."""
    server.sql(f"CREATE DATABASE {schema}")
    with closing(Broker(f"{server.dsn.rpartition('/')[0]}/{schema}", migrate=False)) as broker:
        yield broker
    server.sql(f"DROP DATABASE {schema} WITH (FORCE)")


@pytest.fixture
def django(live, spawn, server, schema):
    def run(code, *arguments, driver="psycopg"):
        env = {"DRIVER": driver, "DATABASE": schema, "PORT": str(server.port)}
        env["DJANGO_SETTINGS_MODULE"] = "tests.integrations.django_site.settings"
        return spawn(code, *arguments, env=env, cwd=EXAMPLES, stderr=subprocess.STDOUT)

    return run


MANAGE = "from django.core.management import execute_from_command_line; execute_from_command_line()"


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_the_suite_passes_in_a_test_database_that_django_can_drop(django, live, server, schema, driver):
    runner = django(MANAGE, "test", "--noinput", "django_shop", "tests.integrations.django_site.suite", driver=driver)
    output = "\n".join(runner.finish(100, status=runner.wait(100)))
    assert runner.returncode == 0, output
    assert "Ran 19 tests" in output
    assert not server.sql("SELECT 1 FROM pg_database WHERE datname = %s", [f"test_{schema}"])
    with closing(live.database.connection()) as link:
        assert link.query("SELECT to_regnamespace('wsqueue')") == [(None,)]


def test_each_order_is_invoiced_once_although_a_worker_is_killed(django, live):
    setup = """
        import django, django.core.management
        django.setup()
        django.core.management.call_command("migrate", run_syncdb=True, verbosity=0)
        from django_shop.orders import place_order
        for _ in range(200):
            place_order("tea")
    """
    django(setup).finish()
    with live.transaction() as conn:
        # The worker dies while the commit of this order's invoice waits to check its foreign key.
        conn.cursor().execute("SELECT 1 FROM django_shop_order WHERE id = 100 FOR UPDATE")
        doomed = django(MANAGE, "work")
        eventually(lambda: live.database.query("SELECT 1 FROM pg_locks WHERE NOT granted"), 60)
        doomed.end()
        live.database.query("SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE NOT granted")
    assert live.peek("orders")
    worker = django(MANAGE, "work")
    eventually(lambda: not live.peek("orders"), 60)
    worker.send_signal(signal.SIGTERM)
    worker.finish()
    assert live.database.query("SELECT order_id FROM django_shop_invoice ORDER BY 1") == [(n,) for n in range(1, 201)]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_view_that_only_publishes_gets_over_a_dead_connection(django, server, driver):
    code = """
        import django, psycopg2
        django.setup()
        from django.core.signals import request_finished, request_started
        from django.db import connection
        from wsqueue.integrations.django import WSQueue
        queues = WSQueue()

        def request(view=lambda: queues.publish("t", 1)):
            request_started.send(None)
            try:
                return view() and "ok"
            except Exception:
                return "failed"
            finally:
                request_finished.send(None)

        def drop():
            pid = connection.connection.info.backend_pid
            queues.broker.database.query("SELECT pg_terminate_backend(%s, 5000)", [pid])

        request(), drop()
        print(request(), request(lambda: connection.cursor().execute("SELECT 1") or 1), request())
        connection.close()
        connection.settings_dict["CONN_HEALTH_CHECKS"] = True
        request(), drop()
        print(request())
    """
    assert django(code, driver=driver).finish() == ["failed ok ok", "ok"]


def test_credentials_that_rotate_keep_one_broker_which_assumes_the_role_through_pgbouncer(django, server, schema):
    code = """
        import django, itertools, sys
        django.setup()
        from django.db import connection, connections
        from wsqueue.integrations.django import WSQueue
        backend, tokens = type(connections["default"]), itertools.count()
        plain = backend.get_connection_params
        backend.get_connection_params = lambda self: {**plain(self), "password": f"token{next(tokens)}"}
        connection.settings_dict["PORT"] = sys.argv[1]
        connection.settings_dict["OPTIONS"]["assume_role"] = "pg_database_owner"
        queues = WSQueue()
        broker = queues.broker
        queues.publish("t", 1)
        connection.settings_dict["PASSWORD"] = "another"
        print(queues.broker is broker, broker.database.query("SELECT current_user::text"))
        passwords = set()
        for _ in range(2):
            link = broker.database.connection()
            link.query("SELECT 1")
            passwords.add(link.raw.info.password)
        print(len(passwords))
        name, connection.settings_dict["NAME"] = connection.settings_dict["NAME"], "postgres"
        print(queues.broker is broker, broker.database.connection().query("SELECT current_database()") == [(name,)])
    """
    server.sql(f"GRANT CREATE ON DATABASE {schema} TO pg_database_owner")
    with PgBouncer(server, pool_mode="session") as pooler:
        assert django(code, pooler.port).finish() == ["True [('pg_database_owner',)]", "2", "False True"]
