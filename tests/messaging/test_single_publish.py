"""One message reaches the table by several routes, which must all do the same."""

from contextlib import closing
from datetime import timedelta
from enum import IntEnum
from uuid import UUID

import psycopg
import psycopg2
import pytest
from werkzeug.local import LocalProxy

from tests.messaging.conftest import drain, payloads
from tests.support.pgbouncer import PgBouncer
from wsqueue import Broker, Message
from wsqueue.messaging.publisher import PLAIN_INSERTS


class Urgency(IntEnum):
    HIGH = -(2**31)


AWKWARD = "it's 100% \\ $$ %s wsqueue. é"
MESSAGES = [
    {"type": AWKWARD, "payload": {"text": AWKWARD}},
    {"type": "t", "payload": b""},
    {"type": "t", "payload": "é'\\%s" * 2000, "key": AWKWARD, "tenant": AWKWARD, "metadata": {"m": AWKWARD}},
    {"type": "t", "payload": None, "priority": Urgency.HIGH, "schema_version": 0},
    {"type": "t", "payload": bytes(range(256)), "dedupe_id": AWKWARD},
]
FIELDS = ("type", "payload", "key", "tenant", "metadata", "priority", "schema_version", "dedupe_id")


@pytest.fixture(params=["psycopg2, new", "psycopg2, used", "psycopg, new", "psycopg, used"])
def theirs(request, broker, dsn):
    driver = psycopg2 if request.param.startswith("psycopg2") else psycopg
    with closing(driver.connect(dsn)) as conn:
        for _ in range(PLAIN_INSERTS if request.param.endswith("used") else 0):
            broker.publish("t", 0, conn=conn)
        conn.rollback()
        yield conn


def assert_stored(broker, queue, ids=None):
    found = broker.find(queue)
    assert [[getattr(each, name) for name in FIELDS] for each in found] == [
        [getattr(Message(**each), name) for name in FIELDS] for each in MESSAGES
    ]
    assert {each.state for each in found} == {"ready"}
    assert ids is None or ids == [each.id for each in found]


def test_an_applications_connection_stores_every_field(broker, theirs):
    ids = [broker.publish(**each, queue=AWKWARD, conn=theirs) for each in MESSAGES]
    theirs.commit()
    assert_stored(broker, AWKWARD, ids)


def test_a_connection_may_be_behind_a_proxy_that_has_no_weak_references(broker, theirs):
    ids = [broker.publish(**each, conn=LocalProxy(lambda: theirs)) for each in MESSAGES]
    theirs.commit()
    assert_stored(broker, "default", ids)


@pytest.mark.parametrize("count", [1, 3, 5, 20])
def test_a_key_that_is_set_later_is_stored_as_text_by_every_route(broker, count):
    messages = [Message("t", n) for n in range(count)]
    for n, message in enumerate(messages):
        message.key, message.dedupe_id = -n, UUID(int=n)
    assert broker.publish_many(messages) == count
    assert [(each.key, each.dedupe_id) for each in drain(broker)] == [(str(-n), str(UUID(int=n))) for n in range(count)]
    with pytest.raises(ValueError, match="tenant must have 1 to"):
        messages[0].tenant = ""


def test_a_long_payload_survives_a_connection_in_another_encoding(broker, dsn):
    with closing(psycopg2.connect(dsn, client_encoding="LATIN1")) as conn, conn:
        broker.publish("t", "é" * 5000, conn=conn)
    assert payloads(drain(broker)) == ["é" * 5000]


@pytest.mark.parametrize("driver", [psycopg2, psycopg])
def test_an_applications_connection_publishes_through_a_pooler_in_transaction_mode(broker, server, driver):
    count = 2 * PLAIN_INSERTS
    with PgBouncer(server, default_pool_size=1) as pooler, closing(driver.connect(pooler.dsn)) as conn:
        for n in range(count):
            broker.publish("t", n, conn=conn)
            conn.commit()
        cursor = conn.cursor()
        cursor.execute("SELECT count(*) FROM pg_prepared_statements")
        assert cursor.fetchone() == (0,)
    assert payloads(drain(broker)) == list(range(count))


def test_the_brokers_own_connection_and_a_stream_store_every_field(broker):
    assert_stored(broker, AWKWARD, [broker.publish(**each, queue=AWKWARD) for each in MESSAGES])
    stream = broker.stream(AWKWARD, retain=60)
    stream.subscribe("all")
    stream.subscribe("none", "other.#")
    assert_stored(broker, "all", [stream.publish(**each) for each in MESSAGES])
    assert stream.publish(**MESSAGES[-1]) is None and broker.find("none") == []
    for kept, queued in zip(stream.read(), broker.find("all"), strict=True):
        assert all(getattr(kept, name) == getattr(queued, name) for name in (*FIELDS, "id", "published_at"))


@pytest.mark.parametrize("first", range(1, len(MESSAGES)))
def test_a_few_messages_are_stored_in_order(broker, first):
    messages = [Message(**each) for each in MESSAGES]
    assert broker.publish_many(messages[:first]) == first
    assert broker.publish_many(messages[first:]) == len(messages) - first
    assert broker.publish_many(messages[-1:]) == 0
    assert_stored(broker, "default")


def test_a_few_delayed_messages_keep_their_order(broker):
    broker.publish_many([Message("t", n) for n in range(3)], delay=timedelta(microseconds=1))
    assert payloads(drain(broker)) == [0, 1, 2]


@pytest.mark.parametrize("notify", [True, False])
def test_a_publish_notifies_at_its_commit_unless_the_broker_is_quiet(dsn, schema, broker, theirs, notify):
    with Broker(dsn, schema=schema, notify=False) as quiet, psycopg.connect(dsn, autocommit=True) as listener:
        listener.execute(f"LISTEN {schema}")
        (broker if notify else quiet).publish("t", 1, queue="theirs", conn=theirs)
        theirs.commit()
        broker.publish("t", 1, queue="own")
        heard = [each.payload for each in listener.notifies(timeout=20, stop_after=1 + notify)]
    assert heard == ["queue:theirs"] * notify + ["queue:own"]


def test_a_transaction_that_publishes_to_many_queues_holds_few_locks(broker, dsn):
    with closing(psycopg2.connect(dsn)) as conn, conn.cursor() as cursor:
        for n in range(100):
            broker.publish("t", n, queue=f"q{n}", conn=conn)
        cursor.execute("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'")
        assert cursor.fetchone()[0] <= PLAIN_INSERTS + 1


def test_a_role_that_cannot_read_messages_publishes_on_any_connection(broker, server, schema, theirs):
    broker.migrate()
    server.sql(
        f"CREATE ROLE {schema}; GRANT USAGE ON SCHEMA {schema} TO {schema};"
        f" GRANT INSERT ON {schema}.message TO {schema}; GRANT USAGE ON SEQUENCE {schema}.message_seq TO {schema}"
    )
    theirs.cursor().execute(f"SET ROLE {schema}")
    published = broker.publish("t", 1, conn=theirs)
    theirs.commit()
    assert [message.id for message in drain(broker)] == [published]
