"""An idle consumer's claim takes a short cut and does not wait for the disk. Neither may change what is delivered."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest

from tests.messaging.conftest import drain, fail, holds_durably, reaches
from tests.support import eventually
from tests.support.cluster import Cluster, answers
from wsqueue import Broker, Consumer, Message, Reject

ME, OTHER = 2**20, 2**21


class Quiet:
    """A queue that has had messages of two priorities, and a consumer that only the test acts for."""

    def __init__(self, broker, dsn, server, schema, ordered):
        self.broker, self.dsn, self.server, self.schema, self.ordered = broker, dsn, server, schema, ordered
        broker.publish_many([Message("t", 0), Message("t", 0, priority=1)])
        drain(broker)
        self.register(ME)

    def sql(self, text):
        return self.server.sql(text.replace("wsqueue.", f"{self.schema}."))

    def register(self, me):
        self.sql(f"SELECT wsqueue.register_consumer({me}, 'default', 'c', 4, {self.ordered}, false, 3, 600, NULL)")

    def publish(self, count=1, **options):
        return [self.broker.publish("t", "x" * 100, **options) for _ in range(count)]

    def claim(self, phase, demand="(4,4,4,4,1000,,)", me=ME, commit=False):
        """The rows taken, and whether that took the long way."""
        with closing(psycopg2.connect(self.dsn)) as conn, conn.cursor() as cursor:
            cursor.execute(
                f"SET track_functions = 'pl'; SELECT taken FROM {self.schema}.ack_and_claim({me}, 'default', 1, 0,"
                f" '{phase}', true, '{{}}', '{{}}', '{{}}', NULL, NULL, NULL, '{demand}', 1, NULL)"
            )
            [taken] = cursor.fetchone()
            cursor.execute(f"SELECT pg_stat_get_xact_function_calls('{self.schema}.claim'::regproc) IS NOT NULL")
            [long_way] = cursor.fetchone()
            conn.commit() if commit else conn.rollback()
        return taken or [], long_way


@pytest.fixture(params=[False, True], ids=["unordered", "ordered"])
def quiet(request, broker, dsn, server, schema):
    return Quiet(broker, dsn, server, schema, request.param)


@pytest.mark.parametrize("options", [{}, {"key": "k"}, {"priority": 1}])
@pytest.mark.parametrize("count", [1, 4])
def test_a_few_messages_take_the_short_cut(quiet, count, options):
    ids = quiet.publish(count, **options)
    assert quiet.claim("waking") == (ids, False)
    assert quiet.claim("running") == (ids, True)


def reject(message):
    raise Reject


def more_than_wanted(quiet):
    quiet.publish(5)


def more_bytes_than_wanted(quiet):
    quiet.broker.publish_many(Message("t", "x" * 600) for _ in range(2))


def two_priorities_in_a_line(quiet):
    quiet.publish(key="k", priority=1), quiet.publish(key="k")


def a_priority_without_a_floor(quiet):
    quiet.publish(priority=7)


def a_block(quiet):
    quiet.broker.publish_many(Message("t", n) for n in range(16))


def a_tenant_in_the_line(quiet):
    quiet.publish(key="k", tenant="a"), quiet.publish(key="k")


def behind_a_retry(quiet):
    quiet.publish(2, key="k")
    quiet.broker.process("default", fail)
    quiet.sql("UPDATE wsqueue.message SET due = now() + '1 hour' WHERE state = 'retry'")


def behind_a_dead_letter(quiet):
    quiet.publish(2, key="k")
    quiet.broker.process("default", reject)


def behind_another_consumer(quiet):
    quiet.register(OTHER)
    quiet.publish(key="k")
    quiet.claim("running", me=OTHER, commit=True)
    quiet.publish(key="k")


def behind_parked_messages(quiet):
    quiet.publish(3, key="k")
    quiet.broker.process("default", reject)
    drain(quiet.broker)
    quiet.broker.redrive("default")


def behind_an_urgent_one_that_is_due(quiet):
    quiet.publish(delay=600), quiet.publish(priority=1)
    quiet.sql("UPDATE wsqueue.message SET due = now() WHERE state = 'delayed'")


def a_suspect(quiet):
    quiet.publish(2)
    quiet.sql("UPDATE wsqueue.message SET crashes = 2")


def paused(quiet):
    quiet.publish()
    quiet.broker.pause("default")


@pytest.mark.parametrize(
    "obstacle",
    [
        *(more_than_wanted, more_bytes_than_wanted, two_priorities_in_a_line, a_priority_without_a_floor, a_block),
        *(a_tenant_in_the_line, behind_a_retry, behind_a_dead_letter, behind_another_consumer, a_suspect, paused),
        behind_an_urgent_one_that_is_due,
    ],
)
def test_anything_else_takes_the_long_way(quiet, obstacle):
    obstacle(quiet)
    assert quiet.claim("waking") == quiet.claim("running")


def test_a_line_with_parked_messages_is_taken_from_its_start(broker, dsn, server, schema):
    quiet = Quiet(broker, dsn, server, schema, ordered=False)
    behind_parked_messages(quiet)
    assert quiet.sql("SELECT count(*) FROM wsqueue.message WHERE state = 'parked'") == [(1,)]
    quiet.publish(key="k")
    assert quiet.claim("waking") == ([3, 4, 5, 6], True)


def test_a_publisher_that_commits_under_the_floors_during_the_claim_keeps_its_order(quiet, pause_in):
    with closing(psycopg2.connect(quiet.dsn)) as slow, ThreadPoolExecutor(1) as pool:
        quiet.broker.publish("t", "first", key="k", conn=slow)
        quiet.sql("SELECT wsqueue.raise_floors(wsqueue.open_queue('default'), '{}')")
        with pause_in("claim_all") as claim_waits:
            claim = pool.submit(quiet.claim, "waking")
            claim_waits()
            slow.commit()
            quiet.publish(key="k")
        assert claim.result() == ([], True)


def test_a_cap_on_tenants_takes_the_long_way(quiet):
    quiet.publish(3)
    assert quiet.claim("waking", "(4,4,4,4,1000,1,)") == quiet.claim("running", "(4,4,4,4,1000,1,)")


@pytest.mark.parametrize("flushed", [True, False])
def test_a_crash_of_the_server_costs_a_consumer_its_lease_only_before_the_flush(monkeypatch, flushed):
    """The server is set to write nothing by itself in the meantime."""
    if not flushed:
        monkeypatch.setattr("wsqueue.messaging.consumer.dispatcher.FLUSH_AFTER", 60)
    release, calls = threading.Event(), []

    def handler(message):
        calls.append(message.id)
        release.wait(60)
        message.conn.cursor().execute("INSERT INTO effect VALUES (%s)", [message.id])

    with Cluster(autovacuum="off") as cluster, Broker(cluster.dsn) as broker:
        broker.publish("t", 1)
        cluster.sql("CREATE TABLE effect (id bigint)")
        [(writer,)] = cluster.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
        os.kill(writer, signal.SIGSTOP)
        with Consumer(broker, "default", handler, concurrency=1, poll_interval=60, backoff=0) as consumer:
            holds_durably(consumer) if flushed else eventually(lambda: calls)
            os.kill(writer, signal.SIGKILL)  # which makes the server end all its processes, and recover
            eventually(
                lambda: answers(cluster.dsn) and not cluster.sql(f"SELECT FROM pg_stat_activity WHERE pid = {writer}")
            )
            release.set()
            reaches(broker, handled=1)
        assert cluster.sql("SELECT id FROM effect") == [(1,)]
    assert (len(calls), consumer.stats()["leases_lost"]) == ((1, 0) if flushed else (2, 1))
