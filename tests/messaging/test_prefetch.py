import pytest

from wsqueue.messaging.consumer.prefetch import LINGER, MAX_CLAIM, TICK, PollSchedule, Prefetch


def measured(handler_time, concurrency=4, batch_size=None):
    prefetch = Prefetch(concurrency, batch_size)
    prefetch.measure(100, 100 * handler_time)
    return prefetch


@pytest.mark.parametrize(("handler_time", "ahead"), [(0, MAX_CLAIM), (1e-6, MAX_CLAIM), (0.008, 25), (10, 0)])
def test_a_claim_is_sized_to_the_handlers_speed(handler_time, ahead):
    assert measured(handler_time).demand(startable=0, batches_waiting=0, held=0).want == ahead


def test_idle_workers_are_fed_however_slow_the_handler_or_full_the_hands():
    prefetch = measured(10, batch_size=5)
    assert prefetch.demand(prefetch.startable(idle_workers=3, waiting=4), batches_waiting=2, held=10**6).want == 11


def test_nothing_is_fetched_ahead_of_an_unknown_handler_or_past_the_bounds():
    prefetch = measured(1e-6, batch_size=300)
    assert [
        prefetch.demand(0, 0, 0).want,
        prefetch.demand(0, 0, 1500).want,
        prefetch.demand(0, 0, 5000).want,
        prefetch.demand(0, 2, 0).want,
    ] == [
        900,
        300,
        0,
        0,
    ]
    prefetch.forget()
    assert prefetch.demand(0, 0, 0).want == 0


@pytest.mark.parametrize(
    ("quiet", "more", "next_due", "hungry", "sated"),
    [
        (0, True, None, 0, 1),
        (0, False, None, 0.001, 1),
        (0.05, False, None, 0.01, 1),
        (2 * LINGER, False, None, 1, 1),
        (2 * LINGER, False, 0.25, 0.25, 0.25),
        (2 * LINGER, False, 9, 1, 1),
    ],
)
def test_polls_are_quick_after_activity_and_then_slow_unless_something_is_due(quiet, more, next_due, hungry, sated):
    schedule = PollSchedule(poll_interval=1)
    schedule.notified(100 - quiet)
    schedule.answered(100, 0, more=more, next_due=next_due)
    assert [schedule.next_call(want=want, urgent=False) - 100 for want in (True, False)] == pytest.approx(
        [hungry, sated]
    )
    assert schedule.next_call(reports=True) == 100 + TICK
    assert schedule.next_call(urgent=True) < 100


def test_after_a_failure_even_urgent_calls_wait():
    schedule = PollSchedule(poll_interval=1)
    schedule.failed(100.5)
    schedule.notified(100)
    assert schedule.next_call(want=True, urgent=True) == 100.5


def test_after_a_claim_of_few_long_lines_the_next_waits_for_an_idle_worker():
    prefetch = measured(1e-6)
    prefetch.claimed(messages=1000, lines=5)
    assert [prefetch.demand(startable, 0, 1000).want for startable in (0, 1)] == [0, MAX_CLAIM]
