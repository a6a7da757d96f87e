"""What the limiter promises in the same way with and without a broker."""

import threading
import time
import uuid

import pytest

from tests.support import eventually
from wsqueue import CallTimeout, Limit, QueueFull, RateLimitTimeout, RatePool, Throttled

HOUR = 3600


@pytest.fixture(params=["local", "shared"])
def make(request, slow_database):
    broker = request.getfixturevalue("broker") if request.param == "shared" else None
    make = request.getfixturevalue("make")  # after the broker, so that it ends before it
    return lambda pool, **queues: make(pool, broker=broker, **queues)


def admitted(limiter, queue="q", most=100, **options):
    """How many calls go without waiting."""
    for count in range(most):
        try:
            limiter.run(int, queue, timeout=0, **options)
        except RateLimitTimeout:
            return count
    return most


def waiting(limiter, count):
    eventually(lambda: limiter.stats()["waiting"] == count)


def test_a_result_and_an_exception_pass_through_from_the_callers_thread(make):
    limiter = make(RatePool(Limit(2, per=HOUR), max_concurrency=1))
    with pytest.raises(ZeroDivisionError):
        limiter.run(lambda: 1 / 0, "q")
    assert limiter.run(threading.current_thread, "q", timeout=0) is threading.current_thread()
    assert admitted(limiter) == 0


def test_the_tightest_limit_decides_and_a_refusal_says_when_to_come_back(make):
    limiter = make(RatePool(Limit(10, per=60), Limit(7, per=HOUR)))
    assert admitted(limiter, cost=3) == 2
    assert admitted(limiter) == 1
    with pytest.raises(RateLimitTimeout, match=r"queue 'q' of the pool 'api' had no slot within 0\.02 s") as caught:
        limiter.run(pytest.fail, "q", timeout=0.02)
    assert HOUR - 60 < caught.value.retry_after <= HOUR + 1


def test_a_share_leaves_the_rest_to_other_queues_even_of_a_later_order(make, in_thread):
    limiter = make(RatePool(Limit(10, per=HOUR)), bulk={"share": 0.8}, rest={"order": 2})
    assert admitted(limiter, "bulk") == 8
    in_thread(limiter.run, pytest.fail, "bulk")
    waiting(limiter, 1)
    assert admitted(limiter, "rest") == 2


def test_threads_that_come_together_get_exactly_the_limit(make, in_thread):
    limiter = make(RatePool(Limit(150, per=HOUR)))
    calls = [in_thread(admitted, limiter, most=1) for _ in range(150)]
    assert sum(call.result(30) for call in calls) == 150
    assert admitted(limiter) == 0


def test_an_urgent_call_passes_hundreds_that_wait(make, in_thread):
    limiter = make(RatePool(Limit(1, per=HOUR)), web={"order": 1}, bulk={"order": 2})
    limiter.pause("api", HOUR)
    bulk = [in_thread(limiter.run, int, "bulk") for _ in range(300)]
    waiting(limiter, 300)
    urgent = in_thread(limiter.run, lambda: "first", "web")
    waiting(limiter, 301)
    limiter.resume("api")
    assert urgent.result(20) == "first"
    assert not any(call.done() for call in bulk)


def test_calls_of_one_order_go_as_they_came_whatever_their_queue(make, in_thread):
    limiter = make(RatePool(max_concurrency=1), a={}, b={})
    order, calls = [], []
    with limiter.slot("a"):
        for number in range(6):
            calls.append(in_thread(limiter.run, lambda number=number: order.append(number), "abbaab"[number]))
            waiting(limiter, number + 1)
    for call in calls:
        call.result(20)
    assert order == list(range(6))


def test_a_long_line_drains_at_once_when_there_is_room(make, in_thread):
    limiter = make(RatePool(Limit(100, per=HOUR)))
    limiter.pause("api", HOUR)
    calls = [in_thread(limiter.run, lambda: 1, "q") for _ in range(100)]
    waiting(limiter, 100)
    limiter.resume("api")
    assert sum(call.result(20) for call in calls) == 100


def test_a_costly_call_holds_its_place_and_hands_it_on_when_it_gives_up(make, in_thread):
    limiter = make(RatePool(Limit(5, per=HOUR)))
    limiter.run(int, "q", cost=2)
    costly = in_thread(limiter.run, pytest.fail, "q", cost=5, timeout=0.3)
    eventually(lambda: limiter.stats()["waiting"] or costly.done())
    assert limiter.run(lambda: limiter.stats()["timeouts"], "q", timeout=20) == 1
    assert isinstance(costly.exception(20), RateLimitTimeout)
    assert admitted(limiter) == 2


def test_a_slow_call_delays_nobody(make, in_thread):
    limiter = make(RatePool(Limit(10, per=HOUR)))
    started, done = threading.Event(), threading.Event()
    slow = in_thread(limiter.run, lambda: started.set() or done.wait(20), "q")
    assert started.wait(20)
    assert admitted(limiter) == 9
    done.set()
    assert slow.result(20)


def test_no_more_than_max_concurrency_run_together(make, in_thread):
    limiter = make(RatePool(max_concurrency=3))
    inside, counts, full = set(), [], threading.Barrier(3)

    def call():
        inside.add(threading.current_thread())
        full.wait(20)
        counts.append(len(inside))
        full.wait(20)
        inside.remove(threading.current_thread())

    for future in [in_thread(limiter.run, call, "q") for _ in range(30)]:
        future.result(30)
    assert set(counts) == {3}
    assert limiter.stats()["running"] == 0


def test_one_keys_wait_or_pause_or_slot_does_not_stall_another(make, in_thread):
    limiter = make(RatePool(Limit(2, per=HOUR), max_concurrency=1))
    assert admitted(limiter, key="spent") == 2
    in_thread(limiter.run, pytest.fail, "q", key="spent")
    waiting(limiter, 1)
    limiter.pause("api", HOUR, key="paused")
    with limiter.slot("q", key="busy"):
        assert [admitted(limiter, key=key) for key in ("paused", "busy", "other", "", None)] == [0, 0, 2, 2, 2]
    limiter.resume("api", key="paused")
    assert admitted(limiter, key="paused") == 2


def test_a_key_is_its_text(make):
    limiter = make(RatePool(Limit(1, per=HOUR)))
    tenant = uuid.uuid4()
    keys = [7, "7", b"7", tenant, str(tenant), "\0\ud800'", "x" * 10**6]
    assert [admitted(limiter, key=key) for key in keys] == [1, 0, 0, 1, 0, 1, 1]


def test_a_pause_of_the_pool_holds_every_key_and_is_never_shortened(make):
    limiter = make(RatePool(Limit(1000, per=HOUR)))
    limiter.run(int, "q")
    limiter.pause("api", HOUR)
    limiter.pause("api", 0)
    with pytest.raises(RateLimitTimeout) as caught:
        limiter.run(pytest.fail, "q", key="tenant", timeout=0)
    assert HOUR - 60 < caught.value.retry_after <= HOUR + 1
    limiter.resume("api")
    assert admitted(limiter, key="tenant", most=3) == 3


def test_a_pause_ends_by_itself(make):
    limiter = make(RatePool(Limit(1000, per=HOUR)))
    start = time.monotonic()
    limiter.pause("api", 0.1)
    assert limiter.run(time.monotonic, "q", timeout=20) - start >= 0.1


def test_max_waiting_refuses_only_calls_that_would_wait(make, in_thread):
    limiter = make(RatePool(Limit(1, per=HOUR)), q={"max_waiting": 2}, never={"max_waiting": 0})
    limiter.run(int, "never")
    for _ in range(2):
        in_thread(limiter.run, pytest.fail, "q")
    waiting(limiter, 2)
    for queue in ("q", "never"):
        with pytest.raises(QueueFull, match=f"queue '{queue}' of the pool 'api' is full") as caught:
            limiter.run(pytest.fail, queue)
        assert caught.value.retry_after > HOUR - 60
    assert limiter.run(lambda: "free", "q", key="another") == "free"


def test_an_overdue_call_runs_on_and_keeps_its_slot(make):
    limiter = make(RatePool(max_concurrency=1), q={}, bounded={"total_timeout": 0.2})
    limiter.run(int, "q")
    done = threading.Event()
    with pytest.raises(CallTimeout, match=r"queue 'bounded'.*total_timeout=0\.2") as caught:
        limiter.run(lambda: done.wait(20) and "late", "bounded")
    with pytest.raises(RateLimitTimeout):
        limiter.run(pytest.fail, "bounded", timeout=None)
    done.set()
    assert caught.value.future.result(20) == "late"
    assert admitted(limiter, most=1) == 1


def test_a_call_within_total_timeout_returns_or_raises_as_itself(make):
    limiter = make(RatePool(Limit(1000), max_concurrency=1), q={"total_timeout": 20})
    assert limiter.run(threading.current_thread, "q").name == "wsqueue-limiter-q"

    def own_timeout():
        raise TimeoutError("the call's own")

    with pytest.raises(TimeoutError, match="the call's own"):
        limiter.run(own_timeout, "q")
    assert limiter.stats()["running"] == 0


def test_a_slot_object_can_be_entered_again_and_holds_a_slot_each_time(make):
    limiter = make(RatePool(Limit(4, per=HOUR), max_concurrency=2), q={"timeout": 0})
    slot = limiter.slot("q")
    with slot:
        with pytest.raises(ZeroDivisionError), slot:
            with pytest.raises(RateLimitTimeout), slot:
                pytest.fail("a third at once")
            raise ZeroDivisionError
        assert limiter.stats()["running"] == 1
    assert admitted(limiter) == 2


def test_any_printable_name_will_do(make):
    name = "wsqueue.x 'é😀' \\ %s \"{}"
    assert admitted(make(RatePool(Limit(4, per=HOUR)), **{name: {"share": 0.5}}), name) == 2


def test_the_decorator_keeps_the_function_and_takes_key_and_cost_from_its_arguments(make):
    limiter = make(RatePool(Limit(3, per=HOUR)))

    @limiter.limited("q", key=lambda tenant, rows: tenant, cost=lambda tenant, rows: len(rows), timeout=0)
    def upload(tenant, rows):
        """Sends rows."""
        return sum(rows)

    assert (upload.__name__, upload.__doc__) == ("upload", "Sends rows.")
    assert (upload("a", [1, 2]), upload("b", rows=[1, 2, 3])) == (3, 6)
    with pytest.raises(RateLimitTimeout):
        upload("a", [1, 2])


def test_closing_turns_away_waiting_and_later_calls_but_lets_running_ones_end(make, in_thread):
    limiter = make(RatePool(max_concurrency=1))
    with limiter.slot("q"):
        waiter = in_thread(limiter.run, pytest.fail, "q")
        waiting(limiter, 1)
        limiter.close()
        assert isinstance(waiter.exception(20), Throttled)
    with pytest.raises(Throttled, match="closed"):
        limiter.run(pytest.fail, "q")
    assert limiter.stats()["running"] == 0


def test_stats_and_events_tell_what_happened_and_never_a_key(make):
    limiter = make(RatePool(Limit(50, per=HOUR)), q={}, full={"max_waiting": 0})
    for _ in range(48):
        limiter.run(int, "q")
    seen = []
    limiter.events.subscribe(seen.append)
    limiter.events.subscribe(lambda event: 1 / 0)
    limiter.run(int, "q")
    assert admitted(limiter) == 1
    limiter.pause("api", 5, key="secret")
    with pytest.raises(QueueFull) as caught:
        limiter.run(int, "full", key="secret")
    limiter.resume("api", key="secret")
    names = ["call.granted", "call.granted", "call.timeout", "pool.paused", "call.rejected", "pool.resumed"]
    assert [event.name for event in seen] == [f"limiter.{name}" for name in names]
    assert seen[0].data.items() >= {"queue": "q", "pool": "api", "cost": 1}.items()
    stats = limiter.stats()
    assert (stats["granted"], stats["queues.q.timeouts"], stats["queues.full.rejected"]) == (50, 1, 1)
    assert "secret" not in f"{seen} {stats} {limiter} {caught.value}"
