"""Which ticks a schedule publishes, on a simulated clock."""

from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsqueue import Message, Schedule
from wsqueue.messaging.schedule import GRACE, MAX_LATENESS

MESSAGE = Message("t", 1)


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=timezone.utc)


def run(schedule, state, start, end):
    """The ticks that a scheduler publishes from its start until the end, and the state that it leaves."""
    now, ticks = start, []
    while now <= end:
        plan = schedule.plan(state, start, now)
        ticks += plan.ticks
        state, now = plan.state, min(plan.again_at, now + timedelta(minutes=17))
    return ticks, state


@pytest.mark.parametrize(
    ("when", "start", "expected"),
    [
        ("30 2 * * *", "2026-03-28T00:00", ["2026-03-28T01:30", "2026-03-29T01:00", "2026-03-30T00:30"]),
        ("30 2 * * *", "2026-10-24T00:00", ["2026-10-24T00:30", "2026-10-25T00:30", "2026-10-26T01:30"]),
        ("0,30 2,3 * * *", "2026-03-29T00:00", ["2026-03-29T01:00", "2026-03-29T01:30"]),
        ("0 * * * *", "2026-03-28T23:30", ["2026-03-29T00:00", "2026-03-29T01:00", "2026-03-29T02:00"]),
        ("0 * * * *", "2026-10-24T23:30", ["2026-10-25T00:00", "2026-10-25T01:00", "2026-10-25T02:00"]),
    ],
)
def test_both_changes_of_summer_time_give_the_same_ticks_live_and_caught_up(when, start, expected):
    schedule = Schedule("s", when, MESSAGE, tz="Europe/Berlin", catch_up=100)
    start, expected = at(start), [at(each) for each in expected]
    state, end = schedule.initial_state(start), expected[-1] + timedelta(minutes=5)
    assert run(schedule, state, start, end)[0] == run(schedule, state, end, end)[0] == expected


@pytest.mark.parametrize("catch_up", [0, 1, 3])
@pytest.mark.parametrize("when", [1, "* * * * * *"])
def test_after_a_stop_of_years_only_the_latest_ticks_are_published(when, catch_up):
    schedule, now = Schedule("s", when, MESSAGE, catch_up=catch_up), at("2030-01-01T00:00:10.500")
    plan = schedule.plan(schedule.initial_state(at("2020-01-01T00:00")), now, now)
    assert ([tick.second for tick in plan.ticks], plan.skips) == (list(range(11 - catch_up, 11)), True)
    assert schedule.plan(plan.state, now, now) == ([], False, plan.state, at("2030-01-01T00:00:11"))


def test_a_running_scheduler_that_is_late_skips_only_after_a_long_outage():
    schedule, start = Schedule("s", 10, MESSAGE, catch_up=0), at("2026-01-01T00:00:05")
    state = schedule.initial_state(start)
    late, very_late = (schedule.plan(state, start, start + factor * MAX_LATENESS) for factor in (1, 10))
    assert (len(late.ticks), late.skips, len(very_late.ticks), very_late.skips) == (6, False, 6, True)


def test_a_newcomer_leaves_a_fresh_tick_to_those_that_were_running():
    schedule, tick = Schedule("s", 60, MESSAGE, catch_up=0), at("2026-01-01T00:01")
    state, started = schedule.initial_state(tick - timedelta(seconds=5)), tick + GRACE / 2
    assert schedule.plan(state, started, started) == ([], False, state, tick + GRACE)
    assert schedule.plan(state, started, tick + GRACE).skips


def test_a_new_time_catches_up_only_on_a_stop():
    old, new = (Schedule("s", f"0 {hour} * * *", MESSAGE) for hour in (2, 9))
    start, deploy = at("2026-01-01T00:00"), at("2026-01-01T10:00")
    _, state = run(old, old.initial_state(start), start, deploy)
    assert run(new, state, deploy, deploy + timedelta(1))[0] == [at("2026-01-02T09:00")]
    assert run(new, old.initial_state(start), deploy, deploy)[0] == [at("2026-01-01T09:00")]


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.integers(-30, 100)), max_size=40))
def test_no_tick_comes_twice_whatever_the_definitions_restarts_and_steps_of_the_clock(steps):
    schedules = [Schedule("s", when, MESSAGE, catch_up=n) for n, when in enumerate([7, 10, 10])]
    declared = now = at("2026-01-01T00:00:01")
    state, started, ticks = schedules[0].initial_state(now), [now] * 3, []
    for who, restarts, seconds in steps:
        now += timedelta(seconds=seconds)
        started[who] = now if restarts else started[who]
        plan = schedules[who].plan(state, started[who], now)
        assert all(declared < tick <= now for tick in plan.ticks) and plan.again_at > now
        state, ticks = plan.state, ticks + plan.ticks
    assert ticks == sorted(set(ticks))


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"when": "61 * * * *"}, ValueError, "when must be a cron expression"),
        ({"when": "0 0 30 2 *"}, ValueError, "when must be a cron expression"),
        ({"when": "60"}, ValueError, "when must be a cron expression"),
        ({"when": 0}, ValueError, "when must be more than 0"),
        ({"when": 1e-9}, ValueError, "when must be at least 0.01"),
        ({"when": None}, TypeError, "when must be"),
        ({"tz": "Europe/Berln"}, ValueError, "tz must be a time zone"),
        ({"tz": "../etc", "when": "* * * * *"}, ValueError, "tz must be a time zone"),
        ({"catch_up": -1}, ValueError, "catch_up must be"),
        ({"queue": None}, TypeError, "queue must be"),
        ({"message": {}}, TypeError, "message must be a Message"),
        ({"message": Message("t", 1, dedupe_id="x")}, ValueError, "would drop ticks"),
    ],
)
def test_a_mistake_fails_in_the_constructor(arguments, kind, text):
    with pytest.raises(kind, match=text):
        Schedule(**{"name": "s", "when": 60, "message": MESSAGE, **arguments})
