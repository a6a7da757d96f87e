"""Tenants take turns, and one that is throttled holds up nobody."""

import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing

import psycopg2
import pytest

from tests.messaging.conftest import drain, payloads, reaches, rows_read
from tests.support import eventually
from wsqueue import (
    CallQueue,
    Consumer,
    Limit,
    Message,
    RateLimiter,
    RateLimitTimeout,
    RatePool,
    Reject,
    Throttled,
    testing,
)


def publish(broker, **counts):
    for tenant, count in counts.items():
        broker.publish_many(Message("t", n, tenant=None if tenant == "none" else tenant) for n in range(count))


def tenants(messages):
    return "".join(message.tenant or "-" for message in messages)


def test_tenants_take_turns_and_those_without_one_are_one(broker, storage):
    publish(broker, a=30, none=20, b=2, c=1)
    got = []
    for _ in range(10):  # each call is a new consumer
        broker.process("default", got.append)
    got += drain(broker)
    assert tenants(got) == "abc-ab" + "-a" * 19 + "a" * 9
    assert payloads(message for message in got if message.tenant == "a") == list(range(30))


def test_priority_comes_before_turns_and_a_keys_order_before_both(broker):
    broker.publish("t", "first of the key", tenant="z", key="k", priority=5)
    publish(broker, a=2)
    broker.publish("t", "urgent", tenant="a", priority=-1)
    broker.publish("t", "second of the key", tenant="b", key="k")
    got = payloads(drain(broker))
    assert got[0] == "urgent" and got.index("first of the key") < got.index("second of the key") and len(got) == 5


def test_a_free_thread_goes_to_the_tenant_with_the_fewest_running(broker, inbox):
    release = {n: threading.Event() for n in range(100)}

    def handler(message):
        inbox(message)
        release[message.id].wait(60)

    publish(broker, a=20)
    with Consumer(broker, "default", handler):
        first = [inbox.get() for _ in range(4)]
        publish(broker, b=20)
        later = []
        time.sleep(0.02)  # for a quicker handler the consumer would fetch ahead
        for message in first[:3]:
            release[message.id].set()
            later.append(inbox.get())
        for event in release.values():
            event.set()
    assert tenants(later) == "bba"


def test_tenant_concurrency_caps_each_tenant(broker):
    running, most, lock = Counter(), Counter(), threading.Lock()
    all_at_work = threading.Barrier(6, timeout=20)

    def handler(message):
        with lock:
            running[message.tenant] += 1
            most[message.tenant] = max(most[message.tenant], running[message.tenant])
        all_at_work.wait()
        with lock:
            running[message.tenant] -= 1

    publish(broker, a=20, b=20, none=20)
    with Consumer(broker, "default", handler, concurrency=10, tenant_concurrency=2, max_attempts=1):
        reaches(broker, handled=60)
    assert most == {"a": 2, "b": 2, None: 2}


@pytest.mark.parametrize("batch_size", [None, 10])
def test_a_throttled_tenant_rests_and_its_backlog_costs_no_deliveries(broker, batch_size):
    deliveries = Counter()

    def handler(given):
        call = given if batch_size else [given]
        deliveries[call[0].tenant] += 1
        if call[0].tenant == "spent" and call[0].payload >= 300:
            raise Throttled("quota", retry_after=3600)

    publish(broker, spent=5000)
    with Consumer(broker, "default", handler, batch_size=batch_size) as consumer:
        eventually(lambda: consumer.stats()["retried"] and not broker.stats()["running"])
        before = deliveries["spent"]
        broker.publish_many(Message("t", n, tenant="small", priority=1) for n in range(50))
        eventually(lambda: deliveries["small"] and not broker.find("default", state="ready", after=5000))
        assert consumer.stats()["retried"] <= 4 * (batch_size or 1) and deliveries["spent"] == before
    assert drain(broker) == []
    broker.retry_now("default", [broker.find("default", state="retry")[0].id])
    assert broker.process("default", print) == 1


def test_those_between_resting_tenants_get_their_turns(broker, server, schema):
    names = [f"{n:03}" for n in range(400)]
    awake = ["002", "003", "104", "105", "350"]
    broker.publish_many(Message("t", n, tenant=name) for name in names if name[-1] != "7" for n in range(2))
    server.sql(
        f"INSERT INTO {schema}.tenant_rest"
        " SELECT 'default', name, now() + CASE WHEN name = ANY (%s) THEN interval '-1 s' ELSE '1 hour' END"
        " FROM unnest(%s) name",
        [awake, names[:2] + names[3:]],
    )
    assert [message.tenant for message in drain(broker)] == awake * 2


@pytest.fixture
def crowd(broker, server, schema):
    """A thousand tenants with two messages each. All but "500" rest for an hour."""
    # Or a stalled test would outlast the shortlist.
    broker.database.query(
        "CREATE OR REPLACE FUNCTION wsqueue.shortlist_lifetime() RETURNS interval"
        " LANGUAGE sql IMMUTABLE AS $$ SELECT interval '10 min' $$"
    )
    broker.publish_many(Message("t", 0, tenant=n % 1000) for n in range(2000))
    server.sql(
        f"INSERT INTO {schema}.tenant_rest SELECT 'default', n, now() + '1 hour' FROM generate_series(0, 999) n"
        " WHERE n <> 500"
    )


def test_a_claim_does_not_visit_a_crowd_of_resting_tenants_again(broker, server, schema, crowd):
    assert tenants(drain(broker)) == "500500"
    broker.publish("t", 0, tenant="new")
    turns = f"SELECT {schema}.take_turns(q, '({{}},{{}},{{}},,f)', 0, 4, '{{}}', NULL, NULL, '') FROM {schema}.queue q"
    assert 0 < rows_read(server, f"{schema}.message", f"SELECT {schema}.pin_plans(); {turns}") < 20


@pytest.mark.parametrize("count", [1, 70])
def test_among_a_crowd_of_resting_tenants_no_message_is_overlooked(broker, server, schema, dsn, crowd, count):
    def reject(message):
        raise Reject

    stream = broker.stream("s", retain=600)
    stream.publish_many(Message("t", n, tenant="replayed") for n in range(count))
    broker.publish_many(Message("t", n, tenant="redriven") for n in range(count))
    broker.publish("t", 0, tenant="due", delay=3600)
    throttled = broker.publish("t", 0, tenant="7", delay=3600)
    server.sql(f"UPDATE {schema}.tenant_rest SET until = now() + '5 min' WHERE tenant = '8'")
    broker.process("default", reject, limit=count + 2)
    with closing(psycopg2.connect(dsn)) as conn:
        broker.publish("t", 0, tenant="slow", conn=conn)
        broker.database.query("SELECT wsqueue.drop_shortlists('default')")
        assert drain(broker) == []
        conn.commit()
    for expected, act in [
        ({"slow": 1}, lambda: None),
        ({"8": 2}, lambda: server.sql(f"DELETE FROM {schema}.tenant_rest WHERE tenant = '8'")),
        ({"new": 1}, lambda: broker.publish("t", 0, tenant="new")),
        ({"due": 1}, lambda: broker.retry_now("default", [throttled - 1])),
        ({"redriven": count, "500": 2}, lambda: broker.redrive("default")),
        ({"7": 3}, lambda: broker.retry_now("default", [throttled])),
        ({"replayed": count}, lambda: stream.subscribe("default", since="earliest")),
    ]:
        assert server.sql(f"SELECT tenants IS NOT NULL FROM {schema}.tenant_shortlist") == [(True,)]
        act()
        assert Counter(message.tenant for message in drain(broker)) == expected


def test_a_rest_ends_by_itself_and_drain_does_not_wait_for_it(broker):
    waits = iter([0.2, 3600])

    def handler(message):
        if message.payload == 0 and (wait := next(waits, None)):
            raise Throttled("quota", retry_after=wait)

    publish(broker, a=3)
    with Consumer(broker, "default", handler, concurrency=1, poll_interval=600) as consumer:
        eventually(lambda: consumer.stats()["retried"] == 2)
    assert testing.drain(broker, "default", handler) == 3


# With 600 s, a call that waited for as long as it may, instead of being refused at once, would outlast the test.
@pytest.mark.parametrize("first_wait", [1, 600])
@pytest.mark.parametrize("shared", [False, True])
def test_only_the_first_limiter_call_of_a_tenants_handler_is_refused_at_once(broker, monkeypatch, shared, first_wait):
    monkeypatch.setattr("wsqueue.messaging.consumer.assignment.TENANT_FIRST_WAIT", first_wait)
    monkeypatch.setattr("wsqueue.limiter.postgres.backend.ANSWER_TIME", 20 * 10**9)
    pools = {"hourly": RatePool(Limit(1, per=3600)), "brief": RatePool(Limit(1, per=1.3))}
    refused = []

    def handler(message):
        try:
            for _ in range(message.payload):
                limiter.run(int, message.type, key=message.tenant)
        except RateLimitTimeout as error:
            refused.append((message.tenant, round(error.retry_after, -2)))
            raise

    with RateLimiter(pools, {name: CallQueue(name) for name in pools}, broker=broker if shared else None) as limiter:
        broker.publish_many(Message("hourly", 1, tenant="spent") for _ in range(100))
        broker.publish("brief", 2, tenant="twice")
        with Consumer(broker, "default", handler, concurrency=1):
            reaches(broker, handled=2, delayed=1)
    assert refused == [("spent", 3600)]


def test_a_failed_key_holds_only_its_line_among_tenants(broker):
    def handler(message):
        if message.payload == "bad":
            raise Reject

    broker.publish("t", "bad", tenant="a", key="k")
    broker.publish_many(Message("t", n, tenant="ab"[n % 2], key="k") for n in range(9000))
    publish(broker, a=3, b=3)
    with Consumer(broker, "default", handler):
        reaches(broker, handled=6, dead=1)
    broker.redrive("default")
    got = []
    broker.process("default", got.append, limit=20)
    assert payloads(got) == ["bad", *range(19)]


@pytest.mark.parametrize("ordered", [False, True])
def test_keys_and_ordered_queues_keep_their_order_across_tenants_and_blocks(broker, storage, ordered):
    got, wanted = defaultdict(list), defaultdict(list)

    def handler(message):
        got[None if ordered else message.key].append(message.payload)

    with ExitStack() as consumers:
        for _ in range(2):
            consumers.enter_context(Consumer(broker, "default", handler, ordered=ordered))
        for start in range(0, 1200, 100):
            messages = [
                Message("t", n, key=n % 11, tenant=n % 7 if start % 300 else None, priority=start // 100 % 2)
                for n in range(start, start + 100)
            ]
            broker.publish_many(messages)
            for message in messages:
                wanted[None if ordered else message.key].append(message.payload)
        reaches(broker, handled=1200, timeout=60)
    assert got == wanted


def test_urgent_messages_do_not_disturb_the_turns_of_a_later_priority(broker):
    publish(broker, a=5, b=5, c=5, d=5)
    got = []
    for _ in range(4):
        broker.publish("t", 0, priority=-1)
        broker.process("default", got.append, limit=3)
    assert tenants(got) == "-ab-cd-ab-cd"


def test_a_claim_looks_only_at_the_priorities_that_it_needs(broker, server, schema):
    broker.publish_many(Message("t", n, tenant="a" if n % 2 else None, priority=n) for n in range(2000))
    with Consumer(broker, "other", print):  # for a consumer's row
        read = rows_read(
            server,
            f"{schema}.message",
            f"SELECT {schema}.pin_plans(); SELECT {schema}.choose_fairly("
            " jsonb_populate_record(q, '{\"name\": \"default\"}'), c, '(4,4,0,4,1000,,)', '({},{},{},,f)'"
            f") FROM {schema}.queue q, {schema}.consumer c",
        )
    assert 4 <= read < 100


def test_a_throttled_batch_holds_back_only_the_tenant_whose_quota_is_spent(broker):
    handled = []

    def handler(call):
        if any(message.tenant == "spent" for message in call):
            raise Throttled("quota", retry_after=3600)
        handled.extend(payloads(call))

    publish(broker, spent=500)
    broker.publish_many(Message("t", n, tenant="ab"[n % 2], key="k" if n < 6 else None) for n in range(40))
    with Consumer(broker, "default", handler, batch_size=10, concurrency=1) as consumer:
        reaches(broker, handled=40, running=0)
        assert consumer.stats()["retried"] <= 10
    assert [n for n in handled if n < 6] == list(range(6))
