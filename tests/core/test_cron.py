from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsqueue.core.cron import Cron

SPRING, AUTUMN = "2027-03-28", "2027-10-31"  # when Berlin's clocks change, at 01:00 UTC


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=timezone.utc)


def times(expression, start, count):
    cron, found = Cron(expression, "Europe/Berlin"), [utc(start)]
    for _ in range(count):
        found.append(cron.after(found[-1]))
    return [f"{time:%d %H:%M}" for time in found[1:]]


@pytest.mark.parametrize("expression", ["30 2 * * *", "0 30 2 * * *", "30,45 2 * * *"])
def test_a_daily_time_that_is_skipped_comes_once_when_the_gap_ends(expression):
    assert times(expression, f"{SPRING} 00:00", 2) == ["28 01:00", "29 00:30"]


@pytest.mark.parametrize("expression", ["30 2 * * *", "0 30 2 * * *"])
def test_a_daily_time_that_is_repeated_comes_once(expression):
    assert times(expression, f"{AUTUMN} 00:00", 2) == ["31 00:30", "01 01:30"]
    second_pass = utc(f"{AUTUMN} 01:15").astimezone(ZoneInfo("Europe/Berlin"))
    cron = Cron(expression, "Europe/Berlin")
    assert (cron.latest(second_pass), cron.after(second_pass)) == (utc(f"{AUTUMN} 00:30"), utc("2027-11-01 01:30"))


@pytest.mark.parametrize("day", [SPRING, AUTUMN])
def test_an_hourly_time_keeps_its_rhythm(day):
    assert [time[3:] for time in times("30 * * * *", f"{day} 00:00", 3)] == ["00:30", "01:30", "02:30"]


@given(
    st.sampled_from(["30 2 * * *", "0 0 * * *", "*/20 * * * *", "0 */2 * * *", "15 1-3 * * *", "*/15 * * * * *"]),
    st.sampled_from([("Europe/Berlin", SPRING), ("Europe/Berlin", AUTUMN), ("America/Santiago", "2027-09-05")]),
    st.integers(-4, 32),
    st.sampled_from([0, 1, -1]),
)
def test_a_moment_lies_between_two_consecutive_times(expression, change, quarters, microseconds):
    cron, moment = Cron(expression, change[0]), utc(change[1]) + timedelta(0, quarters * 900, microseconds)
    assert cron.latest(moment) <= moment < cron.after(moment) == cron.after(cron.latest(moment))


@pytest.mark.parametrize(
    ("expression", "tz", "error", "text"),
    [
        *((bad, "UTC", ValueError, "when must be a cron") for bad in ("", "* * *", "60 * * * *", "0 0 30 2 *")),
        ("0 0 */20 2 1#2", "UTC", ValueError, "matches no time"),
        (5, "UTC", TypeError, "when must be a str"),
        *(("0 0 * * *", bad, ValueError, "tz must be") for bad in ("Mars/Olympus", "../etc", "Europe")),
    ],
)
def test_a_bad_expression_or_zone_is_refused(expression, tz, error, text):
    with pytest.raises(error, match=text):
        Cron.checked("when", expression, tz)
