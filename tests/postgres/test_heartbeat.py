"""Who may be taken for dead."""

import json

import pytest

from wsqueue.postgres.heartbeat import RECOVERY, FailureDetector


def watch(detector, beats, start, seconds):
    """Observe twice a second, and return each suspect's silence."""
    for tick in range(int(seconds * 2) + 1):
        detector.observe(beats(start + tick / 2), start + tick / 2)
    return {holder: silence for holder, (_, silence) in json.loads(detector.suspects() or "{}").items()}


def one_stands_still(now):
    return {"dead": "noon", "alive": str(now)}


def test_silence_is_the_time_for_which_a_beat_was_seen_to_stand_still():
    assert watch(FailureDetector(), lambda now: one_stands_still(now) | {"late": str(min(now, 108.0))}, 100, 10) == {
        "dead": 10,
        "late": 2,
    }


def test_a_newcomer_suspects_nobody_until_the_living_have_had_time_to_come_back():
    assert watch(FailureDetector(), one_stands_still, 100, RECOVERY - 0.5) == {}
    assert watch(FailureDetector(), one_stands_still, 100, RECOVERY) == {"dead": RECOVERY}


@pytest.mark.parametrize("outage", ["a failure", "a long gap"])
def test_an_outage_is_nobodys_silence(outage):
    detector = FailureDetector()
    assert watch(detector, one_stands_still, 100, 10)
    if outage == "a failure":
        detector.interrupt()
        assert detector.suspects() is None
    resumed = 110.5 if outage == "a failure" else 113
    assert watch(detector, one_stands_still, resumed, 1) == {}
    assert watch(detector, one_stands_still, resumed + 1.5, RECOVERY) == {"dead": RECOVERY + 1.5}


@pytest.mark.parametrize(
    ("age", "watched", "lease", "dead"),
    [
        (3600, 1, 15, False),  # the clock has stepped forward
        (3600, 6, 60, False),
        (-3600, 6, 15, True),  # or back
        (0, 6, 15, True),
    ],
)
def test_the_verdict_goes_by_what_was_watched_and_not_by_the_servers_clock(broker, age, watched, lease, dead):
    sql = """
        SELECT wsqueue.is_dead(jsonb_build_object('h', jsonb_build_array(beat, %s)), 'h', beat + moved, %s, NULL)
        FROM (SELECT now() - %s * interval '1 s') b (beat), unnest('{0,1 us}'::interval[]) moved ORDER BY moved
    """
    assert broker.database.query(sql, (watched, lease, age)) == [(dead,), (False,)]
