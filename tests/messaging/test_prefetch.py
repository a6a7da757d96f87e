import pytest

from wsqueue.messaging.consumer.prefetch import LINGER, MAX_CLAIM, TICK, Pace


def paced(handler_time, concurrency=4, batch_size=None):
    pace = Pace(concurrency, batch_size, poll_interval=1)
    pace.measure(100, 100 * handler_time)
    return pace


@pytest.mark.parametrize(("handler_time", "ahead"), [(0, MAX_CLAIM), (1e-6, MAX_CLAIM), (0.008, 25), (10, 0)])
def test_a_claim_is_sized_to_the_handlers_speed(handler_time, ahead):
    assert paced(handler_time).want(startable=0, batches_waiting=0, held=0) == ahead


def test_idle_workers_are_fed_however_slow_the_handler_or_full_the_hands():
    pace = paced(10, batch_size=5)
    assert pace.want(pace.startable(idle_workers=3, waiting=4), batches_waiting=2, held=10**6) == 11


def test_nothing_is_fetched_ahead_of_an_unknown_handler_or_past_the_bounds():
    pace = paced(1e-6, batch_size=300)
    assert [pace.want(0, 0, 0), pace.want(0, 0, 1500), pace.want(0, 0, 5000), pace.want(0, 2, 0)] == [900, 300, 0, 0]
    pace.forget()
    assert pace.want(0, 0, 0) == 0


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
    pace = paced(1)
    pace.note_call(100 - quiet)
    pace.note_answer(100, 0, more=more, next_due=next_due)
    assert [pace.next_exchange(want=want, urgent=False) - 100 for want in (True, False)] == pytest.approx(
        [hungry, sated]
    )
    assert pace.next_exchange(reports=True) == 100 + TICK
    assert pace.next_exchange(urgent=True) < 100


def test_after_a_failure_even_urgent_news_waits():
    pace = paced(1)
    pace.note_failure(100)
    pace.note_call(100)
    assert 100 < pace.next_exchange(want=True, urgent=True) < 101


def test_after_a_claim_of_few_long_lines_the_next_waits_for_an_idle_worker():
    pace = paced(1e-6)
    pace.note_claim(messages=1000, lines=5)
    assert [pace.want(startable, 0, 1000) for startable in (0, 1)] == [0, MAX_CLAIM]
