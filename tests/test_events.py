from wsqueue import Event
from wsqueue.events import Events


def test_a_subscriber_gets_what_matches_until_it_unsubscribes():
    events, seen = Events(), []
    unsubscribe = events.subscribe(seen.append, "feed.*")
    events.emit("feed.up", name="x")
    events.emit("other.up")
    unsubscribe()
    unsubscribe()
    events.emit("feed.down")
    assert seen == [Event("feed.up", {"name": "x"})]


def test_a_subscriber_that_meddles_and_raises_harms_no_other(caplog):
    events, seen = Events(), []

    def meddle(event):
        event.data.clear()
        unsubscribe()
        raise RuntimeError("oops")

    unsubscribe = events.subscribe(meddle)
    events.subscribe(seen.append)
    events.emit("up", n=1)
    assert seen == [Event("up", {"n": 1})]
    assert "a subscriber of up failed" in caplog.text
