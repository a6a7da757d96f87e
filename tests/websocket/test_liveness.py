from wsqueue.websocket.liveness import Liveness


def test_silence_brings_a_ping_and_more_silence_a_timeout():
    liveness = Liveness(20, 5, None)
    liveness.listened(19)
    assert (liveness.wants_ping(), liveness.quiet_for()) == (False, 1)
    liveness.listened(1)
    assert (liveness.wants_ping(), liveness.wants_ping(), liveness.quiet_for()) == (True, False, 5)
    liveness.listened(5)
    assert liveness.timeout().setting == "ping_timeout"


def test_further_pings_do_not_put_off_the_timeout():
    liveness = Liveness(1, 3, None)
    for _ in range(3):
        liveness.listened(1)
        assert liveness.timeout() is None
        assert liveness.wants_ping()
    liveness.listened(1)
    assert liveness.timeout()


def test_a_suspended_process_still_gives_its_ping_the_whole_timeout():
    liveness = Liveness(20, 20, None)
    liveness.listened(3600)
    assert (liveness.timeout(), liveness.wants_ping(), liveness.quiet_for()) == (None, True, 20)


def test_only_data_resets_the_idle_clock():
    liveness = Liveness(None, None, 10)
    liveness.listened(9)
    liveness.got_data()
    liveness.listened(9)
    liveness.heard()
    assert liveness.timeout() is None
    liveness.listened(1)
    assert liveness.timeout().setting == "idle_timeout"


def test_a_slow_upload_lives_for_as_long_as_it_moves():
    liveness = Liveness(5, 5, None)
    for _ in range(10):
        liveness.wrote(some=True, everything=False)
        liveness.listened(4)
        assert (liveness.wants_ping(), liveness.timeout()) == (False, None)
    liveness.heard()
    liveness.wrote(some=False, everything=False)
    liveness.listened(1)
    assert "read nothing" in liveness.timeout().reason
