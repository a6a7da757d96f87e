from contextlib import closing

import pytest

from wsqueue import DatabaseError
from wsqueue.postgres import migrate
from wsqueue.postgres.database import Database
from wsqueue.postgres.dsn import Dsn

VERSIONS = "SELECT version FROM wsqueue.migration ORDER BY 1"
ALL = [(version,) for version in migrate.migrations()]


def database(dsn, schema, migrate=True):
    return closing(Database(Dsn(dsn), schema=schema, pool_size=2, migrate=migrate))


def add_migration(monkeypatch, sql):
    known = migrate.migrations()
    monkeypatch.setattr(migrate, "migrations", lambda: {**known, 9999: sql})


def test_ten_processes_can_install_the_schema_at_once(dsn, schema, spawn):
    code = f"""
        import multiprocessing, sys
        from tests.postgres.test_migrate import database
        processes = multiprocessing.get_context("fork")
        together = processes.Barrier(10)
        def install(_):
            together.wait()
            with database(*sys.argv[1:]) as db:
                return db.query({VERSIONS!r})
        with processes.Pool(10) as pool:
            print(pool.map(install, range(10), chunksize=1))
    """
    assert spawn(code, dsn, schema).finish(60) == [str([ALL] * 10)]


def test_with_migrate_false_nothing_changes_until_it_is_asked_for(dsn, schema, server, monkeypatch):
    with database(dsn, schema, migrate=False) as db:
        with pytest.raises(DatabaseError, match=r"not installed.*wsqueue migrate"):
            db.query("SELECT 1")
        assert server.sql("SELECT to_regnamespace(%s)", [schema]) == [(None,)]
        db.migrate()
        assert db.query(VERSIONS) == ALL
    add_migration(monkeypatch, "CREATE TABLE wsqueue.later ();")
    with database(dsn, schema, migrate=False) as db, pytest.raises(DatabaseError, match="out of date"):
        db.query("SELECT 1")


def test_an_upgrade_applies_only_what_is_missing_and_older_code_still_runs(dsn, schema, monkeypatch):
    with database(dsn, schema) as db:
        db.prepare()
    add_migration(monkeypatch, "CREATE TABLE wsqueue.later ();")
    with database(dsn, schema) as db:
        assert db.query("TABLE wsqueue.later") == []
    monkeypatch.undo()
    with database(dsn, schema, migrate=False) as db:
        assert db.query(VERSIONS) == [*ALL, (9999,)]


def test_a_migration_that_fails_leaves_nothing_behind(dsn, schema, server, monkeypatch):
    add_migration(monkeypatch, "SELECT 1 / 0;")
    with database(dsn, schema) as db, pytest.raises(DatabaseError, match="division by zero"):
        db.prepare()
    assert server.sql("SELECT to_regnamespace(%s)", [schema]) == [(None,)]


def test_a_role_that_owns_only_the_schema_can_install_it(cluster):
    cluster.sql('CREATE ROLE app LOGIN; CREATE SCHEMA "order" AUTHORIZATION app')
    with database(cluster.dsn + "?user=app", "order") as db:
        assert db.query(VERSIONS) == ALL
    with database(cluster.dsn + "?user=app", "other") as db, pytest.raises(DatabaseError, match="permission denied"):
        db.prepare()


def test_a_database_that_cannot_hold_all_text_is_refused(cluster):
    cluster.sql("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
    with database(cluster.dsn + "?dbname=latin", "wsqueue") as db, pytest.raises(DatabaseError, match="LATIN1"):
        db.prepare()


@pytest.mark.parametrize("name", ['a"; DROP SCHEMA public; --', "Upper", "pg_x", "1a", "a" * 64, "a\n", ""])
def test_a_schema_name_that_would_need_quoting_is_refused(name):
    with pytest.raises(ValueError, match="schema"):
        database("host=127.0.0.1", name)
