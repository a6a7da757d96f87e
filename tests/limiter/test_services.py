"""Units, settling, turns among keys, resets, observations and changed limits, with real threads."""

import time
from datetime import datetime, timedelta, timezone

import pytest

from tests.limiter.test_limiter import HOUR, admitted, make, waiting  # noqa: F401
from tests.support import eventually
from wsqueue import Limit, RateLimitTimeout, RatePool

# ruff: noqa: F811

AI = RatePool(Limit(3, per=HOUR), Limit(100, per=HOUR, unit="tokens"))


def tokens(count):
    return {"cost": {"tokens": count}}


def test_requests_and_tokens_are_charged_together_or_not_at_all(make):
    limiter = make(AI)
    assert admitted(limiter, **tokens(60)) == 1
    assert admitted(limiter, **tokens(41)) == 0
    assert admitted(limiter, **tokens(20)) == 2
    assert admitted(limiter, **tokens(0)) == 0


@pytest.mark.parametrize(
    ("cost", "error", "text"),
    [
        (1, ValueError, r"needs a cost in 'tokens', as in cost=\{'tokens': 100\}"),
        ({}, ValueError, "needs a cost in 'tokens'"),
        ({"token": 1}, ValueError, "does not count 'token': its units are 'tokens'"),
        ({"tokens": 1, "": 1}, ValueError, "does not count ''"),
        ({"tokens": -1}, ValueError, r"cost\['tokens'\]"),
        ({"tokens": "5"}, TypeError, r"cost\['tokens'\]"),
        ({"tokens": 101}, ValueError, "101 tokens can never fit"),
    ],
)
def test_a_bad_cost_is_refused_and_charged_nothing(make, cost, error, text):
    limiter = make(AI)
    for _ in range(2):  # the first call of a key, and one that follows a grant
        with pytest.raises(error, match=text):
            limiter.run(pytest.fail, "q", cost=cost)
        limiter.run(int, "q", **tokens(33))
    assert admitted(limiter, **tokens(34)) == 1


def test_settling_for_less_lets_a_waiting_call_go(make, in_thread):
    limiter = make(AI)
    with limiter.slot("q", **tokens(90)) as grant:
        call = in_thread(limiter.run, lambda: "ran", "q", **tokens(70))
        waiting(limiter, 1)
        with pytest.raises(ValueError, match="does not count 'rows'"):
            grant.settle(tokens=0, rows=1)
        grant.settle(tokens=30)
        grant.settle(tokens=30)
        assert call.result(20) == "ran"
    assert admitted(limiter, **tokens(1)) == 0


def test_what_is_owed_counts_even_if_the_grant_has_left_its_window(make):
    limiter = make(RatePool(Limit(100, per=1, unit="tokens")))
    with limiter.slot("q", **tokens(10)) as grant:
        limiter.run(int, "q", **tokens(100))
    start = time.monotonic()
    grant.settle(tokens=500)
    assert limiter.run(time.monotonic, "q", **tokens(0)) - start >= 1


def test_keys_take_turns_at_a_limit_over_all_keys_after_the_urgent(make, in_thread):
    limiter = make(RatePool(Limit(1, per=HOUR, all_keys=True)), q={"order": 2}, urgent={"order": 1})
    limiter.run(int, "q")
    order = []
    for count, key in enumerate("aaabbcaU", 1):
        in_thread(limiter.run, lambda key=key: order.append(key), "urgent" if key == "U" else "q", key=key)
        waiting(limiter, count)
    for count in range(1, 9):
        limiter.set_limits("api", Limit(1 + count, per=HOUR, all_keys=True))
        eventually(lambda count=count: len(order) == count)
    assert "".join(order) == "Uabcabaa"


def test_a_key_that_has_spent_its_own_limit_holds_up_no_other(make, in_thread):
    limiter = make(RatePool(Limit(2, per=HOUR), Limit(5, per=HOUR, all_keys=True)))
    assert admitted(limiter, key="a") == 2
    in_thread(limiter.run, pytest.fail, "q", key="a")
    waiting(limiter, 1)
    assert [admitted(limiter, key=key) for key in ("b", None, "c")] == [2, 1, 0]


def test_a_quota_starts_afresh_at_its_times(make):
    limiter = make(RatePool(Limit(2, resets="* * * * * *")))
    times = [limiter.run(time.time, "q", timeout=20) for _ in range(5)]
    assert int(times[0]) < int(times[4]) and max(sum(int(t) == int(u) for u in times) for t in times) <= 3
    limiter.set_limits("api", Limit(1, resets="0 0 1 1 *", tz="Asia/Tokyo"), key="k")
    with pytest.raises(RateLimitTimeout) as caught:
        for _ in range(3):
            limiter.run(int, "q", key="k", timeout=0)
    reset = datetime.now(timezone.utc) + timedelta(seconds=caught.value.retry_after + 30)
    assert f"{reset:%m-%d %H:%M}" == "12-31 15:00"


def test_answers_that_come_out_of_order_never_loosen(make):
    limiter = make(RatePool(Limit(100, per=HOUR)))
    limiter.run(int, "q")
    for remaining, reset_in in (9, 600), (2, 590), (7, 599), (50, 1), (3, timedelta(minutes=5)):
        limiter.observe("api", remaining, reset_in)
    assert (admitted(limiter), admitted(limiter, key="another", most=5)) == (2, 5)
    with pytest.raises(RateLimitTimeout) as caught:
        limiter.run(int, "q", timeout=0)
    assert 500 < caught.value.retry_after <= 590
    limiter.resume("api")
    assert admitted(limiter) == 97


def test_an_observation_holds_in_a_pool_without_limits_and_ends_by_itself(make):
    limiter = make(RatePool(max_concurrency=5))
    start = time.monotonic()
    limiter.observe("api", 2, 0.3)
    assert [limiter.run(time.monotonic, "q", timeout=20) for _ in range(3)][-1] - start >= 0.3


def test_a_grants_own_answer_allows_for_the_calls_that_started_after_it(make, monkeypatch):
    monkeypatch.setattr("wsqueue.limiter.grant.ANSWER_MARGIN", HOUR * 10**9)
    limiter = make(RatePool(Limit(100, per=HOUR), Limit(1000, per=HOUR, unit="tokens")))
    for key, unit, remaining in ("a", None, 5), ("b", "tokens", 50):
        with limiter.slot("q", key=key, **tokens(10)) as grant:
            assert admitted(limiter, key=key, most=3, **tokens(10)) == 3
            grant.observe(remaining, HOUR, unit=unit)
        assert admitted(limiter, key=key, **tokens(10)) == 2


def test_the_calls_that_started_later_are_allowed_for_only_until_they_have_had_their_answers(make):
    limiter = make(RatePool(Limit(100, per=HOUR)))
    with limiter.slot("q") as grant:
        assert admitted(limiter, most=3) == 3
        grant.observe(2, HOUR)
    assert limiter.run(lambda: "ran", "q", timeout=30) == "ran"
    assert admitted(limiter) == 1


def test_new_limits_serve_the_waiting_calls_and_turn_away_those_that_can_never_fit(make, in_thread):
    limiter = make(RatePool(Limit(5, per=HOUR)))
    limiter.run(int, "q", cost=5)
    costly = in_thread(limiter.run, pytest.fail, "q", cost=5)
    waiting(limiter, 1)
    cheap = in_thread(limiter.run, lambda: "ran", "q")
    waiting(limiter, 2)
    limiter.set_limits("api", Limit(4, per=HOUR))
    assert "a cost of 5 can never fit" in str(costly.exception(20))
    limiter.set_limits("api", Limit(26, per=HOUR))
    assert (cheap.result(20), admitted(limiter, cost=10)) == ("ran", 2)
    limiter.reset_limits("api")
    assert (admitted(limiter), admitted(limiter, key="k")) == (0, 5)


def test_a_keys_own_limits_outlast_its_idling_and_those_of_the_pool(make):
    limiter = make(RatePool(Limit(1, per=0.01)))
    seen = []
    limiter.events.subscribe(seen.append, "limiter.limits.*")
    limiter.set_limits("api", Limit(3, per=HOUR), key="secret")
    limiter.set_limits("api", Limit(2, per=HOUR))
    eventually(lambda: limiter.stats()["keys"] == 0)
    assert [admitted(limiter, key=key) for key in ("secret", "other")] == [3, 2]
    limiter.reset_limits("api", "secret")
    assert [event.name[15:] for event in seen] == ["set", "set", "reset"] and "secret" not in str(seen)


def test_a_later_and_longer_answer_does_not_replace_a_stricter_one(make):
    limiter = make(RatePool(Limit(100, per=HOUR)))
    limiter.observe("api", 2, 600)
    limiter.run(int, "q")
    limiter.observe("api", 50, 900)
    assert admitted(limiter) == 1


def test_settling_for_less_frees_only_what_was_charged_after_the_observation(make):
    limiter = make(RatePool(Limit(1000, per=HOUR, unit="tokens")))
    with limiter.slot("q", **tokens(500)) as before:
        limiter.observe("api", 50, HOUR, unit="tokens")
        with limiter.slot("q", **tokens(40)) as after:
            before.settle(tokens=0)
            after.settle(tokens=20)
    assert admitted(limiter, **tokens(10)) == 3
