"""The extension, in an app on a real database."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from types import SimpleNamespace

import psycopg2
import pytest
from flask import Flask, current_app, g, has_app_context
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import event
from sqlalchemy import text as sql_text
from sqlalchemy.exc import IntegrityError, SQLAlchemyError

from tests.support import eventually
from tests.support.proxy import Proxy
from wsqueue import Broker, DatabaseUnavailable, Ingest, Message, Router, WebSocketSource
from wsqueue.integrations import flask as integration
from wsqueue.integrations.flask import WSQueue
from wsqueue.messaging.transactions import LazyBegin
from wsqueue.messaging.transactions.foreign_guard import ForeignGuard
from wsqueue.testing import Feed, drain


@pytest.fixture
def uri(dsn):
    return dsn.replace("postgresql:", "postgresql+psycopg2:")


@pytest.fixture(params=["psycopg2", "psycopg"])
def each_uri(dsn, request):
    return dsn.replace("postgresql:", f"postgresql+{request.param}:")


@pytest.fixture
def make(schema, server):
    """``make(uri, **config)`` gives an app with a table of notes."""
    made = []

    def make(uri, **config):
        app = Flask("shop")
        app.config.update(SQLALCHEMY_DATABASE_URI=uri, WSQUEUE_SCHEMA=schema, **config)
        queues = WSQueue(app)  # before the database's extension, which must not matter
        db = SQLAlchemy(app)

        class Note(db.Model):
            __table_args__ = ({"schema": None if uri.startswith("sqlite") else schema},)
            id = db.Column(db.Integer, primary_key=True)
            text = db.Column(db.Text, nullable=False)

        def notes():
            with app.app_context():
                return [note.text for note in Note.query.order_by(Note.id)]

        with app.app_context():
            broker = queues.broker
            broker.migrate()
            db.create_all()
        made.append(SimpleNamespace(app=app, queues=queues, db=db, Note=Note, notes=notes, broker=broker))
        return made[-1]

    yield make
    for shop in made:
        for service in shop.app.extensions["wsqueue"].deployment().services.values():
            service.stop()
        shop.broker.close()
        with shop.app.app_context():
            shop.db.engine.dispose()


def payloads(broker, queue="default"):
    return [message.payload for message in broker.peek(queue)]


def test_a_publish_in_a_request_shares_the_fate_of_the_session(make, each_uri, caplog):
    shop = make(each_uri)
    seen_early = []

    @shop.app.post("/<ending>")
    def view(ending):
        shop.queues.publish("t", ending)
        shop.db.session.add(shop.Note(text=ending))
        shop.queues.publish_many([Message("t", ending)])
        seen_early.extend(payloads(shop.broker))
        getattr(shop.db.session, ending)()
        return ""

    client = shop.app.test_client()
    assert [client.post(path).status_code for path in ("/rollback", "/crash", "/commit")] == [200, 500, 200]
    assert (seen_early, shop.notes(), payloads(shop.broker)) == ([], ["commit"], ["commit", "commit"])
    assert "not stored" not in caplog.text


def test_a_publish_that_is_never_committed_is_logged(make, uri, caplog):
    shop = make(uri)
    with shop.app.app_context():
        shop.queues.publish("t", 1)
    assert payloads(shop.broker) == []
    assert "db.session.commit() did not follow" in caplog.text


def test_outside_its_apps_context_the_broker_commits_by_itself(make, uri):
    shop, other = make(uri), make(uri)
    shop.broker.publish("t", 1)
    with other.app.app_context():
        shop.broker.publish("t", 2)
    assert payloads(shop.broker) == [1, 2]


def test_a_handlers_writes_and_publishes_commit_with_its_message_or_not_at_all(make, each_uri):
    shop = make(each_uri)
    contexts = []

    @shop.queues.handler("default", backoff=0)
    def handle(message):
        contexts.append((current_app.name, "used" in g, message.conn is shop.db.session()))
        g.used = True
        shop.db.session.add(shop.Note(text=f"attempt {message.attempt}"))
        shop.db.session.flush()
        shop.queues.publish("t", message.attempt, queue="next")
        if message.attempt == 1:
            raise RuntimeError

    shop.broker.publish("t", 1)
    [consumer] = shop.queues.services(shop.app)
    with consumer:
        eventually(lambda: consumer.stats()["handled"])
    assert (shop.notes(), payloads(shop.broker, "next"), payloads(shop.broker)) == (["attempt 2"], [2], [])
    assert contexts == [("shop", False, True)] * 2
    with shop.app.app_context():
        assert shop.db.engine.pool.checkedout() == 0


@pytest.mark.parametrize("misstep", ["commit", "rollback", "close", "remove", "invalid row"])
def test_a_handler_that_spoils_its_transaction_keeps_its_message_and_writes_nothing(make, uri, misstep):
    shop = make(uri)

    @shop.queues.handler("default")
    def handle(message):
        shop.db.session.add(shop.Note(text="half done"))
        shop.db.session.flush()
        if misstep == "invalid row":
            shop.db.session.add(shop.Note(text=None))  # fails only when the session is flushed for its commit
        else:
            getattr(shop.db.session, misstep)()

    shop.broker.publish("t", 1)
    cause = "not-null" if misstep == "invalid row" else "wsqueue ends this transaction"
    with pytest.raises(Exception, match=cause):
        drain(*shop.queues.services(shop.app))
    assert (shop.notes(), shop.broker.stats()["delayed" if misstep == "invalid row" else "dead"]) == ([], 1)


def test_a_handler_holds_no_connection_until_it_uses_the_database_and_no_snapshot_until_it_writes(
    make, each_uri, server, schema
):
    shop, seen = make(each_uri, SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"application_name": schema}}), []

    def look():
        held = "SELECT backend_xmin IS NOT NULL OR backend_xid IS NOT NULL FROM pg_stat_activity"
        seen.append(server.sql(f"{held} WHERE application_name = %s AND state <> 'idle'", [schema]))

    @shop.queues.handler("default")
    def handle(message):
        assert shop.db.engine.pool.checkedout() == 0
        look()
        if message.payload == "uses it":
            with shop.db.session.begin_nested():
                shop.db.session.connection().exec_driver_sql("SELECT 1").all()
            look()
            shop.db.session.add(shop.Note(text="flushed at the end"))

    shop.broker.publish_many([Message("t", "idle"), Message("t", "uses it")])
    assert drain(*shop.queues.services(shop.app)) == 2
    assert (seen, shop.notes(), payloads(shop.broker)) == ([[], [], [(False,)]], ["flushed at the end"], [])


def test_a_first_write_from_a_commit_listener_commits_with_the_message(make, uri, server, schema):
    shop, left = make(uri), []

    @shop.queues.handler("default")
    def handle(message):
        event.listen(message.conn, "before_commit", lambda session: session.add(shop.Note(text="late")))
        event.listen(message.conn, "after_commit", lambda _: left.append(server.sql(f"TABLE {schema}.message")))

    shop.broker.publish("t", 1)
    assert (drain(*shop.queues.services(shop.app)), shop.notes(), left) == (1, ["late"], [[]])


def test_a_teardown_function_that_uses_the_session_does_not_undo_the_acknowledgement(make, uri):
    shop, calls = make(uri), []
    shop.app.teardown_appcontext(lambda error: shop.Note.query.all())
    shop.queues.handler("default")(calls.append)
    shop.broker.publish("t", 1)
    assert drain(*shop.queues.services(shop.app), limit=2) == 1
    assert (len(calls), shop.broker.peek()) == (1, [])


def test_a_handler_that_waits_before_it_writes_outlives_the_timeout_on_idle_transactions(make, each_uri, server):
    shop = make(f"{each_uri}?options=-cidle_in_transaction_session_timeout%3D500")

    @shop.queues.handler("default")
    def handle(message):
        with shop.db.engine.connect() as other:  # wait until the server has ended a transaction that began later
            pid = other.exec_driver_sql("SELECT pg_backend_pid()").scalar()
            eventually(lambda: not server.sql("SELECT 1 FROM pg_stat_activity WHERE pid = %s", [pid]))
            other.invalidate()
        shop.db.session.add(shop.Note(text="late"))

    shop.broker.publish("t", 1)
    assert (drain(*shop.queues.services(shop.app)), shop.notes()) == (1, ["late"])


def test_a_full_engine_pool_costs_no_attempt(make, uri):
    shop = make(uri, SQLALCHEMY_ENGINE_OPTIONS={"pool_size": 1, "max_overflow": 0, "pool_timeout": 0.01})
    shop.queues.handler("default", max_attempts=1)(lambda message: shop.Note.query.all())
    shop.broker.publish("t", 1)
    with shop.app.app_context(), shop.db.engine.connect(), pytest.raises(DatabaseUnavailable):
        drain(*shop.queues.services(shop.app))
    assert [message.attempts for message in shop.broker.peek()] == [0]


def test_a_handler_may_recover_from_an_error_in_a_savepoint(make, uri):
    shop = make(uri)
    router = shop.queues.handler("default")(Router())

    @router.on("t")
    def handle(message):
        with pytest.raises(IntegrityError), shop.db.session.begin_nested():
            shop.db.session.add(shop.Note(text=None))
        shop.db.session.add(shop.Note(text="recovered"))

    shop.broker.publish("t", 1)
    assert drain(*shop.queues.services(shop.app)) == 1
    assert shop.notes() == ["recovered"]


def test_a_dead_pooled_connection_costs_no_attempt(make, each_uri, server, schema):
    shop = make(each_uri, SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"application_name": schema}})
    shop.queues.handler("default", backoff=0, max_attempts=1)(lambda m: shop.db.session.add(shop.Note(text="done")))
    ended = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = %s"
    assert server.sql(ended, [schema]) == [(True,)]
    shop.broker.publish("t", 1)
    with shop.queues.services(shop.app)[0] as consumer:
        eventually(lambda: consumer.stats()["handled"] or consumer.stats()["dead"])
    assert shop.notes() == ["done"]


@pytest.fixture
def busy(make, uri):
    """An app with one connection, on which a handler has just committed. ``handle(f)`` says if ``f`` finished one."""

    def handle(step):
        steps.append(step)
        shop.broker.publish("t", 1)
        return shop.broker.process("default", lambda message: steps.pop()(), limit=1, transaction=transaction) == 1

    shop, steps = make(uri, SQLALCHEMY_ENGINE_OPTIONS={"pool_size": 1, "max_overflow": 0}), []
    transaction = LazyBegin(shop.app.extensions["wsqueue"]._transaction)
    shop.sql = lambda sql, **values: shop.db.session.execute(sql_text(sql), values)
    shop.insert = f"INSERT INTO {shop.Note.__table__} (text) VALUES (:text)"
    shop.handle = handle
    assert handle(lambda: shop.sql("SELECT 1"))
    return shop


def test_on_a_busy_connection_the_opening_shares_a_round_trip_with_the_first_statement(busy):
    assert busy.handle(lambda: busy.sql(busy.insert.replace(":text", "current_query() || :text"), text="100%"))
    [query] = busy.notes()
    assert "open_as_forecast" in query and query.endswith("'100%')100%")


def test_a_session_that_the_application_has_changed_meanwhile_stays_so(busy):
    with busy.app.app_context():
        busy.sql("SET search_path = tenant")
        busy.db.session.commit()
    for _ in range(2):
        assert busy.handle(lambda: (busy.sql(busy.insert, text="once"), busy.sql("SET search_path = other")))
    with busy.app.app_context():
        assert busy.sql("SHOW search_path").scalar() == "tenant"
    assert busy.notes() == ["once", "once"]


def test_a_wrong_forecast_keeps_the_isolation_level(busy):
    def step():
        busy.db.session.connection(execution_options={"isolation_level": "SERIALIZABLE"})
        busy.sql(busy.insert.replace(":text", "current_setting('transaction_isolation')"))

    assert busy.handle(step) and busy.notes() == ["serializable"]


def test_a_wrong_forecast_keeps_a_transaction_read_only_and_deferrable(busy):
    def step():
        busy.db.session.connection(execution_options={"postgresql_readonly": True, "postgresql_deferrable": True})
        assert [busy.sql(f"SHOW transaction_{mode}").scalar() for mode in ("read_only", "deferrable")] == ["on", "on"]

    assert busy.handle(step)


def test_a_wrong_forecast_spares_a_named_cursor_that_was_made_before(busy):
    def step():
        connection = busy.db.session.connection(execution_options={"isolation_level": "SERIALIZABLE"})
        with connection.connection.cursor("rows") as named:
            busy.sql(busy.insert, text="once")
            named.execute("SELECT 7")
            assert named.fetchall() == [(7,)]

    assert busy.handle(step) and busy.notes() == ["once"]


def test_a_handler_that_lacks_a_privilege_gets_its_own_error_from_one_run(busy, server, schema):
    server.sql(f"CREATE SEQUENCE {schema}.runs")
    refused = f"DO $$BEGIN PERFORM nextval('{schema}.runs'); RAISE insufficient_privilege; END$$"
    assert not busy.handle(lambda: busy.sql(refused))
    assert "InsufficientPrivilege" in busy.broker.peek()[0].error.partition("\n")[0]
    assert server.sql(f"SELECT last_value FROM {schema}.runs") == [(1,)]


@pytest.mark.parametrize("may_use_schema", [False, True])
def test_a_role_that_may_not_check_the_forecast_still_runs_its_first_statement(busy, server, schema, may_use_schema):
    server.sql(f"REVOKE EXECUTE ON FUNCTION {schema}.open_as_forecast FROM PUBLIC")
    if may_use_schema:
        server.sql(f"GRANT USAGE ON SCHEMA {schema} TO pg_monitor")
    with busy.app.app_context():
        busy.sql("SET ROLE pg_monitor")
        busy.db.session.commit()
    roles = []
    busy.handle(lambda: roles.append(busy.sql("SELECT current_user").scalar()))
    assert roles == ["pg_monitor"]


@pytest.mark.parametrize("statement", ["SELECT 1", "write"])
def test_a_handlers_threads_may_race_for_its_first_statement(busy, monkeypatch, statement):
    """A second thread comes just before the first has sent anything."""
    sql = busy.insert.replace(":text", "'one'") if statement == "write" else statement
    opened, second = ForeignGuard._opened, []

    def step():
        raw = busy.db.session.connection().connection.dbapi_connection

        def let_another_in(guard, *args, **options):
            opened(guard, *args, **options)
            second.append(pool.submit(raw.cursor().execute, sql))
            wait(second, timeout=0.2)

        with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
            patch.setattr(ForeignGuard, "_opened", let_another_in)
            raw.cursor().execute(sql)
            second[0].result()

    assert busy.handle(step)
    assert busy.notes() == ["one"] * (2 if statement == "write" else 0)


@pytest.mark.parametrize("statement", ["RESET ALL", "SET TRANSACTION READ ONLY"])
@pytest.mark.parametrize("before", [[], ["SELECT 1"]])
def test_a_handler_may_reset_its_settings_or_only_read(busy, before, statement):
    assert busy.handle(lambda: [busy.sql(each) for each in (*before, statement)])
    assert busy.broker.peek() == []


@pytest.mark.parametrize("first", ["SELECT 1", "write"])
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_on_a_busy_connection_the_driver_cannot_end_the_transaction_unnoticed(busy, first, ending):
    def step():
        busy.sql(busy.insert if first == "write" else first, text="early")
        raw = busy.db.session.connection().connection.dbapi_connection
        with suppress(psycopg2.Error):
            getattr(raw, ending)()
        psycopg2.extensions.cursor(raw).execute(busy.insert.replace(":text", "'late'"))

    assert not busy.handle(step)
    assert (busy.notes(), busy.broker.stats("default")["dead"]) == ([], 1)


@pytest.mark.parametrize(("first", "finished"), [("SELECT :text", True), ("SELEKT", False), ("SELECT 1 / 0", False)])
def test_on_a_busy_connection_only_a_first_statement_that_was_sent_spoils_the_transaction(busy, first, finished):
    def step():
        with pytest.raises(SQLAlchemyError):
            busy.sql(first, text=object())
        busy.sql(busy.insert, text="after")

    assert (busy.handle(step), busy.notes()) == (finished, ["after"] * finished)


def test_a_busy_connection_that_has_died_costs_no_attempt(busy, server):
    pids = []
    assert busy.handle(lambda: pids.append(busy.sql("SELECT pg_backend_pid()").scalar()))
    assert server.sql("SELECT pg_terminate_backend(%s, 5000)", pids) == [(True,)]
    assert not busy.handle(lambda: busy.sql("SELECT 1"))
    assert [message.attempts for message in busy.broker.peek()] == [0]


def test_beside_sqlite_a_publish_commits_at_once_and_a_handlers_session_at_its_end(make, dsn, tmp_path):
    shop = make(f"sqlite:///{tmp_path}/shop.db", WSQUEUE_DSN=dsn)

    @shop.queues.handler("default")
    def handle(message):
        shop.db.session.add(shop.Note(text=message.payload))
        assert message.payload == "good"

    with shop.app.app_context():
        shop.queues.publish_many([Message("t", "good"), Message("t", "bad")])
    with pytest.raises(AssertionError):
        drain(*shop.queues.services(shop.app))
    assert shop.notes() == ["good"]


@pytest.mark.parametrize("join", [True, False])
def test_with_two_dsns_the_app_must_say_whether_they_are_one_database(make, uri, dsn, join):
    with pytest.raises(ValueError, match="WSQUEUE_JOIN_SESSION"):
        make(uri, WSQUEUE_DSN=f"{dsn}?application_name=other")
    shop = make(uri, WSQUEUE_DSN=f"{dsn}?application_name=other", WSQUEUE_JOIN_SESSION=join)
    with shop.app.app_context():
        shop.queues.publish("t", 1)
        shop.db.session.rollback()
    assert payloads(shop.broker) == ([] if join else [1])


def test_an_app_without_sqlalchemy_runs_a_feed_on_a_local_database(tmp_path):
    app, queues, seen = Flask("plain"), WSQueue(), []
    app.config["WSQUEUE_LOCAL"] = tmp_path / "db"
    queues.init_app(app)
    assert not (tmp_path / "db").exists()
    queues.handler("feed")(lambda message: seen.append((current_app.name, message.payload)))

    @queues.service
    def ingest():
        return Ingest(queues.broker, WebSocketSource(current_app.config["FEED"]), "feed", name="feed")

    with Feed([{"n": 1}]) as feed:
        app.config["FEED"] = feed.url
        consumer, feeder = queues.services(app)
        assert queues.services(app) == [consumer, feeder]
        with consumer.broker, feeder:
            eventually(lambda: drain(*queues.services(app)))
    assert seen == [("plain", {"n": 1})]
    assert not has_app_context()


def test_one_extension_serves_the_apps_of_a_factory_separately():
    queues = WSQueue()

    def create_app(schema):
        app = Flask(schema)
        app.config["WSQUEUE_SCHEMA"] = schema
        queues.init_app(app)
        queues.handler("default")(lambda message: None)
        return app

    apps = create_app("a"), create_app("b")
    assert [each.broker.database.schema for app in apps for each in queues.services(app)] == ["a", "b"]


@dataclass
class UnhashableFactory:
    name: str

    def __call__(self):
        return WebSocketSource("ws://127.0.0.1:1", name=self.name)


@pytest.mark.parametrize("factory", [UnhashableFactory, lambda name: lambda: UnhashableFactory(name)()])
def test_a_loop_declares_several_services_and_a_second_app_no_more(factory):
    queues = WSQueue()

    def create_app():
        app = Flask("shop")
        queues.init_app(app)
        for name in ("a", "b"):
            queues.service(factory(name))
        return app

    assert [[each.name for each in queues.services(create_app())] for _ in range(2)] == [["a", "b"]] * 2


@pytest.mark.parametrize("asked", [False, True])
def test_services_start_at_a_request_only_if_asked_and_only_once(make, uri, asked):
    shop = make(uri, WSQUEUE_START_ON_REQUEST=asked)
    shop.queues.handler("default")(print)
    shop.app.before_request(lambda: "answered early")
    [consumer] = shop.queues.services(shop.app)
    assert not consumer.running
    gc.collect()  # signals hold their receivers weakly
    requests = [threading.Thread(target=shop.app.test_client().get) for _ in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, requests))
    assert shop.broker.stats()["consumers"] == asked
    consumer.stop()
    shop.app.test_client().get()
    assert not consumer.running


def test_a_start_without_the_database_fails_no_request_and_is_made_up_for(server, schema, monkeypatch, caplog):
    monkeypatch.setattr(integration, "_START_AGAIN_AFTER", 0)
    with Proxy(server.port) as proxy:
        app = Flask("shop")
        app.config.update(WSQUEUE_DSN=server.dsn_at(proxy.port), WSQUEUE_SCHEMA=schema, WSQUEUE_START_ON_REQUEST=True)
        app.get("/")(lambda: "fine")
        queues = WSQueue(app)
        queues.handler("default")(print)
        [consumer] = queues.services(app)
        proxy.refuse()
        assert app.test_client().get().text == "fine"
        assert not consumer.running
        assert "a later request will try again" in caplog.text
        proxy.accept()
        app.test_client().get()
        assert consumer.running
        consumer.stop()
        consumer.broker.close()


@pytest.mark.parametrize(
    ("config", "error", "text"),
    [
        ({"WSQUEUE_URL": "x"}, ValueError, "WSQUEUE_URL is not a setting.*WSQUEUE_DSN"),
        ({"WSQUEUE_DSN": "host=x", "WSQUEUE_LOCAL": "x"}, ValueError, "not both"),
        ({"WSQUEUE_START_ON_REQUEST": "false"}, TypeError, "WSQUEUE_START_ON_REQUEST must be a bool"),
        ({"WSQUEUE_JOIN_SESSION": True}, ValueError, "needs Flask-SQLAlchemy"),
        ({"WSQUEUE_POOL_SIZE": 0}, ValueError, "pool_size"),
    ],
)
def test_a_wrong_setting_is_named(config, error, text):
    app = Flask("shop")
    app.config.update(config)
    with pytest.raises(error, match=text):
        WSQueue(app).services(app)


def test_declared_subscriptions_exist_before_the_first_publish_and_their_handlers_fail_apart(make, uri):
    shop, seen = make(uri), []
    orders = shop.queues.stream("orders", retain=60)
    shop.queues.handler("mail", stream=orders, types="Order.*")(lambda message: seen.append(message.payload))
    shop.queues.handler("audit", stream="orders", max_attempts=1)(lambda message: 1 / 0)
    assert shop.broker.streams() == []
    with shop.app.app_context():
        shop.queues.broker.stream("orders").publish("Order.Placed", "undone")
        shop.db.session.rollback()
        orders.publish("Order.Placed", 1)
        shop.queues.handler("late", stream=orders, types=["a", "Refund"])(print)
        orders.publish("Refund", 2)
        assert payloads(shop.broker, "mail") == []
        shop.db.session.commit()
        assert (orders.stats()["retain"], [each.payload for each in orders.read()]) == (60, [1, 2])
    assert [payloads(shop.broker, queue) for queue in ("mail", "audit", "late")] == [[1], [1, 2], [2]]
    with pytest.raises(ZeroDivisionError):
        drain(*shop.queues.services(shop.app))
    assert (seen, payloads(shop.broker, "mail")) == ([1], [])


def test_a_worker_subscribes_and_its_services_use_a_declared_stream_outside_any_context(make, uri):
    shop, seen = make(uri), set()
    events = shop.queues.stream("events", retain=0)
    shop.queues.handler("q", stream=events)(lambda message: seen.add(message.type))
    assert len(shop.queues.services(shop.app)) == 1
    assert Broker.stream(shop.broker, "events").subscriptions() == {"q": []}
    shop.queues.schedule("clock", 0.05, Message("tick", 1), queue=events)
    with Feed(["1"]) as feed:
        shop.queues.service(lambda: Ingest(shop.queues.broker, WebSocketSource(feed.url, proxy=None), events, name="f"))
        services = shop.queues.services(shop.app)
        assert services == shop.queues.services(shop.app)
        with services[0], services[1], services[2]:
            eventually(lambda: seen == {"tick", "websocket.message"})


def test_a_handler_that_is_not_atomic_owns_its_transactions(make, each_uri):
    apps = []
    middleware = SimpleNamespace(handling=lambda messages: nullcontext(apps.append(current_app.name)))
    shop = make(each_uri, WSQUEUE_MIDDLEWARE=[middleware])

    @shop.queues.handler("default", atomic=False)
    def handle(message):
        for ending in ("commit", "rollback", "flush"):
            shop.db.session.add(shop.Note(text=f"{ending} {message.attempt}"))
            shop.queues.publish("t", f"{ending} {message.attempt}", queue="out")
            getattr(shop.db.session, ending)()
        assert message.attempt > 1

    shop.broker.publish("t", 1)
    with pytest.raises(AssertionError):
        drain(*shop.queues.services(shop.app))
    assert shop.notes() == payloads(shop.broker, "out") == ["commit 1"]
    assert drain(*shop.queues.services(shop.app)) == 1
    assert shop.notes() == payloads(shop.broker, "out") == ["commit 1", "commit 2"]
    assert (payloads(shop.broker), apps) == ([], ["shop", "shop"])


def test_a_wrong_stream_or_schedule_is_refused_and_a_factory_may_declare_them_again():
    queues = WSQueue()
    for number in (1, 2):
        queues.init_app(Flask("shop"))
        for _ in range(2):
            queues.schedule("s", number, Message("t", 1), queue=queues.stream("orders", retain=number))
    for kind, text, declare in [
        (ValueError, "two schedules", lambda: queues.schedule("s", 3, Message("t", 1))),
        (ValueError, "cron", lambda: queues.schedule("other", "daily", Message("t", 1))),
        (ValueError, "retain", lambda: queues.stream("orders", retain=-1)),
        (TypeError, "needs stream=", lambda: queues.handler("q", types="a")),
        (ValueError, "must have a pattern", lambda: queues.handler("q", stream="orders", types=[])),
        (TypeError, "stream must be", lambda: queues.handler("q", stream=1)),
        (TypeError, "atomic must be", lambda: queues.handler("q", atomic="no")),
    ]:
        with pytest.raises(kind, match=text):
            declare()


def test_a_wrong_declaration_is_refused():
    app = Flask("shop")
    queues = WSQueue(app)
    queues.handler("taken")(print)
    with pytest.raises(ValueError, match=r"stream=.*Router"):
        queues.handler("taken")(repr)
    with pytest.raises(ValueError, match="concurrency"):
        queues.handler("q", concurrency=0)(print)
    with pytest.raises(TypeError, match="name of a queue"):
        queues.handler(print)
    with pytest.raises(TypeError, match="no transaction="):
        queues.handler("q", transaction=print)
    with pytest.raises(RuntimeError, match="already"):
        WSQueue(app)
    with pytest.raises(RuntimeError, match="init_app"):
        queues.services(Flask("other"))
    queues.service(lambda: None)
    with pytest.raises(TypeError, match="must return a service"):
        queues.services(app)
