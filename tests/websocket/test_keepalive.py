from wsqueue.websocket.keepalive import Keepalive


def test_silence_brings_a_ping_and_more_silence_a_timeout():
    keepalive = Keepalive(20, 5, None)
    keepalive.advance(19)
    assert (keepalive.ping_due(), keepalive.next_timer()) == (False, 1)
    keepalive.advance(1)
    assert (keepalive.ping_due(), keepalive.ping_due(), keepalive.next_timer()) == (True, False, 5)
    keepalive.advance(5)
    assert keepalive.expired().setting == "ping_timeout"


def test_further_pings_do_not_put_off_the_timeout():
    keepalive = Keepalive(1, 3, None)
    for _ in range(3):
        keepalive.advance(1)
        assert keepalive.expired() is None
        assert keepalive.ping_due()
    keepalive.advance(1)
    assert keepalive.expired()


def test_a_suspended_process_still_gives_its_ping_the_whole_timeout():
    keepalive = Keepalive(20, 20, None)
    keepalive.advance(3600)
    assert (keepalive.expired(), keepalive.ping_due(), keepalive.next_timer()) == (None, True, 20)


def test_only_data_resets_the_idle_clock():
    keepalive = Keepalive(None, None, 10)
    keepalive.advance(9)
    keepalive.received_data()
    keepalive.advance(9)
    keepalive.received_bytes()
    assert keepalive.expired() is None
    keepalive.advance(1)
    assert keepalive.expired().setting == "idle_timeout"


def test_a_slow_upload_lives_for_as_long_as_it_moves():
    keepalive = Keepalive(5, 5, None)
    for _ in range(10):
        keepalive.wrote(some=True, everything=False)
        keepalive.advance(4)
        assert (keepalive.ping_due(), keepalive.expired()) == (False, None)
    keepalive.received_bytes()
    keepalive.wrote(some=False, everything=False)
    keepalive.advance(1)
    assert "read nothing" in keepalive.expired().reason
