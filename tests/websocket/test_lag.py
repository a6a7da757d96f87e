from wsqueue.websocket.lag import READ_AHEAD, Lag


def test_a_stall_leads_to_reading_ahead_after_ten_seconds_or_half_the_ping_interval():
    assert [Lag(interval, 100).until_read_ahead(101) for interval in (None, 60, 6, 1)] == [9, 9, 2, 0]


def test_short_waits_for_the_server_do_not_hide_a_slow_reader():
    lag = Lag(20, 0)
    for now in range(1, 15):
        lag.waited(0.1, now)
        lag.received(100_000, now)
    assert lag.until_read_ahead(14) == 0


def test_a_source_that_mostly_waits_for_its_server_never_lags():
    lag = Lag(20, 0)
    for now in range(1, 100):
        lag.waited(0.6, now)
    assert lag.until_read_ahead(99) == 10


def test_a_long_lag_is_forgotten_soon_after_catching_up():
    lag = Lag(20, 0)
    lag.waited(15, 3615)
    assert lag.until_read_ahead(3615) == 5


def test_a_reader_that_is_busy_but_quick_does_not_read_ahead():
    lag = Lag(20, 0)
    for now in range(1, 100):
        assert lag.until_read_ahead(now)
        lag.received(READ_AHEAD // 2, now)
