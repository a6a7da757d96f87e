"""From when a gap would count, on a simulated clock."""

import pytest

from wsqueue.websocket.progress import Moment, ReadProgress


def caught_up_at(progress, monotonic, wall=None):
    progress.found_empty(Moment(monotonic, monotonic if wall is None else wall), in_message=False)
    return progress.caught_up_at


def test_a_source_that_keeps_up_is_caught_up_whenever_its_socket_is_empty():
    progress = ReadProgress(0)
    assert [caught_up_at(progress, now / 4) for now in range(1, 9)] == [now / 4 for now in range(1, 9)]


@pytest.mark.parametrize(("stall", "doubted"), [(10, 10), (3600, 60)])
@pytest.mark.parametrize("suspended", [False, True])
def test_after_a_stall_an_empty_socket_shows_nothing_until_a_backlog_could_have_come(stall, doubted, suspended):
    progress, woke = ReadProgress(0), 1 if suspended else 1 + stall
    assert caught_up_at(progress, 1) == 1
    times = [caught_up_at(progress, woke + since, 1 + stall + since) for since in range(doubted + 1)]
    assert times == [1] * doubted + [1 + stall + doubted]


def test_stalls_that_keep_coming_reach_back_only_about_a_minute():
    progress = ReadProgress(0)
    assert all(caught_up_at(progress, now) >= now - 62 for now in range(2, 3600, 2))
