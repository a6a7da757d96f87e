"""Schedulers on a real database, through kills, freezes and outages."""

import random
import signal
import threading
from datetime import datetime, timedelta
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.support import eventually
from tests.support.proxy import Proxy
from wsqueue import Broker, DatabaseUnavailable, Message, Schedule, Scheduler, SerializationError

STEP = timedelta(milliseconds=50)
MESSAGE = Message("t", 1)

# It waits inside the transaction of its third tick, if told to.
CHILD = """
import sys, time, types, wsqueue
from wsqueue.messaging import schedule, scheduler
scheduler.FROZEN_AFTER, schedule.GRACE = 0.5, 3 * schedule.GRACE

def publishing(message, count=iter(range(10**6))):
    if next(count) == 2 and sys.argv[3] == "hang":
        print("inside")
        input()

broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2], middleware=[types.SimpleNamespace(publishing=publishing)])
service = wsqueue.Scheduler(broker, wsqueue.Schedule("s", 0.05, wsqueue.Message("t", 1), catch_up=0)).start()
print("started")
service.wait()
"""


@pytest.fixture(autouse=True)
def long_grace(monkeypatch):
    """Or a scheduler that starts during a stall of one second would take the others' ticks for missed."""
    monkeypatch.setattr("wsqueue.messaging.schedule.GRACE", timedelta(seconds=3))


def ticks(broker, queue="default"):
    return [datetime.fromisoformat(each.metadata["scheduled_for"]) for each in broker.peek(queue, 10_000)]


def gains(broker, more, queue="default"):
    wanted = broker.stats(queue)["ready"] + more
    eventually(lambda: broker.stats(queue)["ready"] >= wanted)


def steps(broker):
    return {later - earlier for earlier, later in pairwise(ticks(broker))}


def test_racing_schedulers_publish_each_tick_once_and_never_early(broker):
    message = Message.from_json("Report", "1.00", key="k", tenant="x", metadata={"own": 1})
    schedulers, events = [Scheduler(broker, Schedule("s", STEP, message, catch_up=0)) for _ in range(3)], []
    for each in schedulers:
        each.events.subscribe(events.append)
    with schedulers[0], schedulers[1], schedulers[2]:
        gains(broker, 15)
        assert schedulers[0].stats()["connected"]
    stored = broker.peek("default", 10_000)
    assert steps(broker) == {STEP}
    assert all(each.published_at >= tick for each, tick in zip(stored, ticks(broker), strict=True))
    assert {(m.type, m.raw, m.key, m.tenant, m.metadata["own"]) for m in stored} == {("Report", "1.00", "k", "x", 1)}
    assert sorted(event.data["scheduled_for"] for event in events) == ticks(broker)
    assert sum(each.stats()["published"] for each in schedulers) == len(stored)
    assert message.metadata == {"own": 1}


def test_a_tick_that_comes_while_the_schedule_is_being_declared_is_not_missed(broker, server, schema):
    broker.migrate()
    server.sql(f"ALTER TABLE {schema}.schedule ADD slow text DEFAULT pg_sleep(0.1)::text")
    scheduler, names = Scheduler(broker, Schedule("s", STEP, MESSAGE, catch_up=0)), set()
    scheduler.events.subscribe(lambda event: names.add(event.name))
    with scheduler:
        gains(broker, 3)
    assert names == {"schedule.published"}


def test_three_schedulers_under_kills(broker, spawn, dsn, schema, soak):
    def start():
        child = spawn(CHILD, dsn, schema, "run")
        assert child.line() == "started"
        return child

    broker.migrate()
    children, chance = [start(), start(), start()], random.Random(1)
    for _ in range(100 if soak else 3):
        gains(broker, 2)
        children.pop(chance.randrange(3)).kill()
        children.append(start())
    gains(broker, 3)
    assert steps(broker) == {STEP}


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_tick_whose_scheduler_dies_or_freezes_in_its_transaction_is_published_by_another(
    broker, spawn, dsn, schema, fate
):
    broker.migrate()
    child = spawn(CHILD, dsn, schema, "hang")
    assert [child.line(), child.line()] == ["started", "inside"]
    child.send_signal(fate)
    with Scheduler(broker, Schedule("s", STEP, MESSAGE, catch_up=1000)):
        gains(broker, 3)
        if fate == signal.SIGSTOP:
            child.send_signal(signal.SIGCONT)
            child.tell()
    if fate == signal.SIGSTOP:
        gains(broker, 3)  # it carries on alone
    assert steps(broker) == {STEP}


@pytest.mark.parametrize("deliver", [False, True])
def test_a_lost_commit_or_a_lost_answer_neither_doubles_nor_drops_a_tick(broker, server, schema, deliver):
    with (
        Proxy(server.port) as proxy,
        Broker(server.dsn_at(proxy.port), schema=schema) as remote,
        Scheduler(remote, Schedule("s", STEP, MESSAGE, catch_up=0)) as scheduler,
    ):
        gains(broker, 2)
        proxy.cut_at(b"COMMIT; RESET ALL", deliver=deliver)
        eventually(lambda: scheduler.stats()["failures"])
        gains(broker, 2)
        proxy.refuse()
        proxy.cut()
        eventually(lambda: not scheduler.stats()["connected"])
        proxy.accept()
        gains(broker, 3)
    assert steps(broker) == {STEP}


@pytest.mark.parametrize("catch_up", [0, 2])
def test_after_a_long_stop_the_latest_ticks_are_published(broker, server, schema, catch_up):
    schedule = Schedule("s", "0 0 1 1 *", MESSAGE, tz="Asia/Tokyo", catch_up=catch_up)
    scheduler, skipped = Scheduler(broker, schedule), threading.Event()
    scheduler.events.subscribe(lambda event: skipped.set(), "schedule.skipped")
    scheduler.start().stop()
    [before] = broker.admin.schedules()
    assert (before.last_tick, ticks(broker)) == (None, [])
    server.sql(f"UPDATE {schema}.schedule SET declared_at = '2001-01-01', next_tick = '2001-12-31 15:00+00'")
    with scheduler:
        assert skipped.wait(20)
    [after] = broker.admin.schedules()
    coming = schedule.next_tick(datetime.now().astimezone())
    assert ticks(broker) == [coming.replace(year=coming.year - back) for back in range(catch_up, 0, -1)]
    assert after.next_tick == before.next_tick == coming.timestamp()


def test_only_what_the_running_code_declares_is_published(broker):
    with Scheduler(broker, Schedule("kept", 3e8, MESSAGE), Schedule("dropped", STEP, MESSAGE, queue="old")):
        gains(broker, 1, "old")
    before = ticks(broker, "old")
    with Scheduler(broker, Schedule("kept", STEP, Message("new", 2), queue="new")), Scheduler(broker):
        gains(broker, 3, "new")
    assert (ticks(broker, "old"), ticks(broker), broker.peek("new")[0].type) == (before, [], "new")
    with Scheduler(broker, Schedule("kept", "0 0 29 2 *", MESSAGE)):
        eventually(lambda: broker.admin.schedules()[1].recurrence == "0 0 29 2 * UTC")


def test_after_a_rolling_deploy_the_record_is_the_new_definitions(broker, monkeypatch):
    monkeypatch.setattr("wsqueue.messaging.scheduler.REFRESH", 0.1)
    with Scheduler(broker, Schedule("s", "0 0 29 2 *", MESSAGE)):
        with Scheduler(broker, Schedule("s", STEP, MESSAGE)):
            gains(broker, 6)
        assert steps(broker) == {STEP}
        eventually(lambda: broker.admin.schedules()[0].recurrence == "0 0 29 2 * UTC")
        assert broker.admin.schedules()[0].next_tick > broker.admin.now()


def test_forgetting_a_running_schedule_repeats_nothing(broker):
    with Scheduler(broker, Schedule("s", STEP, MESSAGE)):
        gains(broker, 3)
        assert broker.admin.forget_schedule("s")
        gains(broker, 3)
    assert min(steps(broker)) == STEP


def test_a_schedule_that_fails_holds_up_no_other_and_loses_nothing(broker, dsn, schema, caplog):
    mended = threading.Event()

    def publishing(message):
        assert message.queue == "good" or mended.is_set(), "broken middleware"

    schedules = Schedule("bad", STEP, MESSAGE, catch_up=0), Schedule("good", STEP, MESSAGE, queue="good")
    with (
        Broker(dsn, schema=schema, middleware=[SimpleNamespace(publishing=publishing)]) as own,
        Scheduler(own, *schedules),
    ):
        gains(broker, 5, "good")
        assert ticks(broker) == []
        mended.set()
        gains(broker, 5)
    assert steps(broker) == {STEP} and ticks(broker)[0] <= ticks(broker, "good")[0]
    assert "the schedule 'bad' could not publish, and tries again: broken middleware" in caplog.text


def test_it_publishes_to_a_stream_while_handlers_hold_the_whole_pool(dsn, schema):
    options = "?options=-c%20default_transaction_isolation%3Dserializable%20-c%20timezone%3DEurope/Berlin"
    with Broker(dsn + options, schema=schema, pool_size=1, require_transaction=True) as broker:
        stream = broker.stream("clock", retain=60)
        stream.subscribe("a")
        with broker.transaction(), Scheduler(broker, Schedule("s", STEP, MESSAGE, queue=stream)):
            gains(broker, 3, "a")
        assert [each.metadata["scheduled_for"] for each in stream.read()] == [t.isoformat() for t in ticks(broker, "a")]
        assert ticks(broker, "a")[0].utcoffset() == timedelta(0)


def test_mistakes_are_refused_before_anything_runs(broker, server):
    good = Schedule("s", 60, MESSAGE)
    with pytest.raises(ValueError, match="two schedules have the name 's'"):
        Scheduler(broker, good, good)
    with pytest.raises(TypeError, match="must be a Schedule, not list"):
        Scheduler(broker, [good])
    with pytest.raises(SerializationError):
        Scheduler(broker, Schedule("s", 60, Message("t", {1, 2})))
    with Proxy(server.port) as proxy, Broker(server.dsn_at(proxy.port)) as other:
        proxy.refuse()
        with pytest.raises(ValueError, match="another broker"):
            Scheduler(broker, Schedule("s", 60, MESSAGE, queue=other.stream("x")))
        with pytest.raises(DatabaseUnavailable):
            Scheduler(other, good).start()
