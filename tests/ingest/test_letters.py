"""What a callback's exception means, the dead letters that it makes, and their redrive."""

import json
import time
from dataclasses import dataclass

import pytest

from tests.ingest.support import ingest_of, resuming, seq, stored
from tests.messaging.conftest import drain, payloads, reaches
from tests.support import eventually
from tests.support.feeds import TEXT, Scripted, feed, frame, sending
from wsqueue import DatabaseUnavailable, Fatal, Message, Retry, Throttled
from wsqueue.testing import Feed

CALLBACKS = ["on_frame", "transform", "key", "position", "on_stored"]


def ingest_where(broker, url, name, hook):
    """An ingest of numbers that calls ``hook(text)`` at the start of one callback."""
    result = {"on_frame": lambda text: [text], "transform": lambda text: Message("t", int(text))}.get(name, int)

    def callback(text, *_):
        hook(text)
        return result(text)

    if name == "on_frame":
        return ingest_of(broker, url, {name: callback})
    return ingest_of(broker, url, **{name: callback})


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("error", [Retry(0.2), Throttled("busy", 0.2), DatabaseUnavailable("away")], ids=repr)
def test_a_callback_that_asks_for_it_is_called_again_and_earlier_items_do_not_wait(broker, name, error):
    calls = []

    def hook(text):
        if text == "2":
            calls.append(time.monotonic())
            if len(calls) == 1 or not stored(broker):
                raise error

    with Feed([1, 2, 3]) as server, ingest_where(broker, server.url, name, hook):
        reaches(broker, ready=3, dead=0)
    assert payloads(stored(broker)) == [1, 2, 3]
    assert calls[1] - calls[0] >= (0 if isinstance(error, DatabaseUnavailable) else 0.2)


def test_a_callback_that_holds_up_the_feed_for_long_is_logged_once(broker, caplog, monkeypatch):
    def transform(text):
        monkeypatch.setattr("wsqueue.ingest.leader._WARN_AFTER", {"brief": 60, "long": 0.25}[text])
        if errors[text]:
            raise errors[text].pop()
        return Message("t", text)

    errors = {"brief": [Retry(0)], "long": [Throttled("busy", 0.1)] * 5}
    with Feed(["brief", "long"]) as server, ingest_of(broker, server.url, transform=transform):
        reaches(broker, ready=2)
    assert [line.rpartition(" ")[2] for line in caplog.messages if "callback again" in line] == ["Throttled"]


@pytest.mark.parametrize("name", CALLBACKS)
def test_fatal_in_any_callback_ends_the_ingest(broker, name):
    def hook(text):
        if text == "2":
            raise Fatal("enough")

    with Feed([1, 2]) as server, pytest.raises(Fatal, match="enough"):
        ingest_where(broker, server.url, name, hook).start().wait(20)
    assert (payloads(stored(broker)), broker.dead_letters("default")) == ([1, 2] if name == "on_stored" else [1], [])


BAD = {
    "on_frame": (frame("{"), "{", "JSONDecodeError"),
    "utf8": (frame(b'{"name": "Acme\x99"}', TEXT), b'{"name": "Acme\x99"}', "not UTF-8"),
    "size": (frame("x" * 5000), b"x" * 1000, "max_message_size"),
}


@pytest.mark.parametrize(("kind", "on_frame"), [(kind, True) for kind in BAD] + [("utf8", False), ("size", False)])
def test_a_bad_message_is_one_dead_letter_and_the_feed_goes_on(broker, kind, on_frame):
    bad, payload, error = BAD[kind]
    acknowledged = []

    def script(peer):
        # The first connection ends behind the bad message, which the second therefore gets again.
        peer.upgrade(then=frame('{"seq": 1}') + bad if peer.number == 1 else bad + frame('{"seq": 2}'))
        return peer.number == 1 or peer.stay()

    def checked(text, ws):
        yield text
        json.loads(text)

    source = {"max_message_size": 1000, "on_frame": checked if on_frame else None}
    with (
        Scripted(script) as server,
        ingest_of(broker, resuming(broker, server.url), source, position=seq, on_stored=acknowledged.append) as ingest,
    ):
        eventually(lambda: broker.checkpoint("feed") == 2)
    [letter] = broker.dead_letters("default")
    assert (letter.payload, payloads(stored(broker))) == (payload, [{"seq": 1}, {"seq": 2}])
    assert error in letter.error.partition("\n")[0] and list(map(seq, acknowledged)) == [1, 2]
    assert (ingest.stats()["dead"], ingest.source.stats()["bad_messages"], len(server.peers)) == (1, 2, 2)


class Repairable:
    """A transform that fails for some items until ``repair`` is called. Then each of those gives ``count`` messages."""

    def __init__(self, *bad, count=1):
        self._bad, self._count, self._repaired = bad, count, False

    def repair(self):
        self._repaired = True

    def __call__(self, text):
        if text not in self._bad:
            return Message("t", text)
        if not self._repaired:
            raise KeyError("no such field")
        return [Message("t", f"{text}.{n}") for n in range(self._count)]


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("room_below", [False, True])
def test_a_letter_holds_its_key_and_a_redrive_puts_its_messages_in_its_place(broker, count, room_below):
    if room_below:
        broker.publish_many([Message("t", 0)] * 10, queue="other")
    transform = Repairable("a2", "a4", count=count)
    with (
        Feed(["a1", "b1", "a2", "a3", "b2", "a4", "a5"]) as server,
        ingest_of(broker, server.url, transform=transform, key=lambda text: text[0]) as ingest,
    ):
        eventually(lambda: ingest.stats()["stored"] == 5)
        assert [letter.key for letter in broker.dead_letters("default")] == ["a", "a"]
        assert payloads(drain(broker)) == ["a1", "b1", "b2"]
        transform.repair()
        assert broker.redrive("default") == 2
        reaches(broker, dead=0)
    made = {text: [f"{text}.{n}" for n in range(count)] for text in ("a2", "a4")}
    handled = drain(broker)
    assert payloads(handled) == [*made["a2"], "a3", *made["a4"], "a5"]
    assert len({(message.key, message.metadata["connection"], len(message.metadata)) for message in handled}) == 1


@pytest.mark.parametrize("room_below", [False, True])
def test_the_messages_of_a_letter_take_its_place_in_the_whole_queue(broker, room_below):
    if room_below:
        broker.publish_many([Message("t", 0)] * 10, queue="other")
    transform = Repairable("b", count=3)
    with Feed(list("abcd")) as server, ingest_of(broker, server.url, transform=transform):
        reaches(broker, ready=3, dead=1)
        transform.repair()
        broker.redrive("default")
        reaches(broker, ready=6, dead=0)
    assert payloads(drain(broker)) == ["a", "b.0", "b.1", "b.2", "c", "d"]


def test_a_letter_keeps_the_key_of_a_message_that_cannot_be_stored(broker):
    with Feed(["x"]) as server, ingest_of(broker, server.url, transform=lambda _: Message("t", object(), key="own")):
        reaches(broker, dead=1)
    assert broker.dead_letters("default")[0].key == "own"


def test_a_redriven_letter_waits_for_its_ingest_and_may_be_discarded_or_die_again(broker):
    def errors():
        return [letter.error.partition("\n")[0] for letter in broker.dead_letters("default")]

    transform = Repairable("a", "b")
    with Feed(lambda ws: ws.number == 1 and ws.send("a", "b")) as server:
        ingest = ingest_of(broker, server.url, transform=transform)
        with ingest:
            reaches(broker, dead=2)
        assert [broker.redrive("default") for _ in range(2)] == [2, 2]
        assert errors() == ["Redriven: it waits for the ingest 'feed'"] * 2
        broker.discard("default", [min(letter.id for letter in broker.dead_letters("default"))])
        with ingest:
            eventually(lambda: errors() == ["KeyError: 'no such field'"])
            transform.repair()
            broker.redrive("default")
            reaches(broker, ready=1, dead=0)
    assert payloads(stored(broker)) == ["b.0"]


@dataclass
class Row:
    value: object


@pytest.mark.parametrize(
    ("message", "on_frame"),
    [
        ('{"price": 1.10}', None),
        ('"quoted"', None),
        ("plain", None),
        (b"\0\xff", None),
        ('[{"a": [1, null]}, "2"]', lambda text, ws: json.loads(text)),
        ('["\\ud800"]', lambda text, ws: json.loads(text)),
        ("[1, 2]", lambda text, ws: ws.send("ack") or map(Row, json.loads(text))),
        ("[1, 2]", lambda text, ws: [tuple(json.loads(text))]),
    ],
)
def test_a_redrive_gives_the_transform_the_same_items_again(broker, message, on_frame):
    first, second = [], []

    def transform(item):
        if broken:
            first.append(item)
            raise KeyError
        second.append(item)

    broken = True
    with feed(sending(message)) as url, ingest_of(broker, url, {"on_frame": on_frame}, transform=transform) as ingest:
        eventually(lambda: ingest.stats()["dead"])
        broken = False
        broker.redrive("default")
        reaches(broker, dead=0)
    assert first and ascii(second) == ascii(first)


def test_a_redrive_runs_on_frame_again_and_refuses_an_excerpt(broker):
    def on_frame(data, ws):
        if broken:
            raise KeyError
        return [f"{ws.number} {data!r}"] * 2

    def script(peer):
        peer.upgrade(then=frame("text") + frame(b"\x99", TEXT) + frame("x" * 200))
        peer.stay()

    broken = True
    with Scripted(script) as server, ingest_of(broker, server.url, {"on_frame": on_frame, "max_message_size": 100}):
        reaches(broker, dead=3)
        broken = False
        broker.redrive("default")
        eventually(lambda: ["only an excerpt" in each.error for each in broker.dead_letters("default")] == [True])
    assert payloads(stored(broker)) == ["0 'text'"] * 2 + ["0 b'\\x99'"] * 2


def test_a_redrive_that_is_throttled_does_not_hold_up_the_feed(broker):
    def transform(text):
        if text == "bad" and (error := errors[0]):
            raise error
        return Message("t", text)

    errors = [KeyError()]
    with Feed(["bad"]) as server, ingest_of(broker, server.url, transform=transform):
        reaches(broker, dead=1)
        errors[0] = throttled = Throttled("busy", 0.1)
        broker.redrive("default")
        eventually(lambda: throttled.__traceback__)
        server.connections[0].send("next")
        reaches(broker, ready=1, dead=1)
        errors[0] = None
        reaches(broker, ready=2, dead=0)
    assert payloads(stored(broker)) == ["bad", "next"]


@pytest.mark.parametrize("why", ["stored by 0.1.0", "ingest forgotten"])
def test_a_letter_with_no_ingest_to_go_to_is_redriven_as_it_is(broker, server, schema, why):
    with Feed(["a"]) as source, ingest_of(broker, source.url, transform=Repairable("a")):
        reaches(broker, dead=1)
    if why == "ingest forgotten":
        broker.admin.forget_ingest("feed")
    else:
        server.sql(f"""UPDATE {schema}.message SET metadata = '{{"received_at":1.5,"connection":"c"}}'""")
    assert (broker.redrive("default"), payloads(drain(broker))) == (1, ["a"])
