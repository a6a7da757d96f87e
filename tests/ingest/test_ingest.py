import gc
import json
import queue
import signal
import threading
import time

import pytest

from tests.ingest.support import after, ingest_of, resuming, stored
from tests.messaging.conftest import drain, payloads, reaches
from tests.support import eventually, free_port
from tests.support.docs import EXAMPLES
from tests.support.feeds import feed, sending, stay
from tests.support.proxy import Proxy
from wsqueue import (
    Broker,
    DatabaseUnavailable,
    Fatal,
    Ingest,
    Message,
    WebSocketSource,
)
from wsqueue.messaging.codec import MAX_BYTES
from wsqueue.messaging.publisher import CHUNK_BYTES
from wsqueue.postgres.connections import Statement


def test_items_are_stored_in_order_with_their_arrival(broker):
    began = time.time()

    def two_connections(connection):
        first = not connections
        connections.append(connection)
        for n in range(3000) if first else [3000]:
            connection.send(str(n))
        if not first:
            stay(connection)

    connections = []
    with feed(two_connections) as url, ingest_of(broker, url, key=lambda text: int(text) % 3) as ingest:
        eventually(lambda: ingest.stats()["stored"] == 3001)
        assert ingest.stats()["leader"] and 0 <= ingest.stats()["last_item_age"] < 60
    messages = stored(broker)
    assert [(m.type, m.payload, m.key) for m in messages] == [("websocket.message", n, str(n % 3)) for n in range(3001)]
    assert all(began <= message.metadata["received_at"] <= time.time() for message in messages)
    ids = [message.metadata["connection"] for message in messages]
    assert len(set(ids[:-1])) == 1 and ids[-1] != ids[0]
    assert not ingest.stats()["leader"] and not ingest.source.running


def test_no_frame_wedges_its_batch_or_takes_its_neighbours_down(broker):
    as_json = ['{"price": 0.00100000}', '"\\u0000"', '"\\ud800"', " [1] "]
    as_they_are = ["plain", "", "NaN", "a\0b\x1e'\\", "[" * 100_000, "[" * 100_000 + "]" * 100_000, "9" * 5000]
    as_they_are += [b"", b"\0\xff", "é" * 2**24]
    with feed(sending(*as_json, *as_they_are), compression=None) as url, ingest_of(broker, url):
        reaches(broker, ready=len(as_json + as_they_are), dead=0, timeout=60)
    messages = drain(broker)
    assert [message.raw for message in messages[:4]] == as_json
    assert [a == b for a, b in zip(payloads(messages[4:]), as_they_are, strict=True)] == [True] * len(as_they_are)


def test_text_that_outgrows_the_limit_as_json_is_kept_as_a_dead_letter(broker):
    text = "\1" * (MAX_BYTES // 6 + 1)
    with feed(sending("1", text, "2")) as url, ingest_of(broker, url):
        reaches(broker, ready=2, dead=1, timeout=60)
    [letter] = broker.dead_letters("default")
    assert (letter.payload == text.encode(), "64 MiB" in letter.error) == (True, True)


def test_a_transform_gives_one_message_or_several_or_none(broker):
    def transform(text):
        one = Message("One", text, metadata={"own": 1}, priority=1)
        return {"one": one, "none": None, "two": [Message("A", 1, key="own"), Message.from_json("B", "2.0")]}[text]

    with feed(sending("one", "none", "two")) as url, ingest_of(broker, url, transform=transform, key=str):
        reaches(broker, ready=3)
    messages = sorted(stored(broker), key=lambda message: message.id)
    assert [(m.type, m.raw, m.key) for m in messages] == [
        ("One", '"one"', "one"),
        ("A", "1", "own"),
        ("B", "2.0", "two"),
    ]
    assert messages[0].metadata.keys() == {"own", "received_at", "connection"} and messages[0].priority == 1


def test_the_metadata_that_a_transform_adds_counts_toward_a_batchs_size(broker):
    def transform(item):
        return Message("t", item, metadata={"padding": "x" * CHUNK_BYTES})

    with (
        feed(sending("[1, 2, 3]")) as url,
        ingest_of(broker, url, {"on_frame": lambda text, ws: json.loads(text)}, transform=transform) as ingest,
    ):
        eventually(lambda: ingest.stats()["stored"] == 3)
    assert ingest.stats()["batches"] == 3


def test_an_idle_ingest_lets_go_of_its_last_statement(broker, schema):
    def kept():
        statements = [each for each in gc.get_objects() if type(each) is Statement]
        return [each for each in statements if f'"{schema}".ingest_batch'.encode() in getattr(each, "_text", b"")]

    with feed(sending("1")) as url, ingest_of(broker, url) as ingest:
        eventually(lambda: ingest.stats()["stored"])
        eventually(lambda: not kept())


def test_an_item_that_cannot_become_messages_is_a_dead_letter(broker):
    def transform(item):
        match item["n"]:
            case 1:
                raise KeyError("no such field")
            case 2:
                return "no message"
            case 3:
                return [Message("t", "half"), Message("t", object())]
        return Message("t", item)

    frames = [json.dumps({"n": n}) for n in (0, 1, 2, 3, float("nan"), 5)]
    source = {"on_frame": lambda text, ws: [json.loads(text)]}
    with feed(sending(*frames)) as url, ingest_of(broker, url, source, transform=transform) as ingest:
        reaches(broker, ready=2, dead=4)
    letters = broker.dead_letters("default")
    assert payloads(letters) == [{"n": 1}, {"n": 2}, {"n": 3}, '{"n": NaN}']
    assert "no such field" in letters[0].error and "transform must return" in letters[1].error
    assert payloads(stored(broker)) == [{"n": 0}, {"n": 5}]
    assert (ingest.stats()["stored"], ingest.stats()["dead"]) == (2, 4)


def test_a_transform_that_lacks_the_database_is_called_again(broker):
    errors = [DatabaseUnavailable("away"), DatabaseUnavailable("still away")]

    def transform(text):
        yield Message("t", text)
        if errors:
            raise errors.pop()

    with feed(sending("a", "b")) as url, ingest_of(broker, url, transform=transform):
        reaches(broker, ready=2, dead=0)
    assert payloads(stored(broker)) == ["a", "b"]


def test_the_checkpoint_is_the_last_usable_position_even_of_items_that_store_nothing(broker):
    frames = ['{"at": 1}', '{"at": [2, "x"]}', '{"at": null}', '{"at": NaN}', "{}"]
    done = []
    options = {
        "transform": lambda text: None,
        "position": lambda text: json.loads(text)["at"],
        "on_stored": done.append,
    }
    assert broker.checkpoint("feed") is None
    with feed(sending(*frames)) as url, ingest_of(broker, url, **options):
        eventually(lambda: done == frames)
    assert (broker.checkpoint("feed"), stored(broker)) == ([2, "x"], [])
    broker.set_checkpoint("feed", {"page": "a"})
    assert broker.checkpoint("feed") == {"page": "a"}


def test_the_checkpoint_is_current_before_every_connect(broker):
    asked = []

    def fifty_at_a_time(connection):
        asked.append(after(connection))
        for n in range(asked[-1] + 1, min(asked[-1] + 50, 500) + 1):
            connection.send(str(n))
        if asked[-1] == 500:
            stay(connection)

    def slowly(text):
        time.sleep(0.001)
        return Message("t", int(text))

    with feed(fifty_at_a_time) as url, ingest_of(broker, resuming(broker, url), position=int, transform=slowly):
        eventually(lambda: asked[-1:] == [500])
    assert (asked, payloads(stored(broker))) == (list(range(0, 501, 50)), list(range(1, 501)))


@pytest.mark.parametrize(("rows", "padding"), [(3001, 1), (7, 300_000)])
def test_the_items_of_a_frame_commit_together_with_its_position(broker, rows, padding):
    commits = []
    source = {"on_frame": lambda text, ws: [int(text)] * rows}
    options = {"position": lambda seq: seq, "transform": lambda seq: Message("t", "x" * padding)}
    with feed(sending(*"12345")) as url:
        ingest = ingest_of(broker, url, source, **options)
        ingest.events.subscribe(
            lambda _: commits.append((broker.checkpoint("feed"), ingest.stats()["stored"])), "*.stored"
        )
        with ingest:
            eventually(lambda: ingest.stats()["stored"] == 5 * rows)
    assert commits[-1][0] == 5 and all(count == seq * rows for seq, count in commits)


def test_on_stored_comes_after_the_commit_for_duplicates_too_and_may_fail(broker):
    seen = []

    def on_stored(text):
        seen.append((text, text in payloads(stored(broker))))
        raise OSError

    options = {"transform": lambda text: Message("t", text, dedupe_id=text), "on_stored": on_stored}
    with feed(sending("a", "b", "a")) as url, ingest_of(broker, url, **options) as ingest:
        eventually(lambda: len(seen) == 3)
    assert seen == [("a", True), ("b", True), ("a", True)]
    assert (ingest.stats()["stored"], ingest.stats()["duplicates"]) == (2, 1)


@pytest.mark.parametrize("committed", [True, False])
def test_a_commit_with_an_unknown_outcome_stores_nothing_twice(broker, server, schema, committed):
    with Proxy(server.port) as proxy, Broker(server.dsn_at(proxy.port), schema=schema) as proxied:
        proxied.migrate()
        struck = proxy.cut_at(b".ingest_batch(", deliver=committed)
        with feed(sending(*map(str, range(100)))) as url, ingest_of(proxied, url) as ingest:
            eventually(lambda: ingest.stats()["stored"] == 100)
    assert struck.is_set() and payloads(stored(broker)) == list(range(100))


def test_an_outage_loses_nothing_of_a_feed_that_cannot_resume_and_a_standby_does_not_exploit_it(cluster):
    go, events = threading.Event(), []

    def live(connection):
        go.wait(60)
        sending(*map(str, range(5000)))(connection)

    with feed(live) as url, Broker(cluster.dsn) as broker, Broker(cluster.dsn) as other:
        with ingest_of(broker, url, {"buffer_size": 100}) as ingest:
            ingest.events.subscribe(lambda event: events.append(event.name))
            eventually(lambda: ingest.source.stats()["connected"])
            with ingest_of(other, url) as standby:
                cluster.crash()
                go.set()
                eventually(lambda: ingest.source.stats()["buffered"] == 100 and not ingest.stats()["connected"])
                time.sleep(2.5)  # longer than a killed leader keeps the lead
                assert ingest.stats()["pending"] <= 200
                cluster.start()
                eventually(lambda: ingest.stats()["stored"] == 5000)
                assert not standby.stats()["leader"]
        assert payloads(stored(broker)) == list(range(5000))
    assert events.index("ingest.disconnected") < events.index("ingest.reconnected")


def test_a_stop_during_an_outage_is_on_time_and_still_loses_nothing(broker, server, schema, caplog):
    go = threading.Event()
    with (
        Proxy(server.port) as proxy,
        Broker(server.dsn_at(proxy.port), schema=schema) as proxied,
        feed(lambda connection: go.wait(60) and sending("1", "2", "3")(connection)) as url,
    ):
        ingest = ingest_of(proxied, url).start()
        eventually(lambda: ingest.stats()["leader"])
        proxy.refuse()
        proxy.cut()
        go.set()
        eventually(lambda: ingest.source.stats()["items"] == 3 and not ingest.stats()["connected"])
        assert ingest.stop(0.1) is False
        assert "3 items are not stored yet" in caplog.text
        proxy.accept()
        assert ingest.wait(20)
    assert payloads(stored(broker)) == [1, 2, 3]


def test_sigterm_stores_everything_that_was_read(broker, dsn, schema, spawn):
    def endless(connection):
        for n in range(10**6):
            connection.send(str(n))

    program = """
        import sys, time, wsqueue
        read = []
        source = wsqueue.WebSocketSource(sys.argv[3], on_frame=lambda text, ws: read.append(text) or [text])
        slowly = lambda text: time.sleep(0.0001) or wsqueue.Message("t", int(text))
        broker = wsqueue.Broker(sys.argv[1], schema=sys.argv[2])
        wsqueue.run(wsqueue.Ingest(broker, source, "default", name="feed", transform=slowly))
        print(len(read))
    """
    with feed(endless) as url:
        child = spawn(program, dsn, schema, url)
        eventually(lambda: broker.stats("default")["ready"] > 2000)
        child.send_signal(signal.SIGTERM)
        [read] = child.finish()
    assert payloads(stored(broker)) == list(range(int(read)))


def test_the_sources_fatal_error_ends_the_ingest_after_what_came_before_is_stored(broker):
    def on_frame(text, ws):
        if text == "end":
            raise Fatal("the feed is over")
        return [text]

    with feed(sending("1", "2", "end")) as url, pytest.raises(Fatal, match="over"):
        ingest_of(broker, url, {"on_frame": on_frame}).start().wait(20)
    assert payloads(stored(broker)) == [1, 2]


def test_one_of_a_name_writes_and_a_standby_takes_over(broker, caplog):
    connections = queue.SimpleQueue()

    def ten_more(connection):
        connections.put(after(connection))
        sending(*(str(after(connection) + n) for n in range(1, 11)))(connection)

    with feed(ten_more) as url:
        first, second = (ingest_of(broker, resuming(broker, url), position=int) for _ in range(2))
        with first:
            reaches(broker, ready=10)
            second.start()
            eventually(lambda: "stands by" in caplog.text)
            assert (first.stats()["leader"], second.stats()["leader"], second.source.running) == (True, False, False)
        with second:
            reaches(broker, ready=20)
        with first:
            reaches(broker, ready=30)
    assert [connections.get() for _ in range(connections.qsize())] == [0, 10, 20]
    assert payloads(stored(broker)) == list(range(1, 31))


def test_a_deposed_leader_stores_nothing_of_what_it_has_in_hand(broker, server, schema):
    events = []

    def deposed_meanwhile(text):
        if not events:
            server.sql(f"UPDATE {schema}.ingest SET leader = 1, lease = 600, presence = NULL")
        return Message("t", text)

    with feed(sending("1")) as url:
        ingest = ingest_of(broker, url, transform=deposed_meanwhile, position=int)
        ingest.events.subscribe(events.append, "ingest.deposed")
        with ingest:
            eventually(lambda: events)
            assert (events[0].data["dropped"], stored(broker), broker.checkpoint("feed")) == (1, [], None)
            assert not ingest.source.running
            server.sql(f"UPDATE {schema}.ingest SET leader = NULL")
            reaches(broker, ready=1)


def test_a_wrong_dsn_refuses_the_start():
    with pytest.raises(DatabaseUnavailable, match="Check the DSN"):
        ingest_of(Broker(f"host=127.0.0.1 port={free_port()}"), "ws://127.0.0.1:1").start()


@pytest.mark.parametrize(
    ("name", "value"),
    [("source", "ws://127.0.0.1"), ("queue", ""), ("name", None), ("transform", 1), ("key", "id"), ("on_stored", 1)],
)
def test_the_constructor_names_a_bad_argument(name, value):
    arguments = {"broker": Broker(""), "source": WebSocketSource("ws://127.0.0.1:1"), "queue": "q", "name": "n"}
    with pytest.raises((TypeError, ValueError), match=name):
        Ingest(**{**arguments, name: value})


def test_a_checkpoint_cannot_be_combined_with_a_source_that_drops():
    with pytest.raises(ValueError, match="overflow"):
        ingest_of(Broker(""), "ws://127.0.0.1:1", {"overflow": "drop_oldest"}, position=int)


def test_the_recipe_for_a_cursor_that_steps_back(cluster, spawn):
    times = [10_000_000, 11_000_000, 10_500_000, 20_000_000, 19_000_000, 21_000_000]
    commit = {"rev": "r", "collection": "app.bsky.feed.post"}
    events = [{"did": "d", "time_us": at, "kind": "commit", "commit": {**commit, "rkey": at}} for at in times]
    paths = []

    def jetstream(connection):
        paths.append(connection.request.path)
        if len(paths) == 1:
            for event in [{"kind": "identity", "time_us": 1}, *events[:4]]:
                connection.send(json.dumps(event))
        else:
            sending(*(json.dumps(event) for event in events if event["time_us"] >= after(connection)))(connection)

    with feed(jetstream) as url, Broker(cluster.dsn) as broker:
        child = spawn(EXAMPLES / "ingest_cursor.py", url, env={"WSQUEUE_DSN": cluster.dsn})
        eventually(lambda: broker.checkpoint("posts") == times[-1])
        child.terminate()
        child.finish()
        assert payloads(drain(broker, "posts")) == events
    assert paths == ["/subscribe", "/subscribe?cursor=15000000"]


def test_the_recipe_for_a_feed_that_wants_acknowledgements(cluster, spawn):
    acknowledged = queue.SimpleQueue()

    def slack(connection):
        connection.send(json.dumps({"type": "hello"}))
        for envelope_id, event_id in enumerate(["Ev1", "Ev2", "Ev1"]):
            payload = {"event_id": event_id, "event": {"type": "message"}}
            connection.send(json.dumps({"type": "events_api", "envelope_id": envelope_id, "payload": payload}))
            acknowledged.put((json.loads(connection.recv())["envelope_id"], broker.stats("slack")["ready"]))
        stay(connection)

    with feed(slack) as url, Broker(cluster.dsn) as broker:
        child = spawn(EXAMPLES / "ingest_acknowledge.py", url, env={"WSQUEUE_DSN": cluster.dsn})
        assert [acknowledged.get(timeout=30) for _ in range(3)] == [(0, 1), (1, 2), (2, 2)]
        child.terminate()
        child.finish()
