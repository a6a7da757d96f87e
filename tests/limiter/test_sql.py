"""The SQL functions, on a database whose clock the test sets."""

import itertools
import json
from collections import namedtuple

import pytest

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
            (waiter.queue, model.ORDERS[waiter.queue], waiter.since, {"": waiter.cost}, 0, 0, waiter.max_wait)
            for waiter in waiters
        ]
        halves = [(size // 2, span) for size, span in windows]
        request = {
            "client": client,
            "number": next(self.numbers),
            "units": [""],
            "lead": 0,
            "windows": {"": {"": windows}, "mail": {"": halves}},
            "upkeep": {"declared": "[]", "history": max((span for _, span in windows), default=1)},
            "keys": {key: {"running": running, "waiters": waiters}},
            **more,
        }
        [(answer,)] = self.query(
            "SET LOCAL test.now = %s; SELECT wsqueue.limiter_sync(%s, %s)",
            (now, pool, json.dumps(request)),
        )
        self.answer = answer
        return answer["keys"].get(key)


@pytest.fixture
def tables(broker):
    return Tables(broker.database)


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
    refund = {"key": "", "queue": "mail", "refund": {"": 3}, "at": at}
    assert tables.sync(3, windows, [Waiting("mail", 1, 0)] * 5, corrections=[refund])["granted"] == [0, 1, 2]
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

    tables.sync(1, [(5, 10)], [Waiting("web", 1, 0)], pool="abandoned", pauses=[["k", 5]])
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
    unused = {"key": "", "queue": "web", "refund": {"": 0}, "at": 19_999}
    # This plans the statements for tables that are all but empty.
    tables.sync(1, windows, [Waiting("web", 1, 0)], pauses=[["k", 10**9]], corrections=[unused])
    if analysed == "small":
        tables.query(analyse)
        tables.sync(1, windows, [Waiting("web", 20_000, 0)], corrections=[unused])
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
    assert rows_read(tables, "grant", 30_002, windows, corrections=[unused], counter=blocks)[0] < 60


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
        tables.query("ANALYZE wsqueue.limiter_demand, wsqueue.limiter_retention, wsqueue.limiter_pool")
    slot = {"windows": [(1000, 10**9)], "max_concurrency": 2}
    with broker.transaction() as old, old.cursor() as cursor:
        cursor.execute("SELECT txid_current()")
        for now in range(1, 40):
            assert tables.sync(now, waiters=[Waiting("web", 1, 0)], **slot)["granted"] == [0]
            tables.sync(now, **slot)
        tables.sync(40, client=2, running=1, **slot)
        for table in ("demand", "retention", "pool"):
            count, decision = rows_read(tables, table, 41, waiters=[Waiting("web", 1, 0)] * 2, **slot)
            assert (count < 25, decision["granted"]) == (True, [0]), table


def test_history_is_still_forgotten_after_the_clock_was_set_back(tables):
    for now in (1000, 2000, 3000, 100, 5000):
        tables.sync(now, [(5, 10)], [Waiting("web", 1, 0)], key=str(now))
    assert tables.query("SELECT DISTINCT at FROM wsqueue.limiter_grant") == [(5000,)]


def test_a_clock_that_is_set_back_an_hour_stalls_no_window_and_no_pause(tables):
    second, hour = 10**6, 3600 * 10**6
    windows = [(1, 10 * second)]
    assert tables.sync(2 * hour, windows, [Waiting("web", 1, 0)], pauses=[["k", 20 * second]])["granted"] == [0]
    asks = [(0, ""), (9, ""), (10, ""), (19, "k"), (20, "k")]
    granted = [
        tables.sync(hour + at * second, windows, [Waiting("web", 1, 0, 0)], key=key)["granted"] for at, key in asks
    ]
    assert granted == [[], [], [0], [], [0]]


def test_a_refund_for_a_grant_that_a_failover_lost_gives_nothing_away(tables):
    windows = [(4, 100)]
    for now in (1, 20, 30):
        tables.sync(now, windows, [Waiting("web", 1, 0)])
    lost = {"key": "", "queue": "web", "refund": {"": 3}, "at": 10}
    assert tables.sync(40, windows, [Waiting("web", 1, 0)] * 4, corrections=[lost])["granted"] == [0]


def test_many_refunds_rewrite_the_later_totals_once_and_change_no_figure(tables):
    windows, second = [(1000, 10**9)], 10**6
    times = [tables.sync(now, windows, [Waiting("web", 10, 0)])["at"] for now in range(1, 31)]
    totals = "SELECT max(total), sum(cost) FROM wsqueue.limiter_grant GROUP BY log"
    for at in times[:20]:
        tables.sync(100, windows, corrections=[{"key": "", "queue": "web", "refund": {"": 4}, "at": at}])
    assert tables.query(totals) == [(300, 300)] * 2
    for now in (101, 2 * second):
        assert tables.sync(now, windows, [Waiting("web", 781, 0, 0)])["granted"] == []
    assert tables.query(totals) == [(220, 220)] * 2
    assert tables.sync(now, windows, [Waiting("web", 780, 0)])["granted"] == [0]


@pytest.mark.parametrize("analysed", ["never", "empty"])
def test_the_usual_grant_and_an_observation_read_a_few_rows_whatever_other_keys_have(tables, analysed):
    windows, log = [(20_000, 10**9)], "api\n\n"
    if analysed == "empty":
        tables.query("ANALYZE wsqueue.limiter_grant, wsqueue.limiter_pause, wsqueue.limiter_observation")
    fresh = {"keys": [""], "checks": [["", log, 19_999, windows[0]]], "charges": [["", log, 1]]}
    options = {"fresh": fresh, "observations": {"other": [["", 5, 10**9, None]]}, "overrides": {}}
    tables.sync(1, windows, [Waiting("web", 1, 0)], **options)
    tables.query(
        "INSERT INTO wsqueue.limiter_grant SELECT n, 1, n, 'api', %s FROM generate_series(2, 5000) AS n;"
        " INSERT INTO wsqueue.limiter_pause SELECT 'api', n, 1e9 FROM generate_series(1, 1000) AS n;"
        " INSERT INTO wsqueue.limiter_override SELECT 'api', n, '[]' FROM generate_series(1, 1000) AS n;"
        " INSERT INTO wsqueue.limiter_observation SELECT n, 1e9 + n, '{}' FROM generate_series(1, 1000) AS n",
        [log],
    )
    for now, table in enumerate(("grant", "pause", "override", "observation"), 30_000):
        assert rows_read(tables, table, now, windows, [Waiting("web", 1, 0)], **options)[0] < 20, table
        assert tables.answer["at_once"] == [""]
