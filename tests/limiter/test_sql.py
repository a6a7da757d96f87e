"""The SQL functions, on a database whose clock the test sets."""

import itertools
import json
from collections import namedtuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.limiter import model

Waiting = namedtuple("Waiting", "queue cost since max_wait", defaults=[10**12])


class Tables:
    def __init__(self, database):
        self.query = database.query
        self.numbers = itertools.count(1)
        self.query(
            "CREATE OR REPLACE FUNCTION wsqueue.limiter_now() RETURNS bigint"
            " LANGUAGE sql AS $$ SELECT current_setting('test.now')::bigint $$"
        )

    def sync(self, now, windows, waiters=(), *, pool="api", client=1, key="", running=0, **more):
        waiters = [
            (waiter.queue, model.ORDERS[waiter.queue], waiter.since, waiter.cost, 0, 0, waiter.max_wait)
            for waiter in waiters
        ]
        request = {
            "client": client,
            "number": next(self.numbers),
            "windows": windows,
            "shares": {queue: model.share_of(queue, windows) for queue in model.ORDERS},
            "prune": True,
            "pauses": [],
            "refunds": [],
            "keys": [{"key": key, "running": running, "waiters": waiters}],
            **more,
        }
        [(answer,)] = self.query(
            "SET LOCAL test.now = %s; SELECT wsqueue.limiter_sync(%s, %s)",
            (now, pool, json.dumps(request)),
        )
        return answer["keys"][0]


@pytest.fixture
def tables(broker):
    return Tables(broker.database)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    model.windows,
    st.lists(
        st.tuples(st.integers(1, 4), st.integers(1, 2), st.lists(model.arrivals, max_size=4)), min_size=6, max_size=14
    ),
)
def test_two_processes_are_served_as_one_line(tables, windows, steps):
    pool, rules, now = f"pool {next(tables.numbers)}", model.Model(windows), 100
    waiting = {}  # the client of each waiter
    for pause, client, arrivals in steps:
        now += pause
        for queue, cost in arrivals:
            waiting[Waiting(queue, model.capped_cost(queue, cost, windows), next(tables.numbers))] = client
        own = sorted(
            (waiter for waiter in waiting if waiting[waiter] == client), key=lambda waiter: model.ORDERS[waiter.queue]
        )
        decision = tables.sync(now, windows, own, pool=pool, client=client)

        # Serve everybody by the rules. The other process's calls only have room left for them.
        trial, line = model.Model(windows, rules.grants.copy()), list(waiting)
        while first := trial.first(line, now):
            line.remove(first)
            trial.grants.append((now, first.queue, first.cost))
        granted = [own[place] for place in decision["granted"]]
        assert granted == [waiter for waiter in own if waiter not in line]
        for waiter in granted:
            del waiting[waiter]
            rules.grants.append((now, waiter.queue, waiter.cost))
    rules.check()


def test_a_refusal_gives_the_exact_time(tables):
    windows = [(4, 10), (6, 100)]
    for now in (1, 2, 3, 4):
        assert tables.sync(now, windows, [Waiting("web", 1, 0)])["granted"] == [0]
    available_at = [tables.sync(5, windows, [Waiting("web", cost, 0)])["available_at"]["web"] for cost in (1, 2, 3, 4)]
    assert available_at == [11, 12, 101, 102]


def test_room_is_left_for_a_call_elsewhere_until_its_timeout_and_no_longer(tables):
    windows = [(3, 1000)]
    assert tables.sync(1, windows, [Waiting("web", 1, 0), Waiting("web", 3, 1, max_wait=50)])["granted"] == [0]
    granted = [tables.sync(now, windows, [Waiting("web", 1, now)], client=2)["granted"] for now in (50, 51)]
    assert granted == [[], [0]]


@pytest.mark.parametrize("queue", ["web", "mail"], ids=["limit", "share"])
def test_a_call_that_cannot_wait_holds_up_nobody_in_its_own_sync(tables, queue):
    waiters = [
        Waiting(queue, 2, 0),
        Waiting(queue, 9, 1, max_wait=0),
        Waiting(queue, 2, 2, max_wait=0),
        Waiting(queue, 9, 3),
        Waiting(queue, 1, 4),
    ]
    assert tables.sync(1, [(10, 1000)], waiters, max_concurrency=2)["granted"] == [0, 2]


def test_a_refund_frees_its_own_cost_and_keeps_later_grants_whole(tables):
    windows = [(10, 100)]
    at = tables.sync(1, windows, [Waiting("mail", 3, 0), Waiting("mail", 1, 0)])["at"]
    tables.sync(2, windows, [Waiting("mail", 1, 0)])
    refund = {"key": "", "queue": "mail", "cost": 3, "at": at}
    assert tables.sync(3, windows, [Waiting("mail", 1, 0)] * 5, refunds=[refund])["granted"] == [0, 1, 2]
    assert len(tables.sync(101, windows, [Waiting("web", 1, 0)] * 10)["granted"]) == 6


def test_a_clock_that_is_set_back_gives_nothing_away(tables):
    windows = [(2, 100)]
    granted = [tables.sync(now, windows, [Waiting("web", 1, 0)])["granted"] for now in (1000, 500, 700, 1099, 1100)]
    assert granted == [[0], [0], [], [], [0]]


def test_a_sync_that_was_held_up_cannot_free_a_slot(tables):
    assert tables.sync(1, [], [Waiting("web", 1, 0)], max_concurrency=1, number=9)["granted"] == [0]
    tables.sync(2, [], max_concurrency=1, number=8)
    assert tables.sync(3, [], [Waiting("web", 1, 0)], max_concurrency=1, client=2)["granted"] == []


def test_history_is_kept_for_the_longest_limit_of_any_process_and_no_longer(tables):
    def rows():
        return tables.query("SELECT pool, count(DISTINCT at) FROM wsqueue.limiter_grant GROUP BY 1 ORDER BY 1")

    tables.sync(1, [(5, 10)], [Waiting("web", 1, 0)], pool="abandoned", pauses=[{"key": "k", "duration": 5}])
    tables.sync(1, [(3, 1000)], client=2)
    for now in (100, 200, 300):
        tables.sync(now, [(5, 10)], [Waiting("web", 1, 0)])
    assert tables.sync(400, [(3, 1000)], [Waiting("web", 1, 0)], client=2)["available_at"] == {"web": 1100}
    tables.sync(1200, [(5, 10)])
    assert rows() == [("abandoned", 1), ("api", 1)]
    tables.sync(10**8, [(5, 10)])
    assert rows() == tables.query("SELECT * FROM wsqueue.limiter_pause") == []


def rows_read(tables, table, *sync, counter="pg_stat_get_xact_tuples_returned", **more):
    """How many rows and index entries of the table one sync goes through, dead ones too, and its decision."""
    reads = (
        f"(SELECT sum({counter}(oid)) FROM pg_class WHERE relname LIKE 'limiter_{table}%%'"
        " AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'wsqueue.limiter_grant'::regclass))"
    )
    query, counts = tables.query, []

    def counting(sql, params):
        setup, _, statement = sql.rpartition("SELECT ")
        [(before, answer, after)] = query(f"{setup} SELECT {reads}, {statement}, {reads}", params)
        counts.append(after - before)
        return [(answer,)]

    tables.query = counting
    try:
        decision = tables.sync(*sync, **more)
    finally:
        tables.query = query
    return counts[0], decision


@pytest.mark.parametrize("analysed", ["never", "empty", "small"])
def test_a_grant_reads_a_few_rows_however_many_the_tables_hold(tables, analysed):
    windows = [(20_000, 10**9)]
    analyse = "ANALYZE wsqueue.limiter_grant, wsqueue.limiter_pause"
    if analysed == "empty":
        tables.query(analyse)
    unused = {"key": "", "queue": "web", "cost": 0, "at": 19_999}
    # This plans the statements for tables that are all but empty.
    tables.sync(1, windows, [Waiting("web", 1, 0)], pauses=[{"key": "k", "duration": 10**9}], refunds=[unused])
    if analysed == "small":
        tables.query(analyse)
        tables.sync(1, windows, [Waiting("web", 20_000, 0)], refunds=[unused])
    tables.query(
        "INSERT INTO wsqueue.limiter_grant"
        " SELECT n, 1, n, 'api', wsqueue.limiter_log('api', '') FROM generate_series(2, 19999) AS n;"
        " INSERT INTO wsqueue.limiter_pause SELECT 'api', n, 1e9 FROM generate_series(1, 1000) AS n"
    )
    waiters = [Waiting("web", 1, 0), Waiting("web", 9000, 0)]
    count, decision = rows_read(tables, "grant", 30_000, windows, waiters)
    assert (decision["granted"], decision["available_at"]) == ([0], {"web": 10**9 + 9000})
    assert 0 < count < 20
    assert rows_read(tables, "pause", 30_001, windows, waiters)[0] < 20
    blocks = "pg_stat_get_xact_blocks_fetched"
    assert rows_read(tables, "grant", 30_002, windows, refunds=[unused], counter=blocks)[0] < 60


def test_history_that_an_old_transaction_keeps_from_vacuum_is_not_read_again(tables, broker):
    windows = [(20_000, 10_000)]
    with broker.transaction() as old, old.cursor() as cursor:
        cursor.execute("SELECT txid_current()")
        tables.sync(1, windows, [Waiting("web", 1, 0)])
        tables.query(
            "INSERT INTO wsqueue.limiter_grant"
            " SELECT n, 1, n, 'api', wsqueue.limiter_log('api', '') FROM generate_series(2, 5000) AS n"
        )
        for now in range(20_000, 20_004):
            tables.sync(now, windows, [Waiting("web", 1, 0)])
        assert tables.query("SELECT min(at) FROM wsqueue.limiter_grant") == [(20_000,)]
        assert rows_read(tables, "grant", 20_005, windows, [Waiting("web", 1, 0)])[0] < 20


@pytest.mark.parametrize("analysed", [False, True])
def test_slots_that_were_given_back_under_an_old_transaction_are_not_read_again(tables, broker, analysed):
    if analysed:
        tables.query("ANALYZE wsqueue.limiter_demand, wsqueue.limiter_limit")
    slot = {"windows": [(1000, 10**9)], "max_concurrency": 2}
    with broker.transaction() as old, old.cursor() as cursor:
        cursor.execute("SELECT txid_current()")
        for now in range(1, 40):
            assert tables.sync(now, waiters=[Waiting("web", 1, 0)], **slot)["granted"] == [0]
            tables.sync(now, **slot)
        tables.sync(40, client=2, running=1, **slot)
        for table in ("demand", "limit", "watermark"):
            count, decision = rows_read(tables, table, 41, waiters=[Waiting("web", 1, 0)] * 2, **slot)
            assert (count < 25, decision["granted"]) == (True, [0]), table


def test_history_is_still_forgotten_after_the_clock_was_set_back(tables):
    for now in (1000, 2000, 3000, 100, 5000):
        tables.sync(now, [(5, 10)], [Waiting("web", 1, 0)], key=str(now))
    assert tables.query("SELECT DISTINCT at FROM wsqueue.limiter_grant") == [(5000,)]
