"""The migration runner. Later versions of wsqueue are played by patching the files and the version that it reads."""

import hashlib
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest

from tests.support import eventually
from tests.support.pgbouncer import PgBouncer
from wsqueue import DatabaseError, DatabaseUnavailable, Ingest, Message, WebSocketSource, version
from wsqueue.postgres import migrate, steps
from wsqueue.postgres.connections import InternalConnection
from wsqueue.postgres.database import Database
from wsqueue.postgres.dsn import Dsn
from wsqueue.postgres.local import binaries
from wsqueue.testing import Feed

VERSIONS = "SELECT number FROM wsqueue.migration WHERE number > 0 ORDER BY 1"
MIGRATIONS = steps.migrations()
FUNCTIONS = steps.functions()
ALL = [(migration.number,) for migration in MIGRATIONS]
RELEASED = {
    1: "ec495a12c6a13b5af83bc6e945687f722e80e780c0fb29189df9cc015f02fdc4",
    2: "fce5315f838357df19681327563c968eba34c9600044e49a7ac5a49e3effc059",
    3: "8aa5b5e4e5a699d4a1261b6c2c4061e31d20109de85e1b82e1e6c2f2d5e539ce",
    4: "1c7395aae54676c7388755c4cf650dd65010a32ea7beb9aee23f9ae083a9a3d1",
    5: "5f5e63db24728d5c53921e3ca218d5a10fc62d4b782c99561dd4aee223751a68",
    6: "806b9a46b88b2130c09cb5f28bbfef7e20a072a3c3403fd4092d4835254e9ab5",
    7: "e40e77feab796d57f4cf15977bcfb7b5275467c70a87a93661ab13bdb2e6a971",
}

TABLE = "CREATE TABLE wsqueue.later (n integer); INSERT INTO wsqueue.later VALUES (1), (2);"
INDEX = "-- no transaction\nCREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS later_n ON wsqueue.later (n);"
INDEX_IS_VALID = "SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('wsqueue.later_n')"


def database(dsn, schema, migrate=True):
    return closing(Database(Dsn(dsn), schema=schema, pool_size=2, migrate=migrate))


def function(head, body="SELECT 1", returns="integer"):
    return f"CREATE OR REPLACE FUNCTION wsqueue.{head} RETURNS {returns} LANGUAGE sql AS $$ {body} $$;\n"


@pytest.fixture
def become(monkeypatch):
    """Play a version that has these migrations and functions on top of the real ones."""

    def become(*migrations, functions="", number=version.VERSION, oldest=version.OLDEST_SERVED):
        added = [steps.Migration(9001 + n, sql) for n, sql in enumerate(migrations)]
        monkeypatch.setattr(steps, "migrations", lambda: MIGRATIONS + added)
        monkeypatch.setattr(steps, "functions", lambda: FUNCTIONS + functions)
        monkeypatch.setattr(version, "VERSION", number)
        monkeypatch.setattr(version, "OLDEST_SERVED", oldest)

    return become


@pytest.fixture
def start(dsn, schema):
    """Run a query as the first of a new process."""

    def start(sql="SELECT 1", *, migrate=True, **options):
        with database(dsn, schema, migrate) as db:
            return db.query(sql, **options)

    return start


@pytest.fixture
def taken_over(start, monkeypatch):
    """Upgrade the schema to a version that has none of today's functions, and does not serve today's code."""

    def taken_over():
        with monkeypatch.context() as later:
            later.setattr(steps, "functions", lambda: function("f()"))
            later.setattr(version, "VERSION", "99.0.0")
            later.setattr(version, "OLDEST_SERVED", "99.0.0")
            start()

    return taken_over


@pytest.fixture
def sql(server, schema):
    """Run SQL for the test's schema, and not through the runner."""
    return lambda text: server.sql(steps.qualify(text, schema))


@pytest.fixture
def hold(dsn, schema):
    """Run SQL in a transaction that stays open, and return its connection."""
    connections = []

    def hold(text):
        connections.append(psycopg2.connect(dsn))
        connections[-1].cursor().execute(steps.qualify(text, schema))
        return connections[-1]

    yield hold
    for connection in connections:
        connection.close()


@pytest.fixture
def psql(dsn):
    def psql(script, *options):
        command = [binaries.find().folder / "psql", "--no-psqlrc", "--quiet", *options, "--file=-", dsn]
        return subprocess.run(command, input=script, text=True, capture_output=True, check=True).stderr

    return psql


# The files


def test_released_migrations_never_change():
    hashes = {migration.number: hashlib.sha256(migration.sql.encode()).hexdigest() for migration in MIGRATIONS}
    assert {number: hashes[number] for number in RELEASED} == RELEASED


def test_the_versions_are_numbers_that_the_database_can_compare():
    oldest, this = ([int(part) for part in each.split(".")] for each in (version.OLDEST_SERVED, version.VERSION))
    assert oldest <= this


def test_no_two_migrations_share_a_number():
    assert sorted(set(ALL)) == ALL


@pytest.mark.parametrize("migration", MIGRATIONS, ids=lambda migration: migration.number)
def test_only_the_migrations_of_0_1_0_define_functions(migration):
    defines = re.search(r"\bCREATE\s+(OR\s+REPLACE\s+)?(FUNCTION|PROCEDURE)\b", migration.sql, re.IGNORECASE)
    assert bool(defines) == (migration.number <= 7), "functions belong in their part's sql/ folder"


def test_statements_end_only_at_a_semicolon_outside_quotes_and_comments():
    text = "-- it's; a\nA 'x;''--' \"y;\" /* ; */ 1-2/3;; B $f$ $$; -- $f$ $1;\n-- end"
    assert [" ".join(each.split()) for each in steps.statements(text)] == [
        "A 'x;''--' \"y;\" 1-2/3",
        "B $f$ $$; -- $f$ $1",
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("CREATE TABLE wsqueue.stray ();", "may hold only.*stray"),
        ("CREATE TYPE wsqueue.stray AS ENUM ('a');", "may hold only.*stray"),
        (function("f()") * 2, "f is defined twice"),
    ],
)
def test_a_mistake_in_a_sql_folder_is_named(become, start, text, complaint):
    become(functions=text)
    with pytest.raises((ValueError, DatabaseError), match=complaint):
        start()


# Starting


@pytest.mark.parametrize("pooled", [False, True])
def test_ten_processes_can_install_and_then_upgrade_the_schema_at_once(server, schema, spawn, sql, pooled):
    code = f"""
        import multiprocessing, sys
        from tests.postgres.test_migrate import *
        processes = multiprocessing.get_context("fork")
        together = processes.Barrier(10)
        def install(added):
            steps.migrations = lambda: MIGRATIONS + [steps.Migration(9001 + n, sql) for n, sql in enumerate(added)]
            together.wait()
            with database(*sys.argv[1:]) as db:
                return db.query({VERSIONS!r})
        with processes.Pool(10) as pool:
            print(pool.map(install, [[]] * 10, chunksize=1))
            print(pool.map(install, [[TABLE, INDEX]] * 10, chunksize=1))
    """
    with PgBouncer(server, default_pool_size=3) as bouncer:
        lines = spawn(code, bouncer.dsn if pooled else server.dsn, schema).finish(60)
        assert sql("SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []
    assert lines == [str([ALL] * 10), str([[*ALL, (9001,), (9002,)]] * 10)]
    assert sql(INDEX_IS_VALID) == [(True,)]


def test_a_schema_that_is_up_to_date_is_checked_in_one_round_trip(start, monkeypatch):
    start()
    sent, send = [], InternalConnection.send
    monkeypatch.setattr(InternalConnection, "send", lambda *arguments: sent.append(send(*arguments)))
    start("SELECT 1")
    assert len(sent) == 2


def test_with_migrate_false_nothing_changes_until_it_is_asked_for(dsn, schema, server, become, start):
    with database(dsn, schema, migrate=False) as db:
        with pytest.raises(DatabaseError, match=r"not installed.*wsqueue migrate"):
            db.query("SELECT 1")
        assert server.sql("SELECT to_regnamespace(%s)", [schema]) == [(None,)]
        db.migrate()
        assert db.query(VERSIONS) == ALL
    become(TABLE)
    with pytest.raises(DatabaseError, match="out of date"):
        start(migrate=False)
    become(functions=function("f()"))
    with pytest.raises(DatabaseError, match="out of date"):
        start(migrate=False)


def test_a_later_version_with_the_same_sql_needs_no_upgrade(become, start):
    start()
    become(number="99.0.0")
    assert start(migrate=False) == [(1,)]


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


# Versions


def test_an_upgrade_applies_only_what_is_missing_and_older_code_that_is_served_still_runs(become, start):
    start()
    become(TABLE, number="99.0.0")
    assert start("TABLE wsqueue.later") == [(1,), (2,)]
    become()
    assert start(VERSIONS, migrate=False) == [*ALL, (9001,)]


def test_functions_follow_the_files_within_a_version_but_never_go_back_to_an_older_version(become, start, psql, schema):
    for number, ours, expected in [("9.0.0", 1, 1), ("9.0.0", 2, 2), ("10.0.0", 3, 3), ("9.0.0", 4, 3)]:
        become(functions=function("f()", f"SELECT {ours}"), number=number)
        assert start("SELECT wsqueue.f()") == [(expected,)]
    assert psql(steps.script(schema)) == ""
    assert start("SELECT wsqueue.f()") == [(3,)]


def test_code_that_is_no_longer_served_is_told_so_when_it_starts_and_while_it_runs(dsn, schema, become, start):
    told = r"upgraded by wsqueue 99\.1\.0, and needs 99\.0\.0 or later; this process runs 9\.0\.0"
    become(functions=function("f()"), number="9.0.0")
    with database(dsn, schema) as running:
        with pytest.raises(DatabaseError, match="does not exist"):
            running.query("SELECT wsqueue.mistyped()")
        become(number="99.1.0", oldest="99.0.0")
        start()
        become(functions=function("f()"), number="9.0.0")
        for query in ("SELECT wsqueue.f()", "SELECT 1"):
            with pytest.raises(DatabaseError, match=told):
                running.query(query)
        with pytest.raises(DatabaseError, match=told):
            running.migrate()
    with pytest.raises(DatabaseError, match=told):
        start()


def publish_in_a_transaction(broker):
    with broker.transaction():
        broker.publish("T", 1)


def publish_on_a_connection(broker):
    with closing(psycopg2.connect(broker.dsn)) as connection:
        broker.publish("T", 1, conn=connection)


@pytest.mark.parametrize(
    "act",
    [
        lambda broker: broker.publish("T", 1),
        lambda broker: broker.publish_many(Message("T", "x" * 1000) for _ in range(30_000)),
        publish_in_a_transaction,
        publish_on_a_connection,
        lambda broker: broker.process("default", print),
    ],
    ids=["publish", "publish in chunks", "publish in a transaction", "publish on a connection", "process"],
)
def test_every_way_to_use_a_queue_says_so_when_a_later_version_has_taken_over(broker, taken_over, act):
    broker.migrate()
    taken_over()
    with pytest.raises(DatabaseError, match=r"needs 99\.0\.0 or later"):
        act(broker)


def test_a_running_ingest_says_so_when_a_later_version_has_taken_over(broker, taken_over):
    with Feed([1]) as feed, pytest.raises(DatabaseError, match=r"needs 99\.0\.0 or later"):  # noqa: SIM117
        with Ingest(broker, WebSocketSource(feed.url, proxy=None), "q", name="feed") as ingest:
            eventually(lambda: ingest.stats()["stored"])
            taken_over()
            feed.connections[0].send(2)
            ingest.wait(20)


def test_an_upgrade_that_stops_half_way_keeps_both_versions_out_and_is_continued(become, start, sql):
    start()
    later = {"functions": function("f()"), "number": "99.0.0", "oldest": "99.0.0"}
    become(TABLE, "CREATE TABLE wsqueue.undone (); SELECT 1 / 0;", **later)
    with pytest.raises(DatabaseError, match=r"cannot upgrade.*division by zero"):
        start()
    assert sql(VERSIONS) == [*ALL, (9001,)]
    assert sql("SELECT to_regclass('wsqueue.undone')") == [(None,)]
    become(TABLE, **later)  # all of its migrations are applied, and its functions are not
    with pytest.raises(DatabaseError, match="out of date"):
        start(migrate=False)
    become()
    with pytest.raises(DatabaseError, match=r"needs 99\.0\.0"):
        start()
    become(TABLE, "CREATE TABLE wsqueue.undone ();", **later)
    assert start("SELECT wsqueue.f()") == [(1,)]


def test_a_function_that_a_migration_drops_is_installed_again(become, start):
    become(functions=function("f()"))
    start()
    become("DROP FUNCTION wsqueue.f();", functions=function("f()"))
    assert start("SELECT wsqueue.f()") == [(1,)]


# Functions, types and views

NAMED_F = """
SELECT replace(format('%s(%s) %s', proname, pg_get_function_arguments(oid), pg_get_function_result(oid)), ' ', '_')
FROM pg_proc JOIN (SELECT relnamespace FROM pg_class WHERE oid = 'wsqueue.migration'::regclass) home
ON pronamespace = relnamespace WHERE proname ~ '^(f|g|superseded.*|retired.*)$' ORDER BY 1
"""


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("", []),
        (function("g(a integer)"), ["g(a_integer)_integer"]),
        (function("f(a text)"), ["f(a_text)_integer"]),
        (function("f(b integer)"), ["f(b_integer)_integer"]),
        (function("f(a integer)"), ["f(a_integer)_integer"]),
        (function("f(a integer DEFAULT 0)", returns="bigint"), ["f(a_integer_DEFAULT_0)_bigint"]),
        (function("f(a text)") + function("f(b integer)"), ["f(a_text)_integer", "f(b_integer)_integer"]),
    ],
    ids=["removed", "renamed", "argument type", "argument name", "no default", "return type", "overloaded"],
)
def test_a_function_may_change_in_any_way_and_a_users_overload_stays(become, start, sql, new, expected):
    become(functions=function("f(a integer DEFAULT 0)"))
    start()
    sql(function("f(theirs date)"))
    become(functions=new)
    assert {name for (name,) in start(NAMED_F)} == {*expected, "f(theirs_date)_integer"}


def test_in_the_public_schema_the_functions_of_users_and_extensions_stay(cluster, become):
    theirs = "SELECT oid FROM pg_proc WHERE pronamespace = 'public'::regnamespace"
    cluster.sql("CREATE EXTENSION citext; CREATE FUNCTION notify(integer) RETURNS integer RETURN 1")
    before = set(cluster.sql(theirs))
    for functions in (function("f()"), ""):
        become(functions=functions)
        with database(cluster.dsn, "public") as db:
            assert set(db.query(theirs)) > before


def test_a_function_whose_body_changes_is_replaced_in_place(become, start):
    query = "SELECT 'wsqueue.f'::regproc::oid, wsqueue.f()"
    become(functions=function("f()"))
    [(oid, _)] = start(query)
    become(functions=function("f()", "SELECT 2"))
    assert start(query) == [(oid, 2)]


@pytest.mark.parametrize("returns", ["integer", "bigint"])
def test_a_users_function_is_not_overwritten_by_a_new_one_of_its_name(become, start, sql, returns):
    start()
    sql(function("f()", "SELECT 7"))
    become(functions=function("f()", returns=returns))
    with pytest.raises(DatabaseError, match="function named f that wsqueue did not install"):
        start()
    assert sql("SELECT wsqueue.f()") == [(7,)]


def test_grants_views_and_functions_of_users_follow_a_function_to_its_new_signature(become, start, sql, schema):
    become(functions=function("f(a integer)"))
    start()
    sql("""
        REVOKE ALL ON FUNCTION wsqueue.f FROM PUBLIC;
        GRANT EXECUTE ON FUNCTION wsqueue.f TO pg_monitor WITH GRANT OPTION;
        CREATE VIEW wsqueue.their_view WITH (security_barrier) AS SELECT wsqueue.f(0);
        CREATE FUNCTION wsqueue.their_function() RETURNS integer RETURN wsqueue.f(0);
    """)
    kept = "SELECT proacl, reloptions FROM pg_proc, pg_class c"
    kept += " WHERE pg_proc.oid = 'wsqueue.f'::regproc AND c.oid = 'wsqueue.their_view'::regclass"
    before = sql(kept)
    for n, head in enumerate(["f(a integer, b text DEFAULT '')", "f(renamed integer, b text DEFAULT '')"], 2):
        become(functions=function(head, f"SELECT {n}"))
        assert start("SELECT *, wsqueue.their_function() FROM wsqueue.their_view") == [(n, n)]
        assert sql(kept) == before
        assert len(sql(NAMED_F)) == 1


@pytest.mark.parametrize(
    "theirs", ["VIEW wsqueue.theirs AS SELECT wsqueue.f()", "TABLE wsqueue.theirs (n integer DEFAULT wsqueue.f())"]
)
def test_what_depends_on_a_removed_function_stops_the_upgrade_and_is_not_dropped(become, start, sql, theirs):
    become(functions=function("f()"))
    start()
    sql("CREATE " + theirs)
    become()
    with pytest.raises(DatabaseError, match=r"the function f; first drop what depends on it.*theirs"):
        start()
    assert sql("SELECT wsqueue.f(), to_regclass('wsqueue.theirs') IS NOT NULL") == [(1, True)]


def test_types_and_views_are_installed_changed_and_removed_with_the_functions(become, start, sql):
    def files(columns, values):
        return (
            "CREATE OR REPLACE VIEW wsqueue.v AS SELECT * FROM wsqueue.f();"
            + function("f()", f"SELECT {values}", returns="wsqueue.pair")
            + function("g(wsqueue.pair)")
            + f"CREATE TYPE wsqueue.pair AS ({columns});"
        )

    type_oid = "SELECT to_regtype('wsqueue.pair')::oid"
    become(functions=files("a integer, b integer", "1, 2"))
    before = start(type_oid)
    sql("GRANT SELECT ON wsqueue.v TO pg_monitor")
    become(functions=files("a integer, b integer", "3, 4"))
    assert start("TABLE wsqueue.v") == [(3, 4)]
    assert sql(type_oid) == before
    become(functions=files("a text", "'x'"))
    assert start("SELECT *, has_table_privilege('pg_monitor', 'wsqueue.v', 'SELECT') FROM wsqueue.v") == [("x", True)]
    assert len(sql(NAMED_F)) == 2
    become()
    assert start(NAMED_F) == []
    assert sql("SELECT relname FROM pg_class WHERE relname ~ '^(v|pair|superseded.*)$'") == []


# Locks and deadlines


def test_a_migration_has_its_own_deadline_and_the_first_query_keeps_its_own(become, start):
    start()
    become("SELECT pg_sleep(2.2);")  # the server would end a statement a second after the query's deadline
    assert start("SELECT 1", timeout=1) == [(1,)]


def test_a_migration_that_waits_for_a_lock_lets_traffic_pass(become, start, sql, hold):
    become(TABLE)
    start()
    reader = hold("TABLE wsqueue.later")
    become(TABLE, "ALTER TABLE wsqueue.later ADD m integer;")
    with ThreadPoolExecutor(1) as pool:
        upgraded = pool.submit(start, "SELECT count(*), count(m) FROM wsqueue.later")
        try:
            for _ in range(2):
                eventually(
                    lambda: sql("SELECT 1 FROM pg_locks WHERE relation = 'wsqueue.later'::regclass AND NOT granted")
                )
                sql("SET statement_timeout = '10s'; INSERT INTO wsqueue.later VALUES (3)")
            assert not upgraded.done()
        finally:
            reader.close()
        assert upgraded.result() == [(4, 0)]


def test_a_migration_that_never_gets_its_lock_says_why(become, start, hold, monkeypatch, caplog):
    become(TABLE)
    start()
    hold("TABLE wsqueue.later")
    become(TABLE, "ALTER TABLE wsqueue.later ADD m integer;")
    monkeypatch.setattr(migrate, "BLOCKED_TIMEOUT", 0)
    with pytest.raises(DatabaseUnavailable, match="an open transaction or a backup keeps one of its tables locked"):
        start()
    assert "waits for open transactions" in caplog.text


def test_a_process_waits_for_a_long_migration_of_another(become, start, sql):
    start()
    become(TABLE + "SELECT pg_sleep(2.5);")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, ["TABLE wsqueue.later"] * 2)) == [[(1,), (2,)]] * 2


def test_a_concurrent_index_lets_writes_pass_and_does_not_deadlock_with_a_waiting_process(become, start, sql, hold):
    become(TABLE)
    start()
    writer = hold("INSERT INTO wsqueue.later VALUES (3)")
    become(TABLE, INDEX)
    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(start, INDEX_IS_VALID) for _ in range(2)]
        try:
            eventually(lambda: sql(INDEX_IS_VALID) == [(False,)])
            sql("SET lock_timeout = '1ms'; INSERT INTO wsqueue.later VALUES (4)")
        finally:
            writer.close()
        assert [each.result() for each in both] == [[(True,)]] * 2


@pytest.mark.parametrize("by_script", [False, True])
def test_the_invalid_index_of_a_failed_build_is_built_again(become, start, sql, psql, schema, by_script):
    become(TABLE)
    start("INSERT INTO wsqueue.later VALUES (1)")
    become(TABLE, INDEX)
    with pytest.raises(DatabaseError, match="could not create unique index"):
        start()
    assert sql(INDEX_IS_VALID) == [(False,)]
    sql("DELETE FROM wsqueue.later")
    if by_script:
        assert psql(steps.script(schema)) == ""
    assert start(INDEX_IS_VALID, migrate=not by_script) == [(True,)]


def test_an_index_build_whose_process_was_killed_is_waited_for(dsn, schema, become, start, sql, hold, spawn):
    become(TABLE)
    start()
    writer = hold("INSERT INTO wsqueue.later VALUES (3)")
    code = """
        import sys
        from tests.postgres.test_migrate import *
        steps.migrations = lambda: [*MIGRATIONS, steps.Migration(9001, TABLE), steps.Migration(9002, INDEX)]
        with database(*sys.argv[1:]) as db:
            db.migrate()
    """
    child = spawn(code, dsn, schema)
    [(index,)] = eventually(lambda: sql(steps.invalid_index("later_n")))
    child.end()
    become(TABLE, INDEX)
    with ThreadPoolExecutor(1) as pool:
        upgraded = pool.submit(start, "SELECT 'wsqueue.later_n'::regclass::oid")
        try:
            eventually(lambda: sql("SELECT 1 FROM pg_stat_activity WHERE query ~ 'progress_[c]reate_index'"))
        finally:
            writer.close()
        assert upgraded.result() == [(index,)]
    assert sql(INDEX_IS_VALID) == [(True,)]


def test_a_first_install_does_not_wait_for_unrelated_transactions(become, start, hold):
    hold("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    become(TABLE, INDEX)
    assert start(INDEX_IS_VALID) == [(True,)]


# The script


@pytest.mark.parametrize("options", [[], ["--single-transaction"]])
def test_the_script_installs_and_upgrades_and_can_be_run_again_on_any_version(become, start, psql, schema, options):
    scripts = [steps.script(schema)]
    become(TABLE, INDEX, functions=function("f()"), number="98.0.0")
    scripts.append(steps.script(schema))
    become(TABLE, INDEX, "DROP TABLE wsqueue.later;", functions=function("f()", "SELECT 2"), number="99.0.0")
    scripts.append(steps.script(schema))
    for n in (0, 0, 1, 2, 2, 1, 0):
        assert psql(scripts[n], *options) == ""
    assert start("SELECT wsqueue.f(), to_regclass('wsqueue.later')", migrate=False) == [(2, None)]


def test_the_script_does_nothing_more_after_a_step_has_failed(become, psql, sql, schema):
    become("SELECT 1 / 0;", TABLE, functions=function("f()"))
    errors = psql(steps.script(schema))  # psql goes on after an error
    assert "division by zero" in errors and errors.count("an earlier migration has failed") == 2
    assert sql(VERSIONS) == ALL
    assert sql(NAMED_F) == []


def test_the_script_leaves_the_settings_of_its_transaction_as_they_were(server, schema):
    settings = "SELECT current_setting('lock_timeout'), current_setting('check_function_bodies')"
    assert server.sql(f"SET lock_timeout = '7s'; {steps.script(schema)} {settings}") == [("7s", "on")]


def test_a_sql_ascii_database_is_refused(cluster):
    cluster.sql("CREATE DATABASE bytes ENCODING SQL_ASCII TEMPLATE template0")
    with database(cluster.dsn + "?dbname=bytes", "wsqueue") as db, pytest.raises(DatabaseError, match="SQL_ASCII"):
        db.prepare()
