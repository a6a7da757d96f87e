"""Publishers that commit at an awkward moment, and costs that an old transaction adds."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest

from tests.messaging.conftest import drain, fail, payloads, reaches
from wsqueue import Consumer, Message
from wsqueue.messaging.row import RecordList, make_record


@pytest.fixture
def conn(dsn, broker):
    broker.migrate()
    with closing(psycopg2.connect(dsn)) as conn:
        yield conn


@pytest.fixture
def backup(dsn, broker):
    """An old transaction, which keeps every row that is deleted after its start."""
    broker.migrate()
    with closing(psycopg2.connect(dsn)) as conn:
        conn.set_session(isolation_level="REPEATABLE READ")
        conn.cursor().execute("SELECT 1")
        yield


def store_as_an_ingest(broker, *items):
    """Stores messages of one key in one batch. None stands for a dead letter."""
    records = [make_record(str(item or 0), False, "t", "k", None, error=None if item else "bad") for item in items]
    arguments, values = broker.publisher.arguments("default", RecordList(records), brief=True)
    broker.database.query(f"SELECT wsqueue.store({arguments})", values)


def index_entries_read(conn, index, sql):
    """How many entries of the index the statement reads. It is committed."""
    with conn, conn.cursor() as cursor:
        counter = f"SELECT pg_stat_get_xact_tuples_returned('{index}'::regclass)"
        cursor.execute(counter)
        [before] = cursor.fetchone()
        cursor.execute(f"{sql}; {counter}")
        return cursor.fetchone()[0] - before


def test_a_new_consumer_does_not_forget_an_open_publisher(broker, conn):
    broker.publish("t", "late", conn=conn)
    for _ in range(2):  # each drain is a new consumer, and claims often enough to raise the floors
        broker.publish_many(Message("t", n) for n in range(150))
        assert len(drain(broker)) == 150
    conn.commit()
    assert payloads(drain(broker)) == ["late"]


def test_an_urgent_message_keeps_the_order_of_a_publish_that_commits_after_its_search(broker, conn):
    broker.publish_many(Message("t", "first", key="k") for _ in range(20))
    broker.publish_many((Message("late", n, key="k") for n in range(20)), conn=conn)
    broker.publish("late", 20, key="k", conn=conn)
    broker.publish("t", "urgent", key="k", priority=-1)
    broker.process("default", lambda message: None, limit=1)
    conn.commit()
    assert [message.payload for message in drain(broker) if message.type == "late"] == list(range(21))


def test_an_ordered_queue_ignores_the_priorities_of_a_publish_that_commits_during_a_claim(broker, pause_in, inbox):
    consumer = Consumer(broker, "default", inbox, ordered=True)
    try:
        with pause_in("ready_priorities") as claim_waits:
            consumer.start()
            claim_waits()
            broker.publish_many([Message("t", 1), Message("t", 2, priority=-1)])
        assert inbox.payloads(2) == [1, 2]
    finally:
        consumer.stop()


def test_a_dead_letter_that_commits_during_a_claim_holds_its_line(broker, pause_in):
    with ThreadPoolExecutor(1) as pool:
        with pause_in("choose") as claim_waits:
            got = pool.submit(drain, broker)
            claim_waits()
            store_as_an_ingest(broker, None, 1)
        assert payloads(got.result()) == []


def test_a_dead_letter_of_an_ingest_does_not_hold_the_messages_before_it(broker):
    store_as_an_ingest(broker, 1, 2, None, 3)
    assert payloads(drain(broker)) == [1, 2]


def test_nor_does_it_when_they_were_parked_behind_a_retry_and_a_later_one_is_urgent(broker):
    store_as_an_ingest(broker, 1, 2, 3, None)
    broker.publish("t", 4, key="k", priority=-1)
    broker.process("default", fail, limit=9)
    assert broker.retry_now("default", [1]) == 1
    assert payloads(drain(broker)) == [1, 2, 3]


def test_a_lost_receipt_is_noticed_when_its_entry_is_settled_in_the_same_call(broker, server, schema):
    """The claim was settled in the client, the first message then committed, and a failover lost that commit."""
    broker.publish_many(Message("t", n) for n in range(16))
    server.sql(f"SELECT {schema}.register_consumer(1048576, 'default', 'c', 1, false, false, 3, 15, NULL)")
    call = f"SELECT status, taken FROM {schema}.ack_and_claim(1048576, 'default', {{}}, 1, NULL)"
    claim = "1, 0, 'running', true, '{}', '{}', '{}', NULL, NULL, NULL, '(16,1,16,16,1000000,,)'"
    assert server.sql(call.format(claim)) == [(None, [-1])]
    settled = f"""'[{{"entry": -1, "unfinished": {list(range(1, 17))}, "committed": []}}]'"""
    server.sql(call.format(f"2, 1, 'leaving', true, '{{}}', '{{}}', '{{1}}', NULL, {settled}, NULL, '(0,0,0,0,0,,)'"))
    assert payloads(drain(broker)) == list(range(16))


@pytest.mark.parametrize("cause", ["a publisher ends", "a retry"])
def test_claims_do_not_read_again_what_an_old_transaction_keeps(
    broker, server, schema, conn, backup, monkeypatch, cause
):
    monkeypatch.setattr("wsqueue.messaging.batches.MIN_BLOCK", 10**9)
    if cause == "a retry":
        store_as_an_ingest(broker, None)
    else:
        broker.publish("t", 0, queue="other", conn=conn)
    broker.publish_many(Message("t", n) for n in range(10_000))
    with Consumer(broker, "default", lambda message: None):
        reaches(broker, handled=10_000)
    conn.commit()
    server.sql(f"SELECT {schema}.register_consumer(1048576, 'default', 'c', 1, false, false, 3, 15, NULL)")
    server.sql(f"UPDATE {schema}.message SET state = 'retry' WHERE state = 'dead'")
    failure = """'[{"id": 1, "attempts": 1, "deferrals": 0, "delay": 0, "error": "again"}]'"""
    reads = [
        index_entries_read(
            conn,
            f"{schema}.message_ready",
            f"SELECT {schema}.ack_and_claim(1048576, 'default', {turn}, 0, 'running', true, '{{}}', '{{}}', '{{}}',"
            f" {failure}, NULL, NULL, '(4,4,4,4,1000000,,)', 1, NULL)",
        )
        for turn in range(1, 7)
    ]
    assert max(reads[2:]) < 2000, reads


def test_upkeep_does_not_read_again_the_expired_dedupe_ids_that_an_old_transaction_keeps(server, schema, conn, dsn):
    server.sql(f"INSERT INTO {schema}.dedupe SELECT 'q', n, now() - interval '1 h' FROM generate_series(1, 5000) n")
    with closing(psycopg2.connect(dsn)) as old:
        old.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        [(reached,)] = server.sql(f"SELECT reached FROM {schema}.expire_dedupe_ids(NULL)")
        afresh, going_on = (
            index_entries_read(conn, f"{schema}.dedupe_expires", f"SELECT {schema}.expire_dedupe_ids({since})")
            for since in ("NULL", f"'{reached}'")
        )
    assert afresh >= 5000 and going_on < 10
