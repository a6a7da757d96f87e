"""A database that version 0.1.0 wrote, seen through today's public API. ``v0_1_0/populate.py`` says what it holds."""

import copy
import json
import secrets
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg2
import pytest
from click.testing import CliRunner

from tests.support import eventually
from tests.support.cluster import Cluster
from tests.support.docs import blocks
from tests.upgrade import released
from tests.upgrade.v0_1_0 import populate
from wsqueue import Broker, Consumer, DatabaseError, Ingest, Message, RateLimitTimeout, WebSocketSource
from wsqueue.cli import main
from wsqueue.testing import Feed


@contextmanager
def new_database(server):
    name = f"upgrade_{secrets.token_hex(6)}"
    server.sql(f"CREATE DATABASE {name}")
    try:
        yield f"{server.dsn.rpartition('/')[0]}/{name}"
    finally:
        server.sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def old_dsn(server):
    with new_database(server) as dsn:
        yield dsn


@pytest.fixture
def written(old_dsn):
    """Loads the dump."""
    return released.load(old_dsn)


@pytest.fixture
def upgraded(old_dsn, written):
    """A broker that upgrades the database on first use."""
    with Broker(old_dsn) as broker:
        yield broker


def sql(dsn, text):
    with closing(psycopg2.connect(dsn)) as connection, connection, connection.cursor() as cursor:
        cursor.execute(text)
        return cursor.fetchall() if cursor.description else None


def work_off(broker, queue):
    """The payloads of all that is due, in the order of their delivery."""
    seen = []
    broker.process(queue, lambda message: seen.append(message.payload), limit=100)
    return seen


def by_key(names):
    lines = defaultdict(list)
    for name in names:
        lines[name[0]].append(name)
    return {key: " ".join(line) for key, line in lines.items()}


def as_shown_today():
    """What 0.1.0 reported, except that the messages of its killed consumer now count as ready."""
    queues = copy.deepcopy(released.report()["queues"])
    queues["killed"]["stats"].update(ready=6, running=0)
    for message in queues["killed"]["messages"].values():
        message["state"] = "ready"
    return queues


def test_it_opens_whole(upgraded, written):
    eventually(lambda: not upgraded.stats("killed")["consumers"])
    assert populate.describe(upgraded, written) == as_shown_today()


def test_old_dead_letters_are_in_the_groups_that_new_ones_would_join(upgraded, old_dsn):
    assert [group.count for group in upgraded.admin.dead_groups("failures", 10)] == [1]
    agree = "error_group = wsqueue.error_group(error) AND error_line = wsqueue.error_line(error)"
    assert set(sql(old_dsn, f"SELECT {agree} FROM wsqueue.message WHERE state = 'dead'")) == {(True,)}


@pytest.mark.parametrize("way", ["first use", "script"])
def test_the_upgraded_schema_equals_a_fresh_one(server, old_dsn, written, way):
    if way == "script":
        released.psql(old_dsn, CliRunner().invoke(main, ["migrate", "--sql"]).output)
    with new_database(server) as fresh_dsn, Broker(fresh_dsn) as fresh, Broker(old_dsn, migrate=way != "script") as old:
        assert old.queues() and not fresh.queues()
        assert released.pg_dump(old_dsn, "--schema-only") == released.pg_dump(fresh_dsn, "--schema-only")


def test_with_migrate_false_it_is_refused_and_left_alone(old_dsn, written):
    before = released.pg_dump(old_dsn)
    with Broker(old_dsn, migrate=False) as broker, pytest.raises(DatabaseError, match=r"out of date.*wsqueue migrate"):
        broker.publish("Step", "a1")
    assert released.pg_dump(old_dsn) == before


def test_failed_messages_hold_their_keys_until_they_are_repaired(upgraded):
    upgraded.publish_many([Message("Step", name, key=name[0]) for name in ("a5", "b5", "c5")], queue="failures")
    assert by_key(work_off(upgraded, "failures")) == {"c": "c1 c2 c3 c4 c5", "d": "d1"}
    [retry] = [line.message for line in upgraded.blocked("failures") if line.reason == "retry"]
    assert upgraded.retry_now("failures", [retry.id]) == 1
    attempts = []
    upgraded.process("failures", lambda message: attempts.append((message.payload, message.attempt)), limit=100)
    assert attempts == [("b1", 2), ("b2", 1), ("b3", 1), ("b4", 1), ("b5", 1)]
    assert upgraded.redrive("failures") == 1
    assert work_off(upgraded, "failures") == ["a1", "a2", "a3", "a4", "a5"]
    assert upgraded.peek("failures") == []


def test_delayed_messages_come_when_they_are_due(upgraded):
    assert work_off(upgraded, "delays") == ["a1", "a2"]
    for name, message in zip(["a3", "a4"], upgraded.peek("delays"), strict=True):
        upgraded.retry_now("delays", [message.id])
        assert work_off(upgraded, "delays") == [name]


def test_priorities_hold_among_old_and_new_messages(upgraded):
    upgraded.publish("Step", "urgent", queue="priorities", priority=-2)
    upgraded.publish("Step", "ordinary", queue="priorities")
    assert work_off(upgraded, "priorities") == ["a1", "urgent", "b1", "c1", "d1", "ordinary", "e1"]


def test_an_ordered_queue_stays_ordered(upgraded):
    upgraded.publish("Step", "new", queue="ordered", priority=-9)
    assert work_off(upgraded, "ordered") == ["a1", "b1", "c1", "a2", "d1", "new"]


def test_new_messages_follow_the_old_ones_of_a_busy_queue(upgraded):
    highest = max(int(id) for queue in released.report()["queues"].values() for id in queue["messages"])
    assert upgraded.publish("Step", "a4", queue="busy", key="a") > highest
    upgraded.publish_many((Message("Step", n, key="a") for n in range(3000)), queue="busy")
    seen = []
    with Consumer(upgraded, "busy", lambda message: seen.append(message.payload)):
        eventually(lambda: upgraded.stats("busy")["handled"] == 7500 + 3004)
    assert seen == ["a1", "a2", "a3", "a4", *range(3000)]


def test_what_a_killed_consumer_had_claimed_is_taken_over_in_order(upgraded):
    seen = []
    with Consumer(upgraded, "killed", lambda message: seen.append(message.payload)):
        eventually(lambda: upgraded.stats("killed")["handled"] == 6, timeout=60)
    assert by_key(seen) == {"a": "a1 a2 a3", "b": "b1 b2", "c": "c1"}


def test_odd_payloads_come_back_equal(upgraded):
    seen = []
    upgraded.process("payloads", seen.append, limit=100)
    *odd, text, from_sql, with_options = seen
    assert [repr(message.payload) for message in odd] == [repr(payload) for payload in populate.ODD_PAYLOADS]
    assert text.raw == populate.ODD_TEXT
    assert from_sql.payload == b"\0\xff"
    assert {name: getattr(with_options, name) for name in populate.ODD_OPTIONS} == populate.ODD_OPTIONS


def test_dedupe_ids_are_remembered_for_their_window(upgraded):
    for dedupe_id in ("handled", "waiting", "expired"):
        upgraded.publish("Step", dedupe_id, queue="dedupe", key="a", dedupe_id=dedupe_id)
    assert work_off(upgraded, "dedupe") == ["a3", "expired"]


def test_a_paused_queue_waits_to_be_resumed(upgraded):
    assert work_off(upgraded, "paused") == []
    upgraded.resume("paused")
    assert work_off(upgraded, "paused") == ["a1", "a2"]


def test_an_ingest_resumes_at_its_checkpoint_and_keeps_its_dead_letter(upgraded):
    assert upgraded.checkpoint("set by hand") == ["cursor", 2**70]
    with Feed(lambda connection: connection.send({"at": int(connection.query["after"]) + 1})) as feed:
        source = WebSocketSource(lambda: f"{feed.url}/?after={upgraded.checkpoint('exchange')['at']}", proxy=None)
        with Ingest(upgraded, source, "ticks", name="exchange", key=lambda _: "feed", position=json.loads):
            eventually(lambda: upgraded.checkpoint("exchange") == {"at": 4})
    assert work_off(upgraded, "ticks") == [1, 2, {"at": 4}]
    assert upgraded.redrive("ticks") == 1
    assert work_off(upgraded, "ticks") == [{"at": 2}]


def test_the_limiters_history_and_pause_still_count(upgraded):
    def granted(queue, key=None):
        for count in range(200):
            try:
                limiter.run(lambda: None, queue, key=key, timeout=0)
            except RateLimitTimeout as refusal:
                return count, round(refusal.retry_after / 600)  # in tens of minutes
        pytest.fail("no call was refused")

    upgraded.migrate()
    with populate.limiter(upgraded) as limiter:
        assert granted("bulk") == (1, 143)  # it had used 3 of its share of 4, ten minutes ago
        assert granted("web") == (3, 143)
        assert granted("web", "acme") == (1, 143)
        assert granted("mail", "acme") == (0, 5)
        assert granted("mail", "other")[0] == 100


def test_what_users_built_in_and_on_the_schema_survives(old_dsn, written, upgraded):
    sql(
        old_dsn,
        """
        CREATE FUNCTION wsqueue.store(theirs date) RETURNS text LANGUAGE sql AS $$ SELECT 'theirs' $$;
        CREATE VIEW their_view AS SELECT wsqueue.publish('sql', 'Step', '"view"'::jsonb, key => 'k');
        CREATE TABLE their_table (name text);
        CREATE FUNCTION their_trigger() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN PERFORM wsqueue.publish('sql', 'Step', to_jsonb(NEW.name), key => 'k'); RETURN NEW; END $$;
        CREATE TRIGGER their_trigger AFTER INSERT ON their_table FOR EACH ROW EXECUTE FUNCTION their_trigger();
        REVOKE ALL ON FUNCTION wsqueue.publish FROM PUBLIC;
        GRANT EXECUTE ON FUNCTION wsqueue.publish TO pg_monitor;
        """,
    )
    grants = "SELECT proacl FROM pg_proc WHERE oid = 'wsqueue.publish'::regproc"
    before = sql(old_dsn, grants)
    with closing(psycopg2.connect(old_dsn)) as connection:  # it keeps the plans that it made before the upgrade
        connection.autocommit = True
        connection.cursor().execute("INSERT INTO their_table VALUES ('before')")
        upgraded.migrate()
        connection.cursor().execute("INSERT INTO their_table VALUES ('after'); TABLE their_view")
    assert work_off(upgraded, "sql") == ["before", "after", "view"]
    assert sql(old_dsn, "SELECT wsqueue.store(current_date)") == [("theirs",)]
    assert sql(old_dsn, grants) == before


def test_version_0_1_0_cannot_start_afterwards_and_none_of_its_internal_functions_is_left(old_dsn, upgraded):
    start = "SELECT version FROM wsqueue.migration"
    functions = "SELECT oid, proname FROM pg_proc WHERE pronamespace = 'wsqueue'::regnamespace"
    assert sql(old_dsn, start)
    before = set(sql(old_dsn, functions))
    upgraded.migrate()
    with pytest.raises(psycopg2.errors.UndefinedColumn):
        sql(old_dsn, start)
    assert {name for _, name in before.intersection(sql(old_dsn, functions))} <= {"publish"}


def test_an_open_publish_holds_the_upgrade_up_before_anything_is_changed(old_dsn, upgraded):
    publish = """SELECT wsqueue.publish('sql', 'Step', '"{}"', key => 'k')"""
    with ThreadPoolExecutor(1) as pool, closing(psycopg2.connect(old_dsn)) as connection:
        connection.cursor().execute(publish.format("open"))
        upgrade = pool.submit(upgraded.migrate)
        eventually(lambda: sql(old_dsn, "SELECT 1 FROM pg_locks WHERE locktype = 'relation' AND NOT granted"))
        sql(old_dsn, publish.format("meanwhile"))
        connection.commit()
        upgrade.result()
    assert work_off(upgraded, "sql") == ["open", "meanwhile"]


def test_the_owner_upgrades_it_and_the_documented_roles_use_it(cluster):
    roles = ("owner", "worker", "publisher", "reader")
    owner, worker, publisher, reader = (cluster.dsn.replace("postgres@", f"{role}@") for role in roles)
    cluster.sql("".join(f"CREATE ROLE {role} LOGIN;" for role in roles) + "GRANT CREATE ON DATABASE postgres TO owner")
    released.load(owner)
    sql(owner, "GRANT USAGE ON SCHEMA wsqueue TO publisher; GRANT SELECT ON wsqueue.migration TO publisher")
    with Broker(publisher) as broker, pytest.raises(DatabaseError, match="run `wsqueue migrate` as its owner"):
        broker.publish("Step", "too early", queue="busy")
    with Broker(owner) as broker:
        broker.migrate()
    sql(owner, "".join(blocks("deployment.rst", "sql")))
    with Broker(publisher) as publishing, Broker(reader) as reading, Broker(worker) as working:
        publishing.publish("Step", "a4", queue="busy", key="a")
        assert reading.stats("busy")["ready"] == 4
        assert work_off(working, "busy") == ["a1", "a2", "a3", "a4"]


RELEASED_GRANTS = """
GRANT USAGE ON SCHEMA wsqueue TO worker;
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA wsqueue TO worker;
GRANT USAGE, SELECT ON ALL SEQUENCES IN SCHEMA wsqueue TO worker;
GRANT USAGE ON SCHEMA wsqueue TO publisher;
GRANT SELECT ON wsqueue.migration TO publisher;
GRANT INSERT, SELECT (id) ON wsqueue.message TO publisher;
GRANT SELECT, INSERT, UPDATE ON wsqueue.dedupe TO publisher;
GRANT USAGE ON SEQUENCE wsqueue.message_seq TO publisher;
GRANT USAGE ON SCHEMA wsqueue TO reader;
GRANT SELECT ON ALL TABLES IN SCHEMA wsqueue TO reader;
"""
PRIVILEGES = """
SELECT role, relname, attname, privilege
FROM unnest('{worker, publisher, reader}'::text[]) role, unnest('{SELECT, INSERT, UPDATE, DELETE}'::text[]) privilege,
     pg_class JOIN pg_attribute ON attrelid = oid AND attnum > 0 AND NOT attisdropped
WHERE relnamespace = 'wsqueue'::regnamespace AND relkind IN ('r', 'p', 'v') AND CASE privilege
    WHEN 'DELETE' THEN has_table_privilege(role, oid, privilege) ELSE has_column_privilege(role, oid, attnum, privilege)
END
"""


def test_roles_with_the_released_grants_get_todays_from_the_upgrade_and_no_more(cluster):
    cluster.sql("CREATE ROLE worker; CREATE ROLE publisher; CREATE ROLE reader")
    released.load(cluster.dsn)
    cluster.sql(RELEASED_GRANTS)
    with Broker(cluster.dsn) as broker:
        broker.migrate()
    upgraded = set(cluster.sql(PRIVILEGES))
    cluster.sql("REVOKE ALL ON ALL TABLES IN SCHEMA wsqueue FROM worker, publisher, reader")
    cluster.sql("".join(blocks("deployment.rst", "sql")))
    assert upgraded == {*cluster.sql(PRIVILEGES), ("publisher", "message", "id", "SELECT")}  # which 0.1.0 needed


def test_a_local_folder_opens(tmp_path):
    """The folder is laid out by hand as 0.1.0 did it, so that a change of today's layout is noticed."""
    inner = tmp_path / "wsqueue-server"
    inner.mkdir(0o700)
    with Cluster() as cluster:
        written = released.load(cluster.dsn)
        cluster.stop()
        subprocess.run(["cp", "-Rp", cluster.folder, inner / "data"], check=True)
    for name in ("users.lock", "server.log", ".gitignore"):
        (inner / name).touch()
    with Broker.local(tmp_path) as broker:
        eventually(lambda: not broker.stats("killed")["consumers"])
        assert populate.describe(broker, written) == as_shown_today()
