"""Publishing in a pipeline, in a two-phase transaction, and under a role that each transaction takes."""

import doctest
from contextlib import closing, nullcontext

import psycopg
import psycopg2
import pytest

from tests.support import eventually
from tests.support.cluster import Cluster
from tests.support.docs import blocks
from tests.support.pgbouncer import PgBouncer
from wsqueue import Broker, Consumer, Message, TransactionError
from wsqueue.messaging import publisher
from wsqueue.postgres.dsn import Dsn


def payloads(broker, queue="default"):
    return [message.payload for message in broker.peek(queue, 100)]


@pytest.mark.parametrize("mode", ["autocommit", "implicit", "block"])
def test_publishing_in_a_pipeline(broker, dsn, monkeypatch, mode):
    def failing():
        yield from (Message("t", "lost") for _ in range(6))
        raise ZeroDivisionError

    monkeypatch.setattr(publisher, "CHUNK_MESSAGES", 2)
    with (
        psycopg.connect(dsn, autocommit=mode != "implicit") as conn,
        conn.pipeline(),
        conn.transaction() if mode == "block" else nullcontext(),
    ):
        mine = conn.execute("SELECT 7")
        first = broker.publish("t", "a; '%s' --", conn=conn)
        conn.execute("SELECT 8")
        assert broker.publish_many([Message("t", n) for n in range(5)], conn=conn) == 5
        with pytest.raises(ZeroDivisionError):
            broker.publish_many(failing(), conn=conn)
        assert mine.fetchone() == (7,)
        assert bool(payloads(broker)) == (mode == "autocommit")
    assert payloads(broker) == ["a; '%s' --", 0, 1, 2, 3, 4] and broker.peek()[0].id == first


def test_a_pipeline_with_queued_statements_is_not_taken_for_a_transaction(dsn, schema):
    with Broker(dsn, schema=schema, require_transaction=True) as broker, psycopg.connect(dsn, autocommit=True) as conn:
        with conn.pipeline(), pytest.raises(TransactionError):
            conn.execute("SELECT 1")
            broker.publish("t", 1, conn=conn)
        assert payloads(broker) == []


def test_the_manuals_two_phase_commit():
    *before, commit = doctest.DocTestParser().get_examples(blocks("publishing.rst", "pycon")[0])
    with Cluster(max_prepared_transactions=1) as cluster, closing(psycopg2.connect(cluster.dsn)) as conn:
        names = {"Broker": Broker, "dsn": cluster.dsn, "conn": conn}
        exec("".join(each.source for each in before), names)
        with names["quiet"] as broker:
            assert cluster.sql("SELECT 1 FROM pg_prepared_xacts") and payloads(broker, "orders") == []
            exec(commit.source, names)
            assert payloads(broker, "orders") == [{"id": 9}]


def test_a_role_is_taken_for_each_transaction_and_does_not_stay_in_a_poolers_session(cluster):
    def handle(message):
        with message.conn.cursor() as cursor:
            cursor.execute("SELECT current_user::text")
            seen.append(cursor.fetchone()[0])
            cursor.execute("RESET ROLE")
        broker.publish("t", 0, queue="next")

    role, seen = "the shop's 100%", []
    cluster.sql(f'CREATE ROLE "{role}"; CREATE ROLE login LOGIN NOINHERIT IN ROLE "{role}"')
    cluster.sql(f'GRANT CREATE ON DATABASE postgres TO "{role}"')
    with PgBouncer(cluster, user="login") as pooler, Broker(Dsn(pooler.dsn, role=role)) as broker:
        with broker.transaction("serializable"):
            broker.publish("t", 0)
        broker.publish_many(Message("t", n) for n in range(2001))
        broker.purge("default")
        broker.publish("t", 1)
        with Consumer(broker, "default", handle):
            eventually(lambda: broker.stats()["handled"])
        assert seen == [role] and payloads(broker, "next") == [0]
        with closing(psycopg2.connect(pooler.dsn)) as other, other.cursor() as cursor:
            cursor.execute("SELECT current_user::text")
            assert cursor.fetchone() == ("login",)
    assert cluster.sql("SELECT pg_get_userbyid(nspowner)::text FROM pg_namespace WHERE nspname = 'wsqueue'") == [
        (role,)
    ]
