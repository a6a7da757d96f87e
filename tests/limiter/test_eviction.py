"""Whose slots and places in line are taken away, and whose are not. Each limiter stands for a process."""

import threading
import time
from contextlib import ExitStack

import pytest

from tests.limiter.test_limiter import HOUR, admitted, waiting
from tests.support import eventually
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from wsqueue import Broker, Limit, RatePool
from wsqueue.core import outage
from wsqueue.limiter.keys import digest
from wsqueue.limiter.postgres.store import LimiterStore
from wsqueue.postgres.heartbeat import RECOVERY

POOL = RatePool(Limit(2, per=HOUR), max_concurrency=1)


def shift_beats(broker, by):
    """What a long outage, or a step of the database's clock, makes of the beats so far."""
    broker.database.query("UPDATE wsqueue.limiter_demand SET beat = beat + %s::interval", [by])


def hold_a_slot_and_a_place(stack, limiter, in_thread):
    """Afterwards only a slot keeps others from the key "slot", and only a costly waiting call from the key "place"."""
    stack.enter_context(limiter.slot("q", key="slot"))
    limiter.run(int, "q", key="place")
    in_thread(limiter.run, pytest.fail, "q", key="place", cost=2)
    waiting(limiter, 1)


@pytest.mark.parametrize("fault", ["outage", "crash", "promotion"])
def test_a_newcomer_evicts_nobody_who_is_slow_to_come_back(make, in_thread, slow_database, monkeypatch, fault):
    monkeypatch.setattr(outage, "RECONNECT", lambda failures: 0.05)  # the test decides when the holder is back
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster())
        proxy = stack.enter_context(Proxy(cluster.port))
        holder = make(POOL, broker=stack.enter_context(Broker(cluster.dsn_at(proxy.port))))
        stack.callback(holder.close)
        hold_a_slot_and_a_place(stack, holder, in_thread)
        if fault == "promotion":
            replica = stack.enter_context(cluster.replica())
            replica.catch_up(cluster)
        proxy.refuse()
        proxy.cut()
        eventually(lambda: holder.stats()["unreachable"])
        if fault != "outage":
            cluster.crash()
        if fault == "promotion":
            replica.promote()
            proxy.redirect(replica.port)
            cluster = replica
        broker = stack.enter_context(Broker(cluster.start().dsn))
        shift_beats(broker, "-1 hour")

        newcomer = stack.enter_context(make(POOL, broker=broker))
        calls = [in_thread(newcomer.run, int, "q", key=key) for key in ("slot", "place")]
        waiting(newcomer, 2)
        time.sleep(RECOVERY - 1.5)
        proxy.accept()
        eventually(lambda: not holder.stats()["unreachable"])
        eventually(lambda: not newcomer._backends["api"]._state.watching)
        assert not any(call.done() for call in calls)


@pytest.mark.parametrize("step", ["-1 hour", "1 hour"], ids=["forward", "back"])
def test_a_step_of_the_clock_spares_the_living_and_not_the_dead(make, broker, in_thread, slow_database, step):
    living, newcomer = make(POOL, broker=broker), make(POOL, broker=broker)
    with ExitStack() as stack:
        hold_a_slot_and_a_place(stack, living, in_thread)
        broker.database.query(  # a killed process, with a slot for one key and a costly waiting call for another
            """
            INSERT INTO wsqueue.limiter_demand
            SELECT 'api', wsqueue.limiter_log('api', key), nextval('wsqueue.limiter_version'), 7, 1, running,
                   waiters::jsonb, '{"own": {}}', now(), 7
            FROM (VALUES (%s, 1, '[]'), (%s, 0, '[["q", 1, 0, {"": 2}, 0, 0, 9e18]]')) v (key, running, waiters)
            """,
            [digest("dead slot"), digest("dead place")],
        )
        shift_beats(broker, step)
        keys = "slot", "place", "dead slot", "dead place"
        assert [admitted(newcomer, key=key) for key in keys] == [0, 0, 0, 0]
        # Calls that never wait are enough: their process goes on watching between them.
        eventually(lambda: broker.database.query("SELECT FROM wsqueue.limiter_demand WHERE client = 7") == [], 10)
        assert [admitted(newcomer, key=key) for key in keys] == [0, 0, 2, 2]


def test_a_frozen_process_loses_its_place_long_before_its_slot(make, broker, in_thread, slow_database, monkeypatch):
    pool = RatePool(Limit(3, per=HOUR), max_concurrency=2)
    frozen, other = make(pool, broker=broker), make(pool, broker=broker)
    send, thawed = LimiterStore.sync, threading.Event()

    def sync(store, *arguments):
        if store is frozen._backends["api"]._store:
            thawed.wait(30)
        return send(store, *arguments)

    with frozen.slot("q"):
        in_thread(frozen.run, pytest.fail, "q", cost=3)
        waiting(frozen, 1)
        eventually(lambda: broker.database.query("SELECT presence FROM wsqueue.limiter_demand")[0][0])
        monkeypatch.setattr(LimiterStore, "sync", sync)
        with other.slot("q", timeout=10):
            assert admitted(other) == 0
        thawed.set()


def test_a_waiting_call_keeps_its_turn_when_the_clock_is_set_back(make, broker, in_thread, slow_database):
    early, late = (make(RatePool(Limit(1, per=HOUR)), broker=broker) for _ in "12")
    early.pause("api", HOUR)
    first = in_thread(early.run, lambda: "first", "q")
    waiting(early, 1)
    broker.database.query(
        "CREATE OR REPLACE FUNCTION wsqueue.limiter_now() RETURNS bigint LANGUAGE sql"
        " AS $$ SELECT (extract(epoch FROM clock_timestamp() - interval '1 hour') * 1000000)::bigint $$"
    )
    late.resume("api")
    assert (admitted(late), first.result(20)) == (0, "first")
