"""The database reads a few rows for each message, whatever its statistics say and whatever vacuum cannot remove."""

from contextlib import closing

import psycopg2
import pytest

from tests.messaging.conftest import reaches
from tests.support import eventually
from wsqueue import Broker, Consumer, Message, Retry

COUNT = 12_000

WORKLOADS = {
    "plain": lambda n: {},
    "hot keys": lambda n: {"key": n % 5},
    "priorities and keys": lambda n: {"key": n if n % 2 else None, "priority": n % 3},
    "retries": lambda n: {"metadata": {"retry": True} if n % 10 == 0 else None},
}


def entries_read(server, schema, workload, *, analysed_empty=False, **options):
    """Index entries and rows that the consumer's statements read, for each message."""
    retried = set()

    def handler(message):
        if message.metadata and message.id not in retried:
            retried.add(message.id)
            raise Retry(0)

    with Broker(f"{server.dsn}?application_name={schema}", schema=schema) as broker:
        broker.migrate()
        server.sql(f"ALTER TABLE {schema}.message SET (autovacuum_enabled = off)")
        if analysed_empty:
            broker.publish("t", 0)
            broker.purge("default")
            server.sql(f"VACUUM ANALYZE {schema}.message")
        broker.publish_many(Message("t", n, **WORKLOADS[workload](n)) for n in range(COUNT))
        with Consumer(broker, "default", handler, **options) as consumer:
            eventually(lambda: consumer.stats()["handled"] == COUNT, timeout=60)
        reaches(broker, handled=COUNT)

    def counted():  # a backend reports its counts as it ends
        if server.sql("SELECT 1 FROM pg_stat_activity WHERE application_name = %s", [schema]):
            return None
        [(all_deleted, read)] = server.sql(
            "SELECT n_tup_del = n_tup_ins AND n_tup_ins > 1, seq_tup_read"
            " + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid)"
            f" FROM pg_stat_user_tables t WHERE relid = '{schema}.message'::regclass"
        )
        return all_deleted and read

    return eventually(counted) / COUNT


@pytest.mark.parametrize("workload", WORKLOADS)
def test_statistics_from_an_empty_table_do_no_harm(server, schema, workload, storage):
    assert entries_read(server, schema, workload, analysed_empty=True) < 60


@pytest.mark.parametrize("ordered", [False, True])
def test_an_old_transaction_does_not_make_claims_wade_through_deleted_rows(
    server, schema, monkeypatch, ordered, storage
):
    monkeypatch.setattr(
        "wsqueue.messaging.consumer.prefetch.MAX_CLAIM", 50
    )  # 240 claims, each past 6,000 rows without a floor
    with closing(psycopg2.connect(server.dsn)) as old:
        old.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
        assert entries_read(server, schema, "plain", ordered=ordered) < 60
