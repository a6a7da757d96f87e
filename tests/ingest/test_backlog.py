"""A takeover by a connected standby, on a simulated clock."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsqueue.ingest.backlog import Backlog, LoggedIds, Predecessor
from wsqueue.websocket.chunk import Chunk, Coverage
from wsqueue.websocket.overlap import HoldLimits

SYMBOLS = 5
ROOMY = HoldLimits(10**6, 10**9)


def arrivals(chance, start, delay, skew):
    """When a connection that subscribes at ``start`` gets each event. Event n happens at n hundredths of a second."""
    delays = [delay + chance.uniform(0, skew) for _ in range(SYMBOLS)]
    return sorted((n / 100 + delays[n % SYMBOLS], n) for n in range(int(start * 100), 3000))


def coverage_from(began):
    coverage = Coverage(began)
    coverage.began = began
    return coverage


def take_over(leader, standby, began, limits=ROOMY):
    """The leader dies at 20 s, and the standby leads at 23 s. Returns all that is stored, and if it was seamless."""
    stored = [n for at, n in leader if at < 20]
    log = [LoggedIds([str(n)], not index) for index, n in enumerate(stored)]
    backlog, coverage = Backlog(limits, 5), coverage_from(began)
    backlog.add(Chunk([n], "standby", at, 10, None, coverage, [str(n)]) for at, n in standby if at < 23)
    assert backlog.count <= limits.items
    chunks, continued, _ = backlog.take_over(Predecessor(log, 20, 20), coverage, 23)
    live = [n for at, n in standby if at >= 23 and n not in set(stored[-500:])]
    return stored + [n for chunk in chunks for n in chunk.items] + live, continued is coverage


def complete(events):
    """Checks that each symbol is in order and has no duplicate, and returns whether none has a hole."""
    symbols = [[n for n in events if n % SYMBOLS == symbol] for symbol in range(SYMBOLS)]
    assert all(own == sorted(set(own)) for own in symbols)
    return all(own == list(range(own[0], 3000, SYMBOLS)) for own in symbols)


@given(st.integers(), st.floats(0, 2), st.floats(0, 2), st.floats(1, 15))
def test_each_event_is_stored_once_and_in_order_whoever_is_ahead_or_began_first(seed, leader_delay, delay, began):
    chance = random.Random(seed)
    events, seamless = take_over(arrivals(chance, 8, leader_delay, 0.5), arrivals(chance, began, delay, 0.5), began)
    assert complete(events) and seamless


@given(st.integers(), st.floats(0, 1), st.floats(17, 22), st.integers(200, 600))
def test_a_standby_that_came_late_or_had_no_room_never_hides_a_gap(seed, leader_delay, began, room):
    chance = random.Random(seed)
    leader, standby = arrivals(chance, 1, leader_delay, 0.5), arrivals(chance, began, 0, 0)
    events, seamless = take_over(leader, standby, began, HoldLimits(room, 10**9))
    assert complete(events) or not seamless


def test_a_leader_that_dies_in_a_stall_just_after_the_standby_subscribed_never_hides_a_gap():
    for seed in range(100):
        chance, began = random.Random(seed), 19.8 + seed / 500
        leader, standby = arrivals(chance, 1, 0, 0.2), arrivals(chance, began, 0, 0.2)
        events, seamless = take_over(leader, [(at if at < 20 else max(at, 22), n) for at, n in standby], began)
        assert complete(events) or not seamless


def backlog_of(coverage, *items):
    backlog = Backlog(ROOMY, 5)
    backlog.add(Chunk([item], "standby", at, 10, None, coverage, [id]) for at, item, id in items)
    return backlog


def items_of(takeover):
    return [item for chunk in takeover.chunks for item in chunk.items]


def test_a_quiet_feed_has_no_gap_if_the_standby_was_there_in_time():
    for began, seamless in ((10, True), (20.5, False)):
        coverage = coverage_from(began)
        backlog = backlog_of(coverage, (began, "welcome", None), (22, "trade", "2"), (22, "pong", None))
        takeover = backlog.take_over(Predecessor([LoggedIds(["1"], True)], 20, 20), coverage, 23)
        assert (takeover.continued is coverage) == seamless
        assert items_of(takeover) == ["welcome"] * (not seamless) + ["trade", "pong"]


@given(st.integers(), st.floats(10, 19.5))
def test_what_is_dropped_after_a_leader_that_died_soon_after_its_gap_is_reported(seed, resumed):
    chance, coverage = random.Random(seed), coverage_from(1)
    leader, standby = arrivals(chance, resumed, 0, 2), arrivals(chance, 1, 0, 0.5)
    stored = [n for at, n in leader if at < 20]
    backlog = backlog_of(coverage, *((at, n, str(n)) for at, n in standby))
    log = [LoggedIds([str(n)], not index) for index, n in enumerate(stored)]
    takeover = backlog.take_over(Predecessor(log, 20, 20), coverage, 31)
    lost = {n for _, n in leader}.difference(stored, items_of(takeover))
    since, until = takeover.skipped or (0, 0)
    assert all(since <= at <= until for at, n in standby if n in lost)
    assert resumed > 12 or not takeover.skipped


@pytest.mark.parametrize("leader_stalls", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_after_a_stall_nothing_from_the_leaders_gap_is_stored_out_of_order(seed, leader_stalls):
    def stalled(events):
        return [(since + 7 if since <= at < since + 7 else at, n) for at, n in events]

    chance = random.Random(seed)
    since = 10 + seed / 20 if leader_stalls else 9
    leader, standby = arrivals(chance, 10, 0, 0.5), arrivals(chance, 1, 0, 0.5)
    events, seamless = take_over(stalled(leader) if leader_stalls else leader, stalled(standby), 1)
    assert complete(events) and seamless


def test_what_a_stalled_standby_drops_after_the_leaders_gap_is_reported():
    coverage = coverage_from(1)
    feed = sorted((n / 100 + (n % SYMBOLS == 0), n) for n in range(100, 3000))
    stored = [n for at, n in feed if n >= 1000 and at < 11.5]
    backlog = backlog_of(coverage, *((19 if 11 <= n / 100 < 19 else n / 100, n, str(n)) for n in range(100, 3000)))
    log = [LoggedIds([str(n)], not index) for index, n in enumerate(stored)]
    takeover = backlog.take_over(Predecessor(log, 11.5, 11.5), coverage, 31)
    assert takeover.skipped or {*stored, *items_of(takeover)} >= set(range(1000, 3000))


def test_a_sparse_feed_has_no_gap_although_other_items_have_overflowed_the_backlog():
    coverage, backlog = coverage_from(0), Backlog(HoldLimits(100, 10**9), 5)
    backlog.add(Chunk([n], "standby", n, 10, None, coverage, [None if n % 30 else str(n)]) for n in range(1000))
    log = [LoggedIds([str(n)], not n) for n in range(0, 1000, 30)]
    assert backlog.take_over(Predecessor(log, 999, 999), coverage, 1000).continued is coverage


def test_a_rare_symbol_that_the_leader_lacked_from_the_start_is_a_gap():
    coverage = coverage_from(10)
    common = [(10 + n / 10, n, str(n)) for n in range(100)]
    backlog = backlog_of(coverage, *common[:20], (12, "rare", "rare"), *common[20:])
    log = [LoggedIds(["earlier"], True), LoggedIds([id for *_, id in common], False)]
    takeover = backlog.take_over(Predecessor(log, 20, 20), coverage, 23)
    assert (items_of(takeover), takeover.continued) == (["rare"], None)


def test_after_a_leader_without_item_id_nothing_is_doubled_and_the_gap_is_told():
    coverage = coverage_from(10)
    backlog = backlog_of(coverage, (19, "stored", "1"), (26, "later", "2"))
    takeover = backlog.take_over(Predecessor(None, 20, 0), coverage, 27)
    assert (items_of(takeover), takeover.continued) == (["later"], None)


def test_its_bytes_are_bounded_too():
    backlog = Backlog(HoldLimits(10**6, 10_000), 5)
    for n in range(1000):
        backlog.add([Chunk([n], "standby", n, 700, ids=[str(n)])])
    assert (backlog.count, backlog.size) == (10, 10_000)
