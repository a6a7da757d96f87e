"""One message at a time: in the caller's transaction through each driver, with its own commit, and from a handler.

A *sender* is a context manager that yields two functions: one publishes a payload, and the other commits.
"""

import importlib
import itertools
import statistics
import time
from contextlib import closing, contextmanager
from functools import partial

import msgspec
import psycopg2

from benchmarks import queues
from benchmarks.harness import Benchmark, Trial, check_stored, connected, selected, until
from benchmarks.rows import MILLISECONDS, Row
from wsqueue import Broker, Consumer, Message

PER_TRANSACTION = 100
LARGE = 2**14

_SEND = "SELECT pgmq.send('bench', %s::jsonb)"
_PUBLISH = "SELECT wsqueue.publish('default', 'trade', %s)"


def _text(payload):
    return msgspec.json.encode(payload).decode()


def _select(conn, sql, value):
    with conn.cursor() as cursor:
        cursor.execute(sql, [value])
        return cursor.fetchone()


def _connect(dsn, driver):
    return closing(importlib.import_module(driver).connect(dsn))


@contextmanager
def by_sql(dsn, sql=_SEND, driver="psycopg2"):
    with _connect(dsn, driver) as conn:
        yield lambda payload: _select(conn, sql, _text(payload)), conn.commit


@contextmanager
def by_trigger(dsn, call):
    with _connect(dsn, "psycopg2") as conn:
        conn.cursor().execute(
            f"""CREATE TABLE trade (payload jsonb);
            CREATE FUNCTION traded() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM {call}; RETURN NEW; END $$;
            CREATE TRIGGER traded AFTER INSERT ON trade FOR EACH ROW EXECUTE FUNCTION traded()"""
        )
        yield lambda payload: _select(conn, "INSERT INTO trade VALUES (%s) RETURNING 1", _text(payload)), conn.commit


@contextmanager
def by_broker(dsn, driver="psycopg2", numbered=None, **options):
    """The option ``numbered`` is given each message's number."""

    def publish_numbered(payload):
        broker.publish("trade", payload, conn=conn, **{numbered: payload["seq"]})

    with Broker(dsn) as broker, _connect(dsn, driver) as conn:
        broker.queues()  # checks the schema
        yield publish_numbered if numbered else partial(broker.publish, "trade", conn=conn, **options), conn.commit


@contextmanager
def by_stream(dsn):
    with Broker(dsn) as broker, _connect(dsn, "psycopg2") as conn:
        stream = broker.stream("trades", retain=3600)
        stream.subscribe("default")
        yield partial(stream.publish, "trade", conn=conn), conn.commit


@contextmanager
def by_flask(dsn, ours):
    import flask
    from flask_sqlalchemy import SQLAlchemy

    from wsqueue.integrations.flask import WSQueue

    def send(payload):
        return db.session.connection().exec_driver_sql(_SEND, (_text(payload),)).scalar()

    app = flask.Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = dsn.replace("://", "+psycopg2://")
    db, extension = SQLAlchemy(app), WSQueue(app)
    with app.app_context():
        yield partial(extension.publish, "trade") if ours else send, db.session.commit


@contextmanager
def by_django(dsn, ours):
    import django
    from django.conf import settings
    from django.db import connection, transaction

    from wsqueue.integrations.django import WSQueue

    where = psycopg2.extensions.parse_dsn(dsn)
    database = {"NAME": where.pop("dbname"), **{name.upper(): value for name, value in where.items()}}
    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}})
    django.setup()
    transaction.set_autocommit(False)
    send = partial(WSQueue().publish, "trade") if ours else lambda payload: _select(connection, _SEND, _text(payload))
    yield send, transaction.commit


@contextmanager
def by_batches(dsn, ours):
    """This sender takes a list of payloads."""

    def publish(payloads):
        broker.publish_many([Message("trade", payload) for payload in payloads], conn=conn)

    def send(payloads):
        _select(conn, "SELECT pgmq.send_batch('bench', %s::jsonb[])", list(map(_text, payloads)))

    with Broker(dsn) as broker, _connect(dsn, "psycopg2") as conn:
        yield publish if ours else send, conn.commit


def in_transactions(trial, queue, sender, batch=None, per_transaction=PER_TRANSACTION):
    """The first transaction is not timed, because it connects. Nor are the commits, which are the caller's."""
    with queues.installed(queue, trial) as (queue, dsn):
        payloads = list(queues.payloads(trial.count, trial.size))
        calls = list(queues.batches(payloads, batch)) if batch else payloads
        with sender(dsn) as (send, commit):
            seconds = []
            for some in [calls[:1], *queues.batches(calls[1:], per_transaction)]:
                began = time.perf_counter()
                for each in some:
                    send(each)
                seconds.append(time.perf_counter() - began)
                commit()
        check_stored(queue.stored(dsn), trial.count)
    return {"rate": (trial.count - (batch or 1)) / sum(seconds[1:])}


def with_own_commits(trial, queue, **options):
    with queues.installed(queue, trial) as (queue, dsn):
        payloads = list(queues.payloads(trial.count, trial.size))
        with queue.one_by_one(dsn, **options) as store:
            began = time.perf_counter()
            store(payloads)
            seconds = time.perf_counter() - began
        check_stored(queue.stored(dsn), trial.count)
    return {"rate": trial.count / seconds}


def on_new_connections(trial, queue):
    """The median time of a publish and its commit. Connecting is not timed."""
    ours = queue == "wsqueue"
    with queues.installed(queue, trial) as (queue, dsn), Broker(dsn) as broker:
        seconds = []
        for payload in queues.payloads(trial.count, trial.size):
            with _connect(dsn, "psycopg2") as conn:
                began = time.perf_counter()
                broker.publish("trade", payload, conn=conn) if ours else _select(conn, _SEND, _text(payload))
                conn.commit()
                seconds.append(time.perf_counter() - began)
        check_stored(queue.stored(dsn), trial.count)
    return {"seconds": statistics.median(seconds)}


def from_handlers(trial, write):
    """Each handler passes its payload on: ``write`` is ``publish``, or what it inserts into a table instead."""

    def publish(message):
        broker.publish("trade", message.payload)

    def insert(message):
        with message.conn.cursor() as cursor:
            payload = message.payload
            cursor.execute(
                "INSERT INTO effect (payload) VALUES (%s)", [_text(payload if whole else {"seq": payload["seq"]})]
            )

    whole = write == "payload"
    with queues.installed("wsqueue", trial) as (queue, dsn), Broker(dsn) as broker, connected(dsn) as sql:
        sql(f"CREATE TABLE effect ({'id bigserial PRIMARY KEY, ' * whole}payload text COMPRESSION lz4)")
        broker.publish_many(
            (Message("trade", each) for each in queues.payloads(trial.count, trial.size)), queue="first"
        )
        began = time.perf_counter()
        with Consumer(broker, "first", publish if write == "publish" else insert) as consumer:
            seconds = until(lambda: consumer.stats()["handled"] == trial.count, "the handlers") - began
        check_stored(
            queue.stored(dsn) if write == "publish" else selected("SELECT payload FROM effect", dsn), trial.count
        )
    return {"rate": trial.count / seconds}


def _joining(name, title, ours, theirs, count=3000, size=queues.SMALL, targets=None, **options):
    """One of wsqueue's senders against one of pgmq's."""
    trials = {
        queue: Trial(in_transactions, count, {"queue": queue, "sender": sender, **options}, size)
        for queue, sender in {"wsqueue": ours, "pgmq": theirs}.items()
    }
    return Benchmark(f"publish-one{name}", trials, [Row(title, against=("pgmq",), **targets or {})])


def _both(sender):
    return partial(sender, ours=True), partial(sender, ours=False)


def _sizes(name, title, small_count, large_count):
    yield name, title, small_count, queues.SMALL
    yield f"{name}-16KiB", f"{title}, 16 KiB", large_count, LARGE


def _committing(name, title, count, size):
    trials = {
        "wsqueue": Trial(with_own_commits, count, {"queue": "wsqueue"}, size),
        "pgmq": Trial(with_own_commits, count, {"queue": "pgmq"}, size),
        "pgmq, from its pool": Trial(with_own_commits, count, {"queue": "pgmq", "hold": False}, size),
    }
    row = Row(title, against=("pgmq",), beside=("pgmq, from its pool",), floor=1, goal=1.3)
    return Benchmark(f"publish-one{name}", trials, [row])


def _first(name, title, count, size):
    trials = {queue: Trial(on_new_connections, count, {"queue": queue}, size) for queue in ("wsqueue", "pgmq")}
    row = Row(title, against=("pgmq",), figure="seconds", unit=MILLISECONDS, floor=1, goal=2)
    return Benchmark(f"publish-one{name}", trials, [row])


def _from_handler(name, title, count, size):
    writes = {"wsqueue": "publish", "one that inserts the payload": "payload", "one that inserts a number": "number"}
    trials = {label: Trial(from_handlers, count, {"write": write}, size) for label, write in writes.items()}
    row = Row(
        title, against=("one that inserts the payload",), beside=("one that inserts a number",), floor=0.9, goal=1
    )
    return Benchmark(f"publish-one{name}", trials, [row], rounds=9)


def _options():
    senders = {
        "One publish with a key": partial(by_broker, numbered="key"),
        "One publish with a priority": partial(by_broker, priority=5),
        "One publish with a delay": partial(by_broker, delay=0.001),
        "One publish with a tenant": partial(by_broker, tenant="acme"),
        "One publish with a dedupe_id": partial(by_broker, numbered="dedupe_id"),
        "One publish to a stream with one subscriber": by_stream,
    }
    trials = {
        title: Trial(in_transactions, 2000, {"queue": "wsqueue", "sender": each}) for title, each in senders.items()
    }
    trials["pgmq, with none"] = Trial(in_transactions, 2000, {"queue": "pgmq", "sender": by_sql})
    return Benchmark("publish-one-options", trials, [Row(title, title, ("pgmq, with none",)) for title in senders])


_TARGETS = {"floor": 1.2, "goal": 2}
BENCHMARKS = [
    *(
        _joining(name, title, ours, theirs, count, size, _TARGETS)
        for route, how, ours, theirs in [
            ("", "in the caller's transaction", by_broker, by_sql),
            ("-flask", "through Flask-SQLAlchemy", *_both(by_flask)),
            ("-sql", "from SQL", partial(by_sql, sql=_PUBLISH), by_sql),
        ]
        for name, title, count, size in _sizes(route, f"One publish {how}", 3000, 500)
    ),
    _joining("-each", "One publish in each of the caller's transactions", by_broker, by_sql, 1500, per_transaction=1),
    _joining(
        "-psycopg", "One publish through psycopg 3", *(partial(each, driver="psycopg") for each in (by_broker, by_sql))
    ),
    _joining("-django", "One publish through Django", *_both(by_django)),
    _joining(
        "-trigger",
        "An INSERT whose trigger publishes",
        partial(by_trigger, call="wsqueue.publish('default', 'trade', NEW.payload)"),
        partial(by_trigger, call="pgmq.send('bench', NEW.payload)"),
    ),
    _options(),
    *(_joining(f"-of-{n}", f"publish_many of {n} messages", *_both(by_batches), 1000 * n, batch=n) for n in (2, 15)),
    *itertools.starmap(_committing, _sizes("-commit", "One publish with its own commit", 2000, 500)),
    *itertools.starmap(_first, _sizes("-first", "The first publish on a new connection", 100, 100)),
    *itertools.starmap(_from_handler, _sizes("-handler", "A handler that publishes", 5000, 1500)),
]
