"""Delayed messages with a name, and the actions that join a caller's transaction."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest

from tests.messaging.conftest import drain, fail, payloads
from tests.support import eventually
from wsqueue import Reject, TransactionError


def test_a_name_debounces_within_its_queue_until_it_is_cancelled(broker):
    for n in range(3):
        broker.publish("t", n, delay=600, name="reindex:7")
    broker.publish("t", "another name", delay=600, name="reindex:8")
    broker.publish("t", "another queue", delay=600, name="reindex:7", queue="other")
    assert payloads(broker.peek()) == [2, "another name", "another queue"]
    assert [broker.cancel("default", name) for name in ("reindex:7", "reindex:7", "unknown")] == [True, False, False]
    broker.publish("t", "now", name="reindex:8")
    assert payloads(broker.peek()) == ["another queue", "now"]


def test_once_due_it_is_ordinary(broker):
    first = broker.publish("t", 1, delay=600, name="n")
    broker.retry_now("default", [first])
    assert not broker.cancel("default", "n")
    broker.publish("t", 2, delay=0.001, name="n")
    eventually(lambda: broker.stats()["ready"] == 2)
    broker.publish("t", 3, delay=600, name="n")
    assert payloads(drain(broker)) == [1, 2]


def test_a_duplicate_replaces_nothing(broker):
    assert broker.publish("t", 1, delay=600, name="n", dedupe_id="x")
    assert broker.publish("t", 2, delay=600, name="n", dedupe_id="x") is None
    assert payloads(broker.peek()) == [1]


def test_publishers_of_one_name_at_the_same_time_leave_one_message(broker):
    broker.migrate()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: broker.publish("t", n, delay=600, name="n"), range(60)))
    assert len(broker.peek()) == 1


@pytest.mark.parametrize("commit", [False, True])
def test_an_open_cancel_holds_up_only_its_own_message(broker, dsn, commit):
    broker.publish("t", "named", delay=3, name="n")  # time enough to cancel it on a machine that stalls
    with closing(psycopg2.connect(dsn)) as conn:
        assert broker.cancel("default", "n", conn=conn)
        broker.publish("t", "other", delay=0.001)
        eventually(lambda: broker.stats()["ready"] == 2)
        assert payloads(drain(broker)) == ["other"]
        conn.commit() if commit else conn.rollback()
    assert payloads(drain(broker)) == ([] if commit else ["named"])


def test_sql_names_and_cancels_too(broker, server, schema):
    broker.migrate()
    for n in "12":
        server.sql(f"SELECT {schema}.publish('default', 't', %s, delay => '1 hour', name => 'n')", [n])
    assert payloads(broker.peek()) == [2]
    assert server.sql(f"SELECT {schema}.cancel('default', 'n')") == [(True,)]


def test_actions_join_the_callers_transaction_or_refuse(broker):
    def reject(message):
        raise Reject

    def act():
        return broker.redrive("default"), broker.retry_now("default", [failed]), broker.discard("default", [waiting])

    broker.publish("t", "dead")
    broker.process("default", reject)
    failed = broker.publish("t", "failed")
    broker.process("default", fail)
    broker.database.query("UPDATE wsqueue.message SET due = due + '1 hour' WHERE state = 'retry'")
    waiting = broker.publish("t", "waiting", delay=600)
    with pytest.raises(KeyError), broker.transaction():
        assert act() == (1, 1, 1)
        raise KeyError
    with broker.transaction("serializable"), pytest.raises(TransactionError, match="redrive can join only"):
        act()
    assert [broker.stats()[name] for name in ("ready", "delayed", "dead")] == [0, 2, 1]
    with broker.transaction() as conn, conn.cursor() as cursor:
        act()
        cursor.execute("SHOW enable_hashjoin")
        assert cursor.fetchone() == ("on",)
    assert payloads(drain(broker)) == ["dead", "failed"] and broker.peek() == []
