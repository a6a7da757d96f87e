import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsqueue import Backoff
from wsqueue.backoff import retry_delay

SECONDS = st.floats(0, 1e9)


def test_waits_grow_to_the_maximum():
    assert [Backoff(jitter=0)(n) for n in (1, 2, 3, 5, 6, 5000)] == [1, 2, 4, 16, 30, 30]


def test_the_first_wait_is_never_capped_below_initial():
    assert [Backoff(initial=60, jitter=0)(1), Backoff(maximum=0.5, jitter=0)(1)] == [60, 0.5]
    with pytest.raises(ValueError, match="maximum must be at least initial"):
        Backoff(initial=60, maximum=30)


@given(SECONDS, SECONDS, st.floats(1, 1e300), st.floats(0, 1), st.integers(1, 10**6))
def test_no_attempt_gets_a_wait_out_of_bounds(one, other, factor, jitter, attempt):
    backoff = Backoff(min(one, other), factor, max(one, other), jitter)
    assert 0 <= backoff(attempt) <= backoff.maximum


def test_jitter_spreads_waits_even_at_the_maximum_and_leaves_seeded_numbers_alone():
    state = random.getstate()
    waits = {Backoff()(100) for _ in range(50)}
    assert len(waits) > 40
    assert all(27 <= wait <= 30 for wait in waits)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("argument", "value"),
    [("initial", -1), ("maximum", math.inf), ("factor", 0.5), ("factor", "2"), ("jitter", 2), ("jitter", None)],
)
def test_a_bad_setting_is_named(argument, value):
    with pytest.raises((TypeError, ValueError), match=argument):
        Backoff(**{argument: value})


def test_a_backoff_is_seconds_or_a_callable():
    assert retry_delay(0.5, Backoff())(9) == 0.5
    assert retry_delay(lambda attempt: attempt * 3, Backoff())(2) == 6
    for mistake in ("1", Backoff):
        with pytest.raises(TypeError, match="backoff"):
            retry_delay(mistake, Backoff())


@pytest.mark.parametrize("broken", [lambda n: 1 / 0, lambda n: None, lambda n: -1, lambda n: math.nan])
def test_a_broken_callable_is_logged_and_the_default_used(broken, caplog):
    assert retry_delay(broken, Backoff(jitter=0))(3) == 4
    assert "backoff failed for attempt 3" in caplog.text
