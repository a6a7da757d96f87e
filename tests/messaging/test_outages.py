"""An outage that all consumers share costs none its lease, and a failover loses only what was not replicated."""

import math
import threading
import time
from contextlib import ExitStack

import pytest

from tests.messaging.conftest import holds_durably, payloads, reaches
from tests.support import eventually
from tests.support.proxy import Proxy
from wsqueue import Broker, Consumer, Message
from wsqueue.messaging.consumer import dispatcher
from wsqueue.postgres.heartbeat import RECOVERY


class Failover:
    """A primary and its asynchronous replica, behind one address."""

    def __init__(self, stack, primary):
        self.primary = primary
        self.proxy = stack.enter_context(Proxy(primary.port))
        self.broker = stack.enter_context(Broker(primary.dsn_at(self.proxy.port)))
        self.broker.migrate()
        primary.sql("CREATE TABLE effect (n serial, value integer)")
        self.replica = stack.enter_context(primary.replica())
        self.promoted = stack.enter_context(Broker(self.replica.dsn))

    def stop_replicating(self):
        self.replica.catch_up(self.primary)
        self.replica.stop()

    def promote(self):
        self.primary.crash()
        self.replica.promote()

    def move_address(self):
        self.proxy.redirect(self.replica.port)

    def effects(self):
        return [value for (value,) in self.replica.sql("SELECT value FROM effect ORDER BY n")]


@pytest.fixture
def failover(cluster):
    with ExitStack() as stack:
        yield Failover(stack, cluster)


def write(message):
    message.conn.cursor().execute("INSERT INTO effect (value) VALUES (%s)", [message.payload])


@pytest.mark.parametrize("outage", ["network", "silent network", "crash", "promotion"])
def test_a_newcomer_evicts_nobody_who_is_alive_after_a_shared_outage(failover, inbox, outage):
    release, proxy, primary = threading.Event(), failover.proxy, failover.primary
    failover.broker.publish("t", 1)
    with Consumer(failover.broker, "default", lambda message: release.wait(60), lease=2) as holder:
        holds_durably(holder)
        failover.replica.catch_up(primary)
        proxy.freeze() if outage == "silent network" else (proxy.refuse(), proxy.cut())
        if outage == "crash":
            primary.crash(), primary.start()
        elif outage == "promotion":
            failover.promote(), failover.move_address()
        with Broker((failover.replica if outage == "promotion" else primary).dsn) as direct:
            eventually(lambda: not direct.stats()["consumers"])  # by the server's clock, the holder is dead
            with Consumer(direct, "default", inbox):
                time.sleep(1)  # the newcomer is the first to get through
                proxy.thaw(), proxy.accept()
                reaches(direct, consumers=2)
                release.set()
                reaches(direct, handled=1)
    assert inbox.empty() and holder.stats()["leases_lost"] == 0


def test_process_waits_for_a_consumer_that_only_looks_dead(broker, server, schema, inbox):
    """Its beat is an hour off, as after a step of the server's clock."""
    release = threading.Event()
    broker.publish("t", 1)
    with Consumer(broker, "default", lambda message: release.wait(60), lease=2) as holder:
        eventually(lambda: holder.stats()["running"])
        for step in ("-1 hour", "1 hour"):
            server.sql(f"UPDATE {schema}.consumer SET beat = now() + %s", [step])
            assert broker.process("default", inbox) == 0
        release.set()
    assert holder.stats()["leases_lost"] == 0


@pytest.mark.parametrize("by", ["a consumer", "process"])
def test_a_clock_that_was_set_back_does_not_spare_the_dead(broker, server, schema, inbox, by):
    message_id = broker.publish("t", 1)
    server.sql(
        f"SELECT {schema}.register_consumer(1048576, 'default', 'gone', 1, false, false, 3, 2, NULL);"
        f"UPDATE {schema}.consumer SET ids = '{{{message_id}}}', keys = '{{NULL}}', beat = now() + '1 day'"
    )
    if by == "process":
        eventually(lambda: broker.process("default", inbox), timeout=RECOVERY + 20)
    with Consumer(broker, "default", inbox):
        assert inbox.payloads(1) == [1]


@pytest.mark.parametrize("transactional", [False, True])
def test_a_claim_that_the_replica_never_saw_deletes_no_message_that_gets_its_id(failover, transactional):
    broker, release, seen = failover.broker, threading.Event(), []

    def handler(message):
        seen.append(message.id)
        release.wait(60)
        if transactional:
            write(message)

    broker.publish("t", 1)
    with Consumer(broker, "default", handler, backoff=0.05) as consumer:
        eventually(lambda: seen)
        failover.stop_replicating()
        broker.publish_many((Message("t", n) for n in range(40)), queue="lost")  # past the ids that were logged ahead
        reused = broker.publish("t", 2)
        eventually(lambda: reused in seen)
        failover.promote()
        new_ids = [failover.promoted.publish("t", n, queue="new") for n in range(60)]
        assert reused in new_ids
        failover.move_address(), release.set()
        reaches(failover.promoted, handled=1, running=0, ready=0, delayed=0)
        broker.publish("t", 3)
        reaches(failover.promoted, handled=2)
        assert consumer.running
    assert payloads(failover.promoted.peek("new", 100)) == list(range(60))
    assert failover.effects() == ([1, 3] if transactional else [])


@pytest.mark.parametrize("successor", [False, True])
def test_a_handlers_commit_that_the_replica_never_saw_is_made_again_and_in_order(failover, monkeypatch, successor):
    """The claim is replicated, and neither the commit nor any report that follows it."""
    monkeypatch.setattr(dispatcher, "FRESH_FOR", math.inf)  # the successor starts, however long the failover takes
    broker, turn, committed = failover.broker, threading.Semaphore(0), threading.Event()
    broker.publish_many(Message("t", n, key="k") for n in range(1 + successor))

    def handler(message):
        if not committed.is_set() or message.payload:
            turn.acquire(timeout=60)
        write(message)

    def lose_the_primary(event):
        if not committed.is_set():
            failover.promote(), failover.move_address()
            committed.set()

    consumer = Consumer(broker, "default", handler, backoff=0.05)
    consumer.events.subscribe(lose_the_primary, "message.handled")
    # The claim loop stands still meanwhile, as it does between two of its ticks.
    consumer.start()
    holds_durably(consumer)
    claims = consumer.latest_run.dispatcher.claims
    with consumer, pytest.MonkeyPatch.context() as patch:
        patch.setattr(claims, "collect_reports", lambda **options: None)
        failover.stop_replicating()
        turn.release(3)
        assert committed.wait(60)
        eventually(lambda: not successor or consumer.stats()["retried"] or consumer.stats()["handled"] == 2)
        patch.undo()
        reaches(failover.promoted, ready=0, running=0, delayed=0)
    assert failover.effects() == list(range(1 + successor))


def test_a_passing_internal_error_does_not_end_a_consumer(broker, server, schema, inbox):
    with Consumer(broker, "default", inbox, poll_interval=0.05) as consumer:
        server.sql(f"""
            CREATE FUNCTION {schema}.hiccup() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN RAISE 'no connection to spare' USING ERRCODE = 'XX000'; END $$;
            CREATE TRIGGER hiccup BEFORE UPDATE ON {schema}.consumer EXECUTE FUNCTION {schema}.hiccup()
        """)
        broker.publish("t", 1)
        eventually(lambda: not consumer.stats()["connected"])
        server.sql(f"DROP TRIGGER hiccup ON {schema}.consumer")
        assert inbox.payloads(1) == [1]
