"""Limits on PostgreSQL, through its faults. Each limiter stands for a process: they share only the database."""

import json
import threading
import time

import pytest

from tests.limiter.test_limiter import HOUR, admitted, waiting
from tests.support import eventually
from tests.support.cluster import Cluster
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import Proxy
from wsqueue import Broker, Consumer, DatabaseError, Limit, RateLimitTimeout, RatePool, Throttled
from wsqueue.limiter import quotas
from wsqueue.limiter.clock import SECOND
from wsqueue.limiter.postgres import backend, store, sync
from wsqueue.limiter.postgres.sync import SharedCall


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def remote(proxy, server, schema):
    """A broker behind the proxy."""
    with Broker(server.dsn_at(proxy.port), schema=schema) as broker:
        broker.migrate()
        yield broker


def test_limits_shares_slots_and_pauses_are_one_for_all(make, broker, slow_database):
    one, two = (make(RatePool(Limit(8, per=HOUR), max_concurrency=1), broker=broker, q={"share": 0.5}) for _ in "12")
    with one.slot("q"):
        assert admitted(two) == 0
    one.pause("api", HOUR)
    assert admitted(two) == 0
    two.resume("api")
    assert (admitted(one, most=1), admitted(two)) == (1, 2)


def test_closing_the_broker_closes_the_limiters_connections_too(make, server, schema):
    def connections():
        return server.sql("SELECT 1 FROM pg_stat_activity WHERE application_name = %s", [schema])

    with Broker(f"{server.dsn}?application_name={schema}", schema=schema) as broker:
        assert make(RatePool(Limit(5, per=HOUR)), broker=broker).run(connections, "q")
    eventually(lambda: broker.close() or not connections())  # again, if the limiter had one more thing to say


def test_each_process_checks_the_shared_history_against_its_own_limits(make, broker, slow_database):
    old, new = (make(RatePool(Limit(count, per=HOUR)), broker=broker) for count in (5, 3))
    assert [admitted(old, most=2), admitted(new), admitted(old)] == [2, 1, 2]


@pytest.mark.parametrize("queue", [{"timeout": 0}, {"max_waiting": 0}], ids=["timeout", "max_waiting"])
def test_a_call_that_was_turned_away_keeps_no_room_while_its_process_has_yet_to_say_so(
    make, broker, slow_database, monkeypatch, queue
):
    pool = RatePool(Limit(3, per=HOUR))
    slow, other = make(pool, broker=broker, q=queue), make(pool, broker=broker)
    assert admitted(other, most=1) == 1
    send, checked = store.LimiterStore.sync, threading.Event()

    def held_up(self, name, request):
        if not any(state["waiters"] for state in request["keys"].values()) and self is slow._backends["api"]._store:
            checked.wait(20)
        return send(self, name, request)

    monkeypatch.setattr(store.LimiterStore, "sync", held_up)
    with pytest.raises(Throttled):
        slow.run(pytest.fail, "q", cost=3)
    passed = admitted(other)
    checked.set()
    assert passed == 2


def test_a_waiter_is_reported_with_the_rest_of_its_timeout_and_the_end_of_a_line_for_the_longest(make, broker):
    queue, state = (
        make(RatePool(Limit(1)), broker=broker)._queue_states["q"],
        sync.SyncState("api", RatePool(Limit(1)), {"q": 1}, 0),
    )
    for timeout in [3] * sync.MAX_LISTED + [7, 5]:
        state.join(SharedCall(queue, {"": 1}, "", 0, timeout * SECOND), 0)
    waiters = state.begin(SECOND).body["keys"][""]["waiters"]
    assert [max_wait for *_, max_wait in waiters] == [2_000_000] * sync.MAX_LISTED + [6_000_000]


def test_a_call_that_was_reported_as_leaving_does_not_wait_without_a_place_in_line(make, broker):
    queue = make(RatePool(Limit(1)), broker=broker, q={"max_waiting": 1})._queue_states["q"]
    state, call = sync.SyncState("api", RatePool(Limit(1)), {"q": 1}, 0), SharedCall(queue, {"": 1}, "", 0, None)
    state.join(call, 0)
    queue.waiting = 1
    [(*_, max_wait)] = state.begin(0).body["keys"][""]["waiters"]
    queue.waiting = 0  # the other one has had its turn meanwhile
    assert (max_wait, call.must_leave(0)) == (0, True)


def test_a_costly_call_that_cannot_wait_turns_away_nobody_at_the_end_of_a_long_line(
    make, broker, in_thread, slow_database, monkeypatch
):
    limiter = make(RatePool(Limit(100, per=HOUR)), broker=broker, q={"timeout": 0})
    send, asking, lined_up = store.LimiterStore.sync, threading.Event(), threading.Event()
    monkeypatch.setattr(store.LimiterStore, "sync", lambda *a: (asking.set(), lined_up.wait(20), send(*a))[-1])
    cheap = [in_thread(limiter.run, lambda: 1, "q")]
    assert asking.wait(20)
    line = limiter._backends["api"]._state.demands[""].lines["q"]
    costly = in_thread(limiter.run, pytest.fail, "q", cost=100)
    eventually(lambda: len(line) == 2)
    cheap += [in_thread(limiter.run, lambda: 1, "q") for _ in range(sync.MAX_LISTED + 8)]
    eventually(lambda: len(line) == len(cheap) + 1)
    lined_up.set()
    assert isinstance(costly.exception(20), RateLimitTimeout)
    assert sum(call.result(20) for call in cheap) == len(cheap)


def test_room_is_left_for_the_whole_of_a_long_urgent_line_elsewhere(make, broker, in_thread, slow_database):
    calls = sync.MAX_LISTED * 3
    urgent, bulk = (make(RatePool(Limit(calls, per=HOUR)), broker=broker, q={"order": order}) for order in (1, 2))
    bulk.pause("api", HOUR)
    futures = [in_thread(urgent.run, lambda: 1, "q") for _ in range(calls)]
    waiting(urgent, calls)
    bulk.resume("api")
    assert admitted(bulk) == 0
    assert sum(future.result(20) for future in futures) == calls


def test_a_freed_slot_is_announced(make, broker, in_thread, slow_database, monkeypatch):
    for interval in ("HEARTBEAT", "POLL", "QUICK_POLL"):
        monkeypatch.setattr(sync, interval, HOUR * SECOND)
    one, two = (make(RatePool(max_concurrency=1), broker=broker) for _ in "12")
    with one.slot("q"):
        eventually(lambda: broker.database.listener.presence)
        call = in_thread(two.run, lambda: "woken", "q")
        waiting(two, 1)
    assert call.result(20) == "woken"


def test_a_grant_counts_a_little_longer_for_the_time_that_its_call_needs_to_start(make, broker, slow_database):
    limiter = make(RatePool(Limit(1, per=HOUR)), broker=broker)
    limiter.pause("api", 0)
    [(before,)] = broker.database.query("SELECT wsqueue.limiter_now()")
    limiter.run(int, "q")
    assert broker.database.query("SELECT min(at) FROM wsqueue.limiter_grant")[0][0] >= before + 50_000


def test_a_grant_counts_from_the_start_of_its_call_if_the_answer_was_slow(make, broker, slow_database, monkeypatch):
    limiter = make(RatePool(Limit(10, per=HOUR)), broker=broker, q={"share": 0.5})
    query, released = broker.database.query, []

    def slow(*args, **kwargs):
        rows = query(*args, **kwargs)
        if not released:
            released.append(query("SELECT pg_sleep(0.2), wsqueue.limiter_now()")[0][1])
        return rows

    monkeypatch.setattr(broker.database, "query", slow)
    limiter.run(int, "q", cost=3)
    since = "SELECT sum(cost) FROM wsqueue.limiter_grant WHERE at >= %s GROUP BY log"
    eventually(lambda: query(since, released) == [(3,), (3,)])
    assert admitted(limiter) == 2


def test_a_grant_is_one_round_trip(make, broker, slow_database, monkeypatch):
    limiter = make(RatePool(Limit(100, per=HOUR), Limit(100_000, per=86_400)), broker=broker, q={"share": 0.5})
    statements, query = [], broker.database.query
    monkeypatch.setattr(broker.database, "query", lambda *a, **k: statements.append(a) or query(*a, **k))
    assert admitted(limiter, most=20) == 20
    requests = [json.loads(params[1]) for _, params in statements]
    assert sum(bool(request["keys"]) for request in requests) == 20
    assert all(request["keys"] or request["corrections"] for request in requests)  # on a busy machine, grants are moved


def test_a_rollback_in_the_caller_refunds_nothing_and_a_full_pool_starves_nothing(make, dsn, schema, slow_database):
    with Broker(dsn, schema=schema, pool_size=1) as broker:
        limiter = make(RatePool(Limit(3, per=HOUR)), broker=broker)
        with pytest.raises(ZeroDivisionError), broker.transaction():
            broker.publish("Rolled.Back", {})
            assert admitted(limiter, most=2) == 2
            raise ZeroDivisionError
        assert (broker.peek(), admitted(limiter)) == ([], 1)


def test_keys_are_stored_hashed_and_not_kept_in_the_process(make, broker, slow_database):
    limiter = make(RatePool(Limit(3, per=HOUR), max_concurrency=1), broker=broker)
    limiter.pause("api", HOUR, key="secret-1")
    with limiter.slot("q", key="secret-2"):
        stored = [broker.database.query(f"TABLE wsqueue.limiter_{name}") for name in ("grant", "pause", "demand")]
    assert all(stored) and "secret" not in str(stored)
    assert limiter.stats()["keys"] == 0
    assert broker.database.query("TABLE wsqueue.limiter_demand") == []


def test_quotas_are_read_from_the_database_alone(make, broker, dsn, schema, slow_database):
    assert quotas(broker.database) == []
    limiter = make(RatePool(Limit(100, per=86_400), Limit(10, per=HOUR)), broker=broker)
    limiter.run(int, "q", cost=4)
    limiter.run(int, "q", key="a copy of its own")
    limiter.pause("api", 600)
    with Broker(dsn, schema=schema) as other:
        other.migrate()
        found = quotas(other.database)
    assert [(q["pool"], q["count"], q["per"], q["used"], q["left"]) for q in found] == [
        ("api", 10, HOUR, 4, 6),
        ("api", 100, 86_400, 4, 96),
    ]
    assert all(500 < q["paused"] <= 600 and 0 <= q["idle"] < 100 for q in found)


def test_a_frozen_database_keeps_timeouts_and_a_late_grant_is_paid_back(make, proxy, remote, broker, monkeypatch):
    limiter = make(RatePool(Limit(3, per=HOUR), max_concurrency=1), broker=remote)
    limiter.run(int, "q")
    with monkeypatch.context() as patch:
        patch.setattr(backend, "ANSWER_TIME", SECOND // 10)
        proxy.freeze()
        start = time.monotonic()
        with pytest.raises(RateLimitTimeout, match=r"within 0\.2 s, because the database has not answered"):
            limiter.run(pytest.fail, "q", timeout=0.2)
        assert 0.2 <= time.monotonic() - start < 4  # before the statement's own timeout
        start = time.monotonic()
        for _ in range(40):  # now that it is known to be silent, nobody waits for an answer
            with pytest.raises(RateLimitTimeout):
                limiter.run(pytest.fail, "q", timeout=0)
        assert time.monotonic() - start < 3
    asked = limiter.stats()["round_trips"]
    proxy.thaw()
    eventually(lambda: limiter.stats()["round_trips"] > asked and quotas(broker.database)[0]["used"] == 1)
    assert limiter.run(lambda: "room", "q", cost=2, timeout=20) == "room"


def test_a_lost_answer_leaks_no_slot(make, proxy, remote, slow_database):
    limiter = make(RatePool(max_concurrency=1), broker=remote)
    limiter.run(int, "q")
    struck = proxy.cut_at(b"limiter_sync", deliver=True)
    assert limiter.run(struck.is_set, "q", timeout=10)
    assert admitted(make(RatePool(max_concurrency=1), broker=remote), most=1) == 1


def test_with_the_database_away_nothing_runs_and_every_wait_ends(make, proxy, remote, in_thread, monkeypatch):
    monkeypatch.setattr(backend, "OUTAGE_TIME", SECOND // 3)
    limiter = make(RatePool(Limit(100, per=HOUR)), broker=remote)
    seen = []
    limiter.events.subscribe(lambda event: seen.append(event.name), "limiter.database.*")
    limiter.pause("api", HOUR, key="early")
    early = in_thread(limiter.run, pytest.fail, "q", key="early")
    waiting(limiter, 1)
    proxy.refuse()
    proxy.cut()
    calls = [early, *(in_thread(limiter.run, pytest.fail, "q", timeout=timeout) for timeout in (0, 0.1, None))]
    for call in calls:
        with pytest.raises(RateLimitTimeout, match="because the database") as caught:
            call.result(20)
        assert caught.value.retry_after > 0
    assert f"port={proxy.port}" in str(caught.value)
    assert limiter.stats()["unreachable"] == 1

    limiter.pause("api", HOUR, key="meanwhile")
    proxy.accept()
    assert limiter.run(lambda: "back", "q", timeout=20) == "back"
    assert admitted(limiter, key="meanwhile") == 0
    eventually(lambda: len(seen) == 2)
    assert seen == ["limiter.database.lost", "limiter.database.restored"]


def test_an_alert_about_an_outage_may_itself_go_through_the_limiter(make, proxy, remote, slow_database):
    limiter = make(RatePool(Limit(100, per=HOUR)), broker=remote)
    alerts = []
    limiter.events.subscribe(lambda event: limiter.run(lambda: alerts.append(event.name), "q"), "limiter.database.*")
    proxy.refuse()
    with pytest.raises(RateLimitTimeout):
        limiter.run(pytest.fail, "q", timeout=0)
    proxy.accept()
    eventually(lambda: len(alerts) == 2)
    assert alerts == ["limiter.database.lost", "limiter.database.restored"]


def test_a_schema_that_may_not_be_installed_is_an_error_not_a_wait(make, dsn, schema):
    with Broker(dsn, schema=schema, migrate=False) as broker:
        limiter = make(RatePool(Limit(1)), broker=broker)
        with pytest.raises(DatabaseError, match="not installed"):
            limiter.run(pytest.fail, "q")
        broker.migrate()
        assert limiter.run(lambda: "served", "q") == "served"


def test_a_crash_of_the_server_forgets_no_grant_pause_or_slot(make, slow_database):
    with Cluster(synchronous_commit="off", wal_writer_delay="10s") as cluster, Broker(cluster.dsn) as broker:
        one, two = (make(RatePool(Limit(5, per=HOUR), max_concurrency=1), broker=broker) for _ in "12")
        one.pause("api", HOUR, key="paused")
        with one.slot("q", key="held"):
            assert admitted(one) == 5
            cluster.crash()
            cluster.start()
            assert two.run(lambda: "back", "q", key="fresh", timeout=20) == "back"
            assert [admitted(two, key=key) for key in (None, "paused", "held")] == [0, 0, 0]
        one.close()
        two.close()


def test_it_works_behind_a_pooler_in_transaction_mode(make, server, schema, in_thread, slow_database):
    with PgBouncer(server, default_pool_size=2) as bouncer, Broker(bouncer.dsn, schema=schema) as broker:
        limiters = [make(RatePool(Limit(30, per=HOUR), max_concurrency=1), broker=broker) for _ in range(3)]
        alone = threading.Lock()

        def call():
            assert alone.acquire(blocking=False)
            time.sleep(0.002)
            alone.release()

        for future in [in_thread(limiter.run, call, "q") for limiter in limiters * 10]:
            future.result(30)
        assert admitted(limiters[0]) == 0
        for limiter in limiters:
            limiter.close()


@pytest.mark.parametrize(
    ("queue", "consumer"),
    [({"timeout": 0.01}, {}), ({"max_waiting": 0}, {}), ({}, {"handler_timeout": 1})],
    ids=["timeout", "max_waiting", "handler_timeout"],
)
@pytest.mark.parametrize("obstacle", ["pause", "quota"])
def test_a_consumer_loses_no_message_to_a_long_pause_or_a_spent_quota(
    make, broker, slow_database, queue, consumer, obstacle
):
    limiter = make(RatePool(Limit(3, per=HOUR)), broker=broker, q=queue)
    limiter.run(int, "q", cost=3, timeout=None) if obstacle == "quota" else limiter.pause("api", HOUR)
    for number in range(3):
        broker.publish("Order", number)
    attempts = []

    def handle(message):
        attempts.append(message.attempt)
        limiter.run(int, "q")

    with Consumer(broker, "default", handle, max_attempts=1, **consumer):
        stats = eventually(lambda: (now := broker.stats("default"))["delayed"] + now["dead"] == 3 and now)
    assert stats["dead"] == 0

    limiter = make(RatePool(Limit(100, per=HOUR)), broker=broker)
    limiter.resume("api")
    broker.retry_now("default", [message.id for message in broker.peek("default")])
    with Consumer(broker, "default", handle, max_attempts=1):
        eventually(lambda: limiter.stats()["granted"] == 3)
    assert set(attempts) == {1}


def test_new_limits_reach_another_processs_waiting_call_and_outlast_restarts(make, broker, in_thread, slow_database):
    pool = RatePool(Limit(1, per=HOUR))
    one, two = make(pool, broker=broker), make(pool, broker=broker)
    two.run(int, "q")
    call = in_thread(two.run, lambda: "ran", "q")
    waiting(two, 1)
    one.set_limits("api", Limit(4, per=HOUR))
    one.set_limits("api", Limit(7, per=HOUR), key="secret")
    assert call.result(20) == "ran"
    one.close()
    two.close()
    assert [admitted(make(pool, broker=broker), key=key) for key in (None, "secret")] == [2, 7]
    assert "secret" not in str(broker.database.query("TABLE wsqueue.limiter_override"))


def test_quotas_show_only_the_limits_in_force_and_can_be_asked_about_a_key(make, broker, slow_database):
    def shown(**options):
        return [(q["count"], q["used"], q["left"], q["source"]) for q in quotas(broker.database, **options)]

    with make(RatePool(Limit(99, per=HOUR)), broker=broker) as before_the_deploy:
        before_the_deploy.run(int, "q", key="a", cost=2)
    limiter = make(RatePool(Limit(10, per=HOUR), Limit(50, per=HOUR, all_keys=True)), broker=broker)
    limiter.run(int, "q")
    assert shown() == [(10, 1, 9, "code"), (50, 3, 47, "code")]
    limiter.set_limits("api", Limit(5, per=HOUR), key="a")
    assert shown(key="a", pool="api") == [(5, 2, 3, "key"), (50, 3, 47, "code")]
    assert shown(pool="another") == []


def test_what_is_owed_or_observed_in_an_outage_is_sent_after_it(make, proxy, remote, broker, slow_database):
    pool = RatePool(Limit(100, per=HOUR, unit="tokens"))
    limiter, other = make(pool, broker=remote), make(pool, broker=broker)
    with limiter.slot("q", cost={"tokens": 10}) as grant:
        proxy.refuse()
        proxy.cut()
        grant.settle(tokens=95)
        grant.settle(tokens=80)
        limiter.observe("api", 1, HOUR, key="k")
        with pytest.raises(DatabaseError):
            limiter.set_limits("api", Limit(1))
    proxy.accept()
    eventually(lambda: not limiter.stats()["unreachable"])
    assert [admitted(other, key=key, cost={"tokens": 10}) for key in (None, "k")] == [2, 1]


def test_a_grant_that_was_moved_to_its_late_start_can_still_be_settled(make, broker, slow_database, monkeypatch):
    monkeypatch.setattr("wsqueue.limiter.postgres.limits.MAX_LEAD", 0)
    limiter = make(RatePool(Limit(100, per=HOUR, unit="tokens")), broker=broker)
    for moved_first in (True, False):
        with limiter.slot("q", key=moved_first, cost={"tokens": 90}) as grant:
            if moved_first:
                limiter.pause("api", 0)
            grant.settle(tokens=30)
        assert admitted(limiter, key=moved_first, cost={"tokens": 10}) == 7
