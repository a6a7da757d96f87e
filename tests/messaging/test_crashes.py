"""A message that kills its process becomes a dead letter. No other does, and suspects hold nobody up."""

import threading
import time
from contextlib import ExitStack

import pytest

from tests.messaging.conftest import reaches
from tests.support import eventually
from tests.support.proxy import Proxy
from wsqueue import Broker, CallQueue, Consumer, Limit, Message, RateLimiter, RatePool
from wsqueue.messaging.consumer import quarantine


@pytest.fixture
def deaths(server, schema):
    """Read or set the crash counts of the waiting messages."""

    def deaths(count=None, queue="default"):
        if count is not None:
            server.sql(f"UPDATE {schema}.message SET crashes = %s WHERE queue = %s", [count, queue])
        return [n for (n,) in server.sql(f"SELECT crashes FROM {schema}.message WHERE queue = %s", [queue])]

    return deaths


@pytest.fixture
def evict(server, schema):
    """Do to a queue's consumers what a peer does when they have died."""

    def evict(queue="default"):
        server.sql(f"SELECT {schema}.evict(c, NOT stopping) FROM {schema}.consumers(%s) c", [queue])

    return evict


@pytest.fixture
def isolated(server, schema):
    return lambda: server.sql(f"SELECT isolated FROM {schema}.consumer WHERE isolated IS NOT NULL")


class Gate:
    """A handler that says when it has begun, and returns when it is let go."""

    def __init__(self):
        self.begun, self.open = threading.Event(), threading.Event()

    def __call__(self, message):
        self.begun.set()
        self.open.wait(60)


@pytest.mark.parametrize("batch_size", [None, 20])
def test_a_message_that_kills_its_process_is_a_dead_letter_and_its_neighbours_are_not(
    broker, dsn, schema, spawn, batch_size
):
    broker.publish_many(Message("t", n) for n in range(300))
    program = f"""
        import os, sys, time, wsqueue
        broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2])
        def handler(given):
            time.sleep(0.002)
            if any(message.payload == 150 for message in (given if {batch_size} else [given])):
                os.kill(os.getpid(), 9)
        with wsqueue.Consumer(broker, "default", handler, batch_size={batch_size}, lease=2):
            while broker.stats("default")["handled"] < 299 or not broker.stats("default")["dead"]:
                time.sleep(0.05)
    """
    assert [spawn(program, dsn, schema).wait(60) for _ in range(4)] == [-9, -9, -9, 0]
    [letter] = broker.dead_letters("default")
    assert letter.payload == 150 and letter.error.startswith("Crashed")


def test_a_suspect_is_not_blamed_for_what_another_queue_does_to_its_process(broker, dsn, schema, spawn, deaths):
    broker.publish("healthy", 0)
    deaths(2)
    child = spawn(
        """
        import os, sys, time, wsqueue
        broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2])
        wsqueue.run(
            wsqueue.Consumer(broker, "default", lambda message: (print("begun"), time.sleep(60)), lease=2),
            wsqueue.Consumer(broker, "other", lambda message: os.kill(os.getpid(), 9)),
        )
        """,
        *(dsn, schema),
    )
    assert child.line() == "begun"
    broker.publish("poison", 0, queue="other")
    assert child.wait(30) == -9
    assert eventually(lambda: broker.process("default", lambda message: None)) == 1


def test_a_suspect_has_no_proof_while_a_handler_that_timed_out_runs_on(broker, deaths, isolated):
    stuck, suspect = Gate(), Gate()
    broker.publish("t", 0, queue="other")
    with Consumer(broker, "other", stuck, handler_timeout=0.05, max_attempts=1):
        reaches(broker, "other", dead=1)
        broker.publish("t", 0)
        deaths(2)
        with Consumer(broker, "default", suspect):
            assert suspect.begun.wait(20) and not isolated()
            stuck.open.set(), suspect.open.set()


@pytest.mark.parametrize("count", [1, 2])
def test_suspects_short_of_max_crashes_run_side_by_side_and_beside_all_else(broker, deaths, inbox, count):
    together, release = threading.Barrier(4, timeout=20), threading.Event()
    broker.publish_many(Message("t", n) for n in range(3))
    deaths(count)

    def handler(message):
        inbox(message) if message.type == "healthy" else (together.wait(), release.wait(60))

    with Consumer(broker, "default", handler), Consumer(broker, "other", handler):
        together.wait()
        for queue in ("default", "other"):
            broker.publish("healthy", queue, queue=queue)
            assert inbox.payloads(1) == [queue]
        release.set()


def test_after_max_crashes_a_suspect_gets_the_whole_process(broker, deaths):
    running, most = [], []

    def handler(message):
        running.append(message)
        time.sleep(0.02)
        if message.type == "suspect":
            most.append(len(running))
        running.remove(message)

    for queue in "ab":
        broker.publish_many((Message("suspect", n) for n in range(5)), queue=queue)
        deaths(3, queue)
    broker.publish_many((Message("t", n) for n in range(100)), queue="busy")
    with ExitStack() as consumers:
        for queue in ("busy", "a", "b"):
            consumers.enter_context(Consumer(broker, queue, handler))
        for queue, count in (("a", 5), ("b", 5), ("busy", 100)):
            reaches(broker, queue, handled=count)
    assert most == [1] * 10


def test_a_suspect_keeps_the_process_only_for_a_time_and_then_loses_its_proof(
    broker, deaths, isolated, inbox, monkeypatch
):
    monkeypatch.setattr(quarantine, "DEMAND_TIME", 1)
    suspect = Gate()
    broker.publish("t", 0)
    deaths(3)
    with Consumer(broker, "default", suspect), Consumer(broker, "other", lambda message: inbox(isolated())):
        assert suspect.begun.wait(20) and isolated()
        broker.publish("t", 0, queue="other")
        assert inbox.get() == []
        suspect.open.set()


def test_a_consumer_goes_on_after_losing_its_lease_during_a_last_chance(broker, deaths, evict, inbox):
    release = threading.Event()
    broker.publish("t", 1)
    deaths(2)
    with Consumer(broker, "default", lambda message: (inbox(message), release.wait(60))) as consumer:
        assert inbox.payloads(1) == [1]
        evict()
        eventually(lambda: consumer.stats()["leases_lost"])
        release.set()
        broker.publish("t", 2)
        assert inbox.payloads(1) == [2]
    assert broker.stats()["dead"] == 1


def test_a_consumer_that_was_only_cut_off_takes_the_blame_back(broker, server, schema, deaths, evict):
    handler = Gate()
    broker.publish("t", 1)
    deaths(2)
    with (
        Proxy(server.port) as proxy,
        Broker(server.dsn_at(proxy.port), schema=schema) as proxied,
        Consumer(proxied, "default", handler) as consumer,
    ):
        assert handler.begun.wait(20)
        proxy.refuse(), proxy.cut()
        eventually(lambda: consumer.latest_run.dispatcher.claims.lease.in_doubt)
        evict()
        assert broker.stats()["dead"] == 1
        proxy.accept(), handler.open.set()
        reaches(broker, dead=0, handled=1)


def test_a_stop_that_times_out_is_no_crash(broker, dsn, schema, spawn, deaths):
    broker.publish("t", 0)
    deaths(2)
    child = spawn(
        """
        import os, sys, time, wsqueue
        broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2])
        consumer = wsqueue.Consumer(broker, "default", lambda message: (print("begun"), time.sleep(60)), lease=2)
        consumer.start()
        input()
        print(consumer.stop(1))
        os._exit(0)
        """,
        *(dsn, schema),
    )
    assert child.line() == "begun"
    child.tell()
    assert child.finish() == ["False"]
    seen = []
    eventually(lambda: broker.process("default", lambda message: seen.extend(deaths())))
    assert seen == [2]


@pytest.mark.parametrize("shared", [False, True])
def test_a_stop_ends_a_wait_in_a_limiter_and_releases_the_message(broker, shared):
    pools, queues = {"api": RatePool(Limit(1, per=3600))}, {"calls": CallQueue("api")}
    broker.publish_many(Message("t", n, key="k") for n in range(3))
    with RateLimiter(pools, queues, broker=broker if shared else None) as limiter:
        consumer = Consumer(broker, "default", lambda message: limiter.run(dict, "calls")).start()
        eventually(lambda: consumer.stats()["handled"] and limiter.stats()["waiting"])
        assert consumer.stop(20)
    assert [(message.state, message.attempts) for message in broker.peek()] == [("ready", 0)] * 2
