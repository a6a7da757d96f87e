"""The rules of ids and of a rotation, on a simulated clock."""

import random
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsqueue import Fatal
from wsqueue.websocket.chunk import Chunk
from wsqueue.websocket.identity import DUPLICATE, Identifier, RecentIds
from wsqueue.websocket.overlap import HoldLimits, Overlap

SYMBOLS = 5


def arrivals(chance, start, delay, skew):
    """When a connection that subscribes at ``start`` gets each event. Event n happens at n hundredths of a second."""
    delays = [delay + chance.uniform(0, skew) for _ in range(SYMBOLS)]
    return sorted((n / 100 + delays[n % SYMBOLS], n) for n in range(int(start * 100), 2500))


def rotate(old, new, seconds, limit, cut_at=None):
    """The events as they are delivered if the new connection subscribes at 5 s, and whether that passed as seamless."""
    recent, delivered, idle, heard = RecentIds(10**6), [], 0, 0
    overlap = Overlap(recent, seconds, HoldLimits(limit, 10**9))
    overlap.subscribed(5)
    old, new = old[::-1], new[::-1]

    def deliver(events):
        marked = recent.mark_duplicates(list(map(str, events)), 0)
        delivered.extend(n for n, id in zip(events, marked, strict=True) if id != DUPLICATE)

    for now in (tick / 20 for tick in range(1600)):
        while new and new[-1][0] <= now and overlap.room():
            n = new.pop()[1]
            overlap.hold(Chunk([n], "new", now, 1, ids=[str(n)]))
        while old and old[-1][0] <= now:
            heard, n = old.pop()
            overlap.delivered([str(n)])
            deliver([n])
        idle += 0.04
        seamless = overlap.seamless_if_cut(heard) if cut_at and now >= cut_at else overlap.verdict(now, idle, heard)
        if seamless is not None:
            held = [n for chunk in overlap.release() for n in chunk.items]
            assert len(held) <= limit
            deliver(held + [n for _, n in reversed(new)])
            return delivered, seamless
    raise AssertionError("the rotation never ended")


def in_order(events):
    return all((own := [n for n in events if n % SYMBOLS == s]) == sorted(set(own)) for s in range(SYMBOLS))


@given(st.integers(), st.floats(0, 2), st.floats(0, 2), st.sampled_from([300, 10**6]))
def test_each_event_comes_once_and_in_order_whichever_connection_is_ahead(seed, old_delay, new_delay, limit):
    chance = random.Random(seed)
    events, seamless = rotate(arrivals(chance, 0, old_delay, 0.5), arrivals(chance, 5, new_delay, 0.5), 5, limit)
    assert seamless and in_order(events) and sorted(events) == list(range(2500))


@given(st.integers(), st.floats(0, 2))
def test_the_old_connection_stays_beyond_the_overlap_until_it_has_caught_up(seed, old_delay):
    chance = random.Random(seed)
    events, seamless = rotate(arrivals(chance, 0, old_delay, 0.3), arrivals(chance, 5, 0, 0.1), 0.5, 10**6)
    assert seamless and in_order(events) and len(events) == 2500


@given(st.integers(), st.floats(0, 1), st.floats(5, 8))
def test_a_cut_that_loses_events_never_passes_as_seamless(seed, old_delay, cut_at):
    chance = random.Random(seed)
    events, seamless = rotate(arrivals(chance, 0, old_delay, 0.5), arrivals(chance, 5, 0, 0), 5, 10**6, cut_at)
    assert in_order(events) and (len(events) == 2500 or not seamless) and (seamless or cut_at < 7.2)


def stalled(events, since, seconds):
    return [(since + seconds if since <= at < since + seconds else at, n) for at, n in events]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("seconds", "cut"), [(6, False), (12, False), (70, False), (2, True)])
def test_a_feed_that_stalls_as_the_overlap_begins_never_hides_a_gap(seed, seconds, cut):
    for since in (5 + hundredths / 100 for hundredths in range(0, 60, 3)):
        chance = random.Random(seed)
        old, new = (stalled(arrivals(chance, start, 0, 0.2 if cut else 2), since, seconds) for start in (0, 5))
        events, seamless = rotate(old, new, 5, 10**6, since + 1 if cut else None)
        assert in_order(events) and (len(events) == 2500 or not seamless) and (seamless or cut or seconds == 70)


def test_a_rotation_ends_although_its_reader_lags_and_items_without_an_id_fill_the_hold():
    overlap = Overlap(RecentIds(10), 2, HoldLimits(3, 10**6))
    overlap.subscribed(0)
    overlap.hold(Chunk([1, 2, 3, 4], "new", 0, 1, ids=["a", None, None, None]))
    overlap.delivered(["a"])
    assert [overlap.verdict(now, 0, -1) for now in (0, 1, 2)] == [None, None, True]


def test_a_stalled_feed_gets_few_pings():
    overlap = Overlap(RecentIds(10), 5, HoldLimits(10, 1000))
    overlap.subscribed(0)
    assert 2 <= sum(overlap.ping_due(tenths / 10, -1) for tenths in range(600)) <= 12


def test_a_quiet_feed_is_not_changed_while_the_old_connection_has_unread_messages():
    overlap = Overlap(RecentIds(10), 5, HoldLimits(10, 1000))
    overlap.subscribed(0)
    verdicts = [overlap.verdict(now, idle, 3) for now, idle in [(3, 0), (6, 1), (60, 1), (61, 2)]]
    assert verdicts == [None, None, None, True]


@pytest.mark.parametrize("snapshot", [False, True])
@pytest.mark.parametrize(("heard_at", "alive"), [(0.5, False), (1.1, True)])
def test_on_a_quiet_feed_the_old_connection_must_show_that_it_is_alive(heard_at, alive, snapshot):
    recent = RecentIds(10)
    recent.add(["earlier"], 0)
    overlap = Overlap(recent, 5, HoldLimits(10, 1000))
    overlap.subscribed(0)
    if snapshot:
        overlap.hold(Chunk(["earlier"], "new", 0, 1, ids=["earlier"]))
    assert [overlap.ping_due(now, heard_at) for now in (0.9, 1.2, 1.3)] == [False, not alive, False]
    assert overlap.seamless_if_cut(heard_at) == alive
    verdicts = (overlap.verdict(now, now, now if alive else heard_at) for now in range(70))
    assert next(verdict for verdict in verdicts if verdict is not None) == alive


def test_an_early_common_event_does_not_spare_the_old_connection_its_ping():
    recent = RecentIds(10)
    overlap = Overlap(recent, 5, HoldLimits(10, 1000))
    overlap.subscribed(0)
    overlap.hold(Chunk(["a"], "new", 0.4, 1, ids=["a"]))
    overlap.delivered(["a"])
    assert not overlap.seamless_if_cut(0.4) and overlap.ping_due(1.1, 0.4) and overlap.seamless_if_cut(1.1)


@pytest.mark.parametrize("answers", [False, True])
@pytest.mark.parametrize("resubscribed", [False, True])
def test_events_that_a_quiet_old_connection_lacks_are_no_gap_if_it_was_not_subscribed(resubscribed, answers):
    overlap, heard_at = Overlap(RecentIds(10), 5, HoldLimits(1000, 10**6)), 0
    overlap.subscribed(0)
    for now in range(1, 100):
        overlap.hold(Chunk([now], "new", now, 1, ids=[str(now)]))
        if overlap.ping_due(now, heard_at) and answers:
            heard_at = now
        if (seamless := overlap.verdict(now, now, heard_at, resubscribed=resubscribed)) is not None:
            break
    assert seamless is (resubscribed and answers)


@pytest.mark.parametrize(("lag", "complete"), [(5.5, True), (12, False)])
def test_a_rare_symbol_that_lags_by_more_than_the_overlap_is_waited_for_or_reported(lag, complete):
    rare, chance = [(4.9, 10_000), (8.5, 10_005)], random.Random(0)
    old = sorted(arrivals(chance, 0, 0, 0) + [(at + lag, n) for at, n in rare])
    events, seamless = rotate(old, sorted(arrivals(chance, 5, 0, 0) + rare[1:]), 5, 10**6)
    assert (10_000 in events, seamless) == (complete, complete)


@given(st.integers(), st.floats(5, 12))
def test_a_server_that_is_slow_to_subscribe_does_not_shorten_the_overlap(seed, subscribed):
    chance = random.Random(seed)
    events, seamless = rotate(arrivals(chance, 0, 0, 2), arrivals(chance, subscribed, 0, 2), 5, 10**6)
    assert seamless and sorted(events) == list(range(2500))


@given(st.lists(st.lists(st.sampled_from([None, *"abcdefghijkl"]), max_size=6)))
def test_exactly_the_repeated_ids_are_marked(chunks):
    recent, seen = RecentIds(100), set()
    for ids in chunks:
        expected = [id and (DUPLICATE if id in seen else seen.add(id) or id) for id in ids]
        assert recent.mark_duplicates(ids, 0) == expected


def test_ids_are_forgotten_by_count_and_by_age():
    recent = RecentIds(3000, max_age=100)
    for start in range(0, 100_000, 50):
        recent.mark_duplicates([str(n) for n in range(start, start + 50)], 0)
        assert min(start, 3000) <= len(recent) <= 4200
    assert recent.mark_duplicates(["0", "97000"], 100) == ["0", DUPLICATE]
    assert recent.mark_duplicates(["0", "97000"], 102) == [DUPLICATE, "97000"]


def test_selecting_keeps_the_items_of_one_message_together():
    chunk = Chunk(list("abcde"), "c", 0, 50, ["ab", None, "cd", None, "e"], ids=list("abcde"))
    chunk = chunk.select([False, False, False, True, True])
    assert (chunk.items, chunk.origins, chunk.ids) == (list("cde"), ["cd", None, "e"], [DUPLICATE, "d", "e"])


def test_what_item_id_may_give(caplog):
    def item_id(item):
        if isinstance(item, Exception):
            raise item
        return item

    identify, one = Identifier("feed", item_id).identify, uuid.UUID(int=1)
    assert identify([1, "é", ("BTC", 7), one, None]) == (["1", "é", "BTC:7", str(one), None], None)
    assert not caplog.records
    for bad in (1.5, True, "", "a\0", "\ud800", "x" * 201, 10**5000, KeyError(), StopIteration()):
        assert identify([bad]) == ([None], None) and identify(["a", bad, "b"]) == (["a", None, "b"], None)
    assert len(caplog.records) == 4  # one for each type of error
    assert identify([1, fatal := Fatal("no"), 2]) == (["1"], fatal)


@pytest.mark.parametrize("limits", [HoldLimits(3, 10**6), HoldLimits(10**6, 1000)])
def test_what_is_held_is_bounded_and_makes_room_as_the_old_connection_catches_up(limits):
    overlap = Overlap(RecentIds(10), 5, limits)
    for id in "abc":
        assert overlap.room()
        overlap.hold(Chunk([id], "new", 0, 100, ids=[id]))
    assert overlap.room() is None
    overlap.delivered("a")
    assert overlap.room()


@pytest.mark.parametrize("seed", range(5))
def test_an_old_connection_that_falls_silent_early_never_hides_a_gap(seed):
    for silent_at in (5 + tenths / 10 for tenths in range(30)):
        chance = random.Random(seed)
        old = [(at, n) for at, n in arrivals(chance, 0, 0, 0.5) if at < silent_at]
        events, seamless = rotate(old, arrivals(chance, 5, 0, 0), 5, 10**6)
        assert in_order(events) and (len(events) == 2500 or not seamless) and (seamless or silent_at < 6.5)
