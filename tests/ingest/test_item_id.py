"""item_id as an ingest's dedupe_id, gaps, and lag."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timezone

import psycopg2
import pytest

from tests.ingest.support import events_of, ingest_of, resuming, stored
from tests.support import eventually
from tests.support.exchange import Exchange, trade_id
from wsqueue import Broker, Ingest, Message, WebSocketSource
from wsqueue.testing import Feed
from wsqueue.websocket.overlap import HoldLimits


def seen(ingest):
    stats = ingest.stats()
    return stats["stored"] + stats["duplicates"] + stats["dead"]


def store(broker, frames, into="default", name="feed", source=None, count=None, **options):
    with Feed(frames) as feed:
        source = WebSocketSource(feed.url, **{"item_id": trade_id, **(source or {})})
        with Ingest(broker, source, into, name=name, **options) as ingest:
            eventually(lambda: seen(ingest) >= (count or len(frames)))
    return ingest.stats()


def trades(*ids):
    return [{"id": id} for id in ids]


@pytest.mark.parametrize("options", [{}, {"key": lambda text: "k"}, {"on_stored": id}], ids=["plain", "key", "acked"])
@pytest.mark.parametrize("to_stream", [False, True])
def test_an_event_is_stored_once_across_restarts(broker, storage, to_stream, options):
    into = broker.stream("s", retain=60) if to_stream else "default"
    if to_stream:
        into.subscribe("default")
    assert store(broker, [{}, *trades(*range(100), 5)], into, **options)["duplicates"] == 1
    assert store(broker, [{}, *trades(*range(50, 200))], into, **options)["duplicates"] == 50
    assert [m.dedupe_id for m in stored(broker)] == [None, *map(str, range(100)), None, *map(str, range(100, 200))]


def test_it_writes_no_row_for_each_message_and_keeps_a_bounded_log(broker, server, schema, monkeypatch):
    monkeypatch.setattr(HoldLimits, "ids", 1000)
    store(broker, trades(*range(30_000)), source={"buffer_size": 500})
    assert server.sql(f"SELECT count(*) FROM {schema}.dedupe") == [(0,)]
    [(kept,)] = server.sql(f"SELECT sum(json_array_length(ids::json)) FROM {schema}.ingest_id_log")
    assert 1000 <= kept < 10_000


def test_publishers_and_other_ingests_share_the_ids(broker):
    broker.publish("early", 0, dedupe_id=2)
    store(broker, trades(1, 2, 3))
    store(broker, trades(4, 'a"b', 5))
    broker.publish("late", 0, dedupe_id=4), broker.publish("late", 0, dedupe_id='a"b')
    broker.publish_many([Message("late", 0, dedupe_id=n) for n in (5, 6)])
    broker.publish("elsewhere", 0, dedupe_id=4, queue="other")
    store(broker, trades(3, 5, 7, 8), name="second")
    store(broker, trades(8, 9))
    assert [m.dedupe_id for m in stored(broker)] == ["2", "1", "3", "4", 'a"b', "5", "6", "7", "8", "9"]
    assert broker.stats("other")["ready"] == 1


def waiting_for_a_lock(server):
    return server.sql("SELECT pid FROM pg_locks WHERE NOT granted")


def test_an_item_is_a_duplicate_of_a_publish_that_has_yet_to_commit_and_other_items_do_not_wait(broker, server):
    with Feed() as feed, ingest_of(broker, feed.url, {"item_id": trade_id}) as ingest:
        with broker.transaction() as conn:
            broker.publish("published", 0, dedupe_id=2, conn=conn)
            eventually(lambda: feed.connections)[0].send({"id": 1})
            eventually(lambda: seen(ingest) == 1)
            feed.connections[0].send({"id": 2})
            eventually(lambda: waiting_for_a_lock(server) or seen(ingest) == 2)
        eventually(lambda: seen(ingest) == 2)
    assert sorted(m.dedupe_id for m in stored(broker)) == ["1", "2"]


@pytest.mark.parametrize("rival", ["publisher", "ingest"])
def test_an_item_that_has_yet_to_commit_makes_a_duplicate(broker, server, schema, rival):
    def store_again():
        store(broker, trades(1), name="second") if rival == "ingest" else broker.publish("published", 0, dedupe_id=1)

    broker.migrate()
    server.sql(f"""
        CREATE FUNCTION {schema}.pause() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
        AS 'BEGIN PERFORM pg_advisory_xact_lock(17); RETURN NULL; END';
        CREATE TRIGGER pause AFTER INSERT ON {schema}.ingest_id_log EXECUTE FUNCTION {schema}.pause()
    """)
    with ThreadPoolExecutor() as pool, closing(psycopg2.connect(server.dsn)) as holder:
        holder.cursor().execute("SELECT pg_advisory_lock(17)")
        first = pool.submit(store, broker, trades(1))
        eventually(lambda: waiting_for_a_lock(server))
        second = pool.submit(store_again)
        eventually(lambda: second.done() or len(waiting_for_a_lock(server)) >= 2)
    first.result(), second.result()
    assert [m.dedupe_id for m in stored(broker)] == ["1"]


def test_several_messages_of_an_item_their_own_ids_and_dead_letters(broker):
    def transform(text):
        if (n := trade_id(text)) == 3:
            raise ValueError
        return [Message("a", n), Message("b", n), Message("c", n, dedupe_id="own")]

    stats = store(broker, trades(1, 3, 1, 3, 2), transform=transform, count=9)
    assert [m.dedupe_id for m in stored(broker) if m.state != "dead"] == ["1", "1#2", "own", "2", "2#2"]
    assert (stats["dead"], stats["duplicates"]) == (1, 3)


def test_a_duplicate_is_acknowledged(broker):
    acknowledged = []
    store(broker, trades(1, 1), on_stored=acknowledged.append)
    assert len(acknowledged) == 2 and len(stored(broker)) == 1


def test_an_id_is_forgotten_after_the_dedupe_window(dsn, schema):
    with (
        Broker(dsn, schema=schema, dedupe_window=0.05) as broker,
        Feed() as feed,
        ingest_of(broker, feed.url, {"item_id": trade_id}) as ingest,
    ):
        eventually(lambda: feed.connections)
        eventually(lambda: feed.connections[0].send({"id": 1}) or ingest.stats()["stored"] >= 2)


def test_rotations_of_a_feed_that_resumes(broker):
    def server(connection):
        for n in range(int(connection.query["after"]) + 1, 10**6):
            connection.send({"id": n})
            connection.sleep(0.002)

    with Feed(server) as feed:
        source = {"item_id": trade_id, "rotate_after": 0.1, "overlap": 0.1}
        with ingest_of(broker, resuming(broker, feed.url), source, position=trade_id, standby="connected") as ingest:
            eventually(lambda: ingest.source.stats()["rotations"] >= 2)
    ids = [m.payload["id"] for m in stored(broker)]
    assert ids == list(range(1, broker.checkpoint("feed") + 1)) and not ingest.stats()["gaps"]


@pytest.mark.parametrize("source", [{}, {"item_id": trade_id}], ids=["plain", "item_id"])
def test_a_cut_and_a_restart_are_gaps_with_their_times(broker, caplog, source):
    def progress():
        enough = ingest.stats()["stored"] + 150
        eventually(lambda: ingest.stats()["stored"] > enough)

    with Exchange() as exchange:
        ingest = ingest_of(broker, exchange.url, source)
        exchange.subscribe(ingest.source)
        gaps = events_of(ingest, "gap")
        with ingest:
            progress()
            assert not gaps
            exchange.clients[0].cut()
            eventually(lambda: gaps)
            progress()
        with ingest:
            progress()
    missing = exchange.missing(m.payload for m in stored(broker))
    assert missing and exchange.covered(missing, gaps) and len(gaps) == ingest.stats()["gaps"] == 2
    assert all(f"from {gap['since']} to {gap['until']}" in caplog.text for gap in gaps)


@pytest.mark.parametrize("failing", ["transform", "on_frame"])
@pytest.mark.parametrize("options", [{}, {"position": lambda text: None}, {"on_stored": lambda text: None}])
def test_an_event_that_was_a_dead_letter_is_stored_once_however_often_it_came(broker, failing, options):
    def check(step, text):
        if step == failing and not mended.is_set():
            raise ValueError("not yet")
        return text

    mended = threading.Event()
    source = {"item_id": trade_id, "on_frame": lambda text, ws: [check("on_frame", text)]}
    with (
        Feed() as feed,
        ingest_of(
            broker, feed.url, source, transform=lambda t: Message("t", check("transform", t)), **options
        ) as ingest,
    ):
        eventually(lambda: feed.connections)[0].send({"id": 1}, {"id": 1})
        eventually(lambda: seen(ingest) == 2)
        mended.set(), broker.redrive("default")
        eventually(lambda: not broker.dead_letters("default"))
        feed.connections[0].send({"id": 1}, {"id": 2})
        eventually(lambda: any(trade_id(message.payload) == 2 for message in stored(broker)))
    assert [trade_id(message.payload) for message in stored(broker)] == [1, 2]


def test_a_gap_in_a_quiet_feed_is_told_without_waiting_for_an_item(broker):
    with Feed() as feed, ingest_of(broker, feed.url) as ingest:
        gaps = events_of(ingest, "gap")
        eventually(lambda: feed.connections)[0].send(1)
        eventually(lambda: ingest.stats()["stored"])
        cut_at = time.time()
        feed.cut()
        [gap] = eventually(lambda: gaps)
    assert -1e-5 < stored(broker)[0].metadata["received_at"] - gap["since"].timestamp() < 5
    assert cut_at < gap["until"].timestamp() < time.time()


@pytest.mark.parametrize("item_id", [None, trade_id])
@pytest.mark.parametrize("reported_by", ["the same leader", "the next"])
def test_the_gap_of_an_ingest_that_lags_reaches_back_to_what_it_had_not_read(broker, item_id, reported_by):
    def on_frame(text, ws):
        if trade_id(text) == 1:
            busy.set(), go_on.wait(60)
        return [text]

    busy, go_on = threading.Event(), threading.Event()
    with Feed() as feed:
        ingest = ingest_of(broker, feed.url, {"item_id": item_id, "on_frame": on_frame})
        gaps = events_of(ingest, "gap")
        with ingest:
            eventually(lambda: feed.connections)[0].send({"id": 1})
            assert busy.wait(60)
            feed.connections[0].send({"id": 2})
            sent_by = time.time()
            time.sleep(0.1)  # for so long it waits in the socket
            go_on.set()
            eventually(lambda: ingest.stats()["stored"] == 2)
            if reported_by == "the same leader":
                feed.cut(), eventually(lambda: gaps)
        with ingest:
            assert eventually(lambda: gaps)[0]["since"].timestamp() < sent_by


@pytest.mark.parametrize("spell", [float, lambda moment: datetime.fromtimestamp(moment, timezone.utc)])
def test_event_time_gives_the_lag(broker, spell):
    def event_time(text):
        return (moment := json.loads(text).get("at")) and spell(moment)

    happened = time.time() - 100
    with Feed([{"at": happened}, {}]) as feed:
        ingest = ingest_of(broker, feed.url, event_time=event_time)
        assert ingest.stats()["lag"] is None
        with ingest:
            eventually(lambda: (ingest.stats()["lag"] or 0) >= 100)
            assert ingest.stats()["lag"] <= time.time() - happened


@pytest.mark.parametrize(("moment", "cause"), [(1.8e12, "milliseconds"), (datetime(2026, 1, 1), "naive"), ("1", "str")])
def test_a_wrong_event_time_is_logged_once_and_costs_no_item(broker, caplog, moment, cause):
    assert store(broker, trades(1, 2), event_time=lambda text: moment)["stored"] == 2
    assert caplog.text.count("event_time failed") == 1 and cause in caplog.text


def test_a_connected_standby_needs_item_id(broker):
    with pytest.raises(ValueError, match="needs a source with item_id"):
        ingest_of(broker, "ws://localhost", standby="connected")
    with pytest.raises(ValueError, match="overflow='block'"):
        ingest_of(broker, "ws://localhost", {"item_id": str, "overflow": "drop_oldest"}, standby="connected")
    with pytest.raises(ValueError, match="standby must be one of"):
        ingest_of(broker, "ws://localhost", standby=True)
