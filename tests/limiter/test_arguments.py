"""Bad input fails at once, names the cause, and costs nothing."""

import math

import pytest

from wsqueue import CallQueue, Limit, RateLimiter, RatePool

POOLS = {"api": RatePool(Limit(10, per=3600))}
QUEUES = {"web": CallQueue("api", timeout=0), "bulk": CallQueue("api", share=0.5)}


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        *((lambda n=n: Limit(n), ValueError, "count") for n in (0, -1, 0.5, math.nan, math.inf, 10**30)),
        *((lambda n=n: Limit(1, per=n), ValueError, "per") for n in (0, -1, math.nan, math.inf)),
        *((lambda n=n: CallQueue("api", share=n), ValueError, "share") for n in (0, -1, 1.1, math.nan)),
        (lambda: Limit(1, 5, resets="0 0 * * *"), ValueError, "either per or resets"),
        (lambda: Limit(1, resets="daily"), ValueError, "resets must be a cron expression"),
        (lambda: Limit(1, resets="0 0 * * *", tz="PST8"), ValueError, "tz must be a time zone"),
        (lambda: Limit(1, tz="Europe/Berlin"), ValueError, "without it"),
        (lambda: Limit(1, unit=""), ValueError, "unit"),
        (lambda: Limit(1, all_keys="no"), TypeError, "all_keys"),
        (lambda: Limit("5"), TypeError, "count"),
        (lambda: Limit(True), TypeError, "count"),
        (lambda: RatePool(), ValueError, "a Limit or max_concurrency"),
        (lambda: RatePool(5), TypeError, "must be a Limit"),
        (lambda: RatePool(max_concurrency=0), ValueError, "max_concurrency"),
        (lambda: CallQueue("api", share="1"), TypeError, "share"),
        (lambda: CallQueue("api", order=1.5), TypeError, "order"),
        (lambda: CallQueue("api", timeout=-1), ValueError, "timeout"),
        (lambda: CallQueue("api", total_timeout=0), ValueError, "total_timeout"),
        (lambda: CallQueue("api", max_waiting=-1), ValueError, "max_waiting"),
        (lambda: RateLimiter(POOLS, {"q": CallQueue("apj")}), ValueError, "one of 'api', not 'apj'"),
        (lambda: RateLimiter({"api": Limit(1)}, QUEUES), TypeError, r"pools\['api'\] must be a RatePool"),
        (lambda: RateLimiter({"a\nb": POOLS["api"]}, QUEUES), ValueError, "control characters"),
        (lambda: RateLimiter([POOLS], QUEUES), TypeError, "pools must be a dict"),
        (lambda: RateLimiter(POOLS, {}), ValueError, "at least one CallQueue"),
        (lambda: RateLimiter(POOLS, QUEUES, broker="postgresql://"), TypeError, "broker must be a Broker"),
    ],
)
def test_a_bad_setting_is_refused(build, error, text):
    with pytest.raises(error, match=text):
        build()


def pages():
    yield 1


@pytest.mark.parametrize(
    ("use", "error", "text"),
    [
        (lambda it: it.run(int, "wbe"), ValueError, "one of 'web', 'bulk', not 'wbe'"),
        (lambda it: it.slot("wbe"), ValueError, "one of 'web', 'bulk'"),
        (lambda it: it.limited("wbe"), ValueError, "one of 'web', 'bulk'"),
        (lambda it: it.limited(print), TypeError, "queue must be a str"),
        (lambda it: it.limited("web")(pages), TypeError, r"use slot\(\)"),
        (lambda it: it.run(int, ["web"]), TypeError, "queue must be a str"),
        (lambda it: it.run(None, "web"), TypeError, "fn must be callable"),
        (lambda it: it.run(int, "web", cost=11), ValueError, "never fit.*from 1 to 10"),
        (lambda it: it.run(int, "bulk", cost=6), ValueError, "never fit.*from 1 to 5"),
        *((lambda it, n=n: it.run(int, "web", cost=n), ValueError, "cost") for n in (0, -1, 1.5, math.nan)),
        (lambda it: it.run(int, "web", key=object()), TypeError, "key must be"),
        (lambda it: it.run(int, "web", timeout=math.nan), ValueError, "timeout"),
        (lambda it: it.pause("web", 1), ValueError, "one of 'api'"),
        (lambda it: it.pause("api", "30"), TypeError, "seconds"),
        (lambda it: it.run(int, "web", cost={"tokens": 1}), ValueError, "does not count 'tokens'"),
        (lambda it: it.run(int, "web", cost=True), TypeError, "cost"),
        (lambda it: it.observe("api", -1, 1), ValueError, "remaining"),
        (lambda it: it.observe("api", 1, math.nan), ValueError, "reset_in"),
        (lambda it: it.observe("api", 0, 1, unit="tokens"), ValueError, "none of its limits has a unit"),
        (lambda it: it.set_limits("api"), ValueError, "at least one Limit"),
        (lambda it: it.set_limits("api", [Limit(1)]), TypeError, "must be a Limit"),
        (lambda it: it.set_limits("api", Limit(1, unit="rows")), ValueError, "does not count 'rows'"),
        (lambda it: it.set_limits("api", Limit(1, all_keys=True), key="a"), ValueError, "belongs to the pool"),
        (lambda it: it.reset_limits("web"), ValueError, "one of 'api'"),
        (lambda it: it.resume("web"), ValueError, "one of 'api'"),
    ],
)
def test_a_bad_call_is_refused_and_charged_nothing(use, error, text):
    limiter = RateLimiter(POOLS, QUEUES)
    limiter.run(int, "web")
    with pytest.raises(error, match=text):
        use(limiter)
    assert limiter.run(lambda: "room", "web", cost=9) == "room"


def test_a_shared_limiter_refuses_a_fake_clock(broker, clock):
    with pytest.raises(ValueError, match="database's clock"):
        RateLimiter(POOLS, QUEUES, broker=broker, clock=clock)


def test_the_settings_can_be_read_but_not_changed():
    limiter = RateLimiter(POOLS, QUEUES)
    assert (limiter.pools, limiter.queues) == (POOLS, QUEUES)
    assert Limit(1e6).count == 1_000_000
    with pytest.raises(TypeError):
        limiter.pools["more"] = POOLS["api"]
