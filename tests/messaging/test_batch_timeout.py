"""Waiting for a batch to fill."""

import itertools
import math
import random
from datetime import timedelta

import pytest

from tests.messaging.conftest import empties, fail, payloads, reaches
from tests.support import eventually
from wsqueue import Consumer, Message
from wsqueue.messaging.consumer.batch_timer import BatchTimer
from wsqueue.messaging.consumer.prefetch import Demand
from wsqueue.testing import drain

HOUR = timedelta(hours=1)


def waits(consumer):
    """Until the consumer has seen the start of a batch, and left it."""
    eventually(lambda: consumer.latest_run.dispatcher.batch_timer.expires_at < math.inf)


@pytest.mark.parametrize(
    ("options", "ordered"), [({}, False), ({"key": "k"}, False), ({"tenant": "x"}, False), ({}, True)]
)
def test_messages_that_trickle_in_are_handled_as_full_batches(broker, inbox, options, ordered):
    with Consumer(broker, "default", inbox, batch_size=4, batch_timeout=HOUR, ordered=ordered) as consumer:
        for start in (0, 4):
            for n in range(start, start + 3):
                broker.publish("t", n, **options)
                waits(consumer)
            reaches(broker, ready=3, running=0)
            broker.publish("t", start + 3, **options)
            assert payloads(inbox.get()) == list(range(start, start + 4))


def test_the_rest_of_a_backlog_waits_in_the_queue_and_a_stop_leaves_it_there(broker, storage):
    sizes = []
    broker.publish_many(Message("t", n) for n in range(95))
    with Consumer(
        broker, "default", lambda batch: sizes.append(len(batch)), batch_size=10, batch_timeout=HOUR
    ) as consumer:
        reaches(broker, handled=90, ready=5, running=0)
        waits(consumer)
    assert (sum(sizes), payloads(broker.peek())) == (90, [90, 91, 92, 93, 94])
    assert drain(consumer) == 5


def test_a_batch_that_does_not_fill_is_handled_after_the_timeout_without_a_poll(broker, inbox):
    def handle(batch):
        inbox((payloads(batch), broker.admin.now() - batch[0].published_at.timestamp()))

    with Consumer(broker, "default", handle, batch_size=10, batch_timeout=0.3, poll_interval=HOUR):
        for _ in range(2):
            broker.publish_many([Message("t", 1), Message("t", 2)])
            batch, waited = inbox.get()
            assert batch == [1, 2] and waited >= 0.3
            empties(broker)


def test_messages_behind_a_dead_letter_fill_no_batch(broker, inbox):
    broker.publish_many(Message("t", n, key="held") for n in range(6))
    with pytest.raises(ZeroDivisionError):
        drain(broker, "default", lambda message: 1 / 0, max_attempts=1)
    with Consumer(broker, "default", inbox, batch_size=2, batch_timeout=HOUR) as consumer:
        broker.publish("t", "a")
        waits(consumer)
        broker.publish("t", "b")
        assert payloads(inbox.get()) == ["a", "b"]


def test_two_waiting_consumers_keep_the_order_of_keys_and_leave_nothing(broker, storage):
    seen, chance, numbers = [], random.Random(1), itertools.count()
    first, second = (Consumer(broker, "default", seen.extend, batch_size=7, batch_timeout=0.05) for _ in range(2))
    with first, second:
        for _ in range(40):
            count = chance.choice([1, 3, 50])
            broker.publish_many([Message("t", next(numbers), key=chance.choice("abcdefgh")) for _ in range(count)])
        empties(broker)
    assert sorted(payloads(seen)) == list(range(next(numbers)))
    for key in "abcdefgh":
        line = [message.payload for message in seen if message.key == key]
        assert line == sorted(line)


def test_the_timer_runs_from_the_first_message_of_each_batch():
    timer, demand = BatchTimer(10, 5), Demand(25, 25)
    assert timer.restrict(demand, 0) == Demand(20, 25, multiple_of=10)
    for now, asked, messages, status, expires_at in [
        (0, demand, 0, None, math.inf),
        (1, demand, 0, "filling", 6),
        (2, demand, 0, "filling", 6),
        (3, Demand(0, 0), 0, None, 6),
        (4, demand, 10, "filling", 9),
        (9, demand, 0, "again", 9),
        (9, demand, 0, "busy", 9),
    ]:
        timer.answered(now, asked, messages, status)
        assert timer.expires_at == expires_at
    assert timer.restrict(demand, 9) == demand
    timer.answered(9, demand, 3, None)
    assert timer.expires_at == math.inf


def test_a_wrong_timeout_is_refused(broker):
    with pytest.raises(ValueError, match="batch_timeout needs batch_size"):
        Consumer(broker, "default", print, batch_timeout=1)
    with pytest.raises(ValueError, match="batch_timeout must be"):
        Consumer(broker, "default", print, batch_size=2, batch_timeout=-1)


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("count", [3, 7, 130])
def test_messages_that_are_left_to_wait_stay_in_reach_when_the_floors_are_raised(broker, server, schema, count, key):
    broker.publish_many(Message("t", n, key=key) for n in range(count))
    broker.pause("default"), broker.resume("default")  # which gives the queue its row
    assert server.sql(f"UPDATE {schema}.queue SET churn = 1000000 RETURNING name") == [("default",)]
    handled = []
    with Consumer(broker, "default", handled.extend, batch_size=4, batch_timeout=HOUR) as consumer:
        eventually(lambda: len(handled) == count - count % 4)
        waits(consumer)
        eventually(lambda: server.sql(f"SELECT churn < 1000000 FROM {schema}.queue")[0][0])
    assert broker.process("default", handled.append, limit=10) == count % 4
    assert (sorted(payloads(handled)) if key is None else payloads(handled)) == list(range(count))


def park_and_redrive(broker, server, schema, lines, **options):
    """Lines of these lengths, whose first messages have been dead letters for so long that the rest are parked."""
    broker.publish_many(Message("t", n, key=key, **options) for key, size in enumerate(lines) for n in range(size))
    with Consumer(broker, "default", fail, max_attempts=1):
        parked = f"SELECT count(*) FROM {schema}.message WHERE state = 'parked'"
        eventually(lambda: server.sql(parked) == [(sum(lines) - len(lines),)])
    broker.redrive("default")


@pytest.mark.parametrize(("tenant", "cap"), [("x", None), ("x", 50), (None, 50)])
def test_a_parked_line_fills_batches_also_among_tenants(broker, server, schema, inbox, tenant, cap):
    park_and_redrive(broker, server, schema, [200], tenant=tenant)
    with Consumer(broker, "default", inbox, batch_size=50, batch_timeout=HOUR, tenant_concurrency=cap):
        assert [payloads(inbox.get()) for _ in range(4)] == [list(range(n, n + 50)) for n in range(0, 200, 50)]


def test_a_parked_line_keeps_to_its_tenants_cap(broker, server, schema, inbox):
    park_and_redrive(broker, server, schema, [30], tenant="x")
    with Consumer(broker, "default", inbox, batch_size=50, tenant_concurrency=10):
        assert [len(inbox.get()) for _ in range(3)] == [10, 10, 10]


def test_short_parked_lines_beside_a_long_one_do_not_make_a_batch_wait(broker, server, schema, inbox):
    park_and_redrive(broker, server, schema, [300, *[2] * 9])
    with Consumer(broker, "default", inbox, batch_size=100, batch_timeout=HOUR, concurrency=1):
        assert inbox.get() and len(inbox.get()) == 100


def test_parked_lines_share_out_a_whole_batch(broker, server, schema, inbox):
    park_and_redrive(broker, server, schema, [40] * 3, tenant="x")
    with Consumer(broker, "default", inbox, batch_size=50, batch_timeout=HOUR, concurrency=1):
        assert [len(inbox.get()) for _ in range(2)] == [50, 50]


def test_a_line_that_was_held_keeps_to_the_cap_of_another_tenant_in_it(broker, inbox):
    broker.publish("t", "head", key="k", tenant="x")
    with pytest.raises(RuntimeError):
        drain(broker, "default", fail, max_attempts=1)
    broker.publish_many(Message("t", n, key="k", tenant="y") for n in range(30))
    broker.redrive("default")
    with Consumer(broker, "default", inbox, batch_size=50, tenant_concurrency=10):
        assert payloads(inbox.get()) == ["head", *range(10)]
